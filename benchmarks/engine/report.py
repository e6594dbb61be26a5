"""Turns timed rounds into the figures of the JSON file, and those into a table."""

from statistics import median
from typing import TYPE_CHECKING, Any

from benchmarks.engine.contender import Widths
from benchmarks.engine.workloads import Workload
from scaffold import ConfigError

if TYPE_CHECKING:  # It imports torch, which merging reports does not need.
    from benchmarks.engine.race import Outcome

Json = dict[str, Any]

_COLUMNS = ("tokens/s", "range", "we are", "limit", "of limit", "first token", "peak memory")
_SAME_IN_ALL_PARTS = ("device", "dtype", "threads")


def rival(contender: str) -> str:
    """Which of our contenders this one is compared with: 8-bit weights with 8-bit weights."""
    return "scaffold-int8" if contender == "llama-server-q8" else "scaffold"


def summarise(
    outcomes: "dict[str, Outcome]", workload: Workload, limits: dict[Widths, float]
) -> dict[str, Json]:
    rows = {name: _summary(outcome, workload, limits) for name, outcome in outcomes.items()}
    for name, row in rows.items():
        ours = rows.get(rival(name), {}).get("tokens_per_second")
        if ours and "error" not in row:
            row["scaffold_ratio"] = ours / row["tokens_per_second"]
    return rows


def _summary(outcome: "Outcome", workload: Workload, limits: dict[Widths, float]) -> Json:
    if outcome.error is not None:
        return {"error": outcome.error}
    speeds = [each.tokens / each.seconds for each in outcome.rounds]
    waits = [each.first_token_seconds for each in outcome.rounds if each.first_token_seconds]
    best = limits[outcome.widths]
    row = {
        "settings": outcome.settings,
        "tokens_per_second": median(speeds),
        "range": [min(speeds), max(speeds)],
        "bytes_per_weight": outcome.widths.weight,
        "limit": best,
        "share_of_limit": median(speeds) / best,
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
    ]
    notes = [f"  {contender} is left out: {why}" for contender, why in result["skipped"].items()]
    for contender, row in result["contenders"].items():
        if "error" in row:
            lines.append(f"{_line(contender, 'failed')}  {row['error']}")
            continue
        ratio, wait = row.get("scaffold_ratio"), row["first_token_seconds"]
        cells = (
            f"{row['tokens_per_second']:,.1f}",
            "-".join(map(speed_text, row["range"])),
            f"{ratio:.2f}x" if ratio else "-",
            speed_text(row["limit"]),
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


def merge(reports: list[Json]) -> Json:
    """Parts of a run as one. A workload comes whole from the last part that has it."""
    kinds = {
        (each["machine"]["name"], *(each[key] for key in _SAME_IN_ALL_PARTS)) for each in reports
    }
    if len(kinds) > 1:
        raise ConfigError(f"Merge only runs on one machine with the same settings, not {kinds}.")
    results = {name: result for each in reports for name, result in each["workloads"].items()}
    return reports[-1] | {"workloads": results}


def overview(report: Json) -> str:
    """A Markdown table with a column for each workload."""
    results = report["workloads"]
    names = dict.fromkeys(name for result in results.values() for name in result["contenders"])
    rows = [["", *map(str.capitalize, results)], ["---"] * (len(results) + 1)]
    for name in names:
        rows.append([name, *(_cell(name, each["contenders"]) for each in results.values())])
    key = "Tokens a second (how many times as fast we are); share of the limit; peak memory:\n\n"
    return key + "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(name: str, rows: dict[str, Json]) -> str:
    if name not in rows:
        return ""
    row = rows[name]
    if "error" in row:
        return "failed"
    text = speed_text(row["tokens_per_second"])
    if "scaffold_ratio" in row and not name.startswith("scaffold"):
        text += f" ({row['scaffold_ratio']:.2f})"
    return f"{text}; {row['share_of_limit']:.0%}; {row['peak_bytes'] / 1e9:.2f} GB"


def speed_text(speed: float) -> str:
    return f"{speed:.1f}" if speed < 100 else f"{speed:,.0f}"


def _line(name: str, *cells: str) -> str:
    return f"  {name:16}" + "".join(f"{cell:>13}" for cell in cells)
