"""A journal replays a worker that is unchanged, and no other."""

import asyncio
import functools
import os
import sqlite3
import sys
import threading

import pytest

from scaffold import Generation, ScaffoldingLlm, Worker, WorkerError
from scaffold.core.identity import pins
from scaffold.workers import FunctionWorker, WorkerPool
from tests.core.helpers import echo, run_one, run_script


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.fixture
def ask(journal):
    """The answer to one prompt, and whether it was replayed."""

    def run(worker):
        result = run_one(echo, worker, journal=journal)
        return result.text, result.trace.children[0].replayed

    return run


def define(source):
    names = {"FunctionWorker": FunctionWorker, "Worker": Worker, "Generation": Generation}
    exec(source, names)
    return names


CUSTOM = """
class Base(Worker):
    async def run_task(self, task): return Generation(text=str(self.answer()))
"""
# In each, the answer is the number that stands in place of `@`.
CHANGES = {
    "global": "X = @\nf = lambda task: str(X)",
    "closure": "f = (lambda x: lambda task: str(x))(@)",
    "helper": "def g(n): return h() if n else g(1)\ndef h(): return '@'\nf = lambda task: g(0)",
    "default": "def g(*, x=[@]): return str(x[0])\nf = lambda task: g()",
    "partial": "import functools\nf = functools.partial(lambda x, task: str(x['a']), {'a': @})",
    "cached": "import functools\ng = functools.cache(lambda: '@')\nf = lambda task: g()",
    "decorated": "import contextlib\ng = contextlib.contextmanager(lambda: (yield '@'))\n"
    "def f(task):\n with g() as x: return x",
    "bound": "class A:\n def m(self, task): return self.x\na = A(); a.x = '@'; f = a.m",
    "slots": "class A:\n __slots__ = ['x']\n def __call__(self, t): return self.x\n"
    "f = A(); f.x = '@'",
    "base class": "class A:\n x = property(lambda s: '@')\nclass B(A): pass\nf = lambda t: B().x",
    "dataclass": "import dataclasses\nA = dataclasses.make_dataclass('A', [('x', int, @)])\n"
    "a = A(); f = lambda task: str(a.x)",
    "pydantic": "import pydantic\nclass A(pydantic.BaseModel): x: int = @\n"
    "f = lambda t: str(A().x)",
    "enum": "import enum\nclass A(enum.Enum): x = @\nf = lambda task: str(A.x.value)",
    "module": "import types\nm = types.ModuleType('m'); m.x = '@'\nf = lambda task: m.x",
    "long list": "a = [(n, [0]) for n in range(99)]; a[70][1][0] = @\n"
    "f = lambda t: str(a[70][1][0])",
    "pattern": "import re\nr = re.compile('@')\nf = lambda task: r.pattern",
    "array": "import numpy as np\na = np.zeros(5000, int); a[2500] = @\nf = lambda t: str(a.sum())",
    "tensor": "import torch\nm = torch.nn.Linear(9, 1, bias=False)\n"
    "m.weight.data.fill_(0)[0, 4] = @\nf = lambda task: str(int(m.weight.sum()))",
    "argument": CUSTOM
    + "class W(Base):\n def __init__(self, x): self.answer = lambda: x\nw = W(@)",
    "method": CUSTOM + "class W(Base):\n def answer(self): return @\nw = W()",
    "attribute": CUSTOM + "w = Base(); w.answer = (@).__int__",
    "inner worker": "class W(Worker):\n"
    " async def run_task(self, t): return await self.w.run_task(t)\n"
    "async def g(task): return '@'\nw = W(); w.w = FunctionWorker(g)",
}


@pytest.mark.parametrize("source", CHANGES.values(), ids=CHANGES)
def test_a_changed_worker_runs_afresh_and_an_unchanged_one_replays(ask, source):
    def worker(number):
        names = define(source.replace("@", str(number)))
        return names.get("w") or FunctionWorker(names["f"])

    answers = [ask(worker(number)) for number in (1, 2, 1, 2)]
    assert answers == [("1", False), ("2", False), ("1", True), ("2", True)]


def test_another_process_with_another_hash_seed_replays(journal, tmp_path, monkeypatch):
    script = """
        import logging, threading
        from random import choice
        calls, lock, log, WORDS = [], threading.Lock(), logging.getLogger("x"), set("abcdefg")
        TALLY = sys.argv[2]
        class Own(Worker):
            def __init__(self): self.words, self.count = {frozenset(WORDS), "z"}, 0
            async def run_task(self, task):
                self.count += 1
                return Generation(text=f(task))
        def f(task):
            with lock, open(TALLY, "a") as tally:
                tally.write("x")
                calls.append(log.info(task.prompt in {"p", "q", "r"}))
            return choice(sorted(WORDS))
        for worker in (FunctionWorker(f), Own()):
            run_one(echo, worker, journal=sys.argv[1])
    """
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        run_script(script, journal, tmp_path / "tally")
    assert (tmp_path / "tally").read_text() == "xx"


def test_a_model_and_its_tokenizer_are_the_same_in_another_process(tiny_folder, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = "f = lambda task: (model, tokenizer)"
    script = f"""
        from transformers import AutoModelForCausalLM, AutoTokenizer
        model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
        tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
        {source}
        print(FunctionWorker(f).fingerprint)
    """
    names = define(source)
    names["model"] = AutoModelForCausalLM.from_pretrained(tiny_folder)
    names["tokenizer"] = AutoTokenizer.from_pretrained(tiny_folder)
    monkeypatch.setenv("PYTHONHASHSEED", "12345")
    assert run_script(script, tiny_folder)[0].strip() == FunctionWorker(names["f"]).fingerprint


COUNTING = """
import random
calls, count, CONFIG, SUFFIX, rng = [], 0, {"answer": "a"}, "", random.Random(0)
def f(task):
    global count
    count += 1
    calls.append((task, rng.random()))
    return CONFIG["answer"] + SUFFIX
"""


@pytest.mark.parametrize("wrap", [lambda worker: worker, lambda worker: WorkerPool([worker])])
def test_the_users_changes_count_and_the_workers_own_do_not(journal, wrap):
    names = define(COUNTING)
    with ScaffoldingLlm(echo, wrap(FunctionWorker(names["f"])), journal=journal) as llm:

        def ask_twice():
            return {llm.generate("q", seed=1).text for _ in range(2)}, names["count"]

        assert ask_twice() == ({"a"}, 1)
        names["SUFFIX"] = "!"
        assert ask_twice() == ({"a!"}, 2)
        names["CONFIG"]["answer"] = "b"
        assert ask_twice() == ({"b!"}, 3)
        names["CONFIG"]["answer"], names["SUFFIX"] = "a", ""
        names["calls"].clear()
        assert ask_twice() == ({"a"}, 3)


def test_a_new_worker_that_shares_an_old_ones_list_of_calls_replays(ask):
    calls = []
    answers = [ask(FunctionWorker(lambda task: calls.append(task) or "a")) for _ in range(3)]
    assert answers == [("a", False), ("a", True), ("a", True)]


def test_a_change_is_noticed_while_an_iterator_is_open(journal):
    names = define(COUNTING)
    with ScaffoldingLlm(echo, FunctionWorker(names["f"]), journal=journal) as llm:

        def prompts():
            yield "q"
            llm.generate("wait", seed=1)
            names["SUFFIX"] = "!"
            yield "wait"

        left_open = llm.generate_iter(prompts(), seed=1)
        assert [next(left_open).text for _ in range(2)][1] == "a!"
        names["CONFIG"]["answer"] = "b"
        assert llm.generate("wait", seed=1).text == "b!"


def test_weights_that_change_during_a_run_are_never_taken_for_the_old(journal, ask):
    import torch

    weight = torch.nn.Parameter(torch.zeros(1 << 18))
    worker = FunctionWorker(lambda task: str(int(weight[77])))
    with ScaffoldingLlm(echo, worker, journal=journal) as llm:
        for _ in llm.generate_iter(["q"]):
            weight.data[77] = 1
    assert ask(worker) == ("1", False)


def test_a_file_counts_by_its_content(ask, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "answer.txt"
    readers = [
        functools.partial(lambda path, task: path.read_text(), path),
        lambda task: (tmp_path / "answer.txt").read_text(),
        define("import pathlib\nf = lambda task: pathlib.Path('answer.txt').read_text()")["f"],
    ]
    for reader in readers:
        for text, is_replayed in [("a", False), ("b", False), ("a", True)]:
            path.write_text(text)
            assert ask(FunctionWorker(reader)) == (text, is_replayed)


def test_a_variable_of_the_environment_counts_unless_it_is_a_key(ask, monkeypatch):
    worker = FunctionWorker(lambda task: os.environ["MY_API_KEY"] and os.getenv("MY_MODEL"))
    for model, key, is_replayed in [("a", "1", False), ("b", "1", False), ("a", "2", True)]:
        monkeypatch.setenv("MY_MODEL", model)
        monkeypatch.setenv("MY_API_KEY", key)
        assert ask(worker) == (model, is_replayed)


def test_of_the_users_module_only_what_is_reached_counts(ask, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    source = "def f(task):\n from own_helpers import g\n return g()"
    for text, other, is_replayed in [("a", 1, False), ("b", 1, False), ("a", 2, True)]:
        (tmp_path / "own_helpers.py").write_text(f"g = lambda: {text!r}\nother = {other}")
        assert ask(FunctionWorker(define(source)["f"])) == (text, is_replayed)
        del sys.modules["own_helpers"]


@pytest.mark.parametrize("wrap", [lambda worker: worker, lambda worker: WorkerPool([worker])])
def test_nothing_is_replayed_of_a_worker_that_holds_a_connection(journal, caplog, wrap):
    base = sqlite3.connect(":memory:", check_same_thread=False)
    worker = FunctionWorker(lambda task: str(base.execute("PRAGMA user_version").fetchone()[0]))
    with ScaffoldingLlm(echo, wrap(worker), journal=journal) as llm:
        for version in "123":
            base.execute(f"PRAGMA user_version = {version}")
            assert llm.generate("q", seed=1).text == version
    base.close()
    [warning] = caplog.messages
    assert "a sqlite3.Connection in `base`" in warning
    assert "name=" in warning


def test_a_worker_is_looked_at_for_each_call_and_only_under_a_journal(journal, monkeypatch):
    walks, walk = [], pins.Walk
    monkeypatch.setattr(pins, "Walk", lambda *a, **k: walks.append(1) or walk(*a, **k))
    for settings, expected in [({}, 0), ({"journal": journal}, 2)]:
        with ScaffoldingLlm(echo, FunctionWorker(lambda task: "a"), **settings) as llm:
            assert len(list(llm.generate_iter(map(str, range(300))))) == 300
        assert len(walks) == expected


IS_DOWN = threading.Event()


class Connecting(Worker):
    async def start(self):
        if IS_DOWN.is_set():
            raise WorkerError("The server is down.")
        self.link = asyncio.get_running_loop()

    async def run_task(self, task):
        return Generation(text="a")


@pytest.mark.parametrize("wrap", [lambda worker: worker, lambda worker: WorkerPool([worker])])
def test_a_replay_starts_no_worker(ask, wrap):
    first = wrap(Connecting())
    assert [ask(first), ask(first)] == [("a", False), ("a", True)]
    IS_DOWN.set()
    try:
        assert ask(wrap(Connecting())) == ("a", True)
    finally:
        IS_DOWN.clear()


@pytest.mark.parametrize("wrap", [lambda worker: worker, lambda worker: WorkerPool([worker])])
@pytest.mark.parametrize("learnt", ["fingerprint", "defaults"])
def test_a_worker_that_learns_what_it_is_at_its_start_is_asked_first(ask, wrap, learnt):
    class Learning(Worker):
        fingerprint = "base"

        def __init__(self, served):
            self.served = served

        async def start(self):
            if self.served != "base" and learnt == "fingerprint":
                self.fingerprint = self.served
            elif self.served != "base":
                self.defaults = {"system": self.served}

        async def run_task(self, task):
            return Generation(text=self.served)

    answers = [ask(wrap(Learning(served))) for served in ("base", "tuned", "tuned", "base")]
    assert answers == [("base", False), ("tuned", False), ("tuned", True), ("base", True)]
