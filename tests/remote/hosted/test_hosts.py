"""Each hosted API, under its own row of the table and as a server of no known kind."""

import json

import httpx2
import pytest

from scaffold import ConfigError, ScaffoldingLlm
from scaffold.cli.main import main
from scaffold.controllers import ToolUse
from scaffold.workers.remote.access.vendors import VENDORS, vendor_at
from scaffold.workers.remote.profiles import PROFILES
from tests.remote.fake_server import answer, delta
from tests.remote.hosted.hosts import HOSTS, SIGNED, THOUGHT, add, own_turn
from tests.remote.toy import generate

SUM = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
by_name_or_not = pytest.mark.parametrize("is_named", [True, False])


def test_an_address_tells_the_kind():
    assert {vendor.server for vendor in VENDORS} - {None} == HOSTS.keys() <= PROFILES.keys()
    assert vendor_at(httpx2.URL("https://mine.services.ai.azure.com/openai/v1")).server == "azure"


@by_name_or_not
@pytest.mark.parametrize("kind", HOSTS)
def test_a_tool_turn_goes_back_whole(serve, kind, is_named):
    server, worker = serve(HOSTS[kind], server=kind if is_named else None)
    with ScaffoldingLlm(ToolUse(tools=[add]), worker) as llm:
        assert llm.generate("Add.").text == "1 and 2"
    if is_named:
        assert len(server.bodies) == 2


@pytest.mark.parametrize("kind", ["openai", "anthropic", "gemini", "groq", "mistral", "vllm"])
def test_a_host_gets_no_other_hosts_fields(serve, kind):
    foreign = {"reasoning_details": [{}], "reasoning_items": [{}], "phase": "commentary"}
    function = {"name": "add", "arguments": "{}"}
    calls = [{"id": "c", "type": "function", "function": function, "extra_content": SIGNED}]
    turn = {"role": "assistant", "content": "", "reasoning_content": THOUGHT, "tool_calls": calls}
    server, worker = serve(answer("ok"), server=kind)
    generate(worker, [{"role": "user", "content": "Add."}, turn | foreign])
    sent = own_turn(server.bodies[0])
    thought = {"groq": {"reasoning"}, "vllm": {"reasoning_content"}}.get(kind, set())
    assert sent.keys() == {"role", "content", "tool_calls"} | thought
    assert ("extra_content" in sent["tool_calls"][0]) == (kind == "gemini")


def test_gemini_is_told_of_a_call_that_it_did_not_make(serve):
    calls = [{"id": id_, "function": {"name": "add", "arguments": "{}"}} for id_ in "ab"]
    server, worker = serve(answer("ok"), server="gemini")
    generate(worker, [{"role": "assistant", "tool_calls": calls}])
    first, second = own_turn(server.bodies[0])["tool_calls"]
    assert "skip" in first["extra_content"]["google"]["thought_signature"]
    assert second == calls[1]


@by_name_or_not
@pytest.mark.parametrize("kind", [kind for kind in HOSTS if kind != "together"])
def test_an_evaluation_runs_with_a_seed_and_a_limit(serve, kind, is_named, tmp_path, capsys):
    """It has a greedy row, log-probabilities for best-of-n and, without those, a judge."""
    server, _ = serve(HOSTS[kind])
    questions = tmp_path / "questions.jsonl"
    questions.write_text(json.dumps({"question": "What is 2 + 2?", "answer": "4"}))
    line = f"eval {questions} -m m --base-url {server.url} --method vote,best-of-n -n 2 --seed 1"
    flags = ["--max-tokens", "50", "--json", *(["--model-option", f"server={kind}"] * is_named)]
    assert main([*line.split(), *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [(row["accuracy"], row["failed"]) for row in report["results"]] == [(1, 0)] * 3
    limits = {body.get("max_tokens") or body["max_completion_tokens"] for body in server.bodies}
    assert limits == {50, 512}


@pytest.mark.parametrize(
    ("kind", "reply", "is_sampled"),
    [
        ("openai", HOSTS["openai"], True),
        ("openai", answer("4"), False),
        ("deepseek", [delta(reasoning_content="Two and two."), *answer("4")], True),
        ("deepseek", answer("4"), False),
    ],
)
def test_a_report_says_when_its_baseline_is_not_greedy_even_on_a_replay(
    serve, kind, reply, is_sampled, tmp_path, capsys
):
    server, _ = serve(reply)
    questions, folder = tmp_path / "questions.jsonl", tmp_path / "out"
    questions.write_text(json.dumps({"question": "What is 2 + 2?", "answer": "4"}))
    line = f"eval {questions} -m m --base-url {server.url} --method sample -o {folder}"
    for _ in range(2):
        server.bodies.clear()
        assert main([*line.split(), "--model-option", f"server={kind}"]) == 0
        shown = capsys.readouterr().out
        assert ("greedy (sampled)" in shown) == ("one ordinary sample" in shown) == is_sampled
        greedy = json.loads((folder / "eval.json").read_text())["results"][0]
        assert greedy.get("left_out") == (["temperature"] if is_sampled else None)
    assert not server.bodies


@pytest.mark.parametrize(
    ("kind", "fields", "sent"),
    [
        ("openai", {"reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        ("gemini", {"reasoning_effort": "none"}, {"reasoning_effort": "none"}),
        ("openrouter", {"reasoning_effort": "low"}, {"reasoning": {"effort": "low"}}),
        ("deepseek", {"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}),
        ("together", {"reasoning_effort": "none"}, {"reasoning": {"enabled": False}}),
        (
            "anthropic",
            {"reasoning_effort": "low"},
            {"thinking": {"type": "enabled", "budget_tokens": 1024}},
        ),
        ("mistral", {"seed": 3}, {"random_seed": 3}),
        ("groq", {"max_tokens": 3}, {"max_completion_tokens": 3}),
        (
            "openrouter",
            {"extra_body": {"provider": {"sort": "price"}}},
            {"provider": {"require_parameters": True, "sort": "price"}},
        ),
    ],
)
def test_each_host_gets_its_own_names(serve, kind, fields, sent):
    server, worker = serve(answer("ok"), server=kind)
    generate(worker, **fields)
    body = server.bodies[0]
    assert body.items() >= sent.items()
    assert not (fields.keys() - sent.keys()) & body.keys()


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("anthropic", "seed", 1),
        ("anthropic", "presence_penalty", 1),
        ("anthropic", "reasoning_effort", "xhigh"),
        ("gemini", "seed", 1),
        ("groq", "logprobs", 0),
    ],
)
def test_a_needed_field_that_a_host_lacks_costs_no_request(serve, kind, name, value):
    server, worker = serve(answer("ok"), server=kind)
    with pytest.raises(ConfigError, match=f"{kind}.*{name}"):
        generate(worker, **{name: value})
    assert not server.bodies


def test_deepseek_may_ignore_a_temperature_and_the_worker_says_so(serve, caplog):
    generate(serve(HOSTS["deepseek"], server="deepseek")[1], temperature=0)
    assert "may ignore temperature, while the model thinks" in caplog.text


@by_name_or_not
def test_a_schema_becomes_json_mode_and_is_checked(serve, is_named):
    server, worker = serve(HOSTS["deepseek"], server="deepseek" if is_named else None)
    assert generate(worker, json_schema=SUM, system="Be brief.").text == '{"sum": 4}'
    assert [turn["role"] for turn in server.bodies[-1]["messages"]] == ["system", "user"]
    with pytest.raises(ConfigError, match="json_schema"):
        generate(worker, json_schema={"required": ["product"]})


def test_togethers_log_probabilities_are_bare_numbers_in_a_stream(serve):
    server, worker = serve(HOSTS["together"], server="together")
    result = generate(worker, logprobs=0)
    assert [(t.text, t.logprob) for t in result.logprobs] == [("It is", -0.5), (" 4", 0)]
    assert result.token_ids == [7, 8]
    [token] = generate(worker, logprobs=2).logprobs
    assert [top.text for top in token.top_logprobs] == ["4", "5"]
    assert json.dumps([body["logprobs"] for body in server.bodies]) == "[1, 2]"
