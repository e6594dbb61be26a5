"""A web page that needs nothing else: its styles, its data as JSON, and one script.

The page's policy lets it load nothing, run no other script, and turn no string into markup.
"""

import base64
import hashlib
import html
import json
import re
from pathlib import Path
from typing import Any

from scaffold.core.base.plain import plain

PARTS = Path(__file__).with_name("page")

_IMPORT = re.compile(r'^import \{[^}]*\} from "(.+)";\n', re.MULTILINE)
_EXPORT = re.compile(r"^export ", re.MULTILINE)
_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{}'; base-uri 'none'; "
    "form-action 'none'; require-trusted-types-for 'script'"
)

_encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def frame(title: str, module: Path, *styles: Path) -> tuple[str, str]:
    """The page before and after its data. `module` is the script's entry point."""
    script = _joined(module.resolve(), set())
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    sheets = (PARTS / "base.css", PARTS / "request.css", *styles)
    head = (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY.format(digest)}">\n'
        f"<title>{html.escape(title)}</title>\n"
        f"<style>{''.join(sheet.read_text('utf-8') for sheet in sheets)}</style>\n"
        "<body>\n<noscript>This page needs JavaScript.</noscript>\n<div hidden>\n"
    )
    return head, f'</div>\n<script type="module">{script}</script>\n</html>\n'


def embed(name: str, data: Any) -> str:
    """An element from which the script's `stored(name)` reads the data."""
    try:
        text = _encoder.encode(data)
    except ValueError:  # A browser parses no `Infinity`.
        text = _encoder.encode(plain(data, lenient=True))
    text = text.replace("<", "\\u003c")  # So that nothing can end the element early.
    return f'<script id="data-{name}" type="application/json">{text}</script>\n'


def _joined(module: Path, seen: set[Path]) -> str:
    """A module after those that it imports. They come to share one scope, and so their names."""
    if module in seen:
        return ""
    seen.add(module)
    source = module.read_text("utf-8")
    imported = [_joined((module.parent / name).resolve(), seen) for name in _IMPORT.findall(source)]
    return "".join(imported) + _EXPORT.sub("", _IMPORT.sub("", source))
