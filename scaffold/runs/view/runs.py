"""Tells apart the runs that share a journal, whose lines name no run."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from scaffold.runs.view.entries import SAMPLING, Entry, questions

_OF_A_RUN = ("seed", *SAMPLING)
_MOST_VALUES = 8  # A setting with more values is one of requests, and not of runs.


@dataclass(eq=False)
class Run:
    """Requests that were made alike.

    Attributes:
        name: What an evaluation calls it.
        settings: Those that its output's record states.
        columns: The input's columns, if the run has an output.
    """

    file: str
    entries: list[Entry] = field(default_factory=list)
    name: str | None = None
    settings: dict[str, Any] | None = None
    columns: list[str] = field(default_factory=list)

    def listed(self) -> dict[str, Any]:
        traced = [entry for entry in self.entries if entry.controller]
        models = {tag: name for entry in traced for tag, name in entry.models.items()}
        settings = dict(self.settings or _shared_settings(traced))
        model = settings.pop("model", None) or models.get("generation")
        method = settings.pop("method", None) or (traced[0].controller if traced else None)
        return {
            "name": self.name,
            "file": self.file,
            "model": model or next(iter(models.values()), None),
            "method": method,
            "time": min((entry.time for entry in traced), default=None),
            "settings": settings,
            "columns": self.columns,
            "requests": [
                {name: value for name, value in entry.listed.items() if value is not None}
                | {"question": question}
                for entry, question in zip(self.entries, questions(self.entries), strict=True)
            ],
        }


def split_into_runs(file: str, entries: Iterable[Entry]) -> list[Run]:
    """A request joins the latest run of its method, models and settings, unless that has it."""
    entries = sorted(entries, key=lambda entry: entry.time)
    telling = [
        name
        for name in _OF_A_RUN
        if len({repr(entry.settings.get(name)) for entry in entries}) <= _MOST_VALUES
    ]
    runs: list[Run] = []
    traits: dict[Run, dict[object, object]] = {}
    keys: dict[Run, set[str]] = {}
    for entry in entries:
        own: dict[object, object] = {("model", tag): name for tag, name in entry.models.items()}
        own["method"] = entry.controller
        own |= {name: entry.settings[name] for name in telling if name in entry.settings}
        alike = (run for run in reversed(runs) if own | traits[run] == traits[run] | own)
        run = next(alike, None)
        if run is None or entry.listed["key"] in keys[run]:
            runs.append(run := Run(file))
        run.entries.append(entry)
        traits[run] = traits.get(run, {}) | own
        keys.setdefault(run, set()).add(entry.listed["key"])
    return runs


def _shared_settings(entries: list[Entry]) -> dict[str, Any]:
    stated = Counter((k, repr(v)) for entry in entries for k, v in entry.settings.items())
    first = entries[0].settings if entries else {}
    return {k: v for k, v in first.items() if v is not None and stated[k, repr(v)] == len(entries)}
