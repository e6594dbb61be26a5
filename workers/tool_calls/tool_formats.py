"""How model families write a tool call. What is read here is only parsed, never evaluated.

A format is a pattern that opens a call, and a reader for what follows. The text is read once, from
left to right, so a mark within an argument is only text. Reading ends at a marked call that is
malformed or cut short, since what comes after it may be the inside of an argument.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from scaffold.core.contracts.results import ToolCall
from scaffold.core.contracts.tools import Schema

Tools = Mapping[str, Schema]
Reader = Callable[[re.Match[str], Tools], tuple[list[ToolCall], int]]
"""Reads the calls that a match opens, and says where they end. Raises if they are malformed."""

# Python's parser answers deep nesting with a MemoryError.
MALFORMED = (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError)

_NAME = r"(?P<name>[\w.\-]+)"
_DECODER = json.JSONDecoder(strict=False)  # Models put real line breaks into strings.
_NEXT_OBJECT = re.compile(r"[\s;]*(?=\{)")
_PARAMETER = re.compile(
    r"\s*(?:<parameter=([^<>]+)>\n?(.*?)\n?</parameter>"
    r"|<arg_key>([^<>]+)</arg_key>\s*<arg_value>(.*?)</arg_value>)",
    re.DOTALL,
)
_TAGS_END = re.compile(r"\s*(?:</function>|</tool_call>)")
_LIST = re.compile(r".*?\](?=\s*<\|)|.*\]", re.DOTALL)
_JSON_WORDS = {"true": True, "false": False, "null": None}
_CLOSING = re.compile(
    r"(?:\s*(?:</tool_call>|(?:```\s*)?<\uff5ctool▁calls?▁end\uff5c>"
    r"|<\|(?:call|eom_id|python_end|tool_call_end)\|>))+"
)


def parse_calls(text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
    """Split an answer into its text and its calls. Whatever is not a whole call stays text."""
    openings = [(match, read) for opening, read in _FORMATS for match in opening.finditer(text)]
    said: list[str] = []
    calls: list[ToolCall] = []
    position = 0
    for match, read in sorted(openings, key=lambda pair: pair[0].start()):
        if match.start() < position:
            continue
        is_marked = bool(match.group().strip())
        try:
            found, end = read(match, tools)
        except MALFORMED:
            if is_marked:
                break
            continue
        # With no mark before it, JSON or Python is a call only if it names a tool.
        if found and (is_marked or all(call.name in tools for call in found)):
            said.append(text[position : match.start()])
            calls += found
            position = closing.end() if (closing := _CLOSING.match(text, end)) else end
    return ("".join([*said, text[position:]]).rstrip(), calls) if calls else (text, [])


def as_call(value: Any) -> ToolCall:
    """The call in an object with a `name`, and `arguments` or `parameters`."""
    if not isinstance(value, dict):
        raise ValueError("A call is an object.")
    arguments = value.get("arguments", value.get("parameters"))
    if isinstance(arguments, str):
        arguments = _DECODER.decode(arguments)
    if arguments is None and value.keys() <= {"name", "arguments", "parameters", "id", "type"}:
        arguments = {}
    return _call(value.get("name"), arguments)


def _call(name: Any, arguments: Any) -> ToolCall:
    return ToolCall.model_validate(_strict({"name": name, "arguments": arguments}))


def _strict(value: Any) -> Any:
    """The value as JSON holds it. NaN or half a surrogate pair would fail whoever sends it on."""
    return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())


def _objects(match: re.Match[str], tools: Tools) -> tuple[list[ToolCall], int]:
    """`{"name": ..., "arguments": ...}`, alone, in a list or in a row."""
    value, end = _DECODER.raw_decode(match.string, match.end())
    calls = [as_call(each) for each in (value if isinstance(value, list) else [value])]
    with suppress(*MALFORMED):
        while gap := _NEXT_OBJECT.match(match.string, end):
            value, after = _DECODER.raw_decode(match.string, gap.end())
            calls.append(as_call(value))
            end = after
    return calls, end


def _named_object(match: re.Match[str], tools: Tools) -> tuple[list[ToolCall], int]:
    """The name in the opening, and then the arguments as JSON."""
    arguments, end = _DECODER.raw_decode(match.string, match.end())
    return [_call(match["name"], arguments)], end


def _tags(match: re.Match[str], tools: Tools) -> tuple[list[ToolCall], int]:
    """A tag for each argument. Nothing is quoted, so only the schema can tell 7 from "7"."""
    schema = tools.get(match["name"], {}).get("function", {}).get("parameters", {})
    arguments, end = {}, match.end()
    while parameter := _PARAMETER.match(match.string, end):
        key, value = parameter.group(1, 2) if parameter[1] else parameter.group(3, 4)
        arguments[key] = _typed(value, _types((schema.get("properties") or {}).get(key)))
        end = parameter.end()
    if not (closing := _TAGS_END.match(match.string, end)):
        raise ValueError("The call does not end after its last whole argument.")
    return [_call(match["name"], arguments)], closing.end()


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    own = schema.get("type")
    options = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    nested = [kind for option in options for kind in _types(option)]
    return (own if isinstance(own, list) else [own]) + nested


def _typed(text: str, types: list[Any]) -> Any:
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    with suppress(*MALFORMED):
        return _strict(_DECODER.decode(text))
    with suppress(*MALFORMED):  # Some templates print values as Python does, and so their models.
        return _strict(ast.literal_eval(text.strip()))
    return text


def _python(match: re.Match[str], tools: Tools) -> tuple[list[ToolCall], int]:
    """`[name(key=literal), ...]`."""
    source = _LIST.match(match.string, match.end())
    if not source or not isinstance(tree := ast.parse(source[0], mode="eval").body, ast.List):
        raise ValueError("The calls are not a list.")
    calls = []
    for node in tree.elts:
        if not isinstance(node, ast.Call) or node.args or not all(k.arg for k in node.keywords):
            raise ValueError("Only calls with keyword arguments count.")
        arguments = {k.arg: ast.literal_eval(_JsonWords().visit(k.value)) for k in node.keywords}
        calls.append(_call(ast.unparse(node.func), arguments))
    return calls, source.end()


class _JsonWords(ast.NodeTransformer):
    """LFM2.5's templates print an argument that is an object as JSON, `true` and all."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


_OPENINGS: list[tuple[str, Reader]] = [
    # Hermes, Qwen, Granite, Llama 3 and the older Mistral.
    (r"(?:<tool_call>|<\|tool_call\|>|<\|python_tag\|>|\[TOOL_CALLS\])\s*(?=[\[{])", _objects),
    # Qwen3-Coder and GLM.
    (rf"<tool_call>\s*(?:<function=)?{_NAME}>?(?=\s*<(?:parameter|arg_key|/))", _tags),
    # Mistral.
    (rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]\s*", _named_object),
    # DeepSeek, whose marks hold full-width bars.
    (
        r"(?:<\uff5ctool▁calls▁begin\uff5c>\s*)?<\uff5ctool▁call▁begin\uff5c>"
        rf"(?:function<\uff5ctool▁sep\uff5c>)?{_NAME}(?:<\uff5ctool▁sep\uff5c>|\s*```json)\s*",
        _named_object,
    ),
    # gpt-oss, which puts the recipient before or after the channel.
    (
        r"(?:<\|end\|>)?(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)?"
        rf"(?: |\A)to=functions\.{_NAME}[^{{]{{0,80}}?<\|message\|>\s*",
        _named_object,
    ),
    # Llama 3 with no mark; Llama 4 and LFM2.
    (r"\A\s*(?=\{)", _objects),
    (r"(?:\A|<\|python_start\|>|<\|tool_call_start\|>)\s*(?=\[)", _python),
]
_FORMATS = [(re.compile(opening), read) for opening, read in _OPENINGS]
