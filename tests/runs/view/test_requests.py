"""What the page shows of one request, in a real browser."""

import math
import re
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from playwright.sync_api import expect

from scaffold import ConfigError, Generation, ParallelProcess, Request, Token, note
from scaffold.controllers import BeamSearch, BestOfN, MajorityVote, Sample, ToolUse
from scaffold.core.journal.file import JournalReader
from scaffold.runs.view.page import write_page
from scaffold.workers import LocalWorker
from tests.core.helpers import echo, run_one, say
from tests.models import SMOL
from tests.runs.view.pupil import Pupil, Reciter

TESTS = Path(__file__).parents[2]
HOSTILE = (
    "</script><!--<script>document.title='x'</script><img src=a onerror=alert(1)>&amp;$x"
    "<a href='javascript:alert(1)'>[link](http://localhost/) http://localhost/"
)
PICTURED = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n\r"}
OPEN_ALL = """async () => {
  for (let shut; (shut = document.querySelectorAll('.request details:not([open])')).length;) {
    for (const details of shut) details.unfold();
    for (const more of document.querySelectorAll('.request :is(.gap, .more)')) more.click();
  }
  for (const more of document.querySelectorAll('.said .gap')) more.click();
  return document.querySelector('.request').textContent;
}"""
READ_ALL = f"""async () => {{
  const links = (query) => [...document.querySelectorAll(query)].map((link) => link.hash);
  const visit = (hash) => {{
    history.pushState(null, '', hash);
    dispatchEvent(new Event('hashchange'));
  }};
  const texts = [];
  for (const run of links('.tabs a[href*="run="]')) {{
    visit(run);
    for (const request of links('a.question')) {{
      visit(request);
      texts.push(await ({OPEN_ALL})());
    }}
  }}
  return texts;
}}"""


def weather(city: str) -> str:
    """The weather in a city."""
    if city == "Atlantis":
        raise ValueError("no such city")
    return "It is mild, with a light wind from the west and no rain before night."


def same_run(journal, name, is_stored):
    """The journal, or that of the same run by the first release, which took no notes."""
    return Path(__file__).with_name("fixtures") / f"{name}-1.jsonl" if is_stored else journal


with_and_without_notes = pytest.mark.parametrize("is_stored", [False, True])


@with_and_without_notes
def test_a_vote_shows_its_own_tally_and_its_samples(journal, show, is_stored):
    answers = ["6", "5", "6", "5.0", "10/2"]
    worker = Reciter(*(f"The answer is {each}." for each in answers), "I give up.", OSError("lost"))
    run_one(MajorityVote(n=7, early_stop=False), worker, journal=journal)
    page = show(same_run(journal, "vote", is_stored), "request=1")
    expect(page.locator(".group .names")).to_have_text(["5also 5.0, 10/2chosen", "6"])
    expect(page.locator(".group .size")).to_have_text(["3 votes", "2 votes"])
    bars = [bar.bounding_box()["width"] for bar in page.locator(".group .meter i").all()]
    assert bars[0] / bars[1] == pytest.approx(3 / 2, rel=0.01)
    expect(page.locator(".sample .answer")).to_have_text(answers)
    expect(page.locator(".sample", has_text="no vote")).to_contain_text("I give up.")
    page.get_by_label("Open sample 4").click()
    expect(page.locator(".sample[open] .said")).to_have_text("The answer is 5.0.")

    page.locator(".tasks > summary").click()
    expect(page.locator(".task .what > b")).to_have_text(["Generation"] * 7)
    assert not re.search("until|CallTask|Tally|Check", page.inner_text(".request"))
    page.get_by_role("button", name="internal call").click()
    expect(page.locator(".task .what > b").nth(7)).to_have_text("first_match")


def test_a_weighted_vote_shows_weights_and_best_of_n_ranks_its_samples(journal, show):
    scores = {"1": 0.25, "2": 0.625, "1.0": 0.5}
    for weighted in (False, True):
        method = BestOfN(n=3, scorer=lambda task: scores[task.response], weighted=weighted)
        run_one(method, Reciter(*scores), f"weighted: {weighted}", journal=journal)
    page = show(journal, "request=1")
    expect(page.locator(".sample .score")).to_contain_text(["0.625", "0.5", "0.25"])
    expect(page.locator(".sample").first).to_contain_text("chosen")
    page.keyboard.press("j")
    weights = ["weight 0.75, 2 votes", "weight 0.625, 1 vote"]
    expect(page.locator(".group .size")).to_have_text(weights)


@with_and_without_notes
def test_a_beam_search_shows_what_was_kept_and_the_way_to_the_winner(journal, show, is_stored):
    rewards = {"a": 0.1, "b": 0.9, "c": 0.5, "d": 0.2, "w": 0.3, "x": 0.8, "y": 0.4, "z": 0.6}
    worker = Reciter(*(f"{step}\n\n" for step in "abcd"), *"wxyz")
    search = BeamSearch(n=4, m=2, scorer=lambda task: rewards[task.steps[-1]])
    assert run_one(search, worker, journal=journal).text == "c\n\nx"
    page = show(same_run(journal, "beam", is_stored), "request=1")
    expect(page.locator(".map .step.won")).to_have_text(["0.50", "0.80"])
    expect(page.locator(".map .step.kept")).to_have_text(["0.90", "0.40", "0.30", "0.60"])
    expect(page.locator(".map .step.dropped")).to_have_text(["0.20", "0.10"])
    expect(page.locator(".level .sample.won .grow")).to_have_text(["c", "x"])
    page.locator(".map .step", has_text="0.40").click()
    opened = page.locator(".level .sample[open]")
    expect(opened.locator("p")).to_have_text("After: b")
    expect(opened.locator(".said")).to_have_text("y")


@with_and_without_notes
def test_a_tool_loop_reads_as_a_conversation(journal, show, is_stored):
    calls = [("weather", {"city": city}) for city in ("Atlantis", "Oslo")]
    run_one(ToolUse(tools=[weather]), Reciter(*calls, "Mild."), "Weather?", journal=journal)
    turns = show(same_run(journal, "tools", is_stored), "request=1").locator(".note .turn")
    speakers = ["user", "assistant", "toolweatherfailed", "assistant", "toolweather", "assistant"]
    expect(turns.locator(".speaker")).to_have_text(speakers)
    texts = ["Weather?", "Atlantis", "no such city", "Oslo", weather("Oslo"), "Mild."]
    expect(turns.locator(".said")).to_contain_text(texts)


def test_a_users_own_method_gets_the_same_views(journal, show):
    def method(prompt):
        drafts = yield [say(text) for text in ("red", "blue", "red")]
        for index, draft in enumerate(drafts):
            note("Lengths", draft=index, letters=len(draft.text))
        votes = Counter(draft.text for draft in drafts)
        note("Colours", tally=votes, chosen="red", margin=1)
        note("Longest", samples=drafts, chosen=drafts[1])
        note(
            "Plan", tree=[{"text": "mix"}, {"parent": 0, "text": "paint"}, {"parent": 0}], chosen=1
        )
        note("Odd", tree=[{"parent": 0}], tally="none", samples=[1], messages=[None])
        return "red"

    run_one(method, journal=journal)
    lengths, colours, longest, plan, odd = show(journal, "request=1").locator(".note").all()
    expect(lengths.locator("tr")).to_have_text(["draftletters", "03", "14", "23"])
    expect(colours.locator(".group")).to_have_text(["redchosen2 votes", "blue1 vote"])
    expect(colours.locator(".facts")).to_have_text("margin1")
    expect(longest.locator(".sample", has_text="chosen")).to_contain_text("blue")
    expect(plan.locator(".sample.won .grow")).to_have_text(["mix", "paint"])
    expect(odd.locator("dd")).to_have_text(['[{"parent":0}]', "none", "[1]", "[null]"])


def test_the_rounds_before_a_decision_are_folded(journal, show):
    def method(prompt):
        for text in ("first", "second", "third"):
            note("Round", samples=[(yield say(text))])

    run_one(method, journal=journal)
    page = show(journal, "request=1")
    expect(page.locator(".sample .grow")).to_have_text(["third"])
    page.get_by_text("2 of 3").click()
    expect(page.locator(".sample .grow")).to_have_text(["second", "third"])


def test_a_sample_of_a_nested_method_opens_to_its_own_decision(journal, show):
    workers = {"generation": Pupil(), "reward": Pupil()}
    run_one(MajorityVote(BeamSearch(n=2, m=2), n=2), workers, "1 + 2", journal=journal, seed=0)
    page = show(journal, "request=1")
    page.locator(".sample > summary").first.click()
    expect(page.locator(".sample .map .step.won")).to_have_count(3)


def test_a_long_trace_has_folded_thoughts_and_a_confidence_curve(journal, show):
    words = ["🙂", *(f" w{n}" for n in range(1, 4000))]
    chances = [0.1 if 3000 <= n < 3020 else 0.9 for n in range(4000)]
    tokens = [Token(text=w, logprob=math.log(p)) for w, p in zip(words, chances, strict=True)]
    long = Generation(text="7", reasoning="".join(words), logprobs=tokens)
    run_one(Sample(), Reciter(long), journal=journal)
    output = show(journal, "request=1").locator(".output")
    expect(output.locator(".said")).to_have_text(["7"])
    expect(output.locator("figcaption span")).to_have_text("Tokens 3,001 to 3,020 of 4,000: 10%")
    assert output.locator("mark").text_content() == "".join(words[3000:3020])
    output.get_by_role("slider").press("ArrowRight")
    expect(output.locator("figcaption span")).to_have_text("Tokens 3,021 to 3,040 of 4,000: 90%")
    output.get_by_text("Thoughts").click()
    expect(output.locator(".thoughts")).not_to_contain_text("w2000 ")
    output.get_by_role("button", name="more characters").click()
    expect(output.locator(".thoughts .said")).to_have_text(long.reasoning)


def test_text_that_a_task_shares_with_an_earlier_one_is_shown_once(journal, show):
    def method(prompt):
        for end in ("one", "one two", "one three"):
            yield say("shared " * 20 + end)

    run_one(method, Reciter(*"abc"), journal=journal)
    page = show(journal, "request=1")
    for summary in page.locator(".task > summary").all():
        summary.click()
    given = page.locator(".given > .said")
    expect(given).to_have_text(["shared " * 20 + "one", "two", "hree"])
    page.get_by_text("Starts with 145 characters").click()
    expect(page.locator(".shared .said")).to_have_text("shared " * 20 + "one t")


def test_a_replayed_task_keeps_the_start_that_it_shared_with_a_task_of_another_run(journal, show):
    def method(prompt, first):
        yield say(first * 20 + "one")
        yield say("shared " * 20 + "two")

    for first in ("shared ", "unlike "):
        run_one(method, prompt=Request("q", first=first), journal=journal)
    page = show(journal, "request=1")
    page.locator(".task > summary", has_text="replayed").click()
    expect(page.locator(".given")).to_have_text("Its prompt" + "shared " * 20 + "two")


def test_a_real_models_vote_in_a_notebook(page, tmp_path):
    method = MajorityVote(Sample(max_tokens=6, logprobs=0), n=2, extract=len, early_stop=False)
    result = run_one(method, LocalWorker(SMOL), "Name a colour.", seed=0)
    (tmp_path / "cell.html").write_text(f"<meta charset=utf-8>{result._repr_html_()}")
    page.goto((tmp_path / "cell.html").as_uri())
    frame = page.frame_locator("iframe")
    expect(frame.locator(".sample")).to_have_count(2)
    expect(frame.locator(".output .said")).to_have_text(result.text)
    least = min(token.logprob for token in result.output.generation.logprobs)
    expect(frame.locator("figcaption span")).to_contain_text(f": {100 * math.exp(least):.0f}%")


def test_text_stays_text(journal, page, show):
    def controller(prompt):
        branches = [say(prompt, stop=HOSTILE), say("fail" + HOSTILE)]
        samples = yield ParallelProcess(branches, return_exceptions=True)
        call = {"function": {"name": HOSTILE, "arguments": HOSTILE}}
        picture = {"type": "image_url", "image_url": {"url": "http://localhost/a.png"}}
        chat = [{"role": HOSTILE, "content": [picture], "tool_calls": [call]}]
        note(HOSTILE, tally={HOSTILE: 1}, samples=samples, messages=chat, __proto__=HOSTILE)
        note(HOSTILE, tree=[{"text": HOSTILE, "score": HOSTILE}], **{HOSTILE: {"$text": 1}})
        return {HOSTILE: HOSTILE, "answer": HOSTILE, "text": "\x1b[31mred\x00\ud800"}

    controller.__name__ = HOSTILE
    result = run_one(controller, prompt=HOSTILE, journal=journal)
    show(journal, "request=1&q=%26amp;$x")
    assert page.evaluate(OPEN_ALL).count(HOSTILE) >= 12
    expect(page.locator(".output .said")).to_have_text("␛[31mred␀\ud800")
    expect(page.locator("img, main script, a:not([href^='#'])")).to_have_count(0)
    expect(page.locator("h1")).to_have_text(f"{HOSTILE} {journal.name}")
    expect(page.get_by_role("status")).to_have_text("1 of 1 request")
    assert page.title() == f"Request 1 · {journal.name}"

    journal.with_name("cell.html").write_text(f"<meta charset=utf-8>{result._repr_html_()}")
    page.goto(journal.with_name("cell.html").as_uri())
    expect(page.frame_locator("iframe").locator(".prompt .said")).to_have_text(HOSTILE)
    expect(page.locator("body > *")).to_have_count(1)


def stored_texts(path):
    """The prompts, and what tasks returned or raised in attempts that succeeded."""
    with closing(JournalReader(path)) as reader:
        records = [record for key in reader.requests() for record in reader.records(key)]
    trees = [
        r["nodes"] for r in records if r["type"] == "end" and r["nodes"][0]["status"] == "done"
    ]
    used = {(node.get("attempt"), *node["path"]) for nodes in trees for node in nodes}
    for record in records:
        result = record.get("result")
        if record["type"] == "start" and isinstance(record["prompt"], str):
            yield record["prompt"]
        elif record["type"] == "task" and (record["attempt"], *record["path"]) in used:
            parts = (
                [result.get("text"), result.get("reasoning")] if isinstance(result, dict) else []
            )
            yield from filter(None, [*parts, record.get("error")])


STORED = [
    *(TESTS / "core" / "fixtures").glob("journal-*.jsonl"),
    *(TESTS / "cli" / "fixtures" / name for name in ("run-1", "eval-1", "models-1")),
    *(TESTS / "cli" / "fixtures" / name for name in ("adaptive-1/out", "models-1/remote-eval")),
]


@pytest.mark.parametrize("source", sorted(STORED), ids=lambda path: path.name)
def test_stored_files_open_and_show_all_that_they_hold(source, show):
    texts = show(source).evaluate(READ_ALL)
    journals = list(source.glob("*.journal")) if source.is_dir() else [source]
    wanted, shown = {text for path in journals for text in stored_texts(path)}, "".join(texts)
    assert wanted
    assert [text for text in wanted if text.translate(PICTURED) not in shown] == []
    assert not re.search(r"undefined|NaN|\[object|journal lacks", shown)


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
