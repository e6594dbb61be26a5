"""The share of a server's rate limit that OpenAIWorker uses when nobody has told it the limit."""

import argparse
import asyncio
import json
import logging
import math
import time
from collections.abc import Callable

from aiohttp import web

from scaffold import ScaffoldingLlm
from scaffold.controllers import Sample
from scaffold.workers import OpenAIWorker

# Given the time of a request, the seconds until it would be taken. 0 takes it.
Limit = Callable[[float], float]

HINTS: dict[str, Callable[[float], dict[str, str]]] = {
    "Retry-After": lambda wait: {"retry-after": str(math.ceil(wait))},
    "x-ratelimit-reset": lambda wait: {"x-ratelimit-reset-requests": f"{math.ceil(wait * 1e3)}ms"},
    "no hint": lambda wait: {},
}
_CHUNK = {"choices": [{"delta": {"content": "ok"}, "finish_reason": "stop"}]}


def token_bucket(count: int, seconds: float) -> Limit:
    full_at = -math.inf

    def limit(now: float) -> float:
        nonlocal full_at
        after = max(full_at, now) + seconds / count
        if (wait := after - now - seconds) > 1e-9:
            return wait
        full_at = after
        return 0

    return limit


def fixed_window(count: int, seconds: float) -> Limit:
    ends_at, taken = -math.inf, 0

    def limit(now: float) -> float:
        nonlocal ends_at, taken
        if now >= ends_at:
            ends_at, taken = (now // seconds + 1) * seconds, 0
        taken += 1
        return ends_at - now if taken > count else 0

    return limit


async def measure(kind: Callable[[int, float], Limit], hint: str, rate: int, calls: int) -> str:
    limit, refused = kind(rate, 1), 0

    async def answer(request: web.Request) -> web.Response:
        nonlocal refused
        await request.read()
        if wait := limit(time.monotonic()):
            refused += 1
            return web.json_response({"error": "Too many."}, status=429, headers=HINTS[hint](wait))
        await asyncio.sleep(0.05)
        return web.Response(
            text=f"data: {json.dumps(_CHUNK)}\n\n", content_type="text/event-stream"
        )

    def ask(url: str) -> tuple[int, float]:
        worker = OpenAIWorker("model", base_url=url, api_key="none", server="generic")
        with worker, ScaffoldingLlm(Sample(), worker) as llm:
            started = time.monotonic()
            results = llm.generate(["Hi"] * calls, progress=False)
            return sum(result.error is None for result in results), time.monotonic() - started

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    await (runner := web.AppRunner(app)).setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
        done, seconds = await asyncio.to_thread(
            ask, f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        )
    finally:
        await runner.cleanup()
    share = done / seconds / rate
    case = f"{kind.__name__:12} {hint:17}"
    return f"{case} {done} of {calls} succeed, at {share:.0%} of the limit, {refused} refusals"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=20, help="requests a second")
    parser.add_argument("--calls", type=int, default=1000)
    args = parser.parse_args()
    logging.getLogger("scaffold").setLevel(logging.ERROR)
    # The cases mostly wait, so they run side by side, each with a server of its own.
    cases = [(kind, hint) for kind in (token_bucket, fixed_window) for hint in HINTS]
    lines = await asyncio.gather(*(measure(*case, args.rate, args.calls) for case in cases))
    print("\n".join(lines))


if __name__ == "__main__":
    asyncio.run(main())
