"""Keeps a generation within a JSON schema, with llguidance."""

import functools
import json
import os
from typing import Any

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.hf import from_tokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from scaffold.core.base.errors import ConfigError, describe
from scaffold.core.contracts.thoughts import THOUGHT_MARKS, marks_in

# With free white space, a weak model can emit it until the context is full.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, eos: frozenset[int]) -> None:
        self._size = size = max(vocabulary, len(tokenizer))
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
        if not matcher.is_error():
            matcher.compute_bitmask()  # Only this shows a schema that no JSON can begin to fit.
        if matcher.is_error():  # It does not raise: it would allow nothing but EOS.
            raise _unusable(matcher)
        closing = marks.closing + marks.header if (marks := marks_in(open_thought)) else ""
        if not closing:
            for each in THOUGHT_MARKS:
                prefix = prefix.rpartition(each.closing + each.header)[2]
            tokens = self._tokenizer.tokenize_str(prefix.lstrip())
            if matcher.try_consume_tokens(tokens) < len(tokens):
                raise ConfigError("The prefix is not the start of an object that fits json_schema.")
        return Grammar(matcher, self._size, closing, open_thought)


class Grammar:
    """One generation's place in its schema. A thought that the prompt opened runs free."""

    def __init__(self, matcher: LLMatcher, size: int, closing: str, tail: str) -> None:
        self.matcher = matcher
        self.size = size  # Of a mask, in tokens.
        self.closing = closing  # The mark that ends the thought, while that lasts.
        self._tail = tail

    def take(self, token: int, text: str) -> None:
        if self.closing:
            self._tail = self._tail[-len(self.closing) :] + text
            if self.closing in self._tail:
                self.closing = ""
        elif self.matcher.is_error() or not self.matcher.consume_token(token):
            raise _unusable(self.matcher)


def packed_masks(grammars: list[Grammar | None]) -> NDArray[np.uint8] | None:
    """For each row, a bit for each token that it may draw. None if all are free."""
    bound = {row: each for row, each in enumerate(grammars) if each and not each.closing}
    if not bound:
        return None
    masks = allocate_token_bitmask(len(grammars), next(iter(bound.values())).size)
    matchers = [(grammar.matcher, row) for row, grammar in bound.items()]
    fill_next_token_bitmask_par(_executor(os.getpid()), matchers, masks)
    return masks.view(np.uint8)


@functools.cache
def _executor(process: int) -> LLExecutor:
    """One for each process, since its threads do not survive a fork."""
    return LLExecutor()


def _unusable(matcher: LLMatcher) -> ConfigError:
    """llguidance follows its one line on the cause with a dump of its parser."""
    cause = matcher.get_error().partition("\n<state>")[0]
    if cause.startswith("NoExtension"):
        cause = (
            "no JSON can go on from here and fit it. Look for a $ref that leads only to itself, "
            "or for patternProperties that match nothing but declared keys."
        )
    elif "items" in cause and cause.lower().startswith("parser error"):
        cause = "it has too many optional properties or alternatives, or it nests without end."
    return ConfigError(f"json_schema cannot be used: {cause}")
