"""A worker of your own, with its own task type: look facts up, then answer from them.

Run this file, or hand the controller and the worker to a command:

    scaffold ask "When does the ferry leave?" --worker search=examples/custom_worker.py:notes \\
        --method examples/custom_worker.py:answer_from_notes
"""

import re

from pydantic import BaseModel

from scaffold import GenerationTask, ScaffoldingLlm, Steps, Task, Worker, run
from scaffold.workers import load_worker

NOTES = [
    "The lighthouse on Skarra was built in 1871.",
    "The ferry to Skarra leaves at seven every morning.",
    "The bakery by the harbour is closed on Mondays.",
]


class Passages(BaseModel):
    texts: list[str]


class SearchTask(Task[Passages]):
    """`worker_tag` names the worker, and the other fields are yours."""

    worker_tag: str = "search"
    query: str
    count: int = 1


class NotesWorker(Worker):
    """Ranks notes by the words that they share with the query."""

    def __init__(self, notes: list[str]) -> None:
        self._words = {note: words_of(note) for note in notes}

    async def run_task(self, task: SearchTask) -> Passages:
        # This runs on the scheduler's loop. Await anything slow, such as a database.
        query = words_of(task.query)
        ranked = sorted(self._words, key=lambda note: -len(query & self._words[note]))
        return Passages(texts=ranked[: task.count])

    @property
    def fingerprint(self) -> str:
        """With other notes, a journal must not replay old searches."""
        return repr(list(self._words))


def words_of(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def answer_from_notes(question: str) -> Steps[str]:
    found = yield from run(SearchTask(query=question))
    prompt = "\n".join([*found.texts, "", question])
    answer = yield from run(GenerationTask(prompt=prompt, temperature=0, max_tokens=24))
    return f"{answer.text}\nSource: {found.texts[0]}"


notes = NotesWorker(NOTES)


def main() -> None:
    with load_worker("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        workers = {"generation": model, "search": notes}
        with ScaffoldingLlm(answer_from_notes, workers) as llm:
            print(llm.generate("When was the lighthouse built?").text)


if __name__ == "__main__":
    main()
