"""Generated tokens: one as an object, and many as arrays.

A long trace with 20 alternatives a token would be a million objects, which take gigabytes and stall
the garbage collector. So a result keeps columns, and makes a `Token` when someone looks at it.
"""

import math
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Annotated, Any, overload

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler
from pydantic_core import core_schema

NO_ID = -(2**31)


class TokenArray(Sequence["Token"]):
    """A read-only sequence of `Token`s. A missing id is `NO_ID`, and a missing logprob is NaN.

    The alternatives of token n are `alternatives[bounds[n]:bounds[n + 1]]`.
    """

    __slots__ = ("alternatives", "bounds", "ids", "logprobs", "texts")

    def __init__(
        self,
        texts: list[str],
        ids: "array[int]",
        logprobs: "array[float]",
        alternatives: "TokenArray | None" = None,
        bounds: Iterable[int] = (),
    ) -> None:
        self.texts, self.ids, self.logprobs = texts, ids, logprobs
        self.alternatives = alternatives or None
        self.bounds = array("i", bounds) if alternatives else ()

    @staticmethod
    def of(items: Iterable[Any]) -> "TokenArray":
        """From `Token`s, or from their fields as mappings."""
        if isinstance(items, TokenArray):
            return items
        tokens = [item if isinstance(item, Token) else Token.model_validate(item) for item in items]
        if not tokens:
            return NO_TOKENS
        tops = [TokenArray.of(token.top_logprobs) for token in tokens]
        own = TokenArray.from_rows([(str(each.text), each.id, each.logprob) for each in tokens])
        bounds = accumulate(map(len, tops), initial=0)
        return TokenArray(own.texts, own.ids, own.logprobs, TokenArray.joined(tops), bounds)

    @staticmethod
    def joined(parts: Sequence["TokenArray"]) -> "TokenArray":
        texts, ids, logprobs, bounds = list[str](), array("i"), array("d"), array("i", [0])
        tops = [part.alternatives for part in parts if part.alternatives]
        for part in parts:
            texts += part.texts
            ids += part.ids
            logprobs += part.logprobs
            if tops:
                bounds.extend(map(bounds[-1].__add__, part.bounds[1:] or [0] * len(part)))
        others = TokenArray.joined(tops) if tops else None
        # Copies, which lack the spare room that growing has left.
        return TokenArray(texts[:], ids[:], logprobs[:], others, bounds)

    @staticmethod
    def from_rows(rows: Sequence[tuple[str, int | None, float | None]]) -> "TokenArray":
        """From each token's text, id and logprob. These tokens have no alternatives."""
        return TokenArray(
            [sys.intern(text) for text, _, _ in rows],
            array("i", [NO_ID if id is None else id for _, id, _ in rows]),
            array("d", [math.nan if logprob is None else logprob for _, _, logprob in rows]),
        )

    def known_logprobs(self) -> list[float]:
        return [logprob for logprob in self.logprobs if logprob == logprob]

    def top_logprobs(self) -> Iterator["array[float]"]:
        """For each token, the logprobs of its alternatives. Nothing, if no token has any."""
        if self.alternatives is not None:
            for start, stop in pairwise(self.bounds):
                yield self.alternatives.logprobs[start:stop]

    def up_to(self, characters: int) -> "TokenArray":
        """The same tokens, with the text after so many characters removed."""
        starts = accumulate(map(len, self.texts), initial=0)
        texts = [
            text[: max(0, characters - start)]
            for text, start in zip(self.texts, starts, strict=False)
        ]
        return TokenArray(texts, self.ids, self.logprobs, self.alternatives, self.bounds)

    def __len__(self) -> int:
        return len(self.texts)

    @overload
    def __getitem__(self, index: int) -> "Token": ...

    @overload
    def __getitem__(self, index: slice) -> "TokenArray": ...

    def __getitem__(self, index: int | slice) -> "Token | TokenArray":
        if isinstance(index, slice):
            return self._slice(range(len(self))[index])
        index = range(len(self))[index]
        id, logprob = self.ids[index], self.logprobs[index]
        return Token(
            text=self.texts[index],
            id=None if id == NO_ID else id,
            logprob=logprob if logprob == logprob else None,
            top_logprobs=self._alternatives_of(index, index + 1),
        )

    def __iter__(self) -> Iterator["Token"]:
        return map(self.__getitem__, range(len(self)))

    def __add__(self, other: Sequence["Token"]) -> "TokenArray":
        return TokenArray.joined([self, TokenArray.of(other)])

    def __radd__(self, other: Sequence["Token"]) -> "TokenArray":
        return TokenArray.of(other) + self

    def __eq__(self, other: object) -> bool:
        if isinstance(other, TokenArray):
            return self._columns() == other._columns()
        return isinstance(other, list) and len(self) == len(other) and list(self) == other

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.texts, self.ids, self.logprobs, self.alternatives, self.bounds)

    def dump(self, *, nulls: bool = True, empty: bool = True) -> list[dict[str, Any]]:
        """Each token's fields. Those that are None, or an empty list, can be left out."""
        tops = self.alternatives.dump(nulls=nulls, empty=empty) if self.alternatives else []
        dumped = []
        for index, (text, id, logprob) in enumerate(
            zip(self.texts, self.ids, self.logprobs, strict=True)
        ):
            fields: dict[str, Any] = {"text": text}
            if nulls or id != NO_ID:
                fields["id"] = None if id == NO_ID else id
            if nulls or logprob == logprob:
                fields["logprob"] = logprob if logprob == logprob else None
            own = tops[self.bounds[index] : self.bounds[index + 1]] if tops else []
            if empty or own:
                fields["top_logprobs"] = own
            dumped.append(fields)
        return dumped

    def _columns(self) -> tuple[object, ...]:
        # As bytes, since NaN equals nothing. Adding zero makes -0.0 the same as 0.0.
        logprobs = array("d", [logprob + 0.0 for logprob in self.logprobs]).tobytes()
        return self.texts, self.ids, logprobs, self.bounds, self.alternatives

    def _slice(self, places: range) -> "TokenArray":
        if places.step != 1 or not places:
            return TokenArray.of(map(self.__getitem__, places))
        start, stop = places.start, places.stop
        return TokenArray(
            self.texts[start:stop],
            self.ids[start:stop],
            self.logprobs[start:stop],
            self._alternatives_of(start, stop),
            (bound - self.bounds[start] for bound in self.bounds[start : stop + 1]),
        )

    def _alternatives_of(self, start: int, stop: int) -> "TokenArray":
        if self.alternatives is None:
            return NO_TOKENS
        return self.alternatives[self.bounds[start] : self.bounds[stop]]


NO_TOKENS = TokenArray([], array("i"), array("d"))


def _restore(texts: list[str], *columns: Any) -> TokenArray:
    """Results from another process share their strings too, which are most of their size."""
    return TokenArray(list(map(sys.intern, texts))[:], *columns)


class TokenLog:
    """Collects a stream's tokens, and keeps no object for each."""

    _PACKED_AT = 64

    def __init__(self) -> None:
        self._packed: list[TokenArray] = []
        self._recent: list[Token] = []
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def append(self, token: "Token") -> None:
        self._recent.append(token)
        self._length += 1
        if len(self._recent) == self._PACKED_AT:
            self._pack()

    def extend(self, tokens: Iterable["Token"]) -> None:
        for token in tokens:
            self.append(token)

    def array(self) -> TokenArray:
        if self._recent or len(self._packed) != 1:
            self._pack()
            self._packed = [TokenArray.joined(self._packed)]
        return self._packed[0]

    def _pack(self) -> None:
        self._packed.append(TokenArray.of(self._recent))
        self._recent = []


class _AsArray:
    """Makes a pydantic field keep a `TokenArray`, and dump it as a list."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        listed = core_schema.list_schema(core_schema.dict_schema())
        dump = core_schema.plain_serializer_function_ser_schema(
            _dump, info_arg=True, return_schema=listed
        )
        return core_schema.no_info_plain_validator_function(
            _validate, json_schema_input_schema=listed, serialization=dump
        )


def _validate(value: Any) -> TokenArray:
    try:
        return TokenArray.of(value)
    except (TypeError, OverflowError) as error:
        raise ValueError(f"this must be a list of Tokens with 32-bit ids ({error})") from None


def _dump(tokens: Sequence["Token"], info: core_schema.SerializationInfo[Any]) -> Any:
    empty = not (info.exclude_defaults or info.exclude_unset)
    return TokenArray.of(tokens).dump(nulls=empty and not info.exclude_none, empty=empty)


class Token(BaseModel):
    """One generated token. The texts of a generation's tokens join to its `raw_text`.

    So `text` is empty for the start of a split character, the EOS and a stop string.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    text: str
    id: int | None = None
    logprob: float | None = None
    top_logprobs: Annotated[Sequence["Token"], _AsArray()] = Field(
        default_factory=lambda: NO_TOKENS
    )


Tokens = Annotated[Sequence[Token], _AsArray()]
"""A field that takes any sequence of tokens, and holds a `TokenArray`."""
