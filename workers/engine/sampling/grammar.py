"""Keeps a generation within a JSON schema, with llguidance."""

import json
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from torch import Tensor

from scaffold.core.errors import ConfigError, WorkerError, describe
from scaffold.core.text import THOUGHT_MARKS

# With free white space, a weak model can emit it until the context is full.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, eos: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        size = max(vocabulary, len(tokenizer))
        try:
            self._tokenizer = from_tokenizer(tokenizer, n_vocab=size, eos_token=sorted(eos))
        except Exception as error:
            why = describe(error)
            raise ConfigError(f"json_schema cannot use this tokenizer. {why}") from error

    def start(self, schema: dict[str, Any], open_thought: str, prefix: str) -> "Grammar":
        try:
            source = LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_LAYOUT)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"json_schema cannot be used: {describe(error)}") from None
        matcher = LLMatcher(self._tokenizer, source, log_level=0)
        if matcher.is_error():  # It does not raise: it would allow nothing but EOS.
            raise ConfigError(f"json_schema cannot be used: {matcher.get_error()}")
        closing = next((end for mark, end in THOUGHT_MARKS if open_thought.startswith(mark)), "")
        if not closing:
            for _, mark in THOUGHT_MARKS:
                prefix = prefix.rpartition(mark)[2]
            tokens = self._tokenizer.tokenize_str(prefix.lstrip())
            if matcher.try_consume_tokens(tokens) < len(tokens):
                raise ConfigError("The prefix is not the start of an object that fits json_schema.")
        return Grammar(matcher, self._vocabulary, closing, open_thought)


class Grammar:
    """One generation's place in its schema. A thought that the prompt opened runs free."""

    def __init__(self, matcher: LLMatcher, vocabulary: int, closing: str, tail: str) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._closing = closing
        self._tail = tail

    def allowed(self) -> Tensor | None:
        if self._closing:
            return None
        packed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        bits = np.unpackbits(packed, count=self._vocabulary, bitorder="little")
        return torch.from_numpy(bits.view(np.bool_))

    def take(self, token: int, text: str) -> None:
        if self._closing:
            self._tail = self._tail[-len(self._closing) :] + text
            if self._closing in self._tail:
                self._closing = ""
        elif self._matcher.is_error() or not self._matcher.consume_token(token):
            raise WorkerError(f"json_schema could not be kept: {self._matcher.get_error()}")
