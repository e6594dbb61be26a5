"""Better answers from a language model by sampling, voting, scoring and searching."""

from scaffold.core.controller import Controller, ParallelProcess, Steps, run, run_parallel
from scaffold.core.errors import (
    BudgetExceeded,
    ConfigError,
    RequestCancelled,
    ScaffoldError,
    WorkerError,
)
from scaffold.core.handle import Chunk, ScaffoldingResult
from scaffold.core.llm import ScaffoldingLlm
from scaffold.core.request import Request
from scaffold.core.results import Generation, Reward, ScaffoldingOutput, Score, ToolCall, Usage
from scaffold.core.task_collections import TaskCollection, TokenCounter
from scaffold.core.tasks import (
    CallTask,
    GenerationTask,
    RewardTask,
    ScoreTask,
    Task,
    ToolCallTask,
    ToolListTask,
)
from scaffold.core.tokens import Token
from scaffold.core.trace import Trace
from scaffold.core.worker import Worker

__all__ = [
    "BudgetExceeded",
    "CallTask",
    "Chunk",
    "ConfigError",
    "Controller",
    "Generation",
    "GenerationTask",
    "ParallelProcess",
    "Request",
    "RequestCancelled",
    "Reward",
    "RewardTask",
    "ScaffoldError",
    "ScaffoldingLlm",
    "ScaffoldingOutput",
    "ScaffoldingResult",
    "Score",
    "ScoreTask",
    "Steps",
    "Task",
    "TaskCollection",
    "Token",
    "TokenCounter",
    "ToolCall",
    "ToolCallTask",
    "ToolListTask",
    "Trace",
    "Usage",
    "Worker",
    "WorkerError",
    "run",
    "run_parallel",
]
