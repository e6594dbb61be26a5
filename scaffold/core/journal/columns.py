"""Tokens as JSON data, column by column, with no object for each token."""

import math
import sys
from array import array
from base64 import b64decode, b64encode
from itertools import pairwise
from typing import Any

from scaffold.core.contracts.tokens import NO_ID, TokenArray


def dump_tokens(tokens: TokenArray) -> dict[str, Any]:
    places = {text: place for place, text in enumerate(dict.fromkeys(tokens.texts))}
    data: dict[str, Any] = {
        "texts": list(places),
        "picks": _pack(array("i", map(places.__getitem__, tokens.texts))),
    }
    if any(id != NO_ID for id in tokens.ids):
        data["ids"] = _pack(tokens.ids)
    if not all(map(math.isnan, tokens.logprobs)):
        data["logprobs"] = _pack(tokens.logprobs)
    if tokens.alternatives is not None:
        data["alternatives"] = dump_tokens(tokens.alternatives)
        data["bounds"] = _pack(array("i", tokens.bounds))
    return data


def load_tokens(data: Any) -> TokenArray:
    """From columns, or from the list of a version 1 line. Raises `ValueError` on damage."""
    try:
        return _from_columns(data) if isinstance(data, dict) else TokenArray.of(data)
    except (LookupError, TypeError, OverflowError) as error:
        raise ValueError("The tokens are damaged.") from error


def _from_columns(data: dict[str, Any]) -> TokenArray:
    distinct = list(map(sys.intern, data["texts"]))
    texts = list(map(distinct.__getitem__, _unpack("i", data["picks"])))
    count = len(texts)
    ids = _unpack("i", data["ids"]) if "ids" in data else array("i", [NO_ID]) * count
    logprobs = array("d", [math.nan]) * count
    if "logprobs" in data:
        logprobs = _unpack("d", data["logprobs"])
    if not len(ids) == len(logprobs) == count:
        raise ValueError("The columns differ in length.")
    if "alternatives" not in data:
        return TokenArray(texts, ids, logprobs)
    alternatives, bounds = _from_columns(data["alternatives"]), _unpack("i", data["bounds"])
    covers = (len(bounds), bounds[0], bounds[-1]) == (count + 1, 0, len(alternatives))
    if not covers or any(start > stop for start, stop in pairwise(bounds)):
        raise ValueError("The alternatives do not fit their tokens.")
    return TokenArray(texts, ids, logprobs, alternatives, bounds)


def _pack(numbers: "array[Any]") -> str:
    if sys.byteorder == "big":
        numbers = numbers[:]
        numbers.byteswap()
    return b64encode(numbers).decode()


def _unpack(kind: str, text: str) -> "array[Any]":
    numbers = array(kind, b64decode(text, validate=True))
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers
