"""gpt-oss behind a server like vLLM, whose chat route moves the thought to a field of its own."""

import re

from scaffold import ScaffoldingLlm, ScoreTask
from scaffold.controllers import BudgetForcing, Dynasor, Sample
from tests.remote.fake_server import Status, delta, usage
from tests.remote.toy import run

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
PROMPT = f"<|start|>user<|message|>Pens?{NEXT}"
TAGS = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>"]
TOKEN = re.compile(r"<\|\w+\|>|assistant|.", re.DOTALL)


def encode(text):
    words = [*TAGS, "assistant"]
    return [words.index(each) if each in words else ord(each) for each in TOKEN.findall(text)]


def decode(ids):
    words = [*TAGS, "assistant"]
    return "".join(words[each] if each < len(words) else chr(each) for each in ids)


class GptOss:
    """Thinks "11" on the chat route, and gives the next of `replies` on the completions route."""

    def __init__(self, *replies):
        self.replies, self.prompts = list(replies), []

    def __call__(self, body):
        if "tokens" in body:
            return Status(200, {"prompt": decode(body["tokens"])})
        if body.get("echo"):
            self.prompts.append(decode(body["prompt"]))
            size = len(body["prompt"])
            echo = {"tokens": ["?"] * size, "token_logprobs": [-1] * size}
            return Status(200, {"choices": [{"logprobs": echo}]})
        if not body.get("stream"):
            turns = (
                f"<|start|>{m['role']}<|message|>{m['content']}" for m in body.get("messages", ())
            )
            return Status(200, {"tokens": encode(body.get("prompt", "<|end|>".join(turns) + NEXT))})
        if "messages" in body:
            if body.get("max_tokens") == 2:
                return [delta(reasoning="11"), delta(finish="length"), usage(5, 2)]
            return [delta(reasoning="11"), delta("11."), delta(finish="stop"), usage(5, 2)]
        self.prompts.append(decode(body["prompt"]))
        text = self.replies.pop(0)
        if body.get("skip_special_tokens", True):
            text = decode(each for each in encode(text) if each >= len(TAGS))
        for stop in body.get("stop", ()):
            text = text.partition(stop)[0]
        return [{"choices": [{"text": text, "finish_reason": "stop"}]}, usage(5, 2)]


def ask(serve, method, *replies):
    model = GptOss(*replies)
    _, worker = serve(model, owner="vllm")
    with ScaffoldingLlm(method, worker) as llm:
        return llm.generate("Pens?").output.generation, model.prompts


def test_a_thought_is_prolonged_in_the_models_own_marks(serve):
    method = BudgetForcing(min_thinking_tokens=100, max_waits=1)
    result, prompts = ask(serve, method, f", 21{NEXT}{FINAL}21?", f"{FINAL}It is 21.")
    assert prompts == [f"{PROMPT}{ANALYSIS}11 Wait", f"{PROMPT}{ANALYSIS}11 Wait, 21{NEXT}"]
    assert (result.reasoning, result.text) == ("11 Wait, 21", "It is 21.")
    assert result.raw_text == f"{ANALYSIS}11 Wait, 21{NEXT}{FINAL}It is 21."


def test_a_thought_is_closed_in_the_models_own_marks(serve):
    result, prompts = ask(serve, BudgetForcing(max_thinking_tokens=2), " 21")
    assert prompts == [f"{PROMPT}{ANALYSIS}11{NEXT}{FINAL}Final Answer:"]
    assert (result.reasoning, result.text) == ("11", "Final Answer: 21")


def test_a_thought_that_began_on_the_chat_route_ends_on_the_other(serve):
    end = f", 21{NEXT}{FINAL}It is 21."
    result, _ = ask(serve, Dynasor(chunk_tokens=2), end, end)  # One is for the probe.
    assert (result.reasoning, result.text) == ("11, 21", "It is 21.")


def test_a_prefix_stands_in_the_final_channel(serve):
    result, prompts = ask(serve, Sample(prefix="She has"), " 21")
    assert (prompts, result.text) == ([f"{PROMPT}{FINAL}She has"], " 21")


def test_a_scored_answer_stands_in_the_final_channel(serve):
    _, worker = serve(model := GptOss(), owner="vllm")
    score = run(worker, ScoreTask(prompt="Pens?", continuation="21"))
    assert (model.prompts, score.total) == ([f"{PROMPT}{FINAL}21"], -2)
