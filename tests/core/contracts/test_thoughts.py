"""Thoughts in each family's marks, however the text is cut into tokens."""

import random

import pytest

from scaffold.core.contracts.partial import PartialGeneration
from scaffold.core.contracts.thoughts import (
    HARMONY,
    MISTRAL,
    THINK,
    THOUGHT_MARKS,
    ThoughtSplitter,
    after_template,
    marks_of,
    open_thought,
    split_thoughts,
    split_unopened,
)
from tests.core.contracts.test_text import tokenise

PAIRS = [(marks.opening, marks.closing) for marks in THOUGHT_MARKS]
ANALYSIS, NEXT, FINAL = (
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    "<|channel|>final<|message|>",
)


def test_thoughts():
    assert split_thoughts("\n<think>\nhm\n</think>\n\n4") == ("hm", "4")
    assert split_thoughts("<think>cut off") == ("cut off", "")
    assert split_thoughts("Write <think> first") == (None, "Write <think> first")
    assert split_thoughts("hm</think>4", open_thought("assistant\n<think>\n")) == ("hm", "4")
    assert open_thought("<think>a</think>") == open_thought("what is <think>") == ""


@pytest.mark.parametrize(("opening", "closing"), PAIRS)
def test_a_prefix_may_end_inside_the_closing_mark(opening, closing):
    for cut in range(len(closing)):
        opened = open_thought(f"{opening}hm{closing[:cut]}")
        assert split_thoughts(f"{closing[cut:]} 4", opened) == ("", "4")
        assert split_thoughts(f" no{closing} 4", opened) == ("no", "4")


@pytest.mark.parametrize(("opening", "closing"), PAIRS)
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
        partial = PartialGeneration(open_thought=open_thought("assistant\n" + prefix))
        result = partial.generation(tokenise(rng, raw_text), "length", logprobs=False)
        closed_at = len(thought) + 1
        if end == 0 or start > closed_at:
            expected = None, raw_text
        else:
            reasoning = "".join(pieces[max(start, 1) : min(end, closed_at)]).strip()
            expected = reasoning, "".join(pieces[closed_at + 1 : end]).lstrip()
        assert (result.reasoning, result.text, result.raw_text) == (*expected, raw_text), prefix


@pytest.mark.parametrize(
    ("raw_text", "reasoning", "text"),
    [
        ("<|channel>thought\n10 and 11\n<channel|>She has 21.", "10 and 11", "She has 21."),
        ("<seed:think>11</seed:think>21", "11", "21"),
        (f"{ANALYSIS}11{NEXT}{FINAL}21", "11", "21"),
        (f"{FINAL}21", None, "21"),
        (f"{ANALYSIS}10{NEXT}{ANALYSIS}11{NEXT}{FINAL}21", "10\n\n11", "21"),
        (f"{ANALYSIS}11{NEXT}<|channel|>final <|constrain|>json<|message|>21", "11", "21"),
        (f"{ANALYSIS}11<|end|><|start|>", "11", ""),
        (f"{ANALYSIS}11{NEXT}<|channel|>final", "11", ""),
        ("<|START_THINKING|>11<|END_THINKING|><|START_RESPONSE|>21<|END_RESPONSE|>", "11", "21"),
        ("<|START_RESPONSE|>21<|END_RESPONSE|>", None, "21"),
        (" <b>21</b> <", None, " <b>21</b> <"),
        ("21<|END_RESPONSE|>", None, "21"),
        ("<", None, "<"),
    ],
)
def test_each_familys_reply(raw_text, reasoning, text):
    assert split_thoughts(raw_text) == (reasoning, text)


def test_a_prefix_may_end_between_any_two_tokens_of_a_header():
    tokens = ["<|channel|>", "analysis", "<|message|>", "11", "<|end|>", "<|start|>", "assistant"]
    tokens += ["<|channel|>", "final", "<|message|>", "21"]
    for cut in range(len(tokens)):
        opened = open_thought(f"Hi{NEXT}" + "".join(tokens[:cut]))
        reasoning, text = split_thoughts("".join(tokens[cut:]), opened)
        assert (reasoning or "", text) == ("11" * (cut < 4), "21"), cut


def test_thoughts_split_in_pieces_as_they_do_whole():
    rng = random.Random(0)
    for _ in range(5000):
        marks = rng.choice(THOUGHT_MARKS)
        words = [*marks.all, *marks.all, *marks.tags, "<thi", "</th", "ink>", "<", " ", "\n", "a"]
        opened = rng.choice(["", marks.opening, marks.opening + marks.closing[:3]])
        text = "".join(rng.choices(words, k=rng.randrange(9)))
        splitter = ThoughtSplitter(opened)
        pieces = [*(splitter.push(token.text) for token in tokenise(rng, text)), splitter.flush()]
        reasoning, answer = split_thoughts(text, opened)
        assert [*map("".join, zip(*pieces, strict=True))] == [reasoning or "", answer], text


@pytest.mark.parametrize(
    ("reply", "reasoning", "text"),
    [
        ("It might be Lyon.</think>Paris", "It might be Lyon.", "Paris"),
        ("Lyon?\n</think>\n\nParis", "Lyon?", "Paris"),
        ("Not Lyon. </think> Paris", "Not Lyon.", "Paris"),
        ('Say "Paris"</think>"Paris"', 'Say "Paris"', '"Paris"'),
        ("</think>Paris", "", "Paris"),
        ("Is `</think>` a city?</think>No", "Is `</think>` a city?", "No"),
        ("Lyon<|END_THINKING|><|START_RESPONSE|>Paris<|END_RESPONSE|>", "Lyon", "Paris"),
    ],
)
def test_a_thought_that_was_opened_unseen(reply, reasoning, text):
    assert split_unopened(reply) == (reasoning, text)


@pytest.mark.parametrize(
    "reply",
    [
        "The tag </think> ends a thought.",
        "A thought ends with </think>",
        "Use `</think>` there.",
        "Call text.split('</think>')[-1].",
        'The mark is "</think>"',
        "It has a closing tag (</think>).",
        "Like this:\n```\nhm\n</think>\n```",
        "Write <think>hm</think>so.",
    ],
)
def test_an_answer_that_quotes_the_mark_stays_whole(reply):
    assert split_unopened(reply) == (None, reply)


@pytest.mark.parametrize(
    ("end", "prefix", "mark", "rest"),
    [
        (NEXT, "It is", "", f"{FINAL}It is"),
        (NEXT, "", "", ""),
        (NEXT, f"{ANALYSIS}hm", "", f"{ANALYSIS}hm"),
        (NEXT, " to=functions.f", "", " to=functions.f"),
        (NEXT, "<think>hm</think>\n\n", "", f"{ANALYSIS}hm{NEXT}"),
        (NEXT, "<think>hm</think>\n\nIt is", "", f"{ANALYSIS}hm{NEXT}{FINAL}It is"),
        ("<|turn>model\n", "<think>\nhm</think>So", "", "<|channel>thought\nhm<channel|>So"),
        ("<mm:think>", "hm</think>So", "<mm:think>", "hm</mm:think>So"),
        ("assistant\n<think>\n", "<think>hm", "<think>", "hm"),
        ("[/INST]", "<think>hm</think> So", "", "<think>hm</think> So"),
        ("<seed:think>? assistant\n", "It is </think>", "", "It is </think>"),
    ],
)
def test_a_prefix_gets_the_models_own_marks(end, prefix, mark, rest):
    assert after_template(f"Hi{end}", prefix) == (mark, rest)


def test_a_rendered_chat_shows_the_models_marks():
    assert marks_of(f"<|start|>user<|message|>Hi{NEXT}") is HARMONY
    assert marks_of("[SYSTEM_PROMPT]Use [THINK].[/SYSTEM_PROMPT][INST]Hi[/INST]") is MISTRAL
    assert marks_of("[INST]Hi[/INST]") is THINK
    assert HARMONY.stops(["</think>", "."]) == ["</think>", ".", NEXT]
    assert HARMONY.stops(["."]) == ["."]
