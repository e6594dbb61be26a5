"""An evaluation's eval.json, which gains each method's line as that method ends and loses none."""

from pathlib import Path
from typing import Any

from scaffold.runs.output.manifest import read_versioned, write_json

Json = dict[str, Any]

_CONDITIONS = ("input", "questions", "settings")


def store_report(path: Path, report: Json) -> None:
    """Write a report, whole or so far, with the stored lines of the methods that it lacks.

    Lines that were measured on other questions or settings cannot be compared with the new ones, so
    they stand apart, under `earlier`.
    """
    stored = read_versioned(path, "scaffold-eval") if path.exists() else {}
    results, earlier = list(report["results"]), []
    measured = [_name(line) for line in results]
    for old in (stored, *_objects(stored.get("earlier"))):
        kept = [line for line in _objects(old.get("results")) if _name(line) not in measured]
        conditions = {name: old.get(name) for name in _CONDITIONS}
        if all(report[name] == value for name, value in conditions.items()):
            results += kept
        elif kept:
            earlier.append(conditions | {"results": kept})
    write_json(path, report | {"results": results} | ({"earlier": earlier} if earlier else {}))


def _name(line: Json) -> tuple[object, object]:
    return line.get("method"), line.get("n")


def _objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
