"""A request's notes as JSON data, which points at the tasks' texts and does not repeat them.

A sample becomes `{"$sample": n}`, its place in the note's `samples`. A text that a task returned
becomes `{"$text": [path, field]}`.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from scaffold.core.base.errors import describe
from scaffold.core.base.plain import plain
from scaffold.core.contracts.notes import Note
from scaffold.core.contracts.request import TreePath
from scaffold.core.contracts.results import Generation, ScaffoldingOutput
from scaffold.core.contracts.tasks import CallTask, Task
from scaffold.core.trace.snapshot import StoredNote, public_fields
from scaffold.core.trace.span import Span

Sample = Generation | ScaffoldingOutput | BaseException

_WORTH_NAMING = 40  # Characters, about what it takes to name a task.
_DEEPEST = 16


class Notes:
    """Stores the notes of one request, whose spans are given depth first."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = spans

    def of(self, span: Span) -> list[StoredNote]:
        return [self._stored(note, span.path) for note in span.notes]

    def _stored(self, note: Note, owner: TreePath) -> StoredNote:
        samples: list[dict[str, Any]] = []
        places: dict[object, int] = {}

        def refer(value: Any, above: tuple[int, ...], before: int = 0) -> Any:
            """`before` counts the same object earlier in a list, as when tasks share an error."""
            if isinstance(value, str):
                return self._text(value)
            if isinstance(value, Task):
                return public_fields(value)
            if isinstance(value, Sample):
                path = self._origin(value, owner, before)
                place = places.setdefault(path or (id(value), before), len(samples))
                if place == len(samples):
                    samples.append(self._sample(value, path))
                return {"$sample": place}
            if not isinstance(value, Mapping | list | tuple):
                return value
            if id(value) in above or len(above) > _DEEPEST:
                return "…"
            above = (*above, id(value))
            if isinstance(value, Mapping):
                return {key: refer(item, above) for key, item in value.items()}
            items, seen = [], Counter[int]()
            for item in value:
                items.append(refer(item, above, seen[id(item)]))
                seen[id(item)] += 1
            return items

        stored = StoredNote(title=note.title, facts=plain(refer(note.facts, ()), lenient=True))
        if samples:
            stored["samples"] = plain(samples, lenient=True)
        return stored

    def _sample(self, sample: Sample, path: TreePath | None) -> dict[str, Any]:
        fields: dict[str, Any] = {"path": path}
        if isinstance(sample, BaseException):
            fields["error"] = describe(sample)
        else:
            fields["text"] = self._text(sample.text)
            generation = _generation_of(sample)
            if generation is not None and generation.finish_reason != "stop":
                fields["finish_reason"] = generation.finish_reason
        if isinstance(sample, ScaffoldingOutput):
            fields |= {"answer": sample.answer, "score": sample.score}
        return {name: value for name, value in fields.items() if value is not None}

    def _origin(self, sample: Sample, owner: TreePath, before: int) -> TreePath | None:
        """The outermost span below the note's that ended with the sample, or with its original."""
        found = [path for each in _identities(sample) for path in self._origins.get(each, ())]
        found = [path for path in dict.fromkeys(found) if path and path != owner]
        found = [path for path in found if path[: len(owner)] == owner] or found
        outermost = [path for path in found if len(path) == len(found[0])]
        return outermost[before] if before < len(outermost) else None

    def _text(self, text: str) -> Any:
        source = self._texts.get(text.strip()) if len(text) >= _WORTH_NAMING else None
        return text if source is None else {"$text": source}

    @cached_property
    def _origins(self) -> dict[int, list[TreePath]]:
        origins = defaultdict(list)
        for span in self._spans:
            if isinstance(outcome := span.error or span.result, Sample):
                for each in _identities(outcome):
                    origins[each].append(span.path)
        return origins

    @cached_property
    def _texts(self) -> dict[str, tuple[TreePath, str | None]]:
        texts: dict[str, tuple[TreePath, str | None]] = {}
        for span in reversed(self._spans):
            if span.task is None or isinstance(span.task, CallTask):  # These are stored shortened.
                continue
            if isinstance(span.result, str):
                texts[span.result.strip()] = span.path, None
            elif isinstance(span.result, Generation):
                texts[(span.result.reasoning or "").strip()] = span.path, "reasoning"
                texts[span.result.text.strip()] = span.path, "text"
        return texts


def _generation_of(sample: Sample) -> Generation | None:
    if isinstance(sample, ScaffoldingOutput):
        return sample.generation
    return sample if isinstance(sample, Generation) else None


def _identities(sample: Sample) -> list[int]:
    """A method copies an output to set its answer or score, and the copy keeps the generation."""
    generation = _generation_of(sample)
    if generation is None or generation is sample:
        return [id(sample)]
    return [id(sample), id(generation)]
