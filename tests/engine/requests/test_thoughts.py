"""Thoughts on the local engine, for models whose marks are special tokens."""

import copy
import re
from functools import partial

import pytest

from scaffold import ConfigError, GenerationTask, ScaffoldingLlm, ScoreTask, ToolCall
from scaffold.controllers import BudgetForcing, MajorityVote, Sample
from scaffold.core.contracts.results import Generation
from tests.engine.support import generate, run_all, scripted_model, tiny_worker
from tests.models import byte_tokenizer, tiny_model

VOCABULARY = 272
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"

# Each writes what the family's own template writes for the chats below.
HARMONY = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}"
    "{{ tools | tojson if tools }}<|end|>"
    "{% for m in messages %}{% if m.tool_calls %}"
    "{{ raise_exception('Both content and thinking') if m.content and m.thinking }}"
    "{% if m.content or m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
    "{% endif %}"
    "<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json"
    "<|message|>{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
GEMMA = (
    "{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}<turn|>\n{% endfor %}<|turn>model\n"
    "{% if not enable_thinking | default(true) %}<|channel>thought\n<channel|>{% endif %}"
)
SEED = (
    "{% for m in messages %}<seed:bos>{{ m.role }}\n{{ m.content }}{% endfor %}<seed:bos>assistant "
)
QWEN = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "</s>{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    "{{ '<think></think>' if enable_thinking is false }}"
)
OPENS = "{% for m in messages %}{{ m.content }}</s>{% endfor %}<mm:think>"
TAGS = {
    HARMONY: "<|start|> <|channel|> <|message|> <|call|> <|constrain|>",
    GEMMA: "<|turn> <turn|> <|channel> <channel|>",
    SEED: "<seed:bos> <seed:think> </seed:think>",
    QWEN: "<think> </think>",
    OPENS: "<mm:think> </mm:think>",
}
NAMES = {HARMONY: "gpt-oss", GEMMA: "gemma", SEED: "seed", QWEN: "qwen", OPENS: "opens"}
THOUGHTS = {
    HARMONY: f"{ANALYSIS}10 and 11{NEXT}{FINAL}",
    GEMMA: "<|channel>thought\n10 and 11\n<channel|>",
    SEED: "<seed:think>10 and 11</seed:think>",
    QWEN: "<think>10 and 11</think>",
    OPENS: "10 and 11</mm:think>",
}
every_family = pytest.mark.parametrize("template", NAMES, ids=NAMES.values())


def tokenizer_of(template):
    tokenizer = copy.deepcopy(byte_tokenizer(template))
    tokenizer.add_special_tokens({"additional_special_tokens": TAGS.get(template, "").split()})
    return tokenizer


def run(template, script, controller):
    """The output, and each prompt as the model saw it."""
    tokenizer = tokenizer_of(template)
    model = scripted_model(
        tokenizer.encode(script, add_special_tokens=False), vocab_size=VOCABULARY
    )
    with tiny_worker(model, tokenizer=tokenizer) as worker:
        model.armed = True
        with ScaffoldingLlm(controller, worker) as llm:
            result = llm.generate("Pens?", seed=0)
    calls = [span.result for span in result.trace.walk() if span.task is not None]
    return result.output, [tokenizer.decode(call.prompt_token_ids) for call in calls]


def reply(template, script, **fields):
    def controller(prompt):
        return (yield GenerationTask(**{"prompt": prompt, **fields}))

    generation, [prompt] = run(template, script, controller)
    return generation, prompt


@every_family
def test_the_thought_is_kept_out_of_the_text(template):
    result, _ = reply(template, THOUGHTS[template] + "She has 21 pens.")
    assert (result.reasoning, result.text) == ("10 and 11", "She has 21 pens.")
    assert result.raw_text == THOUGHTS[template] + "She has 21 pens."
    thought = tokenizer_of(template).encode(THOUGHTS[template], add_special_tokens=False)
    assert result.usage.reasoning_tokens == len(thought)


def test_a_reply_with_only_its_final_channel():
    result, _ = reply(HARMONY, f"{FINAL}21")
    assert (result.reasoning, result.text, result.usage.reasoning_tokens) == (None, "21", 0)


def test_a_prefix_stands_in_the_final_channel():
    result, prompt = reply(HARMONY, " 21", prefix="She has")
    assert prompt.endswith(f"Pens?{NEXT}{FINAL}She has")
    assert tokenizer_of(HARMONY).encode(prompt, add_special_tokens=False) == result.prompt_token_ids
    assert result.text == " 21"


@every_family
def test_a_schema_lets_the_model_think_first(template):
    result, _ = reply(template, THOUGHTS[template] + "nonsense", json_schema={"const": "yes"})
    assert (result.reasoning, result.text) == ("10 and 11", '"yes"')


def test_a_schema_lets_a_model_think_whose_marks_are_ordinary_text():
    template = "{# <think> #}{{ messages[0].content }}"
    result, _ = reply(template, "<think>hm</thinkable", json_schema={"const": "yes"})
    assert result.raw_text == '<think>hm</think>"yes"'


@pytest.mark.parametrize("template", [QWEN, GEMMA], ids=NAMES.get)
def test_a_schema_asks_for_no_thought_and_allows_none_that_is_turned_off(template):
    fields = {"json_schema": {"const": "yes"}}
    assert reply(template, '"yes"', **fields)[0].raw_text == '"yes"'
    result, _ = reply(template, THOUGHTS[template], reasoning_effort="none", **fields)
    assert result.raw_text == '"yes"'


@pytest.mark.parametrize(
    "prefix", [None, f"{ANALYSIS}hm{NEXT}", "<|channel|>fi", '"y', f'{FINAL}"y', "<think></think>"]
)
def test_json_from_gpt_oss_stands_in_its_final_channel(prefix):
    tokenizer = tokenizer_of(HARMONY)
    with tiny_worker(tiny_model("gpt_oss", vocab_size=VOCABULARY), tokenizer=tokenizer) as worker:
        task = GenerationTask(
            prompt="a", prefix=prefix, json_schema={"const": "yes"}, max_tokens=20
        )
        results = run_all(worker, [task] * 12, seed=0)
    turns = [tokenizer.decode(each.prompt_token_ids) + each.raw_text for each in results]
    answered = [turn for turn, each in zip(turns, results, strict=True) if each.text]
    assert answered
    assert all(turn.endswith(f'{NEXT}{FINAL}"yes"') for turn in answered)
    assert all(f"a{NEXT}{ANALYSIS}" in turn for turn in set(turns) - set(answered))


@pytest.mark.parametrize(
    ("template", "opening", "closing", "header"),
    [
        (HARMONY, ANALYSIS, NEXT, FINAL),
        (GEMMA, "<|channel>thought\n", "<channel|>", ""),
        (OPENS, "", "</mm:think>", ""),
    ],
    ids=["gpt-oss", "gemma", "opens"],
)
def test_budget_forcing_uses_the_models_own_marks(template, opening, closing, header):
    longer = BudgetForcing(min_thinking_tokens=100, max_waits=1)
    output, prompts = run(template, f"{opening}11{closing}, 21{closing}{header}It is 21.", longer)
    assert prompts[1] == f"{prompts[0]}{opening}11 Wait"
    assert prompts[2].split() == f"{prompts[1]}, 21{' ' * (not opening)}{closing}".split()
    assert (output.generation.reasoning, output.text) == ("11 Wait, 21", "It is 21.")

    cap = len(tokenizer_of(template).encode(f"{opening}11", add_special_tokens=False))
    output, prompts = run(template, f"{opening}11 21", BudgetForcing(max_thinking_tokens=cap))
    assert re.sub(r"\s", "", prompts[1]).endswith(f"11{closing}{header}FinalAnswer:")
    assert (output.generation.reasoning, output.text) == ("11", "Final Answer: 21")


def test_a_scored_answer_stands_in_the_final_channel():
    with tiny_worker(tiny_model(vocab_size=VOCABULARY), tokenizer=tokenizer_of(HARMONY)) as worker:
        tasks = [ScoreTask(prompt="a", continuation=text) for text in ("21", f"{FINAL}21")]
        bare, headed = run_all(worker, tasks)
    expected = [token.logprob for token in headed.logprobs[-2:]]
    assert [token.logprob for token in bare.logprobs] == pytest.approx(expected, abs=1e-4)


def its_text(prompt, **fields):
    return (yield GenerationTask(prompt=prompt, **fields)).text


@pytest.mark.parametrize(
    "method",
    [Sample(stop="and"), MajorityVote(partial(its_text, stop="and"), n=1)],
    ids=["Sample", "a bare string"],
)
def test_a_stop_string_within_a_thought_cuts_the_sample_short(method):
    output, _ = run(QWEN, THOUGHTS[QWEN] + "21", method)
    assert (output.text, output.answer, output.cut_short) == ("", None, 1)
    output, _ = run(QWEN, "<think>11</think>21 and", method)
    assert (output.answer, output.cut_short) == ("21", 0)


def count(word: str) -> int:
    """Count letters."""
    return len(word)


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.count <|constrain|>json",
        " to=functions.count<|channel|>commentary json",
    ],
)
def test_gpt_oss_goes_from_its_thought_to_a_call(header):
    script = f'{ANALYSIS}hm{NEXT}{header}<|message|>{{"word": "a"}}'
    result, _ = reply(HARMONY, script, tools=[count])
    assert (result.reasoning, result.text) == ("hm", "")
    assert [(call.name, call.arguments) for call in result.tool_calls] == [("count", {"word": "a"})]


@pytest.mark.parametrize(
    ("template", "said", "shown"),
    [
        (QWEN, "Wait.", "<think>I must count.</think>Wait.<tool_call>"),
        (HARMONY, "", f"{ANALYSIS}I must count.{NEXT} to="),
        (HARMONY, "Wait.", f"{ANALYSIS}I must count.\n\nWait.{NEXT} to="),
    ],
    ids=["qwen", "gpt-oss", "gpt-oss with text"],
)
def test_a_template_gets_the_thought_of_an_earlier_tool_turn(template, said, shown):
    call = ToolCall(name="count", arguments={"word": "a"}, id="1")
    turn = Generation(text=said, reasoning="I must count.", tool_calls=[call]).message
    result = {"role": "tool", "tool_call_id": "1", "content": "1"}
    chat = [{"role": "user", "content": "a"}, turn, result]
    assert shown in reply(template, "1", prompt=chat, tools=[count])[1]


def test_reasoning_effort_reaches_a_template_that_reads_it():
    tokenizer = tokenizer_of(HARMONY)
    with tiny_worker(tiny_model(vocab_size=VOCABULARY), tokenizer=tokenizer) as worker:
        for effort in ("low", "high", None):
            result = generate(worker, "a", reasoning_effort=effort, max_tokens=1)
            assert f"Reasoning: {effort or 'medium'}<" in tokenizer.decode(result.prompt_token_ids)


def test_a_model_without_thoughts_takes_an_effort_of_none():
    assert reply("{{ messages[0].content }}", "21", reasoning_effort="none")[0].text == "21"


@pytest.mark.parametrize(
    ("template", "fields", "message"),
    [
        (HARMONY, {"reasoning_effort": "none"}, "'low', 'medium' or 'high'"),
        (QWEN, {"reasoning_effort": "high"}, "can only turn thinking off"),
        (OPENS, {"reasoning_effort": "none"}, "cannot follow"),
        (HARMONY, {"reasoning_effort": "low", "raw": True}, "skips the chat template"),
        (
            QWEN,
            {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}},
            "contradicts",
        ),
    ],
    ids=["unknown level", "only a switch", "always thinks", "raw", "contradiction"],
)
def test_an_effort_that_the_template_would_ignore_is_refused(template, fields, message):
    with pytest.raises(ConfigError, match=message):
        reply(template, "21", **fields)


OFF_UNLESS_ASKED = "{{ messages[0].content }}{% if enable_thinking %} Think{effort}.{% endif %}"


def test_an_effort_turns_on_a_template_that_thinks_only_when_asked():
    template = OFF_UNLESS_ASKED.replace("{effort}", " {{ reasoning_effort }}")
    result, prompt = reply(template, "21", reasoning_effort="high")
    assert (prompt, result.left_out) == ("Pens? Think high.", ())


@pytest.mark.parametrize(
    ("template", "rendered"),
    [
        (OFF_UNLESS_ASKED.replace("{effort}", ""), "Pens? Think."),
        ("{{ messages[0].content }}", "Pens?"),
    ],
    ids=["only a switch", "never thinks"],
)
def test_an_optional_effort_is_followed_as_far_as_the_template_can(template, rendered):
    result, prompt = reply(template, "21", reasoning_effort="low", optional=["reasoning_effort"])
    assert (prompt, result.text, result.left_out) == (rendered, "21", ("reasoning_effort",))
