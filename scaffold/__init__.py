"""Better answers from a language model by sampling, voting, scoring and searching."""

from scaffold.core.base.errors import (
    BudgetExceeded,
    ConfigError,
    CostLimitReached,
    RequestCancelled,
    ScaffoldError,
    WorkerError,
)
from scaffold.core.contracts.controller import Controller, ParallelProcess, Steps, run, run_parallel
from scaffold.core.contracts.notes import note
from scaffold.core.contracts.request import Request
from scaffold.core.contracts.results import (
    Generation,
    Reward,
    ScaffoldingOutput,
    Score,
    ToolCall,
    Usage,
)
from scaffold.core.contracts.task_collections import TaskCollection, TokenCounter
from scaffold.core.contracts.tasks import (
    CallTask,
    GenerationTask,
    RewardTask,
    ScoreTask,
    Task,
    ToolCallTask,
    ToolListTask,
)
from scaffold.core.contracts.tokens import Token
from scaffold.core.contracts.worker import Worker
from scaffold.core.llm import ScaffoldingLlm
from scaffold.core.scheduler.cost import Prices
from scaffold.core.scheduler.handle import ScaffoldingResult
from scaffold.core.scheduler.state import Chunk
from scaffold.core.trace.tree import Trace

__all__ = [
    "BudgetExceeded",
    "CallTask",
    "Chunk",
    "ConfigError",
    "Controller",
    "CostLimitReached",
    "Generation",
    "GenerationTask",
    "ParallelProcess",
    "Prices",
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
    "note",
    "run",
    "run_parallel",
]
