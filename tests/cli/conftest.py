import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import scaffold.workers
from scaffold.cli.main import main
from scaffold.cli.models import _announce_default
from tests.cli.fake_model import FakeModel

ROOT = Path(__file__).parents[2]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def mistake(self):
        """The one line that a user's mistake gets."""
        assert (self.code, self.out) == (2, "")
        *notes, line = self.err.splitlines()
        assert line.startswith("Error: ")
        assert all(note.startswith(("The input has", "Warning: ")) for note in notes)
        return line


@pytest.fixture(autouse=True)
def _own_folder_and_environment(tmp_path, monkeypatch):
    _announce_default.cache_clear()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    before, modules = dict(os.environ), set(sys.modules)
    for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY", "SCAFFOLD_DEBUG", "FORCE_COLOR"):
        os.environ.pop(name, None)
    yield
    os.environ.clear()
    os.environ.update(before)
    for name in set(sys.modules) - modules:
        if (tmp_path / f"{name}.py").exists():
            del sys.modules[name]


@pytest.fixture
def command(capsys):
    """Run a command line in this process."""

    def run(*args):
        capsys.readouterr()
        code = main([str(arg) for arg in args])
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def model(monkeypatch):
    fake = FakeModel()
    monkeypatch.setattr(scaffold.workers, "load_worker", fake.load)
    return fake


@pytest.fixture
def fake(command, model):
    """Like `command`, on the fake model."""
    return lambda name, *args: command(name, "--model", "m", *args)


@pytest.fixture
def fake_argv(monkeypatch):
    """The same, as the arguments of a new process."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    start = [sys.executable, "-m", "tests.cli.fake_model"]
    return lambda name, *args: [*start, name, "--model", "m", *map(str, args)]
