"""Where a prompt leaves the model: before a thought, within one, or in its answer."""

from typing import NamedTuple

from scaffold.core.contracts.thoughts import THINK, ThoughtMarks, marks_in


class Place(NamedTuple):
    """What may stand between a prompt and its answer.

    Attributes:
        opened: The prompt's `open_thought`.
        leads: The marks that may come next, or the rest of each if `opened` has begun it.
        needs_lead: The answer cannot begin without one of those.
    """

    marks: ThoughtMarks = THINK
    opened: str = ""
    leads: tuple[str, ...] = ()
    needs_lead: bool = False


def place_after(text: str, opened: str, marks: ThoughtMarks | None, *, is_start: bool) -> Place:
    """`marks` are the model's. `is_start` says that the text ends where a chat template did."""
    if (thinking := marks_in(opened)) or marks is None:
        return Place(thinking or THINK, opened)
    if opened:
        starts = [mark for mark in (marks.opening, marks.header) if mark.startswith(opened)]
        return Place(marks, opened, tuple(mark[len(opened) :] for mark in starts), bool(starts))
    end = text.rstrip()
    may_think = is_start and (end.endswith(marks.turns) or not end.endswith(marks.all))
    needs_header = bool(marks.header) and end.endswith(marks.closing)
    leads = (marks.opening,) * may_think + (marks.header,) * needs_header
    return Place(marks, opened, leads, needs_header)
