"""Stop strings and thoughts, the same for every worker."""

import re
from collections import deque
from collections.abc import Sequence

from scaffold.core.contracts.tokens import Token

# How model families open and close their thinking.
THOUGHT_MARKS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
)

# A mark counts at the start of a line or after a special token, not where a sentence quotes it.
_OPENING = re.compile(
    r"(?:^|(?<=[>\]]))(?:" + "|".join(re.escape(mark) for mark, _ in THOUGHT_MARKS) + ")",
    re.MULTILINE,
)


def open_thought(text: str) -> str:
    """The mark of the thought in which `text` ends, or "" if it ends in none.

    If the text ends with a start of the closing mark, that follows: `<think></thi`.
    """
    matches = list(_OPENING.finditer(text))
    if not matches:
        return ""
    mark, rest = matches[-1].group(), text[matches[-1].end() :]
    closing = dict(THOUGHT_MARKS)[mark]
    return "" if closing in rest else mark + begun(closing, rest)


def after_template(rendered: str, prefix: str) -> tuple[str, str]:
    """The mark of a thought that a chat template has opened, and the prefix without a second one.

    A prefix has a second if it is the `raw_text` of a remote reply, which cannot see the template.
    """
    # Only the start of the answer's turn can open a thought. A user may quote the mark.
    mark = next((mark for mark, _ in THOUGHT_MARKS if rendered.rstrip().endswith(mark)), "")
    return mark, prefix.removeprefix(mark)


def begun(mark: str, text: str) -> str:
    """The longest start of the mark, short of all of it, with which the text ends."""
    return next(filter(text.endswith, (mark[:size] for size in reversed(range(len(mark))))))


def split_thoughts(raw_text: str, opened: str = "") -> tuple[str | None, str]:
    """Split generated text into (reasoning, answer).

    `opened` is the `open_thought` of the prompt and the prefix. None of it is new reasoning.
    """
    text = opened + raw_text if opened else raw_text.lstrip()
    for opening, closing in THOUGHT_MARKS:
        if text.startswith(opening):
            thought, _, answer = text.removeprefix(opening).partition(closing)
            return thought[len(opened.removeprefix(opening)) :].strip(), answer.lstrip()
    return None, raw_text


class TextScanner:
    """Passes pieces of text on, but holds back those that may turn out to begin a stop string.

    Every piece comes out once. Those within a stop string come out with that text removed.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._firsts = {stop[0] for stop in stops}
        self._held: deque[str] = deque()
        self._text = ""

    def push(self, piece: str) -> list[str]:
        """Take the next piece, and return the pieces that are now safe to show."""
        if not self._held and self._firsts.isdisjoint(piece):
            return [piece]
        self._held.append(piece)
        self._text += piece
        # The match that ends first wins, so the cut does not depend on how text was tokenised.
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := self._text.find(stop)) >= 0
        ]
        if matches:
            self.stopped = True
            return self._cut(min(matches)[1])
        safe = self._first_possible_start()
        released = []
        while self._held and len(self._held[0]) <= safe:
            released.append(self._held.popleft())
            safe -= len(released[-1])
            self._text = self._text[len(released[-1]) :]
        return released

    def flush(self) -> list[str]:
        """At the end of the text, return what was held back for nothing."""
        return self._cut(len(self._text))

    def _first_possible_start(self) -> int:
        for start in range(len(self._text)):
            tail = self._text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(self._text)

    def _cut(self, keep: int) -> list[str]:
        released = []
        for piece in self._held:
            released.append(piece[:keep])
            keep -= len(released[-1])
        self._held.clear()
        self._text = ""
        return released


class StopScanner:
    """A `TextScanner` for whole tokens."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._scanner = TextScanner(stops)
        self._held: deque[Token] = deque()

    @property
    def stopped(self) -> bool:
        return self._scanner.stopped

    def push(self, token: Token) -> list[Token]:
        self._held.append(token)
        return list(map(self._release, self._scanner.push(token.text)))

    def flush(self) -> list[Token]:
        return list(map(self._release, self._scanner.flush()))

    def _release(self, text: str) -> Token:
        token = self._held.popleft()
        return token if text == token.text else token.model_copy(update={"text": text})
