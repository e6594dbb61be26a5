"""An evaluation's folder: its report, and which output each of the report's lines sums up."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from scaffold.core.base.errors import ConfigError
from scaffold.runs.evaluation.report import Line, Report, file_name, run_name
from scaffold.runs.output.manifest import read_versioned
from scaffold.runs.view.outputs import stated


def read_report(folder: Path) -> Report | None:
    path = folder / "eval.json"
    try:
        return Report(**read_versioned(path, "scaffold-eval")) if path.exists() else None
    except ValidationError:
        raise ConfigError(f"{path} is damaged. Run the evaluation again to rewrite it.") from None


def outputs_in(folder: Path, report: Report | None) -> dict[Path, str]:
    """Each output with its name, in the report's order. A method that is under way comes last."""
    stored = [
        path.with_name(path.name.removesuffix(".run.json")) for path in folder.glob("*.run.json")
    ]
    listed = {folder / _file(line): _name(line) for line in (report.results if report else ())}
    named = {path: name for path, name in listed.items() if path in stored}
    return named | {path: path.stem for path in sorted(stored) if path not in named}


def report_for_page(report: Report) -> dict[str, Any]:
    lines = [
        line.model_dump() | {"label": line.label, "name": _name(line), "file": _file(line)}
        for line in report.results
    ]
    return report.model_dump() | {"settings": stated(report.settings), "results": lines}


def _name(line: Line) -> str:
    return run_name(line.label, line.n)


def _file(line: Line) -> str:
    return file_name(line.method, line.n)
