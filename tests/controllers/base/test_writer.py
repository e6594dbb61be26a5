"""An answer that is written in pieces comes out as one generation would."""

import random

import pytest

from scaffold import ConfigError, Generation, ScaffoldingLlm, Token, Worker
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
    TreeOfThoughts,
)
from scaffold.core.contracts.partial import PartialGeneration
from scaffold.core.contracts.text import StopScanner
from scaffold.core.contracts.tokens import TokenArray
from scaffold.testing import run_scripted
from tests.engine.support import tiny_worker
from tests.models import tiny_model


class Reciter(Worker):
    """Goes on with one text from wherever the prefix ends, a byte a token."""

    fingerprint = "reciter"

    def __init__(self, text, **defaults):
        self.text, self.defaults, self.tasks = text, defaults, []

    async def run_task(self, task):
        self.tasks.append(task)
        prefix = task.prefix or ""
        if not self.text.startswith(prefix):  # A probe, or a prefix that was spoilt.
            return Generation(text="")
        rest = self.text[len(prefix) :]
        texts = [text for each in rest for text in [""] * (len(each.encode()) - 1) + [each]]
        kept, scanner, tokens = texts[: task.max_tokens], StopScanner(task.stop or ()), []
        if kept[-1:] == [""]:
            kept[-1] = "\ufffd"
        for text in kept:
            if not scanner.stopped:
                tokens += scanner.push(Token(text=text, logprob=-1.0))
        tokens += scanner.flush()
        reason = "stop" if scanner.stopped or len(kept) == len(texts) else "length"
        return PartialGeneration().generation(tokens, reason, logprobs=True)


def write(method, worker, journal=None, **fields):
    with ScaffoldingLlm(method, worker, journal=journal) as llm:
        return llm.generate("q", **fields).output


def beam(**options):
    return BeamSearch(n=1, scorer=lambda task: 1, **options)


@pytest.mark.parametrize("chunk", [1, 2, 4, 5, 7])
def test_a_piece_may_end_inside_a_character(chunk):
    generation = write(Dynasor(chunk_tokens=chunk), Reciter("答案是鲸🐋")).generation
    assert (generation.text, generation.finish_reason) == ("答案是鲸🐋", "stop")
    assert "".join(token.text for token in generation.logprobs) == generation.text


def test_a_thought_that_is_closed_inside_a_character():
    worker = Reciter("<think>答案是鲸")
    write(BudgetForcing(max_thinking_tokens=11), worker)
    assert worker.tasks[1].prefix == "<think>答\n</think>\n\nFinal Answer:"


@pytest.mark.parametrize("method", [beam(), beam(max_steps=2), Dynasor(chunk_tokens=3)])
@pytest.mark.parametrize("by_default", [False, True])
def test_a_stop_string_that_spans_pieces_fires(method, by_default):
    stop = {"stop": "\n\nQuestion:"}
    worker = Reciter("So 4\n\nQuestion: and 5?\n\nSo 6", **stop if by_default else {})
    output = write(method, worker, **{} if by_default else stop)
    assert (output.text, output.answer, output.generation.finish_reason) == ("So 4", "4", "stop")


def test_a_step_that_completes_a_stop_string_ends_the_answer():
    script = ["So 4\n\nAlso", 0.5, "Question: and 5?\n\n", 0.25]
    run = run_scripted(BeamSearch(n=1, aggregate="product"), "q", script, stop="\n\nQuestion:")
    assert (run.output.text, run.output.score, run.output.cut_short) == ("So 4", 0.25, 0)
    assert run.tasks[-1].steps == ["So 4"]


def test_pieces_of_any_size_give_the_text_of_one_sample():
    pick = random.Random(0)
    for _ in range(30):
        text = "".join(pick.choices("ab\né", k=30))
        stops = ["".join(pick.choices("ab\né", k=pick.randint(2, 4)))]
        whole = write(Sample(), Reciter(text), stop=stops).generation
        for method in (Dynasor(chunk_tokens=pick.randint(1, 9)), beam(separator="\n")):
            pieced = write(method, Reciter(text), stop=stops, logprobs=0).generation
            assert pieced.raw_text == whole.raw_text
            assert "".join(token.text for token in pieced.logprobs) == whole.raw_text


def test_the_steps_are_those_of_the_whole_text():
    pick, seen = random.Random(0), []
    for _ in range(30):
        method = BeamSearch(n=1, scorer=lambda task: seen.append(task) or 1)
        write(method, Reciter("".join(pick.choices("a \n\n", k=40))))
    assert max(len(task.steps) for task in seen) > 3
    for task in seen:
        assert task.steps == [step.strip() for step in task.response.split("\n\n") if step.strip()]


@pytest.mark.parametrize("method", [beam(), beam(max_steps=2), Dynasor(chunk_tokens=4)])
def test_a_workers_default_caps_the_whole_answer(method):
    output = write(method, Reciter("one\n\ntwo\n\nthree\n\nfour", max_tokens=13))
    assert (output.text, output.cut_short) == ("one\n\ntwo\n\nthr", 1)


def test_budget_forcing_divides_a_workers_default():
    worker = Reciter("<think>" + "a" * 99, max_tokens=40)
    write(BudgetForcing(), worker)
    assert [task.max_tokens for task in worker.tasks] == [30, 10]


def test_a_workers_default_changes_no_task_of_a_search():
    worker = Reciter("one\n\ntwo\n\nthree", max_tokens=99)
    write(beam(), worker)
    assert [task.max_tokens for task in worker.tasks] == [99] * 3


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty"])
def test_a_penalty_counts_the_whole_answer(penalty):
    model = tiny_model()
    # Other bytes would not be the same tokens when they come back as text.
    model.generation_config.suppress_tokens = [*range(32), *range(127, 260)]
    fields = {penalty: 100.0, "temperature": 0, "max_tokens": 12}
    with tiny_worker(model) as worker:
        whole = write(Sample(), worker, **fields).text
        assert len(set(whole)) == 12
        assert (
            write(
                Dynasor(chunk_tokens=4, agree=9, probe_tokens=1), worker, **fields
            ).generation.text
            == whole
        )


def test_a_search_reads_each_log_probability_a_bounded_number_of_times(monkeypatch):

    joined, copied = TokenArray.joined, []
    monkeypatch.setattr(
        TokenArray, "joined", lambda parts: copied.append(sum(map(len, parts))) or joined(parts)
    )
    steps = [[Token(text="a", logprob=-1.0), Token(text="\n\n", logprob=-3.0)]] * 200
    method = BeamSearch(n=1, scorer=SelfConfidence(), max_steps=200)
    output = run_scripted(method, "q", steps).output
    assert (len(output.generation.logprobs), output.score) == (400, -2)
    assert sum(copied) <= 3 * 400


@pytest.mark.parametrize(
    ("method", "width"),
    [
        *((each, "n") for each in (MajorityVote, BestOfN, DeepConf, Judge, ParticleFilter)),
        *((each, "n") for each in (BeamSearch, DiverseTreeSearch, MCTS)),
        *((TreeOfThoughts, each) for each in ("b", "m", "samples")),
        (MCTS, "m"),
        (AdaptiveVote, "max_n"),
    ],
)
def test_a_width_has_a_limit(method, width):
    method(**{width: 1000})
    with pytest.raises(ConfigError, match="100000"):
        method(**{width: 100_000_000})


def test_widths_that_multiply_have_the_same_limit():
    with pytest.raises(ConfigError, match="1,000,000 samples"):
        MajorityVote(BudgetForcing(BestOfN(n=1000)), n=1000)
    with pytest.raises(ConfigError, match="The limit is 100,000"):
        TreeOfThoughts(b=1000, samples=1000)
