"""A run's output as the page shows it: each row with its grade, its columns and its request."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from scaffold.core.base.errors import ConfigError
from scaffold.runs.output.manifest import Manifest, without_secrets
from scaffold.runs.output.stored import Unreadable, stored_rows
from scaffold.runs.output.writers import Cell
from scaffold.runs.view.entries import PREVIEW, Entry, as_text
from scaffold.runs.view.matching import gave, match
from scaffold.runs.view.runs import Run, split_into_runs

_INTERNAL = ("_fingerprint", "draws")
_HASHED = re.compile(r"sha256:[0-9a-f]{64}")
# Where writers.py keeps a spreadsheet from running a formula: at a cell's start, or a line's.
_GUARD = re.compile(r"\A'(?=[\t\r]|[\s\0]*[-=+@])|(?<=[\r\n])([ \t]*)'(?=[-=+@])")


def runs_of_output(path: Path, manifest: Manifest, entries: list[Entry]) -> list[Run]:
    """The other runs in the output's journal, and last the run that wrote the output."""
    rows, names = _rows(path), manifest.columns
    inputs = [{k: v for k, v in row.items() if k not in names.values()} for row in rows]
    results = [{name: row.get(column) for name, column in names.items()} for row in rows]
    found = list(match(inputs, [result.get("text") for result in results], entries))
    columns = list(dict.fromkeys(name for row in inputs for name in row))
    run = Run(path.name, settings=stated(manifest.settings) | {"input": manifest.input})
    run.columns = columns
    for row, result, entry in zip(inputs, results, found, strict=True):
        cells = [as_text(row.get(name)) for name in columns]
        run.entries.append(_with_result(entry or _bare(cells, result), cells, result))

    others = split_into_runs(f"{path.name}.journal", entries)
    taken, keys = set(run.entries), {entry.listed.get("key") for entry in run.entries}
    if others and len(rows) < manifest.input_rows:  # The latest run has yet to write these rows.
        ahead = [entry for entry in others[-1].entries if entry.listed["key"] not in keys]
        run.entries += ahead
        taken.update(ahead)
    for other in others:
        other.entries = [entry for entry in other.entries if entry not in taken]
    return [*(other for other in others if other.entries), run]


def stated(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a user gave. A secret's hash goes too, since it would confirm a guess."""
    given = {name: value for name, value in settings.items() if not name.endswith(_INTERNAL)}
    return dict(json.loads(_HASHED.sub("(hidden)", json.dumps(without_secrets(given)))))


def _rows(path: Path) -> list[dict[str, Any]]:
    try:
        return [{name: _value(cell) for name, cell in row.items()} for row in stored_rows(path)]
    except Unreadable:
        raise ConfigError(
            f"{path} has a line that is no row. Mend it, or move the file away to view its journal."
        ) from None


def _value(cell: Any) -> Any:
    """A table's cell without the marks that keep a spreadsheet from running it."""
    if not isinstance(cell, Cell):
        return cell
    return _GUARD.sub(r"\1", str(cell)) or None


def _bare(cells: list[str], result: Mapping[str, Any]) -> Entry:
    """The entry of a row whose request the journal lacks."""
    listed = {"status": "done", "text": as_text(result.get("text")), "usage": {}}
    return Entry(listed, question=max(cells, key=len, default=""))


def _with_result(entry: Entry, cells: list[str], result: Mapping[str, Any]) -> Entry:
    """The row has the last word, since a rerun keeps a stored answer over a worse one."""
    error, text, usage = result.get("error"), as_text(result.get("text")), result.get("usage")
    if isinstance(usage, str):
        with suppress(ValueError):
            usage = json.loads(usage)
    if error is None and (entry.listed["status"] != "done" or not gave(entry, text)):
        entry.listed["text"] = text
    entry.listed |= {
        "status": "done" if error is None else "failed",
        "answer": as_text(result.get("answer"))[:PREVIEW],
        "gist": (as_text(error) or text)[:PREVIEW],
        "cells": cells,
        "expected": result.get("expected") and as_text(result["expected"]),
        "correct": result.get("correct"),
        "anyCorrect": result.get("any_correct"),
        "grades": result.get("sample_grades"),
    }
    if isinstance(usage, dict):
        entry.listed["usage"] = {name: count for name, count in usage.items() if count}
    return entry
