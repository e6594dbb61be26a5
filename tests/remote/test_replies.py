"""How OpenAIWorker reads what servers send."""

import json

import pytest

from scaffold import ToolCall, Usage, WorkerError
from tests.remote.fake_server import HANG, Status, answer, delta, usage
from tests.remote.toy import generate, stream

END = delta(finish="stop")


def scored(*pairs):
    top = [{"token": "x", "logprob": -0.1}, {"token": "y", "logprob": -3.0}]
    return {"content": [{"token": t, "logprob": p, "top_logprobs": top} for t, p in pairs]}


def test_a_usage_chunk_has_no_choices(serve):
    _, worker = serve([delta(role="assistant"), 0.02, delta("Hi there"), END, usage(9, 2, 4)])
    result = generate(worker)
    assert result.usage == Usage(prompt_tokens=9, cached_tokens=4, completion_tokens=2, calls=1)
    assert result.time_to_first_token >= 0.02
    assert result.token_ids is None


def test_without_usage_the_chunks_are_counted(serve):
    _, worker = serve([delta("a"), delta("b"), delta(finish="length")])
    result = generate(worker)
    assert (result.usage.completion_tokens, result.finish_reason) == (2, "length")


def test_null_content_is_empty_text(serve):
    whole = Status(200, {"choices": [{"message": {"content": None}, "finish_reason": "stop"}]})
    _, worker = serve([delta(None), END], whole)
    assert [generate(worker).text, generate(worker).text] == ["", ""]


def test_a_whole_reply_can_be_asked_for(serve):
    choice = {"message": {"content": "4", "reasoning": "2 + 2"}, "finish_reason": "stop"}
    server, worker = serve(Status(200, usage(3, 9) | {"choices": [choice]}))
    result = generate(worker, extra_body={"stream": False})
    assert (result.reasoning, result.text, result.usage.completion_tokens) == ("2 + 2", "4", 9)
    assert "stream_options" not in server.bodies[0]


def test_frames_may_be_split_anywhere(serve):
    text = "é\u2028😀"
    frames = [json.dumps(frame, ensure_ascii=False) for frame in (delta(text), END)]
    data = f": ping\r\n\r\ndata:{frames[0]}\r\n\r\ndata: {frames[1]}".encode()
    _, worker = serve([bytes([byte]) for byte in data])
    assert generate(worker).text == text


@pytest.mark.parametrize(
    "frames",
    [
        [delta(reasoning="Let me"), delta(reasoning=" see."), delta("4")],
        [delta(reasoning_content="Let me see."), delta("4")],
        [delta(reasoning="Let me see.", reasoning_content="Let me see."), delta("4")],
        [delta("<thi"), delta("nk>Let me see.</think>"), delta("\n\n4")],
        [delta(reasoning="Let me see."), delta("<think>Let me see.</think>4")],
        [delta("Let me see.\n</think>\n\n4")],
    ],
)
def test_reasoning_holds_the_thoughts_once(serve, frames):
    shown, handle = stream(serve([*frames, END])[1])
    assert (handle.output.reasoning, handle.output.text) == ("Let me see.", "4")
    assert shown == handle.output.raw_text


def test_a_stop_fires_on_a_mark_that_the_server_removed(serve):
    server, worker = serve([delta(reasoning="Hmm."), delta("4"), delta("!"), HANG])
    result = generate(worker, stop="</think>")
    assert (result.raw_text, result.reasoning, result.text) == ("<think>Hmm.", "Hmm.", "")
    assert server.client_left.wait(30)


def test_a_prefix_may_leave_a_thought_open(serve):
    _, worker = serve([delta(reasoning=" no."), delta("5"), END], owner="scaffold")
    result = generate(worker, prefix="<think>4. Wait,")
    assert (result.raw_text, result.reasoning, result.text) == (" no.</think>5", "no.", "5")


def test_a_stop_that_the_server_leaves_in_is_cut_and_usage_still_arrives(serve):
    shown, handle = stream(serve(answer("ABC", "DEF", "G", "HI", "J"))[1], stop="DEFGHIJ")
    assert shown == handle.output.raw_text == "ABC"
    assert handle.output.usage == Usage(prompt_tokens=5, completion_tokens=5, calls=1)


def test_a_server_that_ignores_a_stop_is_hung_up_on(serve):
    server, worker = serve([delta("one"), delta(". two"), delta(" three"), HANG], server="openai")
    result = generate(worker, stop=".")
    assert (result.text, result.finish_reason) == ("one", "stop")
    assert "stop" not in server.bodies[0]
    assert server.client_left.wait(30)


def test_log_probabilities_line_up_with_the_text(serve):
    frames = [
        delta("A b", logprobs=scored(("A", -1), (" b", -2))),
        delta("é", logprobs=scored(("\\xc3", -3), ("\\xa9", -4))),
        delta("", finish="stop", logprobs=scored(("<|end|>", -5))),
    ]
    tokens = generate(serve(frames)[1], logprobs=1).logprobs
    assert [token.text for token in tokens] == ["A", " b", "", "é", ""]
    assert [token.logprob for token in tokens] == [-1, -2, -3, -4, -5]
    assert {top.text for token in tokens for top in token.top_logprobs} == {"x"}


def test_log_probabilities_of_the_completions_route(serve):
    lists = {"tokens": ["a"], "token_logprobs": [-2], "top_logprobs": [{"a": -2, "b": -1, "c": -3}]}
    _, worker = serve([{"choices": [{"text": "a", "logprobs": lists, "finish_reason": "length"}]}])
    [token] = generate(worker, raw=True, logprobs=2).logprobs
    assert (token.logprob, [top.text for top in token.top_logprobs]) == (-2, ["b", "a"])


def test_log_probabilities_may_follow_their_text(serve):
    frames = [delta("A"), delta(logprobs=scored(("A", -1))), END]
    [token] = generate(serve(frames)[1], logprobs=0).logprobs
    assert (token.text, token.logprob) == ("A", -1)


@pytest.mark.parametrize("frames", [answer("ok"), [*[delta("on")] * 20, HANG]])
def test_ignored_log_probabilities_are_an_error(serve, frames):
    with pytest.raises(WorkerError, match="ignored logprobs"):
        generate(serve(frames)[1], logprobs=0)


def call(index, arguments, name=None, id=None):
    part = {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}
    return delta(tool_calls=[part])


@pytest.mark.parametrize("indexes", [(0, 0, 1), (None, None, None)])
def test_tool_calls_are_put_together(serve, indexes):
    first, more, second = indexes
    frames = [call(first, '{"a"', "add", "c1"), call(more, ": 1}"), call(second, "", "now", "c2")]
    result = generate(serve([*frames, END])[1])
    assert result.finish_reason == "tool_calls"
    assert result.tool_calls == [
        ToolCall(name="add", arguments={"a": 1}, id="c1"),
        ToolCall(name="now", id="c2"),
    ]


def test_broken_arguments_are_an_error_unless_the_limit_cut_them(serve):
    half = call(0, '{"a"', "add")
    _, worker = serve([half, delta(finish="length")], [half, delta(finish="tool_calls")])
    result = generate(worker)
    assert (result.tool_calls, result.finish_reason) == ([], "length")
    with pytest.raises(WorkerError, match="add with arguments that are no JSON object"):
        generate(worker)
