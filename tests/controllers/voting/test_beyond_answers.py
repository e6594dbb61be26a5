"""Votes on tool calls and on prose."""

import functools
import itertools

import pytest

from scaffold import Generation, ScaffoldingLlm, Token, ToolCall
from scaffold.controllers import (
    AdaptiveVote,
    BestOfN,
    DeepConf,
    LeadVote,
    MajorityVote,
    ToolUse,
    extract_answer,
)
from scaffold.testing import run_scripted
from scaffold.workers import FunctionWorker

SURE = [Token(text="", logprob=-1, top_logprobs=[Token(text="", logprob=-1)])]
VOTES = {
    "vote": lambda n: MajorityVote(n=n, early_stop=False),
    "adaptive-vote": lambda n: AdaptiveVote(max_n=n, threshold=1),
    "lead-vote": lambda n: LeadVote(max_n=n, lead=99),
    "deepconf": lambda n: DeepConf(n=n, warmup=n),
    "weighted": lambda n: BestOfN(n=n, weighted=True, scorer=lambda task: True),
}
_ids = map(str, itertools.count())


def calls(*made, text="", **fields):
    made = [ToolCall(name=name, arguments=arguments, id=next(_ids)) for name, arguments in made]
    fields = {"finish_reason": "tool_calls", "logprobs": SURE, **fields}
    return Generation(text=text, tool_calls=made, **fields)


def go(city, **fields):
    return calls(("go", {"to": city}), **fields)


def vote(samples, name="vote"):
    samples = [Generation(text=s, logprobs=SURE) if isinstance(s, str) else s for s in samples]
    return run_scripted(VOTES[name](len(samples)), "q", samples).output


@pytest.mark.parametrize("name", VOTES)
def test_ids_and_orders_do_not_tell_calls_apart(name):
    first = calls(("a", {"x": 2, "y": {"p": 1, "q": [1]}}), ("b", {}))
    second = calls(("b", {}), ("a", {"y": {"q": [1], "p": 1}, "x": 2.0}), text="Step 4.")
    output = vote([calls(("b", {})), "The answer is 4.", first, second], name)
    assert (output.generation, output.confidence) == (first, 0.5)


@pytest.mark.parametrize(
    "pair",
    [
        ([("a", {"x": 1})], [("b", {"x": 1})]),
        ([("a", {"x": 1})], [("a", {"x": True})]),
        ([("a", {"x": 1})], [("a", {"x": "1"})]),
        ([("a", {"x": "Rome"})], [("a", {"x": "rome"})]),
        ([("a", {"x": [1, 2]})], [("a", {"x": [2, 1]})]),
        ([("a", {"x": 2**60})], [("a", {"x": 2**60 + 1})]),
        ([("a", {})], [("a", {}), ("a", {})]),
    ],
)
def test_calls_that_differ(pair):
    assert vote([calls(*each) for each in pair]).confidence == 0.5


@pytest.mark.parametrize("name", VOTES)
def test_text_replies_compete_together_and_then_by_their_answers(name):
    output = vote([go("Rome"), go("Rome"), "It is 1.", "It is 2.", "So 2."], name)
    assert (output.text, output.generation.tool_calls) == ("It is 2.", [])
    assert output.confidence == pytest.approx(2 / 5)
    output = vote([go("Rome"), "Which city do you mean?", "Tell me where."], name)
    assert (output.text, output.confidence) == ("Which city do you mean?", 2 / 3)


def test_a_cut_or_empty_sample_takes_no_side():
    cut = Generation(text="Let me look", finish_reason="length")
    output = vote([cut, cut, "", "", *[go("Oslo", finish_reason="length")] * 2, go("Rome")])
    assert (output.generation.tool_calls[0].arguments, output.confidence) == ({"to": "Rome"}, 1)


@pytest.mark.parametrize(
    ("method", "drawn"),
    [(MajorityVote(), 5), (AdaptiveVote(), 4), (LeadVote(), 3), (DeepConf(warmup=2), 4)],
)
def test_calls_that_agree_end_a_vote(method, drawn):
    assert len(run_scripted(method, "q", lambda task: go("Rome")).tasks) == drawn


def test_an_early_stop_never_changes_the_action():
    def outcome(samples, early_stop):
        output = run_scripted(MajorityVote(n=4, early_stop=early_stop), "q", samples).output
        return output.generation

    for samples in itertools.product([go("Rome"), go("Oslo"), "1", "2"], repeat=4):
        assert outcome(samples, True) == outcome(samples, False)


@pytest.mark.parametrize(("prefaces", "steps"), [([""], [0, 1]), (["Step: 1", "Step: 2"], [0, 2])])
def test_split_calls_keep_the_paths_that_journals_hold(prefaces, steps):
    cities, texts = itertools.cycle(["Rome", "Oslo"]), itertools.cycle(prefaces)

    async def reply(task):
        return go(next(cities), text=next(texts))

    with ScaffoldingLlm(AdaptiveVote(max_n=8), FunctionWorker(reply)) as llm:
        trace = llm.generate("q").trace
    paths = {node.path[:2] for node in trace.walk() if node.name == "GenerationTask"}
    assert paths == set(itertools.product(steps, range(4)))


def test_an_agent_takes_the_voted_action_once():
    visited = []

    def go_to(to: str):
        visited.append(to)

    turn = [calls(("go_to", {"to": city})) for city in ("Oslo", "Rome", "Rome")]
    run_scripted(ToolUse(MajorityVote(n=3), tools=go_to), "q", [*turn, *["Done."] * 3])
    assert visited == ["Rome"]


ESSAYS = {
    "English": [
        "Buy a boat and sail away from it all. You will need about 3 of them.",
        "Sleep restores the body and helps the mind to store what it has learnt.",
        "Sleep restores the body. It also helps the mind to store memories.",
        "We rest at night, which helps the mind to store memories.",
    ],
    "Chinese": [
        "买一条船去远航吧。你大概需要3条船。",
        "睡眠能恢复体力也有益健康。",
        "睡眠能恢复体力并帮助大脑储存记忆。",
        "夜间休息帮助大脑储存记忆。",
    ],
    "Thai": [
        "ซื้อเรือแล้วออกทะเล",
        "การนอนช่วยฟื้นฟูร่างกาย",
        "การนอนช่วยฟื้นฟูร่างกายและความจำ",
        "พักผ่อนช่วยความจำ",
    ],
    "code": [
        "```python\nimport os\nsize = 3\n```",
        "```python\ndef double(x):\n    return x + x\n```",
        "```python\ndef double(x):\n    return 2 * x\n```",
        "```python\ndef twice(x):\n    return 2 * x\n```",
    ],
}


@pytest.mark.parametrize("kind", ESSAYS)
@pytest.mark.parametrize("name", [name for name in VOTES if name != "weighted"])
def test_the_prose_that_agrees_most_wins_in_any_order(name, kind):
    for order in (ESSAYS[kind], ESSAYS[kind][::-1]):
        assert vote(order, name).text == ESSAYS[kind][2]


def test_a_stray_number_decides_nothing():
    stray, *essays = ESSAYS["English"]
    again = "Try knitting when you are bored. My aunt has made 3 scarves."
    assert extract_answer(stray) == extract_answer(again) == "3"
    output = vote([stray, again, *essays])
    assert (output.text, output.answer, output.confidence) == (essays[1], None, None)
    output = vote([essays[0], f"{essays[1]} Get 8 hours of it.", essays[2]])
    assert (output.candidates[1].answer, output.answer, "8" in output.text) == ("8", None, True)
    assert vote(["I have 3 cats.", *essays]).text == essays[1]
    method = BestOfN(n=4, weighted=True, scorer=lambda task: task.response == essays[2])
    assert run_scripted(method, "q", [stray, *essays]).output.text == essays[2]


def test_a_number_that_most_replies_come_to_is_their_answer():
    moons = [f"Mars is {what}. It has 2 moons." for what in ("red", "small and red", "small")]
    output = vote([*moons, "Mars is small and red. It has 7 moons."])
    assert (output.text, output.answer, output.confidence) == (moons[1], "2", 3 / 4)


@pytest.mark.parametrize("reply", ["7", r"It comes to \boxed{7}.", "I say that the answer is 7."])
def test_one_stated_answer_beats_any_prose(reply):
    assert vote([*ESSAYS["English"][1:], reply]).answer == "7"


def test_worked_answers_are_counted_though_none_is_stated():
    working = "She had some apples, and then she ate several of them. She has {} = {} left."
    odd = ["Take away. Then 9 - 2 = 7 remain.", "Subtract them. Therefore she keeps 7."]
    assert vote([*(working.format("9 - 3", k) for k in (4, 5, 6)), *odd]).answer == "7"


def test_a_reader_that_was_told_the_kind_always_counts_answers():
    by_number = MajorityVote(n=4, extract=functools.partial(extract_answer, kind="number"))
    assert run_scripted(by_number, "q", ESSAYS["English"]).output.answer == "3"


def test_cut_prose_competes_only_if_none_is_whole():
    cut = [Generation(text=text, finish_reason="length") for text in ESSAYS["English"]]
    assert vote(cut).text == ESSAYS["English"][2]
    assert vote([*cut, "Nobody knows why we do it."]).text == "Nobody knows why we do it."


@pytest.mark.parametrize(
    "question",
    [
        "Ann had 9 apples and ate two. How many are left?\nThink step by step.",
        "Ann had nine apples and ate two. What is the number of apples that she has now?",
        [{"role": "user", "content": [{"type": "text", "text": "Take 2 from 9. Find the rest."}]}],
    ],
)
def test_the_replies_to_a_problem_are_counted_however_wordy(question):
    wordy = [f"Ann had some apples and ate a few. She has {k} apples left." for k in (4, 5, 6)]
    right = ["Two are gone. There remain 7.", "Count what is in her basket. It holds 7."]
    output = run_scripted(VOTES["vote"](5), question, [*wordy, *right]).output
    assert (output.answer, output.confidence) == ("7", 2 / 5)
    rambling = ["Ann had some apples and ate a few of them."] * 3
    assert run_scripted(VOTES["vote"](4), question, [*rambling, "9 - 2 = 7"]).output.answer == "7"


@pytest.mark.parametrize(
    ("question", "kind"),
    [
        ("How much does sleep matter?", "English"),
        ("What is the good of sleeping 7 or 8 hours?", "English"),
        ("In Python, compute 2 times x, to 3 places.", "code"),
    ],
)
def test_other_questions_leave_prose_to_agreement(question, kind):
    assert run_scripted(VOTES["vote"](4), question, ESSAYS[kind]).output.text == ESSAYS[kind][2]


def test_a_plurality_wins_if_every_reply_ends_on_an_answer():
    wrong = [
        f"It is a large country. Its capital is {city}." for city in ("Perth", "Cairns", "Ayr")
    ]
    right = ["Many guess wrongly. It is Canberra.", "They built one anew. That city is Canberra."]
    assert vote([*wrong, *right]).answer == "Canberra"


def test_an_early_stop_never_changes_the_answer_among_prose():
    def answer(samples, early_stop):
        return run_scripted(MajorityVote(n=4, early_stop=early_stop), "q", samples).output.answer

    kinds = ["It is 3.", "Mars is red. It has 3 moons.", "Mars is red. It has 4 moons."]
    for samples in itertools.product([*kinds, "Mars is red and far from here."], repeat=4):
        assert answer(samples, True) == answer(samples, False)
