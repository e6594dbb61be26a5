"""`scaffold ask`: one prompt."""

import json
import sys
import time
from typing import Annotated, TextIO

import typer
from rich.console import Group
from rich.live import Live
from rich.text import Text

from scaffold import ConfigError, ScaffoldingOutput, ScaffoldingResult
from scaffold.cli.methods import one_method
from scaffold.cli.models import open_llm, open_workers
from scaffold.cli.money import cost_note, stopping_at_the_limit
from scaffold.cli.options import Journal, Json, OneMethod, Options, Width, shared_options
from scaffold.cli.terminal import console, note, one_line, printable, reserve_stdout
from scaffold.core.base.errors import describe
from scaffold.core.base.plain import plain
from scaffold.runs.batch import passed_over
from scaffold.runs.output.rows import answer_of

_LIVE_BRANCHES = 8
_LIVE_CHARACTERS = 500


@shared_options
def ask(
    options: Options,
    prompt: Annotated[str, typer.Argument(help="The prompt, or - for standard input.")] = "-",
    method: OneMethod = "sample",
    n: Width = None,
    journal: Journal = None,
    as_json: Json = False,
) -> None:
    """Answer one prompt."""
    # Only a single sample is the answer while it is written. The others' work goes to stderr.
    streams = method == "sample" and sys.stdout.isatty() and not as_json
    shows_work = method != "sample" and sys.stderr.isatty()

    with stopping_at_the_limit(resumes=journal is not None), reserve_stdout() as stdout:
        chosen = one_method(options, method, n)
        prompt = _read_prompt(prompt)
        with (
            open_workers(options) as workers,
            open_llm(options, chosen.controller, workers, chosen.worker_defaults, journal) as llm,
        ):
            started = time.monotonic()
            result = llm.generate_async(prompt, stream=streams or shows_work)
            if streams:
                _stream(result, stdout)
            elif shows_work:
                _show_work(result)
            result.result()
            seconds = time.monotonic() - started

    if result.output is None:
        note(f"Warning: {method} returned None. A method must `return` its output.", "yellow")
    if (error := passed_over(result)) is not None:
        note(f"Warning: answered without a call that failed: {describe(error)}", "yellow")
    if as_json:
        print(json.dumps(plain(_as_json(result, seconds), lenient=True)))
        return
    if not streams:
        print(printable(result.text))
    if sys.stderr.isatty():
        note(_summary(result, seconds))
    if result.usage.cost is not None:
        note(cost_note(result.usage).strip())
    if isinstance(result.output, ScaffoldingOutput) and result.output.cut_short:
        note(f"{result.output.cut_short} sample(s) ran into a token limit.", "yellow")


def _read_prompt(prompt: str) -> str:
    if prompt == "-":
        prompt = "" if sys.stdin.isatty() else sys.stdin.read().strip()
    if not prompt.strip():
        raise ConfigError('Give a prompt: scaffold ask "Why is the sky blue?"')
    return prompt


def _stream(result: ScaffoldingResult, stdout: TextIO) -> None:
    try:
        for chunk in result:
            print(printable(chunk.text), end="", file=stdout, flush=True)
    finally:
        print(file=stdout, flush=True)


def _show_work(result: ScaffoldingResult) -> None:
    """The end of the newest branches' text, a line each, until the answer replaces it."""
    tails: dict[tuple[int, ...], str] = {}
    stderr = console(stderr=True)

    def render() -> Group:
        lines = []
        for branch, tail in list(tails.items()):
            label = f"{'.'.join(str(index + 1) for index in branch) or '1':>3} "
            text = one_line(tail)[-max(1, stderr.width - len(label) - 1) :]
            lines.append(Text.assemble((label, "cyan"), (text, "dim"), no_wrap=True))
        return Group(*lines)

    with Live(console=stderr, get_renderable=render, transient=True, refresh_per_second=8):
        for text, branch in result:
            tails[branch] = (tails.get(branch, "") + text)[-_LIVE_CHARACTERS:]
            if len(tails) > _LIVE_BRANCHES:
                del tails[next(iter(tails))]


def _as_json(result: ScaffoldingResult, seconds: float) -> dict[str, object]:
    output = result.output
    candidates = output.candidates if isinstance(output, ScaffoldingOutput) else []
    generation = getattr(output, "generation", output)
    return {
        "text": result.text,
        "answer": answer_of(output, result.trace),
        "reasoning": getattr(generation, "reasoning", None),
        "score": getattr(output, "score", None),
        "confidence": getattr(output, "confidence", None),
        "candidates": [
            {"text": each.text, "answer": answer_of(each, result.trace), "score": each.score}
            for each in candidates
        ],
        "usage": result.usage.model_dump(),
        "seconds": round(seconds, 3),
    }


def _summary(result: ScaffoldingResult, seconds: float) -> str:
    parts = []
    output = result.output
    if isinstance(output, ScaffoldingOutput) and output.candidates:
        if output.confidence is not None:
            winner = "" if output.answer is None else f"answer {output.answer} with "
            parts.append(f"{winner}{output.confidence:.0%} of the vote")
        elif output.score is not None:
            parts.append(f"score {output.score:.3g}")
        parts.append(f"{len(output.candidates)} samples")
        if output.failed:
            parts.append(f"{output.failed} failed")
    return ", ".join([*parts, f"{result.usage.completion_tokens:,} tokens", f"{seconds:.1f} s"])
