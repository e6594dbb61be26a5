"""`scaffold serve` as a process, in front of a server whose answers the test holds back."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import openai
import pytest

from scaffold.cli.main import main
from scaffold.controllers import Sample
from tests.server.harness import Parrot, Site, eventually, serving, user

COMMAND = [sys.executable, "-c", "from scaffold.cli.main import main; raise SystemExit(main())"]


@pytest.fixture
def start():
    parrot, processes = Parrot(), []

    def start(*flags):
        model = ["--model", "parrot", "--base-url", upstream.url]
        command = [*COMMAND, "serve", "--port", "0", *model, *flags]
        processes.append(process := subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        line = process.stderr.readline()
        assert " at http://127.0.0.1:" in line
        return process, Site(line.split()[-1]), parrot

    with serving(parrot, {"parrot": Sample()}, tokens=4096) as upstream:
        yield start
        for process in processes:
            process.kill()
            process.communicate()


def is_refusing(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_serves_the_methods_named_and_drains(start, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from scaffold import GenerationTask\n"
        "def echo(prompt):\n"
        "    assert prompt == 'hi', prompt\n"
        "    return (yield GenerationTask(prompt=prompt))\n"
    )
    methods = ["--method=sample", "--method=gpt-4o=vote", f"--method={tmp_path}/mine.py:echo"]
    process, site, parrot = start(*methods, "-n3", "-Ogpt-4o.early_stop=false", "--max-tokens=50")
    assert [model.id for model in site.client.models.list()] == [
        "sample",
        "gpt-4o",
        "echo",
        "parrot",
    ]
    assert site.chat("12", "gpt-4o").usage.completion_tokens == 3 * len("12")
    assert site.chat("hi", "echo").choices[0].message.content == "hi"
    assert parrot.tasks[-1].max_tokens == 50
    assert site.send({"model": "echo", "messages": user("\x1b[2J")})[0] == 500

    with closing(site.open({"messages": user("a~b")})) as link:
        eventually(lambda: parrot.waiting)
        process.send_signal(signal.SIGTERM)
        eventually(lambda: is_refusing(site.port))
        parrot.released = True
        assert json.load(link.getresponse())["choices"][0]["message"]["content"] == "a~b"
    assert process.wait(60) == 0
    log = process.stderr.read()
    assert 'mine.py", line 3' in log
    assert log.endswith("AssertionError: \\x1b[2J\n")


def test_serves_the_methods_that_combine_samples(start):
    names = ["lead-vote", "select", "aggregate", "cascade"]
    options = ["-n3", "-Oaggregate.rounds=2", "-Oaggregate.k=1"]
    _, site, _ = start(f"--method={','.join(names)}", *options)
    question = r"It is \boxed{7}."
    for name in names:
        chat, response = site.chat(question, name), site.respond(question, name, temperature=0.5)
        assert chat.choices[0].scaffold["answer"] == response.scaffold["answer"] == "7", name
        assert response.usage.output_tokens > len(question), name


def test_replies_show_their_cost_until_the_limit_is_spent(start):
    _, site, _ = start("--prices=input=0,output=1000000", "--max-cost=3")
    assert (site.chat("ab").usage.cost, site.respond("cd").usage.cost) == (2, 2)
    patient = site.client.with_options(max_retries=3)
    with pytest.raises(openai.RateLimitError, match="--max-cost") as refused:
        patient.responses.create(model="sample", input="ef")
    assert refused.value.code == "insufficient_quota"
    eventually(lambda: site.metric("active_requests") == 0)
    assert (site.metric("cost_total"), site.metric("requests_total", status="429")) == (4, 1)


def test_a_key_from_dotenv_is_asked_for_but_admits_no_web_page(start, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.chdir(tmp_path)
    Path(".env").write_text("SCAFFOLD_API_KEY=known\n")
    _, site, _ = start()
    key = {"Authorization": "Bearer known"}
    sent = [{}, key, key | {"Host": "example.com"}]
    assert [site.send(path="/v1/models", headers=each)[0] for each in sent] == [401, 200, 403]


def test_an_open_address_needs_a_key(capsys, monkeypatch):
    monkeypatch.delenv("SCAFFOLD_API_KEY", raising=False)
    assert main(["serve", "--model=./none", "--host=0.0.0.0", "--port=0"]) == 2
    assert "Set SCAFFOLD_API_KEY or --api-key" in capsys.readouterr().err


def test_what_outlasts_the_drain_gets_a_503(start):
    process, site, parrot = start("--drain-seconds=0.1")
    with closing(site.open({"messages": user("~")})) as link:
        eventually(lambda: parrot.waiting)
        process.send_signal(signal.SIGINT)
        assert link.getresponse().status == 503
    assert (process.wait(60), process.stderr.read()) == (0, "")
    eventually(lambda: not parrot.waiting)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Cannot listen on 127.0.0.1"),
        (["--method=vote", "--method=vote"], "Two methods are named vote"),
        (["--method=guess"], "no method 'guess'"),
        (["-n4"], "n cannot be 4"),
        (["--api-key="], "API key"),
    ],
)
def test_a_mistake_gets_one_line_before_any_model_loads(flags, message, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model=none", f"--port={taken.getsockname()[1]}", *flags]) != 0
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
