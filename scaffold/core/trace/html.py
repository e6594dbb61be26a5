"""One request as HTML, for a notebook and for the journal's page. It needs no script.

Every string from a user, a model or a journal passes through `_text`.
"""

import html
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from scaffold.core.base.plain import plain
from scaffold.core.trace.repeats import Repeats
from scaffold.core.trace.snapshot import Node, snapshot
from scaffold.core.trace.span import Span

# Control characters, a terminal's escapes among them, would be invisible.
_VISIBLE = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n\r"}
_BLOCKS = ("system", "prompt", "prefix", "response", "continuation", "reasoning", "text")
_NOT_FACTS = {
    *_BLOCKS, "candidates", "raw_text", "token_ids", "prompt_token_ids", "logprobs", "usage"
}  # fmt: skip
_OPEN_UP_TO = 40  # Nodes. A larger tree starts with its branches folded.


@dataclass
class _Tree:
    node: Node
    children: list["_Tree"] = field(default_factory=list)
    tokens: int = 0


def stylesheet() -> str:
    return files("scaffold.core.trace").joinpath("trace.css").read_text("utf-8")


def notebook_html(spans: Sequence[Span], prompt: Any) -> str:
    nodes = [snapshot(span, spans[0].started, prompt) for span in spans]
    page = f"<style>{stylesheet()}</style>{trace_html(plain(prompt, lenient=True), nodes)}"
    return page.encode(errors="backslashreplace").decode()


def trace_html(prompt: Any, nodes: Sequence[Node]) -> str:
    """`nodes` starts with the root, and has each generator before the nodes below it."""
    nodes, repeats = [node.copy() for node in nodes], Repeats()
    for node in nodes:
        if "repeats" not in node:  # A journal's line may have been cut already.
            repeats.cut_task(node)
    root, span = _tree(nodes), duration(nodes)
    top = root.node
    return (
        '<div class="scaffold-trace tex2jax_ignore mathjax_ignore">'
        f'<div class="panels"><div>{_block("prompt", prompt)}{_content(top, "output")}</div>'
        f"{_candidates(top.get('result'))}</div>"
        '<div class="tree"><div class="row head"><span>tasks</span><span>tokens</span>'
        f'<span>time</span><span class="axis"><i>0</i><i>{_seconds(span)}</i></span></div>'
        f"{''.join(_rows(root, span, len(nodes) <= _OPEN_UP_TO))}</div></div>"
    )


def duration(nodes: Sequence[Node]) -> float:
    return max(node["ended"] or node["started"] for node in nodes)


def as_text(value: Any) -> str:
    """A prompt, a result or a field, as a person would read it."""
    if isinstance(value, list) and value and all(_is_message(item) for item in value):
        value = "\n\n".join(f"{item['role']}: {as_text(item.get('content'))}" for item in value)
    elif isinstance(value, float):
        value = f"{value:.4f}".rstrip("0").rstrip(".") if abs(value) >= 0.01 else f"{value:.3g}"
    elif not isinstance(value, str):
        value = "" if value is None else json.dumps(value, ensure_ascii=False)
    return str(value).translate(_VISIBLE)


def gist(node: Node) -> str:
    """A node's error, or else the text of its result."""
    result = node.get("result")
    if isinstance(result, Mapping) and result.keys() & {"text", "score", "total"}:
        result = result.get("text")
    return as_text(node.get("error", result))


def _is_message(item: object) -> bool:
    return isinstance(item, Mapping) and "role" in item


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300  # Safe in arithmetic on floats.


def _text(value: Any, limit: int | None = None) -> str:
    return html.escape(as_text(value)[:limit], quote=False)


def _tree(nodes: Sequence[Node]) -> _Tree:
    trees = {tuple(node["path"]): _Tree(node) for node in nodes}
    root, *others = trees.values()
    for tree in reversed(others):
        node = tree.node
        tree.tokens += node.get("usage", {}).get("completion_tokens", 0)
        tree.children.reverse()
        # An `until` is asked after every result, and mostly has nothing to show.
        is_check = bool(node["path"]) and node["path"][-1] < 0
        if tree.children or not is_check or "error" in node:
            parent = trees.get(tuple(node["path"][:-2]), root)
            parent.children.append(tree)
            parent.tokens += tree.tokens
    root.children.reverse()
    root.tokens += root.node.get("usage", {}).get("completion_tokens", 0)
    return root


def _rows(root: _Tree, span: float, unfold: bool) -> Iterator[str]:
    stack: list[tuple[_Tree, int] | None] = [(root, 0)]  # Trees can outgrow Python's stack.
    while stack:
        if (item := stack.pop()) is None:
            yield "</details>"
            continue
        tree, depth = item
        # A branch that only wraps one task shares a row with it.
        only = tree.children[0] if depth and len(tree.children) == 1 else None
        inner = only if only is not None and "task" in only.node else tree
        is_open = inner.children and (unfold or not depth)
        yield f'<details style="--depth:{depth}"{" open" if is_open else ""}>'
        yield _row(tree, inner.node, span)
        if inner.children:
            yield _candidates(tree.node.get("result")) if depth else ""
        else:
            shown = {"error": tree.node.get("error"), **inner.node}
            yield f'<div class="detail">{_content(shown, "result")}</div>'
        stack += [None, *((child, depth + 1) for child in reversed(inner.children))]


def _row(tree: _Tree, inner: Node, span: float) -> str:
    # Of a branch that never ended, only its task is known.
    node, path = inner if tree.node["status"] == "running" else tree.node, tree.node["path"]
    started, ended = node["started"], span if node["ended"] is None else node["ended"]
    result = node.get("result", inner.get("result"))
    chips: list[str] = [node["status"]] if node["status"] != "done" else []
    chips += ["replayed"] if inner.get("replayed") else []
    if isinstance(result, Mapping):
        named = (name for name in ("answer", "score", "total") if result.get(name) is not None)
        chips += [f"{name} {as_text(result[name])}" for name in named]
    place = "until" if path and path[-1] < 0 else _path(path[-2:])
    name = inner["name"].rpartition("<locals>.")[2]
    left, width = (100 * part / (span or 1) for part in (started, ended - started))
    return (
        f'<summary class="row {node["status"]}{"" if "task" in inner else " branch"}">'
        f'<span class="what"><small>{place}</small><b>{_text(name)}</b>'
        f"{''.join(f'<em>{_text(chip, 40)}</em>' for chip in chips)}"
        f"<q>{_text(gist(node) or gist(inner), 120)}</q></span>"
        f"<span>{f'{tree.tokens:,}' if tree.tokens else ''}</span>"
        f'<span>{_seconds(ended - started)}</span><span class="track">'
        f'<i style="left:{left:.1f}%;width:{width:.1f}%"></i></span></summary>'
    )


def _content(node: Mapping[str, Any], label: str) -> str:
    """All that is known of a node: texts as blocks, and the rest as a line of facts."""
    result = node.get("result")
    if not isinstance(result, Mapping):
        result = {"text": result}
    blocks = []
    facts = {"task": _path(node["path"]) if "task" in node else None, "worker": node.get("worker")}
    facts |= {**node.get("usage", {}), "calls": None}
    for fields in (_task_fields(node), result):
        blocks += [_block(label if name == "text" else name, fields.get(name)) for name in _BLOCKS]
        facts |= {name: value for name, value in fields.items() if name not in _NOT_FACTS}
    listed = (
        f"<span>{_text(name)} <b>{_text(value)}</b></span>"
        for name, value in facts.items()
        if value is not None
    )
    error = _block("error", node.get("error"))
    return f'{"".join(blocks)}{error}<div class="facts">{"".join(listed)}</div>'


def _task_fields(node: Mapping[str, Any]) -> dict[str, Any]:
    """The task's fields. The start that one repeats is named, and not shown again."""
    fields = dict(node.get("task", {}))
    for name, repeat in node.get("repeats", {}).items():
        if name in fields:
            unit = "characters" if isinstance(fields[name], str) else "items"
            start = f"[the first {repeat['count']:,} {unit} of task {_path(repeat['path'])}]"
            fields[name] = f"{start}\n{as_text(fields[name] or None)}"
    return fields


def _path(path: list[int]) -> str:
    return ".".join(map(str, path))


def _block(label: str, value: Any) -> str:
    if value is None:
        return ""
    return f'<h6>{label}</h6><div class="text {label}">{_text(value)}</div>'


def _candidates(result: Any) -> str:
    """The votes for each answer as it was written, and the samples' scores."""
    candidates = result.get("candidates") if isinstance(result, Mapping) else None
    if not isinstance(candidates, list) or not all(isinstance(c, Mapping) for c in candidates):
        return ""
    votes = Counter(as_text(candidate.get("answer")) for candidate in candidates)
    winner, parts = as_text(result.get("answer")), []
    if any(votes):
        parts.append("<h6>answers</h6>")
        for answer, count in votes.most_common():
            won = bool(answer) and answer == winner
            parts.append(_bar(answer or "no answer", count, count / len(candidates), won))
    scored = [each for each in candidates if _is_number(each.get("score"))]
    if scored:
        parts.append("<h6>scores</h6>")
        scored.sort(key=lambda each: -each["score"])
        low, high = scored[-1]["score"], scored[0]["score"]
        for each in scored:
            share = 0.05 + 0.95 * (each["score"] - low) / (high - low) if high > low else 1
            won = each["score"] == result.get("score")
            parts.append(_bar(each.get("text"), each["score"], share, won))
    return f'<div class="votes">{"".join(parts)}</div>' if parts else ""


def _bar(label: Any, value: float, share: float, won: bool) -> str:
    return (
        f'<div class="bar{" won" if won else ""}" style="--share:{100 * share:.1f}%">'
        f"<span>{_text(label, 120)}</span><b>{_text(value)}</b></div>"
    )


def _seconds(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"
