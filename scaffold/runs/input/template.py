"""The text of --template, in which `{name}` is a column and `{a.b}` a value inside one."""

import json
import re
from collections.abc import Callable
from typing import Any

from scaffold.core.base.errors import ConfigError

# `{{name}}` is the text `{name}`. LaTeX and JSON keep their braces.
_NAME = r"[^\W\d][\w -]*(?:\.[\w-]+)*"
_BRACES = re.compile(
    rf"\\[a-zA-Z]{{2,}}(?:\{{[^{{}}]*\}})+|\{{(?P<text>\{{{_NAME}\}})\}}|\{{(?P<field>{_NAME})\}}"
)


def fields_of(template: str) -> list[str]:
    fields = [found["field"] for found in _BRACES.finditer(template) if found["field"]]
    if not fields:
        raise ConfigError('The template names no column. Write one in braces: "Solve: {problem}".')
    return fields


def fill(template: str, place: str, value_of: Callable[[str], Any]) -> str:
    def replace(found: re.Match[str]) -> str:
        if found["field"] is None:
            return found["text"] or found[0]
        value = value_of(found["field"])
        if value is None:
            raise ConfigError(f"{place}: the template needs {found[0]}, which is missing.")
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    return _BRACES.sub(replace, template)
