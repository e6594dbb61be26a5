"""Refusals, faults and timing, with a worker that does as it is told."""

import json
from contextlib import closing

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from scaffold import GenerationTask, ScaffoldingLlm
from scaffold.controllers import MajorityVote, Sample
from scaffold.server import exchange
from scaffold.workers import LocalWorker, OpenAIWorker
from tests.server.harness import Parrot, eventually, serving, user


def shout(prompt):
    return (yield GenerationTask(prompt=prompt.upper())).text


def crash(prompt):
    yield GenerationTask(prompt=prompt)
    raise SystemExit("a secret")


METHODS = {"sample": Sample(), "vote": MajorityVote(n=3), "shout": shout, "crash": crash}


@pytest.fixture(scope="module")
def served():
    parrot = Parrot()
    with serving(parrot, METHODS, requests=2) as site:
        yield site, parrot


@pytest.fixture
def site(served):
    served[1].released = False
    yield served[0]
    eventually(lambda: served[0].metric("active_requests") == 0)


@pytest.fixture
def parrot(served):
    return served[1]


def test_the_model_name_picks_the_method(site):
    assert [model.id for model in site.client.models.list()] == list(METHODS)
    assert site.client.models.retrieve("vote").id == "vote"
    assert site.chat("hi", "shout").choices[0].message.content == "HI"
    assert site.chat("It is 7", "vote").choices[0].scaffold["answer"] == "7"


@pytest.mark.parametrize("forced", [False, True])
def test_replies_pass_the_strict_types_that_the_client_skips(site, forced):
    body = {"messages": user('<think>Hm.</think>{"name": "go", "arguments": {}}'), "n": 2}
    if forced:
        body |= {"tools": [{"function": {"name": "go"}}], "tool_choice": "required"}
    reply = ChatCompletion.model_validate_json(site.send(body)[1], strict=True)
    assert bool(reply.choices[1].message.tool_calls) == forced
    text = site.send(body | {"stream": True, "stream_options": {"include_usage": True}})[1]
    # The stream may open before its first token, and then starts with a comment.
    *events, done = (event for event in text.strip().split("\n\n") if event != ": keep-alive")
    chunks = [ChatCompletionChunk.model_validate_json(event[6:], strict=True) for event in events]
    assert (chunks[-1].usage, done) == (reply.usage, "data: [DONE]")


def test_our_own_worker_takes_the_token_limit_as_a_cap(site):
    worker = OpenAIWorker("sample", base_url=site.url)
    with worker, ScaffoldingLlm(Sample(), worker, token_budget=9000) as llm:
        assert llm.generate("hi").text == "hi"


def test_a_client_cannot_name_a_file(site, tmp_path):
    (tmp_path / "method.py").write_text("open(__file__ + '.ran', 'w')")
    with pytest.raises(openai.NotFoundError, match="The models are sample, vote"):
        site.chat("hi", f"{tmp_path}/method.py:run")
    assert not (tmp_path / "method.py.ran").exists()


def test_fields_reach_the_task(site, parrot):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    chat = [{"role": "developer", "content": "Hush."}, {"role": "user", "content": parts}]
    idle = {"user": "me", "logit_bias": {}, "top_p": None, "prompt_cache_retention": "24h"}
    assert (
        site.send({"messages": chat, "temperature": 0, "stop": "x", "top_k": -1, **idle})[0] == 200
    )
    task = parrot.tasks[-1]
    assert task.prompt == [{"role": "system", "content": "Hush."}, *user("a\nb")]
    assert (task.temperature, task.stop, task.top_k, task.top_p) == (0, ["x"], 0, None)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"n": 5}, "limit is 4"),
        ({"n": 0}, "n: "),
        ({"max_tokens": 401}, "at most 400"),
        ({"max_completion_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"stop": [""]}, "stop"),
        ({"logit_bias": {"1": 1}}, "logit_bias: this is not supported"),
        ({"worker_tag": "call"}, "worker_tag"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
        ({"messages": []}, "messages"),
        ({"messages": user([{"type": "image_url"}])}, "a part must be text"),
        ({"messages": [{"role": "assistant", "thinking_parts": [{"type": "file"}]}]}, "'thinking'"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"continue_final_message": True}, "assistant message"),
        ({"tools": [{"type": "web_search"}]}, "'name'"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"model": "shout", "temperature": 1}, "'temperature'. Leave that field out, or give"),
    ],
)
def test_bad_fields(site, fields, named):
    status, text = site.send({"messages": user("hi")} | fields)
    error = json.loads(text)["error"]
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert named in error["message"]


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ({"body": b"{"}, 400),
        ({"body": b"[]"}, 400),
        ({"body": b"[" * 9000}, 400),
        ({"body": {"messages": user("\ud800")}}, 400),
        ({"body": b" " * 20_001}, 413),
        ({"body": [b" " * 20_001]}, 413),  # Chunked, so with no length.
        ({"body": {}, "headers": {"Content-Type": "text/plain"}}, 415),
        ({"path": "/v1/models", "headers": {"Host": "example.com"}}, 403),
        ({"path": "/v1/embeddings"}, 404),
        ({}, 405),
    ],
)
def test_bad_requests(site, request_, expected):
    status, text = site.send(**request_)
    assert (status, list(json.loads(text))) == (expected, ["error"])


def test_health_notices_that_the_engine_is_gone(tiny_folder):
    with LocalWorker(tiny_folder) as worker, serving(worker, METHODS) as site:
        assert site.send(path="/health") == (200, '{"status":"ok"}')
        worker.shutdown()
        assert site.send(path="/health")[0] == 503


def test_a_key_a_system_message_and_a_time_out():
    parrot = Parrot()
    with serving(parrot, METHODS, api_key="sesame", system="Hush.", timeout=0.05) as site:
        assert site.send(path="/health")[0] == 200
        for key in ("", "Bearer sésame", "Basic sesame"):
            for path in ("/v1/models", "/metrics"):
                assert site.send(path=path, headers={"Authorization": key})[0] == 401
        assert site.send({"messages": user("hi")})[0] == 401
        with pytest.raises(openai.InternalServerError, match="504"):
            site.chat("~")
        eventually(lambda: parrot.tasks)
    assert parrot.tasks[0].prompt == [{"role": "system", "content": "Hush."}, *user("~")]


def test_failures(site, caplog):
    with pytest.raises(openai.InternalServerError, match="The model failed"):
        site.chat("!", stream=True)
    stream = site.chat("a!", stream=True)
    assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", "a"]
    with pytest.raises(openai.APIError, match="The model failed"):
        next(stream)
    with pytest.raises(openai.InternalServerError, match="SystemExit") as crashed:
        site.chat("a", "crash")
    assert "a secret" not in str(crashed.value)
    assert "a secret" in caplog.text


def test_a_sample_streams_as_it_goes_with_thoughts_apart(site, parrot):
    stream = site.chat("<think>\nHm.\n</think>\nA~B", stream=True)
    deltas = []
    for chunk in stream:
        deltas.append(chunk.choices[0].delta)
        parrot.released |= deltas[-1].content == "A"  # The rest comes only after we have seen this.
    assert "".join(delta.content for delta in deltas) == "A~B"
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Hm."


def test_a_vote_keeps_the_connection_alive_and_then_sends_the_winner(site, parrot, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    with closing(site.open({"model": "vote", "messages": user("7~"), "stream": True})) as link:
        response = link.getresponse()
        assert response.readline() == b": keep-alive\n"
        parrot.released = True
        _, chunk, done = (line for line in response.read().splitlines() if line.startswith(b"data"))
    assert json.loads(chunk[6:])["choices"][0]["delta"]["content"] == "7~"
    assert done == b"data: [DONE]"


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_server_says_429_until_clients_leave(site, parrot, stream):
    left = site.metric("requests_total", status="499")
    links = [site.open({"messages": user("a~"), "n": 2, "stream": stream}) for _ in range(2)]
    eventually(lambda: parrot.waiting == 4)
    with pytest.raises(openai.RateLimitError) as refused:
        site.chat("hi")
    assert refused.value.response.headers["Retry-After"] == "1"
    for link in links:
        link.close()
    eventually(lambda: site.metric("requests_total", status="499") == left + 2)
    assert parrot.waiting == 0
    assert site.chat("hi").choices[0].message.content == "hi"


def test_a_forced_tool_is_asked_for_with_a_schema(site, parrot):
    tools = [{"type": "function", "function": {"name": name}} for name in ("stay", "go")]
    chat = [{"role": "system", "content": "Hush."}, *user('{"name": "go", "arguments": {}}')]
    [reply] = site.client.chat.completions.create(
        model="sample", messages=chat, tools=tools, tool_choice=tools[1]
    ).choices
    assert (reply.finish_reason, reply.message.content) == ("tool_calls", None)
    assert reply.message.tool_calls[0].function.name == "go"
    [only] = parrot.tasks[-1].json_schema["anyOf"]
    assert only["properties"]["name"] == {"const": "go"}
