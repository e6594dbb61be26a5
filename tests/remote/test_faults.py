"""OpenAIWorker when the server or the network fails, and its limits."""

import base64
import logging
import ssl
import subprocess
import sys
import time
import traceback

import anyio
import httpx2
import openai
import pytest

from scaffold import (
    ConfigError,
    GenerationTask,
    RequestCancelled,
    RewardTask,
    ScaffoldingLlm,
    WorkerError,
)
from scaffold.workers import OpenAIWorker
from scaffold.workers.remote.errors import Transient
from scaffold.workers.remote.pacing.retries import Retries
from tests.remote.fake_server import DROP, HANG, Status, answer, delta
from tests.remote.real_servers import free_port
from tests.remote.toy import generate, relay, run, stream, wait_until

AT_ONCE = {"retry-after": "0"}


@pytest.mark.parametrize(
    ("ending", "named"),
    [
        ([], "no finish reason"),
        (["data: [DONE]"], "no finish reason"),
        ([DROP], "broke off"),
        ([{"error": {"message": "out of memory"}}, "data: [DONE]"], "out of memory"),
        ([{"error": "out of memory"}], "out of memory"),
        ([{"object": "error", "message": "out of memory", "code": 500}], "out of memory"),
        (['error: {"message": "out of memory"}'], "out of memory"),
        ([delta(finish="abort")], "abort"),
        ([delta(finish="content_filter")], "content filter"),
        (["data: <html>"], "other than JSON"),
        ([{"choices": [7]}], "not OpenAI's"),
    ],
)
def test_a_stream_that_does_not_finish_has_failed(serve, ending, named):
    _, worker = serve([delta("half"), *ending], max_retries=0)
    with pytest.raises(WorkerError, match=named):
        generate(worker)


def test_retry_after_is_waited_for(serve):
    server, worker = serve(Status(429, {}, {"retry-after": "0.7"}), answer("ok"))
    assert generate(worker).text == "ok"
    assert server.times[1] - server.times[0] >= 0.7  # Longer than the first backoff.


@pytest.mark.parametrize(
    ("reply", "tries", "named"),
    [
        (Status(429, {"error": {"code": "insufficient_quota", "message": "Pay."}}), 1, "Pay"),
        (Status(429, {}, {"retry-after": "3600"}), 1, "3600 s"),
        (Status(404, {"detail": "Not Found"}), 1, r"Not Found\. Check.*ends in /v1"),
        (Status(400, {"error": {"message": "Too long."}}), 1, "Too long"),
        (Status(503, "Busy.", AT_ONCE), 3, "503: Busy"),
    ],
)
def test_only_a_fault_that_may_pass_is_tried_again(serve, reply, tries, named):
    server, worker = serve(reply)
    with pytest.raises(WorkerError, match=named) as caught:
        generate(worker)
    assert len(server.bodies) == tries
    assert isinstance(caught.value, ConfigError) == (reply.code == 400)


def test_a_refusal_in_mid_stream_is_not_tried_again(serve):
    server, worker = serve([{"error": {"message": "Too long.", "type": "invalid_request_error"}}])
    with pytest.raises(ConfigError, match="Too long"):
        generate(worker)
    assert len(server.bodies) == 1


def test_retries_outlast_a_long_outage():
    tries = iter(range(2000))

    async def attempt():
        if next(tries, None) is not None:
            raise Transient("Down.", wait=0)
        return "ok"

    assert anyio.run(Retries(2000).run, attempt) == "ok"


@pytest.mark.parametrize("fault", [ssl.SSLError("bad record"), anyio.EndOfStream()])
def test_tls_that_fails_in_mid_stream_is_a_broken_reply(fault):
    async def body():
        yield b": ping\n\n"
        raise fault

    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=body()))
    client = openai.AsyncOpenAI(api_key="k", http_client=httpx2.AsyncClient(transport=transport))
    worker = OpenAIWorker("model", client=client, server="generic", max_retries=0)
    with worker, pytest.raises(WorkerError, match="broke off"):
        generate(worker)


@pytest.mark.parametrize(("timeout", "silence"), [(None, 600), (30, 600), (3600, 3600)])
def test_a_long_timeout_allows_as_long_a_silence(serve, timeout, silence):
    server, worker = serve(answer("ok"), timeout=timeout)
    generate(worker)
    assert float(server.headers[0]["x-stainless-read-timeout"]) == silence


NO_ROOM = [
    ("max_tokens=9000 cannot be greater than max_model_len=64.", 64),
    ("max_tokens is too large: 9000. This model supports at most 64 completion tokens.", 64),
    ("The maximum context length is 64 tokens. You asked for 9005 (5 in the messages, 9000 in", 58),
    ("The maximum context length is 64 tokens here. 9005 tokens: 5 tokens from the input", 58),
]


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(("message", "room"), NO_ROOM)
def test_a_budget_beyond_the_context_is_only_a_cap(serve, message, room, raw):
    server, worker = serve(Status(400, {"error": {"message": message}}), answer("ok"))
    with ScaffoldingLlm(relay, worker, token_budget=9000) as llm:
        assert llm.generate("Hello", raw=raw).text == "ok"
    assert [body.get("max_tokens") for body in server.bodies] == [9000, room if raw else None]


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
def test_a_raw_prompt_with_no_limit_may_fill_the_context(serve, owner):
    """To vLLM a null limit means 16 tokens, and SGLang refuses it."""

    def reply(body):
        limit = body.get("max_tokens") or 16
        return Status(400, {"error": NO_ROOM[0][0]}) if limit > 64 else answer(*"x" * limit)

    assert generate(serve(reply, owner=owner)[1], raw=True).text == "x" * 64


def test_token_ids_count_against_the_room_where_the_refusal_names_none(serve):
    """Older versions of vLLM go on to refuse a limit that leaves no room for the prompt."""
    server, worker = serve(Status(400, {"error": NO_ROOM[0][0]}), answer("ok"), owner="vllm")
    generate(worker, [7] * 5)
    assert server.bodies[1]["max_tokens"] == 58


def test_a_raw_prompt_that_leaves_no_room_is_refused(serve):
    message = "The maximum context length is 64 tokens. The prompt has at least 65 input tokens."
    server, worker = serve(Status(400, {"error": message}), owner="vllm")
    with pytest.raises(ConfigError, match="65 input"):
        generate(worker, raw=True)
    assert len(server.bodies) == 1


@pytest.mark.parametrize(
    ("message", "tries"), [("Over the maximum context length.", 2), ("Unknown: max_tokens.", 1)]
)
def test_other_refusals_of_a_task_with_a_limit_stand(serve, message, tries):
    server, worker = serve(Status(400, {"error": {"message": message}}))
    with pytest.raises(ConfigError, match=message):
        generate(worker, max_tokens=5)
    assert len(server.bodies) == tries


def test_credentials_in_the_url_reach_every_route_and_no_message(serve):
    secret = "secret" * 3
    server, _ = serve(Status(401, {"error": f"Bad {secret}1, bad {secret}2."}), owner="vllm")
    url = server.url.replace("//", f"//me:{secret}1@") + f"?api-key={secret}2"
    with OpenAIWorker("model", base_url=url) as worker:
        for task in GenerationTask(prompt="a"), RewardTask(prompt="a", response="b"):
            with pytest.raises(WorkerError, match="401") as caught:
                run(worker, task.model_copy(update={"worker_tag": "generation"}))
            assert secret not in str(caught.value) + worker.fingerprint
    routes = ("/v1/chat/completions", "/classify")
    assert server.paths == [f"{route}?api-key={secret}2" for route in routes]
    login = base64.b64encode(f"me:{secret}1".encode()).decode()
    assert {headers["authorization"] for headers in server.headers} == {f"Basic {login}"}


def test_a_wrong_key_gets_one_try_and_appears_nowhere(serve, caplog):
    key = "sk-" + "secret" * 3
    server, worker = serve(Status(401, {"error": {"message": f"Bad key {key}."}}), api_key=key)
    with (
        caplog.at_level(logging.DEBUG),
        pytest.raises(WorkerError, match=r"401.*api_key") as caught,
    ):
        generate(worker)
    assert len(server.bodies) == 1
    assert caught.value.__context__ is None
    seen = [*traceback.format_exception(caught.value), caplog.text, worker.fingerprint]
    assert key not in "".join(seen) + repr(worker)


def test_a_server_that_is_down_is_named():
    url = f"http://127.0.0.1:{free_port()}/v1"
    worker = OpenAIWorker("model", base_url=url, max_retries=0)
    with worker, pytest.raises(WorkerError, match=f"{url} did not answer"):
        generate(worker)


def test_a_reply_that_is_not_http_is_an_error(serve):
    server, worker = serve(answer("ok"), max_retries=0)
    server.listing = Status(7, "")
    with pytest.raises(WorkerError, match="did not answer"):
        generate(worker)


BROKEN = [delta("One"), delta(" two")]


def test_a_retry_that_nobody_watched_starts_afresh(serve):
    assert generate(serve([*BROKEN, DROP], answer("Uno", " dos"))[1]).text == "Uno dos"


def test_a_retry_skips_the_text_that_was_shown(serve):
    shown, handle = stream(serve(BROKEN, answer("On", "e t", "wo th", "ree"))[1])
    assert shown == handle.output.text == "One two three"


def test_a_retry_that_comes_out_otherwise_continues_what_was_shown(serve):
    server, worker = serve(BROKEN, answer("Uno"), answer(" three"), owner="sglang")
    shown, handle = stream(worker, max_tokens=10)
    assert shown == handle.output.text == "One two three"
    assert handle.usage.completion_tokens == 3
    assert server.bodies[2]["messages"][-1] == {"role": "assistant", "content": "One two"}
    assert server.bodies[2]["max_tokens"] == 8


def test_a_stream_that_cannot_be_continued_fails(serve):
    shown, handle = stream(serve(BROKEN, answer("Uno"))[1])
    assert shown == "One two"
    assert "cannot be continued" in str(handle.error)


def test_waiting_for_a_slot_is_not_part_of_the_timeout(serve):
    running, peaks = [], []

    def slow(body):
        running.append(body)
        peaks.append(len(running))
        time.sleep(0.1)
        running.pop()
        return answer("ok")

    _, worker = serve(slow, max_concurrency=2, timeout=1)
    assert [each.text for each in run(worker, [GenerationTask(prompt="Hi")] * 50)] == ["ok"] * 50
    assert max(peaks) == 2


@pytest.mark.parametrize("streams", [False, True])
def test_the_timeout_is_a_deadline_for_the_whole_reply(serve, streams):
    _, worker = serve([delta("."), 0.05] * 200, timeout=0.3, server="generic")
    with ScaffoldingLlm(relay, worker) as llm, pytest.raises(TimeoutError, match=r"timeout=0\.3"):
        llm.generate_async("Hi", stream=streams).result()


def test_cancelling_closes_the_connection_and_counts_the_tokens(serve):
    server, worker = serve([delta("a"), delta("b"), delta("c"), HANG])
    with ScaffoldingLlm(relay, worker) as llm:
        handle = llm.generate_async("Hi", stream=True)
        assert [chunk.text for _, chunk in zip("abc", handle, strict=False)] == list("abc")
        handle.cancel()
        with pytest.raises(RequestCancelled):
            handle.result()
        assert server.client_left.wait(30)
    assert handle.usage.completion_tokens == 3


def test_cancelling_frees_the_slot_of_a_request_that_nobody_watches(serve):
    server, worker = serve([HANG], answer("ok"), max_concurrency=1)
    with ScaffoldingLlm(relay, worker) as llm:
        handle = llm.generate_async("Hi")
        wait_until(lambda: server.bodies)
        handle.cancel()
        assert server.client_left.wait(30)
        assert llm.generate("Hi").text == "ok"


def test_a_script_that_never_shuts_down_ends_in_silence(serve):
    server, _ = serve(answer("ok"))
    script = f"""
import gc
from scaffold import ScaffoldingLlm
from scaffold.controllers import Sample
from scaffold.workers import OpenAIWorker

for _ in range(2):
    gc.collect()
    llm = ScaffoldingLlm(Sample(), OpenAIWorker("model", base_url="{server.url}"))
    print(llm.generate("Hi").text)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("ok\nok\n", "")
