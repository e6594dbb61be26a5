"""Stop strings, however the text is cut into tokens."""

import random
from itertools import pairwise

import pytest

from scaffold import Token
from scaffold.core.contracts.text import StopScanner


@pytest.mark.parametrize(
    ("pieces", "shown"),
    [
        (["abc", "DEF", "G", "HI", "J", "more"], "abc"),
        (["abcDE", "FGHIJK"], "abc"),
        (["DEF", "G", "x", "DE"], "DEFGxDE"),
        (["DE", "DEFGHIJ"], "DE"),
    ],
)
def test_nothing_of_a_stop_string_comes_out(pieces, shown):
    scanner, out = StopScanner(["DEFGHIJ"]), []
    for piece in pieces:
        if not scanner.stopped:
            out += scanner.push(Token(text=piece))
    assert "".join(token.text for token in out + scanner.flush()) == shown


def tokenise(rng, text):
    """The text in random pieces, some of them empty."""
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text) + 2)))
    pieces = pairwise([0, *cuts, len(text)])
    return [Token(text=text[start:end], id=index) for index, (start, end) in enumerate(pieces)]


def first_stop(text, stops):
    """Where a reader of one letter at a time first sees a stop string: its start and its end."""
    for end in range(len(text) + 1):
        if seen := [stop for stop in stops if text[:end].endswith(stop)]:
            return end - max(map(len, seen)), end
    return len(text), None


def test_stop_strings_under_any_chunking():
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices("aab\né", k=rng.randrange(14)))
        stops = [
            "".join(rng.choices("aab\né", k=rng.randint(1, 5))) for _ in range(rng.randrange(4))
        ]
        start, end = first_stop(text, stops)
        scanner, pushed, out = StopScanner(stops), [], []
        for token in tokenise(rng, text):
            pushed.append(token)
            out += scanner.push(token)
            so_far = "".join(token.text for token in pushed)
            assert scanner.stopped == (end is not None and len(so_far) >= end), (text, stops)
            if scanner.stopped:
                break
            if len(out) < len(pushed):  # A token waits only while its end may begin a stop string.
                held = [token.text for token in pushed[len(out) :]]
                tails = ["".join(held)[index:] for index in range(len(held[0]))]
                assert any(stop.startswith(tail) for stop in stops for tail in tails), (text, stops)
        out += scanner.flush()
        assert "".join(token.text for token in out) == text[:start], (text, stops)
        assert [token.id for token in out] == [token.id for token in pushed]
