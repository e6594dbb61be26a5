"""Runs the engine and the server under cancels and faults, and checks that nothing piles up.

Clients ask the server for samples, votes and JSON, streamed or not. Some leave early, and some send
nonsense. Python callers share the worker, and cancel, time out and run out of budget. The cache is
small, so sequences are evicted and preempted. Now and then a forward pass fails, runs out of memory
or returns NaN, and in the first quarter the weights are loaded again.

After each spell the load stops. Nothing may then be running or held, a client that leaves must stop
its generation, and a greedy answer must be what it was at the start. The exit status is 1 if not,
if an unexpected error is raised or logged, if more requests fail than are answered, or if memory,
threads, files or Python objects are higher in the last quarter than in the second.
"""

import argparse
import gc
import http.client
import json
import logging
import random
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any
from unittest.mock import patch

import psutil
import torch

from benchmarks.engine.workloads import SMOL
from scaffold import BudgetExceeded, RequestCancelled, ScaffoldingLlm, WorkerError
from scaffold.controllers import BeamSearch, MajorityVote, Sample, same_answer
from scaffold.server.exchange import answer
from scaffold.server.listener import Listener, bind
from scaffold.server.service import Limits, Service
from scaffold.workers import FunctionWorker, LocalWorker
from scaffold.workers.engine.model.paged import PagedModel
from scaffold.workers.engine.scheduling.batch import Batch
from scaffold.workers.engine.scheduling.batcher import Batcher
from scaffold.workers.engine.scheduling.sequence import Occupancy

CLIENTS, CALLERS = 6, 2
LONGEST = 500
INJECTED = ("injected", "not finite")
# How much a figure may grow before it counts as a leak. Idle threads of a pool come and go.
SLACK = {"memory_mb": 0.03, "objects": 0.01, "threads": 0.25, "files": 0.0}
JSON = {"Content-Type": "application/json"}
SCHEMA = {"type": "object", "properties": {"yes": {"type": "boolean"}}, "required": ["yes"]}


def prompt(rng: random.Random) -> str:
    """Many begin alike, and few come twice."""
    return "Add these up. " * rng.randrange(6) + " + ".join(map(str, rng.sample(range(999), 3)))


def ask_server(port: int, rng: random.Random) -> str:
    extras: list[dict[str, Any]] = [
        {},
        {"n": 3, "stop": ["e ", "\n"]},
        {"logprobs": True, "top_logprobs": 3, "frequency_penalty": 0.5},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": SCHEMA},
            }
        },
    ]
    body = {
        "model": rng.choice(["sample", "sample", "vote"]),
        "messages": [{"role": "user", "content": prompt(rng)}],
        "max_tokens": rng.randint(1, 48),
        "stream": rng.random() < 0.5,
    }
    data = json.dumps(body | rng.choice(extras)).encode()
    action = rng.choices(["stay", "leave", "nonsense"], [6, 3, 1])[0]
    if action == "nonsense":
        data = data[: rng.randrange(len(data))]
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST", "/v1/chat/completions", data, JSON)
        if action == "leave":
            time.sleep(rng.expovariate(10))
            return "left"
        response = connection.getresponse()
        text = response.read().decode()
    if response.status == 400 and action == "nonsense":
        return "refused"
    error = error_in(text)
    if response.status == 200 and not error:
        return "answered"
    if "The model failed." in error:  # The log has the cause, and must show an injected one.
        return "failed"
    raise RuntimeError(f"Unexpected reply {response.status}: {text[-300:]}")


def error_in(reply: str) -> str:
    """The message of a whole or streamed reply's error. An answer's JSON may have that key too."""
    parts = [part.removeprefix("data: ") for part in reply.split("\n\n")]
    bodies = [json.loads(part) for part in parts if part.startswith("{")]
    return "".join(body["error"]["message"] for body in bodies if "error" in body)


def call_library(worker: LocalWorker, rng: random.Random) -> str:
    method = rng.choice([MajorityVote(Sample(max_tokens=32), n=8), BeamSearch(n=4, max_steps=3)])
    limits: list[dict[str, Any]] = [{}, {"timeout": rng.uniform(0.01, 1)}, {"token_budget": 40}]
    with (
        FunctionWorker(lambda task: len(task.response)) as scorer,
        ScaffoldingLlm(method, {"generation": worker, "reward": scorer}) as llm,
    ):
        handle = llm.generate_async(prompt(rng), max_tokens=16, **rng.choice(limits))
        if rng.random() < 0.3:
            time.sleep(rng.expovariate(10))
            handle.cancel()
        try:
            handle.result()
        except (RequestCancelled, TimeoutError, BudgetExceeded):
            return "cut off"
        except WorkerError as error:
            if not any(sign in str(error) for sign in INJECTED):
                raise
            return "failed"
        return "answered"


@contextmanager
def faults(rate: float, seed: int, counts: Counter[str]) -> Iterator[None]:
    rng, forward, occupancy = random.Random(seed), PagedModel.__call__, Batcher.occupancy

    def faulty(model: PagedModel, batch: Batch) -> torch.Tensor:
        if rng.random() >= rate:
            return forward(model, batch)
        counts["faults"] += 1
        fault = rng.choice(["error", "memory", "NaN"])
        if fault == "memory" and len(batch.tokens) > 1:
            raise torch.OutOfMemoryError("A smaller step would fit, so no client should see this.")
        if fault == "NaN" and batch.outputs:
            logits = forward(model, batch)
            model.pools[0][batch.slot_mapping] = torch.nan
            return logits.fill_(torch.nan)
        raise RuntimeError("injected")

    def checked(batcher: Batcher) -> Occupancy:
        batcher.tree.check()  # After each step.
        return occupancy(batcher)

    with patch.object(PagedModel, "__call__", faulty), patch.object(Batcher, "occupancy", checked):
        yield


def spell(askers: list[Callable[[random.Random], str]], seconds: float, seed: int) -> Counter[str]:
    end = time.monotonic() + seconds

    def keep_asking(index: int) -> Counter[str]:
        rng, counts = random.Random(f"{seed} {index}"), Counter[str]()
        while time.monotonic() < end:
            counts[askers[index](rng)] += 1
        return counts

    with ThreadPoolExecutor(len(askers)) as pool:
        return sum(pool.map(keep_asking, range(len(askers))), Counter())


def come_to_rest(worker: LocalWorker) -> None:
    deadline = time.monotonic() + 120
    time.sleep(0.2)  # For the requests whose clients have just left.
    while (stats := worker.stats()).running or stats.waiting or stats.held_pages:
        if time.monotonic() > deadline:
            raise RuntimeError(f"The engine does not come to rest: {stats}")
        time.sleep(0.05)


def leaving_stops_the_work(worker: LocalWorker, port: int) -> bool:
    before = worker.stats().generated_tokens
    body = {"prompt": "a", "max_tokens": LONGEST, "ignore_eos": True}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), JSON)
        while worker.stats().generated_tokens == before:
            time.sleep(0.001)
    come_to_rest(worker)
    return worker.stats().generated_tokens - before < LONGEST


class UnexpectedLogs(logging.Handler):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__(logging.WARNING)
        self._counts = counts

    def emit(self, record: logging.LogRecord) -> None:
        if not any(sign in record.getMessage() for sign in INJECTED):
            self._counts["unexpected logs"] += 1
            print(self.format(record), file=sys.stderr)


def measure() -> dict[str, float]:
    gc.collect()
    process = psutil.Process()
    memory = process.memory_info()
    return {
        # Without mapped files, which the system may drop, and so hide a leak.
        "memory_mb": (memory.rss - getattr(memory, "shared", 0)) >> 20,
        "objects": len(gc.get_objects()),
        "threads": process.num_threads(),
        "files": process.num_fds(),
    }


def grown(history: list[dict[str, float]]) -> list[str]:
    """The first quarter is left out, since caches and pools fill then."""
    quarter = len(history) // 4
    leaks = []
    for name, slack in SLACK.items():
        early, late = (
            statistics.median(figures[name] for figures in part)
            for part in (history[quarter : 2 * quarter], history[-quarter:])
        )
        print(f"{name}: {early:,.0f} in the second quarter, {late:,.0f} in the last")
        if late > early * (1 + slack):
            leaks.append(name)
    return leaks


@contextmanager
def serving(worker: LocalWorker) -> Iterator[int]:
    methods = {"sample": Sample(), "vote": MajorityVote(n=4)}
    with ScaffoldingLlm(answer, worker) as llm, bind("127.0.0.1", 0) as sock:
        service = Service(llm, methods, Limits(2**20, 4, LONGEST, 256), engine_stats=worker.stats)
        listener = Listener(service, sock, api_key=None, drain_seconds=0)
        thread = threading.Thread(target=listener.listen)
        thread.start()
        try:
            yield sock.getsockname()[1]
        finally:
            listener.should_exit = True
            thread.join()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--spells", type=int, default=20, choices=range(4, 1000), metavar="N")
    parser.add_argument("--fault-rate", type=float, default=0.005, help="for each forward pass")
    args = parser.parse_args(argv)
    same_answer("x + 1", "1 + x")  # Starts the one child that votes use, whose pipes are no leak.
    counts, history = Counter[str](), []
    # In fp32, where an answer does not depend on what is cached.
    worker = LocalWorker(args.model, device="cpu", dtype="float32", kv_cache_tokens=1024)
    with (
        worker,
        patch.object(logging.root, "handlers", [UnexpectedLogs(counts)]),
        serving(worker) as port,
        ScaffoldingLlm(Sample(temperature=0), worker) as greedy,
    ):
        askers = [lambda rng: ask_server(port, rng)] * CLIENTS
        askers += [lambda rng: call_library(worker, rng)] * CALLERS
        canary = "Add these up. " * 5
        expected = greedy.generate(canary, max_tokens=16).text
        for index in range(args.spells):
            with faults(args.fault_rate, index, counts):
                counts += spell(askers, args.minutes * 60 / args.spells, index)
            come_to_rest(worker)
            # More than one try, since a tiny model can outrun the news on a busy machine.
            if not any(leaving_stops_the_work(worker, port) for _ in range(5)):
                raise RuntimeError("A client that leaves does not stop its generation.")
            history.append(measure())
            if (got := greedy.generate(canary, max_tokens=16).text) != expected:
                raise RuntimeError(f"The cache is spoilt: {got!r} is not {expected!r}.")
            print(history[-1], dict(counts), flush=True)
            if index < args.spells // 4 - 1:  # Later, a new runner would hide the old one's leaks.
                worker.update_weights()
        print(f"{worker.stats().generated_tokens:,} tokens")
    leaks = grown(history)
    print(f"Grew: {', '.join(leaks)}" if leaks else "All flat.")
    return int(bool(leaks or counts["unexpected logs"] or counts["failed"] > counts["answered"]))


if __name__ == "__main__":
    sys.exit(main())
