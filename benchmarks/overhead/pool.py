"""Throughput of a pool of fixed-latency servers, beside that of one such server."""

import argparse
import statistics
import time

from benchmarks.overhead.client_server import servers
from scaffold import Generation, GenerationTask, ScaffoldingLlm, Steps
from scaffold.workers import OpenAIWorker, WorkerPool

SLOTS = 4  # The requests that one replica serves at a time. It queues the others.


def throughput(urls: list[str], samples: int, waves: int, as_pool: bool) -> float:
    """Samples a second, with the same work for each replica however many there are."""

    def draw(prompt: str) -> Steps[list[Generation]]:
        return (yield [GenerationTask(prompt=prompt)] * samples)

    replicas = [OpenAIWorker("model", base_url=url, api_key="none") for url in urls]
    worker = WorkerPool(replicas) if as_pool else replicas[0]
    prompts = [f"Question {number}" for number in range(len(urls) * SLOTS * waves // samples)]
    cap = len(urls) * max(2, 4 * SLOTS // samples)
    with worker, ScaffoldingLlm(draw, worker, max_parallel_requests=cap) as llm:
        llm.generate("Warm up")
        started = time.perf_counter()
        done = sum(len(result.output) for result in llm.generate(prompts, progress=False))
        return done / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--replicas", type=int, default=16)
    parser.add_argument("--latency", type=float, default=0.25, help="seconds")
    parser.add_argument("--waves", type=int, default=32, help="requests for each slot")
    args = parser.parse_args()
    with servers(args.replicas, args.latency, tokens=16, slots=SLOTS) as urls:
        for samples in (1, 8):
            rounds = [
                (
                    throughput(urls[:1], samples, args.waves, as_pool=False),
                    throughput(urls, samples, args.waves, as_pool=True),
                )
                for _ in range(args.rounds)
            ]
            one, many = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"{samples} sample(s) a prompt: one server {one:.1f}/s, pool {many:.1f}/s, "
                f"{many / one / args.replicas:.0%} of {args.replicas} times one"
            )


if __name__ == "__main__":
    main()
