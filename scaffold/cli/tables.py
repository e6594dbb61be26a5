"""An evaluation's report as tables for a terminal."""

from rich import box
from rich.table import Table

from scaffold.cli.money import cost_note
from scaffold.cli.terminal import console, one_line
from scaffold.core.contracts.results import total_usage
from scaffold.core.scheduler.cost import format_cost
from scaffold.runs.evaluation.report import Figures, Line, Report

_GRADES = ("n", "accuracy", "95% interval", "vs greedy", "95% interval", "pass@n")
_COSTS = ("n", "tokens/question", "seconds", "failed samples", "cut samples")
_NOT_GREEDY = "The model does not take temperature 0, so the baseline is one ordinary sample."


def print_report(report: Report) -> None:
    show, lines = console(stderr=False).print, report.results
    show(_grades([(line, line) for line in lines]))
    if lines[0].is_sampled_baseline:
        show(_NOT_GREEDY, soft_wrap=True)
    for name, group in lines[0].groups.items():
        heading = f"{report.settings['group_by']}: {name} ({group.questions:,} questions)"
        show(f"\n{one_line(heading)}")
        show(_grades([(line, line.groups[name]) for line in lines]))
    show()
    show(_costs(lines))
    if any(len(line.pass_at_k) > 1 for line in lines):
        show()
        show(_pass_at_k(lines))
    if (spent := report.spent) is not None:
        alone = total_usage(line.usage for line in lines)
        text = f"\nSpent: {spent.calls:,} calls and {spent.completion_tokens:,} generated tokens."
        if alone != spent:
            text += f" Run apart, the rows cost {alone.calls:,} and {alone.completion_tokens:,}."
        text += cost_note(spent)
        show(text, soft_wrap=True)


def _grades(rows: list[tuple[Line, Figures]]) -> Table:
    table = _table(*_GRADES)
    for line, figures in rows:
        gain = figures.vs_greedy
        table.add_row(
            one_line(line.label) + (f" ({figures.failed} failed)" if figures.failed else ""),
            str(line.n or ""),
            f"{figures.accuracy:.1%}",
            "{:.1%} to {:.1%}".format(*figures.interval),
            f"{gain.value:+.1%}" if gain else "",
            "{:+.1%} to {:+.1%}".format(*gain.interval) if gain else "",
            f"{figures.pass_at_n:.1%}",
        )
    return table


def _costs(lines: list[Line]) -> Table:
    is_priced = any(line.usage.cost is not None for line in lines)
    table = _table(*_COSTS, *["cost"] * is_priced)
    for line in lines:
        table.add_row(
            one_line(line.label),
            str(line.n or ""),
            f"{line.tokens_per_question:,.0f}",
            f"{line.seconds:,.1f}",
            f"{line.failed_samples:,}",
            f"{line.cut_samples:,}",
            *[format_cost(line.usage.cost or 0)] * is_priced,
        )
    return table


def _pass_at_k(lines: list[Line]) -> Table:
    largest = {max(line.pass_at_k) for line in lines if line.pass_at_k}
    ks = sorted({*largest, *(2**power for power in range(max(largest).bit_length()))})
    table = _table("n", *(f"pass@{k}" for k in ks))
    for line in lines:
        if len(line.pass_at_k) > 1:
            shares = [f"{line.pass_at_k[k]:.1%}" if k in line.pass_at_k else "" for k in ks]
            table.add_row(one_line(line.label), str(line.n or ""), *shares)
    return table


def _table(*columns: str) -> Table:
    table = Table("method", box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for name in columns:
        table.add_column(name, justify="right")
    return table
