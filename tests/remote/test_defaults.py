"""A task with nothing set gets what it asks for, whatever the server would do by itself."""

import json

import pytest

from scaffold import ConfigError, ToolCall, WorkerError
from tests.remote.fake_server import Status, answer
from tests.remote.toy import generate


def long_answer(default):
    """A model that has 2,000 tokens to say, on a server with a limit of its own."""

    def reply(body):
        limit = body.get("max_tokens", default)
        return answer("x" * min(limit, 2000), finish="length" if limit < 2000 else "stop")

    return reply


@pytest.mark.parametrize("listing", [Status(200, {"data": [{"owned_by": "me"}]}), Status(500, "")])
def test_an_older_transformers_serve_samples(serve, listing):
    """Version 5.17 lists the models in its cache, and fails if it has none."""

    def reply(body):
        samples = json.loads(body.get("generation_config", "{}")).get("do_sample")
        return answer(str(body["seed"]) if samples else "greedy")

    server, worker = serve(reply)
    server.listing = listing
    routes = ["/v1/chat/completions", "/load_model", "/reset", "/v1/models", "/health"]
    server.pages["/openapi.json"] = Status(200, {"paths": {route: {} for route in routes}})
    assert [generate(worker, seed=seed).text for seed in (1, 2)] == ["1", "2"]


@pytest.mark.parametrize("status", [401, 404, 429, 503])
def test_a_server_need_not_describe_its_routes(serve, status):
    server, worker = serve(answer("ok"), max_retries=0)
    server.pages["/openapi.json"] = Status(status, "")
    assert generate(worker).text == "ok"


@pytest.mark.parametrize(
    ("kind", "raw", "default"),
    [("generic", True, 16), ("transformers", False, 1024), ("transformers", True, 1024)],
)
def test_a_task_with_no_limit_gets_its_whole_answer(serve, kind, raw, default):
    result = generate(serve(long_answer(default), server=kind)[1], raw=raw)
    assert (len(result.text), result.finish_reason) == (2000, "stop")


def test_a_refusal_of_the_workers_own_limit_says_so(serve):
    def reply(body):
        too_many = Status(422, {"error": "inputs + max_new_tokens must be <= 4096"})
        return too_many if body.get("max_tokens", 16) > 4096 else answer("x")

    with pytest.raises(ConfigError, match=r"<= 4096.*no max_tokens"):
        generate(serve(reply)[1], raw=True)


@pytest.mark.parametrize(
    ("settings", "sent"),
    [
        ({}, {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}),
        ({"temperature": 0.6, "top_k": 20}, {"min_p": 0}),
    ],
)
def test_llama_servers_built_in_sampling_is_undone(serve, settings, sent):
    built_in = {"temperature": 0.800000012, "top_k": 40, "top_p": 0.949999988, "min_p": 0.05}
    server, worker = serve(answer("ok"), owner="llamacpp")
    props = {"default_generation_settings": {"params": built_in | settings}}
    server.pages["/props"] = Status(200, props)
    generate(worker)
    assert {name: value for name, value in server.bodies[0].items() if name in built_in} == sent


@pytest.mark.parametrize("kind", ["sglang", "transformers", "generic"])
def test_a_call_that_comes_back_as_text_is_a_call(serve, kind):
    def reply(body):
        if not body.get("stream"):
            return Status(200, {"usage": {"prompt_tokens": 50 if "tools" in body else 10}})
        return answer("Let me see.<tool_call>", '{"name": "look", "arguments": {}}</tool_call>')

    result = generate(serve(reply, server=kind)[1], tools=[{"name": "look"}])
    assert (result.text, result.finish_reason) == ("Let me see.", "tool_calls")
    assert result.tool_calls == [ToolCall(name="look")]


@pytest.mark.parametrize(
    ("given", "reason"), [("model_length", "length"), ("MAX_TOKENS", "length"), ("eos", "stop")]
)
def test_other_names_of_a_finish_reason(serve, given, reason):
    assert generate(serve(answer("so", finish=given))[1]).finish_reason == reason


@pytest.mark.parametrize("given", ["insufficient_system_resource", "preempted"])
def test_an_unknown_or_failed_ending_is_no_whole_answer(serve, given):
    with pytest.raises(WorkerError, match=given):
        generate(serve(answer("so", finish=given), max_retries=0)[1])
