"""One request in a notebook's output, as the page that `scaffold view` shows of it."""

import html
from collections.abc import Sequence
from typing import Any

from scaffold.core.base.plain import plain
from scaffold.core.contracts.results import Generation, Score
from scaffold.core.contracts.tokens import TokenArray
from scaffold.core.trace.html import PARTS, embed, frame
from scaffold.core.trace.notes import Notes
from scaffold.core.trace.shown import shown
from scaffold.core.trace.snapshot import snapshot
from scaffold.core.trace.span import Span

_ATTRIBUTES = (
    "title='Trace' sandbox='allow-scripts' "
    "style='width:100%;height:640px;resize:vertical;border:1px solid #8884;border-radius:8px'"
)


def notebook_html(spans: Sequence[Span], prompt: Any) -> str:
    """A frame, which keeps the page's script and styles apart from the notebook's."""
    nodes, notes, tokens = [], Notes(spans), {}
    for span in spans:
        nodes.append(node := snapshot(span, spans[0].started, prompt))
        if span.notes:
            node["notes"] = notes.of(span)
        if span.task and isinstance(span.result, Generation | Score) and span.result.logprobs:
            tokens[span.path] = TokenArray.of(span.result.logprobs)
    head, tail = frame(spans[0].name, PARTS / "notebook.js")
    page = head + embed("trace", shown(plain(prompt, lenient=True), nodes, tokens)) + tail
    source = html.escape(page.encode(errors="backslashreplace").decode(), quote=False)
    quoted = source.replace("'", "&#39;")  # The page has far fewer of these than double quotes.
    return f"<iframe {_ATTRIBUTES} srcdoc='{quoted}'></iframe>"
