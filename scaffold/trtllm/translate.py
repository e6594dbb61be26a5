"""From a task that is filled in to a frozen one, and from the frozen one's result back."""

from typing import Any

from pydantic import ValidationError

import scaffold
from scaffold import ConfigError, Generation, Reward, Token
from scaffold.core.base.errors import describe
from scaffold.trtllm.tasks import GenerationTask, Logprob, RewardTask, Task

_COPIES = "Yield a copy of the task for each sample"
_BY_WORKER = "Remove it, or give it to a server in OpenAIWorker(defaults={'extra_body': ...})."
_REFUSED = {
    "n": f"{_COPIES}.",
    "best_of": f"{_COPIES}, or use BestOfNController.",
    "echo": "Join input_str and output_str yourself.",
    "logit_bias": _BY_WORKER,
    "suffix": "Write the model's own marks for filling in the middle into input_str.",
    "user": _BY_WORKER,
    "return_context_logits": "To score a text, yield a RewardTask or use PRMController.",
}


def frozen(task: Task) -> scaffold.Task[Any]:
    """The task as a worker takes it, with the default tag."""
    try:
        if isinstance(task, GenerationTask):
            return _generation_task(task)
        if isinstance(task, RewardTask):
            return _reward_task(task)
    except ValidationError as error:
        raise ConfigError(f"{type(task).__name__}: {describe(error)}") from None
    raise ConfigError(
        f"No worker can fill in a {type(task).__name__}, which is neither a GenerationTask nor a "
        "RewardTask. For work of your own, write `result = yield scaffold.CallTask(fn=work)`."
    )


def fill_in(task: Task, result: Any) -> None:
    if isinstance(task, GenerationTask):
        _fill_generation(task, result)
    elif isinstance(task, RewardTask):
        _fill_reward(task, result)


def _generation_task(task: GenerationTask) -> scaffold.GenerationTask:
    for name, fix in _REFUSED.items():
        value = getattr(task, name)
        if value and not (name in ("n", "best_of") and value == 1):
            raise ConfigError(f"scaffold.trtllm cannot honour {name}={value!r}. {fix}")
    prompt = task.input_tokens if task.skip_tokenizer or task.input_str is None else task.input_str
    if prompt is None:
        raise ConfigError("A GenerationTask needs input_str, or input_tokens with skip_tokenizer.")
    # A field at its default stays unset, so that the worker's own default applies.
    return scaffold.GenerationTask(
        prompt=prompt,
        raw=isinstance(prompt, str) or None,
        max_tokens=task.max_tokens,
        temperature=task.temperature,
        top_p=task.top_p,
        top_k=task.top_k,
        frequency_penalty=task.frequency_penalty or None,
        presence_penalty=task.presence_penalty or None,
        seed=task.seed,
        stop=task.stop or None,
        ignore_eos=task.ignore_eos or None,
        logprobs=task.num_logprobs,
        data=task.custom_input_params,
    )


def _reward_task(task: RewardTask) -> scaffold.RewardTask:
    if task.input_str is None:
        raise ConfigError("A RewardTask needs input_str. Reward workers take text, not token ids.")
    prompt, response = task.input_str, task.output_str
    if response is None:
        prompt, response = "", prompt
    return scaffold.RewardTask(
        prompt=prompt, response=response, steps=task.steps, data=task.custom_input_params
    )


def _fill_generation(task: GenerationTask, generation: Generation) -> None:
    task.output_str = generation.raw_text
    task.output_tokens = None if generation.token_ids is None else list(generation.token_ids)
    task.finish_reason = generation.finish_reason
    task.usage = generation.usage
    task.logprobs = task.cumulative_logprob = None
    if generation.logprobs is not None:
        tokens = list(generation.logprobs)
        task.logprobs = [_choices(token) for token in tokens]
        task.cumulative_logprob = sum(token.logprob or 0.0 for token in tokens)


def _choices(token: Token) -> dict[int | str, Logprob]:
    ranked = [(token, None), *((each, rank) for rank, each in enumerate(token.top_logprobs, 1))]
    return {
        each.text if each.id is None else each.id: Logprob(each.logprob, rank)
        for each, rank in ranked
        if each.logprob is not None
    }


def _fill_reward(task: RewardTask, reward: Reward) -> None:
    task.reward_value, task.step_scores = reward.score, reward.step_scores
