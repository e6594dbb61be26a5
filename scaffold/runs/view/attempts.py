"""A request's lines in a journal, put together as the trees that are worth showing."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, cast

from scaffold.core.contracts.request import TreePath
from scaffold.core.contracts.tokens import TokenArray
from scaffold.core.journal.columns import load_tokens
from scaffold.core.journal.records import End, Record, Start, TaskEnd
from scaffold.core.trace.snapshot import Node


class Attempt(NamedTuple):
    """One run of a request. `nodes` is its tree, depth first."""

    start: Start
    nodes: list[Node]

    def tokens(self) -> dict[TreePath, TokenArray]:
        """Those of each task that kept its log-probabilities."""
        found = {}
        for node in self.nodes:
            result = node.get("result")
            if "task" in node and isinstance(result, Mapping) and result.get("logprobs"):
                with suppress(ValueError):
                    found[tuple(node["path"])] = load_tokens(result["logprobs"])
        return found


def attempts(records: list[Record]) -> Iterator[Attempt]:
    """Each attempt that succeeded, and the last of each method and seed however far it got.

    An attempt that lost samples and the attempt that drew them again count as one.
    """
    starts = {record["attempt"]: record for record in records if record["type"] == "start"}
    ends = {record["attempt"]: record for record in records if record["type"] == "end"}
    lines: dict[str, dict[TreePath, TaskEnd]] = {attempt: {} for attempt in starts}
    for record in records:
        if record["type"] == "task":
            lines.setdefault(record["attempt"], {})[tuple(record["path"])] = record
    alike: dict[object, list[Start]] = {}
    for start in starts.values():
        alike.setdefault((start["controller"], start["settings"].get("seed")), []).append(start)
    for series in alike.values():
        kept: list[Attempt] = []
        so_far: dict[TreePath, TaskEnd] = {}
        first_time = None  # A resumed request keeps its place in the list.
        for start in series:
            first_time = first_time or start["time"]
            so_far |= lines[start["attempt"]]
            end = ends.get(start["attempt"])
            nodes = _finished(end, lines) if end else _unfinished(start["controller"], so_far)
            if nodes[0]["status"] == "done" or start is series[-1]:
                _mend_repeats(nodes, lines)
                if kept and _is_retry(nodes, kept[-1].nodes):
                    kept[-1] = kept[-1]._replace(nodes=min(nodes, kept[-1].nodes, key=_shortfall))
                else:
                    kept.append(Attempt({**start, "time": first_time}, nodes))
                so_far, first_time = {}, None
        yield from kept


def whole(tasks: Mapping[TreePath, Node], node: Node, name: str) -> Any:
    """A field of the node's task, with the start that it repeats. None if a part is lost."""
    value: Any = node.get("task", {}).get(name)
    seen = set()
    wanted = None  # How much of the next task's field comes before `value`.
    while (repeat := node.get("repeats", {}).get(name)) is not None:
        wanted = repeat["count"] if wanted is None else min(wanted, repeat["count"])
        path = tuple(repeat["path"])
        if path in seen or path not in tasks:
            return None
        seen.add(path)
        node = tasks[path]
        own: Any = node.get("task", {}).get(name)
        before = node.get("repeats", {}).get(name)
        if {type(own), type(value)} not in ({str}, {list}):
            return None
        value = own[: max(0, wanted - (before["count"] if before else 0))] + value
    return value


def _is_retry(later: list[Node], earlier: list[Node]) -> bool:
    """Whether it began with the same branches, and sent a task that the earlier attempt lost."""
    now, then = (
        {path for path in map(_path, nodes) if len(path) == 2 and path[0] == 0 and path[1] >= 0}
        for nodes in (later, earlier)
    )
    began_alike = now == then if later[0]["status"] == "done" else now <= then
    return began_alike and not _lost(earlier).isdisjoint(node.get("key") for node in later)


def _shortfall(nodes: list[Node]) -> tuple[bool, int]:
    return nodes[0]["status"] != "done", len(_lost(nodes))


def _lost(nodes: list[Node]) -> set[object]:
    """The keys of the workers' tasks that failed, or whose branch ran out of time."""
    failed = {_path(node) for node in nodes if node["status"] == "failed"}
    return {
        node.get("key")
        for node in nodes
        if "key" in node and node["status"] != "done" and node["name"] != "CallTask"
        if any(_path(node)[:depth] in failed for depth in range(2, len(node["path"]) + 1, 2))
    }


def _mend_repeats(nodes: list[Node], lines: Mapping[str, Mapping[TreePath, TaskEnd]]) -> None:
    """A replayed line may repeat a task whose place in this tree another task has taken."""
    writers = {_path(node): node.get("attempt") for node in nodes}
    for node in nodes:
        writer = writers[_path(node)]
        for name, repeat in node.get("repeats", {}).items():
            is_foreign = writer in lines and writers.get(tuple(repeat["path"])) != writer
            if is_foreign and (value := whole(lines[str(writer)], node, name)) is not None:
                node["task"] = {**node["task"], name: value}
                node["repeats"] = {k: v for k, v in node["repeats"].items() if k != name}


def _finished(end: End, lines: Mapping[str, Mapping[TreePath, TaskEnd]]) -> list[Node]:
    return [
        cast(Node, {**lines.get(node.get("attempt", ""), {}).get(_path(node), {}), **node})
        for node in end["nodes"]
    ]


def _unfinished(controller: str, tasks: Mapping[TreePath, TaskEnd]) -> list[Node]:
    """A tree for a request that has no end record: its tasks, and the branches that they imply."""
    nodes: dict[TreePath, Node] = {}
    for path in {leaf[:depth] for leaf in tasks for depth in range(0, len(leaf), 2)} | {()}:
        name = "branch" if path else controller
        nodes[path] = Node(path=list(path), name=name, status="running", started=0, ended=None)
    nodes |= {path: task.copy() for path, task in tasks.items()}
    return [nodes[path] for path in sorted(nodes)]


def _path(node: Node) -> TreePath:
    return tuple(node["path"])
