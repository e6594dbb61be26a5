"""Agent frameworks and an evaluation harness against a real `scaffold serve`."""

import asyncio
import json
import os
import subprocess
import sys
from typing import Literal

import agents
import openai
import pydantic_ai
import pytest
import torch
from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.models import SMOL

COMMAND = [sys.executable, "-c", "from scaffold.cli.main import main; raise SystemExit(main())"]
FRANCE = "What is the capital of France?"
SUM = "Use the add tool to add 17 and 25."


class Capital(BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]


@pytest.fixture(scope="module")
def url():
    flags = ["--model", SMOL, "--dtype", "float32", "--max-tokens", "64", "--seed", "0"]
    methods = ["--method", "sample", "--method", "vote", "-n", "3", "-O", "sample.temperature=0"]
    command = [*COMMAND, "serve", "--host", "127.0.0.1", "--port", "0", *flags, *methods]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
        finally:
            process.terminate()


@pytest.fixture(autouse=True)
def _only_our_server(url, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    agents.set_tracing_disabled(True)
    pydantic_ai.Agent.instrument_all(False)


@pytest.fixture
def add():
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        add.calls.append((a, b))
        return a + b

    add.calls = []
    return add


def test_pydantic_ai_plain_and_streamed():
    agent = pydantic_ai.Agent("openai:sample", instructions="Be brief.")

    async def talk():
        plain = await agent.run(FRANCE)
        async with agent.run_stream(FRANCE) as stream:
            return plain, [text async for text in stream.stream_text(delta=True, debounce_by=None)]

    plain, pieces = asyncio.run(talk())
    assert plain.response.provider_response_id.startswith("resp_")
    assert "Paris" in plain.output
    assert len(pieces) > 1
    assert "".join(pieces) == plain.output


def test_pydantic_ai_calls_a_tool(add):
    result = asyncio.run(pydantic_ai.Agent("openai:sample", tools=[add]).run(SUM))
    assert add.calls[0] == (17, 25)
    assert "42" in result.output


@pytest.mark.parametrize("output_type", [Capital, pydantic_ai.NativeOutput(Capital)])
def test_pydantic_ai_gets_structured_output(output_type):
    result = asyncio.run(pydantic_ai.Agent("openai:sample", output_type=output_type).run(FRANCE))
    assert isinstance(result.output, Capital)


def agent_for(url, model="sample", **settings):
    client = openai.AsyncOpenAI(base_url=url, api_key="unused")
    return agents.Agent("helper", model=agents.OpenAIResponsesModel(model, client), **settings)


def test_agents_sdk_plain_streamed_and_continued(url):
    async def talk():
        agent = agent_for(url, instructions="Be brief.")
        plain = await agents.Runner.run(agent, FRANCE)
        stream = agents.Runner.run_streamed(agent, FRANCE)
        raw = [each.data async for each in stream.stream_events() if hasattr(each, "data")]
        pieces = [event.delta for event in raw if event.type == "response.output_text.delta"]
        more = "And of Italy?"
        named = await agents.Runner.run(agent, more, previous_response_id=plain.last_response_id)
        history = [*plain.to_input_list(), {"role": "user", "content": more}]
        return plain, pieces, named, await agents.Runner.run(agent, history)

    plain, pieces, named, resent = asyncio.run(talk())
    assert "Paris" in plain.final_output
    assert "".join(pieces) == plain.final_output
    assert "Rome" in named.final_output
    assert named.final_output == resent.final_output


def test_agents_sdk_calls_a_tool(url, add):
    agent = agent_for(url, tools=[agents.function_tool(add)])
    result = asyncio.run(agents.Runner.run(agent, SUM))
    assert add.calls[0] == (17, 25)
    assert "42" in result.final_output


def test_agents_sdk_gets_a_voted_call(url, add):
    tools = [agents.function_tool(add)]
    agent = agent_for(url, "vote", tools=tools, tool_use_behavior="stop_on_first_tool")
    result = asyncio.run(agents.Runner.run(agent, SUM))
    [call] = add.calls
    assert int(result.final_output) == sum(call)


def test_agents_sdk_gets_structured_output(url):
    result = asyncio.run(agents.Runner.run(agent_for(url, output_type=Capital), FRANCE))
    assert result.final_output == Capital(city="Paris")


QUESTIONS = [
    {"text": "The capital of France is the city of", "choices": ["Paris", "New York"], "gold": 0},
    {"text": "One, two, three, four,", "choices": ["a café 🦜", "five, six", "nine"], "gold": 1},
    {"text": "Cows give us", "choices": ["milk", "bicycles"], "gold": 0},
]


def forward_pass(model, tokenizer, context, continuation):
    """The continuation's log-likelihood, and whether greedy decoding would write it."""
    start = len(tokenizer.encode(context))
    ids = torch.tensor(tokenizer.encode(context + continuation))
    with torch.no_grad():
        logprobs = model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
    total = logprobs.gather(1, ids[start:, None]).sum().item()
    return total, logprobs.argmax(-1).equal(ids[start:])


def test_lm_evaluation_harness_gets_the_models_own_log_likelihoods(url, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "ours",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "ours.yaml").write_text(json.dumps(task))
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    arguments = f"model=sample,base_url={url}/completions,tokenizer={tmp_path}/tokenizer"
    command = [
        *(sys.executable, "-m", "lm_eval", "run", "--model", "local-completions"),
        *("--model_args", f"{arguments},tokenizer_backend=huggingface", "--batch_size", "4"),
        *("--tasks", "ours.yaml", "--log_samples", "--output_path", "out"),
    ]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(tmp_path)}
    subprocess.run(command, cwd=tmp_path, env=os.environ | offline, check=True)

    [samples] = tmp_path.glob("out/*/samples_*.jsonl")
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    greedy = []
    for row in map(json.loads, samples.read_text().splitlines()):
        question = row["doc"]
        for choice, (total, is_greedy) in zip(
            question["choices"], row["filtered_resps"], strict=True
        ):
            expected = forward_pass(model, tokenizer, question["text"], f" {choice}")
            assert (float(total), is_greedy) == (
                pytest.approx(expected[0], abs=1e-3),
                str(expected[1]),
            )
            greedy.append(expected[1])
    assert len(greedy) == 7
    assert set(greedy) == {True, False}
