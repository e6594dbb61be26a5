"""Turns a server's chunks into tokens and a `Generation`. No I/O happens here."""

import json
from time import monotonic

from scaffold.core.base.surrogates import mend
from scaffold.core.contracts.partial import PartialGeneration
from scaffold.core.contracts.results import FinishReason, Generation
from scaffold.core.contracts.tasks import GenerationTask
from scaffold.core.contracts.text import StopScanner
from scaffold.core.contracts.thoughts import (
    THINK,
    ThoughtMarks,
    marks_in,
    open_thought,
    split_thoughts,
    split_unopened,
)
from scaffold.core.contracts.tokens import Token, TokenLog
from scaffold.core.contracts.tools import json_schema_of, tools_by_name
from scaffold.workers.remote.connection import Json
from scaffold.workers.remote.errors import Refused, Transient
from scaffold.workers.remote.profile import Profile
from scaffold.workers.remote.reply.logprobs import read_logprobs, share_out
from scaffold.workers.remote.reply.turn import Turn
from scaffold.workers.remote.reply.usage import read_usage
from scaffold.workers.remote.request.body import own_limit
from scaffold.workers.tool_calls.tool_formats import parse_calls

# With a tool parser, SGLang sends text first and its log-probabilities after.
_MOST_BARE_CHUNKS = 8
# Servers' finish reasons. vLLM gives "repetition" when it ends a loop. Any other is a failure.
_WHOLE = ("stop", "eos", "eos_token", "stop_sequence", "end_turn", "tool_calls", "function_call")
_CUT = ("length", "max_tokens", "model_length", "model_context_window_exceeded", "repetition")
_WITHHELD = ("content_filter", "refusal")


class Reply:
    """One attempt at a generation.

    A server that sends thoughts in a field of their own has removed their marks. They are put
    back, so that `raw_text`, `stop` and `prefix` work as they do on a local model.

    Args:
        prompt_end: The text that the reply continues, or None if the server rendered all of it.

    Attributes:
        overrun: The server went on past a stop string or a limit, so the caller should hang up.
        lacks_logprobs: The server ignored `logprobs`, which the task can do without.
    """

    def __init__(
        self,
        task: GenerationTask,
        profile: Profile,
        partial: PartialGeneration,
        prompt_end: str | None,
    ) -> None:
        self.overrun = self.lacks_logprobs = False
        self._task = task
        self._profile = profile
        self._partial = partial
        self._started = monotonic()
        self._scanner = StopScanner(task.stop or ())
        self._limit = own_limit(task, profile)
        self._tokens = TokenLog()
        self._turn = Turn()
        self._finish: str | None = None
        self._counted = 0  # Our own count of tokens, for when the server gives none.
        self._reported: int | None = None
        self._thinking = self._had_thoughts = self._had_logprobs = False
        self._half = ""  # The first half of a surrogate pair, which the next chunk may complete.
        self._unscored = ""  # Text that waits for a token with a log-probability to carry it.
        self._bare_chunks = 0  # Those with part of the answer, before any log-probability.
        self._saw_prompt = prompt_end is not None
        partial.open_thought = open_thought(task.prefix or "" if prompt_end is None else prompt_end)
        partial.completion_tokens = partial.reasoning_tokens = 0
        partial.time_to_first_token = None
        self._marks = THINK

    @property
    def is_counted(self) -> bool:
        """Whether the server has said how many tokens it wrote."""
        return self._reported is not None

    @property
    def seconds(self) -> float:
        return monotonic() - self._started

    @property
    def is_past_stop(self) -> bool:
        """Whether the server went on past a stop string, which it was never given."""
        return self.overrun and self._scanner.stopped and not self._profile.max_stops

    def begins_thought(self, chunks: list[Json]) -> bool:
        """Whether the chunks bring the first thought without marks, so that `use_marks` is due."""
        return not self._had_thoughts and any(
            delta.get("reasoning") or delta.get("reasoning_content")
            for chunk in chunks
            for delta in map(_delta, chunk.get("choices") or ())
        )

    def use_marks(self, marks: ThoughtMarks) -> None:
        self._marks = marks_in(self._partial.open_thought) or marks

    def feed(self, chunk: Json) -> list[Token]:
        """Take a chunk, and return the tokens that may now be shown."""
        shown = []
        for choice in () if self.overrun else chunk.get("choices") or ():
            self._finish = (choice.get("finish_reason") or "").lower() or self._finish
            for token in self._read(choice):
                if self._scanner.stopped or self._counted == self._limit:
                    self.overrun = True
                    self._finish = "stop" if self._scanner.stopped else "length"
                    break
                self._counted += 1
                shown += self._scanner.push(token)
        self._reported = read_usage(chunk, self._partial) or self._reported
        self._partial.completion_tokens = self._reported or self._counted
        self._tokens.extend(shown)
        return shown

    def end(self) -> tuple[list[Token], Generation]:
        """The last tokens and the result."""
        if self._finish is None and not self._scanner.stopped:
            raise Transient("The server's stream ended with no finish reason.")
        if self._finish and self._finish.startswith(_WITHHELD):
            raise Refused("The server's content filter withheld the answer.")
        if self._finish not in (*_WHOLE, *_CUT) and not self._scanner.stopped:
            raise Transient(f"The server gave up on the generation ({self._finish!r}).")
        if self._bare_chunks and not self._had_logprobs:
            self._go_without_logprobs()
        last = []
        if (rest := self._unscored + mend(self._half)) and not (
            self._scanner.stopped or self.overrun
        ):
            last = self._scanner.push(Token(text=rest))
        last += self._scanner.flush()
        self._tokens.extend(last)
        return last, self._result()

    def _read(self, choice: Json) -> list[Token]:
        delta = _delta(choice)
        thought, answer = self._turn.read(delta)
        answer = choice.get("text") or answer
        has_calls = bool(delta.get("tool_calls"))
        text = self._whole_characters(self._with_marks(thought, answer, has_calls))
        if self._partial.time_to_first_token is None and (text or has_calls):
            self._partial.time_to_first_token = monotonic() - self._started
        if self._task.logprobs is None or self.lacks_logprobs:
            return [Token(text=text)] if text or has_calls else []

        tokens = read_logprobs(choice, self._task.logprobs)
        self._unscored += text
        if tokens:
            self._had_logprobs = True
        elif answer and not self._had_logprobs and self._bare_chunks == _MOST_BARE_CHUNKS:
            self._go_without_logprobs()
            tokens = [Token(text="")]
        else:
            self._bare_chunks += bool(answer)
            return []
        text, self._unscored = self._unscored, ""
        return share_out(text, tokens)

    def _with_marks(self, thought: str, answer: str, has_calls: bool) -> str:
        if thought:
            if not self._had_thoughts and not self._partial.open_thought:
                thought = self._marks.opening + thought
            self._thinking = self._had_thoughts = True
        if self._thinking and (answer or has_calls):
            self._thinking = False
            thought += self._marks.closing + (self._marks.header if answer else "")
        return thought + answer

    def _whole_characters(self, text: str) -> str:
        if not text or (text.isascii() and not self._half):
            return text
        text = self._half + text
        self._half = text[-1] if "\ud800" <= text[-1] <= "\udbff" else ""
        return str(mend(text.removesuffix(self._half)))

    def _go_without_logprobs(self) -> None:
        if "logprobs" not in (self._task.optional or ()):
            raise Refused("The server ignored logprobs. Use another, or drop it.")
        self.lacks_logprobs = True
        self._partial.left_out += ("logprobs",)

    def _result(self) -> Generation:
        partial, task = self._partial, self._task
        count = partial.completion_tokens
        calls = self._turn.calls(is_cut=self._finish in _CUT or self._scanner.stopped)
        reason: FinishReason = "stop"
        if self._finish in _CUT and not self._scanner.stopped:
            reason = "length"
        has_logprobs = task.logprobs is not None and not self.lacks_logprobs
        result = partial.generation(self._tokens.array(), reason, logprobs=has_logprobs)
        partial.completion_tokens = count  # A chunk may hold several tokens.

        reasoning, text = result.reasoning, result.text
        is_json = task.json_schema is not None and text.lstrip().startswith(("{", "[", '"'))
        if self._had_thoughts:
            text = split_thoughts(text)[1]  # Some servers leave a copy in the content.
        elif reasoning is None and not self._saw_prompt and not is_json:
            reasoning, text = split_unopened(text)
        if self._profile.calls_as_text and task.tools and not self._turn.has_calls:
            text, calls = parse_calls(text, tools_by_name(task.tools))
        if calls and reason == "stop":
            reason = "tool_calls"
        if task.json_schema is not None and reason == "stop" and not task.stop and not task.prefix:
            _check_fit(text, json_schema_of(task.json_schema))
        # A host that may ignore a temperature does so while its model thinks.
        ignores = (
            reasoning and task.temperature is not None and "temperature" in self._profile.doubtful
        )
        if ignores and "temperature" in (task.optional or ()):
            partial.left_out += ("temperature",)
        ids = result.token_ids
        return result.model_copy(
            update={
                "text": text,
                "reasoning": reasoning,
                "tool_calls": calls,
                "finish_reason": reason,
                "token_ids": ids if ids and len(ids) == count else None,
                "usage": partial.usage,
                "left_out": partial.left_out,
                "provider_fields": self._turn.provider_fields(reasoning),
            }
        )


def _delta(choice: Json) -> Json:
    return choice.get("delta") or choice.get("message") or {}


def _check_fit(text: str, schema: Json) -> None:
    import jsonschema  # It takes a tenth of a second.
    from referencing import Registry

    try:
        # Without a registry of our own, jsonschema would fetch any URL that a $ref names.
        jsonschema.validate(json.loads(text), schema, registry=Registry())
    except (json.JSONDecodeError, jsonschema.ValidationError):
        raise Refused(f"The server ignored json_schema, and answered {text[:200]!r}.") from None
    except Exception:
        return  # The server took this schema, though jsonschema cannot read it.
