"""What happens when a model refuses a field: ours adapt, and the user's are an error."""

import pytest

from scaffold import ConfigError, GenerationTask, ScaffoldingLlm, WorkerError
from scaffold.controllers import BestOfN, Judge, Sample, SelfConfidence
from tests.remote.fake_server import HANG, answer, delta
from tests.remote.hosted.hosts import gemini, openai_reasoning, openrouter, refusal
from tests.remote.toy import generate, run

OPTIONAL_ZERO = {"temperature": 0, "optional": ["temperature"]}


def test_a_change_is_learnt_and_announced_once(serve, caplog):
    server, worker = serve(openai_reasoning)
    for _ in range(3):
        assert generate(worker, max_tokens=9, stop="\n", **OPTIONAL_ZERO).text == "4"
    assert len(server.bodies) == 3 + 3
    assert server.bodies[-1].keys() - {"model", "messages", "stream", "stream_options"} == {
        "max_completion_tokens"
    }
    assert len(caplog.records) == 3
    assert "nothing that it writes is greedy" in caplog.text


def test_tasks_that_are_refused_together_all_adapt(serve, caplog):
    _, worker = serve(openai_reasoning)
    results = run(worker, [GenerationTask(prompt="Hi", **OPTIONAL_ZERO)] * 8)
    assert [result.text for result in results] == ["4"] * 8
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("host", "name"),
    [(openai_reasoning, "temperature"), (openai_reasoning, "logprobs"), (gemini, "seed")],
)
def test_a_field_that_the_user_set_is_an_error_even_after_ours_was_dropped(serve, host, name):
    _, worker = serve(host)
    assert generate(worker, **{name: 0}, optional=[name]).text == "4"
    with pytest.raises(ConfigError, match=f"400.*{name}.*The task sets {name}"):
        generate(worker, **{name: 0})


def test_the_users_own_judge_and_scorer_keep_their_errors(serve):
    _, worker = serve(openai_reasoning)
    with ScaffoldingLlm(BestOfN(n=2, scorer=Judge()), worker) as llm:
        assert llm.generate("Hi").output.score == 7
    for scorer, name in (Judge(temperature=0), "temperature"), (SelfConfidence(), "logprobs"):
        llm = ScaffoldingLlm(BestOfN(n=2, scorer=scorer), worker)
        with llm, pytest.raises(ConfigError, match=name):
            llm.generate("Hi")


def test_a_judge_that_thinks_past_our_limit_is_given_room(serve):
    counts = {"completion_tokens": 512, "completion_tokens_details": {"reasoning_tokens": 512}}
    cut = [delta(finish="length") | {"usage": counts}]
    _, worker = serve(lambda body: cut if body.get("max_tokens") == 512 else answer("Score: 7"))
    with ScaffoldingLlm(BestOfN(n=1, scorer=Judge()), worker) as llm:
        assert llm.generate("Hi").output.score == 7
    llm = ScaffoldingLlm(BestOfN(n=1, scorer=Judge(max_tokens=512)), worker)
    with llm, pytest.raises(WorkerError, match="more max_tokens"):
        llm.generate("Hi")


def test_extra_body_is_the_users(serve):
    server, worker = serve(openai_reasoning)
    with pytest.raises(ConfigError, match="stop"):
        generate(worker, extra_body={"stop": ["a"]})
    assert len(server.bodies) == 1


def test_a_refusal_that_only_mentions_a_field_teaches_nothing(serve, caplog):
    flagged = refusal("The prompt about temperature was flagged.")
    server, worker = serve(flagged, flagged, answer("ok"))
    with pytest.raises(ConfigError, match="flagged"):
        generate(worker, **OPTIONAL_ZERO)
    generate(worker, **OPTIONAL_ZERO)
    assert server.bodies[-1]["temperature"] == 0
    assert not caplog.records


def test_a_model_that_takes_a_temperature_unless_it_thinks_keeps_getting_it(serve):
    server, worker = serve(
        lambda body: (
            answer("ok") if body.get("reasoning_effort") == "none" else openai_reasoning(body)
        )
    )
    generate(worker, **OPTIONAL_ZERO)
    generate(worker, reasoning_effort="none", **OPTIONAL_ZERO)
    assert server.bodies[-1]["temperature"] == 0


def test_openrouter_names_no_field_and_loses_only_the_one_that_it_must(serve):
    server, worker = serve(openrouter, server="openrouter")
    with ScaffoldingLlm(Sample(stop="\n", **OPTIONAL_ZERO), worker, seed=1) as llm:
        assert llm.generate("Hi").text == "4"
    assert {"seed", "stop", "temperature"} & server.bodies[-1].keys() == {"seed", "stop"}
    with pytest.raises(ConfigError, match=r"No endpoints.*The task sets temperature"):
        generate(worker, temperature=0)


@pytest.mark.parametrize("length", [1, 20])
def test_optional_log_probabilities_that_a_server_ignores_cost_no_second_call(
    serve, caplog, length
):
    server, worker = serve(answer(*"a" * length))
    result = generate(worker, logprobs=0, optional=["logprobs"])
    assert (result.text, result.logprobs, len(server.bodies)) == ("a" * length, None, 1)
    assert "does not take logprobs" in caplog.text


@pytest.mark.parametrize("refused", [{"max_tokens", "max_completion_tokens"}, {"max_tokens"}])
def test_a_model_that_refuses_or_ignores_each_name_of_the_limit_is_cut_off(serve, refused):
    def host(body):
        for name in body.keys() & refused:
            return refusal(f"Unsupported parameter: '{name}'.")
        return [*map(delta, "abcdef"), HANG]

    server, worker = serve(host)
    result = generate(worker, max_tokens=3)
    assert (result.text, result.finish_reason) == ("abc", "length")
    assert server.client_left.wait(30)


@pytest.mark.parametrize(
    "message",
    [
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
        "`max_tokens` must be less than or equal to `8192`",
        "max_tokens: 10000 > 8192, which is the maximum allowed number of output tokens",
    ],
)
def test_a_limit_above_the_models_own_is_lowered(serve, message):
    server, worker = serve(refusal(message), answer("ok"))
    for limit in 10_000, 20_000, 5:
        generate(worker, max_tokens=limit)
    assert [body["max_tokens"] for body in server.bodies] == [10_000, 8192, 8192, 5]


def test_a_model_that_may_not_be_streamed_is_asked_for_whole_replies(serve):
    unverified = refusal("Your organization must be verified to stream this model.", param="stream")
    server, worker = serve(unverified, answer("ok"))
    assert generate(worker).text == "ok"
    assert server.bodies[1]["stream"] is False
    assert "stream_options" not in server.bodies[1]


def test_a_schema_that_is_at_fault_is_not_sent_another_way(serve):
    server, worker = serve(refusal("Invalid schema for response_format: 'if' is not permitted."))
    with pytest.raises(ConfigError, match="Invalid schema"):
        generate(worker, json_schema={"if": {}})
    assert len(server.bodies) == 1
