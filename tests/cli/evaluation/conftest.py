import json
from pathlib import Path

import pytest


@pytest.fixture
def save():
    def save(rows, name="in.jsonl"):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return name

    return save


@pytest.fixture
def load():
    return lambda name: [json.loads(line) for line in Path(name).read_text().splitlines()]


@pytest.fixture
def replying(command):
    """Runs `eval` on a model whose reply is a Python expression of its `task`."""

    def run(reply, *args):
        name = f"model_{len(list(Path().glob('model_*.py')))}.py"
        Path(name).write_text(
            "from scaffold.workers import FunctionWorker\n"
            f"model = FunctionWorker(lambda task: {reply}, name='replying')\n"
        )
        return command("eval", "--model", f"{name}:model", "--json", *args)

    return run
