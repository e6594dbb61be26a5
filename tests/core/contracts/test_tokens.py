"""A result's tokens are kept as arrays, and behave as the list that they were made from."""

import copy
import json
import math
import pickle
import random

import pytest
from pydantic import ValidationError

from scaffold import Generation, Token


def random_tokens(pick, depth=1):
    return [
        Token(
            text=pick.choice(["", "a", "é🙂"]),
            id=pick.choice([None, 0, -1, 2**31 - 1]),
            logprob=pick.choice([None, 0.0, -0.1, -math.inf]),
            top_logprobs=random_tokens(pick, depth - 1) if depth and pick.random() < 0.6 else [],
        )
        for _ in range(pick.randrange(6))
    ]


def fields(tokens):
    return [(t.text, t.id, t.logprob, fields(t.top_logprobs)) for t in tokens]


def test_tokens_are_indexed_sliced_joined_compared_pickled_and_dumped():
    pick = random.Random(0)
    for _ in range(300):
        given, more = random_tokens(pick), random_tokens(pick)
        result = Generation(text="", logprobs=given)
        kept = result.logprobs
        assert (
            fields(kept) == fields(given) == fields(kept[n - len(kept)] for n in range(len(kept)))
        )
        assert (kept == given, given == kept, kept == more) == (True, True, given == more)
        cut = slice(*pick.choices([None, -2, 1, 3], k=2), pick.choice([None, None, 2, -1]))
        assert fields(kept[cut]) == fields(given[cut])
        assert kept[cut] == Generation(text="", logprobs=given[cut]).logprobs
        assert fields(kept + more) + fields(more + kept) == fields(given + more + more + given)
        assert pickle.loads(pickle.dumps(result)) == copy.deepcopy(result) == result
        for options in ({}, {"exclude_defaults": True}, {"exclude_none": True}):
            dumped = result.model_dump(**options)
            assert dumped["logprobs"] == [token.model_dump(**options) for token in given]
            assert Generation.model_validate(json.loads(json.dumps(dumped))) == result


def test_json_and_its_schema():
    result = Generation(text="a", logprobs=[Token(text="a", top_logprobs=[{"text": "b", "id": 1}])])
    assert Generation.model_validate_json(result.model_dump_json()) == result
    assert "array" in json.dumps(Generation.model_json_schema()["properties"]["logprobs"])


@pytest.mark.parametrize("wrong", [3, ["a"], [{"txt": "a"}], [Token(text="a", id=2**40)]])
def test_what_is_no_list_of_tokens_is_refused(wrong):
    with pytest.raises(ValidationError, match="logprobs"):
        Generation(text="", logprobs=wrong)
