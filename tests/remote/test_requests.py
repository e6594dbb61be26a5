"""What OpenAIWorker sends to each kind of server, and what it refuses to send."""

import json
import math

import openai
import pytest
from pydantic import BaseModel

from scaffold import ConfigError, GenerationTask, RewardTask, ScoreTask, WorkerError
from scaffold.workers import OpenAIWorker, load_worker
from tests.remote.fake_server import FakeServer, Status, answer
from tests.remote.toy import generate, run

OK = answer("ok")
PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


def test_a_text_prompt_is_one_user_turn_and_unset_fields_are_not_sent(serve):
    server, worker = serve(OK)
    generate(worker, "Hi", system="Be brief.", data="the gold answer")
    assert server.paths == ["/v1/chat/completions"]
    assert server.bodies[0] == {
        "model": "model",
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_zeros_are_values_that_beat_defaults(serve):
    server, worker = serve(OK, defaults={"temperature": 0.7, "top_p": 0.5})
    generate(worker, temperature=0, seed=0)
    assert server.bodies[0].items() >= {"temperature": 0, "seed": 0, "top_p": 0.5}.items()


def test_four_samples_come_from_a_server_that_refuses_n(serve):
    def reply(body):
        return Status(400, {"error": "no n"}) if "n" in body else answer(str(body["seed"]))

    _, worker = serve(reply)
    samples = run(worker, [GenerationTask(prompt="Hi", seed=seed) for seed in range(4)])
    assert [sample.text for sample in samples] == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("kind", "fields", "sent"),
    [
        ("openai", {"max_tokens": 5}, {"max_completion_tokens": 5}),
        ("llama.cpp", {"repetition_penalty": 1.2}, {"repeat_penalty": 1.2}),
        ("sglang", {"top_k": 0}, {"top_k": -1}),
        ("vllm", {"stop": list("abcde")}, {"stop": list("abcd")}),
        ("sglang", {"prefix": "A"}, {"continue_final_message": True}),
        ("vllm", {"prefix": "{", "json_schema": {}}, {"add_generation_prompt": False}),
        ("vllm", {"raw": True, "prefix": "!"}, {"prompt": "Hello!"}),
        ("vllm", {"prompt": [1, 2], "max_tokens": 3}, {"prompt": [1, 2], "max_tokens": 3}),
        ("transformers", {"top_k": 3}, {"generation_config": '{"do_sample": true, "top_k": 3}'}),
        ("vllm", {"raw": True}, {"skip_special_tokens": False}),
        ("generic", {"extra_body": {"top_k": 3}, "ignore_eos": False}, {"top_k": 3}),
    ],
)
def test_each_server_gets_its_own_names(serve, kind, fields, sent):
    server, worker = serve(OK, server=kind)
    generate(worker, **fields)
    assert server.bodies[0].items() >= sent.items()


@pytest.mark.parametrize(
    ("kind", "fields", "named"),
    [
        ("generic", {"top_k": 3}, "top_k.*extra_body"),
        ("generic", {"prefix": "A"}, "prefix"),
        ("generic", {"extra_body": {"n": 4}}, "one sample"),
        ("generic", {"extra_body": {"x": object()}}, "JSON"),
        ("openai", {"raw": True}, "raw"),
        ("ollama", {"presence_penalty": 0.1}, "presence_penalty"),
        ("ollama", {"frequency_penalty": 0.1}, "frequency_penalty"),
        ("ollama", {"prompt": [1, 2]}, "token ids"),
        ("vllm", {"raw": True, "reasoning_effort": "low"}, "reasoning_effort"),
        ("vllm", {"raw": True, "system": "Be brief."}, "system"),
        ("vllm", {"raw": True, "prompt": [{"role": "user", "content": "Hi"}]}, "raw"),
        ("vllm", {"prompt": [1, 2], "prefix": "A"}, "prefix"),
        ("llama.cpp", {"prefix": "{", "json_schema": {}}, "json_schema"),
        ("llama.cpp", {"prefix": "A", "prompt": PICTURE}, "an image"),
    ],
)
def test_a_field_that_would_be_ignored_is_refused(serve, kind, fields, named):
    server, worker = serve(OK, server=kind)
    with pytest.raises(ConfigError, match=named):
        generate(worker, **fields)
    assert not server.bodies


@pytest.mark.parametrize(("owner", "kind"), [("library", "ollama"), ("scaffold", "scaffold")])
def test_the_list_of_models_tells_the_kind(serve, owner, kind):
    _, worker = serve(OK, owner=owner)
    with pytest.raises(ConfigError, match=f"{kind}.*ScoreTask"):
        run(worker, ScoreTask(prompt="Hi", continuation="a"))


@pytest.mark.parametrize("listing", [Status(404, ""), Status(500, ""), Status(200, "<html>")])
def test_a_server_need_not_list_its_models(serve, listing):
    server, worker = serve(OK)
    server.listing = listing
    assert generate(worker).text == "ok"


def test_ollama_is_known_by_a_model_from_outside_its_library(serve):
    server, worker = serve(OK)
    server.listing = Status(200, {"data": [{"id": "hf.co/me/smol-GGUF:Q8_0", "owned_by": "me"}]})
    with pytest.raises(ConfigError, match=r"ollama.*token ids"):
        generate(worker, [1, 2])


def test_a_seed_that_may_be_ignored_is_sent_with_one_warning(serve, caplog):
    """In its deterministic mode, SGLang gives every request without a seed the same one."""
    server, worker = serve(OK, owner="sglang")
    run(worker, [GenerationTask(prompt="Hi", seed=1)] * 3)
    assert caplog.text.count("may ignore seed") == 1
    assert server.bodies[0]["seed"] == 1


def vllm_tokenizer(template):
    """A token is a character, and like Llama 3's the template would trim a last turn."""

    def reply(body):
        if "tokens" in body:
            return Status(200, {"prompt": bytes(body["tokens"]).decode()})
        if "stream" in body:
            return answer(" no.</think>", "5")
        text = body.get("prompt") or template.format(body["messages"][0]["content"])
        return Status(200, {"tokens": [*text.encode()]})

    return reply


@pytest.mark.parametrize(
    ("template", "prefix", "prompt", "reasoning"),
    [
        ("U:{} A:", "Step 1.\n\n", "U:Hi A:Step 1.\n\n", None),
        ("U:{} A:", "<think>Wait,", "U:Hi A:<think>Wait,", "no."),
        ("U:{} A:<think>", "Wait,", "U:Hi A:<think>Wait,", "no."),
        ("U:{} A:<think>", "<think>Wait,", "U:Hi A:<think>Wait,", "no."),
    ],
)
def test_vllm_continues_a_prefix_exactly(serve, template, prefix, prompt, reasoning):
    server, worker = serve(vllm_tokenizer(template), owner="vllm")
    switches = {"enable_thinking": True}
    result = generate(worker, "Hi", prefix=prefix, max_tokens=9, chat_template_kwargs=switches)
    assert server.bodies[-4]["chat_template_kwargs"] == switches
    assert server.paths[-1] == "/v1/completions"
    assert bytes(server.bodies[-1]["prompt"]).decode() == prompt
    assert result.reasoning == reasoning


def test_behind_a_gateway_vllm_continues_a_last_turn(serve):
    server, worker = serve(Status(404, ""), OK, server="vllm")
    assert generate(worker, prefix="A").text == "ok"
    assert server.paths == ["/tokenize", "/v1/chat/completions"]
    assert server.bodies[1]["continue_final_message"] is True


@pytest.mark.parametrize(
    ("end", "prefix", "sent"),
    [
        ("A:<think>\n", "<think>Wait,", "Wait,"),
        ("A:", "<think>Wait,", "<think>Wait,"),
        ("A:<think>\n", "<think>", "Hello"),  # No last turn is left.
    ],
)
def test_sglang_gets_no_second_mark_after_its_templates(serve, end, prefix, sent):
    replies = Status(200, {"tokens": [1, 2]}), Status(200, {"text": end})
    server, worker = serve(*replies, *replies, answer(" no.</think>5"), owner="sglang")
    result = generate(worker, prefix=prefix)
    assert server.bodies[1]["skip_special_tokens"] is False
    assert server.bodies[-1]["messages"][-1]["content"] == sent
    assert (result.reasoning, result.text) == ("no.", "5")


@pytest.mark.parametrize("status", [400, 404])
def test_an_sglang_that_hides_its_template_gets_the_prefix_as_it_is(serve, status):
    server, worker = serve(Status(status, ""), Status(status, ""), OK, owner="sglang")
    generate(worker, prefix="<think>Wait,")
    assert server.bodies[-1]["messages"][-1]["content"] == "<think>Wait,"


def test_llama_server_is_told_to_keep_the_marks_of_a_thought(serve):
    """Outside a chat it leaves special tokens out of the text, and a thought would never end."""
    server, worker = serve(Status(200, {"prompt": "A:"}), OK, owner="llamacpp")
    generate(worker, prefix="[THINK]Wait,")
    assert {"</think>", "[/THINK]"} <= set(server.bodies[1]["preserved_tokens"])


def test_a_class_becomes_a_response_format(serve):
    class City(BaseModel):
        name: str

    server, worker = serve(answer('{"name": "Oslo"}'), answer("Oslo."), answer('{"name": 1}'))
    assert json.loads(generate(worker, json_schema=City).text) == {"name": "Oslo"}
    assert server.bodies[0]["response_format"] == {
        "type": "json_schema",
        "json_schema": {"name": "answer", "schema": City.model_json_schema()},
    }
    for _ in range(2):
        with pytest.raises(WorkerError, match="ignored json_schema"):
            generate(worker, json_schema=City)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def test_a_function_becomes_a_tool_and_the_template_is_tried_once(serve):
    def reply(body):
        size = {"usage": {"prompt_tokens": 50 if "tools" in body else 10}}
        return OK if body.get("stream") else Status(200, size)

    server, worker = serve(reply, owner="vllm")
    run(worker, [GenerationTask(prompt="Hi", tools=[add])] * 3)
    assert len(server.bodies) == 2 + 3
    [tool] = server.bodies[-1]["tools"]
    assert tool["function"]["name"] == "add"
    assert tool["function"]["parameters"]["required"] == ["a", "b"]


def test_a_score_is_the_continuations_part_of_the_echo(serve):
    echo = {"tokens": ["a", "b", " Par", "is", "!"], "token_logprobs": [None, -9, -1, -0.5, -7]}
    echo["top_logprobs"] = [None, *[{"x": -0.1, "y": -3.0}] * 4]
    server, worker = serve(
        Status(200, {"tokens": [10, 11]}),
        Status(200, {"tokens": [12, 11]}),
        Status(200, {"prompt": "Hello A:"}),
        Status(200, {"tokens": [20, 21]}),
        Status(200, {"choices": [{"logprobs": echo}], "usage": {"prompt_tokens": 4}}),
        owner="vllm",
    )
    score = run(worker, ScoreTask(prompt="Capital?", continuation=" Paris", logprobs=2))
    assert server.paths[3:] == ["/tokenize", "/v1/completions"]
    assert "add_generation_prompt" not in server.bodies[0]
    assert server.bodies[3]["add_special_tokens"] is False
    assert (
        server.bodies[4].items()
        >= {"prompt": [10, 11, 20, 21], "echo": True, "logprobs": 2}.items()
    )
    assert [top.text for top in score.logprobs[0].top_logprobs] == ["x", "y"]
    assert [(token.text, token.id) for token in score.logprobs] == [(" Par", 20), ("is", 21)]
    assert (score.total, score.usage.prompt_tokens) == (-1.5, 4)


def test_a_score_without_an_echo_is_an_error(serve):
    echo = {"tokens": ["!"], "token_logprobs": [-7]}
    _, worker = serve(Status(200, {"choices": [{"logprobs": echo}]}), owner="vllm")
    with pytest.raises(WorkerError, match="prompt's log-probabilities"):
        run(worker, ScoreTask(prompt=[1, 2], continuation=[3]))


REWARD = RewardTask(prompt="Why?", response="Because.", worker_tag="generation")


def test_a_reward_from_vllm_is_the_logit(serve):
    server, worker = serve(Status(200, {"data": [{"probs": [-2.5]}]}), owner="vllm")
    reward = run(worker, REWARD)
    assert (reward.score, reward.scale) == (-2.5, "logit")
    assert server.paths == ["/classify"]
    assert server.bodies[0]["use_activation"] is False
    assert server.bodies[0]["messages"][-1] == {"role": "assistant", "content": "Because."}


def test_two_labels_from_sglang_give_the_seconds_probability(serve):
    logits = Status(200, {"embedding": [0, math.log(3)]})
    server, worker = serve(Status(200, {"tokens": [4, 5]}), logits, owner="sglang")
    assert run(worker, REWARD).score == pytest.approx(0.75)
    assert server.bodies[1]["input_ids"] == [4, 5]


@pytest.mark.parametrize(
    ("label", "score"), [("toxic", 0.25), ("non-toxic", 0.75), ("LABEL_1", 0.75), (None, 0.75)]
)
def test_the_name_of_vllms_likeliest_label_shows_the_good_one(serve, label, score):
    reply = Status(200, {"data": [{"label": label, "probs": [0, math.log(3)]}]})
    assert run(serve(reply, owner="vllm")[1], REWARD).score == pytest.approx(score)


def test_a_label_that_is_neither_good_nor_bad_is_refused(serve):
    reply = Status(200, {"data": [{"label": "cat", "probs": [0, 1]}]})
    with pytest.raises(ConfigError, match="label 'cat'"):
        run(serve(reply, owner="vllm")[1], REWARD)


def test_a_reward_needs_a_route(serve):
    with pytest.raises(ConfigError, match="RewardTask"):
        run(serve(OK)[1], REWARD)


def test_the_environment_gives_the_address_and_the_key(monkeypatch):
    with FakeServer(OK) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "from-the-environment\n")
        with OpenAIWorker("model") as worker:
            generate(worker)
    assert server.headers[0]["authorization"] == "Bearer from-the-environment"


def test_a_users_client_keeps_its_headers_and_stays_open():
    with FakeServer(Status(503, "")) as server:
        client = openai.AsyncOpenAI(base_url=server.url, api_key="k", default_headers={"x-a": "b"})
        worker = OpenAIWorker("model", client=client, max_retries=0)
        with worker, pytest.raises(WorkerError, match="503"):
            generate(worker)
    assert [headers["x-a"] for headers in server.headers] == ["b"]
    assert not client.is_closed()


def test_the_fingerprint_names_the_model_and_the_place_but_no_secret():
    worker = OpenAIWorker("m", base_url="http://me:secret@127.0.0.1:9/v1/?key=secret")
    assert worker.fingerprint == "m at http://127.0.0.1:9/v1"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"base_url": "localhost:8000"}, "http or https"),
        ({"api_key": "two\nlines"}, "Copy it again"),
        ({"defaults": {"temprature": 1}}, "temprature"),
        ({"max_concurrency": 0}, "max_concurrency"),
        ({"max_retries": -1}, "max_retries"),
        ({"timeout": 0}, "timeout"),
        ({"server": "vlm"}, "vllm"),
        ({"client": object()}, "AsyncOpenAI"),
    ],
)
def test_a_bad_argument_is_named(options, named):
    with pytest.raises(ConfigError, match=named):
        OpenAIWorker("model", **options)


def test_load_worker_is_remote_given_a_url():
    with FakeServer(OK) as server:
        with load_worker("model", base_url=server.url, defaults={"max_tokens": 7}) as worker:
            generate(worker)
        with pytest.raises(ConfigError, match="num_gpus"):
            load_worker("model", base_url=server.url, num_gpus=2)
    assert server.bodies[0]["max_tokens"] == 7


@pytest.mark.parametrize("prefix", [None, "A"])
def test_llama_servers_template_gets_the_reasoning_effort(serve, prefix):
    server, worker = serve(
        lambda body: OK if "stream" in body else Status(200, {"prompt": "A:"}), owner="llamacpp"
    )
    for effort in "high", "none":
        generate(worker, reasoning_effort=effort, prefix=prefix)
    assert [body["chat_template_kwargs"] for body in server.bodies if "messages" in body] == [
        {"enable_thinking": True, "reasoning_effort": "high"},
        {"enable_thinking": False},
    ]
    assert not any("reasoning_effort" in body for body in server.bodies)
