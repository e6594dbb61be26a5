"""A request's nodes as the page's scripts get them, without what no reader needs."""

from collections.abc import Mapping, Sequence
from typing import Any

from scaffold.core.contracts.request import TreePath
from scaffold.core.contracts.tokens import TokenArray
from scaffold.core.trace.confidence import confidence_curve
from scaffold.core.trace.repeats import PROMPT_IDS, Repeats
from scaffold.core.trace.snapshot import BRIEF, Node, StoredNote

_BULK = frozenset(
    {"token_ids", PROMPT_IDS, "logprobs", "raw_text", "usage", "provider_fields", "candidates"}
)
_TURN = frozenset({"role", "name", "content", "reasoning_content", "tool_calls"})
_CALL = frozenset({"id", "function", "name", "arguments"})


def shown(
    prompt: Any, nodes: Sequence[Node], tokens: Mapping[TreePath, TokenArray]
) -> dict[str, Any]:
    """`nodes` starts with the root, and has each generator before the nodes below it."""
    repeats, kept = Repeats(), []
    for at, node in enumerate(nodes):
        below = nodes[at + 1] if at + 1 < len(nodes) and _is_below(nodes[at + 1], node) else None
        if _is_idle_check(node, below):
            continue
        node = node.copy()
        if "repeats" not in node:  # A journal's line may have been cut already.
            repeats.cut_task(node)
        if "task" not in node:
            add_candidates(node, nodes, at)
        fields: dict[str, Any] = {k: v for k, v in node.items() if k in Node.__annotations__}
        if "prompt" in node.get("task", ()):
            fields["task"] = node["task"] | {"prompt": _readable(node["task"]["prompt"])}
        if "notes" in node:
            fields["notes"] = list(map(_readable_note, node["notes"]))
        if isinstance(result := node.get("result"), Mapping):
            fields["result"] = _slim(node, result, below)
            if (own := tokens.get(tuple(node["path"]))) is not None:
                fields["confidence"] = confidence_curve(own, result.get("text"))
        kept.append(fields)
    return {"prompt": _readable(prompt), "nodes": kept}


def candidates_of(node: Node) -> list[Mapping[str, Any]]:
    result = node.get("result")
    found = result.get("candidates") if isinstance(result, Mapping) else None
    is_ours = isinstance(found, list) and all(_is_candidate(each) for each in found)
    return found if found and is_ours else []


def add_candidates(node: Node, nodes: Sequence[Node], at: int) -> None:
    """Give a generator that noted no choice a note of its output's candidates."""
    notes, candidates = node.get("notes", []), candidates_of(node)
    drawn = {"samples", "tree", "messages"}
    if not candidates or any(note["facts"].keys() & drawn for note in notes):
        return
    sources: dict[str, list[Node]] = {}  # The tasks below the node, by the start of their text.
    for other in nodes[at + 1 :]:
        if not _is_below(other, node):
            break
        if "task" in other and (text := _text_of(other)) is not None:
            sources.setdefault(_start(text), []).append(other)
    samples, chosen, output = [], None, node["result"]
    for place, candidate in enumerate(candidates):
        sample = {name: value for name, value in candidate.items() if value is not None}
        if found := sources.get(_start(candidate["text"])):
            path = found.pop(0)["path"]
            sample |= {"path": path[: len(node["path"]) + 2], "text": {"$text": [path, "text"]}}
        samples.append(sample)
        is_output = _start(candidate["text"]) == _start(_text_of(node) or "")
        if chosen is None and is_output and candidate.get("score") == output.get("score"):
            chosen = {"$sample": place}
    facts = {"samples": [{"$sample": place} for place in range(len(samples))], "chosen": chosen}
    node["notes"] = [*notes, StoredNote(title="Candidates", facts=facts, samples=samples)]


def _slim(node: Node, result: Mapping[str, Any], below: Node | None) -> dict[str, Any]:
    is_ours = bool(result.keys() & {"text", "score", "total"}) and node["name"] != "CallTask"
    dropped = set(_BULK) if is_ours else set()
    if "candidates" in result and not candidates_of(node):
        dropped.discard("candidates")
    slim = {name: value for name, value in result.items() if name not in dropped}
    if is_ours and "tool_calls" in slim:
        slim["tool_calls"] = _calls(slim["tool_calls"])
    text, first = _text_of(node), below and _text_of(below)
    if node["path"] and text and first and _start(text) == _start(first):
        slim["text"] = None  # The branch passes on the text of its task.
        slim.pop("reasoning", None)
    return slim


def _readable_note(note: StoredNote) -> StoredNote:
    facts = {k: _readable(v) if k == "messages" else v for k, v in note["facts"].items()}
    return {**note, "facts": facts}


def _readable(chat: Any) -> Any:
    """A chat without its turns' `provider_fields`, such as signatures. Other values stay."""
    if not isinstance(chat, list):
        return chat
    return [
        {k: _calls(v) if k == "tool_calls" else v for k, v in turn.items() if k in _TURN}
        if isinstance(turn, Mapping) and turn.get("role") == "assistant"
        else turn
        for turn in chat
    ]


def _calls(calls: Any) -> Any:
    if not isinstance(calls, list) or not all(isinstance(call, Mapping) for call in calls):
        return calls
    return [{name: value for name, value in call.items() if name in _CALL} for call in calls]


def _is_candidate(value: object) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("text"), str)


def _text_of(node: Node) -> str | None:
    return node["result"]["text"] if _is_candidate(node.get("result")) else None


def _start(text: str) -> str:
    """As much of a text as is left of it in a branch's result."""
    return text[:BRIEF]


def _is_below(node: Node, other: Node) -> bool:
    depth = len(other["path"])
    return len(node["path"]) > depth and node["path"][:depth] == other["path"]


def _is_idle_check(node: Node, below: Node | None) -> bool:
    """An `until` is asked after every result, and mostly has nothing to show."""
    is_check = bool(node["path"]) and node["path"][-1] < 0
    return is_check and below is None and not node.keys() & {"error", "notes"}
