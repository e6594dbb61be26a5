"""The server in front of the real engine, as real clients see it."""

import asyncio
import json
import resource
from collections import Counter

import openai
import pytest
from pydantic import BaseModel

from scaffold import ScaffoldingLlm
from scaffold.controllers import BestOfN, Sample
from scaffold.testing.conformance import check_worker
from scaffold.workers import LocalWorker, OpenAIWorker
from tests.server.harness import eventually, serving, user

ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Add two numbers.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
            "required": ["a", "b"],
            "additionalProperties": False,
        },
    },
}
BEST = BestOfN(n=3, scorer=lambda task: len(set(task.response)))


@pytest.fixture(scope="module")
def tiny(tiny_folder):
    with LocalWorker(tiny_folder, device="cpu", dtype="float32") as worker:
        yield worker


@pytest.fixture(scope="module")
def site(tiny):
    with serving(tiny, {"sample": Sample(), "best": BEST}, requests=200, tokens=100_000) as site:
        yield site


@pytest.fixture(scope="module")
def smol_site(smol):
    with serving(smol, {"sample": Sample(temperature=0, max_tokens=32)}) as site:
        yield site


@pytest.mark.parametrize(("name", "method"), [("sample", Sample()), ("best", BEST)])
def test_the_answer_and_the_whole_trees_usage_are_the_librarys(site, tiny, name, method):
    with ScaffoldingLlm(method, tiny) as llm:
        expected = llm.generate("Hi", seed=5, max_tokens=6)
    reply = site.chat("Hi", name, seed=5, max_completion_tokens=6)
    assert reply.choices[0].message.content == expected.text
    assert reply.usage.completion_tokens == expected.usage.completion_tokens
    assert reply.usage.prompt_tokens == expected.usage.prompt_tokens


@pytest.mark.parametrize("name", ["sample", "best"])
def test_a_stream_adds_up_to_the_plain_reply(site, name):
    fields = {"n": 3, "seed": 1, "max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    plain = site.chat("Hi", name, **fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in site.chat(
        "Hi", name, stream=True, stream_options={"include_usage": True}, **fields
    ):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert len({choice.message.content for choice in plain.choices}) == 3
    assert streamed.usage.total_tokens == plain.usage.total_tokens
    for whole, joined in zip(plain.choices, streamed.choices, strict=True):
        assert (joined.message.role, joined.message.content) == ("assistant", whole.message.content)
        assert joined.finish_reason == whole.finish_reason
        for got, wanted in zip(joined.logprobs.content, whole.logprobs.content, strict=True):
            assert got.logprob == pytest.approx(wanted.logprob, abs=1e-4)
            assert (got.token, len(got.top_logprobs)) == (wanted.token, 2)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_take_many_prompts_as_text_or_ids(site):
    def complete(prompt, **fields):
        return site.client.completions.create(
            model="sample", prompt=prompt, temperature=0, max_tokens=8, **fields
        )

    one, other = (complete(prompt).choices[0].text for prompt in ("ab", "cd"))
    assert one != other
    assert [choice.text for choice in complete(["ab", "cd"], n=2).choices] == [one] * 2 + [
        other
    ] * 2
    assert complete([256, *b"ab"]).choices[0].text == one
    assert "".join(chunk.choices[0].text for chunk in complete("ab", stream=True)) == one
    logprobs = complete("ab", logprobs=1).choices[0].logprobs
    assert all(map(one.startswith, logprobs.tokens, logprobs.text_offset))
    assert [max(top.values()) for top in logprobs.top_logprobs] == logprobs.token_logprobs


@pytest.mark.parametrize("stream", [False, True])
def test_what_the_engine_refuses_is_a_400(site, stream):
    with pytest.raises(openai.BadRequestError, match="512"):
        site.chat("x" * 600, stream=stream)
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "colour"}}}
    with pytest.raises(openai.BadRequestError, match="schema"):
        site.chat("Hi", response_format=schema, stream=stream)


@pytest.mark.parametrize("stream", [False, True])
def test_the_tokens_bytes_spell_the_text(site, stream):
    shape = {"name": "x", "schema": {"const": "ok 🦜"}}
    format_ = {"type": "json_schema", "json_schema": shape}
    chat = site.chat("Hi", response_format=format_, logprobs=True, stream=stream)
    scores = [chunk.choices[0].logprobs for chunk in (chat if stream else [chat])]
    from_chat = [token for each in scores if each for token in each.content]
    reply = site.respond(
        "Hi", text={"format": {"type": "json_schema", **shape}}, top_logprobs=1, stream=stream
    )
    [message] = (list(reply)[-1].response if stream else reply).output
    for tokens in (from_chat, message.content[0].logprobs):
        assert b"".join(bytes(token.bytes) for token in tokens).decode() == '"ok 🦜"'
        assert len(tokens) >= len('"ok 🦜"'.encode())


def test_a_seed_of_minus_one_is_a_fresh_seed(site):
    def texts(seed):
        replies = (site.chat("Hi", seed=seed, max_tokens=12) for _ in range(3))
        return {reply.choices[0].message.content for reply in replies}

    assert (len(texts(1)), len(texts(-1))) == (1, 3)


@pytest.mark.parametrize("name", ["sample", "best"])
def test_a_response_is_the_chats_answer_and_says_when_it_was_cut(site, name):
    chat = site.chat("Hi", name, seed=2, max_tokens=6)
    fields = {"max_output_tokens": 6, "extra_body": {"seed": 2}}
    *_, last = site.respond("Hi", name, stream=True, **fields)
    assert last.type == "response.incomplete"
    for reply in (site.respond("Hi", name, **fields), last.response):
        assert reply.output_text == chat.choices[0].message.content
        assert reply.usage.total_tokens == chat.usage.total_tokens
        assert (reply.status, reply.output[-1].status) == ("incomplete", "incomplete")
        assert reply.incomplete_details.reason == "max_output_tokens"


def test_a_local_model_refuses_an_image(site):
    with pytest.raises(openai.BadRequestError, match="image"):
        site.respond(user([{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]))


def test_openai_worker_conforms(site):
    with OpenAIWorker("sample", base_url=site.url) as worker:
        report = check_worker(worker)
    refusals = {"score", "unknown_task"}
    assert {name for name, verdict in report.items() if verdict != "passed"} <= refusals


def test_500_clients_of_which_a_tenth_leave(site, tiny):
    async def client(number):
        # The schema admits one answer, and it is this client's.
        schema = {"json_schema": {"name": "x", "schema": {"const": number}}, "type": "json_schema"}
        leaves = number % 10 == 0
        fields = {"ignore_eos": True} if leaves else {"response_format": schema}
        stream = number % 20 < 10
        body = json.dumps({"messages": user(str(number)), "stream": stream, **fields}).encode()
        reader, writer = await asyncio.open_connection("127.0.0.1", site.port)
        writer.write(
            b"POST /v1/chat/completions HTTP/1.0\r\nContent-Type: application/json\r\n"
            b"Host: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        try:
            if leaves:
                await (reader.readline() if stream else asyncio.sleep(0.1))
                return "left"
            head, _, data = (await reader.read()).decode().partition("\r\n\r\n")
        finally:
            writer.close()
        if head.split()[1] == "429":
            assert "retry-after: 1" in head.lower()
            return "refused"
        if stream:
            chunks = [json.loads(event[6:]) for event in data.split("\n\n") if "{" in event]
            text = "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)
        else:
            text = json.loads(data)["choices"][0]["message"]["content"]
        assert json.loads(text) == number
        return "answered"

    async def crowd():
        return Counter(await asyncio.gather(*map(client, range(500))))

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # Both ends are in this process.
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    outcomes = asyncio.run(crowd())
    assert outcomes["answered"] >= 150
    eventually(lambda: site.metric("active_requests") == 0)
    eventually(lambda: tiny.stats().running + tiny.stats().waiting == 0)
    assert tiny.stats().held_pages == 0
    assert site.metric("requests_total", status="499") > 0
    assert "scaffold_engine_held_pages 0.0" in site.send(path="/metrics")[1]


def test_the_clients_parse_helper_gets_its_class(smol_site):
    class Verdict(BaseModel):
        is_blue: bool

    reply = smol_site.client.chat.completions.parse(
        model="sample", messages=user("Is the sky blue?"), response_format=Verdict
    )
    assert isinstance(reply.choices[0].message.parsed, Verdict)


def test_a_streamed_tool_call_can_be_sent_back(smol_site):
    chat = user("Use the add tool to add 17 and 25.")
    completions = smol_site.client.chat.completions
    with completions.stream(model="sample", messages=chat, tools=[ADD]) as live:
        [reply] = live.get_final_completion().choices
    [call] = reply.message.tool_calls
    assert (reply.finish_reason, call.function.name) == ("tool_calls", "add")
    assert json.loads(call.function.arguments) == {"a": 17, "b": 25}
    chat += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": "42"}]
    last = completions.create(model="sample", messages=chat, tools=[ADD], max_tokens=1)
    assert last.usage.prompt_tokens > last.usage.prompt_tokens_details.cached_tokens > 0
