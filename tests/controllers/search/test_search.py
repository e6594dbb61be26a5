"""The searches over steps, on scripted results."""

# ruff: noqa: C408

import itertools
import random
from collections import Counter

import pytest

from scaffold import (
    BudgetExceeded,
    ConfigError,
    GenerationTask,
    Reward,
    ScaffoldingLlm,
    WorkerError,
)
from scaffold.controllers import (
    MCTS,
    BeamSearch,
    DiverseTreeSearch,
    MajorityVote,
    ParticleFilter,
    Sample,
    TreeOfThoughts,
)
from scaffold.testing import run_scripted
from scaffold.workers import FunctionWorker


def search(method, steps, rewards, **kwargs):
    """`steps` is one string, in which a step that ends with `|` has more to come."""
    texts = [step.replace("|", "\n\nnever seen") for step in steps.split()]
    script = {"generation": texts, "reward": lambda task: rewards[task.steps[-1]]}
    run = run_scripted(method, "q", script, **kwargs)
    assert not run.unused
    return run


def prefixes(run):
    tasks = [task for task in run.tasks if isinstance(task, GenerationTask)]
    return " ".join((task.prefix or "-").replace("\n\n", "") for task in tasks)


def test_a_beam_keeps_the_top_and_copies_them_back():
    rewards = dict(a=0.1, b=0.9, c=0.5, d=0.2, w=0.3, x=0.8, y=0.4, z=0.6)
    run = search(BeamSearch(n=4, m=2), "a| b| c| d| w x y z", rewards)
    assert prefixes(run) == "- - - - b c b c"
    assert (run.output.text, run.output.score) == ("c\n\nx", 0.8)
    assert (run.tasks[-1].response, run.tasks[-1].steps) == ("c\n\nz", ["c", "z"])


@pytest.mark.parametrize(("early", "winner"), [(0.9, "a"), (0.1, "b\n\nc\n\nf")])
def test_beams_that_end_at_steps_one_and_three_are_both_ranked(early, winner):
    rewards = dict(a=early, b=0.5, c=0.6, d=0.2, e=0.3, f=0.7)
    output = search(BeamSearch(n=2, m=2), "a b| c| d| e f", rewards).output
    assert output.text == winner
    assert [each.score for each in output.candidates] == [early, 0.3, 0.7]


def test_copies_of_one_step_take_one_place_in_the_beam():
    run = search(BeamSearch(n=4, m=2), "a| a| b| c| x x x x", dict(a=0.9, b=0.5, c=0.1, x=1))
    assert prefixes(run) == "- - - - a b a b"


@pytest.mark.parametrize(("aggregate", "score"), [("last", 0.5), ("min", 0.25), ("product", 0.125)])
def test_scores_by_last_step_minimum_or_product(aggregate, score):
    method = BeamSearch(n=1, aggregate=aggregate)
    assert search(method, "a| b", dict(a=0.25, b=0.5)).output.score == score
    whole = Reward(score=9, step_scores=[0.25, 0.5])
    assert search(method, "a| b", dict(a=0.9, b=whole)).output.score == score


def test_an_empty_ending_is_no_step():
    script = ["a\n\n", 0.5, "", 0.25]
    assert run_scripted(BeamSearch(n=1, aggregate="product"), "q", script).output.score == 0.25


def test_the_last_step_runs_to_the_end():
    run = search(BeamSearch(n=1, max_steps=2), "a| b|", {"a": 0, "never seen": 1})
    assert run.output.text == "a\n\nb\n\nnever seen"


def test_a_step_does_not_end_before_it_has_begun():
    run = run_scripted(BeamSearch(n=1), "q", ["\n\na\n\nb", 1, "c", 1], prefix="So:")
    assert run.tasks[2].prefix == "So:\n\na\n\n"


def test_max_tokens_caps_the_whole_answer_and_a_whole_answer_wins():
    script = {"generation": ["a\n\n", "5", "b c d", "e\n\n"], "reward": [0.9, 0.1, 0.9, 0.9]}
    run = run_scripted(BeamSearch(Sample(max_tokens=5), n=2), "q", script)
    limits = [task.max_tokens for task in run.tasks if isinstance(task, GenerationTask)]
    assert limits == [5, 5, 2, 2]
    assert (run.output.text, run.output.cut_short) == ("5", 2)


def test_a_plain_function_can_be_the_model():
    def model(task):
        return "So 4" if task.prefix else "Add them.\n\nSo 5"

    with ScaffoldingLlm(BeamSearch(n=2, scorer=lambda task: 1), FunctionWorker(model)) as llm:
        assert llm.generate("q").text == "Add them.\n\nSo 4"


def test_a_thought_spans_steps():
    script = ["<think>a\n\n", 1, "b</think>So 4", 1]
    output = run_scripted(BeamSearch(n=1), "q", script).output
    assert (output.text, output.generation.reasoning) == ("So 4", "a\n\nb")


def test_subtrees_never_mix():
    rewards = dict(a=0.9, b=0.8, c=0.1, d=0.2, w=0.3, x=0.4, y=0.7, z=0.5)
    run = search(DiverseTreeSearch(n=4, m=2), "a| b| w x c| d| y z", rewards)
    assert prefixes(run) == "- - a a - - d d"
    assert (run.output.text, len(run.output.candidates)) == ("d\n\ny", 4)


def test_a_subtree_that_runs_out_of_tokens_falls_back_on_an_answer_that_ended():
    steps = ["So 4", "a\n\n", "b\n\n", "c\n\n", BudgetExceeded(), BudgetExceeded()]
    script = {"generation": steps, "reward": [0.1, 0.9, 0.8, 0.7]}
    output = run_scripted(DiverseTreeSearch(n=2, m=2), "q", script).output
    assert (output.text, output.budget_exceeded) == ("So 4", True)


@pytest.mark.parametrize(("logits", "a", "b"), [(False, 0.75, 0.5), (True, 2.0986, 1.0)])
def test_particles_are_drawn_by_their_odds_and_finished_ones_stay(logits, a, b):
    """The odds are 3 to 1. The rewards themselves would give 3 to 2, and their softmax 9 to 7."""
    run = run_scripted(
        ParticleFilter(n=600, logits=logits),
        "q",
        {
            "generation": ["a", "b\n\n"] * 300 + ["c"] * 600,
            "reward": lambda task: a if task.response == "a" else b,
        },
    )
    counts = Counter(each.text for each in run.output.candidates)
    assert counts["a"] + counts["b\n\nc"] == 600
    assert 415 < counts["a"] < 485
    assert len(run.unused) == counts["a"]


def test_particles_need_probabilities():
    with pytest.raises(ConfigError, match="logits=True"):
        search(ParticleFilter(n=1), "a|", dict(a=7))


@pytest.mark.parametrize(("exploration", "third"), [(0.0, "ac"), (2.0, "b")])
def test_uct_weighs_the_mean_against_the_visits(exploration, third):
    """By the third walk a has 0.8 + 2 sqrt(ln 3 / 2) = 2.28, and b 0.6 + 2 sqrt(ln 3) = 2.70."""
    rewards = dict(a=0.8, b=0.6, c=0.8, d=0.1, x=0.9, y=0.2, u=0.3, v=0.4)
    method = MCTS(n=3, m=2, leaves=1, exploration=exploration)
    run = search(method, "a| b| c| d| x y" + " u v" * (third == "b"), rewards)
    assert prefixes(run).startswith(f"- - a a {third} {third}")
    assert run.output.text.replace("\n", "") == f"{third}x"


def test_a_virtual_loss_sends_the_leaves_of_a_round_apart():
    rewards = dict(a=0.8, b=0.6, w=0.1, x=0.2, y=0.3, z=0.9)
    run = search(MCTS(n=3, m=2, leaves=2, exploration=0), "a| b| w x y z", rewards)
    assert (prefixes(run), run.output.text) == ("- - a a b b", "b\n\nz")


def test_tree_of_thoughts_keeps_the_states_that_the_model_values_most():
    verdicts = {
        "a": ["likely"] * 3,
        "b": ["I am not sure. Impossible", "impossible", "Hm."],
        "c": ["impossible", "impossible", "**Sure**"],
        "c\nSo 1": ["likely"] * 3,
        "a\nSo 2": ["sure"] * 3,
    }

    def model(task):
        if task.prefix:
            return {"c\n": "So 1", "a\n": "So 2"}[task.prefix]
        if "Work so far" not in task.prompt:
            return "1. a\n\n- b\nc\na"
        return verdicts[task.prompt.split("far:\n")[1].split("\n\nDoes")[0].strip()].pop()

    output = run_scripted(TreeOfThoughts(b=2, max_steps=1), "q", model).output
    assert [(each.answer, each.score) for each in output.candidates] == [("1", 1), ("2", 20)]
    assert output.answer == "2"
    assert not any(verdicts.values())


def test_tree_of_thoughts_goes_breadth_first():
    method = TreeOfThoughts(b=2, m=2, max_steps=2, propose="{steps}?", scorer="reward")
    script = {"generation": ["a\nb\nz", "c\nd", "e", "1", "2"], "reward": [1, 2, 3, 0, 4, 1, 0]}
    run = run_scripted(method, "q", script)
    asked = [task.prefix or task.prompt for task in run.tasks if isinstance(task, GenerationTask)]
    assert asked == ["?", "b\n?", "a\n?", "a\ne\n", "b\nc\n"]
    assert run.output.text == "a\ne\n1"


SEARCHES = [BeamSearch(n=4, m=2), DiverseTreeSearch(n=4, m=2), ParticleFilter(n=4), MCTS(n=4, m=2)]
each_search = pytest.mark.parametrize("method", SEARCHES, ids=lambda method: type(method).__name__)


@each_search
def test_a_failed_step_costs_only_itself(method):
    texts = itertools.chain([WorkerError("down")], itertools.repeat("7"))
    output = run_scripted(
        method, "q", {"generation": lambda _: next(texts), "reward": lambda _: 1}
    ).output
    assert (output.answer, output.failed) == ("7", 1)
    with pytest.raises(KeyError, match="down"):
        run_scripted(method, "q", lambda task: KeyError("down"))


@each_search
def test_out_of_tokens_the_best_part_is_the_answer(method):
    def model(task):
        return BudgetExceeded() if task.prefix else "The answer is 7\n\n"

    output = run_scripted(method, "q", {"generation": model, "reward": lambda _: 0.5}).output
    assert (output.answer, output.budget_exceeded, output.failed) == ("7", True, 0)
    assert output.cut_short


@pytest.mark.parametrize("field", [{"json_schema": {}}, {"stop_when": bool}], ids=str)
def test_fields_that_a_search_cannot_honour(field):
    with pytest.raises(ConfigError, match=next(iter(field))):
        run_scripted(BeamSearch(Sample(**field)), "q", [])


@pytest.mark.parametrize("method", [BeamSearch, DiverseTreeSearch, ParticleFilter, MCTS])
def test_a_search_beats_a_vote_on_a_solver_that_slips(method):
    """It counts to 5, and after each step is as likely to have skipped a number as not."""
    rng = random.Random(0)

    def solver(task):
        counted = [0, *map(int, (task.prefix or "").split())]
        start = len(counted)
        while len(counted) < 6:
            counted.append(counted[-1] + rng.choice([1, 2]))
        return "\n\n".join(map(str, counted[start:]))

    def check(task):
        return 0.1 ** (int(task.steps[-1]) - len(task.steps) + 0.05)

    def solved(controller):
        script = {"generation": solver, "reward": check}
        return sum(run_scripted(controller, "q", script).output.answer == "5" for _ in range(5))

    assert solved(method()) >= 4
    assert solved(MajorityVote(n=16)) == 0


@pytest.mark.parametrize("aggregate", ["last", "min", "product"])
@pytest.mark.parametrize(
    "method", [BeamSearch, DiverseTreeSearch, MCTS, ParticleFilter, TreeOfThoughts]
)
def test_a_search_notes_its_tree_and_the_way_to_its_answer(method, aggregate):
    def write(task):
        more = "\n\nnever seen" * ((task.prefix or "").count("step") < 2)
        return f"step {task.seed % 1000}{more}"

    def reward(task):
        return Reward(score=random.Random(task.response).random(), scale="probability")

    workers = {"generation": FunctionWorker(write), "reward": FunctionWorker(reward)}
    search = method(scorer="reward", aggregate=aggregate)
    with ScaffoldingLlm(search, workers, seed=0) as llm:
        result = llm.generate("q")
    [(_, facts)] = result.trace.notes
    steps, way = facts["tree"], [facts["chosen"]]
    while steps[way[0]]["parent"] is not None:
        way.insert(0, steps[way[0]]["parent"])
    assert "".join(steps[at]["text"] for at in way).strip() == result.text
    assert steps[way[-1]]["score"] == result.output.score
    scored = [node for node in result.trace.walk() if node.name == "RewardTask"]
    assert len(steps) == len(scored)
    parents = {step["parent"] for step in steps}
    for at, step in enumerate(steps):
        assert step["kept"] == (at in parents) or (step["kept"] and "ended" in step)
    assert not all(step["kept"] for step in steps)
    assert ("visits" in steps[way[0]]) == (method is MCTS)
