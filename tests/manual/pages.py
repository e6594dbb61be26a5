"""The manual's pages, taken apart into code blocks, commands, links and anchors."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]

_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.S | re.M)
_CODE_SPAN = re.compile(r"`([^`]+)`")


@dataclass(frozen=True)
class Block:
    """`file` is set if the sentence before the block ends as in "Given this `mine.py`:"."""

    code: str
    line: int
    file: str | None


class Page:
    def __init__(self, path):
        self.path = path
        self.text = path.read_text(encoding="utf-8")
        self.prose = _FENCE.sub("", self.text)

    def blocks(self, language):
        for found in _FENCE.finditer(self.text):
            if found[2] == language:
                before = self.text[: found.start(3)]
                named = re.search(r"`(\w+\.py)`:\s+```\w*\n\Z", before)
                yield Block(textwrap.dedent(found[3]), before.count("\n") + 1, named and named[1])

    def commands(self):
        """The words of each simple command in the `sh` blocks, less variables and redirections."""
        for block in self.blocks("sh"):
            for line in block.code.replace("\\\n", " ").splitlines():
                lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
                lexer.whitespace_split = True
                words, tokens = [], iter([*lexer, ";"])
                for token in tokens:
                    if token in (">", ">>", "<"):
                        next(tokens)
                    elif token in ("|", "||", "&", "&&", ";"):
                        if words:
                            yield words
                        words = []
                    elif words or not re.match(r"\w+=", token):
                        words.append(token)

    def code_spans(self):
        return [" ".join(span.split()) for span in _CODE_SPAN.findall(self.prose)]

    def links(self):
        targets = re.findall(r"\]\(([^)\s]+)\)", _CODE_SPAN.sub("code", self.prose))
        return [target for target in targets if "://" not in target]

    def anchors(self):
        """As GitHub makes them."""
        headings = re.findall(r"^#+ +(.+)$", self.prose, re.M)
        return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings}

    def __repr__(self):
        return self.path.relative_to(ROOT).as_posix()


PAGES = [Page(path) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]


def snippet(mark):
    """The manual's one Python block that holds `mark`."""
    [code] = [each.code for page in PAGES for each in page.blocks("python") if mark in each.code]
    return code
