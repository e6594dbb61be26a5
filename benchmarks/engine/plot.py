"""One panel of bars for each workload."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from benchmarks.engine.report import speed_text

_OURS, _VARIANT, _PEER, _MUTED = "#1f6feb", "#a5c8fa", "#a8b1bb", "#59636e"
_LIMIT = "#eef1f4"
_LABELS = {
    "generate": "transformers generate",
    "generate_batch": "transformers generate_batch",
    "scaffold-int8": "scaffold, int8",
    "llama-server-q8": "llama-server, Q8_0",
    "vllm": "vLLM",
}
_ROW_INCHES = 0.27
_TITLE_ROWS = 1.6


def draw(report: dict[str, Any], path: Path) -> None:
    results = report["workloads"]
    bars = [len(result["contenders"]) + 0.2 for result in results.values()]
    height = _ROW_INCHES * (sum(bars) + _TITLE_ROWS * len(bars)) + 0.5
    # The salt and the missing date keep an SVG the same from one drawing to the next.
    with rc_context({"font.size": 9.5, "text.parse_math": False, "svg.hashsalt": "scaffold"}):
        figure = Figure(figsize=(9.5, height), layout=ConstrainedLayoutEngine(h_pad=0.08))
        panels = figure.subplots(len(results), squeeze=False, height_ratios=bars)
        for axes, (name, result) in zip(panels[:, 0], results.items(), strict=True):
            _panel(axes, name, result)
        figure.supxlabel(_caption(report), fontsize=8, color=_MUTED)
        undated = {"Date": None} if path.suffix == ".svg" else None
        figure.savefig(path, dpi=160, facecolor="white", metadata=undated)


def _panel(axes: Axes, name: str, result: dict[str, Any]) -> None:
    rows = sorted(result["contenders"].items(), key=lambda row: row[1].get("tokens_per_second", 0))
    width = max(
        (max(row["limit"], row["range"][1]) for _, row in rows if "range" in row), default=1
    )
    for y, (contender, row) in enumerate(rows):
        text, end = "failed", 0
        if "error" not in row:
            speed, (low, end) = row["tokens_per_second"], row["range"]
            text = speed_text(speed)
            colour = _VARIANT if contender.startswith("scaffold") else _PEER
            axes.barh(y, row["limit"], height=0.7, color=_LIMIT)
            axes.barh(y, speed, height=0.7, color=_OURS if contender == "scaffold" else colour)
            axes.plot([low, end], [y, y], color="#1f2328", linewidth=0.8)
        weight = "bold" if contender == "scaffold" else "normal"
        axes.text(end + 0.008 * width, y, text, va="center", weight=weight)
    title = f"{name.capitalize()} ({Path(result['model']).name}): {result['shape']}"
    axes.set_title(title, loc="left", fontsize=9, pad=5)
    axes.set_yticks(range(len(rows)), [_LABELS.get(contender, contender) for contender, _ in rows])
    axes.set(xlim=(0, 1.16 * width), ylim=(-0.6, len(rows) - 0.4), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _caption(report: dict[str, Any]) -> str:
    counts = sorted({each["rounds"] for each in report["workloads"].values()})
    threads = f", threads: {report['threads']}" if report["device"] == "cpu" else ""
    return (
        "Output tokens per second, prefill included: median and range of "
        f"{' or '.join(map(str, counts))} rounds, on {report['machine']['name']}{threads}.\n"
        "A pale bar is the machine's limit for weights of that contender's size."
    )
