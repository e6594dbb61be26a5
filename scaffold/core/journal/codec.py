"""When two tasks are the same, and how a result is stored. Both are part of the format."""

import functools
import hashlib
import json
from collections.abc import Sequence
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from scaffold.core.base.plain import NotJson, plain
from scaffold.core.contracts.request import TreePath
from scaffold.core.contracts.results import Generation, Reward, Score
from scaffold.core.contracts.tasks import GenerationTask, Task, deciding_fields, tag_name
from scaffold.core.contracts.tokens import Token, TokenArray
from scaffold.core.contracts.tools import json_schema_of, tool_schema
from scaffold.core.identity.watchers import own_copy
from scaffold.core.journal.columns import dump_tokens, load_tokens
from scaffold.core.journal.hashes import Hashes

_GROWING = frozenset({"prompt", "prefix", "response", "steps", "continuation"})


def digest(data: object) -> str:
    return hashlib.blake2b(json.dumps(data).encode(), digest_size=16).hexdigest()


def task_key(path: TreePath, task: Task[Any], fingerprint: str, hashes: Hashes | None) -> str:
    """A hash of all that decides a task's result. Raises `NotJson`.

    Unset fields are left out, so that a field added in a later release changes no key. Without
    `hashes` the key is that of version 1, which differs only for a task with a long field.
    """
    fields = deciding_fields(task)
    fields["worker_tag"] = tag_name(task.worker_tag)
    if isinstance(task, GenerationTask):
        if task.tools is not None:
            fields["tools"] = [tool_schema(tool) for tool in task.tools]
        if task.json_schema is not None:
            fields["json_schema"] = json_schema_of(task.json_schema)
        if task.stop_when is not None:
            fields["stop_when"] = True  # `cuts_alike` compares watchers.
    if hashes is not None:
        fields |= {name: hashes.condense(fields[name]) for name in _GROWING & fields.keys()}
    return digest([path, type(task).__name__, sorted(plain(fields).items()), str(fingerprint)])


def cuts_alike(task: GenerationTask, tokens: Sequence[Token], result: Generation) -> bool:
    """Whether the task's watcher ends these tokens just where the recorded one did."""
    watcher = own_copy(task.stop_when)
    cuts = (count for count, token in enumerate(tokens, 1) if watcher and watcher(token))
    return next(cuts, None) == (len(tokens) if result.finish_reason == "stop_when" else None)


def dump_result(task: Task[Any], result: Any) -> Any:
    """The result as data from which `load_result` makes its equal. Raises `NotJson`."""
    if type(result) in (Generation, Reward, Score) and type(result) is _result_type(type(task)):
        same_text = type(result) is Generation and result.raw_text == result.text
        apart = {"logprobs", "raw_text"} if same_text else {"logprobs"}
        fields = result.model_dump(exclude_defaults=True, exclude=apart)
        if (tokens := getattr(result, "logprobs", None)) is not None:
            fields["logprobs"] = dump_tokens(TokenArray.of(tokens))
        return fields
    data = plain(result)
    try:
        copied = load_result(task, json.loads(json.dumps(data)))
        if type(copied) is type(result) and copied == result:
            return data
    except (ValueError, PydanticUserError):
        pass
    raise NotJson(f"{type(result).__name__} as the result of a {type(task).__name__}")


def load_result(task: Task[Any], data: Any) -> Any:
    """Raises `ValueError` if the result's class no longer fits the data."""
    has_tokens = _result_type(type(task)) in (Generation, Score) and isinstance(data, dict)
    if has_tokens and data.get("logprobs") is not None:
        data = data | {"logprobs": load_tokens(data["logprobs"])}
    return _adapter(type(task)).validate_python(data)


@functools.lru_cache(maxsize=256)
def _adapter(task_type: type) -> TypeAdapter[Any]:
    return TypeAdapter(_result_type(task_type))


@functools.lru_cache(maxsize=256)
def _result_type(task_type: type) -> Any:
    """The `R` of `Task[R]`. A stored name never picks the class, so a journal runs no code."""
    for base in task_type.__mro__:
        generic = getattr(base, "__pydantic_generic_metadata__", {})
        if generic.get("origin") is Task:
            return generic["args"][0]
    return Any
