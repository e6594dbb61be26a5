"""One call that picks between a local model and a server."""

from typing import Any

from scaffold.core.base.errors import ConfigError, check_count
from scaffold.core.contracts.worker import Worker


def load_worker(
    model: str, *, base_url: str | None = None, num_gpus: int | None = None, **options: Any
) -> Worker:
    """An `OpenAIWorker` if there is a URL, else a `LocalWorker` split over `num_gpus` GPUs.

    Other keyword arguments, such as `defaults`, go to the worker.
    """
    check_count("num_gpus", num_gpus, optional=True)
    if base_url:
        if num_gpus is not None:
            raise ConfigError(
                "num_gpus is for a local model, and base_url names a server. Drop one of them."
            )
        from scaffold.workers.remote.worker import OpenAIWorker

        return OpenAIWorker(model, base_url=base_url, **options)

    from scaffold.workers.local import LocalWorker

    if num_gpus is not None and num_gpus > 1:
        options["tensor_parallel"] = num_gpus
    return LocalWorker(model, **options)
