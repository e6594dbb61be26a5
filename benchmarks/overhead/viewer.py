"""How long two large pages take in Chromium: to open, to filter, and to show a request."""

import argparse
import random
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from playwright.sync_api import Browser, sync_playwright

from scaffold import Generation, ScaffoldingLlm, Usage, Worker
from scaffold.controllers import MajorityVote
from scaffold.core.contracts.tokens import TokenArray
from scaffold.runs.view.page import write_page

_WORDS = [f" {number:03x}" for number in range(4096)]
_DRAWN = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
_VISIT = f"""async (hash) => {{
  const started = performance.now();
  history.pushState(null, "", hash);
  dispatchEvent(new Event("hashchange"));
  await {_DRAWN};
  return (performance.now() - started) / 1000;
}}"""
_STEPS = {
    "first search": "#q=0a1+0b",
    "next search": "#q=answer+is+2",
    "filter and sort": "#where.answer=1&sort=-tokens",
    "open a request": "#request=1",
}


class Writer(Worker):
    """Writes so many random words and an answer. A long reply is a thought, with its logprobs."""

    fingerprint = "writer"

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens

    async def run_task(self, task: Any) -> Generation:
        rng = random.Random(task.seed)
        words, answer = rng.choices(_WORDS, k=self._tokens), f" The answer is {rng.randrange(3)}."
        usage = Usage(prompt_tokens=40, completion_tokens=self._tokens)
        if self._tokens < 1000:
            return Generation(text="".join(words) + answer, usage=usage)
        tokens = TokenArray.from_rows([(word, None, -rng.random()) for word in words])
        return Generation(text=answer, reasoning="".join(words), logprobs=tokens, usage=usage)


def make_page(page: Path, requests: int, samples: int, tokens: int) -> float:
    """Run a vote on each request, and return the seconds that writing their page took."""
    journal, rng = page.with_suffix(".jsonl"), random.Random(0)
    prompts = ("".join(rng.choices(_WORDS, k=40)) for _ in range(requests))
    vote = MajorityVote(n=samples, early_stop=False)
    with ScaffoldingLlm(vote, Writer(tokens), seed=0, journal=journal) as llm:
        for result in llm.generate_iter(prompts, progress=False):
            result.result()
    started = time.perf_counter()
    write_page(journal, page)
    return time.perf_counter() - started


def measure(browser: Browser, page: Path) -> dict[str, float]:
    """Seconds until the browser has drawn each step. The first search comes at once."""
    with browser.new_page() as tab:
        started = time.perf_counter()
        tab.goto(page.as_uri(), timeout=0)
        tab.wait_for_selector("a.question")
        tab.evaluate(_DRAWN)
        seconds = {"open": time.perf_counter() - started}
        return seconds | {step: tab.evaluate(_VISIT, place) for step, place in _STEPS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--samples", type=int, default=4, help="in each of those requests")
    parser.add_argument("--rounds", type=int, default=3, help="the median is shown")
    args = parser.parse_args()
    cases = {
        f"{args.requests:,} votes of {args.samples}": (args.requests, args.samples, 100),
        "16 traces of 32,000 tokens": (1, 16, 32_000),
    }
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for number, (name, sizes) in enumerate(cases.items()):
            page = Path(folder, f"{number}.html")
            writing = make_page(page, *sizes)
            rounds = [measure(browser, page) for _ in range(args.rounds)]
            print(f"{name}: {page.stat().st_size / 1e6:.1f} MB, written in {writing:.1f} s")
            for step in rounds[0]:
                print(f"  {step:16} {median(each[step] for each in rounds):5.2f} s")


if __name__ == "__main__":
    main()
