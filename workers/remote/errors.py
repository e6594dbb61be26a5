"""Why a request failed, sorted by what can be done about it."""

from scaffold.core.base.errors import ConfigError, WorkerError


class Refused(ConfigError, WorkerError):
    """The server cannot do what the task asks, and nor could a replica of it."""


class NotFound(WorkerError):
    """The server has no such route or model."""


class Transient(WorkerError):
    """A fault that may pass.

    Attributes:
        wait: The pause, in seconds, that the server asked for.
        is_paced: It is a rate limit that the worker now keeps, so it uses up none of the retries.
    """

    is_paced = False

    def __init__(self, message: str, status: int | None = None, wait: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.wait = wait


class Expired(WorkerError, TimeoutError):
    """The worker's `timeout` ran out."""
