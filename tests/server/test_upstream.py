"""The server in front of a host: what passes through it, in both directions."""

import json
from contextlib import contextmanager

import openai
import pytest

from scaffold import ConfigError, GenerationTask, ScaffoldingOutput
from scaffold.controllers import MajorityVote, Sample
from scaffold.workers import OpenAIWorker
from tests.remote.fake_server import FakeServer, Status, answer, delta
from tests.server.harness import Parrot, serving, user

ADD = {"name": "add", "parameters": {"type": "object"}}
SIGNATURE = {"google": {"thought_signature": "c2ln"}}
CALL = {
    "id": "call_1",
    "type": "function",
    "function": {"name": "add", "arguments": '{"a": 1}'},
    "extra_content": SIGNATURE,
}
COUNTS = {
    "prompt_tokens": 9,
    "completion_tokens": 7,
    "prompt_tokens_details": {"cached_tokens": 4},
    "completion_tokens_details": {"reasoning_tokens": 5},
}
CALLING = [
    delta(reasoning_content="Hm."),
    delta("Wait.", extra_content=SIGNATURE),
    delta(tool_calls=[CALL | {"index": 0}], finish="tool_calls"),
    {"choices": [], "usage": COUNTS},
    "data: [DONE]",
]
HALF, MENDED = "a \ud835 b", "a \ufffd b"


@contextmanager
def in_front_of(*replies):
    with (
        FakeServer(*replies) as host,
        OpenAIWorker("model", base_url=host.url) as worker,
        serving(worker, {"sample": Sample(), "vote": MajorityVote(n=3)}) as site,
    ):
        yield site, host


def assert_the_turn_came_back_whole(host):
    _, turn, result = host.bodies[-1]["messages"]
    assert (turn["content"], turn["reasoning_content"]) == ("Wait.", "Hm.")
    assert turn["extra_content"] == SIGNATURE
    assert turn["tool_calls"] == [CALL]
    assert (result["tool_call_id"], result["content"]) == ("call_1", "2")
    assert [body["reasoning_effort"] for body in host.bodies] == ["low"] * 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_turn_of_a_chat_goes_back_whole(stream):
    fields = {"tools": [{"type": "function", "function": ADD}], "reasoning_effort": "low"}
    with in_front_of(CALLING, answer("2")) as (site, host):
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in site.chat(
                "?", stream=True, stream_options={"include_usage": True}, **fields
            ):
                state.handle_chunk(chunk)
        reply = state.get_final_completion() if stream else site.chat("?", **fields)
        result = {"role": "tool", "tool_call_id": "call_1", "content": "2"}
        chat = [*user("?"), reply.choices[0].message, result]
        site.client.chat.completions.create(model="sample", messages=chat, **fields)
    assert reply.usage.to_dict() == COUNTS | {"total_tokens": 16}
    assert_the_turn_came_back_whole(host)


@pytest.mark.parametrize("stored", [False, True])
def test_a_tool_turn_of_a_response_goes_back_whole(stored):
    fields = {"tools": [{"type": "function", **ADD}], "reasoning": {"effort": "low"}}
    result = {"type": "function_call_output", "call_id": "call_1", "output": "2"}
    with in_front_of(CALLING, answer("2")) as (site, host):
        reply = site.respond("?", store=stored, **fields)
        if stored:
            site.respond([result], previous_response_id=reply.id, **fields)
        else:
            site.respond([*user("?"), *reply.output, result], **fields)
    assert [item.type for item in reply.output] == ["reasoning", "message", "function_call"]
    assert reply.usage.input_tokens_details.cached_tokens == 4
    assert reply.usage.output_tokens_details.reasoning_tokens == 5
    assert_the_turn_came_back_whole(host)


def test_a_hosts_thinking_parts_go_back_with_their_signature():
    part = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}], "signature": "c2ln"}
    with in_front_of([delta([part]), *answer("A")]) as (site, host):
        site.respond("More.", previous_response_id=site.respond("?").id)
    assert host.bodies[-1]["messages"][1]["content"] == [part, {"type": "text", "text": "A"}]


def test_a_streamed_message_stays_whole_when_its_signature_comes_last():
    with in_front_of([delta("A"), delta("B", "stop", extra_content=SIGNATURE)]) as (site, host):
        *_, completed = site.respond("?", stream=True)
        message, thought = completed.response.output
        site.respond([*user("?"), message, thought, *user("More.")])
    turn = {"role": "assistant", "content": "AB", "extra_content": SIGNATURE}
    assert host.bodies[-1]["messages"][1] == turn


@pytest.mark.parametrize("stream", [False, True])
def test_a_thought_with_space_around_it_is_sent_once(stream):
    with in_front_of([delta(reasoning_content=" Hm.\n"), *answer("A")]) as (site, _):
        reply = site.chat("?", stream=stream)
        parts = (
            [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
        )
    assert "".join(getattr(part, "reasoning_content", "") for part in parts).strip() == "Hm."


def test_the_bytes_of_a_hosts_tokens_spell_the_text():
    def scored(text, token, spelling):
        entry = {"token": token, "bytes": [*spelling], "logprob": -1.0}
        return delta(text, logprobs={"content": [entry | {"top_logprobs": [entry]}]})

    parrot = "🦜".encode()
    frames = [scored("ok", "ok", b"ok"), scored("", " \ufffd", b" " + parrot[:2])]
    frames += [scored(" 🦜", "\ufffd", parrot[2:]), delta(finish="stop")]
    with in_front_of(frames) as (site, _):
        tokens = site.chat("?", logprobs=True, top_logprobs=1).choices[0].logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == "ok 🦜"
    assert [token.top_logprobs[0].bytes for token in tokens] == [[*b"ok"], None, None]


def test_an_image_reaches_the_host():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    parts = [{"type": "text", "text": "What is it?"}, image]
    with in_front_of(answer("A dot.")) as (site, host):
        site.chat(parts)
    assert host.bodies[0]["messages"] == user(parts)


def halves(prompt):
    yield GenerationTask(prompt="a")
    if prompt == "fail":
        raise ConfigError(HALF)
    return ScaffoldingOutput(text=HALF, answer={HALF: [HALF]}, candidates=[{"text": ""}])


def assert_mended(site, model):
    assert site.chat("?", model).choices[0].message.content == MENDED
    chunks = site.chat("?", model, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == MENDED
    *_, completed = site.respond("?", model, stream=True)
    assert completed.response.output_text == site.respond("?", model).output_text == MENDED
    assert site.client.responses.retrieve(completed.response.id).output_text == MENDED


@pytest.mark.filterwarnings("ignore:deprecated")
def test_half_a_surrogate_pair_from_a_host_becomes_a_replacement_character():
    with in_front_of(answer(HALF)) as (site, _):
        assert_mended(site, "sample")
        assert site.client.completions.create(model="sample", prompt="?").choices[0].text == MENDED


def test_so_does_one_from_a_method_or_in_an_error():
    with serving(Parrot(), {"halves": halves}) as site:
        assert_mended(site, "halves")
        assert site.chat("?", "halves").choices[0].scaffold["answer"] == {MENDED: [MENDED]}
        status, text = site.send({"messages": user("fail")})
    assert (status, json.loads(text)["error"]["message"]) == (400, MENDED)


@pytest.mark.parametrize(("theirs", "ours"), [(400, 400), (403, 500)])
def test_a_client_learns_neither_the_hosts_address_nor_the_operators_troubles(theirs, ours, caplog):
    with in_front_of(Status(theirs, {"error": {"message": "Too long for org-7."}})) as (site, host):
        status, text = site.send({"messages": user("a")})
    assert status == ours
    assert host.url not in text
    assert ("org-7" in text, "org-7" in caplog.text) == (ours == 400, ours == 500)


def test_a_client_may_send_an_effort_to_a_model_that_takes_none():
    def plain_model(body):
        refusal = {"message": "Unrecognized request argument supplied: reasoning_effort"}
        return Status(400, {"error": refusal}) if "reasoning_effort" in body else answer("4")

    with in_front_of(plain_model) as (site, _):
        assert site.chat("a", "vote", reasoning_effort="low").choices[0].message.content == "4"
        assert site.respond("a", reasoning={"effort": "high"}).output_text == "4"
