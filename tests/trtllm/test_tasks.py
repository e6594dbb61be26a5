"""What a worker gets for a task, and what it fills in."""

import copy
from dataclasses import dataclass
from enum import Enum

import pytest

import scaffold
from scaffold import ConfigError, Generation, Reward
from scaffold.trtllm import (
    GenerationTask,
    NativeGenerationController,
    NativeRewardController,
    PRMController,
    RewardTask,
    ScaffoldingOutput,
    Task,
)
from scaffold.workers import FunctionWorker
from tests.core.helpers import Puppet, run_one
from tests.trtllm.programs import ask, filled, run, saying

PROMPT = "The capital of France is"


def test_a_real_model_gets_the_text_raw_and_fills_in_every_field(smol):
    fields = {"max_tokens": 4, "temperature": 0}

    def own_style(prompt):
        return (yield scaffold.GenerationTask(prompt=prompt, raw=True, logprobs=0, **fields))

    expected = run_one(own_style, smol, PROMPT).output
    task = filled(ask(PROMPT, num_logprobs=2, **fields), smol)
    assert task.output_str == task.result.outputs[0].text == expected.raw_text
    assert task.output_str.startswith(" ")
    assert task.output_tokens == task.outputs[0].token_ids == expected.token_ids
    assert task.finish_reason == "length"
    total = sum(token.logprob for token in expected.logprobs)
    assert task.cumulative_logprob == pytest.approx(total, abs=1e-3)
    for token, choices in zip(task.output_tokens, task.logprobs, strict=True):
        assert (choices[token].rank, len(choices)) == (1, 2)

    by_ids = GenerationTask(input_tokens=expected.prompt_token_ids, **fields)
    assert filled(by_ids, smol).output_str == task.output_str

    twin = copy.deepcopy(task)
    assert twin == task
    twin.output_tokens.clear()
    assert task.output_tokens == expected.token_ids


def test_the_sampling_fields_reach_the_worker_and_unset_ones_take_its_defaults():
    fields = {
        "max_tokens": 3, "temperature": 0.0, "top_p": 0.5, "top_k": 7, "seed": 0, "stop": ["."],
        "frequency_penalty": 0.25, "presence_penalty": 0.75, "ignore_eos": True,
    }  # fmt: skip
    worker = Puppet(stop=["!"], presence_penalty=1.5)
    filled(ask("a", custom_input_params={"id": 1}, **fields), worker)
    filled(ask("b"), worker)
    assert worker.tasks == [
        scaffold.GenerationTask(prompt="a", raw=True, data={"id": 1}, **fields),
        scaffold.GenerationTask(prompt="b", raw=True, stop=["!"], presence_penalty=1.5),
    ]


def test_output_str_keeps_the_thoughts():
    reply = Generation(text="4", reasoning="Hm.", raw_text="<think>Hm.</think>4")
    assert filled(ask("q"), saying([reply])).output_str == "<think>Hm.</think>4"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 2),
        ("best_of", 2),
        ("echo", True),
        ("logit_bias", {"5": 1.0}),
        ("suffix", "end"),
        ("user", "ann"),
        ("return_context_logits", True),
        ("max_tokens", 0),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(name, value):
    worker = Puppet()
    with pytest.raises(ConfigError, match=name):
        filled(ask("q", **{name: value}), worker)
    with pytest.raises(ConfigError, match=name):
        run(NativeGenerationController({name: value}), worker).result()
    assert not worker.tasks


@dataclass
class Search(Task):
    query: str = ""


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (GenerationTask(), "needs input_str"),
        (RewardTask(input_tokens=[1]), "not token ids"),
        (Search(), "Search.*CallTask"),
        (ask("q", worker_tag="draft"), "No worker has the tag 'draft'"),
    ],
)
def test_a_task_that_no_worker_takes(task, message):
    with pytest.raises(ConfigError, match=message):
        filled(task, Puppet())


def test_sampling_params_fill_only_what_the_task_left_at_default():
    params = {"max_tokens": 5, "temperature": 0.9, "stop": ["."], "presence_penalty": 0.5}
    worker = Puppet()

    def program(task):
        task.temperature = 0
        yield from NativeGenerationController(custom_sampling_params=params).process([task])

    run(program, worker).result()
    [sent] = worker.tasks
    assert {name: getattr(sent, name) for name in params} == params | {"temperature": 0}
    with pytest.raises(ConfigError, match="'temprature'"):
        NativeGenerationController({"temprature": 1})


def test_enums_with_one_value_can_name_two_workers():
    Small, Large = (Enum("WorkerTag", {"GENERATION": "generation"}) for _ in range(2))
    Numbered = Enum("Numbered", ["JUDGE"])
    tags = [Small.GENERATION, Large.GENERATION, Numbered.JUDGE]
    workers = {tag: FunctionWorker(lambda _, i=i: str(i)) for i, tag in enumerate(tags)}
    assert [filled(ask("q", worker_tag=tag), workers).output_str for tag in tags] == ["0", "1", "2"]


def test_an_output_has_the_names_of_each_release():
    output = ScaffoldingOutput()
    output.output_str = "a"
    assert output.text == output.outputs[0].text == "a"
    first, second = ask("q", output_str="a", output_tokens=[1]), ask("q")
    assert second.result is None
    second.result = first.result
    second.output_str += "b"
    assert (first.output_str, second.output_str, second.output_tokens) == ("a", "ab", [1])


def scores_of(controller, tasks, reward):
    def program(_):
        yield from controller.process(tasks)

    run(program, {controller.WorkerTag.REWARD: FunctionWorker(reward)}).result()
    return controller.scores


def test_the_reward_controller_scores_generations_and_reward_tasks():
    tasks = [ask("abc", output_str="d"), copy.deepcopy(RewardTask(input_str="ef"))]
    scores = scores_of(
        NativeRewardController(), tasks, lambda task: 10 * len(task.prompt) + len(task.response)
    )
    assert scores == [31, 2]
    assert (tasks[0].output_str, tasks[1].reward_value) == ("d", 2)


def test_the_reward_worker_can_be_a_judge_that_generates():
    question = ask("Is it right?")
    assert scores_of(NativeRewardController(), [question], lambda task: "Yes") is None
    assert question.output_str == "Yes"


@pytest.mark.parametrize(("split_steps", "score"), [(True, 0.125), (False, 0.5)])
def test_a_step_model_s_scores_are_multiplied(split_steps, score):
    def halves(task):
        return Reward(score=0.5, step_scores=[0.5] * len(task.steps))

    controller = PRMController(tokenizer=None, split_steps=split_steps, step_token=";")
    assert scores_of(controller, [ask("q", output_str="a;b; ;c")], halves) == [score]
    with pytest.raises(ConfigError, match="step_separator"):
        scores_of(controller, [ask("q", output_str="a")], lambda task: 0.5)
