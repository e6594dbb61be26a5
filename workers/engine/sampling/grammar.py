"""Keeps a generation within a JSON schema, with llguidance."""

import functools
import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.hf import from_tokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from scaffold.core.base.errors import ConfigError, describe
from scaffold.core.contracts.thoughts import THOUGHT_MARKS, split_thoughts
from scaffold.workers.engine.sampling.place import Place

# With free white space, a weak model can emit it until the context is full.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, eos: frozenset[int]) -> None:
        self._first_token = functools.cache(functools.partial(_first_token, tokenizer))
        self._size = size = max(vocabulary, len(tokenizer))
        try:
            self._tokenizer = from_tokenizer(tokenizer, n_vocab=size, eos_token=sorted(eos))
        except Exception as error:
            why = describe(error)
            raise ConfigError(f"json_schema cannot use this tokenizer. {why}") from error

    def start(self, schema: dict[str, Any], place: Place, prefix: str) -> "Grammar":
        try:
            source = LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_LAYOUT)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"json_schema cannot be used: {describe(error)}") from None
        matcher = LLMatcher(self._tokenizer, source, log_level=0)
        if not matcher.is_error():
            matcher.compute_bitmask()  # Only this shows a schema that no JSON can begin to fit.
        if matcher.is_error():  # It does not raise: it would allow nothing but EOS.
            raise _unusable(matcher)
        grammar = Grammar(matcher, source, self._size, place, self._first_token)
        if not (grammar.is_free or grammar.needs_lead):
            for marks in THOUGHT_MARKS:
                prefix = prefix.rpartition(marks.closing)[2]
            tokens = self._tokenizer.tokenize_str(split_thoughts(prefix)[1].lstrip())
            if matcher.try_consume_tokens(tokens) < len(tokens):
                raise ConfigError("The prefix is not the start of an object that fits json_schema.")
            grammar.has_begun = bool(tokens)
        return grammar


class Grammar:
    """One generation's place in its schema. A thought runs free, and only marks may lead to one.

    Attributes:
        source: The grammar of the JSON alone.
        is_free: The next token is within a thought.
        leads: What is left of each mark that may come next, to open a thought or the answer.
        needs_lead: The JSON cannot begin before one of those is written.
        has_begun: The prefix holds some of the JSON.
    """

    def __init__(
        self,
        matcher: LLMatcher,
        source: str,
        size: int,
        place: Place,
        first_token: Callable[[str], int],
    ) -> None:
        self.matcher, self.source = matcher, source
        self.size = size  # Of a mask, in tokens.
        self.leads, self.needs_lead = place.leads, place.needs_lead
        self.has_begun = False
        self._first_token = first_token
        self._marks, self._tail = place.marks, place.opened
        self.is_free = False
        if place.opened.startswith(place.marks.opening):
            self._think("")

    @property
    def lead_tokens(self) -> list[int]:
        return list(map(self._first_token, self.leads))

    def take(self, token: int, text: str) -> None:
        if self.is_free:
            self._think(text)
        elif self.needs_lead or self._continuing(text):
            self._lead(text)
        else:
            self.leads = ()
            if self.matcher.is_error() or not self.matcher.consume_token(token):
                raise _unusable(self.matcher)

    def _think(self, text: str) -> None:
        closing, header = self._marks.closing, self._marks.header
        self._tail = self._tail[-len(closing) :] + text
        # A mark's last character is forced, or its token could hold text that is no JSON: `><`.
        is_closed = closing in self._tail
        self.is_free = not (is_closed or self._tail.endswith(closing[:-1]))
        lead = "" if self.is_free else header if is_closed else closing[-1] + header
        self.leads, self.needs_lead = (lead,) * bool(lead), bool(lead)

    def _lead(self, text: str) -> None:
        self._tail += text.lstrip()
        self.leads = tuple(filter(None, self._continuing(text)))
        self.needs_lead = bool(self.leads)
        if self._tail.endswith(self._marks.opening):
            self._tail = ""
            self._think("")

    def _continuing(self, text: str) -> tuple[str, ...]:
        """What is left of the leads that begin with the text. A tokenizer may put a space first."""
        text = text.lstrip()
        return tuple(lead[len(text) :] for lead in self.leads if text and lead.startswith(text))


def packed_masks(grammars: list[Grammar | None]) -> NDArray[np.uint8] | None:
    """For each row, a bit for each token that it may draw. None if all are free."""
    bound = {row: each for row, each in enumerate(grammars) if each and not each.is_free}
    if not bound:
        return None
    masks = allocate_token_bitmask(len(grammars), next(iter(bound.values())).size)
    matchers = [(grammar.matcher, row) for row, grammar in bound.items()]
    fill_next_token_bitmask_par(_executor(os.getpid()), matchers, masks)
    packed: NDArray[np.uint8] = masks.view(np.uint8)
    for row, grammar in bound.items():
        if grammar.needs_lead:
            packed[row] = 0
        for token in grammar.lead_tokens:
            packed[row, token // 8] |= 1 << token % 8
    return packed


def _first_token(tokenizer: Any, text: str) -> int:
    """Of the text's tokens, the first that is more than a space which the tokenizer put there."""
    tokens: list[int] = tokenizer.encode(text, add_special_tokens=False)
    return next(token for token in tokens if tokenizer.decode([token]).strip())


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
