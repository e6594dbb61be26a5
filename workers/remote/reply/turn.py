"""Collects a reply's tool calls, and what its host wants back with the turn."""

import json
from dataclasses import dataclass, field
from typing import Any

from scaffold.core.base.surrogates import mend
from scaffold.core.contracts.results import ToolCall
from scaffold.workers.remote.connection import Json
from scaffold.workers.remote.errors import Refused


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    arguments: str = ""
    kept: Json = field(default_factory=dict)

    def is_other(self, id_: str | None, name: str | None) -> bool:
        """Whether a delta at this call's index begins another call. Gemini sends all at index 0."""
        if not name or not self.name:
            return False
        return bool(id_ and self.id and id_ != self.id) or _object_in(self.arguments) is not None


class Turn:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._latest: dict[Any, _Call] = {}
        self._kept: Json = {}
        self._thought: list[str] | None = None

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def read(self, delta: Json) -> tuple[str, str]:
        """Take a chunk's delta, or a whole message, and return its thought and its answer."""
        answer = delta.get("content") or delta.get("refusal") or ""
        thought = delta.get("reasoning") or delta.get("reasoning_content") or ""
        if isinstance(answer, list):
            in_parts, answer = self._read_parts(answer)
            thought = thought or in_parts
        elif delta.get("reasoning_content") is not None:
            self._thought = self._thought or []
            self._thought.append(delta["reasoning_content"])
        if details := delta.get("reasoning_details"):
            self._add_details(details)
        for name in ("extra_content", "reasoning_items", "phase"):
            if delta.get(name):
                self._kept[name] = delta[name]
        for call in delta.get("tool_calls") or ():
            self._add_call(call)
        return thought, answer

    def calls(self, *, is_cut: bool) -> list[ToolCall]:
        calls = []
        for call in self._calls:
            if (arguments := _object_in(call.arguments or "{}")) is not None:
                fields = {"name": call.name, "arguments": arguments, "id": call.id or None}
                calls.append(ToolCall(**mend(fields), provider_fields=mend(call.kept) or None))
            elif not is_cut:
                raise Refused(
                    f"The model called {mend(call.name)} with arguments that are no JSON object: "
                    f"{call.arguments[:200]!r}"
                )
        return calls

    def provider_fields(self, reasoning: str | None) -> Json | None:
        kept = dict(self._kept)
        # DeepSeek wants the thought of a tool turn exactly, even an empty one.
        if self._calls and self._thought is not None:
            exact = mend("".join(self._thought))
            kept |= {} if exact and exact == reasoning else {"reasoning_content": exact}
        return mend(kept) or None

    def _read_parts(self, parts: list[Json]) -> tuple[str, str]:
        thought = answer = ""
        for part in parts:
            if part.get("type") != "thinking":
                answer += part.get("text") or ""
                continue
            inner = part.get("thinking") or ""
            text = (
                inner if isinstance(inner, str) else "".join(each.get("text", "") for each in inner)
            )
            thought += text
            empty = {"type": "thinking", "thinking": [{"type": "text", "text": ""}]}
            [whole] = self._kept.setdefault("thinking_parts", [empty])
            whole["thinking"][0]["text"] += text
            whole |= {name: part[name] for name in ("signature", "closed") if part.get(name)}
        return thought, answer

    def _add_details(self, pieces: list[Json]) -> None:
        """OpenRouter streams each block in pieces, and wants it back in one, with its signature."""
        blocks = self._kept.setdefault("reasoning_details", [])
        for piece in pieces:
            last = blocks[-1] if blocks else {}
            key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(
                piece.get("type", "")
            )
            is_same = all(last.get(name) == piece.get(name) for name in ("type", "index"))
            if key is None or not is_same or last.get("signature"):
                blocks.append(dict(piece))
            else:
                text = (last.get(key) or "") + (piece.get(key) or "")
                last |= {name: value for name, value in piece.items() if value} | {key: text}

    def _add_call(self, delta: Json) -> None:
        function, index, id_ = delta.get("function") or {}, delta.get("index"), delta.get("id")
        name = function.get("name")
        call = self._latest.get(index)
        if id_ and not name:
            call = next((each for each in reversed(self._calls) if each.id == id_), call)
        # Without an index, as in a whole reply, every name starts a new call.
        if call is None or (index is None and name) or call.is_other(id_, name):
            self._calls.append(call := _Call())
        self._latest[index] = call
        call.id, call.name = call.id or id_ or "", name or call.name
        arguments = function.get("arguments") or ""
        call.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)
        if delta.get("extra_content"):
            call.kept["extra_content"] = delta["extra_content"]


def _object_in(text: str) -> Json | None:
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
