import io
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import scaffold.workers
from scaffold import Generation, ToolCall
from scaffold.cli.models import default_model
from tests.models import SMOL, byte_tokenizer, tiny_model
from tests.remote.fake_server import FakeServer, Status, answer

METHODS = """
from dataclasses import dataclass
from scaffold import Controller, GenerationTask
from scaffold.controllers import MajorityVote

def shout(prompt, *, mark="!"):
    return (yield GenerationTask(prompt=prompt)).text.upper() + mark

class Repeat(Controller):
    def __init__(self, n=1):
        self.n = n
    def generate(self, prompt):
        return "+".join(each.text for each in (yield [GenerationTask(prompt=prompt)] * self.n))

vote = MajorityVote(n=2, early_stop=False)

def broken(prompt):
    yield GenerationTask(prompt=prompt)
    return {}["missing"]

number = 3
"""


def test_the_answer_alone_goes_to_standard_output(fake):
    assert fake("ask", "say hello there") == (0, "hello there\n", "")


def test_the_prompt_can_be_piped_in(fake, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("say piped\n"))
    assert fake("ask").out == "piped\n"


def test_flags_reach_every_sample(fake, model):
    flags = ["--system", "Be brief.", "--max-tokens", 9, "--temperature", 0, "--seed", 0]
    outcome = fake("ask", "2+3", "--method", "vote", "-n", 5, "-O", "early-stop=false", *flags)
    assert outcome.out.endswith("gives 5\n")
    assert len({task.seed for task in model.tasks}) == 5
    assert {(t.system, t.max_tokens, t.temperature) for t in model.tasks} == {("Be brief.", 9, 0)}


def test_json_holds_the_winner_and_the_candidates(fake):
    [result] = fake("ask", "2+3", "--method", "best-of-n", "-n", 4, "--seed", 1, "--json").rows
    best = max(result["candidates"], key=lambda each: each["score"])
    assert (result["text"], result["answer"]) == (best["text"], best["answer"])
    assert (len(result["candidates"]), result["usage"]["completion_tokens"]) == (4, 16)


def test_escapes_are_spelled_out_as_text_and_exact_in_json(fake):
    text = "\x1b]0;title\x07\x9b2J [red]é"
    assert fake("ask", f"say {text}").out == "\\x1b]0;title\\x07\\x9b2J [red]é\n"
    printed = fake("ask", f"say {text}", "--json").out
    assert printed.isascii()
    assert json.loads(printed)["text"] == text


@pytest.mark.parametrize(
    ("flags", "text", "calls"),
    [
        (["--method", "mine.py:shout"], "A!", 1),
        (["--method", "mine.py:shout", "-O", "mark=?"], "A?", 1),
        (["--method", "mine.py:Repeat", "-n", 3], "a+a+a", 3),
        (["--method", "mine.py:vote", "-n", 3], "a", 3),
    ],
)
def test_a_method_from_a_file_gets_options_and_sampling(fake, model, flags, text, calls):
    Path("mine.py").write_text(METHODS)
    assert fake("ask", "say a", "--max-tokens", 7, *flags).out == f"{text}\n"
    assert [task.max_tokens for task in model.tasks] == [7] * calls


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--nonsense"], "No such option: --nonsense"),
        (["--max-tokens", 0], "--max-tokens"),
        (["--temperature", "nan"], "temperature"),
        (["--timeout", -1], "timeout must be a positive number"),
        (["--method", "voet"], "The methods are sample, vote"),
        (["-n", 4], "Try vote"),
        (["-O", "early_stop"], "NAME=VALUE"),
        (["--method", "vote", "-O", "colour=red"], "no option 'colour'"),
        (["--method", "best-of-n", "-O", "scorer=reward"], "--reward-model"),
        (["--method", "vote", "--reward-model", "r"], "Nothing would use --reward-model"),
        (["--method", "tools"], "--mcp COMMAND"),
        (["--method", "vote", "-O", "inner=tools"], "--mcp COMMAND"),
        (["--mcp", "server"], "Nothing would use --mcp"),
        (["--method", "tools", "--mcp", "./no-server"], "Cannot connect to the MCP server"),
        (["--method", "tools", "--mcp", "it's"], "No closing quotation"),
        (["--method", "mine.py"], "mine.py:NAME. It has shout, Repeat, vote, broken."),
        (["--method", "shout"], "path/to/file.py:name"),
        (["--method", "mine.py:GenerationTask"], "not a Controller"),
        (["-m", "vote"], "write --method vote"),
        (["--method", "gone.py:f"], "no Python file gone.py"),
        (["--method", "mine.py:nothing"], "It has shout"),
        (["--method", "mine.py:number"], "must be a generator function"),
        (["--method", "mine.py:shout", "-n", 2], "unexpected keyword argument 'n'"),
        (["--method", "mine.py:broken"], "mine.py, line 19"),
        (["--method", "syntax.py:f"], "syntax.py, line 1"),
        (["--base-url", "http://127.0.0.1:1", "--dtype", "float32"], "--dtype is for a local"),
    ],
)
def test_a_mistake_gets_one_line(fake, flags, cause):
    Path("mine.py").write_text(METHODS)
    Path("syntax.py").write_text("def f(:\n")
    assert cause in fake("ask", "1+1", *flags).mistake


def test_a_nested_method_calls_the_tools_of_every_server(command, monkeypatch):
    def model(task):
        if results := [turn["content"] for turn in task.messages if turn["role"] == "tool"]:
            return " ".join(results)
        calls = [ToolCall(name=tool["function"]["name"], arguments={}) for tool in task.tools]
        return Generation(text="", tool_calls=calls)

    worker = scaffold.workers.FunctionWorker(model)
    monkeypatch.setattr(scaffold.workers, "load_worker", lambda *args, **options: worker)
    Path("server.py").write_text(
        "import sys\n"
        "from mcp.server import MCPServer\n"
        "server = MCPServer('test')\n"
        "server.add_tool(lambda: sys.argv[1].upper(), name=sys.argv[1])\n"
        "server.run()\n"
    )
    flags = [f"--mcp={shlex.join([sys.executable, 'server.py', name])}" for name in ("a", "b")]
    outcome = command("ask", "hi", "-m", "m", "--method=vote", "-n2", "-Oinner=tools", *flags)
    assert outcome == (0, "A B\n", "")


def test_a_method_that_imports_transformers_brings_no_bar_into_a_pipe(fake):
    os.environ.pop("HF_HUB_DISABLE_PROGRESS_BARS", None)
    Path("mine.py").write_text(
        "import os\n"
        "AT_IMPORT = os.environ.get('HF_HUB_DISABLE_PROGRESS_BARS')\n"
        "def seen(prompt):\n    yield []\n    return AT_IMPORT\n"
    )
    assert fake("ask", "hi", "--method", "mine.py:seen").out == "1\n"


def test_debug_gives_the_traceback(fake, monkeypatch):
    Path("mine.py").write_text(METHODS)
    monkeypatch.setenv("SCAFFOLD_DEBUG", "1")
    outcome = fake("ask", "1+1", "--method", "mine.py:broken")
    assert outcome.code == 2
    assert 'mine.py", line 19, in broken' in outcome.err


def test_a_missing_extra_gets_a_hint(fake, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    Path("in.parquet").touch()
    assert "pip install '.[parquet]'" in fake("run", "in.parquet").mistake


@pytest.mark.parametrize(
    ("flags", "remote"),
    [([], True), (["--base-url", ""], False), (["--device", "cpu"], False), (["-m", "."], False)],
)
def test_the_environment_names_a_server_unless_the_flags_are_local(fake, model, flags, remote):
    url = "http://user:secret@127.0.0.1:1/v1"
    Path(".env").write_text(f"OPENAI_BASE_URL={url}\n", encoding="utf-8-sig")
    outcome = fake("ask", "1+1", *flags)
    assert model.options["base_url"] == (url if remote else None)
    assert ("127.0.0.1:1" in outcome.err) == remote
    assert "secret" not in outcome.err


def test_the_environment_wins_over_dotenv(fake, model, monkeypatch):
    Path(".env").write_text("OPENAI_BASE_URL=http://127.0.0.1:1\n")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:2")
    fake("ask", "1+1")
    assert model.options["base_url"] == "http://127.0.0.1:2"


def test_the_default_model_is_local_and_named(command, model, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1")
    outcome = command("ask", "1+1")
    assert model.options["base_url"] is None
    assert f"Using {model.name}." in outcome.err
    assert model.tasks[0].temperature == 0.7


def test_the_default_model_fits_the_machine():
    assert default_model("cpu", 2 * 2**30) == SMOL
    assert "360M" in default_model("cpu", 512 * 2**30)
    assert "1.5B" in default_model("gpu", 8 * 2**30)
    assert "4B" in default_model("gpu", 24 * 2**30)


def test_a_real_model_with_a_real_reward_model(command, tiny_folder):
    from transformers import AutoModelForSequenceClassification

    config = tiny_model(num_labels=1).config
    AutoModelForSequenceClassification.from_config(config).save_pretrained("reward")
    byte_tokenizer().save_pretrained("reward")
    flags = ["-m", tiny_folder, "--dtype", "float32", "--max-tokens", 6, "--seed", 3, "--json"]
    flags += ["--method", "best-of-n", "-n", 3]
    [own] = command("ask", "hi", *flags).rows
    [scored] = command("ask", "hi", *flags, "--reward-model", "reward").rows
    assert [c["text"] for c in own["candidates"]] == [c["text"] for c in scored["candidates"]]
    assert (own["usage"]["calls"], scored["usage"]["calls"]) == (3, 6)
    flags += ["--reward-model", "reward", "--reward-option"]
    assert "no reward option" in command("ask", "hi", *flags, "colour=red").err
    assert "takes 1 to 2" in command("ask", "hi", *flags, "max_length=2").err
    assert "no folder" in command("ask", "hi", "-m", "./nowhere").mistake


def test_a_server_gets_the_key_from_dotenv_and_no_error_shows_it(command):
    Path(".env").write_text("OPENAI_API_KEY=sk-secret\n")
    refusal = Status(401, {"error": {"message": "Bad key sk-secret \x1b[2J"}})
    with FakeServer(answer("Hello"), refusal) as server:
        flags = ("ask", "hi", "--model", "model", "--base-url", server.url)
        assert command(*flags) == (0, "Hello\n", "")
        line = command(*flags).mistake
    assert "Bearer sk-secret" in dict(server.headers[0]).values()
    assert "401" in line
    assert "sk-secret" not in line
    assert "\x1b" not in line


def test_help_loads_no_heavy_library():
    code = (
        "import sys; from scaffold.cli.main import main;"
        "main([]); main(['eval', '--help']);"
        "print({'torch', 'transformers', 'openai', 'matplotlib', 'fastapi'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, env=os.environ)
    assert "--max-tokens" in printed
    assert printed.endswith("set()\n")
