"""The interface of TensorRT-LLM's scaffolding, on this library's scheduler and workers."""

from scaffold.trtllm.answers import (
    extract_answer_from_boxed,
    extract_answer_with_regex,
    get_digit_majority_vote_result,
)
from scaffold.trtllm.controller import Controller, ParallelProcess
from scaffold.trtllm.llm import ScaffoldingLlm
from scaffold.trtllm.native import (
    NativeGenerationController,
    NativeRewardController,
    PRMController,
)
from scaffold.trtllm.result import ScaffoldingResult
from scaffold.trtllm.task_collections import (
    GenerationTokenCounter,
    TaskCollection,
    with_task_collection,
)
from scaffold.trtllm.tasks import GenerationTask, RewardTask, ScaffoldingOutput, Task
from scaffold.trtllm.voting import BestOfNController, MajorityVoteController

__all__ = [
    "BestOfNController",
    "Controller",
    "GenerationTask",
    "GenerationTokenCounter",
    "MajorityVoteController",
    "NativeGenerationController",
    "NativeRewardController",
    "PRMController",
    "ParallelProcess",
    "RewardTask",
    "ScaffoldingLlm",
    "ScaffoldingOutput",
    "ScaffoldingResult",
    "Task",
    "TaskCollection",
    "extract_answer_from_boxed",
    "extract_answer_with_regex",
    "get_digit_majority_vote_result",
    "with_task_collection",
]
