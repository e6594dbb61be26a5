"""What becomes of each token that a sequence is given: text, a stop, a score."""

import codecs
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from scaffold.core.progress import Progress
from scaffold.core.results import FinishReason, Generation, Score, Token, Usage
from scaffold.core.text import StopScanner
from scaffold.workers.engine.messages import Event, Submit
from scaffold.workers.engine.requests.spelling import Spelling
from scaffold.workers.engine.sampling.sampler import Draw, Drawn, Penalties, Sampling
from scaffold.workers.engine.scheduling.sequence import Sequence

if TYPE_CHECKING:
    from scaffold.workers.engine.sampling.grammar import Grammar

_SCORING = Sampling(logprobs=0)


@dataclass(slots=True)
class GenerationJob:
    command: Submit
    sequence: Sequence
    spelling: Spelling
    sampling: Sampling
    max_tokens: int
    eos: frozenset[int]
    scanner: StopScanner
    progress: Progress
    penalties: Penalties | None = None
    grammar: "Grammar | None" = None
    finish: Callable[[Generation], Generation] | None = None
    _tokens: list[Token] = field(default_factory=list)
    _decoder: codecs.IncrementalDecoder = field(
        default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace")
    )

    def draw(self, row: int, nth: int) -> Draw:
        allowed = None if self.grammar is None else self.grammar.allowed()
        return Draw(row, len(self.sequence.tokens), self.sampling, self.penalties, allowed)

    def take(self, drawn: Drawn) -> Event:
        sequence, progress = self.sequence, self.progress
        sequence.tokens.append(drawn.token)
        sequence.answered += 1
        if sequence.answered == 1:
            progress.cached_tokens = sequence.cached_tokens
            progress.time_to_first_token = time.monotonic() - self.command.time

        ended = drawn.token in self.eos
        last = ended or sequence.answered == self.max_tokens
        text = self._decoder.decode(b"" if ended else self.spelling[drawn.token], final=last)
        if self.penalties is not None:
            self.penalties.note(drawn.token)
        if self.grammar is not None:
            self.grammar.take(drawn.token, text)
        top = [
            Token(text=self.spelling.text(token), id=token, logprob=logprob)
            for token, logprob in drawn.top or ()
        ]
        token = Token(text=text, id=drawn.token, logprob=drawn.logprob, top_logprobs=top)
        safe = self.scanner.push(token)
        if last:
            safe += self.scanner.flush()
        self._tokens += safe

        outcome = None
        if last or self.scanner.stopped:
            outcome = self._result("stop" if ended or self.scanner.stopped else "length")
        return Event(
            sequence.id,
            sequence.answered,
            tuple(safe) if self.command.stream else (),
            progress if sequence.answered == 1 else None,
            outcome,
        )

    def _result(self, reason: FinishReason) -> Generation:
        logprobs = self.sampling.logprobs is not None
        result = self.progress.generation(self._tokens, reason, logprobs=logprobs)
        return result if self.finish is None else self.finish(result)


@dataclass(slots=True)
class ScoreJob:
    command: Submit
    sequence: Sequence
    spelling: Spelling
    targets: list[int]
    _logprobs: list[float] = field(default_factory=list)

    def draw(self, row: int, nth: int) -> Draw:
        """`nth` counts this job's rows within the step."""
        return Draw(row, 0, _SCORING, forced=self.targets[self.sequence.answered + nth])

    def take(self, drawn: Drawn) -> Event:
        sequence = self.sequence
        self._logprobs.append(drawn.logprob or 0.0)
        sequence.answered += 1
        if sequence.answered < len(self.targets):
            return Event(sequence.id)
        pieces = [self.spelling[token] for token in self.targets]
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        texts = [decoder.decode(piece) for piece in pieces]
        texts[-1] += decoder.decode(b"", final=True)
        tokens = [
            Token(text=text, id=token, logprob=logprob)
            for text, token, logprob in zip(texts, self.targets, self._logprobs, strict=True)
        ]
        usage = Usage(
            prompt_tokens=sequence.prompt_length + len(tokens),
            cached_tokens=sequence.cached_tokens,
            calls=1,
        )
        return Event(
            sequence.id, outcome=Score(logprobs=tokens, total=sum(self._logprobs), usage=usage)
        )


Job = GenerationJob | ScoreJob
