"""The journal's page, in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from scaffold import ConfigError, ParallelProcess, Request, ScaffoldingLlm
from scaffold.controllers import BestOfN, MajorityVote
from scaffold.runs.view.page import write_page
from scaffold.workers import FunctionWorker
from tests.core.helpers import Puppet, echo, run_one, say

HOSTILE = "</script><!--<script>document.title='x'</script><img src=a onerror=alert(1)>&amp;$x"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "<b>$run.jsonl"


@pytest.fixture
def show(browser, journal):
    """Opens the journal's page, which must fetch nothing and log no error."""
    page, fetched, errors = browser.new_page(offline=True), [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    out = journal.with_name("page.html")

    def show():
        write_page(journal, out)
        page.goto(out.as_uri())
        return page

    yield show
    page.close()
    assert (fetched, errors) == ([out.as_uri()], [])


def test_a_request_opens_to_its_votes_scores_and_tasks(journal, show):
    class Voter(Puppet):
        async def run_task(self, task):
            return await super().run_task(say(["7", "9@1", "7@2", "7@3", "hang"][len(self.tasks)]))

    run_one(MajorityVote(n=5), Voter(), "vote", journal=journal)
    run_one(BestOfN(n=2, scorer=lambda task: int(task.response)), Voter(), "best", journal=journal)
    page = show()
    vote, best = page.locator(".request").all()
    expect(page.locator(".scaffold-trace")).to_have_count(0)
    expect(vote.locator("summary > span").nth(2)).to_have_text("7")

    vote.locator("summary").click()
    expect(vote.locator(".bar")).to_have_text(["73", "91"])  # The answer, and then its count.
    expect(vote.locator(".bar.won span")).to_have_text("7")
    expect(vote.locator(".row.cancelled")).to_have_count(1)
    sample = vote.locator("details details", has_text="answer 9")
    expect(sample.locator(".text")).to_be_hidden()
    sample.locator("summary").click()
    expect(sample.locator(".text")).to_be_visible()
    expect(sample.locator(".facts")).to_contain_text("completion_tokens 1")

    best.locator("summary").click()
    expect(best.locator(".bar.won").last).to_have_text("99")


def test_text_stays_text(journal, show):
    def controller(prompt):
        branches = [say(prompt, stop=HOSTILE), say("fail" + HOSTILE)]
        yield ParallelProcess(branches, return_exceptions=True)
        return {HOSTILE: HOSTILE, "text": "\x1b[31mred\x00\ud800"}

    controller.__name__ = HOSTILE
    run_one(controller, prompt=HOSTILE, journal=journal)
    page = show()
    page.locator(".request > summary").click()
    expect(page.locator(".panels .text")).to_have_text([HOSTILE, "␛[31mred␀\ud800"])
    expect(page.locator(".detail .text.result")).to_have_text(HOSTILE)
    expect(page.locator(".detail .text.error")).to_contain_text(HOSTILE)
    expect(page.locator("main img, main script")).to_have_count(0)
    assert page.title() == page.inner_text("h1") == journal.name
    page.fill("#search", "&amp;$x")
    expect(page.locator("#count")).to_have_text("1 of 1 requests")


def test_search_filter_and_order_among_1000_requests(journal, show):
    prompts = [Request(f"question {n}", max_tokens=n) for n in range(1, 1000)] + ["fail"]

    def controller(prompt, **fields):
        yield say(prompt.replace("question", "Sample"), **fields)

    with ScaffoldingLlm(controller, Puppet(), journal=journal) as llm:
        llm.generate(prompts)
    page = show()
    shown = page.locator(".request > summary > :nth-child(2)")
    expect(page.locator("#totals dd")).to_have_text(["1,000", "1", "1,000", "0", "499,500"])
    expect(shown).to_have_count(100)
    page.click("#more")
    expect(shown.last).to_have_text("question 200")
    page.select_option("#sort", "tokens")
    expect(shown.first).to_have_text("question 999")
    page.fill("#search", "sample 777")
    expect(shown).to_have_text(["question 777"])
    page.fill("#search", "")
    page.select_option("#status", "failed")
    expect(shown).to_have_text(["fail"])


def test_retried_and_unfinished_requests_of_a_run_that_is_still_going(journal, show):
    def controller(prompt):
        yield ParallelProcess([echo("first")])
        return (yield say(prompt, worker_tag="second"))

    broken = {"generation": Puppet(), "second": FunctionWorker(lambda task: 1 / 0)}
    run_one(controller, broken, "retried", journal=journal)
    with ScaffoldingLlm(controller, dict.fromkeys(broken, Puppet()), journal=journal) as llm:
        next(iter(llm.generate_async("hang", stream=True)))
        llm.generate("retried")
        page = show()
    expect(page.locator(".request > summary > :nth-child(3)")).to_have_text(
        ["retried", "unfinished"]
    )
    for summary in page.locator(".request > summary").all():
        summary.click()
    expect(page.locator(".row", has_text="first")).to_contain_text(["replayed", "GenerationTask"])
    expect(page.locator(".row.running b")).to_have_text(["controller"])


def test_the_page_never_replaces_the_journal(journal, tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        write_page(journal, tmp_path / "page.html")
    assert list(tmp_path.iterdir()) == []
    run_one(echo, journal=journal)
    stored = journal.read_bytes()
    with pytest.raises(ConfigError, match="journal itself"):
        write_page(journal, journal)
    with pytest.raises(ConfigError, match="Cannot write the page"):
        write_page(journal, tmp_path / "absent" / "page.html")
    assert write_page(journal, tmp_path / "page.html") == 1
    assert journal.read_bytes() == stored
