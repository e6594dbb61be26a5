"""The small file beside an output that says which run wrote it."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt

from scaffold.core.base.errors import ConfigError
from scaffold.core.identity.walk import SECRET_NAME

_HASHED = "sha256:"
_URL_WITH_SECRET = re.compile(r"://[^\s/]*@|://\S*\?\S*=")


class Manifest(BaseModel):
    """Every later release must read this. So add only optional fields, and rename none.

    Attributes:
        settings: Everything but the input that decides the answers.
        columns: The name that each result column has in the output.
        checkpoints: What each server showed of its weights, by the model's name and address.
        seconds: Spent so far, over all attempts.
        complete: Every row is written, and none failed. In an evaluation no sample did either.
        output_sha256: None while a run writes, and after it was killed.
    """

    format: Literal["scaffold-run"] = "scaffold-run"
    version: int = 1
    settings: dict[str, Any]
    input: str
    input_rows: NonNegativeInt
    input_sha256: str
    columns: dict[str, str]
    checkpoints: dict[str, str] = Field(default_factory=dict)
    seconds: float = Field(default=0.0, ge=0, allow_inf_nan=False)
    complete: bool = False
    output_sha256: str | None = None

    @classmethod
    def read(cls, path: Path) -> Self | None:
        if not path.exists():
            return None
        fields = read_versioned(path, "scaffold-run")
        try:
            return cls.model_validate(fields)
        except ValueError:
            raise _damaged(path) from None

    def write(self, path: Path) -> None:
        write_json(path, self.model_dump(exclude=None if self.checkpoints else {"checkpoints"}))


def without_secrets(value: Any, name: str = "") -> Any:
    """Settings as JSON data, with a hash for each that may hold a key. It still shows a change."""
    if isinstance(value, str) and value.startswith(_HASHED):
        return value
    is_secret = isinstance(value, str) and (
        SECRET_NAME.fullmatch(name) or _URL_WITH_SECRET.search(value)
    )
    if is_secret or "extra_body" in name:
        return _HASHED + hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
    if isinstance(value, dict):
        return {key: without_secrets(item, key) for key, item in value.items()}
    return [without_secrets(item, name) for item in value] if isinstance(value, list) else value


def read_versioned(path: Path, format: str) -> dict[str, Any]:
    """One of our JSON files. Any other is refused, since the caller means to replace it."""
    try:
        fields = json.loads(path.read_bytes())
    except (RecursionError, ValueError):
        fields = None
    if not isinstance(fields, dict) or fields.get("format") != format:
        raise ConfigError(f"{path} exists, and scaffold did not write it. Choose another output.")
    if not isinstance(version := fields.get("version"), int) or version < 1:
        raise _damaged(path)
    if version > 1:
        raise ConfigError(f"{path} was written by a newer scaffold. Upgrade to use it.")
    return fields


def write_json(path: Path, fields: dict[str, Any]) -> None:
    """Replace the file whole, so that a crash leaves the old one or the new one."""
    draft = path.with_name(f"{path.name}.partial")
    with draft.open("w", encoding="ascii") as file:
        file.write(json.dumps(fields, indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _damaged(path: Path) -> ConfigError:
    return ConfigError(f"{path} is damaged. Choose another output.")
