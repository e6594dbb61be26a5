"""Worked examples, which go before every question."""

from scaffold.core.base.errors import ConfigError
from scaffold.runs.evaluation.answer_key import AnswerKey, is_worked
from scaffold.runs.input.chats import Prompt, as_text
from scaffold.runs.input.prompts import Prompts, Row

_WORKING = ("solution", "cot_content", "rationale", "explanation")


def add_shots(prompts: Prompts, examples: Prompts, count: int, column: str | None) -> None:
    """Put the examples before each prompt: as turns in a chat, and as text before text."""
    if len(examples) < count:
        raise ConfigError(f"--shots is {count}, but {examples.name} has {len(examples)} row(s).")
    key = AnswerKey(examples, column)
    shots = [(row.prompt, _reply(row, key, examples.header.among(_WORKING))) for row in examples]
    for row in prompts:
        if any(row.prompt == question for question, _ in shots):
            raise ConfigError(
                f"{row.place}: this question is also an example in {examples.name}, so the model "
                "would see its answer. Take the examples from another split."
            )

    def with_shots(row: Row) -> Prompt:
        if isinstance(row.prompt, str):
            worked = [f"Question: {as_text(each)}\nAnswer: {reply}\n\n" for each, reply in shots]
            return f"{''.join(worked)}Question: {row.prompt}\nAnswer:"
        turns = [turn for turn in row.prompt[:1] if turn["role"] == "system"]
        own = row.prompt[len(turns) :]
        for each, reply in shots:
            asked = [{"role": "user", "content": each}] if isinstance(each, str) else each
            turns += [turn for turn in asked if turn["role"] != "system"]
            turns.append({"role": "assistant", "content": reply})
        return turns + own

    prompts.rewrite(with_shots)


def _reply(row: Row, key: AnswerKey, working: list[str]) -> str:
    """The example's working if the file has it, and a final answer that a reader will find."""
    cells = [row.columns.get(name) for name in working if name != key.column]
    if row.choices is None and is_worked(key.cell(row)):
        cells.insert(0, key.cell(row))
    text = next((cell.strip() for cell in cells if isinstance(cell, str) and cell.strip()), "")
    if key.matches(row, key.reader(row)(text), text):
        return text
    return f"{text}\nThe answer is {key.expected(row)}.".lstrip()
