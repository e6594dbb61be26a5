"""Workers carry out the tasks that controllers yield.

Each is imported when it is first used, since torch, openai and Ray take seconds to load.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from scaffold.workers.function import FunctionWorker
    from scaffold.workers.load import load_worker
    from scaffold.workers.local import LocalWorker
    from scaffold.workers.mcp_tools import MCPWorker
    from scaffold.workers.pool import WorkerPool
    from scaffold.workers.ray.worker import RayWorker
    from scaffold.workers.remote.worker import OpenAIWorker
    from scaffold.workers.reward.worker import LocalRewardWorker
    from scaffold.workers.vllm.worker import VllmWorker

__all__ = [
    "FunctionWorker",
    "LocalRewardWorker",
    "LocalWorker",
    "MCPWorker",
    "OpenAIWorker",
    "RayWorker",
    "VllmWorker",
    "WorkerPool",
    "load_worker",
]

_MODULES = {
    "FunctionWorker": "function",
    "LocalRewardWorker": "reward.worker",
    "LocalWorker": "local",
    "MCPWorker": "mcp_tools",
    "OpenAIWorker": "remote.worker",
    "RayWorker": "ray.worker",
    "VllmWorker": "vllm.worker",
    "WorkerPool": "pool",
    "load_worker": "load",
}

if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return list(__all__)
