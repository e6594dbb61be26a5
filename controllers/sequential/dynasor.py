"""Dynasor (Fu et al. 2024): ask for the answer in mid-thought, and stop once it has settled."""

import re
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from scaffold import (
    CallTask,
    GenerationTask,
    ScaffoldingOutput,
    Steps,
    note,
    run_parallel,
)
from scaffold.controllers.answers import same_answer
from scaffold.controllers.answers.extract import is_only_thought
from scaffold.controllers.base.method import Count, Inner, Method, Same, as_output, conclude
from scaffold.controllers.base.sample import Sample
from scaffold.controllers.base.writer import BLANK, LONGEST_CHARACTER, Draft, Writer, closing_of

_CUE = "... Oh, I suddenly got the answer to the whole problem, **Final Answer**\n\n\\[ \\boxed{"
_HESITATION = re.compile(r"\b(?:wait|hold|but|okay|no|hmm)\b", re.IGNORECASE)
_MAX_TOKENS = 16_384

# A probe needs the trace's model and context, but samples in its own way.
_CONTEXT = (
    "worker_tag",
    "data",
    "system",
    "raw",
    "tools",
    "reasoning_effort",
    "chat_template_kwargs",
    "extra_body",
)


@dataclass(frozen=True)
class Dynasor(Method):
    """Probes after every `chunk_tokens`, beside the next chunk.

    It stops when the last `agree` probes give the same answer and none of them hesitates.

    Args:
        cue: What a probe appends to the trace. It ends by opening a `\\boxed{`.
    """

    inner: Inner = field(default_factory=Sample)
    _: KW_ONLY
    chunk_tokens: Count = 64
    agree: Count = 3
    probe_tokens: Count = 20
    cue: str = _CUE
    same: Same = same_answer

    def generate(self, prompt: Any, **kwargs: Any) -> Steps[ScaffoldingOutput]:
        writer = Writer(self.inner, prompt, kwargs)
        own = {name: value for name, value in writer.sampling.items() if name in _CONTEXT}
        own |= {"max_tokens": self.probe_tokens, "temperature": 0.6, "top_p": 0.95}
        own["optional"] = ("temperature", "top_p")
        hesitated = False
        answers: list[str | None] = []  # None where a probe hesitated, failed or gave no answer.

        def is_settled(trace: Draft) -> Steps[bool]:
            nonlocal hesitated
            hesitated = False
            answers.append(None)
            probe = yield GenerationTask(
                prompt=prompt, prefix=writer.prefix(trace) + self.cue, **own
            )
            if not (hesitated := bool(_HESITATION.search(probe.raw_text))):
                answers[-1] = _boxed(probe.raw_text)
            last = answers[-self.agree :]
            if len(last) < self.agree or None in last:
                return False
            return bool((yield CallTask(fn=self._all_same, args=(last,), data=own.get("data"))))

        def next_chunk(trace: Draft, written: int) -> int:
            # A shorter chunk might end inside the same character every time.
            size = max(self.chunk_tokens, LONGEST_CHARACTER * trace.is_split)
            return min(size, (writer.limit or _MAX_TOKENS) - written)

        written = next_chunk(BLANK, 0)
        trace = yield from writer.extend(BLANK, max_tokens=written)
        errors: list[BaseException] = []
        while trace.finish_reason == "length" and (size := next_chunk(trace, written)) > 0:
            trace, written = trace.mended(), written + size
            more = writer.piece(trace, max_tokens=size)
            branches: list[Steps[Any]] = [is_settled(trace), more]
            results = yield from run_parallel(
                branches, until=lambda results: results[0] is True, return_exceptions=True
            )
            errors += [result for result in results if isinstance(result, BaseException)]
            note(
                "Probe",
                tokens=trace.usage.completion_tokens,
                answer=answers[-1],
                hesitated=hesitated,
                settled=results[0] is True,
            )
            if results[0] is True:
                return _output(trace.ending("stop"), answers[-1], errors)
            if isinstance(results[1], BaseException):
                break
            trace = writer.join(trace, results[1])
        latest = next(filter(None, reversed(answers)), None)
        return _output(trace, latest if trace.finish_reason == "length" else None, errors)

    def _all_same(self, answers: list[str]) -> bool:
        return all(self.same(answers[0], answer) for answer in answers[1:])


def _boxed(reply: str) -> str | None:
    """What a reply says before it closes the cue's brace."""
    depth = 1
    for index, character in enumerate(reply):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return reply[:index].strip() or None
    return None


def _output(trace: Draft, probed: str | None, errors: list[BaseException]) -> ScaffoldingOutput:
    generation = trace.generation()
    output = as_output(generation)
    if probed is not None:
        text = f"{output.text}\n\nFinal answer: \\boxed{{{probed}}}".lstrip()
        if is_only_thought(generation):  # Left open, it would count as a sample with no answer.
            output = as_output(trace.insert(closing_of(trace.raw_text, text)).generation())
        output = output.model_copy(update={"text": text, "answer": probed})
    return conclude(output, [output, *errors], candidates=[])
