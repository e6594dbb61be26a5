"""Only an output that is clearly a score is read as one."""

import pytest
import torch
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    LlamaForSequenceClassification,
)
from transformers.utils import ModelOutput

from scaffold import ConfigError
from scaffold.workers import LocalRewardWorker
from tests.models import tiny_model
from tests.workers.reward.test_reward import headed, score, tasks, tiny_worker


def own_code(returns):
    """A model with its own forward pass, which returns `returns(objectives, score)`."""

    class Custom(LlamaForSequenceClassification):
        def forward(self, input_ids, attention_mask):
            total = super().forward(input_ids=input_ids, attention_mask=attention_mask).logits[:, 0]
            return returns(total[:, None] * torch.arange(2, 21), total)

    return Custom(tiny_model(num_labels=1).config).eval()


@pytest.mark.parametrize(
    ("returns", "replays"),
    [
        (lambda many, one: ModelOutput(rewards=many, score=one), False),
        (lambda many, one: ModelOutput(rewards=many, score=one, logits=one), False),
        (lambda many, one: {"logits": many, "score": one[:, None]}, False),
        (lambda many, one: ModelOutput(logits=one[:, None], rewards=many), True),
        (lambda many, one: (one[:, None], None), True),
    ],
    ids=["score second", "ArmoRM", "objectives as logits", "logits first", "one tensor"],
)
def test_the_score_is_found_by_its_name(returns, replays):
    """A journal that holds another output's numbers must not be replayed."""
    worker, plain = tiny_worker(own_code(returns)), tiny_worker(own_code(lambda _, one: one))
    rewards = score(worker, tasks())
    assert rewards == score(plain, tasks())
    assert {reward.scale for reward in rewards} == {worker._reward_scale} == {"logit"}
    assert worker.fingerprint.endswith("-(0, [], None, None, 512, None)") == replays


@pytest.mark.parametrize(
    ("returns", "why"),
    [
        (lambda many, one: ModelOutput(rewards=many, total=one), "returns rewards, total"),
        (lambda many, one: (many, one), "returns output 0, output 1"),
        (lambda many, one: ModelOutput(logits=many), "gives 19 numbers"),
        (lambda many, one: one.tolist(), "no tensor"),
    ],
)
def test_any_other_output_is_refused_at_the_start(returns, why):
    with pytest.raises(ConfigError, match=why):
        tiny_worker(own_code(returns))


def test_a_vocabulary_is_not_taken_for_labels():
    [error] = score(tiny_worker(tiny_model(), step_separator="@"), tasks(["x"]))
    assert "needs verdict_tokens" in str(error)


@pytest.mark.parametrize(
    ("head", "options", "why"),
    [
        (AutoModelForTokenClassification, {}, "needs step_separator"),
        (AutoModelForSequenceClassification, {"step_separator": "@"}, "takes no step_separator"),
    ],
)
def test_one_kind_of_classifier_is_not_loaded_as_the_other(head, options, why, tmp_path):
    headed(head, num_labels=2).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=why):
        LocalRewardWorker(tmp_path, **options)


@pytest.mark.parametrize(
    ("problem", "read", "scale"),
    [
        ("single_label_classification", lambda row: row.softmax(0)[1], "probability"),
        ("multi_label_classification", lambda row: row[1].sigmoid(), "probability"),
        ("regression", lambda row: row[1], "logit"),
    ],
)
def test_a_label_is_read_as_it_was_trained(problem, read, scale):
    model = headed(AutoModelForSequenceClassification, num_labels=3, problem_type=problem)
    worker = tiny_worker(model, label=1, template="{response}")
    [reward] = score(worker, tasks(["a"]))
    expected = read(model(torch.tensor([[256, ord("a")]])).logits[0]).item()
    assert (reward.score, reward.scale) == (pytest.approx(expected, abs=1e-5), scale)
    assert worker.fingerprint.endswith("512, None)") == problem.startswith("single")


def test_a_score_that_overflowed_fails_its_task():
    model = headed(AutoModelForSequenceClassification, num_labels=1)
    model.score.weight.data[0, 0] = torch.nan
    [error] = score(tiny_worker(model), tasks(["a"]))
    assert "not finite" in str(error)
