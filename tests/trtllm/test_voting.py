"""The vote and best-of-N pick what the library's own methods pick."""

import copy
import math

import pytest

from scaffold import ConfigError, Generation
from scaffold.controllers import MajorityVote
from scaffold.trtllm import (
    BestOfNController,
    Controller,
    MajorityVoteController,
    NativeGenerationController,
    NativeRewardController,
    extract_answer_from_boxed,
    extract_answer_with_regex,
    get_digit_majority_vote_result,
)
from scaffold.workers import FunctionWorker
from tests.core.helpers import Puppet, run_one
from tests.trtllm.programs import Program, ask, cut, run, saying

MUSING = cut("", raw_text="Perhaps the answer is 7. But then")  # The prompt opened the thought.

# In each, the last reply but one is the first that gives the right answer.
VOTES = {
    "negative": [r"\boxed{3}", r"\boxed{-2}", r"So \boxed{-2}"],
    "two spellings": [r"\boxed{3}", r"\boxed{\frac{1}{2}}", r"\boxed{0.5}"],
    "two formulas": [r"\boxed{3}", r"\boxed{2x + 2}", r"\boxed{2(x + 1)}"],
    "no box": [r"\boxed{3}", "The answer is 4.", "That makes 4."],
    "cut": [cut("First add 7"), cut("Take 7"), cut("So the answer is 7"), "It is 4.", "So 4."],
    "cut in a thought": [MUSING, MUSING, MUSING, "It is 4.", "So 4."],
    "failed": [ValueError("down"), r"\boxed{3}", r"\boxed{4}", r"So \boxed{4}"],
}


def vote(replies, inner=None, prompt="q"):
    controller = MajorityVoteController(inner or NativeGenerationController(), len(replies))
    return run(controller, saying(replies), prompt).output.output_str


@pytest.mark.parametrize("replies", VOTES.values(), ids=VOTES)
def test_the_vote_agrees_with_majority_vote(replies):
    own = run_one(MajorityVote(n=len(replies)), saying(replies))
    assert vote(replies) == own.text == replies[-2]


def test_an_option_s_text_counts_as_its_letter():
    replies = ["The answer is A.", "The answer is B.", "The answer is Paris."]
    assert vote(replies, prompt="Which is in France?\nA. Rome\nB. Paris") == replies[1]


def test_a_cut_shows_through_a_controller_that_copies_only_the_text():
    def labelled(task):
        draft = copy.deepcopy(task)
        yield [draft]
        task.output_str = f"Reply: {draft.output_str}"

    assert vote(VOTES["cut"], Program(labelled)) == "Reply: It is 4."


@pytest.mark.parametrize("case", ["cut", "cut in a thought", "two formulas"])
def test_a_user_s_own_vote_gets_the_same_rules_from_the_helper(case):
    def own_vote(task):
        tasks = [ask("q") for _ in VOTES[case]]
        yield tasks
        index, _ = get_digit_majority_vote_result([each.output_str for each in tasks])
        task.result = tasks[index].result

    assert run(own_vote, saying(VOTES[case])).output.output_str == VOTES[case][-2]


def test_the_winner_has_a_box_if_any_sample_with_its_answer_has():
    texts = [r"\boxed{3}", "The answer is 4.", r"\boxed{4}"]
    assert get_digit_majority_vote_result(texts) == (2, "4")
    assert get_digit_majority_vote_result([]) == (0, None)


def test_a_vote_with_no_answer_gives_a_whole_sample_and_one_with_no_sample_fails():
    assert vote([cut("Well"), "I do not know."]) == "I do not know."
    with pytest.raises(ValueError, match="first"):
        vote([ValueError("first"), ValueError("second")])


def test_a_seed_that_would_make_the_samples_equal_is_refused():
    with pytest.raises(ConfigError, match="Pass seed="):
        vote(["a", "b"], NativeGenerationController({"seed": 0}))


def test_a_subclass_s_rule_and_an_inner_clone_survive_cloning():
    class Sharing(NativeGenerationController):
        def clone(self):
            return self

        def __deepcopy__(self, memo):
            raise AssertionError("It holds what cannot be copied.")

    class Last(MajorityVoteController):
        def majority_vote(self, candidates_tasks, **kwargs):
            return len(candidates_tasks) - 1, candidates_tasks[-1][0].output_str

    assert run(Last(Sharing(), 3), saying("aab")).output.output_str == "b"


def best(replies, scores):
    workers = {
        NativeGenerationController.WorkerTag.GENERATION: saying(replies),
        NativeRewardController.WorkerTag.REWARD: FunctionWorker(lambda task: scores[task.response]),
    }
    controller = BestOfNController(NativeGenerationController(), NativeRewardController())
    return run(controller, workers).output


def test_best_of_n_keeps_the_first_whole_sample_with_the_best_score():
    replies = ["a", Generation(text="b", token_ids=[2]), "c", "d"]
    output = best(replies, {"a": math.nan, "b": 2, "c": 2, "d": 1})
    assert (output.output_str, output.token_ids) == ("b", [2])
    replies = [cut("a"), ValueError("down"), "c", "d"]
    assert best(replies, {"a": 9, "c": 1, "d": 2}).output_str == "d"


def test_a_reward_controller_must_set_its_scores():
    class Forgetful(Controller):
        def process(self, tasks):
            yield []

    controller = BestOfNController(NativeGenerationController(), Forgetful())
    with pytest.raises(ConfigError, match=r"Forgetful\.process must set self\.scores"):
        run(controller, Puppet()).result()


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (r"\boxed{1} or \boxed{\frac{1}{2}}.}", r"\frac{1}{2}"),
        (r"\boxed{1} or \boxed{2", None),
        ("} no box", None),
    ],
)
def test_reading_a_box(text, answer):
    assert extract_answer_from_boxed(text) == answer


def test_reading_by_a_pattern():
    assert extract_answer_with_regex("So. The final answer is 12") == "12"
    assert extract_answer_with_regex("Twelve", r"(\d+)") is None
