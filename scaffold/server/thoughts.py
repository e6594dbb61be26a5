"""`split_thoughts`, for text that arrives in pieces."""

from scaffold.core.contracts.text import THOUGHT_MARKS, begun


class ThoughtSplitter:
    """Holds back what may turn out to be a mark, or space beside one.

    So what it has given out is always a start of what `split_thoughts` makes of the whole.
    """

    def __init__(self, opened: str = "") -> None:
        self._held = self._old = opened  # What is old came with the prompt, and is not given out.
        self._closing: str | None = None  # None at first, the mark in a thought, "" after it.
        self._after_mark = False

    def push(self, text: str) -> tuple[str, str]:
        """Take more text, and return what is new of the reasoning and of the answer."""
        self._held += text
        if self._closing is None:
            self._look_for_opening()
        reasoning = self._take_thought(self._closing) if self._closing else ""
        return reasoning, self._take(len(self._held)) if self._closing == "" else ""

    def _look_for_opening(self) -> None:
        start = self._held.lstrip()
        for opening, closing in THOUGHT_MARKS:
            if start.startswith(opening):
                self._held, self._closing, self._after_mark = start[len(opening) :], closing, True
                self._old = self._old.removeprefix(opening)
                return
        if not any(opening.startswith(start) for opening, _ in THOUGHT_MARKS):
            self._closing = ""

    def _take_thought(self, closing: str) -> str:
        thought, closed, answer = self._held.partition(closing)
        if not closed:
            thought = thought.removesuffix(begun(closing, thought))
        old = min(len(self._old), len(thought))
        self._held, self._old = self._held[old:], self._old[old:]
        thought = self._take(len(thought[old:].rstrip()))
        if closed:
            self._held, self._closing, self._after_mark = answer, "", True
        return thought

    def _take(self, size: int) -> str:
        text, self._held = self._held[:size], self._held[size:]
        if self._after_mark:
            text = text.lstrip()
            self._after_mark = not text
        return text
