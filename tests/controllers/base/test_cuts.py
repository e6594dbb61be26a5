"""A sample that was cut has an answer only if it stated one, and a whole sample beats it."""

import pytest

from scaffold import (
    BudgetExceeded,
    Generation,
    GenerationTask,
    ParallelProcess,
    ScaffoldingLlm,
    ScaffoldingOutput,
    Token,
    ToolCall,
    WorkerError,
)
from scaffold.controllers import (
    MCTS,
    AdaptiveVote,
    BeamSearch,
    BestOfN,
    BudgetForcing,
    DeepConf,
    DiverseTreeSearch,
    Dynasor,
    Judge,
    MajorityVote,
    ParticleFilter,
    Sample,
    SelfConfidence,
    SelfRefine,
    ToolUse,
    TreeOfThoughts,
    extract_answer,
)
from scaffold.runs.output.rows import result_columns
from scaffold.testing import run_scripted
from scaffold.workers import FunctionWorker

WHOLE = r"So it is \boxed{30}"


def cut(text, **fields):
    return Generation(text=text, finish_reason="length", **fields)


PART = cut("We add them, so in part 3")


def output(method, script, **kwargs):
    return run_scripted(method, "q", script, **kwargs).output


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("so in part 3", None),
        ("3 + 4 = 7.\n", None),
        ("Yes", None),
        (r"\boxed{30} and so in part 3", "30"),
        (r"\boxed{30}", "30"),
        (r"\boxed{30", None),
        (r"\boxed 30", None),
        (r"\boxed 30 and", "30"),
        ("<answer>Paris</answer> in 3", "Paris"),
        ("<answer>Par", None),
        ("#### 12", None),
        ("#### 12\nNext, 3", "12"),
        ("The answer is 12", None),
        ("The answer is 12.", None),
        ("The answer is 1,", None),
        ("The answer is New", None),
        ("The answer is Paris.", "Paris"),
        ("The answer is **12**. In part 3", "12"),
        ("The answer is 12, because 3", "12"),
        ("The answer is 12. The answer is 1", "12"),
        ("The answer is 5. No, the answer is 12", None),
        ("The answer is\n\\[\nx +\n", None),
        ("The answer is\n\\[\nx + 1\n\\]\nSee 3", "x + 1"),
        ("Answer: She has 3 apples. Then she", None),
        ("Answer: 18\nShe has 3", "18"),
        ("The answer is (B)", "B"),
        ("The answer is B", None),
        ("Option D is correct. In 1850", "D"),
        ("B. It grew after 1850", "B"),
        ("The options are:\nA. 15", None),
        ("<think>The answer is 4. But", None),
    ],
)
@pytest.mark.parametrize("reason", ["length", "stop_when"])
def test_a_cut_sample_has_only_an_answer_that_it_stated_in_full(text, answer, reason):
    generation = Generation(text=text, finish_reason=reason)
    assert output(Sample(), [generation]).answer == answer
    assert extract_answer(generation) == answer


def test_a_number_under_a_schema_may_have_been_cut():
    assert output(Sample(json_schema={}), [cut("12")]).answer is None
    assert output(Sample(json_schema={}), [cut("[12]")]).answer == [12]


@pytest.mark.parametrize("method", [MajorityVote(n=3), AdaptiveVote(max_n=3)], ids=["all", "waves"])
def test_two_cut_samples_do_not_outvote_a_whole_one(method):
    result = output(method, [PART, PART, WHOLE])
    assert (result.answer, result.confidence, result.cut_short) == ("30", 1, 2)


def test_a_vote_shows_a_whole_sample():
    assert output(MajorityVote(n=2), [PART, "Who knows?"]).text == "Who knows?"
    assert output(MajorityVote(n=2), [cut(WHOLE + " and"), WHOLE]).text == WHOLE
    assert output(MajorityVote(n=2), [cut(r"\boxed{4} and"), WHOLE]).text == WHOLE


def test_a_users_extract_sees_nothing_past_the_stated_answer():
    method = MajorityVote(n=3, extract=lambda text: text.split()[-1].strip("."))
    result = output(method, [PART, cut("The answer is 30. So in part 3"), "It is 30"])
    assert [each.answer for each in result.candidates] == [None, "30", "30"]


RETURNS = {
    "text": lambda reply: reply.text,
    "framed": lambda reply: f"Reply: {reply.text.strip().upper()}!",
    "end": lambda reply: reply.text[-6:],
    "new generation": lambda reply: Generation(text=reply.text),
    "generation": lambda reply: reply,
}


def own_method(wrap, nested):
    def draw(prompt):
        return wrap((yield GenerationTask(prompt=prompt)))

    def in_a_branch(prompt):
        return (yield ParallelProcess([draw(prompt)]))[0]

    return in_a_branch if nested else draw


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", [*RETURNS, "output"])
def test_a_users_inner_cannot_hide_a_cut(name, nested):
    wrap = RETURNS.get(name, lambda reply: ScaffoldingOutput(text=reply.text))
    result = output(MajorityVote(own_method(wrap, nested), n=3), [PART, PART, "It makes 30"])
    assert (result.answer, result.cut_short) == ("30", 2)


@pytest.mark.parametrize("name", RETURNS)
def test_a_row_has_no_answer_from_a_cut_text(name):
    replies = {"cut": PART, "whole": "It makes 30"}
    worker = FunctionWorker(lambda task: replies[task.prompt])
    with ScaffoldingLlm(own_method(RETURNS[name], nested=True), worker) as llm:
        answers = [result_columns(result)["answer"] for result in llm.generate(list(replies))]
    assert answers == [None, "30"]


@pytest.mark.parametrize(
    ("second", "finish", "answer"),
    [
        ("0 in all", lambda a, b: a.text + b.text, "30"),
        ("", lambda a, b: a.text + b.text, "3"),
        ("It is 3 in all", lambda a, b: "3", "3"),
        ("Hm", lambda a, b: f"{a.text}\nFinal answer: 8", "8"),
    ],
    ids=["continued", "ended at once", "picked", "added"],
)
def test_a_text_that_went_on_after_a_cut_is_whole(second, finish, answer):
    def twice(prompt):
        first = yield GenerationTask(prompt=prompt)
        return finish(first, (yield GenerationTask(prompt=prompt, prefix=first.raw_text)))

    result = output(MajorityVote(twice, n=1), [cut("We add them, and get 3"), second])
    assert (result.answer, result.cut_short) == (answer, 0)


@pytest.mark.parametrize("options", [{}, {"weighted": True}, {"good_enough": -1}], ids=str)
@pytest.mark.parametrize("loop", ["", "The answer is 5. " * 3])
def test_a_sample_that_loops_does_not_win(loop, options):
    looping = cut(loop, logprobs=[Token(text=loop, logprob=-0.01)])
    method = BestOfN(n=2, scorer=SelfConfidence(), **options)
    assert output(method, [looping, [Token(text=WHOLE, logprob=-0.9)]]).text == WHOLE


def test_a_cut_candidate_of_an_inner_method_does_not_count_against_its_winner():
    script = {"generation": [PART, WHOLE, "4", "4"], "reward": [0.9, 0.1]}
    assert output(BestOfN(MajorityVote(n=2), n=2), script).answer == "30"


def test_loops_do_not_set_deepconfs_threshold():
    def tokens(text, confidence):
        return [Token(text=text, top_logprobs=[Token(text="", logprob=-confidence)])]

    loop = cut(PART.text, logprobs=tokens(PART.text, 20))
    assert output(DeepConf(n=3), [loop, loop, tokens(WHOLE, 5)]).answer == "30"


@pytest.mark.parametrize(
    "method", [Dynasor(), BudgetForcing(), ToolUse(tools=[output]), BeamSearch()], ids=type
)
def test_no_method_reads_the_last_number_when_the_tokens_run_out(method):
    texts = [PART]
    script = {
        "generation": lambda task: texts.pop() if texts else BudgetExceeded(),
        "reward": lambda task: 0.5,
    }
    result = output(method, script)
    assert (result.text, result.answer) == (PART.text, None)


def test_a_chat_that_ends_in_a_tool_call_is_not_whole():
    def now():
        return "noon"

    calling = Generation(text="Step 3", tool_calls=[ToolCall(name="now")])
    method = MajorityVote(ToolUse(tools=[now]), n=2, extract=str)
    assert output(method, [calling, BudgetExceeded(), "Noon"]).answer == "Noon"


@pytest.mark.parametrize(
    "method",
    [DiverseTreeSearch(n=2, m=2), ParticleFilter(n=2), MCTS(n=1, m=2)],
    ids=lambda method: type(method).__name__,
)
def test_a_search_goes_on_past_a_dead_end_that_scores_well(method):
    first = iter([PART, "a\n\n"])
    script = {
        "generation": lambda task: WHOLE if task.prefix else next(first),
        "reward": lambda task: 1 if "part" in task.response else 0.1,
    }
    assert output(method, script).answer == "30"


def test_a_cut_draft_never_passes():
    assert output(SelfRefine(), [PART, "No issues", WHOLE, "No issues"]).text == WHOLE
    assert output(SelfRefine(max_rounds=1), [WHOLE, "Bad.", PART]).text == WHOLE
    script = {"generation": [PART, "Bad.", WHOLE], "reward": [1, 0.5]}
    assert output(SelfRefine(max_rounds=1, scorer="reward"), script).text == WHOLE


@pytest.mark.parametrize("critique", [cut("The first step has no issues"), ""])
def test_a_cut_or_empty_critique_is_no_approval(critique):
    assert output(SelfRefine(), ["1", critique, "2", "No issues"]).text == "2"


@pytest.mark.parametrize("reply", ["It goes wrong in step 9", "Step 9 is wrong. It", "Score: 1"])
def test_a_judges_cut_reply_gives_no_rating(reply):
    with pytest.raises(WorkerError, match="holds no score"):
        output(BestOfN(n=1, scorer=Judge()), ["a", cut(reply)])


def test_a_rating_before_the_cut_counts():
    assert output(BestOfN(n=1, scorer=Judge()), ["a", cut("Score: 7\nIn step 2")]).score == 7
    judge = Judge("Right? {response}", parse=lambda reply: reply == "Yes", max_tokens=1)
    assert output(BestOfN(n=1, scorer=judge), ["a", "Yes indeed"]).score == 1


def test_a_word_in_a_cut_valuation_is_no_verdict():
    def model(task):
        if "Work so far" not in task.prompt:
            return "So 1" if task.prefix else "a\nb"
        return cut("To be sure, we" if "far:\na" in task.prompt else "Likely.\nIt is")

    assert output(TreeOfThoughts(b=1, max_steps=1), model).text == "b\nSo 1"
