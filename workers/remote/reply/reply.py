"""Turns a server's chunks into tokens and a `Generation`. No I/O happens here."""

import json
from time import monotonic
from typing import Any

from scaffold.core.base.errors import WorkerError
from scaffold.core.contracts.progress import Progress
from scaffold.core.contracts.results import FinishReason, Generation, ToolCall
from scaffold.core.contracts.tasks import GenerationTask
from scaffold.core.contracts.text import StopScanner
from scaffold.core.contracts.thoughts import THINK, open_thought, split_thoughts
from scaffold.core.contracts.tokens import Token, TokenArray, TokenLog
from scaffold.core.contracts.tools import json_schema_of, tools_by_name
from scaffold.workers.remote.connection import Json
from scaffold.workers.remote.errors import Refused, Transient
from scaffold.workers.tool_calls.tool_formats import parse_calls

_THINK, _END_THINK = THINK.opening, THINK.closing
# With a tool parser, SGLang sends text first and its log-probabilities after.
_MOST_BARE_CHUNKS = 8
_NO_LOGPROBS = "The server ignored logprobs. Use another, or drop it."
# Servers' finish reasons. vLLM gives "repetition" when it ends a loop.
_WHOLE = ("stop", "eos", "eos_token", "stop_sequence", "end_turn", "tool_calls", "function_call")
_CUT = ("length", "max_tokens", "model_length", "model_context_window_exceeded", "repetition")
_FAILED = ("abort", "aborted", "error", "insufficient_system_resource")


class Reply:
    """One attempt at a generation.

    A server that sends thoughts in a field of their own has removed their marks. They are put
    back, so that `raw_text`, `stop` and `prefix` work as they do on a local model.

    Attributes:
        overrun: The server went on past a stop string, so the caller should hang up.
    """

    def __init__(
        self, task: GenerationTask, progress: Progress, prompt_end: str, *, calls_as_text: bool
    ) -> None:
        self.overrun = False
        self._calls_as_text = calls_as_text
        self._task = task
        self._progress = progress
        self._started = monotonic()
        self._scanner = StopScanner(task.stop or ())
        self._tokens = TokenLog()
        self._calls: dict[Any, dict[str, str]] = {}
        self._finish: str | None = None
        self._counted = 0  # Our own count of tokens, for when the server gives none.
        self._reported: int | None = None
        self._thinking = self._had_thoughts = self._had_logprobs = False
        self._unscored = ""  # Text that waits for a token with a log-probability to carry it.
        self._bare_chunks = 0  # Those with part of the answer, before any log-probability.
        progress.open_thought = open_thought(prompt_end)
        progress.completion_tokens = 0
        progress.time_to_first_token = None

    def feed(self, chunk: Json) -> list[Token]:
        """Take a chunk, and return the tokens that may now be shown."""
        shown = []
        for choice in chunk.get("choices") or ():
            self._finish = (choice.get("finish_reason") or "").lower() or self._finish
            for token in self._read(choice):
                if self._scanner.stopped:
                    self.overrun = True
                    break
                self._counted += 1
                shown += self._scanner.push(token)
        self._count(chunk)
        self._tokens.extend(shown)
        return shown

    def end(self) -> tuple[list[Token], Generation]:
        """The last tokens and the result."""
        if self._finish is None and not self._scanner.stopped:
            raise Transient("The server's stream ended with no finish reason.")
        if self._finish in _FAILED:
            raise Transient(f"The server gave up on the generation ({self._finish}).")
        if self._finish == "content_filter":
            raise Refused("The server's content filter withheld the answer.")
        if self._finish not in (*_WHOLE, *_CUT) and not self._scanner.stopped:
            raise WorkerError(
                f"The server ended the generation for an unknown reason, {self._finish!r}, "
                "so the answer may not be whole. See the server's log."
            )
        if self._bare_chunks and not self._had_logprobs:
            raise Refused(_NO_LOGPROBS)
        last = []
        if self._unscored and not self._scanner.stopped:
            last = self._scanner.push(Token(text=self._unscored))
        last += self._scanner.flush()
        self._tokens.extend(last)
        return last, self._result()

    def _read(self, choice: Json) -> list[Token]:
        delta = choice.get("delta") or choice.get("message") or {}
        answer = choice.get("text") or delta.get("content") or delta.get("refusal") or ""
        text = answer
        if thought := delta.get("reasoning") or delta.get("reasoning_content"):
            if not self._had_thoughts and not self._progress.open_thought:
                thought = _THINK + thought
            self._thinking = self._had_thoughts = True
            text = thought + answer
        calls = delta.get("tool_calls")
        if self._thinking and (answer or calls):
            self._thinking = False
            text = (thought or "") + _END_THINK + answer
        if calls:
            self._add_calls(calls)
        if self._progress.time_to_first_token is None and (text or calls):
            self._progress.time_to_first_token = monotonic() - self._started
        if self._task.logprobs is None:
            return [Token(text=text)] if text or calls else []

        tokens = read_logprobs(choice.get("logprobs"), self._task.logprobs)
        if answer and not tokens and not self._had_logprobs:
            self._bare_chunks += 1
            if self._bare_chunks > _MOST_BARE_CHUNKS:
                raise Refused(_NO_LOGPROBS)
        self._unscored += text
        if not tokens:
            return []
        self._had_logprobs = True
        text, self._unscored = self._unscored, ""
        return share_out(text, tokens)

    def _add_calls(self, deltas: list[Json]) -> None:
        for delta in deltas:
            # Without an index, as in a whole reply, only the id or a name starts a new call.
            function = delta.get("function") or {}
            key = delta.get("index")
            if key is None:
                is_new = delta.get("id") or function.get("name") or not self._calls
                key = object() if is_new else next(reversed(self._calls))
            call = self._calls.setdefault(key, {"id": "", "name": "", "arguments": ""})
            call["id"] = delta.get("id") or call["id"]
            call["name"] = function.get("name") or call["name"]
            arguments = function.get("arguments") or ""
            call["arguments"] += arguments if isinstance(arguments, str) else json.dumps(arguments)

    def _count(self, chunk: Json) -> None:
        progress = self._progress
        if usage := chunk.get("usage"):
            progress.prompt_tokens = usage.get("prompt_tokens") or 0
            details = usage.get("prompt_tokens_details") or {}
            progress.cached_tokens = details.get("cached_tokens") or 0
            self._reported = usage.get("completion_tokens")
        elif timings := chunk.get("timings"):  # llama-server's running count.
            progress.cached_tokens = timings.get("cache_n", 0)
            progress.prompt_tokens = timings.get("prompt_n", 0) + progress.cached_tokens
            self._reported = timings.get("predicted_n")
        progress.completion_tokens = self._reported or self._counted

    def _result(self) -> Generation:
        progress, task = self._progress, self._task
        count = progress.completion_tokens
        calls = self._tool_calls()
        reason: FinishReason = "stop"
        if self._finish in _CUT and not self._scanner.stopped:
            reason = "length"
        result = progress.generation(
            self._tokens.array(), reason, logprobs=task.logprobs is not None
        )
        progress.completion_tokens = count  # A chunk may hold several tokens.

        reasoning, text = result.reasoning, result.text
        if self._had_thoughts:
            text = split_thoughts(text)[1]  # Some servers leave a copy in the content.
        elif reasoning is None and f"\n{_END_THINK}" in text and _THINK not in text:
            reasoning, text = split_thoughts(text, _THINK)  # The server's template opened it.
        if self._calls_as_text and task.tools and not self._calls:
            text, calls = parse_calls(text, tools_by_name(task.tools))
        if calls and reason == "stop":
            reason = "tool_calls"
        if task.json_schema is not None and reason == "stop" and not task.stop and not task.prefix:
            _check_fit(text, json_schema_of(task.json_schema))
        ids = result.token_ids
        return result.model_copy(
            update={
                "text": text,
                "reasoning": reasoning,
                "tool_calls": calls,
                "finish_reason": reason,
                "token_ids": ids if ids and len(ids) == count else None,
                "usage": progress.usage,
            }
        )

    def _tool_calls(self) -> list[ToolCall]:
        calls = []
        for call in self._calls.values():
            try:
                arguments = json.loads(call["arguments"] or "{}")
                calls.append(
                    ToolCall(name=call["name"], arguments=arguments, id=call["id"] or None)
                )
            except ValueError:
                if self._finish not in _CUT:
                    raise Refused(
                        f"The model called {call['name']} with arguments that are no JSON object: "
                        f"{call['arguments'][:200]!r}"
                    ) from None
        return calls


def read_logprobs(logprobs: Json | None, alternatives: int) -> list[Token]:
    """Tokens from either shape: a list of entries, or the parallel lists of `/completions`."""
    if not logprobs:
        return []
    if "tokens" not in logprobs:
        return [_token(entry, alternatives) for entry in logprobs.get("content") or ()]
    texts = logprobs["tokens"]
    tops = logprobs.get("top_logprobs") or [None] * len(texts)
    tokens = []
    for text, logprob, top in zip(texts, logprobs["token_logprobs"], tops, strict=True):
        ranked = sorted((top or {}).items(), key=lambda item: -item[1])[:alternatives]
        others = TokenArray.from_rows([(other, None, value) for other, value in ranked])
        tokens.append(Token(text=text, logprob=logprob, top_logprobs=others))
    return tokens


def share_out(text: str, tokens: list[Token]) -> list[Token]:
    """The tokens, with texts that join to `text`. A server's own may spell out bytes or the EOS."""
    shared = []
    for index, token in enumerate(tokens):
        if index == len(tokens) - 1:
            part = text
        else:
            at = text.find(token.text, 0, len(token.text) + len(_END_THINK))
            part = text[: at + len(token.text)] if at >= 0 else ""
        text = text[len(part) :]
        shared.append(token if part == token.text else token.model_copy(update={"text": part}))
    return shared


def _token(entry: Json, alternatives: int) -> Token:
    tops = (entry.get("top_logprobs") or ())[:alternatives]
    others = TokenArray.from_rows([(top["token"], top.get("id"), top["logprob"]) for top in tops])
    return Token(
        text=entry["token"], id=entry.get("id"), logprob=entry["logprob"], top_logprobs=others
    )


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
