"""Every method through the real scheduler and the real engine."""

import zlib

import pytest

from scaffold import GenerationTask, ScaffoldingLlm, ScaffoldingOutput
from scaffold.controllers import AdaptiveVote, BeamSearch, BestOfN, DeepConf, MajorityVote, Sample
from scaffold.controllers.registry import METHODS, build_method
from scaffold.workers import FunctionWorker, LocalWorker

STEPS = {"n": 2, "max_steps": 2, "separator": " "}
SMALL = {
    "sample": {},
    "vote": {"n": 3},
    "adaptive-vote": {"max_n": 5},
    "lead-vote": {"max_n": 4},
    "best-of-n": {"n": 3},
    "select": {"n": 3, "sampling.max_tokens": 24},
    "aggregate": {"n": 2, "k": 2, "rounds": 2},
    "cascade": {"fallback.n": 2},
    "beam": STEPS,
    "dvts": STEPS,
    "particle-filter": STEPS,
    "mcts": STEPS | {"m": 2},
    "tot": {"b": 1, "m": 2, "max_steps": 1, "scorer": "reward"},
    "deepconf": {"n": 4, "warmup": 2, "window_tokens": 3, "keep": 50},
    "dynasor": {"chunk_tokens": 4, "probe_tokens": 4},
    "budget-forcing": {"min_thinking_tokens": 6},
    "self-refine": {"max_rounds": 1, "critique_tokens": 6},
}


async def arbitrary_reward(task):
    return zlib.crc32(task.response.encode()) / 2**32


def serve(method, model, **options):
    workers = {"generation": model, "reward": FunctionWorker(arbitrary_reward)}
    return ScaffoldingLlm(method, workers, seed=0, **options)


@pytest.fixture(scope="module")
def tiny(tiny_folder):
    with LocalWorker(tiny_folder, device="cpu", dtype="float32") as worker:
        yield worker


def test_no_method_is_left_out():
    assert METHODS.keys() - SMALL.keys() == {"tools"}  # It has tests of its own.


def test_every_method_runs_on_smollm2(smol):
    def any_method(prompt, name):
        return (yield from build_method(name, options=SMALL[name])(prompt, max_tokens=10))

    with serve(any_method, smol) as llm:
        results = {name: llm.generate_async("What is 2 + 2?", name=name) for name in SMALL}
        for name, result in results.items():
            assert result.text.strip(), name
            assert result.output.failed == 0, name
            assert result.output.generation.usage.completion_tokens <= 10, name


@pytest.mark.parametrize("name", ["lead-vote", "select", "aggregate", "cascade"])
def test_a_method_keeps_to_its_seed_and_resumes_with_no_call(smol, tmp_path, name):
    method = build_method(name, sampling={"max_tokens": 16, "stop": "."}, options=SMALL[name])

    def run(**options):
        before = smol.stats().generated_tokens
        with serve(method, smol, **options) as llm:
            result = llm.generate("Name a colour.")
        tasks = [node.task for node in result.trace.walk() if isinstance(node.task, GenerationTask)]
        return result.text, tasks, smol.stats().generated_tokens - before

    text, tasks, spent = run(journal=tmp_path / "journal")
    assert spent
    assert run(journal=tmp_path / "journal") == (text, tasks, 0)
    assert run()[:2] == (text, tasks)
    if name in ("select", "aggregate"):
        assert "Solution 1:" in tasks[-1].prompt


@pytest.mark.parametrize("budget", [3, 17])
@pytest.mark.parametrize("name", SMALL)
def test_under_a_budget_a_method_answers_from_what_it_has(tiny, name, budget):
    method = build_method(
        name, sampling={"max_tokens": 24, "ignore_eos": True}, options=SMALL[name]
    )
    with serve(method, tiny, token_budget=budget) as llm:
        result = llm.generate("q")
    assert result.usage.completion_tokens == budget
    assert result.text
    assert (result.output.budget_exceeded, result.output.failed) == (True, 0)


@pytest.mark.parametrize(
    "method",
    [
        MajorityVote(BeamSearch(n=2, m=2, max_steps=3, separator="\ufffd"), n=3, extract=len),
        BestOfN(MajorityVote(n=3, extract=len), n=2),
    ],
    ids=["vote over beams", "best of votes"],
)
def test_nested_methods_do_not_depend_on_the_cap(tiny, method):
    def outline(output):
        return output.text, output.score, output.confidence, list(map(outline, output.candidates))

    def outputs(cap):
        with serve(method, tiny, max_parallel_requests=cap) as llm:
            return [
                outline(result.output) for result in llm.generate(list("abcdefgh"), max_tokens=8)
            ]

    alone = outputs(1)
    assert alone == outputs(64)
    assert len(set(map(repr, alone))) == 8


def generated(worker, method):
    """The output, and the tokens that the engine itself counts for it."""
    before = worker.stats().generated_tokens
    with serve(method, worker) as llm:
        output = llm.generate("q").output
    return output, worker.stats().generated_tokens - before


def whole(prompt, tokens):
    """A sample of just so many tokens that counts as finished, which a random model's never is."""
    reply = yield GenerationTask(prompt=prompt, max_tokens=tokens, ignore_eos=True)
    ended = reply.model_copy(update={"finish_reason": "stop"})
    return ScaffoldingOutput(text=reply.text, answer="same", generation=ended)


def test_an_adaptive_vote_draws_no_more_than_it_needs(tiny):
    assert generated(tiny, AdaptiveVote(lambda prompt: whole(prompt, 10)))[1] == 4 * 10


def test_good_enough_stops_the_other_samples(tiny):
    lengths = iter([4, 450, 450, 450])

    def uneven(prompt):
        return (yield from whole(prompt, next(lengths)))

    output, tokens = generated(tiny, BestOfN(uneven, n=4, good_enough=0.0))
    assert len(output.candidates) == 1
    assert tokens < 450 * 3 / 2


def test_deepconf_stops_the_traces_that_it_cuts(tiny):
    sample = Sample(max_tokens=200, ignore_eos=True)
    method = DeepConf(
        sample, n=14, warmup=6, window_tokens=4, top_logprobs=2, extract=lambda text: None
    )
    output, tokens = generated(tiny, method)
    later = [trace.generation for trace in output.candidates[6:]]
    saved = sum(200 - trace.usage.completion_tokens for trace in later)
    assert saved > 400
    assert tokens < 14 * 200 - saved / 2
