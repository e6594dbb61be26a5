"""Nested controllers in the style of TensorRT-LLM's scaffolding.

Only the imports and the line that makes the worker are particular to this library.
"""

import copy
from collections.abc import Iterator
from enum import Enum

from scaffold.trtllm import (
    Controller,
    GenerationTask,
    GenerationTokenCounter,
    MajorityVoteController,
    NativeGenerationController,
    ParallelProcess,
    ScaffoldingLlm,
    Task,
    extract_answer_from_boxed,
    get_digit_majority_vote_result,
    with_task_collection,
)
from scaffold.workers import LocalWorker

# `input_str` is sent as it is, so the program applies the chat template.
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


class ThinkThenAnswer(Controller):
    """Lets an inner controller work on the question, and then asks for the answer in a box."""

    class WorkerTag(Enum):
        ANSWER = "answer"

    def __init__(self, thinker: Controller) -> None:
        super().__init__()
        self.thinker = thinker

    def process(self, tasks: list[Task], **kwargs: object) -> Iterator:
        [task] = tasks
        thought = copy.deepcopy(task)
        yield from self.thinker.process([thought])

        lead_in = f"{thought.output_str}\nSo the answer is \\boxed{{"
        answer = GenerationTask.create_from_prompt(task.input_str + lead_in)
        answer.worker_tag = self.WorkerTag.ANSWER
        answer.max_tokens, answer.temperature, answer.stop = 6, 0.0, "}"
        yield [answer]

        task.output_str = f"{lead_in}{answer.output_str}}}"


@with_task_collection("tokens", GenerationTokenCounter)
class AskEachWay(Controller):
    """Puts the question to an inner controller in each wording, and keeps the common answer."""

    def __init__(self, solver: Controller, wordings: list[str]) -> None:
        super().__init__()
        self.solver = solver
        self.wordings = wordings

    def process(self, tasks: list[Task], **kwargs: object) -> Iterator:
        [task] = tasks
        prompts = [CHAT.format(wording.format(task.input_str)) for wording in self.wordings]
        asked = [GenerationTask.create_from_prompt(prompt) for prompt in prompts]
        yield ParallelProcess(
            [self.solver.clone() for _ in asked], [[each] for each in asked], [{} for _ in asked]
        )

        index, _ = get_digit_majority_vote_result([each.output_str for each in asked])
        task.result = asked[index].result


def main() -> None:
    worker = LocalWorker("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")

    thinker = NativeGenerationController(sampling_params={"max_tokens": 16, "temperature": 0.3})
    vote = MajorityVoteController(ThinkThenAnswer(thinker), default_sample_num=3)
    controller = AskEachWay(vote, ["What is {}?", "Work out {}."])
    workers = {
        NativeGenerationController.WorkerTag.GENERATION: worker,
        ThinkThenAnswer.WorkerTag.ANSWER: worker,
    }

    llm = ScaffoldingLlm(controller, workers)
    llm.enable_output_task_collection()
    result = llm.generate("2 + 3")
    tokens = result.task_collections["tokens"].generation_token_count
    print(result.outputs[0].text)
    print(f"Answer: {extract_answer_from_boxed(result.output.output_str)} ({tokens} tokens)")
    llm.shutdown(shutdown_workers=True)


if __name__ == "__main__":
    main()
