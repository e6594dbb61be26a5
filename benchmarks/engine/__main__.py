"""Time the local engine and its peers on the same prompts, beside this machine's limit.

Every contender gets the same checkpoint, threads and token ids, ignores EOS and samples at
temperature 0.8 with no top-k, top-p or min-p. Each has a process of its own, suspended while
another runs. After a short warm-up they take turns, on new prompts each round so that no cache is
warm; on a GPU each runs all its rounds alone, since it takes most of the memory. Prefill is timed,
and a contender fails unless it makes exactly the tokens asked for. The others then go on, and the
exit status is 1.
"""

import argparse
import json
import shlex
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.engine.arguments import count, positive
from benchmarks.engine.contender import CONTENDERS, Setup
from benchmarks.engine.report import merge, overview, summarise, table
from benchmarks.engine.workloads import WORKLOADS, Workload
from scaffold import ConfigError

_WORKLOAD_HELP = "\n".join(
    f"  {name:17} {each}, on {each.shape or Path(each.model).name}"
    for name, each in WORKLOADS.items()
)
_EPILOG = f"""\
workloads:
{_WORKLOAD_HELP}

contenders:
  scaffold          LocalWorker's defaults (continuous batching), through llm.generate
  scaffold-int8     with quantization="int8"
  scaffold-static   with batching="static"
  scaffold-none     with batching="none"
  scaffold-process  with process=True
  scaffold-plain    without the tuned kernels (SCAFFOLD_KERNELS=plain)
  generate          transformers' generate; a round of samples takes minutes on a CPU
  generate_batch    transformers' continuous batching; likewise
  llama-server      llama.cpp on BF16 weights, or F16 on a CPU without bf16 instructions; it needs
                    --llama-server with llama-quantize beside it, the gguf package and a SmolLM2
  llama-server-q8   the same on Q8_0 weights
  vllm              vLLM's offline engine, in this Python or in --vllm-python

columns:
  tokens/s, range   output tokens a second: the median of the rounds, the slowest and the fastest
  we are            scaffold's median over this row's; for llama-server-q8, scaffold-int8's
  first token       from the start of a round, queueing included: the median over its samples
  peak memory       resident in the contender's processes, loading included; on a GPU, the device's
  limit             output tokens over the least time for one prefill pass, which computes shared
                    tokens once, and a pass for each decode step. A pass takes the larger of
                      (2 x weights x tokens + attention FLOPs) / measured FLOP/s
                      (bytes of the weights + bytes of the distinct KV) / measured bandwidth
                    Bytes are counted at the size in which the contender stores each number.
                    It assumes a dense model with full attention, too large for the CPU's caches.
"""


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.plot and not find_spec("matplotlib"):
        parser.error("--plot needs matplotlib. Install it, or draw later with --merge.")
    if args.llama_trial and not (args.llama_server and args.llama_cache):
        parser.error("--llama-trial needs --llama-server, and --llama-cache to keep its result.")
    for path in (args.json, args.plot):
        if path and not path.parent.is_dir():
            parser.error(f"There is no folder {path.parent}.")
    try:
        if args.llama_trial:
            _try_llama_flags(args)
            return 0
        parts = [json.loads(path.read_text()) for path in args.merge]
        report = merge(parts) if parts else _measure(args)
    except (ConfigError, OSError, json.JSONDecodeError) as error:
        parser.exit(2, f"error: {error}\n")
    print(f"\n{overview(report)}")
    _save(report, args.json)
    if args.plot:
        from benchmarks.engine.plot import draw

        draw(report, args.plot)
    rows = [row for each in report["workloads"].values() for row in each["contenders"].values()]
    return int(not args.merge and any("error" in row for row in rows))


def _save(report: dict[str, Any], path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(report, indent=2) + "\n")


def _setup(args: argparse.Namespace, scratch: str) -> Setup:
    """Everything but the model, which each workload names."""
    import torch  # Here, so that --help is quick.

    from scaffold.workers.shared.devices import pick_device, pick_dtype

    device = pick_device(args.device)
    return Setup(
        model="",
        device=str(device),
        dtype=str(pick_dtype(args.dtype, device)).removeprefix("torch."),
        threads=args.threads or torch.get_num_threads(),
        scratch=Path(scratch),
        asked_dtype=args.dtype,
        llama_server=args.llama_server,
        llama_args=tuple(args.llama_args),
        llama_cache=args.llama_cache,
        vllm_python=args.vllm_python,
        vllm_options=args.vllm_options,
    )


def _try_llama_flags(args: argparse.Namespace) -> None:
    from benchmarks.engine.models import plain_words
    from benchmarks.engine.peers.llama_trial import run_trial

    with tempfile.TemporaryDirectory() as scratch:
        for workload in (WORKLOADS[name] for name in args.workloads):
            setup = replace(_setup(args, scratch), model=args.model or workload.model)
            run_trial(setup, workload, plain_words(setup.model))


def _measure(args: argparse.Namespace) -> dict[str, Any]:
    import torch

    from benchmarks.engine.limit import limit, model_costs
    from benchmarks.engine.machine import measure_machine, versions
    from benchmarks.engine.models import plain_words, write_random_model
    from benchmarks.engine.race import race

    with tempfile.TemporaryDirectory() as scratch:
        usual = _setup(args, scratch)
        device, dtype = torch.device(usual.device), getattr(torch, usual.dtype)
        for name in args.workloads:
            if WORKLOADS[name].shape and device.type != "cuda" and not args.model:
                raise ConfigError(f"{name} needs a CUDA device, or a small --model.")
        torch.set_num_threads(usual.threads)
        machine = measure_machine(device, dtype)
        report: dict[str, Any] = {"device": usual.device, "dtype": usual.dtype}
        report |= {"threads": usual.threads, "versions": versions(), "workloads": {}}
        print(f"{machine.name}, {usual.dtype}, {usual.threads} threads")
        for name in dict.fromkeys(args.workloads):
            workload = WORKLOADS[name].scaled(args.scale)
            model = label = args.model or workload.model
            if workload.shape and not args.model:
                model = str(usual.scratch / workload.shape)
                write_random_model(workload.shape, Path(model), device, dtype)
                label = f"{workload.shape}'s shape with random weights"
            words = plain_words(model)
            rounds = [workload.draw(words, seed) for seed in range(args.rounds + 1)]
            names, skipped = _entrants(args, workload, usual.device)
            outcomes = race(names, replace(usual, model=model), workload, rounds, args.timeout)
            machine = measure_machine(device, dtype, machine)
            costs = model_costs(model)
            limits = {
                widths: limit(rounds[0], workload.steps, costs.stored_as(widths), machine)
                for widths in {each.widths for each in outcomes.values() if each.error is None}
            }
            report["machine"] = machine._asdict()
            report["workloads"][name] = result = {
                "shape": str(workload),
                "model": label,
                "rounds": args.rounds,
                "machine": machine._asdict(),
                "skipped": skipped,
                "contenders": summarise(outcomes, workload, limits),
            }
            rates = (
                f"{machine.flops / 1e9:,.0f} GFLOP/s, {machine.bytes_per_second / 1e9:,.1f} GB/s"
            )
            print(f"\n{table(name, result)}\n  limit: {rates}", flush=True)
            _save(report, args.json)  # Now, so that an interrupted run keeps what it has.
    return report


def _entrants(
    args: argparse.Namespace, workload: Workload, device: str
) -> tuple[list[str], dict[str, str]]:
    """Who runs, and why the others do not."""
    llamas, slow = ("llama-server", "llama-server-q8"), ("generate", "generate_batch")
    usual = ["scaffold", "scaffold-int8", *llamas, "vllm", *slow]
    reasons: dict[str, str] = {}
    if not args.contenders:
        if not args.llama_server:
            reasons |= dict.fromkeys(llamas, "no --llama-server was given")
        if not args.vllm_python and not find_spec("vllm"):
            reasons["vllm"] = "it is not installed, and no --vllm-python was given"
        if workload.shape or workload.name in ("one", "vote", "long"):
            why = "it would take minutes, or too much memory; name it in --contenders to run it"
            reasons |= dict.fromkeys(slow, why)
        if device != "cpu":
            reasons["scaffold-int8"] = "it is for CPUs"
    if workload.steps > 1:
        reasons["generate"] = "it keeps no cache from one step of a search to the next"
        why = "it drops its samples' KV, so a fair search must steer its slots"
        reasons |= dict.fromkeys(llamas, why)
    if workload.shape and not args.model:
        reasons |= dict.fromkeys(llamas, "only SmolLM2 models can be written for it")
    names = dict.fromkeys(args.contenders or usual)
    skipped = {name: reasons[name] for name in names if name in reasons}
    return [name for name in names if name not in skipped], skipped


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.engine",
        description=__doc__,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    names: dict[str, Any] = {"nargs": "+", "metavar": "NAME"}
    on_cpu = [name for name, workload in WORKLOADS.items() if not workload.shape]
    add(
        "--workloads",
        choices=WORKLOADS,
        default=on_cpu,
        help="default: all but those for a GPU",
        **names,
    )
    add("--contenders", choices=CONTENDERS, help="default: scaffold and the peers at hand", **names)
    add("--rounds", type=count, default=3, help="timed rounds after the warm-up (default: 3)")
    add("--model", help="default: each workload's own; those for a GPU have random weights")
    add("--device", help="default: CUDA, else MPS, else the CPU")
    add("--dtype", help="float32, bfloat16 or float16 (default: each contender's best)")
    add("--threads", type=count, help="default: torch's")
    add("--scale", type=positive, default=1, help="multiply every length; 0.1 for a quick check")
    add(
        "--timeout",
        type=positive,
        default=900,
        help="seconds to load or run a round (default: 900)",
    )
    add("--llama-server", metavar="PATH", help="a llama-server built with -DGGML_NATIVE=ON")
    add(
        "--llama-args",
        type=shlex.split,
        default=[],
        metavar="ARGS",
        help="more arguments for it, which override ours: --llama-args='-fa on'",
    )
    add(
        "--llama-cache",
        type=Path,
        metavar="FOLDER",
        help="keep GGUF files and the results of trials here, for later runs",
    )
    add(
        "--llama-trial",
        action="store_true",
        help="run no race: find llama-server's best flags, which later runs read from the cache",
    )
    add("--vllm-python", metavar="PATH", help="a Python that has vLLM (default: this one)")
    add(
        "--vllm-options",
        type=json.loads,
        default={},
        metavar="JSON",
        help='more arguments for vllm.LLM: {"enforce_eager": true}',
    )
    add("--json", type=Path, metavar="FILE", help="write every figure, the hardware and versions")
    add("--plot", type=Path, metavar="FILE", help="draw a .png or .svg (needs matplotlib)")
    add(
        "--merge",
        type=Path,
        nargs="+",
        default=[],
        metavar="JSON",
        help="measure nothing: make one table, --json and --plot from these runs' files",
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
