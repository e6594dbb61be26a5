"""One run of one request against the journal: what it can replay, and what it must record."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, TypeGuard, TypeVar, cast

from scaffold.core.base.plain import NotJson, plain
from scaffold.core.contracts.request import Settings, TreePath
from scaffold.core.contracts.results import Generation
from scaffold.core.contracts.tasks import CallTask, GenerationTask, Task, tag_name
from scaffold.core.contracts.tokens import NO_TOKENS, TokenArray
from scaffold.core.contracts.worker import Worker
from scaffold.core.identity.subject import HOW_TO_NAME, as_name, culprit_in
from scaffold.core.journal import codec, looser
from scaffold.core.journal.checkpoints import Checkpoints, Marks, changed
from scaffold.core.journal.columns import dump_tokens, load_tokens
from scaffold.core.journal.file import Journal
from scaffold.core.journal.hashes import Hashes
from scaffold.core.journal.moved import Moved, first_line
from scaffold.core.journal.prompt_ids import PromptIds
from scaffold.core.journal.records import VERSION, End, Record, Reference, Start, TaskEnd
from scaffold.core.journal.turns import UNRECORDED, Turns
from scaffold.core.trace.notes import Notes
from scaffold.core.trace.repeats import PROMPT_IDS, Repeats
from scaffold.core.trace.snapshot import outline, snapshot
from scaffold.core.trace.tree import Trace

_T = TypeVar("_T", bound=Task[Any])


@dataclass(slots=True)
class Entry:
    """What the journal knows of one task."""

    worker: Worker
    key: str
    fingerprint: str | None  # None if the task cannot be replayed.
    order: float = UNRECORDED  # Its place among the request's records.
    stopped: float = UNRECORDED  # That of its last cancellation.
    record: TaskEnd | None = None  # The result to replay, or else an earlier cancellation.
    replays: bool = False
    has_moved: bool = False  # The record is at another path.
    result: Any = None
    tokens: TokenArray | None = None  # Those that `stop_when` saw.
    checkpoints: Marks | None = None  # Those behind the worker as the task was sent.

    @property
    def runs_again(self) -> bool:
        """The task ended before, but only its place in the order was kept."""
        return self.order != UNRECORDED and not self.replays


class Attempt:
    def __init__(
        self,
        journal: Journal,
        checkpoints: Checkpoints,
        request: str,
        prompt: Any,
        settings: Settings,
        root: Trace,
    ) -> None:
        journal.append()  # While the disk is full, start no work that could not be kept.
        self._journal: Journal | None = journal
        self._request, self._prompt, self._root = request, prompt, root
        self._id = secrets.token_hex(6)
        self._earlier: dict[str, list[tuple[int, TaskEnd]]] = defaultdict(list)
        self._ends: set[str] = set()
        self._paths: set[TreePath] = set()  # Those of the earlier tasks.
        self._checkpoints = checkpoints
        self._marks: dict[str, str] = {}  # The latest checkpoints that are known.
        self._hashes, self._prompt_ids, self._repeats = Hashes(), PromptIds(), Repeats()
        self._keys: dict[TreePath, str] = {}  # Of the tasks that this attempt has written.
        self._of_version_1: dict[TreePath, list[tuple[int, TaskEnd]]] = defaultdict(list)
        self._moved = Moved(prompt)
        first_attempts = set()  # Those that version 1 wrote.
        for order, record in enumerate(journal.records(request)):
            if record["type"] == "task":
                self._earlier[record["key"]].append((order, record))
                self._paths.add(tuple(record["path"]))
                self._marks |= record.get("checkpoints", {})
                self._prompt_ids.add(record)
                if record["attempt"] in first_attempts and record.get("replayable"):
                    self._of_version_1[tuple(record["path"])].append((order, record))
                    self._moved.add(order, record)
            elif record["type"] == "end":
                self._ends.add(record["digest"])
            elif "version" not in record:
                first_attempts.add(record["attempt"])
        self.turns = Turns() if self._earlier else None
        self._written_by: dict[TreePath, str] = {}
        self._done: list[str] = []  # Keys.
        # Kept back until there is news, so that rerunning a finished request writes nothing.
        self._start: Start | None = Start(
            type="start",
            request=request,
            attempt=self._id,
            time=round(time.time(), 6),
            controller=root.name,
            prompt=plain(prompt, lenient=True),
            settings={name: value for name, value in asdict(settings).items() if value is not None},
            version=VERSION,
        )

    async def check_server(self, worker: Worker) -> None:
        """Before a look-up: learn whether the recorded checkpoints are still served."""
        if self._marks:
            self._marks.update(await self._checkpoints.of(worker, insist=False))

    async def note_server(self, entry: Entry) -> None:
        """Before a task is sent: learn which checkpoints will answer it."""
        entry.checkpoints = await self._checkpoints.of(entry.worker, insist=True)

    def look_up(self, path: TreePath, task: Task[Any], worker: Worker) -> Entry:
        entry = self._entry(path, task, worker)
        if culprit := culprit_in(str(entry.fingerprint)):
            self._warn_of_worker(task, culprit)
            return entry
        for order, record in self._earlier.get(entry.key, ()):
            if changed(record.get("checkpoints", {}), self._marks):
                self._warn_of_checkpoint(task)
            elif record["status"] == "cancelled":
                entry.stopped, entry.record = order, record
            elif record.get("replayable"):
                if self._load(entry, path, task, record):
                    self._replay(entry, path, order, record)
                    break
            elif record["status"] == "done" or isinstance(task, CallTask) or _is_refused(task):
                entry.order = min(entry.order, order)
        if not entry.replays and entry.fingerprint is not None and isinstance(task, GenerationTask):
            for form in self._forms(path, task):
                if not entry.replays:
                    self._look_up_looser(entry, path, form)
        return entry

    def may_have_moved(self, entry: Entry) -> bool:
        is_known = entry.fingerprint is not None and not culprit_in(str(entry.fingerprint))
        return bool(self._of_version_1) and is_known and entry.order == UNRECORDED

    def look_up_moved(self, entry: Entry, path: TreePath, task: Task[Any]) -> None:
        """Give the entry a record of version 1 from another path, as moved.py explains."""
        for form in (task, *looser.without_thoughts(task)):
            for order, record in self._moved.find(path, form, as_name(str(entry.fingerprint))):
                if self._load(entry, path, form, record):
                    self._replay(entry, path, order, record)
                    entry.has_moved = True
                    return

    def record(self, trace: Trace, entry: Entry) -> None:
        """Write down a task that has ended, unless the journal has it."""
        if trace.status == "done":
            self._done.append(entry.key)
        if trace.replayed and entry.record is not None and not entry.has_moved:
            self._written_by[trace.path] = entry.record["attempt"]
            return
        refused = trace.status == "failed" and _is_refused(trace.task)
        if entry.runs_again or (trace.worker_tag is None and not refused):
            return
        node = snapshot(trace, self._root.started, self._prompt)
        self._repeats.cut_task(node)
        head = {"type": "task", "request": self._request, "attempt": self._id, "key": entry.key}
        record = cast(TaskEnd, head | node)
        if model := _model_of(entry.worker):
            record["model"] = model
        if entry.has_moved and entry.record is not None:
            record["moved_from"] = first_line(entry.record)
        if entry.checkpoints:
            record["checkpoints"] = dict(entry.checkpoints)
        # If the weights changed meanwhile, nobody knows which ones gave this result.
        if trace.status == "done" and trace.task and entry.fingerprint == entry.worker.fingerprint:
            try:
                record["result"] = codec.dump_result(trace.task, trace.result)
            except NotJson as error:
                self._warn(trace.name, error)
            else:
                record["replayable"] = True
                watched = entry.tokens if _is_watched(trace.task) else None
                if watched and watched != trace.result.logprobs:
                    record["watched"] = dump_tokens(watched)
                if type(trace.result) is Generation and trace.result.prompt_token_ids:
                    self._cut_ids(record)
        self._written_by[trace.path], self._keys[trace.path] = self._id, entry.key
        self._append(record)

    def end(self) -> None:
        """Write the request's tree and output, unless an earlier attempt ended the same way."""
        try:
            root, *others = spans = list(self._root.walk())
            notes = Notes(spans)
            top = self._node(root, notes)
            # Notes are left out, or a method that gains a note would write its old requests again.
            outcome = [top.get(name) for name in ("name", "result", "error")]
            digest = codec.digest([sorted(self._done), outcome])
            interrupted = self._root.status == "cancelled" and self._ends
            if self._start is None or not (digest in self._ends or interrupted):
                self._append(
                    End(
                        type="end",
                        request=self._request,
                        attempt=self._id,
                        digest=digest,
                        nodes=[top, *(self._node(each, notes) for each in others)],
                    )
                )
        finally:
            self._journal = None  # A result that lives on must not keep the file locked.

    def _entry(self, path: TreePath, task: Task[Any], worker: Worker) -> Entry:
        if not isinstance(task, CallTask):
            fingerprint = worker.fingerprint
            try:
                name = as_name(str(fingerprint))
                key = codec.task_key(path, task, name, self._hashes)
                if key not in self._earlier and path in self._paths:
                    older = (codec.task_key(path, t, name, None) for t in self._forms(path, task))
                    key = next(filter(self._earlier.__contains__, older), key)
                return Entry(worker, key, fingerprint)
            except NotJson as error:
                self._warn(type(task).__name__, error)
        return Entry(worker, codec.digest([path, type(task).__name__]), None)

    def _forms(self, path: TreePath, task: _T) -> Iterator[_T]:
        """The task, and each form in which version 1 may have sent it."""
        yield task
        if path in self._of_version_1:
            yield from looser.without_thoughts(task)

    def _look_up_looser(self, entry: Entry, path: TreePath, task: GenerationTask) -> None:
        name = as_name(str(entry.fingerprint))
        for order, record in self._of_version_1.get(path, ()):
            recorded = looser.as_recorded(task, record, entry.worker.defaults)
            if (
                recorded is not None
                and codec.task_key(path, recorded, name, None) == record["key"]
                and not changed(record.get("checkpoints", {}), self._marks)
                and self._load(entry, path, recorded, record)
                and looser.fits(entry.result, task, recorded)
            ):
                self._replay(entry, path, order, record)
                return

    def _replay(self, entry: Entry, path: TreePath, order: int, record: TaskEnd) -> None:
        entry.order, entry.record, entry.replays = order, record, True
        self._moved.take(record, path)

    def _load(self, entry: Entry, path: TreePath, task: Task[Any], record: TaskEnd) -> bool:
        """Put the recorded result into the entry, if it is still the task's result."""
        if not self._moved.is_free(record, path):
            return False
        try:
            result = codec.load_result(task, record.get("result"))
            if "ids_from" in record and isinstance(result, Generation):
                result = result.model_copy(update={PROMPT_IDS: self._prompt_ids.of(record)})
            result = entry.worker._review(task, result)
            tokens = load_tokens(record["watched"]) if "watched" in record else NO_TOKENS
        except ValueError:
            return False
        if _is_watched(task) and not codec.cuts_alike(
            task, tokens or result.logprobs or [], result
        ):
            return False
        entry.result, entry.tokens = result, tokens
        return True

    def _cut_ids(self, record: TaskEnd) -> None:
        result = record["result"]
        result[PROMPT_IDS] = self._repeats.cut_ids(record, result[PROMPT_IDS])
        if repeat := record.get("repeats", {}).get(PROMPT_IDS):
            record["ids_from"] = self._keys[tuple(repeat["path"])]
        if self._earlier:
            self._prompt_ids.add(record)

    def _node(self, trace: Trace, notes: Notes) -> Reference:
        origin = self._root.started
        if trace.path not in self._written_by:
            node = snapshot(trace, origin, self._prompt)
            self._repeats.cut_task(node)
            if trace.notes:
                node["notes"] = notes.of(trace)
            return cast(Reference, node)
        return cast(Reference, {**outline(trace, origin), "attempt": self._written_by[trace.path]})

    def _append(self, record: Record) -> None:
        start, self._start = self._start, None
        if self._journal is not None:
            self._journal.append(*([] if start is None else [start]), record)

    def _warn_of_worker(self, task: Task[Any], culprit: str) -> None:
        if self._journal is not None:
            tag = tag_name(task.worker_tag)
            self._journal.warn_once(
                f"worker {tag}",
                f"The journal replays nothing of the worker for {tag!r}, since it cannot tell "
                f"whether {culprit} has changed. To allow replay, name the worker: "
                f"{HOW_TO_NAME.format('v1')}. Change the name whenever its answers would change.",
            )

    def _warn_of_checkpoint(self, task: Task[Any]) -> None:
        if self._journal is not None:
            tag = tag_name(task.worker_tag)
            self._journal.warn_once(
                f"checkpoint {tag}",
                f"The journal has answers from another checkpoint than the server of the {tag!r} "
                "worker has now. Those answers are kept, but not replayed.",
            )

    def _warn(self, name: str, error: NotJson) -> None:
        if self._journal is not None:
            self._journal.warn_once(
                "json",
                f"The journal cannot replay a {name}, since JSON cannot hold a {error}. "
                "Such tasks will run again on a rerun.",
            )


def _model_of(worker: Worker) -> str | None:
    pooled = (_model_of(each) for each in worker._pooled_workers())
    return worker._model_name or next(filter(None, pooled), None)


def _is_refused(task: Task[Any] | None) -> bool:
    """The budget gave it nothing. It reaches no worker, but its failure can decide a race."""
    return isinstance(task, GenerationTask) and task.max_tokens == 0


def _is_watched(task: Task[Any]) -> TypeGuard[GenerationTask]:
    return isinstance(task, GenerationTask) and task.stop_when is not None
