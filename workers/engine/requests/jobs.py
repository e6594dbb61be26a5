"""What becomes of each token that a sequence is given: text, a stop, a score.

`take` runs for every row of every step. So it only appends to arrays, and returns an event only
when there is something to tell.
"""

import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from scaffold.core.base.errors import ConfigError
from scaffold.core.contracts.partial import PartialGeneration
from scaffold.core.contracts.results import FinishReason, Generation, Score, Usage
from scaffold.core.contracts.text import TextScanner
from scaffold.core.contracts.tokens import TokenArray
from scaffold.workers.engine.messages import Event, Submit
from scaffold.workers.engine.requests.token_bytes import Speller
from scaffold.workers.engine.sampling.sampler import SampledTokens
from scaffold.workers.engine.sampling.sources import Source
from scaffold.workers.engine.scheduling.sequence import Sequence


class _Alternatives:
    """The likeliest tokens at each place of a sequence, equally many at each."""

    __slots__ = ("_ids", "_logprobs", "_places")

    def __init__(self) -> None:
        self._ids, self._logprobs, self._places = array("i"), array("d"), 0

    def add(self, drawn: SampledTokens, read: int, count: int) -> None:
        self._ids.frombytes(drawn.top_ids[read, :count].tobytes())
        self._logprobs.frombytes(drawn.top_logprobs[read, :count].tobytes())
        self._places += 1

    def of(self, start: int, end: int, speller: Speller) -> tuple[TokenArray, range] | tuple[()]:
        """Those of some places, as the last arguments of a `TokenArray`."""
        if not self._ids:
            return ()
        each = len(self._ids) // self._places
        top = slice(start * each, end * each)
        others = TokenArray(speller.alone(self._ids[top]), self._ids[top], self._logprobs[top])
        return others, range(0, len(others) + 1, each)


@dataclass(eq=False, slots=True)
class GenerationJob:
    """`too_long` is set if the cache, and not the task or the model, limits the answer."""

    command: Submit
    sequence: Sequence
    source: Source
    speller: Speller
    eos: frozenset[int]
    scanner: TextScanner | None
    partial: PartialGeneration
    finish: Callable[[Generation], Generation] | None = None
    too_long: str | None = None
    is_over: bool = False
    _texts: list[str] = field(default_factory=list)  # Of the tokens that are safe to show.
    _logprobs: "array[float]" = field(default_factory=lambda: array("d"))
    _top: _Alternatives = field(default_factory=_Alternatives)

    def take(self, token: int, drawn: SampledTokens, read: int) -> Event | None:
        sequence, source, scanner, texts = self.sequence, self.source, self.scanner, self._texts
        sequence.tokens.append(token)
        sequence.num_output_tokens = count = sequence.num_output_tokens + 1
        if (alternatives := source.sampling.logprobs) is not None:
            self._logprobs.append(drawn.logprobs[read])
            if alternatives:
                self._top.add(drawn, read, alternatives)

        ended = token in self.eos
        last = ended or count == sequence.limit
        text = "" if ended else self.speller.add(token)
        if last:
            text += self.speller.flush()
        if source.grammar is not None:
            source.grammar.take(token, text)
        shown = len(texts)
        if scanner is None:
            texts.append(text)
        else:
            texts += scanner.push(text)
            if last:
                texts += scanner.flush()
            if scanner.stopped:
                ended = last = True

        if not (last or count == 1 or self.command.stream):
            return None
        return Event(
            sequence.id,
            self._tokens(shown) if self.command.stream else (),
            self._begun() if count == 1 else None,
            self._result("stop" if ended else "length") if last else None,
        )

    def _begun(self) -> PartialGeneration:
        self.partial.cached_tokens = self.sequence.cached_tokens
        self.partial.time_to_first_token = time.monotonic() - self.command.time
        return replace(self.partial, completion_tokens=1)

    def _tokens(self, start: int) -> TokenArray:
        """Those that are safe to show, from this one on."""
        end, offset = len(self._texts), self.sequence.prompt_length
        ids = array("i", self.sequence.tokens[offset + start : offset + end])
        logprobs = self._logprobs[start:end] or array("d", [float("nan")]) * len(ids)
        return TokenArray(
            self._texts[start:], ids, logprobs, *self._top.of(start, end, self.speller)
        )

    def _result(self, reason: FinishReason) -> Generation | Exception:
        if reason == "length" and self.too_long is not None:
            return ConfigError(self.too_long)
        logprobs = self.source.sampling.logprobs is not None
        result = self.partial.generation(self._tokens(0), reason, logprobs=logprobs)
        return result if self.finish is None else self.finish(result)


@dataclass(eq=False, slots=True)
class ScoreJob:
    command: Submit
    sequence: Sequence
    source: Source
    speller: Speller
    is_over: bool = False
    _ids: "array[int]" = field(default_factory=lambda: array("i"))
    _logprobs: "array[float]" = field(default_factory=lambda: array("d"))
    _top: _Alternatives = field(default_factory=_Alternatives)

    def take(self, token: int, drawn: SampledTokens, read: int) -> Event | None:
        sequence, left = self.sequence, self.source.forced
        assert left is not None
        self._ids.append(left.popleft())
        self._logprobs.append(drawn.logprobs[read])
        if alternatives := self.source.sampling.logprobs:
            self._top.add(drawn, read, alternatives)
        sequence.num_output_tokens += 1
        if left:
            return None
        texts = list(map(self.speller.add, self._ids))
        texts[-1] += self.speller.flush()
        usage = Usage(
            prompt_tokens=sequence.prompt_length + len(texts),
            cached_tokens=sequence.cached_tokens,
            calls=1,
        )
        tokens = TokenArray(
            texts, self._ids, self._logprobs, *self._top.of(0, len(texts), self.speller)
        )
        return Event(
            sequence.id, outcome=Score(logprobs=tokens, total=sum(self._logprobs), usage=usage)
        )


Job = GenerationJob | ScoreJob
