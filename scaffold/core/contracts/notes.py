"""How a controller says what it decided. A note changes nothing that the controller computes."""

from contextvars import ContextVar
from typing import Any, NamedTuple

from scaffold.core.base.errors import ConfigError


class Note(NamedTuple):
    """What one call of `note` was given."""

    title: str
    facts: dict[str, Any]


current_notes: ContextVar[list[Note] | None] = ContextVar("scaffold_notes", default=None)
"""While a controller runs, this is the list that takes its generator's notes."""


def note(title: str, /, **facts: Any) -> None:
    """Attach facts to the running controller's node in the trace, for `scaffold view` to show.

    A fact is JSON-like data. It may hold samples, which are `Generation`s, `ScaffoldingOutput`s
    and exceptions. The page draws the facts below, and shows any other in a table.

    Keyword Args:
        samples: A list of the samples that were considered.
        tally: A list of `{"answer": ..., "weight": ..., "samples": [...]}`.
        tree: A list of `{"parent": index or None, "text": ..., "score": ..., "kept": ...}`.
        chosen: The sample that won, or the index of the tree's step that won.
        messages: A chat in OpenAI's form.
    """
    if not isinstance(title, str):
        raise ConfigError('A note starts with its title: note("Round", score=0.5).')
    if (notes := current_notes.get()) is not None:
        notes.append(Note(title, _as_it_is_now(facts, {})))


def _as_it_is_now(value: Any, copies: dict[int, Any]) -> Any:
    """A copy of the containers, which the controller may go on changing. Samples stay the same."""
    kind = type(value)
    if kind is tuple:
        return tuple(_as_it_is_now(item, copies) for item in value)
    if not isinstance(value, dict | list | set):
        return value
    if id(value) not in copies:
        copy = copies[id(value)] = value.copy()
        if not isinstance(value, set):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                copy[key] = _as_it_is_now(item, copies)  # type: ignore[index]
    return copies[id(value)]
