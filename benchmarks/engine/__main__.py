"""Time the local engine and its peers on the same prompts, beside this machine's limit.

Every contender gets the same weights, dtype, threads and token ids, ignores EOS and samples at
temperature 0.8 with no top-k, top-p or min-p. Each has a process of its own, idle while another
runs. After a warm-up they take turns, on new prompts each round so that no cache is warm; on a
GPU each runs all its rounds alone, since it takes most of the memory. Prefill is timed, and a
contender fails unless it makes exactly the tokens asked for. The others then go on, and the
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
from benchmarks.engine.workloads import SMOL, WORKLOADS, Workload
from scaffold import ConfigError

_WORKLOAD_HELP = "\n".join(f"  {name:17} {workload}" for name, workload in WORKLOADS.items())
_EPILOG = f"""\
workloads:
{_WORKLOAD_HELP}

contenders:
  scaffold          LocalWorker's defaults (continuous batching), through llm.generate
  scaffold-static   with batching="static"
  scaffold-none     with batching="none"
  scaffold-process  with process=True
  scaffold-plain    without the tuned kernels (SCAFFOLD_KERNELS=plain)
  generate          transformers' generate; a round of samples takes minutes on a CPU
  generate_batch    transformers' continuous batching; likewise
  llama-server      llama.cpp; needs --llama-server, the gguf package and a SmolLM2 model
  vllm              vLLM's offline engine, where it is installed; this adapter has not been run

columns:
  tokens/s, range   output tokens a second: the median of the rounds, the slowest and the fastest
  scaffold is       scaffold's median over this row's
  first token       from the start of a round, queueing included: the median over its samples
  peak memory       resident in the contender's processes, loading included; on a GPU, the device's
  limit             output tokens over the least time for one prefill pass, which computes shared
                    tokens once, and a pass for each decode step. A pass takes the larger of
                      (2 x weights x tokens + attention FLOPs) / measured FLOP/s
                      (bytes of the weights + bytes of the distinct KV) / measured bandwidth
                    It assumes a dense model with full attention, too large for the CPU's caches.
"""


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.plot and not find_spec("matplotlib"):
        parser.error("--plot needs matplotlib. Install it, or draw later with --redraw.")
    if args.redraw and not args.plot:
        parser.error("--redraw needs --plot.")
    for path in (args.json, args.plot):
        if path and not path.parent.is_dir():
            parser.error(f"There is no folder {path.parent}.")
    try:
        report = json.loads(args.redraw.read_text()) if args.redraw else _measure(args)
    except (ConfigError, OSError, json.JSONDecodeError) as error:
        parser.exit(2, f"error: {error}\n")
    if args.plot:
        from benchmarks.engine.plot import draw

        draw(report, args.plot)
    rows = [row for each in report["workloads"].values() for row in each["contenders"].values()]
    return int(not args.redraw and any("error" in row for row in rows))


def _measure(args: argparse.Namespace) -> dict[str, Any]:
    import torch  # Here, so that --help is quick.

    from benchmarks.engine.limit import limit, model_costs
    from benchmarks.engine.machine import measure_machine, versions
    from benchmarks.engine.models import plain_words, write_random_model
    from benchmarks.engine.race import race
    from benchmarks.engine.report import summarise, table
    from scaffold.workers.shared.devices import pick_device, pick_dtype

    device = pick_device(args.device)
    dtype = pick_dtype(args.dtype, device)
    for name in args.workloads:
        if WORKLOADS[name].shape and device.type != "cuda" and not args.model:
            raise ConfigError(f"{name} needs a CUDA device, or a small --model.")
    threads = args.threads or torch.get_num_threads()
    torch.set_num_threads(threads)
    machine = measure_machine(device, dtype)
    precision = str(dtype).removeprefix("torch.")
    shared: dict[str, Any] = {"device": str(device), "dtype": precision, "threads": threads}
    report = shared | {"machine": machine._asdict(), "versions": versions()}
    report |= {"rounds": args.rounds, "workloads": {}}
    print(f"{machine.name}, {precision}, {threads} threads")
    with tempfile.TemporaryDirectory() as scratch:
        shared |= {"llama_server": args.llama_server, "llama_args": tuple(args.llama_args)}
        usual = Setup(args.model or SMOL, scratch=Path(scratch), **shared)
        for name in dict.fromkeys(args.workloads):
            workload, setup, label = WORKLOADS[name].scaled(args.scale), usual, usual.model
            if workload.shape and not args.model:
                folder = usual.scratch / workload.shape
                write_random_model(workload.shape, folder, device, dtype)
                setup = replace(usual, model=str(folder))
                label = f"{workload.shape}'s shape with random weights"
            words = plain_words(setup.model)
            rounds = [workload.draw(words, seed) for seed in range(args.rounds + 1)]
            names, skipped = _entrants(args, workload)
            outcomes = race(names, setup, workload, rounds, args.timeout)
            machine = measure_machine(device, dtype, machine)
            report["machine"] = machine._asdict()
            best = limit(rounds[0], workload.steps, model_costs(setup.model, dtype), machine)
            result = {"shape": str(workload), "model": label, "limit": best, "skipped": skipped}
            result["contenders"] = summarise(outcomes, workload, best)
            report["workloads"][name] = result
            rates = (
                f"{machine.flops / 1e9:,.0f} GFLOP/s, {machine.bytes_per_second / 1e9:,.1f} GB/s"
            )
            print(f"\n{table(name, result)}\n  limit: {rates}", flush=True)
            if args.json:  # After each workload, so that an interrupted run keeps what it has.
                args.json.write_text(json.dumps(report, indent=2) + "\n")
    return report


def _entrants(args: argparse.Namespace, workload: Workload) -> tuple[list[str], dict[str, str]]:
    """Who runs, and why the others do not."""
    usual = ["scaffold", "generate", "generate_batch", "llama-server", "vllm"]
    reasons = {}
    if not args.contenders:
        if not args.llama_server:
            reasons["llama-server"] = "no --llama-server was given"
        if not find_spec("vllm"):
            reasons["vllm"] = "it is not installed"
        if workload.shape:
            slow = "it would take minutes; name it in --contenders to run it"
            reasons |= {"generate": slow, "generate_batch": slow}
    if workload.steps > 1:
        reasons["generate"] = "it keeps no cache from one step of a search to the next"
        reasons["llama-server"] = "it drops its samples' KV, so a fair search must steer its slots"
    if workload.shape and not args.model:
        reasons["llama-server"] = "only SmolLM2 models can be written for it"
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
    add("--model", help=f"default: {SMOL}; for a GPU's workloads, a large random one")
    add("--device", help="default: CUDA, else MPS, else the CPU")
    add("--dtype", help="float32, bfloat16 or float16 (default: what the device does best)")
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
    add("--json", type=Path, metavar="FILE", help="write every figure, the hardware and versions")
    add("--plot", type=Path, metavar="FILE", help="draw a .png or .svg (needs matplotlib)")
    add("--redraw", type=Path, metavar="JSON", help="measure nothing: draw --plot from this file")
    return parser


if __name__ == "__main__":
    sys.exit(main())
