"""Scripted hosts that refuse what their vendors document, in those vendors' forms of an error.

Each answers a chat with "4". Offered tools, it thinks, calls `add` twice, and answers once the
results come back with all that it wants of its own turn.
"""

import json

from tests.remote.fake_server import Status, answer, delta, usage

THOUGHT = "I should add.\n"
SIGNED = {"google": {"thought_signature": "c2ln"}}
PLAIN_TURN = {"role", "content", "tool_calls"}


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def refusal(message, status=400, **fields):
    return Status(
        status, {"error": {"message": message, "type": "invalid_request_error", **fields}}
    )


def call(number, index=None, **fields):
    function = {"name": "add", "arguments": json.dumps({"a": number, "b": 1})}
    part = {"id": f"c{number}", "type": "function", "function": function, **fields}
    return delta(tool_calls=[part | {"index": number if index is None else index}])


def own_turn(body):
    return next((turn for turn in body["messages"] if turn["role"] == "assistant"), None)


def converse(body, *thoughts, calls=None):
    if results := [turn["content"] for turn in body["messages"] if turn["role"] == "tool"]:
        return answer(" and ".join(results))
    if "tools" in body:
        return [*thoughts, *(calls or (call(0), call(1))), delta(finish="tool_calls"), usage(5, 9)]
    return answer("Score: 7" if "Score: N" in body["messages"][-1]["content"] else "4")


def openai_reasoning(body):
    if "max_tokens" in body:
        return refusal(
            "Unsupported parameter: 'max_tokens' is not supported with this model. "
            "Use 'max_completion_tokens' instead.",
            param="max_tokens",
        )
    if body.get("temperature", 1) != 1:
        return refusal(
            f"Unsupported value: 'temperature' does not support {body['temperature']} with this "
            "model. Only the default (1) value is supported.",
            param="temperature",
        )
    for name in body.keys() & {"logprobs", "stop", "top_p"}:
        return refusal(f"Unsupported parameter: '{name}' is not supported with this model.")
    for name in (own_turn(body) or {}).keys() - PLAIN_TURN:
        return refusal(f"Unknown parameter: 'messages[1].{name}'.")
    return converse(body)


def anthropic(body):
    return converse(body)


def deepseek(body):
    if body.get("response_format", {}).get("type") == "json_schema":
        return refusal("This response_format type is unavailable now")
    if "response_format" in body:
        return answer('{"sum": 4}' if '"sum"' in body["messages"][0]["content"] else "{}")
    if (turn := own_turn(body)) and turn.get("reasoning_content") != THOUGHT:
        return refusal("The `reasoning_content` in the thinking mode must be passed back.")
    return converse(
        body, delta(reasoning_content=THOUGHT[:4]), delta(reasoning_content=THOUGHT[4:])
    )


def gemini(body):
    def invalid(message):
        return Status(
            400, [{"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}]
        )

    for name in body.keys() & {"seed", "frequency_penalty"}:
        return invalid(f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.')
    if (turn := own_turn(body)) and turn["tool_calls"][0].get("extra_content") != SIGNED:
        return invalid("Function call is missing a thought_signature.")
    return converse(body, calls=[call(0, extra_content=SIGNED), call(1, index=0)])


def groq(body):
    if "logprobs" in body:
        return refusal("`logprobs` is not supported with this model")
    for name in (own_turn(body) or {}).keys() - PLAIN_TURN - {"reasoning"}:
        return refusal(f"'messages.1' : for 'role:assistant': property '{name}' is unsupported")
    return converse(body, delta(reasoning=THOUGHT))


def mistral(body):
    def thinking(text):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}

    turn = own_turn(body) or {}
    extra = body.keys() & {"seed", "logprobs", "stream_options", "max_completion_tokens"}
    if extra := extra | (turn.keys() - PLAIN_TURN):
        problem = {"type": "extra_forbidden", "msg": "Extra inputs are not permitted"}
        detail = [problem | {"loc": ["body", name]} for name in sorted(extra)]
        return Status(422, {"object": "error", "message": {"detail": detail}})
    if turn and turn["content"] != [thinking(THOUGHT) | {"closed": True}]:
        return answer("My thought was lost.")
    pieces = thinking(THOUGHT[:4]), thinking(THOUGHT[4:]) | {"closed": True}
    return converse(body, *(delta([piece]) for piece in pieces))


def openrouter(body):
    """Its only provider of this model takes no temperature."""
    if "temperature" in body and body.get("provider", {}).get("require_parameters"):
        message = "No endpoints found that can handle the requested parameters."
        return Status(404, {"error": {"message": message, "code": 404}})
    block = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    whole = [block | {"text": THOUGHT, "signature": "c2ln"}]
    if (turn := own_turn(body)) and turn.get("reasoning_details") != whole:
        error = {"message": "Provider returned error", "metadata": {"raw": "Invalid signature"}}
        return Status(400, {"error": error})
    pieces = [
        delta(reasoning=text, reasoning_details=[block | {"text": text}])
        for text in (THOUGHT[:4], THOUGHT[4:])
    ]
    return converse(body, *pieces, delta(reasoning_details=[block | {"signature": "c2ln"}]))


def together(body):
    if "logprobs" not in body:
        return converse(body, delta(reasoning=THOUGHT))
    if body["stream"]:
        choices = [
            {"delta": {"content": text, "token_id": id_}, "logprobs": logprob}
            for text, id_, logprob in [("It is", 7, -0.5), (" 4", 8, 0.0)]
        ]
        return [*({"choices": [each]} for each in choices), delta(finish="eos"), usage(5, 2)]
    lists = {"tokens": ["4"], "token_logprobs": [-0.5], "top_logprobs": [{"4": -0.5, "5": -2}]}
    choice = {"message": {"content": "4"}, "logprobs": lists, "finish_reason": "eos"}
    return Status(200, {"choices": [choice]})


HOSTS = {
    "openai": openai_reasoning,
    "azure": openai_reasoning,
    **{
        host.__name__: host
        for host in (anthropic, deepseek, gemini, groq, mistral, openrouter, together)
    },
}
