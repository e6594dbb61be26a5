"""Runs the methods of an evaluation in turn, each as a run of its own over one pool of samples."""

import dataclasses
import itertools
import json
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from scaffold import Generation, ScaffoldingResult, Usage, Worker
from scaffold.cli.files import process, run_settings
from scaffold.cli.methods import Method
from scaffold.cli.models import open_llm
from scaffold.cli.money import meter_of
from scaffold.cli.terminal import note
from scaffold.controllers import AdaptiveVote
from scaffold.core.contracts.results import usage_less
from scaffold.runs.evaluation.answer_key import AnswerKey
from scaffold.runs.evaluation.entrant import Entrant, only_samples
from scaffold.runs.evaluation.grading import GRADE_COLUMNS, GradedSample, Grader
from scaffold.runs.evaluation.pool import Pool
from scaffold.runs.evaluation.report import Line, file_name, run_name
from scaffold.runs.evaluation.scoreboard import Scoreboard
from scaffold.runs.evaluation.unnumbered import UnnumberedSamples
from scaffold.runs.input.prompts import Prompts, Row
from scaffold.runs.output.manifest import Manifest
from scaffold.runs.output.output import Output, beside, no_output
from scaffold.runs.output.rows import RESULT_COLUMNS, free_names

# A run's record says that its samples are numbered and read as entrant.py does it. A stored run
# without this setting must go on as it began, or its journal would no longer match its tasks.
_DRAWS = "draws"


class Contest:
    """Making one checks every method's stored run, before any of them spends anything."""

    def __init__(
        self,
        methods: list[Method],
        prompts: Prompts,
        workers: Mapping[str, Worker],
        folder: Path | None,
        key: AnswerKey | None,
        grader: Grader,
        board: Scoreboard,
    ) -> None:
        self._prompts, self._workers, self._folder = prompts, workers, folder
        self._key, self._grader, self._board = key, grader, board
        self._names = free_names((*RESULT_COLUMNS, *GRADE_COLUMNS), prompts.columns)
        self._meter = meter_of(methods[0].options)
        self._runs = [(method, self._output(method)) for method in methods]

    def run(self, *, keep_samples: bool) -> Generator[tuple[Line, Usage], None, None]:
        """Each method's line, and what the methods so far have spent together."""
        with ExitStack() as stack:
            pool = None
            if self._runs[0][0].options.seed is not None:
                path = None if self._folder is None else self._folder / "samples.pool"
                pool = stack.enter_context(closing(Pool(self._workers, path, self._meter)))
            elif len(self._runs) > 2:
                note("With --seed, the methods would share their samples and pay for each once.")
            alone = Usage()
            for method, out in self._runs:
                line = self._measure(method, out, pool, keep_samples)
                alone, saved = alone + line.usage, pool.saved if pool else Usage()
                yield line, usage_less(alone, saved)

    def _output(self, method: Method) -> Output | None:
        if self._folder is None:
            return None
        path = self._folder / file_name(method.name, method.width)
        # Only its own workers, so that it resumes beside a new method that brings another.
        own = {tag: worker for tag, worker in self._workers.items() if method.may_use(tag)}
        settings = run_settings(method.options, own, method=method.spec, n=method.width)
        stored = Manifest.read(beside(path, ".run.json"))
        if stored is None or _DRAWS in stored.settings:
            settings[_DRAWS] = "numbered"
        return Output(path, self._prompts, settings, self._names, own.values())

    @contextmanager
    def _entrant(
        self, method: Method, unnumbered: Output | None, pool: Pool | None
    ) -> Iterator[Entrant]:
        controller, seed = method.controller, method.options.seed
        if unnumbered is None:
            yield Entrant(controller, self._key, None if method.name == "greedy" else seed)
        elif pool and isinstance(controller, AdaptiveVote) and only_samples(controller):
            with closing(UnnumberedSamples(controller, unnumbered, pool)) as stored:
                yield Entrant(controller, None, seed, stored)
        else:
            yield Entrant(controller, None, None)

    def _measure(
        self, method: Method, out: Output | None, pool: Pool | None, keep_samples: bool
    ) -> Line:
        label = run_name(method.name, method.width)
        options, started = method.options, time.monotonic()
        is_numbered = out is None or _DRAWS in out.manifest.settings
        is_plain = only_samples(method.controller)
        # A limit that the user set must really stop a sample.
        finishing = is_plain and is_numbered and not options.given("timeout", "token_budget")
        workers = self._workers if pool is None else pool.workers(finishing=finishing)

        left_out: set[str] = set()

        def columns_of(
            row: Row, result: ScaffoldingResult, kept: dict[str, Any] | None
        ) -> dict[str, Any]:
            if kept is not None:
                values, samples = self._grader.grade_stored(row, kept)
            else:
                if pool is not None and result.trace is not None:
                    pool.settle(result.trace, finishing=finishing, paid_alone=not is_numbered)
                values, samples = self._grader.grade(row, result, only_samples=is_plain)
            for node in result.trace.walk() if result.trace else ():
                if isinstance(node.result, Generation):
                    left_out.update(node.result.left_out)
            keep(samples)
            self._board.add(row, values)
            return values

        journal = out.journal if out else None
        meter = self._meter if pool is None else meter_of(options, limited=False)
        with (
            self._entrant(method, None if is_numbered else out, pool) as entrant,
            open_llm(options, entrant, workers, method.worker_defaults, journal, meter) as llm,
            out.open() if out else no_output(lambda row: None) as (write, stored),
            _samples_file(out.path if out and keep_samples else None) as keep,
        ):
            process(
                llm,
                self._prompts,
                self._names,
                write,
                stored,
                label,
                request_of=entrant.request,
                columns_of=columns_of,
            )
        seconds = out.manifest.seconds if out else time.monotonic() - started
        line = self._board.finish(method.name, method.width, seconds)
        line.left_out = sorted(left_out)
        note(f"{label}: {line.correct:,} of {line.questions:,} right in {seconds:,.1f} s.")
        return line


@contextmanager
def _samples_file(rows: Path | None) -> Iterator[Callable[[list[GradedSample]], None]]:
    """Gives a function that writes the next question's samples beside the file of its row."""
    if rows is None:
        yield lambda samples: None
        return
    path, questions = rows.with_suffix(".samples.jsonl"), itertools.count(1)
    draft = beside(path, ".partial")

    def keep(samples: list[GradedSample]) -> None:
        question = next(questions)
        for number, sample in enumerate(samples, 1):
            fields = {"row": question, "sample": number, **dataclasses.asdict(sample)}
            file.write(json.dumps(fields, ensure_ascii=False) + "\n")

    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield keep
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
