"""A model on this machine, behind vLLM's engine."""

import os
import reprlib
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from scaffold.core.base.errors import ConfigError, check_count
from scaffold.core.contracts.tasks import check_sampling
from scaffold.core.contracts.worker import Worker
from scaffold.workers.engine.messages import EngineStats, plain_task
from scaffold.workers.vllm.fingerprint import fingerprint
from scaffold.workers.vllm.launch import check_options, configure


class VllmWorker(Worker):
    """Runs `GenerationTask`s and `ScoreTask`s on vLLM, with no server in between.

    The model is loaded at once. docs/vllm.md has the details.

    Args:
        model: A hub name or a folder.
        tokenizer: A name or a folder. By default the model's own.
        dtype: "float32", "bfloat16" or "float16". By default vLLM follows the checkpoint.
        quantization: One of vLLM's methods, such as "fp8". A quantised checkpoint needs none.
        defaults: Values for the fields that a `GenerationTask` leaves unset.
        tensor_parallel: Split the model over this many devices.
        engine_options: More arguments of vLLM's `AsyncEngineArgs`, such as `max_model_len`.
    """

    _stops_unstarted = True

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        dtype: Any = None,
        quantization: str | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        defaults: Mapping[str, Any] | None = None,
        tensor_parallel: int = 1,
        **engine_options: Any,
    ) -> None:
        self.defaults = check_sampling("defaults", defaults or {})
        check_count("tensor_parallel", tensor_parallel)
        check_options(engine_options)
        self._model_name = _name_of("model", model)
        options = {
            "model": self._model_name,
            "tokenizer": None if tokenizer is None else _name_of("tokenizer", tokenizer),
            "dtype": dtype or "auto",
            "quantization": quantization,
            "revision": revision,
            "trust_remote_code": trust_remote_code,
            "tensor_parallel_size": tensor_parallel,
            **engine_options,
        }
        setup = configure(options)

        from scaffold.workers.vllm.runner import Runner  # It imports vLLM.

        self._runner = Runner(setup)
        try:  # After the launch, which downloads the weights.
            self._given_fingerprint = fingerprint(setup, options)
        except BaseException:
            self.shutdown()
            raise

    def stats(self) -> EngineStats:
        """The counts so far. vLLM does not tell how many pages are held, so that one is 0."""
        return self._runner.stats

    async def stop(self) -> None:
        await self._runner.close()

    async def run_task(self, task: Any) -> Any:
        async with aclosing(self._run(task, stream=False)) as items:
            return await anext(items)

    async def stream_task(self, task: Any) -> AsyncGenerator[Any, None]:
        async with aclosing(self._run(task, stream=True)) as items:
            async for item in items:
                yield item

    def _run(self, task: Any, stream: bool) -> AsyncGenerator[Any, None]:
        return self._runner.run(plain_task(task, self.defaults, "VllmWorker"), stream)


def _name_of(argument: str, source: object) -> str:
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(
            f"vLLM loads from files, so {argument} must be a hub name or a folder, not "
            f"{reprlib.repr(source)}. Save it with save_pretrained, or use LocalWorker."
        )
    name: str = os.path.expanduser(source)
    if name.startswith((".", os.sep)) and not os.path.isdir(name):
        raise ConfigError(f"There is no folder {name!r}.")
    return name
