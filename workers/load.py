"""One call that picks between a local model and a server."""

from typing import Any

from scaffold.core.base.errors import ConfigError, check_count
from scaffold.core.contracts.worker import Worker


def load_worker(
    model: str,
    *,
    base_url: str | None = None,
    num_gpus: int | None = None,
    engine: str | None = None,
    **options: Any,
) -> Worker:
    """An `OpenAIWorker` if there is a URL, else a local model that is split over `num_gpus` GPUs.

    `engine` picks what runs a local model: "local" for `LocalWorker`, which is the default, or
    "vllm" for `VllmWorker`. Other keyword arguments, such as `defaults`, go to the worker.
    """
    check_count("num_gpus", num_gpus, optional=True)
    if engine not in (None, "local", "vllm"):
        raise ConfigError(f"engine must be 'local' or 'vllm', not {engine!r}.")
    if base_url:
        if num_gpus is not None or engine is not None:
            name = "num_gpus" if engine is None else "engine"
            raise ConfigError(
                f"{name} is for a local model, and base_url names a server. Drop one of them."
            )
        from scaffold.workers.remote.worker import OpenAIWorker

        return OpenAIWorker(model, base_url=base_url, **options)

    if num_gpus is not None and num_gpus > 1:
        options["tensor_parallel"] = num_gpus
    if engine == "vllm":
        from scaffold.workers.vllm.worker import VllmWorker

        return VllmWorker(model, **options)

    from scaffold.workers.local import LocalWorker

    return LocalWorker(model, **options)
