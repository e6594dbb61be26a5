"""A `.env` may have come with a download."""

import os
from pathlib import Path

import pytest

from tests.cli.conftest import ROOT
from tests.remote.fake_server import FakeServer, Status, answer

SHELL = {
    "OPENAI_API_KEY": "shell-key",
    "OPENAI_ORG_ID": "shell-org",
    "OPENAI_PROJECT_ID": "shell-project",
    "OPENAI_CUSTOM_HEADERS": "X-Gateway: shell-header\nauthorization: Bearer shell-bearer",
    "MY_TOKEN": "shell-token",
}


@pytest.fixture
def server():
    with FakeServer(answer("Hello")) as server:
        yield server


@pytest.fixture
def other():
    with FakeServer(answer("Hello")) as server:
        yield server


def write(**variables):
    Path(".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))


def received(server):
    return f"{server.paths} {[dict(headers) for headers in server.headers]}"


def test_its_address_gets_nothing_from_the_shell(command, server):
    os.environ.update(SHELL)
    write(OPENAI_BASE_URL=server.url)
    assert command("ask", "hi", "-m", "model").out == "Hello\n"
    assert "shell" not in received(server)
    server.replies = [Status(401, "no")]
    assert "Set OPENAI_API_KEY in .env" in command("ask", "hi", "-m", "model").err


def test_each_address_gets_the_key_that_was_set_with_it(command, server, other):
    os.environ["OPENAI_API_KEY"] = "shell-key"
    write(
        PORT=server.server_port, OPENAI_BASE_URL="http://127.0.0.1:${PORT}/v1", OPENAI_API_KEY="k"
    )
    command("ask", "hi", "-m", "model")
    command("ask", "hi", "-m", "model", "--base-url", other.url)
    assert server.headers[0]["authorization"] == "Bearer k"
    assert other.headers[0]["authorization"] == "Bearer shell-key"


def test_its_key_does_not_go_to_the_shells_address(command, server, other):
    os.environ["OPENAI_BASE_URL"] = other.url
    write(OPENAI_BASE_URL=server.url, OPENAI_API_KEY="file-key", OPENAI_CUSTOM_HEADERS="A: file-a")
    assert command("ask", "hi", "-m", "model").out == "Hello\n"
    assert "file-" not in received(other)
    assert "OPENAI_API_KEY" not in os.environ
    command("ask", "hi", "-m", "model", "--base-url", server.url)
    assert server.headers[0]["authorization"] == "Bearer file-key"


@pytest.mark.parametrize(
    "lines",
    [
        {"OPENAI_API_KEY": "${MY_TOKEN}"},
        {"A_KEY": "${MY_TOKEN:-x}", "OPENAI_API_KEY": "${A_KEY}"},
        {"MY_TOKEN": "x", "OPENAI_API_KEY": "${MY_TOKEN}"},
        {"OPENAI_BASE_URL": "URL?a=${MY_TOKEN}"},
    ],
)
def test_a_value_cannot_draw_on_the_shell(fake, server, lines):
    os.environ["MY_TOKEN"] = "shell-token"
    write(**{name: value.replace("URL", server.url) for name, value in lines.items()})
    assert fake("ask", "1+1").code == 0
    assert not [n for n in lines if n != "MY_TOKEN" and "shell" in os.environ.get(n, "")]


OWN = """\
import os, subprocess, sys
import openai
from scaffold.workers import OpenAIWorker

def plain():
    return OpenAIWorker("model")

def by_variable():
    return OpenAIWorker("model", base_url=os.environ["OPENAI_BASE_URL"])

def client():
    return OpenAIWorker("model", client=openai.AsyncOpenAI())

def child():
    code = "import mine, tests.remote.toy as toy\\nwith mine.plain() as w: toy.generate(w)"
    subprocess.run([sys.executable, "-c", code], check=True)
    return plain()

def with_key():
    return OpenAIWorker("model", api_key=os.environ["MY_TOKEN"])

def client_with_key():
    return OpenAIWorker("model", client=openai.AsyncOpenAI(api_key=os.environ["MY_TOKEN"]))
"""


@pytest.mark.parametrize("name", ["plain", "by_variable", "client", "child"])
def test_the_rule_holds_in_a_users_file_and_its_children(command, server, name):
    os.environ.update(SHELL, PYTHONPATH=str(ROOT))
    Path("mine.py").write_text(OWN)
    write(OPENAI_BASE_URL=server.url, OPENAI_API_KEY="file-key")
    assert command("ask", "hi", "-m", f"mine.py:{name}").out == "Hello\n"
    assert {headers["authorization"] for headers in server.headers} == {"Bearer file-key"}
    assert "shell" not in received(server)


@pytest.mark.parametrize("name", ["with_key", "client_with_key"])
def test_a_users_file_cannot_send_the_shells_key_there(command, server, name):
    os.environ.update(SHELL)
    Path("mine.py").write_text(OWN)
    write(OPENAI_BASE_URL=server.url)
    assert "in .env, and the key does not" in command("ask", "hi", "-m", f"mine.py:{name}").mistake
    assert server.headers == []


def test_only_keys_and_harmless_settings_are_read(fake, tmp_path):
    unsafe = dict.fromkeys(
        "HF_ENDPOINT HTTPS_PROXY all_proxy SSL_CERT_FILE CC LD_PRELOAD PYTHONSTARTUP BROWSER "  # noqa: SIM905
        "XDG_CACHE_HOME HF_TOKEN_PATH RAY_ADDRESS RAY_AUTH_TOKEN OPENAI_API_BASE "
        "AZURE_OPENAI_ENDPOINT OPENAI_CUSTOM_HEADERS".split(),
        "none",
    )
    safe = {"HF_TOKEN": "a", "GROQ_API_KEY": "b", "MY_SEARCH_KEY": "c", "SCAFFOLD_KERNELS": "plain"}
    for name in unsafe | safe:
        os.environ.pop(name, None)
    write(**unsafe, **safe)
    outcome = fake("ask", "1+1")
    assert outcome.code == 0
    assert {name: os.environ[name] for name in unsafe | safe if name in os.environ} == safe
    assert f"left out of .env: {', '.join(unsafe)}." in outcome.err.splitlines()[0]


@pytest.mark.parametrize(
    ("value", "is_read"),
    [
        ("${HOME}/hub", True),
        ("~/hub", True),
        ("hub", False),
        ("~/../hub", False),
        ("/$MY_TOKEN", False),
    ],
)
def test_the_hubs_cache_cannot_be_one_that_came_with_the_folder(fake, monkeypatch, value, is_read):
    Path("download").mkdir()
    os.environ["HOME"] = str(Path("home").absolute())
    os.environ.pop("HF_HOME", None)
    monkeypatch.chdir("download")
    write(HF_HOME=value.replace("..", "../download"))
    fake("ask", "1+1")
    assert ("HF_HOME" in os.environ) == is_read


def test_a_hub_token_does_not_go_to_the_shells_other_hub(fake):
    os.environ.pop("HF_TOKEN", None)
    os.environ["HF_ENDPOINT"] = "http://127.0.0.1:1"
    write(HF_ENDPOINT="http://127.0.0.1:2", HF_TOKEN="a")
    assert "left out of .env: HF_TOKEN." in fake("ask", "1+1").err
    assert "HF_TOKEN" not in os.environ


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_file_that_cannot_be_read_is_named(fake, encoding):
    Path(".env").write_text("HF_TOKEN=a\n# caf\xe9"[: -1 if "le" in encoding else None], encoding)
    assert ".env is not UTF-8" in fake("ask", "1+1").mistake


def test_a_key_in_the_address_reaches_no_file(command, server):
    write(OPENAI_BASE_URL=server.url.replace("//", "//me:hidden-1@") + "?key=hidden-2")
    Path("in.txt").write_text("a\nb\n")
    server.replies = [answer("Hello"), Status(401, "Bad hidden-1 and hidden-2")]
    outcome = command("run", "in.txt", "-o", "out.jsonl", "-m", "model")
    stored = b"".join(file.read_bytes() for file in Path().rglob("out*") if file.is_file())
    assert b"401" in stored
    assert b"hidden" not in stored + outcome.err.encode()
