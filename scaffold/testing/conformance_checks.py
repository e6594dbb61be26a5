"""What a generation worker must do. Each check compares the worker with itself, never with a
meaning, and is built so that a worker which ignores the field fails it."""

import json
import logging
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product
from logging.handlers import BufferingHandler

from scaffold.core.base.errors import RequestCancelled
from scaffold.core.contracts.results import Score
from scaffold.core.contracts.tasks import ScoreTask, Task
from scaffold.core.scheduler.run import GRACE_SECONDS
from scaffold.testing.conformance_subject import PROMPTS, TOKENS, Subject, expect, expect_equal

HOT = 2.0  # The highest temperature that OpenAI's API takes.
PARTIAL = "\N{REPLACEMENT CHARACTER}"  # Stands for bytes that a later token may complete.


def usage(subject: Subject) -> None:
    counts = subject.greedy.usage
    expect(counts.prompt_tokens > 0, "usage.prompt_tokens is 0")
    expect(counts.cached_tokens <= counts.prompt_tokens, "more tokens were cached than were given")
    expect_equal("usage.completion_tokens at max_tokens", counts.completion_tokens, TOKENS)
    expect(subject.greedy.text in subject.greedy.raw_text, "text is no part of raw_text")


def max_tokens(subject: Subject) -> None:
    short = subject.generate(max_tokens=TOKENS // 2)
    expect_equal("finish_reason", short.finish_reason, "length")
    expect_equal("usage.completion_tokens", short.usage.completion_tokens, TOKENS // 2)
    whole = subject.greedy.raw_text
    expect(
        short.raw_text != whole and whole.startswith(short.raw_text.rstrip(PARTIAL)),
        f"half the tokens gave {short.raw_text!r}, which is not the start of {whole!r}",
    )


def greedy(subject: Subject) -> None:
    expect_equal("a rerun at temperature 0", subject.generate().raw_text, subject.greedy.raw_text)


def sampling(subject: Subject) -> None:
    unset = "temperature" not in subject.worker.defaults
    task = subject.task(temperature=None if unset else HOT, max_tokens=2 * TOKENS)
    first = subject.run(task).raw_text
    expect(
        any(subject.run(task).raw_text != first for _ in range(12)),
        "13 samples were the same, but an unset temperature must not be greedy",
    )


def seed(subject: Subject) -> None:
    def sample(seed: int) -> str:
        return subject.generate(temperature=HOT, seed=seed).raw_text

    log, logger = BufferingHandler(capacity=1000), logging.getLogger("scaffold")
    logger.addHandler(log)
    try:
        first = sample(0)
    finally:
        logger.removeHandler(log)
    if any("seed" in record.getMessage() for record in log.buffer):
        return  # The one field that a worker may ignore, if it warns.
    expect_equal("a rerun with seed 0", sample(0), first)
    expect(any(sample(other) != first for other in range(1, 6)), "six seeds gave one text")


def truncation(subject: Subject, *, field: str, value: float) -> None:
    """`value` leaves only the likeliest token, however hot the sampling."""
    result = subject.generate(temperature=HOT, **{field: value})
    expect_equal(f"the text at {field}={value}", result.raw_text, subject.greedy.raw_text)


def penalty(subject: Subject, *, field: str, value: float) -> None:
    """`value` is a reward for repeating that no model can resist."""
    result = subject.generate(**{field: value})
    expect(result.raw_text != subject.greedy.raw_text, f"{field}={value} changed nothing")


def stop(subject: Subject) -> None:
    whole = subject.greedy.raw_text
    pieces = [whole[at : at + size] for size in (3, 2, 1) for at in range(len(whole) - size + 1)]
    pieces = [piece for piece in pieces if PARTIAL not in piece]
    mark = next((piece for piece in pieces if whole.find(piece) >= len(whole) // 3), pieces[0])
    wanted = whole[: whole.find(mark)]
    stops = ["never generated", mark]
    result = subject.generate(stop=stops)
    expect_equal(f"raw_text with the stop {mark!r}", result.raw_text, wanted)
    expect_equal("finish_reason", result.finish_reason, "stop")
    expect_equal(f"the stream with the stop {mark!r}", subject.stream(stop=stops)[0], wanted)


def ignore_eos(subject: Subject) -> None:
    result = subject.generate(prompt="Is water wet? Say yes or no.", ignore_eos=True, max_tokens=32)
    expect_equal("finish_reason", result.finish_reason, "length")
    expect_equal("usage.completion_tokens", result.usage.completion_tokens, 32)


def chat(subject: Subject) -> None:
    result = subject.generate(prompt=[{"role": "user", "content": subject.prompt}])
    expect_equal("the prompt as one user turn", result.raw_text, subject.greedy.raw_text)


def system(subject: Subject) -> None:
    _expect_longer_prompt(subject, system="Answer with care, and in full sentences. " * 5)


def prefix(subject: Subject) -> None:
    start = "Here is my answer, in three parts. First,"
    text = _expect_longer_prompt(subject, prefix=start)
    expect(not text.lstrip().startswith(start), "the result repeats the prefix")
    # One match is proof. One miss is none, since a prefix may be tokenised in another way.
    misses = []
    for prompt, so_far, rest in islice(_greedy_splits(subject), 8):
        got = subject.generate(prompt=prompt, prefix=so_far, max_tokens=TOKENS - 1).raw_text
        if got == rest:
            return
        misses.append(f"after {so_far!r} came {got!r} in place of {rest!r}")
    if len(misses) >= 5:
        raise AssertionError(f"the prefix is not continued: {misses[0]}")


def _greedy_splits(subject: Subject) -> Iterator[tuple[str, str, str]]:
    """A prompt, a prefix that ends in the model's own token, and what the model wrote next."""
    for start, prompt in product(("", "First:", "Well,", "1.", "So,"), PROMPTS):
        fields = {"prompt": prompt, "prefix": start or None}
        token = subject.generate(max_tokens=1, **fields).raw_text
        if token.strip() and PARTIAL not in token:
            whole = subject.generate(**fields).raw_text
            rest = whole.removeprefix(token)
            if len(set(rest)) > 1 and not whole.startswith(rest):  # Or a new turn could match.
                yield prompt, start + token, rest


def tools(subject: Subject) -> None:
    function = {"name": "now", "description": "The time.", "parameters": {"type": "object"}}
    _expect_longer_prompt(subject, tools=[{"type": "function", "function": function}])


def _expect_longer_prompt(subject: Subject, **fields: object) -> str:
    result = subject.generate(**fields)
    expect(
        result.usage.prompt_tokens > subject.greedy.usage.prompt_tokens,
        f"{', '.join(fields)} added no token to the prompt",
    )
    return result.raw_text


def raw(subject: Subject) -> None:
    tokens = subject.generate(raw=True, max_tokens=1).usage.prompt_tokens
    if tokens >= subject.greedy.usage.prompt_tokens:
        chat(subject)  # A model without a template refuses this, and takes all text raw.
        raise AssertionError("a raw prompt had as many tokens as one under the chat template")


def token_ids(subject: Subject) -> None:
    result = subject.generate(prompt=[72, 105, 33], max_tokens=1)
    expect_equal("usage.prompt_tokens for 3 token ids", result.usage.prompt_tokens, 3)


def logprobs(subject: Subject) -> None:
    for count in (0, 2):
        result = subject.generate(logprobs=count)
        tokens = result.logprobs or []
        expect(tokens, f"logprobs={count} gave no tokens")
        expect_equal("the tokens' text", "".join(token.text for token in tokens), result.raw_text)
        for token in tokens:
            expect(token.logprob is not None and token.logprob <= 0, f"bad logprob in {token!r}")
            expect_equal("the number of alternatives", len(token.top_logprobs), count)
            expect(
                all(
                    (other.logprob or 0) <= (token.logprob or 0) + 1e-4
                    for other in token.top_logprobs
                ),
                f"a greedy token is less likely than its alternative: {token!r}",
            )


def json_schema(subject: Subject) -> None:
    schema = {
        "type": "object",
        "properties": {"k": {"type": "string", "enum": ["x"]}},
        "required": ["k"],
        "additionalProperties": False,
    }
    result = subject.generate(json_schema=schema, max_tokens=24)
    compact, only = "".join(result.text.split()), json.dumps({"k": "x"}, separators=(",", ":"))
    cut = result.finish_reason == "length" and only.startswith(compact)
    expect(compact == only or cut, f"{result.text!r} does not fit the schema")


def streaming(subject: Subject) -> None:
    shown, result = subject.stream()
    expect_equal("the streamed text", shown, result.raw_text)
    expect_equal("raw_text when streaming", result.raw_text, subject.greedy.raw_text)
    expect_equal("usage.completion_tokens", result.usage.completion_tokens, TOKENS)


def stop_when(subject: Subject) -> None:
    result = subject.generate(stop_when=lambda token: bool(token.text))
    expect_equal("finish_reason", result.finish_reason, "stop_when")
    expect(subject.greedy.raw_text.startswith(result.raw_text), f"{result.raw_text!r} is no start")
    expect(result.usage.completion_tokens > 0, "a cut generation counted no tokens")


def concurrency(subject: Subject) -> None:
    tasks = [subject.task(prompt=subject.prompt + " Go on." * n, max_tokens=n) for n in (1, 2, 3)]
    together = subject.run(tasks * 2)
    alone = [subject.run(task) for task in tasks] * 2
    # Not their text, which the company in a batch may change in 16 bits.
    for got, wanted in zip(together, alone, strict=True):
        expect_equal("usage.prompt_tokens", got.usage.prompt_tokens, wanted.usage.prompt_tokens)


def cancellation(subject: Subject) -> None:
    handle = subject.submit(subject.task(max_tokens=256), stream=True)
    next(iter(handle), None)
    handle.cancel()
    started = time.monotonic()
    try:
        handle.result()
    except RequestCancelled:
        # After its grace, the scheduler resolves the handle without the worker.
        expect(time.monotonic() - started < GRACE_SECONDS * 0.95, "a cancelled task went on")
    expect(handle.usage.completion_tokens > 0, "a cancelled generation counted no tokens")
    expect_equal("the next generation", subject.generate().raw_text, subject.greedy.raw_text)


def score(subject: Subject) -> None:
    result = subject.run(ScoreTask(prompt=subject.prompt, continuation="Once upon a time"))
    expect(isinstance(result, Score), f"a ScoreTask gave {result!r}")
    total = sum(token.logprob for token in result.logprobs)
    expect(total < 0 and math.isclose(total, result.total, rel_tol=1e-4), "total is not the sum")
    text = "".join(token.text for token in result.logprobs)
    expect_equal("the scored text", text.strip(), "Once upon a time")


class UnknownTask(Task[None]):
    """A task that no worker has heard of."""


def unknown_task(subject: Subject) -> None:
    result = subject.run(UnknownTask())
    raise AssertionError(f"a task of an unknown type gave {result!r}, not an error")


def fingerprint(subject: Subject) -> None:
    subject.generate(max_tokens=1)
    before = subject.worker.fingerprint
    expect(before and isinstance(before, str), f"the fingerprint is {before!r}")
    subject.generate(max_tokens=1)
    expect_equal("the fingerprint after a task", subject.worker.fingerprint, before)


# Each check, and the words of which a refusal must hold one. No words: it cannot be refused.
CHECKS: dict[str, tuple[Callable[[Subject], None], tuple[str, ...]]] = {
    "usage": (usage, ()),
    "max_tokens": (max_tokens, ()),
    "greedy": (greedy, ()),
    "sampling": (sampling, ()),
    "seed": (seed, ("seed",)),
    **{
        field: (partial(check, field=field, value=value), (field,))
        for check, field, value in (
            (truncation, "top_k", 1),
            (truncation, "top_p", 1e-6),
            (truncation, "min_p", 1.0),
            (penalty, "presence_penalty", -100.0),
            (penalty, "frequency_penalty", -100.0),
            (penalty, "repetition_penalty", 0.01),
        )
    },
    "stop": (stop, ("stop",)),
    "ignore_eos": (ignore_eos, ("ignore_eos",)),
    "chat": (chat, ("template",)),
    "system": (system, ("system", "template")),
    "prefix": (prefix, ("prefix",)),
    "raw": (raw, ("raw", "template")),
    "token_ids": (token_ids, ("token ids",)),
    "logprobs": (logprobs, ("logprobs",)),
    "json_schema": (json_schema, ("json_schema",)),
    "tools": (tools, ("tools", "template")),
    "streaming": (streaming, ()),
    "stop_when": (stop_when, ("stop_when",)),
    "concurrency": (concurrency, ()),
    "cancellation": (cancellation, ()),
    "score": (score, ("ScoreTask",)),
    "unknown_task": (unknown_task, ("UnknownTask",)),
    "fingerprint": (fingerprint, ()),
}
