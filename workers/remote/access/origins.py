"""Which variables a command took from a `.env`, and which the shell had.

The record is itself a variable, so that it reaches every process that inherits the others.
"""

import json
import os
from collections.abc import Mapping
from typing import NamedTuple

_RECORD = "_SCAFFOLD_DOTENV"


class Origins(NamedTuple):
    shell: dict[str, str]
    file: dict[str, str]


def origins() -> Origins:
    """What the program itself has set since counts as the shell's."""
    shell = dict(os.environ)
    file, replaced = json.loads(shell.pop(_RECORD, "[{}, {}]"))
    for name, (before, after) in replaced.items():
        if shell.get(name) == after:
            shell[name] = before
    return Origins({name: value for name, value in shell.items() if value is not None}, file)


def adopt(file: Mapping[str, str], environment: Mapping[str, str]) -> None:
    """Make `environment` this process's own, and record what a `.env` had to do with it."""
    shell = origins().shell
    replaced = {
        name: (shell.get(name), environment.get(name))
        for name in {*shell, *environment}
        if shell.get(name) != environment.get(name)
    }
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update({**environment, _RECORD: json.dumps([file, replaced])})
