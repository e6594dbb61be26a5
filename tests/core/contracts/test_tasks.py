import pickle

import pytest
from pydantic import ValidationError

from scaffold import (
    CallTask,
    ConfigError,
    Generation,
    Reward,
    RewardTask,
    ScoreTask,
    ToolCallTask,
    ToolListTask,
)
from tests.core.helpers import run_script, say

CHAT = [{"role": "user", "content": "hi"}]


def test_tasks_and_results_are_frozen_values():
    task = say("hi", temperature=0, seed=0, stop="\n")
    assert (task.temperature, task.seed, task.stop, task.top_p) == (0, 0, ["\n"], None)
    assert pickle.loads(pickle.dumps(task)) == task
    assert Generation(text="a").raw_text == "a"
    for value, name in (
        (task, "prompt"),
        (Generation(text="a"), "text"),
        (Reward(score=1), "score"),
    ):
        with pytest.raises(ValidationError, match="frozen"):
            setattr(value, name, "b")


@pytest.mark.parametrize(
    "fields",
    [
        {"temprature": 1},
        {"max_tokens": 0},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"stop": [""]},
        {"prompt": []},
        {"prompt": ["a", "b"]},
        {"prompt": [{"content": "no role"}]},
    ],
)
def test_a_bad_field_is_named(fields):
    with pytest.raises(ValidationError, match=next(iter(fields))):
        say(**{"prompt": "hi"} | fields)


def test_default_tags():
    tasks = [
        say("q"),
        ScoreTask(prompt="q", continuation="a"),
        RewardTask(prompt="q", response="a"),
        ToolListTask(),
        ToolCallTask(name="f"),
        CallTask(fn=len),
    ]
    tags = ["generation", "generation", "reward", "tools", "tools", "call"]
    assert [task.worker_tag for task in tasks] == tags


def test_messages():
    assert say("hi").messages == say(CHAT).messages == CHAT
    assert say("hi", system="s").messages == [{"role": "system", "content": "s"}, *CHAT]
    with pytest.raises(ConfigError, match="token ids"):
        _ = say([1, 2]).messages
    with pytest.raises(ConfigError, match="drop one"):
        _ = say([{"role": "system", "content": "a"}], system="b").messages


def test_importing_loads_nothing_heavy():
    out, _ = run_script("""
        import scaffold.controllers
        print(sorted({"torch", "transformers", "openai", "sympy"} & sys.modules.keys()))
    """)
    assert out == "[]\n"
