"""Finds the samples of a stored adaptive vote whose seeds came from their paths.

A later wave's path depends on how the earlier samples were read. When today's reader finds other
answers, the journal no longer matches those waves. So each stored row's samples go into the pool,
and the vote asks for them again by their own seeds.
"""

from contextlib import suppress
from typing import Any

from scaffold.controllers import AdaptiveVote
from scaffold.controllers.base.method import sampling_of
from scaffold.core.contracts.results import Generation
from scaffold.core.contracts.tasks import GenerationTask
from scaffold.core.journal.file import JournalReader
from scaffold.runs.evaluation.pool import Pool
from scaffold.runs.output.output import Output
from scaffold.runs.output.stored import stored_rows


class UnnumberedSamples:
    def __init__(self, method: AdaptiveVote, out: Output, pool: Pool) -> None:
        self._sampling = sampling_of(method, {})
        self._pool = pool
        # Past the stored rows, the journal may hold the work of a run with other settings.
        self._rows_left = sum(1 for _ in stored_rows(out.path))
        self._journal = JournalReader(out.journal) if self._rows_left else None

    def seeds(self, request: str, prompt: Any) -> list[int]:
        """The seeds of the next row's samples, in order. Their results are then in the pool."""
        self._rows_left -= 1
        if self._journal is None or self._rows_left < 0:
            return []
        records: list[Any] = self._journal.records(request)
        tasks = {(r["attempt"], *r["path"]): r for r in records if r["type"] == "task"}
        ends = [r for r in records if r["type"] == "end" and r["nodes"][0]["status"] == "done"]
        seeds = []
        for node in ends[-1]["nodes"] if ends else ():
            record = tasks.get((node.get("attempt"), *node["path"]), {})
            if node["name"] == "GenerationTask" and "seed" in record.get("task", ()):
                seeds.append(record["task"]["seed"])
                task = GenerationTask(prompt=prompt, seed=seeds[-1], **self._sampling)
                with suppress(ValueError):  # It failed, and has no result.
                    self._pool.lend(task, Generation.model_validate(record.get("result")))
        return seeds

    def close(self) -> None:
        if self._journal is not None:
            self._journal.close()
