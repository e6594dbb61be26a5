"""The commands with a user's own methods and workers, and with the slips in them."""

import json
import subprocess
from pathlib import Path

import pytest

import scaffold.workers
from scaffold.cli.commands.serve import _engine_stats
from tests.cli.fake_model import FakeModel

ATLAS = """
from scaffold import Generation, Task, Worker
from scaffold.workers import FunctionWorker

class Lookup(Task[str]):
    worker_tag: str = "atlas"

class Atlas(Worker):
    async def run_task(self, task):
        return f"known: {isinstance(task, Lookup)}"

class Parrot(Worker):
    defaults = {"max_tokens": 3, "top_k": 5}
    async def run_task(self, task):
        return Generation(text=f"{task.max_tokens} {task.top_k}")

class Fixed(Parrot):
    defaults = property(lambda self: {})

longest = FunctionWorker(lambda task: len(task.response))

def needs(path):
    return Atlas()

def nothing():
    pass

async def later():
    return Atlas()
"""
METHODS = """
import os, sys
from atlas import Lookup
from scaffold import GenerationTask

def debate(prompt):
    tasks = [GenerationTask(prompt=prompt, worker_tag=tag) for tag in ("generation", "rival")]
    return " / ".join([*(each.text for each in (yield tasks)), (yield Lookup())])

def chatty(prompt):
    print("thinking")
    os.system("echo from a child")
    return (yield GenerationTask(prompt=prompt))

def quits(prompt):
    yield []
    sys.exit(0)

def forgets(prompt):
    yield []
"""
DEBATE = ("--method", "mine.py:debate", "--worker", "rival=big", "--worker", "atlas=atlas.py:Atlas")


@pytest.fixture(autouse=True)
def files():
    Path("atlas.py").write_text(ATLAS)
    Path("mine.py").write_text(METHODS)
    Path("in.csv").write_text("question,answer\nsay 1,1\nsay 2,2\n")


@pytest.fixture
def loaded(monkeypatch):
    """A fake model of its own for each name that a command loads."""
    models = {}

    def load(name, **options):
        models[name] = FakeModel().load(name, **options)
        return models[name]

    monkeypatch.setattr(scaffold.workers, "load_worker", load)
    return models


def test_two_models_and_a_custom_worker_share_the_flags(command, loaded):
    outcome = command("ask", "say a", "-m", "small", *DEBATE, "--max-tokens", 7, "--dtype", "half")
    assert outcome == (0, "a / a / known: True\n", "")
    for name in ("small", "big"):
        assert [task.max_tokens for task in loaded[name].tasks] == [7]
        assert loaded[name].options["dtype"] == "half"


def test_the_default_models_sampling_is_for_it_alone(command, loaded, monkeypatch):
    monkeypatch.setattr("scaffold.cli.models._announce_default", lambda device: "small")
    assert command("ask", "say a", *DEBATE, "--top-p", 0.5).code == 0
    [small], [big] = loaded["small"].tasks, loaded["big"].tasks
    assert (small.temperature, small.top_p, big.temperature, big.top_p) == (0.7, 0.5, None, 0.5)


@pytest.mark.parametrize("args", [("ask", "hi"), ("run", "in.csv")])
def test_a_missing_worker_gets_the_flag_that_adds_it(fake, args):
    assert "--worker TAG=MODEL" in fake(*args, "--method", "mine.py:debate").err


def test_a_run_resumes_only_with_the_same_workers(command, loaded):
    run = ("run", "in.csv", "-o", "out.jsonl", "-m", "small", *DEBATE)
    assert command(*run).code == command(*run).code == 0
    assert loaded["big"].tasks == []
    other = [flag.replace("=big", "=bigger") for flag in run]
    assert "workers was {'rival': 'big'" in command(*other).mistake


def test_a_built_in_method_can_use_a_further_worker(command, loaded):
    flags = ("--method", "vote", "-n", 1, "--worker", "x=llama3:8b", "-O", "inner.worker_tag=x")
    assert command("ask", "say a", "-m", "small", *flags).out == "a\n"
    assert (len(loaded["small"].tasks), len(loaded["llama3:8b"].tasks)) == (0, 1)


def test_the_model_may_be_a_worker_whose_defaults_the_flags_add_to(command, loaded):
    ask = ("ask", "hi", "-m", "atlas.py:Parrot", "--method", "mine.py:chatty")
    assert command(*ask).out == "3 5\n"
    assert command(*ask, "--max-tokens", 9).out == "9 5\n"
    assert loaded == {}


def test_the_reward_model_may_be_a_worker(fake):
    flags = ("--method", "best-of-n", "-n", 2, "--reward-model", "atlas.py:longest", "--json")
    assert fake("ask", "say four", *flags).rows[0]["score"] == 4


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--worker", "big"], "TAG=MODEL"),
        (["--worker", "generation=big"], "belongs to --model"),
        (["--worker", "a=b", "--worker", "a=c"], "belongs to another --worker"),
        (["--worker", "a=b", "--method", "vote"], "Nothing would use --worker a"),
        (["--worker", "a=atlas.py"], "It has Atlas, Parrot, Fixed, longest."),
        (["--worker", "a=atlas.py:needs"], "missing a required argument: 'path'"),
        (["--reward-model", "atlas.py:needs"], "wrap it in FunctionWorker"),
        (["--worker", "a=atlas.py:later"], "is async"),
        (["--worker", "a=atlas.py:nothing"], "must be a Worker or make one, not NoneType"),
        (["-m", "atlas.py:Fixed", "--top-p", 0.5], "Make it a plain attribute"),
        (["-m", "atlas.py:Parrot", "--device", "cpu"], "--device is for a local model"),
        (["-m", "atlas.py:Parrot", "--base-url", "http://127.0.0.1:1"], "needs --model"),
        (["--temperature", "nan"], "temperature"),
    ],
)
def test_a_mistake_shows_before_a_model_loads(fake, model, flags, cause):
    assert cause in fake("ask", "hi", "--method", "mine.py:chatty", *flags).mistake
    assert model.name is None


@pytest.mark.parametrize(
    "args", [("ask", "hi", "--json"), ("run", "in.csv"), ("eval", "in.csv", "--json")]
)
def test_what_a_method_prints_goes_to_standard_error(fake, args):
    Path("mine.py").write_text(f"print('importing')\n{METHODS}")
    outcome = fake(*args, "--method", "mine.py:chatty")
    assert outcome.rows
    assert "importing\n" in outcome.err
    assert "thinking\n" in outcome.err


def test_so_does_what_its_child_process_prints_and_what_waits_in_a_buffer(fake_argv, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    buffered = "print('from Python', file=sys.__stdout__)\nctypes.CDLL(None).puts(b'from C')\n"
    Path("mine.py").write_text(f"import ctypes\n{METHODS}{buffered}")
    argv = fake_argv("ask", "say a", "--method", "mine.py:chatty", "--json")
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["text"] == "a"
    assert done.stderr == "thinking\nfrom a child\nfrom Python\nfrom C\n"


def test_serve_watches_the_engine_of_a_local_worker_and_of_its_subclass_alone(monkeypatch):
    class Local(FakeModel):  # The real one would load torch.
        def stats(self): ...

    class Logged(Local): ...

    class Counting(FakeModel):
        def stats(self): ...

    monkeypatch.setitem(vars(scaffold.workers), "LocalWorker", Local)
    assert _engine_stats(logged := Logged()) == logged.stats
    assert _engine_stats(Counting()) is _engine_stats(FakeModel()) is None


def test_a_reader_that_leaves_gets_no_error(fake_argv):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE}
    with subprocess.Popen(fake_argv("run", "-"), **pipes) as process:
        process.stdout.close()
        _, said = process.communicate(b"say a\n")
    assert (process.returncode, said) == (1, b"")


def test_sys_exit_is_an_error_that_names_its_line(fake):
    line = fake("ask", "hi", "--method", "mine.py:quits").mistake
    assert "sys.exit(0)" in line
    assert "mine.py, line 17" in line
    Path("script.py").write_text("raise SystemExit\n")
    assert "script.py, line 1" in fake("run", "in.csv", "--method", "script.py:f").mistake


def test_a_run_names_the_line_of_a_bug_once(fake):
    outcome = fake("run", "in.csv", "--method", "mine.py:quits")
    assert (outcome.code, len(outcome.rows)) == (1, 2)
    assert outcome.err.count("mine.py, line 17") == 1


@pytest.mark.parametrize("args", [("ask", "hi"), ("run", "in.csv")])
def test_a_forgotten_return_gets_a_warning(fake, args):
    assert "must `return` its output" in fake(*args, "--method", "mine.py:forgets").err


def test_a_file_does_not_replace_the_module_of_its_name(fake):
    Path("json.py").write_text(
        "import json\ndef f(prompt):\n    yield []\n    return json.dumps(prompt)\n"
    )
    assert fake("ask", "hi", "--method", "json.py:f").out == '"hi"\n'


def test_an_output_of_any_kind_gives_valid_json(fake):
    Path("odd.py").write_text(
        "from decimal import Decimal\n"
        "class Output:\n"
        "    text, score, confidence, candidates = '1', float('-inf'), Decimal(1), None\n"
        "def odd(prompt):\n    yield []\n    return Output()\n"
    )
    [result] = fake("ask", "hi", "--method", "odd.py:odd", "--json").rows
    assert (result["score"], result["confidence"]) == ("-Infinity", "1")
    [report] = fake("eval", "in.csv", "--method", "odd.py:odd", "--json").rows
    assert report["results"][1]["correct"] == 1
