"""What an engine must offer to be timed. Nothing here imports torch: see `serve`."""

import os
import pkgutil
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from benchmarks.engine.workloads import Completion, Prompt, Workload, each_sample, search
from scaffold.core.base.channel import Channel


@dataclass(frozen=True)
class Setup:
    """What all contenders have in common."""

    model: str
    device: str
    dtype: str  # The peers'.
    threads: int
    scratch: Path
    asked_dtype: str | None = None  # Without one, LocalWorker and llama-server run at their best.
    llama_server: str | None = None
    llama_args: tuple[str, ...] = ()
    llama_cache: Path | None = None
    vllm_python: str | None = None
    vllm_options: dict[str, Any] = field(default_factory=dict)

    @property
    def llama_folder(self) -> Path:
        """Where this model's GGUF files and the flags from its trials are."""
        return (self.llama_cache or self.scratch) / self.model.strip("/").replace("/", "--")


class Widths(NamedTuple):
    """The bytes that a contender reads for one number, with its share of a quantised scale."""

    weight: float
    kv: float

    @classmethod
    def of(cls, dtype: str) -> Self:
        return cls(4, 4) if dtype == "float32" else cls(2, 2)


class Round(NamedTuple):
    tokens: int
    seconds: float
    first_token_seconds: float | None  # From the round's start; the median of the samples.
    prefilled_tokens: int | None


class Contender:
    """Made as `Subclass(setup, workload, **options)`, in a process of its own."""

    settings: str  # For the report, so that a reader can judge whether the run was fair.
    widths: Widths
    is_driver = False  # Then the engine is a child process, and this one's memory is not counted.

    def sample(self, prompts: list[Prompt]) -> list[Completion]:
        raise NotImplementedError

    def run(self, prompts: list[Prompt], steps: int) -> list[Completion]:
        return search(self.sample, prompts, steps)

    def prefilled_tokens(self) -> int | None:
        """How many prompt tokens it has computed so far, if it keeps count."""
        return None


class Entry(NamedTuple):
    target: str
    options: dict[str, Any]
    environment: dict[str, str]


def _entry(target: str, environment: dict[str, str] | None = None, **options: Any) -> Entry:
    return Entry(f"{__package__}.{target}", options, environment or {})


CONTENDERS = {
    "scaffold": _entry("ours:Scaffold"),
    "scaffold-int8": _entry("ours:Scaffold", quantization="int8"),
    "scaffold-static": _entry("ours:Scaffold", batching="static"),
    "scaffold-none": _entry("ours:Scaffold", batching="none"),
    "scaffold-process": _entry("ours:Scaffold", process=True),
    "scaffold-plain": _entry("ours:Scaffold", {"SCAFFOLD_KERNELS": "plain"}),
    "generate": _entry("peers.hugging_face:Generate"),
    "generate_batch": _entry("peers.hugging_face:GenerateBatch"),
    "llama-server": _entry("peers.llama_server:LlamaServer"),
    "llama-server-q8": _entry("peers.llama_server:LlamaServer", kind="Q8_0"),
    "vllm": _entry("peers.vllm_client:Vllm"),
}


def model_folder(model: str) -> str:
    """Where a model is on disk. A hub model's files are downloaded if they are not there yet."""
    from huggingface_hub import snapshot_download

    if os.path.isdir(model):
        return model
    return snapshot_download(
        model, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*"
    )


def serve(channel: Channel) -> None:
    """A contender's process: it loads, then times one round for each message."""
    entry, setup, workload = channel.receive()
    threads = str(setup.threads)  # Read as torch loads, and by any process that this one starts.
    os.environ.update(entry.environment, OMP_NUM_THREADS=threads, MKL_NUM_THREADS=threads)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    contender = pkgutil.resolve_name(entry.target)(setup, workload, **entry.options)
    channel.send((contender.settings, contender.widths, contender.is_driver))
    while True:
        channel.send(time_round(contender, workload, channel.receive()))


def time_round(contender: Contender, workload: Workload, prompts: list[Prompt]) -> Round:
    before = contender.prefilled_tokens()
    started = time.perf_counter()
    made = contender.run(prompts, workload.steps)
    seconds = time.perf_counter() - started
    after = contender.prefilled_tokens()

    asked = [prompt.new_tokens for prompt in each_sample(prompts)]
    lengths = [len(completion.tokens) for completion in made]
    if lengths != asked * workload.steps:
        raise RuntimeError(
            f"It made {sum(lengths):,} tokens in {len(lengths)} samples, which are not the "
            f"{sum(asked) * workload.steps:,} in {len(asked) * workload.steps} asked for."
        )
    waits = [at - started for _, at in made[: len(asked)] if at is not None]
    prefilled = None if before is None or after is None else after - before
    return Round(sum(lengths), seconds, statistics.median(waits) if waits else None, prefilled)
