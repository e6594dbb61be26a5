"""A journal and its page grow with the new text only."""

import json
import random
import tracemalloc

import pytest

from benchmarks.overhead.long_traces import METHODS, Scripted, run
from scaffold import Generation, Token, Worker
from scaffold.core.contracts.tokens import TokenArray
from scaffold.core.journal.hashes import Hashes
from scaffold.core.trace.repeats import Repeats
from scaffold.runs.view.page import write_page
from tests.core.helpers import After, echo, run_one


def results(result):
    return [node.result for node in result.trace.walk() if node.task and node.status == "done"]


@pytest.mark.parametrize(("method", "steps"), [*zip(METHODS, (10, 6, 2), strict=True)])
def test_ten_times_the_steps_give_at_most_13_times_the_journal_and_page(tmp_path, method, steps):
    sizes = []
    for count in (steps, 10 * steps):
        journal, page = tmp_path / f"{count}.jsonl", tmp_path / "page.html"
        first = run(
            method, count, journal, Scripted(16 if method == "beam search" else 64, ids=True)
        )
        write_page(journal, page)
        sizes.append((journal.stat().st_size, page.stat().st_size, len(first._repr_html_())))
    assert max(long / short for short, long in zip(*sizes, strict=True)) <= 13, sizes
    model = Scripted(16 if method == "beam search" else 64, ids=True)
    assert results(run(method, count, journal, model)) == results(first)
    assert (model.calls, journal.stat().st_size) == (0, sizes[1][0])


@pytest.mark.parametrize("join", ["".join, list])
def test_every_cut_field_can_be_put_together_again(join):
    rng, repeats, whole = random.Random(0), Repeats(), [join([])]
    for step in range(1, 300):
        base = rng.choice(whole[-9:])
        kept = len(base) - rng.choice([0, 0, 1, len(base) // 2])
        whole.append(base[:kept] + join(rng.choices('ab\n"鲸', k=rng.randrange(90))))
        node = {"path": [step], "task": {"field": whole[step]}}
        repeats.cut_task(node)
        repeat = node.get("repeats", {}).get("field", {"path": [0], "count": 0})
        assert whole[repeat["path"][0]][: repeat["count"]] + node["task"]["field"] == whole[step]


def test_a_lists_hash_depends_on_its_content_alone():
    rng, hashes, chat, seen = random.Random(0), Hashes(), [], {}
    for _ in range(200):
        if chat and rng.random() < 0.3:
            rng.choice(chat)["content"] = rng.choice([1, 1.0, True, "1"])
        else:
            chat.append({"role": "user", "content": "a"})
        assert hashes.condense(chat) == Hashes().condense(chat)
        assert seen.setdefault(str(hashes.condense(chat)), json.dumps(chat)) == json.dumps(chat)


class Thinker(Worker):
    fingerprint = "thinker"

    async def run_task(self, task):
        raise AssertionError("A watched task is streamed.")

    async def stream_task(self, task):
        others = TokenArray.of(Token(text=f"t{n}", id=n, logprob=-n / 7) for n in range(20))
        for n in range(2000):
            yield Token(text="a", id=n, logprob=-n / 3, top_logprobs=others)
        self.held = tracemalloc.get_traced_memory()[0]
        yield Token(text="!")
        yield Generation(text="never reached")


@pytest.mark.parametrize("logprobs", [None, 20])
def test_watched_tokens_stay_in_arrays(tmp_path, logprobs):
    def controller(prompt):
        return echo(prompt, stop_when=After(2001), logprobs=logprobs)

    journal, worker = tmp_path / "run.jsonl", Thinker()
    tracemalloc.start()
    try:
        first = run_one(controller, worker, journal=journal).output
    finally:
        tracemalloc.stop()
    assert worker.held < 2000 * 550
    assert journal.stat().st_size < 2000 * 500
    again = run_one(controller, Thinker(), journal=journal)
    assert (again.output, again.trace.children[0].replayed) == (first, True)


def test_a_journal_makes_no_token(tmp_path, monkeypatch):
    class Whole(Thinker):
        async def run_task(self, task):
            return result

    top = [Token(text="b", logprob=-1e999)]
    result = Generation(text="a", logprobs=[Token(text="a", id=1, top_logprobs=top)])
    for name in ("__getitem__", "dump"):
        monkeypatch.delattr(TokenArray, name)
    for replayed in (False, True):
        handle = run_one(echo, Whole(), journal=tmp_path / "run.jsonl")
        assert (handle.output, handle.trace.children[0].replayed) == (result, replayed)
