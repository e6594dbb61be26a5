"""Stop strings, the same for every worker."""

from collections import deque
from collections.abc import Sequence

from scaffold.core.contracts.tokens import Token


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
