"""The Responses API: scripted after OpenAI's types, and for real on `scaffold serve`."""

import json

import pytest
from openai.types.responses import ResponseInputParam, ResponseStreamEvent
from pydantic import TypeAdapter

from scaffold import ConfigError, ScaffoldingLlm, Usage, WorkerError
from scaffold.controllers import Sample, ToolUse
from scaffold.testing import check_worker
from scaffold.workers import LocalWorker, OpenAIWorker
from tests.remote.fake_server import HANG, Status, answer
from tests.remote.hosted.hosts import add, refusal
from tests.remote.toy import generate, stream
from tests.server.harness import serving

SUMMARY = [{"type": "summary_text", "text": "Hmm."}]
THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": SUMMARY, "encrypted_content": "ZW5j"}
CALL = {"type": "function_call", "call_id": "c1", "name": "add", "arguments": '{"a": 1, "b": 2}'}
USAGE = {
    "input_tokens": 9,
    "input_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 0},
    "output_tokens": 30,
    "output_tokens_details": {"reasoning_tokens": 20},
    "total_tokens": 39,
}


def message(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {
        "type": "message",
        "id": "m",
        "role": "assistant",
        "status": "completed",
        "content": content,
    }


def response(*output, status="completed", **fields):
    fixed = {"id": "r", "object": "response", "created_at": 0, "model": "model", "tools": []}
    fixed |= {"tool_choice": "auto", "parallel_tool_calls": True, "usage": USAGE}
    return fixed | {"output": output, "status": status, **fields}


def event(kind, **fields):
    place = {"item_id": "i", "output_index": 0, "content_index": 0, "summary_index": 0}
    return {"type": f"response.{kind}", "sequence_number": 0, **place, "logprobs": [], **fields}


def events(*output, status="completed", **fields):
    frames = [event("created", response=response(status="in_progress"))]
    for item in output:
        if item["type"] == "reasoning":
            frames.append(event("reasoning_summary_text.delta", delta="Hmm."))
        if item["type"] == "message":
            frames += [
                event("output_text.delta", delta=each) for each in item["content"][0]["text"]
            ]
        frames.append(event("output_item.done", item=item))
    return [*frames, event(status, response=response(*output, status=status, **fields))]


def newest_model(body):
    """It takes tools only on the Responses API, and wants its thought back."""
    if "messages" in body:
        wrong_route = refusal(
            "Function tools with reasoning_effort are not supported for model in "
            "/v1/chat/completions. Please use /v1/responses instead."
        )
        return wrong_route if "tools" in body else answer("chat")
    TypeAdapter(ResponseInputParam).validate_python(body["input"])
    if len(body["input"]) == 1:
        return events(THOUGHT, CALL)
    assert body["input"][1:3] == [THOUGHT, CALL]
    return events(message(body["input"][3]["output"]))


def test_the_script_follows_openais_types():
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events(THOUGHT, message("4"), CALL))


@pytest.mark.parametrize("is_streamed", [True, False])
def test_a_reply_has_its_thought_its_text_and_its_usage(serve, is_streamed):
    output = THOUGHT, message("It is 4.")
    server, worker = serve(
        events(*output) if is_streamed else Status(200, response(*output)), api="responses"
    )
    shown, handle = stream(worker, extra_body={"stream": is_streamed})
    assert server.paths == ["/v1/responses"]
    assert (handle.output.reasoning, handle.output.text) == ("Hmm.", "It is 4.")
    assert shown == handle.output.raw_text
    assert handle.usage == Usage(
        prompt_tokens=9, cached_tokens=4, completion_tokens=30, reasoning_tokens=20, calls=1
    )


def test_a_task_gets_the_names_of_this_route(serve):
    server, worker = serve(events(message("{}")), api="responses", server="openai")
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    chat = [{"role": "user", "content": [{"type": "text", "text": "Hi"}, picture]}]
    fields = {
        "max_tokens": 99,
        "reasoning_effort": "low",
        "json_schema": {},
        "tools": [{"name": "f"}],
    }
    generate(
        worker, chat, system="Be brief.", extra_body={"reasoning": {"summary": "auto"}}, **fields
    )
    parts = [
        {"type": "input_text", "text": "Hi"},
        {"type": "input_image", "image_url": "data:,", "detail": "auto"},
    ]
    nothing = {"type": "object", "properties": {}}
    assert server.bodies[0] == {
        "model": "model",
        "input": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts}],
        "max_output_tokens": 99,
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {
            "format": {"type": "json_schema", "name": "answer", "schema": {}, "strict": False}
        },
        "tools": [{"type": "function", "name": "f", "parameters": nothing, "strict": False}],
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "stream": True,
    }


def test_a_model_that_refuses_tools_on_the_chat_route_gets_them_here(serve):
    server, worker = serve(newest_model)
    with ScaffoldingLlm(ToolUse(tools=[add]), worker, seed=1) as llm:
        assert llm.generate("Add.").text == "3"
    assert generate(worker).text == "chat"
    routes = [path.rpartition("/")[2] for path in server.paths]
    assert routes == ["completions", "responses", "responses", "completions"]
    assert "seed" not in server.bodies[1]


def test_a_route_that_the_user_chose_stays(serve):
    with pytest.raises(ConfigError, match="Please use /v1/responses"):
        generate(serve(newest_model, api="chat")[1], tools=[add])


@pytest.mark.parametrize(
    "wrong_route",
    [
        refusal(
            "This model is only supported in v1/responses and not in v1/chat/completions.", 404
        ),
        refusal("The chatCompletion operation does not work with the specified model, model."),
    ],
)
def test_a_model_with_no_chat_route_is_found_out(serve, wrong_route):
    assert generate(serve(wrong_route, events(message("4")))[1]).text == "4"


@pytest.mark.parametrize(("model", "route"), [("gpt-5-pro", "responses"), ("gpt-5", "chat")])
def test_the_table_knows_some_models_with_no_chat_route(serve, model, route):
    server, _ = serve(lambda body: events(message("4")) if "input" in body else answer("4"))
    with OpenAIWorker(model, base_url=server.url, server="openai") as worker:
        generate(worker)
    assert [path.split("/")[2] for path in server.paths] == [route]


def test_a_field_that_the_route_lacks_is_refused(serve):
    with pytest.raises(ConfigError, match="Responses API cannot honour seed"):
        generate(serve(events(), api="responses")[1], seed=1)


def test_a_limit_below_the_routes_lowest_still_holds(serve):
    too_low = refusal(
        "Invalid 'max_output_tokens': integer below minimum value. "
        "Expected a value >= 16, but got 2 instead."
    )
    server, worker = serve(too_low, [*events(message("abcd"))[:-1], HANG], api="responses")
    result = generate(worker, max_tokens=2)
    assert (result.text, result.finish_reason) == ("ab", "length")
    assert server.bodies[1]["max_output_tokens"] == 16


def test_a_cut_response_says_so(serve):
    cut = events(
        message("It"), status="incomplete", incomplete_details={"reason": "max_output_tokens"}
    )
    assert generate(serve(cut, api="responses")[1]).finish_reason == "length"


@pytest.mark.parametrize(
    ("frames", "named"),
    [
        (events(message("It"))[:-1], "no finish reason"),
        (events(status="failed", error={"code": "server_error", "message": "Oops"}), "500: Oops"),
        ([{"type": "error", "code": "invalid_prompt", "message": "Oops"}], "400: Oops"),
        (events(status="incomplete", incomplete_details={"reason": "content_filter"}), "filter"),
        (events(status="incomplete", incomplete_details={"reason": "steered"}), "steered"),
    ],
)
def test_a_response_that_does_not_finish_has_failed(serve, frames, named):
    with pytest.raises(WorkerError, match=named):
        generate(serve(frames, api="responses", max_retries=0)[1])


def test_scaffold_serve_conforms_and_answers_as_on_its_chat_route(tiny_folder):
    fields = {"seed": 1, "max_tokens": 6, "logprobs": 2, "top_k": 20, "ignore_eos": True}
    with (
        LocalWorker(tiny_folder, device="cpu") as model,
        serving(model, {"sample": Sample()}) as site,
        OpenAIWorker("sample", base_url=site.url) as chat,
        OpenAIWorker("sample", base_url=site.url, api="responses") as responses,
    ):
        report = check_worker(responses)
        theirs, ours = generate(chat, **fields), generate(responses, **fields)
    refused = {name for name, outcome in report.items() if outcome != "passed"}
    assert refused == {"score", "unknown_task"}, json.dumps(report)
    assert (ours.text, ours.finish_reason) == (theirs.text, "length")
    assert [t.logprob for t in ours.logprobs] == pytest.approx(
        [t.logprob for t in theirs.logprobs], abs=1e-3
    )
