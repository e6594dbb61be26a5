"""A journal as one HTML page that needs nothing else.

Each request is stored in the page as data, and becomes elements only when it is opened.
"""

import base64
import hashlib
import html
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any, cast

from scaffold.core.base.errors import ConfigError
from scaffold.core.journal.file import JournalReader
from scaffold.core.journal.records import Record, Start, TaskEnd
from scaffold.core.trace.html import as_text, duration, gist, stylesheet, trace_html
from scaffold.core.trace.snapshot import Node

_PREVIEW = 200


def write_page(journal_path: str | os.PathLike[str], out_path: str | os.PathLike[str]) -> int:
    """Write the page, and return how many requests it shows. The run may still be going."""
    out, count = Path(out_path), 0
    draft = out.resolve().with_name(f"{out.name}.partial")  # So that a failure spares the old page.
    with closing(JournalReader(journal_path)) as journal:
        head, tail = _frame(journal.path.name)
        try:
            if out.exists() and out.samefile(journal.path):
                raise ConfigError(f"{out} is the journal itself. Give the page another name.")
            if _is_no_page(out):
                raise ConfigError(f"{out} exists, and is no web page. Give the page another name.")
            with draft.open("w", encoding="utf-8", errors="backslashreplace") as page:
                page.write(head)
                for request in journal.requests():
                    for start, nodes in _attempts(journal.records(request)):
                        page.write(_embed(_entry(start, nodes)))
                        count += 1
                page.write(tail)
            if out.exists():
                draft.chmod(out.stat().st_mode)
            draft.replace(out.resolve())
        except OSError as error:
            raise ConfigError(f"Cannot write the page {out}: {error.strerror}.") from error
        finally:
            with suppress(OSError):
                draft.unlink()
    return count


def _is_no_page(path: Path) -> bool:
    """Such as another journal, or a link to an output."""
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(1024).lstrip()[:1] not in ("", "<")


def _attempts(records: list[Record]) -> Iterator[tuple[Start, list[Node]]]:
    """Each attempt that succeeded, and the last one however far it got."""
    starts = {record["attempt"]: record for record in records if record["type"] == "start"}
    ends = {record["attempt"]: record for record in records if record["type"] == "end"}
    tasks = {(r["attempt"], *r["path"]): r for r in records if r["type"] == "task"}
    last = next(reversed(starts), None)
    so_far: dict[tuple[int, ...], TaskEnd] = {}
    first_time = None  # A resumed request keeps its place in the list.
    for attempt, start in starts.items():
        first_time = first_time or start["time"]
        so_far |= {
            tuple(task["path"]): task for task in tasks.values() if task["attempt"] == attempt
        }
        if attempt in ends:
            nodes = [
                cast(Node, {**tasks.get((node.get("attempt", ""), *node["path"]), {}), **node})
                for node in ends[attempt]["nodes"]
            ]
        else:
            nodes = _unfinished(start["controller"], so_far)
        if nodes[0]["status"] == "done" or attempt == last:
            yield {**start, "time": first_time}, nodes
            so_far, first_time = {}, None


def _unfinished(controller: str, tasks: Mapping[tuple[int, ...], TaskEnd]) -> list[Node]:
    """A tree for a request that has no end record: its tasks, and the branches that they imply."""
    nodes: dict[tuple[int, ...], Node] = {}
    for path in {leaf[:depth] for leaf in tasks for depth in range(0, len(leaf), 2)} | {()}:
        name = "branch" if path else controller
        nodes[path] = Node(path=list(path), name=name, status="running", started=0, ended=None)
    nodes |= tasks
    return [nodes[path] for path in sorted(nodes)]


def _entry(start: Start, nodes: list[Node]) -> dict[str, Any]:
    root, result = nodes[0], nodes[0].get("result")
    answer = result.get("answer") if isinstance(result, Mapping) else None
    tasks = [node for node in nodes if "task" in node]
    return {
        "time": _finite(start["time"]),
        "status": "unfinished" if root["status"] == "running" else root["status"],
        "prompt": as_text(start["prompt"])[:_PREVIEW],
        "outcome": (as_text(answer) or gist(root))[:_PREVIEW],
        "calls": sum(task.get("usage", {}).get("calls", 0) for task in tasks),
        "tokens": sum(task.get("usage", {}).get("completion_tokens", 0) for task in tasks),
        "cancelled": sum(task["status"] == "cancelled" for task in tasks),
        "seconds": _finite(duration(nodes)),
        "html": trace_html(start["prompt"], nodes),
    }


def _finite(number: float) -> float:
    """A browser parses no `Infinity`, so one damaged time would leave the whole page empty."""
    return number if math.isfinite(number) else 0.0


def _embed(entry: dict[str, Any]) -> str:
    # With no "<" in it, nothing can end the element early.
    data = json.dumps(entry, ensure_ascii=False).replace("<", "\\u003c")
    return f'<script type="application/json">{data}</script>\n'


def _frame(title: str) -> tuple[str, str]:
    """The page before and after its requests."""
    page, style, script = (
        files("scaffold.runs.view").joinpath(f"view.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    head, tail = page.split("<!-- requests -->\n")
    values = {
        "title": html.escape(title),
        "style": style + stylesheet(),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    return Template(head).substitute(values), Template(tail).substitute(values)
