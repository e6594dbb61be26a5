"""The worker under test, driven through a real scheduler as a user would drive it."""

from functools import cached_property
from typing import Any, Self

from scaffold.core.contracts.controller import Steps
from scaffold.core.contracts.request import Request
from scaffold.core.contracts.results import Generation
from scaffold.core.contracts.tasks import GenerationTask
from scaffold.core.contracts.worker import Worker
from scaffold.core.llm import ScaffoldingLlm
from scaffold.core.scheduler.handle import ScaffoldingResult

TOKENS = 8
PROMPTS = (
    "Tell a long story about the sea.",
    "Explain how a bicycle works.",
    "List twenty animals.",
    "Describe a city at night.",
    "Write a letter to a friend.",
    "What happened next?",
)


def expect(condition: object, otherwise: str) -> None:
    """Not `assert`, which `python -O` would drop."""
    if not condition:
        raise AssertionError(otherwise)


def expect_equal(what: str, got: object, wanted: object) -> None:
    expect(got == wanted, f"{what}: got {got!r}, expected {wanted!r}")


def _relay(prompt: str, *, work: Any) -> Steps[Any]:
    return (yield work)


class Subject:
    def __init__(self, worker: Worker, timeout: float) -> None:
        self.worker = worker
        self._llm = ScaffoldingLlm(_relay, worker, timeout=timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._llm.shutdown()

    @cached_property
    def _reference(self) -> tuple[str, Generation]:
        # A random model may stop at once, or say one thing for ever. Neither would show a fault.
        for prompt in PROMPTS:
            result = self.run(GenerationTask(prompt=prompt, temperature=0, max_tokens=TOKENS))
            if result.finish_reason == "length" and len(set(result.raw_text)) >= 4:
                return prompt, result
        raise AssertionError(
            f"no prompt gave {TOKENS} tokens of varied text with finish_reason 'length'; "
            f"the last gave {result!r}"
        )

    @property
    def prompt(self) -> str:
        return self._reference[0]

    @property
    def greedy(self) -> Generation:
        """The result of `task()` as it is, with which the checks compare their own."""
        return self._reference[1]

    def task(self, **fields: Any) -> GenerationTask:
        usual: dict[str, Any] = {"prompt": self.prompt, "temperature": 0, "max_tokens": TOKENS}
        return GenerationTask(**usual | fields)

    def submit(self, work: Any, *, stream: bool = False) -> ScaffoldingResult:
        return self._llm.generate_async(Request("check", work=work), stream=stream)

    def run(self, work: Any) -> Any:
        return self.submit(work).output

    def generate(self, **fields: Any) -> Generation:
        result: Generation = self.run(self.task(**fields))
        return result

    def stream(self, **fields: Any) -> tuple[str, Generation]:
        """The text that was streamed, and the result."""
        handle = self.submit(self.task(**fields), stream=True)
        return "".join(chunk.text for chunk in handle), handle.output
