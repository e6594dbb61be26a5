"""How model families mark their thoughts, and how a reply is split at those marks.

A reply is a thought between an opening and a closing mark, and then the answer. Some families also
put the answer between a header and a footer. A chat template or a prefix may have written the start
of all this already. What the splitter must know of that start is a short text, `opened`.

`<think>` and `</think>` also stand for any family's marks in a prefix or a stop string, since a
controller cannot know which model it will run on.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice

_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]|◁[^◁▷]+▷")


@dataclass(frozen=True)
class ThoughtMarks:
    """One family's marks.

    Attributes:
        headers: What may open the answer. The first is the usual one.
        footer: What ends the answer, before the EOS.
        turns: How the family's chat template ends a prompt after which a thought may begin.
    """

    opening: str
    closing: str
    headers: tuple[str, ...] = ()
    footer: str = ""
    turns: tuple[str, ...] = ()

    @property
    def header(self) -> str:
        return self.headers[0] if self.headers else ""

    @property
    def all(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opening, self.closing, *self.headers, self.footer)))

    @property
    def tags(self) -> list[str]:
        """The parts of the marks that a tokenizer may hold as special tokens."""
        return list(dict.fromkeys(_TAG.findall("".join(self.all))))

    def stops(self, stops: Iterable[str]) -> list[str]:
        """The stop strings, with this family's closing mark if they have `</think>`."""
        stops = list(stops)
        is_missing = THINK.closing in stops and self.closing not in stops
        return [*stops, self.closing] if is_missing else stops


THINK = ThoughtMarks("<think>", "</think>")  # DeepSeek, Qwen, GLM, Kimi K2, Nemotron and others.
MISTRAL = ThoughtMarks("[THINK]", "[/THINK]")
# gpt-oss ends its thought by starting another message, which holds the answer or a tool call.
HARMONY = ThoughtMarks(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    headers=(
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>final <|constrain|>JSON<|message|>",
        "<|channel|>commentary<|message|>",
    ),
    turns=("<|end|><|start|>assistant",),
)
THOUGHT_MARKS = (
    THINK,
    MISTRAL,
    HARMONY,
    # Gemma 4
    ThoughtMarks("<|channel>thought", "<channel|>", turns=("<|turn>model", "<tool_response|>")),
    # Seed-OSS
    ThoughtMarks("<seed:think>", "</seed:think>", turns=("<seed:bos>assistant",)),
    # MiniMax M3
    ThoughtMarks("<mm:think>", "</mm:think>"),
    # Apertus
    ThoughtMarks("<|inner_prefix|>", "<|inner_suffix|>", turns=("<|assistant_start|>",)),
    # Command A
    ThoughtMarks(
        "<|START_THINKING|>", "<|END_THINKING|>", ("<|START_RESPONSE|>",), "<|END_RESPONSE|>"
    ),
    # Kimi VL
    ThoughtMarks("◁think▷", "◁/think▷"),
    # Kimi K3
    ThoughtMarks(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        ("<|open|>response<|sep|>",),
        "<|close|>response<|sep|><|close|>message<|sep|>",
    ),
)

_BY_OPENING = {marks.opening: marks for marks in THOUGHT_MARKS}
_STARTS = {start: marks for marks in THOUGHT_MARKS for start in (marks.opening, *marks.headers)}
_FOOTERS = [marks.footer for marks in THOUGHT_MARKS if marks.footer]
# A mark counts at the start of a line or after a special token, not where a sentence quotes it.
_OPENING = re.compile(
    r"(?:^|(?<=[>\]])|(?<=>assistant))(?:" + "|".join(map(re.escape, _BY_OPENING)) + ")",
    re.MULTILINE,
)
_CLOSING = re.compile("|".join(re.escape(marks.closing) for marks in THOUGHT_MARKS))
_MOST_QUOTES = 32  # To judge one takes a pass over the reply.
_CALL = re.compile(r" to(?:=|\Z)")  # gpt-oss may name a call's recipient before its channel.


def marks_of(rendered: str) -> ThoughtMarks:
    """The marks of the model whose template wrote this prompt. `THINK`, if nothing tells.

    Give it a chat of your own making, since a user's message may quote another family's mark.
    """
    named = (marks for marks in THOUGHT_MARKS if marks.opening in rendered)
    return _marks_at_end(rendered) or next(named, THINK)


def marks_in(raw_text: str) -> ThoughtMarks | None:
    """The marks with which a reply opens its thought or, failing that, closes one."""
    start = raw_text.lstrip()
    opened = (marks for marks in THOUGHT_MARKS if start.startswith(marks.opening))
    closed = (marks for marks in THOUGHT_MARKS if marks.closing in raw_text)
    return next(opened, None) or next(closed, None)


def open_thought(text: str) -> str:
    """What the splitter must know of a text that a reply continues: "" if it ends in no thought.

    That is the thought's opening mark, and any start of a mark with which the text ends:
    `<think></thi`.
    """
    if matches := list(_OPENING.finditer(text)):
        marks, rest = _BY_OPENING[matches[-1].group()], text[matches[-1].end() :]
        if marks.closing not in rest:
            return marks.opening + begun(marks.closing, rest)
    return max((_tags_begun(start, text) for start in _STARTS), key=len)


def after_template(rendered: str, prefix: str, marks: ThoughtMarks = THINK) -> tuple[str, str]:
    """The mark of a thought that a chat template has opened, and the prefix as it should follow.

    The prefix gets the model's own marks, and the header that its answer needs. It loses a second
    opening mark, which it has if it is the `raw_text` of a reply that could not see the template.
    `marks` are the model's, for a template whose end does not show them.
    """
    marks, end = _marks_at_end(rendered) or marks, rendered.rstrip()
    # Only the start of the answer's turn can open a thought. A user may quote the mark.
    mark = marks.opening if end.endswith(marks.opening) else ""
    opening = next(filter(prefix.startswith, (marks.opening, THINK.opening)), "")
    if not mark and not opening:
        return "", _with_header(prefix, marks) if end.endswith(marks.closing) else prefix
    rest = prefix.removeprefix(opening)
    thought, closed, answer = rest.partition(
        marks.closing if marks.closing in rest else THINK.closing
    )
    if closed:
        rest = thought + marks.closing + _with_header(answer, marks)
    return mark, rest if mark else marks.opening + rest


def begun(mark: str, text: str) -> str:
    """The longest start of the mark, short of all of it, with which the text ends."""
    start = text.find(mark[0], max(0, len(text) - len(mark) + 1))
    while start >= 0 and not mark.startswith(text[start:]):
        start = text.find(mark[0], start + 1)
    return text[start:] if start >= 0 else ""


def split_thoughts(raw_text: str, opened: str = "") -> tuple[str | None, str]:
    """Split generated text into (reasoning, answer).

    `opened` is the `open_thought` of the prompt and the prefix. None of it is new reasoning.
    """
    if not opened and not _TAG.search(raw_text):
        return None, raw_text
    splitter = ThoughtSplitter(opened)
    reasoning, answer = map("".join, zip(splitter.push(raw_text), splitter.flush(), strict=True))
    return reasoning if splitter.has_thought else None, answer


def split_unopened(text: str) -> tuple[str | None, str]:
    """Split a reply whose thought, if it has one, a template opened where we could not see it.

    Only the closing mark shows such a thought. A reply that merely quotes the mark stays whole.
    """
    for match in islice(_CLOSING.finditer(text), _MOST_QUOTES):
        marks = next(each for each in THOUGHT_MARKS if each.closing == match.group())
        before, after = text[: match.start()], text[match.end() :]
        if marks.opening in before:
            break
        if not _is_quoted(before, after):
            return before.strip(), split_thoughts(marks.closing + after, marks.opening)[1]
    return None, text


class ThoughtSplitter:
    """Splits a reply that arrives in pieces, and holds back what may be a mark or space beside one.

    Attributes:
        has_thought: A thought has been opened, by the reply or before it.
        is_thinking: That thought has not been closed.
    """

    def __init__(self, opened: str = "") -> None:
        self.has_thought = self.is_thinking = False
        self._is_answering = False
        self._marks: ThoughtMarks | None = None
        self._held = opened
        self._old = len(opened)  # So much of what is held came with the prompt, and is not given.
        self._after_mark = False
        self._has_reasoned = self._is_new_thought = False
        self._advance()

    def push(self, text: str) -> tuple[str, str]:
        """Take more text, and return what is new of the reasoning and of the answer."""
        self._held += text
        reasoning = self._advance()
        if not self._is_answering:
            return reasoning, ""
        held = self._last_mark(_FOOTERS, begun) if "<" in self._held else ""
        return reasoning, self._take(len(self._held) - len(held))

    def flush(self) -> tuple[str, str]:
        """At the end of the reply, return what was held back for nothing."""
        if self._marks and self.is_thinking:
            mark = self._last_mark([self._marks.closing], _tags_begun)
            return self._think(self._held.removesuffix(mark)), ""
        mark = self._last_mark(_FOOTERS if self._is_answering else _STARTS, _tags_begun)
        return "", self._take(len(self._held) - len(mark))

    def _advance(self) -> str:
        """Read all the marks in what is held, and return the reasoning between them."""
        reasoning = ""
        while not self._is_answering:
            if self._marks and self.is_thinking:
                thought, closed, _ = self._held.partition(self._marks.closing)
                if not closed:
                    thought = thought.removesuffix(begun(self._marks.closing, thought))
                    return reasoning + self._think(thought)
                reasoning += self._think(thought)
                self._pass(self._marks.closing)
                self._is_new_thought = self._has_reasoned
                self.is_thinking, self._is_answering = False, not self._marks.headers
            elif not self._start():
                break
        return reasoning

    def _start(self) -> bool:
        """Find out whether a thought or the answer comes next. False if it is too soon to tell."""
        text = self._held.lstrip()
        starts = [start for start, marks in _STARTS.items() if self._marks in (None, marks)]
        if start := next(filter(text.startswith, starts), ""):
            self._marks = _STARTS[start]
            self._pass(start)
            self.is_thinking = start == self._marks.opening
            self.has_thought |= self.is_thinking
        elif any(start.startswith(text) for start in starts):
            return False
        self._is_answering = not self.is_thinking
        return True

    def _think(self, thought: str) -> str:
        text = self._take(len(thought.rstrip()))
        if text:
            text = "\n\n" * self._is_new_thought + text
            self._has_reasoned, self._is_new_thought = True, False
        return text

    def _pass(self, mark: str) -> None:
        self._take(self._held.index(mark) + len(mark))
        self._after_mark = True

    def _take(self, size: int) -> str:
        text, self._held = self._held[self._old : size], self._held[size:]
        self._old = max(0, self._old - size)
        if self._after_mark:
            text = text.lstrip()
            self._after_mark = not text
        return text

    def _last_mark(self, marks: Iterable[str], start_of: Callable[[str, str], str]) -> str:
        """The mark, or the start of one, with which the held text ends."""
        held = self._held
        return max(
            (mark if held.endswith(mark) else start_of(mark, held) for mark in marks), key=len
        )


def _marks_at_end(rendered: str) -> ThoughtMarks | None:
    end = rendered.rstrip()
    return next((marks for marks in THOUGHT_MARKS if end.endswith(marks.all + marks.turns)), None)


def _tags_begun(mark: str, text: str) -> str:
    """`begun`, if that is at least one whole tag, which no ordinary text ends with."""
    start = begun(mark, text)
    return start if _TAG.match(start) else ""


def _with_header(answer: str, marks: ThoughtMarks) -> str:
    if not marks.headers:
        return answer
    text = answer.lstrip()
    if _CALL.match(answer):
        return answer
    return marks.header + text if text and not text.startswith("<|") else text


def _is_quoted(before: str, after: str) -> bool:
    """Whether a mark between these two texts stands in code, in quotes or within a sentence."""
    line = before.rpartition("\n")[2]
    if (before.count("```") % 2 and "```" in after) or line.replace("```", "").count("`") % 2:
        return True
    if not line.strip():
        return False
    if re.match(r"[,.;:)\]]|[\"'`”](?!\w)", after) or re.search(
        r"[(\[“]\Z|(?<![\w.!?])[\"']\Z", line
    ):
        return True
    return line[-1].isspace() and line.rstrip()[-1] not in ".!?。"
