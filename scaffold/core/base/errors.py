"""The library's exceptions. One raised by user code keeps its own type."""

from pydantic import ValidationError


class ScaffoldError(Exception):
    """The base of every error that the library raises."""


class ConfigError(ScaffoldError):
    """The caller asked for something that cannot work: an argument, a tag or a yield is wrong."""


class WorkerError(ScaffoldError):
    """A worker could not carry out a task."""


class BudgetExceeded(ScaffoldError):
    """The request's token budget is spent."""


class CostLimitReached(ScaffoldError):
    """The calls have spent `max_cost`. It ends a request, and no controller can catch it."""


class UnknownTag(ConfigError):
    """A task asks for a worker that the `ScaffoldingLlm` was not given."""


class RequestCancelled(ScaffoldError):
    """The request was cancelled, or its `ScaffoldingLlm` was shut down."""


class JournalError(ScaffoldError):
    """The journal cannot be written to, as when the disk is full."""


def describe(error: BaseException) -> str:
    """One line that names the cause."""
    if isinstance(error, ValidationError):
        return "; ".join(
            f"{'.'.join(map(str, item['loc']))}: {item['msg']}".removeprefix(": ")
            for item in error.errors()
        )
    try:
        text = " ".join(str(error).split())
    except Exception:  # A broken __str__. This runs on the loop, where nobody could catch it.
        text = ""
    if isinstance(error, ScaffoldError):
        return text
    return f"{type(error).__name__}: {text}".removesuffix(": ")


def check_count(name: str, value: object, *, optional: bool = False) -> None:
    """Refuse anything but a whole number from 1 up."""
    if optional and value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ConfigError(f"{name} must be a whole number of at least 1, not {value!r}.")


def check_seconds(name: str, value: object) -> None:
    """Refuse anything but None or a positive duration."""
    if value is not None and not (isinstance(value, int | float) and value > 0):
        raise ConfigError(f"{name} must be a positive number of seconds or None, not {value!r}.")
