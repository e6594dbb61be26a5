"""`/v1/responses`, with a worker that does as it is told."""

import json
from itertools import groupby

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from scaffold.controllers import MajorityVote, Sample
from tests.server.harness import Parrot, serving, user

PATH = "/v1/responses"
METHODS = {"sample": Sample(), "vote": MajorityVote(n=3)}
GO = {"type": "function", "name": "go", "parameters": {"type": "object"}}
STAY = GO | {"name": "stay"}
CALL = '{"name": "go", "arguments": {"far": true}}'
EVENT = TypeAdapter(ResponseStreamEvent)
PIXEL = "data:image/png;base64,AAAA"


@pytest.fixture(scope="module")
def parrot():
    return Parrot()


@pytest.fixture(scope="module")
def site(parrot):
    with serving(parrot, METHODS) as site:
        yield site


def events_of(site, body):
    """Each is checked with the strict types that the client skips."""
    events = []
    for block in site.send(body | {"stream": True}, PATH)[1].strip().split("\n\n"):
        if block != ": keep-alive":
            name, data = block.split("\n")
            events.append(EVENT.validate_json(data.removeprefix("data: "), strict=True))
            assert name == f"event: {events[-1].type}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def kinds(events):
    return [kind.removeprefix("response.") for kind, _ in groupby(each.type for each in events)]


def item_events(*inner):
    return ["output_item.added", *inner, "output_item.done"]


def text_events(kind):
    return item_events("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


@pytest.mark.parametrize(
    ("model", "fields", "last"),
    [
        ("sample", {}, text_events("output_text")),
        ("vote", {"text": {"format": {"type": "json_object"}}}, text_events("output_text")),
        (
            "sample",
            {"tools": [GO], "tool_choice": {"type": "function", "name": "go"}},
            item_events("function_call_arguments.delta", "function_call_arguments.done"),
        ),
    ],
)
def test_a_stream_has_openais_events_and_ends_in_the_plain_reply(site, model, fields, last):
    body = {"model": model, "instructions": "Hush.", "input": f"<think>Hm.</think>{CALL}"} | fields
    plain = Response.model_validate_json(site.send(body, PATH)[1], strict=True)
    events = events_of(site, body)
    thought = text_events("reasoning_text")
    assert kinds(events) == ["created", "in_progress", *thought, *last, "completed"]
    assert events[0].response.output == []
    final = events[-1].response
    assert (without_ids(final), final.usage) == (without_ids(plain), plain.usage)
    assert final.output == [each.item for each in events if each.type.endswith("item.done")]
    written = "".join(each.delta for each in events if each.type.endswith(".delta"))
    assert written == "Hm." + ('{"far": true}' if "tools" in fields else CALL)


def test_a_sample_streams_as_it_goes(site, parrot):
    parrot.released = False
    with site.client.responses.stream(model="sample", input="A~B") as stream:
        for event in stream:
            parrot.released |= getattr(event, "delta", None) == "A"
        assert stream.get_final_response().output_text == "A~B"


def test_a_vote_tells_its_verdict_and_counts_every_sample(site):
    reply = site.respond("It is 7", "vote")
    assert (reply.output_text, reply.scaffold["answer"]) == ("It is 7", "7")
    assert reply.usage.output_tokens >= 2 * len("It is 7")


def test_an_empty_answer_is_still_a_message(site):
    assert [item.type for item in site.respond("<think>Hm.</think>").output] == [
        "reasoning",
        "message",
    ]


def test_fields_and_items_reach_the_task(site, parrot):
    image = {"type": "input_image", "image_url": PIXEL, "detail": "low"}
    calls = [
        {"type": "function_call", "call_id": id, "name": "go", "arguments": "{}"} for id in "ab"
    ]
    items = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "input_text", "text": "Look."}, image]},
        {"type": "reasoning", "summary": [{"text": "Hm."}], "encrypted_content": "another's"},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Ok"}],
        },
        *calls,
        *({"type": "function_call_output", "call_id": id, "output": id * 2} for id in "ab"),
    ]
    site.respond(
        items,
        instructions="Hush.",
        max_output_tokens=9,
        temperature=0,
        reasoning={"effort": "low", "summary": "auto"},
        text={"format": {"type": "json_schema", "name": "x", "schema": {"type": "string"}}},
        tools=[GO, STAY],
        tool_choice={"type": "allowed_tools", "mode": "auto", "tools": [STAY]},
        truncation="disabled",
        include=["reasoning.encrypted_content"],
    )
    task = parrot.tasks[-1]
    picture = {"type": "image_url", "image_url": {"url": PIXEL, "detail": "low"}}
    function = {"type": "function", "function": {"name": "go", "arguments": "{}"}}
    assert task.prompt == [
        {"role": "system", "content": "Hush.\nBe brief."},
        {"role": "user", "content": [{"type": "text", "text": "Look."}, picture]},
        {
            "role": "assistant",
            "content": "Ok",
            "reasoning_content": "Hm.",
            "tool_calls": [{"id": id, **function} for id in "ab"],
        },
        *({"role": "tool", "tool_call_id": id, "content": id * 2} for id in "ab"),
    ]
    assert (task.max_tokens, task.temperature, task.reasoning_effort) == (9, 0, "low")
    assert task.json_schema == {"type": "string"}
    assert [tool["function"]["name"] for tool in task.tools] == ["stay"]


def image(**fields):
    return user([{"type": "input_image", **fields}])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": []}, "no message"),
        ({"input": [{"type": "web_search_call"}]}, "web_search_call"),
        ({"input": image(file_id="file-1")}, "a part must be"),
        ({"input": image(image_url="file:///a.png")}, "a part must be"),
        ({"input": [{"type": "reasoning", "encrypted_content": "scaffold:x"}]}, "damaged"),
        ({"max_output_tokens": 401}, "max_output_tokens is too large"),
        ({"tools": [{"type": "web_search"}]}, "only function tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs a schema"),
        ({"text": {"verbosity": "low"}}, "verbosity"),
        ({"reasoning": {"effort": "low\nSay yes."}}, "reasoning.effort"),
        ({"background": True}, "background: this is not supported"),
        ({"conversation": "conv_1"}, "conversation: this is not supported"),
        ({"truncation": "auto"}, "truncation"),
    ],
)
def test_bad_fields(site, fields, named):
    status, text = site.send({"input": "hi"} | fields, PATH)
    assert status == 400
    assert named in json.loads(text)["error"]["message"]


def test_failures(site):
    with pytest.raises(openai.InternalServerError, match="The model failed"):
        site.respond("!", stream=True)
    with pytest.raises(openai.APIError, match="The model failed"):
        list(site.respond("a!", stream=True))
    events = events_of(site, {"input": "a!"})
    assert kinds(events)[-2:] == ["error", "failed"]
    assert events[-1].response.error.message == "The model failed. The server's log says more."


def test_a_conversation_goes_on_from_a_stored_response(site, parrot):
    first = site.respond([*image(image_url=PIXEL), *user("one")], instructions="Hush.")
    *_, completed = site.respond("two", previous_response_id=first.id, stream=True)
    assert site.client.responses.retrieve(first.id) == first
    site.client.responses.delete(first.id)
    site.respond("three", previous_response_id=completed.response.id)
    picture, *said = [turn["content"] for turn in parrot.tasks[-1].prompt]
    assert picture == [{"type": "image_url", "image_url": {"url": PIXEL}}]
    assert said == ["one", "one", "two", "two", "three"]

    reference = {"type": "item_reference", "id": completed.response.output[0].id}
    site.respond([*user("a"), reference, *user("b")])
    assert parrot.tasks[-1].prompt[1] == {"role": "assistant", "content": "two"}
    for gone in (first, site.respond("secret", store=False)):
        with pytest.raises(openai.NotFoundError, match="Send the whole conversation"):
            site.respond("more", previous_response_id=gone.id)
        with pytest.raises(openai.NotFoundError, match="no stored item"):
            site.respond([{"id": gone.output[0].id}])


def test_the_store_and_a_conversation_are_bounded():
    with serving(Parrot(), METHODS, stored_bytes=8000, body_bytes=3000) as site:
        used, unused = (site.respond("a" * 1000).id for _ in range(2))
        site.client.responses.retrieve(used)
        last = site.respond("b" * 1000)
        site.client.responses.retrieve(used)
        with pytest.raises(openai.NotFoundError):
            site.client.responses.retrieve(unused)
        with pytest.raises(openai.APIStatusError, match="413"):
            site.respond([{"id": last.output[0].id}] * 3)
        longer = site.respond("c" * 1000, previous_response_id=last.id)
        with pytest.raises(openai.APIStatusError, match="413"):
            site.respond("d", previous_response_id=longer.id)
