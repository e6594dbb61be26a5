"""Stop strings and thoughts, however the text is cut into tokens."""

import random
from itertools import pairwise

import pytest

from scaffold import Token
from scaffold.core.contracts.progress import Progress
from scaffold.core.contracts.text import THOUGHT_MARKS, StopScanner, open_thought, split_thoughts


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


def test_thoughts():
    assert split_thoughts("\n<think>\nhm\n</think>\n\n4") == ("hm", "4")
    assert split_thoughts("<think>cut off") == ("cut off", "")
    assert split_thoughts("Write <think> first") == (None, "Write <think> first")
    assert split_thoughts("hm</think>4", open_thought("assistant\n<think>\n")) == ("hm", "4")
    assert open_thought("<think>a</think>") == open_thought("what is <think>") == ""


@pytest.mark.parametrize(("opening", "closing"), THOUGHT_MARKS)
def test_a_prefix_may_end_inside_the_closing_mark(opening, closing):
    for cut in range(len(closing)):
        opened = open_thought(f"{opening}hm{closing[:cut]}")
        assert split_thoughts(f"{closing[cut:]} 4", opened) == ("", "4")
        assert split_thoughts(f" no{closing} 4", opened) == ("no", "4")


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


@pytest.mark.parametrize(("opening", "closing"), THOUGHT_MARKS)
def test_thoughts_under_any_chunking_wherever_the_prefix_or_the_sample_ends(opening, closing):
    rng = random.Random(0)

    def words():
        quoted = f"a {opening} "  # In a sentence it opens nothing.
        return rng.choices(["a", "é", " ", "\n", "<", "[/", "</th", quoted], k=rng.randrange(6))

    for _ in range(500):
        thought, answer = words(), words()
        pieces = [opening, *thought, closing, *answer]
        start, end = sorted(rng.choices(range(len(pieces) + 1), k=2))
        prefix, raw_text = "".join(pieces[:start]), "".join(pieces[start:end])
        progress = Progress(open_thought=open_thought("assistant\n" + prefix))
        result = progress.generation(tokenise(rng, raw_text), "length", logprobs=False)
        closed_at = len(thought) + 1
        if end == 0 or start > closed_at:
            expected = None, raw_text
        else:
            reasoning = "".join(pieces[max(start, 1) : min(end, closed_at)]).strip()
            expected = reasoning, "".join(pieces[closed_at + 1 : end]).lstrip()
        assert (result.reasoning, result.text, result.raw_text) == (*expected, raw_text), prefix
