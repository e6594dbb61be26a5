"""Client CPU per chat request: ScaffoldingLlm on OpenAIWorker, beside a plain AsyncOpenAI loop."""

import argparse
import asyncio
import gc
import statistics
import time
from collections import defaultdict

from openai import AsyncOpenAI

from benchmarks.overhead.client_server import servers
from scaffold import GenerationTask, ScaffoldingLlm, Steps
from scaffold.workers import OpenAIWorker

SAMPLING = {"temperature": 0.7, "max_tokens": 256}


def plain(url: str, prompts: list[str], in_flight: int, stream: bool) -> tuple[float, list[str]]:
    async def ask(client: AsyncOpenAI, slots: asyncio.Semaphore, prompt: str) -> str:
        body = {"model": "model", "messages": [{"role": "user", "content": prompt}], **SAMPLING}
        async with slots:
            if not stream:
                return (await client.chat.completions.create(**body)).choices[0].message.content
            chunks = await client.chat.completions.create(
                **body, stream=True, stream_options={"include_usage": True}
            )
            return "".join([c.choices[0].delta.content or "" async for c in chunks if c.choices])

    async def main() -> tuple[float, list[str]]:
        slots = asyncio.Semaphore(in_flight)
        async with AsyncOpenAI(base_url=url, api_key="none") as client:
            await ask(client, slots, "Warm up")
            started = time.process_time()
            texts = await asyncio.gather(*(ask(client, slots, prompt) for prompt in prompts))
            return time.process_time() - started, texts

    return asyncio.run(main())


def ours(url: str, prompts: list[str], in_flight: int, stream: bool) -> tuple[float, list[str]]:
    def sample(prompt: str) -> Steps[str]:
        return (yield GenerationTask(prompt=prompt, **SAMPLING)).text

    defaults = {} if stream else {"extra_body": {"stream": False}}
    worker = OpenAIWorker(
        "model", base_url=url, api_key="none", max_concurrency=in_flight, defaults=defaults
    )
    with worker, ScaffoldingLlm(sample, worker, max_parallel_requests=in_flight) as llm:
        llm.generate("Warm up")
        started = time.process_time()
        texts = [result.text for result in llm.generate(prompts, progress=False)]
        return time.process_time() - started, texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=1024)
    parser.add_argument("--tokens", type=int, default=16, help="chunks in a streamed reply")
    args = parser.parse_args()
    prompts = [f"Question {number}" for number in range(args.requests)]
    cases = [(in_flight, stream) for stream in (False, True) for in_flight in (32, 512)]
    costs = defaultdict(list)
    with servers(1, latency=0.05, tokens=args.tokens) as [url]:
        for case in cases * args.rounds:
            for contender in (plain, ours):
                gc.collect()
                seconds, texts = contender(url, prompts, *case)
                if texts != [" word" * args.tokens] * len(prompts):
                    raise RuntimeError(f"{contender.__name__} got a wrong answer.")
                costs[case, contender].append(seconds / len(prompts) * 1000)
    for case in cases:
        theirs, mine = (statistics.median(costs[case, each]) for each in (plain, ours))
        print(
            f"{'streamed' if case[1] else 'whole':8} {case[0]:3} in flight: "
            f"AsyncOpenAI {theirs:.2f} ms, scaffold {mine:.2f} ms, ratio {mine / theirs:.2f}"
        )


if __name__ == "__main__":
    main()
