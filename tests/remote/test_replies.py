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


def thinking(text):
    return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}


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
        [delta("Let me see.</think>4")],
        [delta([thinking("Let me")]), delta([thinking(" see."), {"type": "text", "text": "4"}])],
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
    assert len(server.bodies) == 1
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


@pytest.mark.parametrize("indexes", [(0, 0, 1), (0, 0, 0), (None, None, None)])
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


def test_calls_at_one_index_need_no_ids_and_may_take_turns(serve):
    unnamed = [call(0, '{"a": 1}', "add"), call(0, '{"a": 2}', "add")]
    mixed = [call(0, "", "add", "c1"), call(0, '{"a"', "add", "c2")]
    mixed += [call(0, '{"a": 1}', id="c1"), call(0, ": 2}", id="c2")]
    _, worker = serve([*unnamed, END], [*mixed, END])
    for _ in range(2):
        assert [each.arguments for each in generate(worker).tool_calls] == [{"a": 1}, {"a": 2}]


def test_a_call_may_repeat_its_name_in_every_chunk(serve):
    frames = [call(0, piece, "add", "c1") for piece in ("", '{"a"', ": 1}")]
    assert generate(serve([*frames, END])[1]).tool_calls == [
        ToolCall(name="add", arguments={"a": 1}, id="c1")
    ]


def test_an_event_may_have_several_lines(serve):
    lines = json.dumps(delta("Hi"), indent=1).splitlines()
    event = "\n".join(["event: chunk", *(f"data: {line}" for line in lines)])
    assert generate(serve([event, END])[1]).text == "Hi"


@pytest.mark.parametrize("text", ["End it with </think>, as usual.", "The mark is `</think>`."])
def test_an_answer_that_quotes_the_closing_mark_stays_whole(serve, text):
    result = generate(serve(answer(text))[1])
    assert (result.reasoning, result.text) == (None, text)


def test_a_closing_mark_ends_no_thought_in_json_or_after_a_raw_prompt(serve):
    text = '{"a": "Lyon.</think>Paris"}'
    _, worker = serve(answer(text))
    assert generate(worker, json_schema={}).text == generate(worker, raw=True).text == text


@pytest.mark.parametrize("reason", ["insufficient_system_resource", "aborted", "brand_new"])
def test_a_finish_reason_that_we_do_not_know_is_tried_again(serve, reason):
    cut = answer("It is", finish=reason)
    assert generate(serve(cut, answer("It is 4."))[1]).text == "It is 4."
    with pytest.raises(WorkerError, match=reason):
        generate(serve(cut, max_retries=0)[1])


def test_half_a_surrogate_pair_is_joined_or_replaced(serve):
    frames = [delta(reasoning="\ud835"), delta("a\ud835"), delta("\udc00b\udc00"), delta("\ud835")]
    shown, handle = stream(serve([*frames, call(0, r'{"a": "\ud835"}', "f"), END])[1])
    result = handle.output
    assert (result.reasoning, result.text) == ("\ufffd", "a\U0001d400b\ufffd\ufffd")
    assert result.tool_calls[0].arguments == {"a": "\ufffd"}
    assert shown == result.raw_text
    with pytest.raises(WorkerError, match="Bad \ufffd"):
        generate(serve(Status(400, {"error": "Bad \ud835"}))[1])


@pytest.mark.parametrize(
    "counts",
    [
        {
            "completion_tokens": 30,
            "total_tokens": 39,
            "prompt_tokens_details": {"cached_tokens": 4},
            "completion_tokens_details": {"reasoning_tokens": 20},
        },
        # DeepSeek
        {
            "completion_tokens": 30,
            "prompt_cache_hit_tokens": 4,
            "completion_tokens_details": {"reasoning_tokens": 20},
        },
        # Gemini
        {
            "completion_tokens": 10,
            "total_tokens": 39,
            "prompt_tokens_details": {"cached_tokens": 4},
        },
        # Together and SGLang
        {"completion_tokens": 30, "cached_tokens": 4, "reasoning_tokens": 20},
    ],
)
@pytest.mark.parametrize("is_groqs", [False, True])
def test_usage_is_read_from_each_hosts_form(serve, counts, is_groqs):
    last = {"usage": {"prompt_tokens": 9, **counts}}
    _, worker = serve([delta("4"), END | ({"x_groq": last} if is_groqs else last)])
    assert generate(worker).usage == Usage(
        prompt_tokens=9, cached_tokens=4, completion_tokens=30, reasoning_tokens=20, calls=1
    )
