"""Accuracy against tokens, a curve for each method."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from scaffold.runs.evaluation.report import Line, Report

_MARKERS = "osD^vP"


def draw(report: Report, path: Path) -> None:
    figure = Figure(figsize=(7, 4.4), dpi=130, layout="constrained")
    axes = figure.add_subplot()
    curves: dict[str, list[Line]] = {}
    for line in sorted(report.results, key=lambda line: line.n or 0):
        curves.setdefault(line.method, []).append(line)
    greedy = curves.pop("greedy")
    axes.axhline(greedy[0].accuracy, color="0.3", linestyle="--", linewidth=1)

    for index, lines in enumerate((greedy, *curves.values())):
        colour = f"C{index - 1}" if index else "0.3"
        tokens = [line.tokens_per_question for line in lines]
        marker = _MARKERS[index % len(_MARKERS)]
        accuracies = [line.accuracy for line in lines]
        axes.plot(tokens, accuracies, marker=marker, color=colour, label=_literal(lines[0].label))
        lows, highs = zip(*(line.interval for line in lines), strict=True)
        axes.vlines(tokens, lows, highs, color=colour, alpha=0.3)
        for point, line in zip(zip(tokens, accuracies, strict=True), lines, strict=True):
            if line.n is not None:
                offset = (5, 6 if index % 2 else -13)  # Methods often tie at one n.
                axes.annotate(f"n={line.n}", point, offset, textcoords="offset points", c=colour)

    if all(line.tokens_per_question for line in report.results):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_locator(MaxNLocator(8, steps=(1, 2, 5, 10)))
    axes.yaxis.set_major_formatter(lambda share, _: f"{round(100 * share, 2):g}%")
    axes.margins(x=0.1, y=0.08)
    axes.set_xlabel("Generated tokens per question")
    axes.set_ylabel("Accuracy, with 95% interval")
    source = f"{report.questions:,} questions of {Path(report.input).name}"
    axes.set_title(_literal(f"{report.settings.get('model', '')}\n{source}"), fontsize=10)
    axes.grid(alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path)


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # Or matplotlib would read a formula.
