"""The `Replay` of a request under a journal: which tasks are sent, and when each ends."""

import asyncio
from contextlib import suppress
from typing import Any

from scaffold.core.contracts.results import Usage
from scaffold.core.contracts.tasks import Task
from scaffold.core.contracts.worker import Lifecycle, Worker, start_worker
from scaffold.core.identity.starting import learns_at_start
from scaffold.core.journal.attempt import Attempt, Entry
from scaffold.core.journal.records import TaskEnd
from scaffold.core.journal.replay import Replay, Replayable
from scaffold.core.journal.turns import SEARCHING, Turns

_COUNTS = Usage.model_fields.keys() - {"cost"}  # A replay is priced anew.


def replay_of(attempt: Attempt) -> Replay:
    return Recording(attempt) if attempt.turns is None else Resuming(attempt, attempt.turns)


class Recording(Replay):
    """A request that the journal has not seen. Each task is sent, and recorded as it ends."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._entries: dict[Replayable, Entry] = {}

    async def result(self, call: Replayable, worker: Worker) -> Any:
        await start_worker(worker)
        task, entry = self._look_up(call, worker)
        call.check_budget()
        return await self._send(call, task, entry)

    def call_ended(self, call: Replayable) -> None:
        if (entry := self._entries.pop(call, None)) is not None:
            if not entry.replays:
                entry.tokens = call.watched
            self._attempt.record(call.trace, entry)

    def end(self) -> None:
        self._attempt.end()

    def _look_up(self, call: Replayable, worker: Worker) -> tuple[Task[Any], Entry]:
        task = call.prepare(worker)
        entry = self._entries[call] = self._attempt.look_up(call.trace.path, task, worker)
        return task, entry

    async def _send(self, call: Replayable, task: Task[Any], entry: Entry) -> Any:
        await self._attempt.note_server(entry)
        return await call.send(task, entry.worker)


class Resuming(Recording):
    """A request that has records. Its tasks end in their recorded order, as turns.py explains."""

    def __init__(self, attempt: Attempt, turns: Turns) -> None:
        super().__init__(attempt)
        self._turns = turns

    async def result(self, call: Replayable, worker: Worker) -> Any:
        await self._attempt.check_server(worker)
        task, entry = await self._look_up_unstarted(call, worker)
        had_started = Lifecycle.of(worker).ready
        if entry.runs_again:
            turn = self._turns.queue(call, entry.order)
            try:
                result = await self._start_and_send(call, task, entry, had_started)
            except Exception:
                if call.live:
                    await turn
                raise
            await turn
            return result
        try:
            if self._attempt.may_have_moved(entry):
                await self._turns.queue(call, SEARCHING)
                self._attempt.look_up_moved(entry, call.trace.path, task)
            await self._turns.queue(call, entry.order)
        except asyncio.CancelledError:
            if entry.record is not None and not entry.replays:
                # Cancelled as before, so it is charged as before and refunds at the same moment.
                await self._turns.queue(call, entry.stopped)
                call.recall_cancelled(_usage_in(entry.record))
            raise
        if entry.replays and entry.record is not None:
            return call.recall(_usage_in(entry.record), entry.result)
        return await self._start_and_send(call, task, entry, had_started)

    def call_began(self, call: Replayable) -> None:
        self._turns.expect(call)

    def call_cancelled(self, call: Replayable) -> bool:
        self._turns.withdraw(call)
        return call in self._entries and self._entries[call].record is not None

    def call_ended(self, call: Replayable) -> None:
        self._turns.leave(call)
        super().call_ended(call)

    def advance(self) -> None:
        self._turns.advance()

    async def _look_up_unstarted(self, call: Replayable, worker: Worker) -> tuple[Task[Any], Entry]:
        """A replay needs no running worker, unless only its start tells what it is."""
        if not Lifecycle.of(worker).ready and learns_at_start(worker):
            with suppress(Exception):  # If the journal lacks the task, sending it meets this again.
                await start_worker(worker)
        try:
            return self._look_up(call, worker)
        except Exception:  # Its fingerprint may read what its start makes.
            await start_worker(worker)
            return self._look_up(call, worker)

    async def _start_and_send(
        self, call: Replayable, task: Task[Any], entry: Entry, had_started: bool
    ) -> Any:
        call.check_budget()
        await start_worker(entry.worker)
        if not had_started:  # The start may have changed its fingerprint or defaults.
            task, entry = self._look_up(call, entry.worker)
            if entry.replays and entry.record is not None:
                return call.recall(_usage_in(entry.record), entry.result)
        return await self._send(call, task, entry)


def _usage_in(record: TaskEnd) -> Usage:
    counts = record.get("usage", {}).items()
    return Usage.model_validate({name: count for name, count in counts if name in _COUNTS})
