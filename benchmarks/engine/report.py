"""Turns timed rounds into the figures of the JSON file, and those into a table."""

from statistics import median
from typing import Any

from benchmarks.engine.race import Outcome
from benchmarks.engine.workloads import Workload

Json = dict[str, Any]

_COLUMNS = ("tokens/s", "range", "scaffold is", "of limit", "first token", "peak memory")


def summarise(outcomes: dict[str, Outcome], workload: Workload, limit: float) -> dict[str, Json]:
    rows = {name: _summary(outcome, workload, limit) for name, outcome in outcomes.items()}
    if ours := rows.get("scaffold", {}).get("tokens_per_second"):
        for row in rows.values():
            if "error" not in row:
                row["scaffold_ratio"] = ours / row["tokens_per_second"]
    return rows


def _summary(outcome: Outcome, workload: Workload, limit: float) -> Json:
    if outcome.error is not None:
        return {"error": outcome.error}
    speeds = [each.tokens / each.seconds for each in outcome.rounds]
    waits = [each.first_token_seconds for each in outcome.rounds if each.first_token_seconds]
    row = {
        "settings": outcome.settings,
        "tokens_per_second": median(speeds),
        "range": [min(speeds), max(speeds)],
        "share_of_limit": median(speeds) / limit,
        "first_token_seconds": median(waits) if waits else None,
        "peak_bytes": outcome.peak_bytes,
        "rounds": [each._asdict() for each in outcome.rounds],
    }
    prefilled = [each.prefilled_tokens for each in outcome.rounds if each.prefilled_tokens]
    if workload.steps > 1 and prefilled:
        again = max(prefilled) - workload.common - workload.own[0]
        row["recomputed_per_beam_step"] = again / (workload.samples * (workload.steps - 1))
    return row


def table(name: str, result: Json) -> str:
    lines = [
        f"{name}: {result['shape']} ({result['model']})",
        _line("", *_COLUMNS),
        _line("limit", f"{result['limit']:,.1f}"),
    ]
    notes = [f"  {contender} is left out: {why}" for contender, why in result["skipped"].items()]
    for contender, row in result["contenders"].items():
        if "error" in row:
            lines.append(f"{_line(contender, 'failed')}  {row['error']}")
            continue
        ratio, wait = row.get("scaffold_ratio"), row["first_token_seconds"]
        cells = (
            f"{row['tokens_per_second']:,.1f}",
            "{:,.0f}-{:,.0f}".format(*row["range"]),
            f"{ratio:.2f}x" if ratio else "-",
            f"{row['share_of_limit']:.0%}",
            f"{wait:.2f} s" if wait else "-",
            f"{row['peak_bytes'] / 1e9:.2f} GB",
        )
        lines.append(_line(contender, *cells))
        if (again := row.get("recomputed_per_beam_step")) is not None:
            notes.append(f"  {contender} recomputes {again:.2f} tokens per beam and step")
        if not contender.startswith("scaffold") or "warning" in row["settings"]:
            notes.append(f"  {contender}: {row['settings']}")
    return "\n".join(lines + notes)


def _line(name: str, *cells: str) -> str:
    return f"  {name:16}" + "".join(f"{cell:>14}" for cell in cells)
