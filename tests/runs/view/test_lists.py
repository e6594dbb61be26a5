"""The page's lists, in a real browser: grades, filters, runs, history and the keyboard."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from scaffold import Generation, Prices, Request, ScaffoldingLlm, Usage
from scaffold.cli.main import main
from scaffold.controllers import MajorityVote, Sample
from scaffold.workers import FunctionWorker
from tests.core.helpers import Puppet, echo, run_one, say
from tests.runs.view.pupil import PUPIL, Pupil, Reciter


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def column(page, label):
    place = page.locator(".requests th").all_text_contents().index(label)
    return page.locator(f".requests td:nth-child({place + 1})")


def fact(scope, name):
    return scope.locator(f"dt:text-is('{name}') + dd")


def test_a_run_of_an_evaluation_shows_grades_expected_answers_and_columns(evaluation, show):
    rows = rows_of(evaluation / "vote-8.jsonl")
    page = show(evaluation / "vote-8.jsonl")
    expect(page.locator("h1")).to_have_text(f"vote on {PUPIL} vote-8.jsonl")
    grades = ["✓ right" if row["correct"] else "✗ wrong" for row in rows]
    expect(column(page, "Grade")).to_have_text(grades)
    expect(column(page, "Expected")).to_have_text([row["expected"] for row in rows])
    expect(column(page, "subject")).to_have_text([row["subject"] for row in rows])
    prompt_tokens = [row["usage"]["prompt_tokens"] for row in rows]
    expect(column(page, "Prompt tokens")).to_have_text(list(map(str, prompt_tokens)))
    expect(fact(page.locator(".totals"), "Prompt tokens")).to_have_text(f"{sum(prompt_tokens):,}")

    page.get_by_label("Show").select_option("outvoted")
    lost = [row for row in rows if row["any_correct"] and not row["correct"]]
    expect(page.locator("a.question")).to_have_text([row["question"] for row in lost])
    page.locator("a.question").first.click()
    expect(fact(page.locator(".answers"), "Expected")).to_have_text(lost[0]["expected"])
    right = page.locator(".group", has_text="✓ right")
    expect(right.locator(".answer")).to_contain_text(lost[0]["expected"])
    expect(right).not_to_contain_text("chosen")
    expect(fact(page.locator("section.row"), "id")).to_have_text(lost[0]["id"])


def test_filters_and_orders_by_any_column_have_links(evaluation, show):
    rows = rows_of(evaluation / "vote-8.jsonl")
    page = show(evaluation / "vote-8.jsonl")
    for name, value in (("subject", "pears"), ("Expected", ">12")):
        page.get_by_label("Filter by column").select_option(label=name)
        page.get_by_label("Value of the column").fill(value)
    for _ in range(2):
        page.get_by_role("button", name="Expected", exact=True).click()
    wanted = [row["id"] for row in rows[::-1] if row["subject"] == "pears" and row["answer"] > 12]
    assert len(wanted) == 3
    expect(column(page, "id")).to_have_text(wanted)
    page.reload()
    expect(column(page, "id")).to_have_text(wanted)
    expect(page.locator("[aria-sort=descending]")).to_have_text("Expected")
    page.get_by_label("Remove the filter on Expected").click()
    expect(column(page, "id")).to_have_count(4)


def test_a_folder_shows_its_table_its_curve_and_where_two_methods_differ(evaluation, show):
    lines = json.loads((evaluation / "eval.json").read_text())["results"]
    page = show(evaluation)
    table = page.get_by_role("group", name="Accuracy")
    expect(table.locator("tbody th")).to_have_text(["greedy", "sample", "vote-3", "vote-8"])
    expect(table.locator("td b")).to_have_text([f"{line['accuracy']:.1%}" for line in lines])
    heights = [float(dot.get_attribute("cy")) for dot in page.locator(".plot circle").all()]
    accuracies = [line["accuracy"] for line in lines]
    assert heights.index(min(heights)) == accuracies.index(max(accuracies))

    page.get_by_label("Second run").select_option("vote-8")
    page.get_by_label("Difference").select_option("second")
    pairs = zip(*(rows_of(evaluation / f"{m}.jsonl") for m in ("greedy", "vote-8")), strict=True)
    gained = [(one, other) for one, other in pairs if other["correct"] > one["correct"]]
    expect(page.locator(".pair")).to_have_count(lines[-1]["vs_greedy"]["wins"])
    sides = page.locator(".pair").first.locator(".side")
    expect(sides.locator(".said")).to_have_text([row["text"] or row["error"] for row in gained[0]])
    left, right = (side.bounding_box() for side in sides.all())
    assert left["y"] == right["y"]
    sides.last.get_by_role("link").click()
    expect(page.locator(".prompt .said")).to_have_text(gained[0][1]["question"])
    page.locator(".detail").get_by_role("link", name="greedy").click()
    expect(page.locator(".detail .title")).to_contain_text("wrong")
    page.go_back()
    page.go_back()
    expect(sides.last).to_be_in_viewport()


def test_the_command_takes_a_folder_or_its_report(evaluation, capsys):
    for source in (evaluation, evaluation / "eval.json"):
        capsys.readouterr()
        assert main(["view", str(source)]) == 0
        assert capsys.readouterr().out == f"{evaluation / 'eval.html'}\n"


def test_a_request_with_failed_samples_is_marked(journal, show):
    worker = Reciter("5", "5", "5", "5", ValueError("lost"), "5")
    with ScaffoldingLlm(MajorityVote(n=3, early_stop=False), worker, journal=journal) as llm:
        for prompt in ("whole", "partial"):
            llm.generate(prompt)
    page = show(journal)
    expect(page.locator("td.is-question")).to_have_text(["whole", "partial1 failed"])
    page.get_by_label("Show").select_option("partly")
    expect(page.locator("a.question")).to_have_text(["partial"])


def test_rows_show_each_question_and_not_what_all_prompts_share(journal, show):
    shared = "Answer with care, and show your work. " * 20
    chats = [[{"role": "system", "content": shared}, {"role": "user", "content": q}] for q in "AB"]
    for name, prompts in (("chats", chats), ("shots", [f"{shared}\n{q}" for q in "AB"])):
        with ScaffoldingLlm(Sample(), Pupil(), journal=journal.with_name(name)) as llm:
            llm.generate(prompts)
    expect(show(journal.with_name("chats")).locator("a.question")).to_have_text(["A", "B"])
    expect(show(journal.with_name("shots")).locator("a.question")).to_have_text(["… A", "… B"])


def test_the_runs_of_one_journal_are_told_apart(journal, show):
    vote, third = MajorityVote(n=2), ["c", "broken", "d"]
    runs = [(Sample(), "ab", 0.5), (Sample(), ["a", "b", "broken"], 0.9), (vote, third, 0.9)]
    for method, prompts, temperature in [*runs, (vote, [*third, "e"], 0.9)]:  # Resumed.
        with ScaffoldingLlm(method, Pupil(), seed=0, journal=journal) as llm:
            llm.generate(list(prompts), temperature=temperature)
    page = show(journal)
    tabs = page.get_by_role("navigation", name="Runs").get_by_role("link")
    labels = ["Compare", "Run 1: Sample (2)", "Run 2: Sample (3)", "Run 3: MajorityVote (4)"]
    expect(tabs).to_have_text(labels)
    expect(page.locator("h1")).to_have_text(f"MajorityVote on pupil-1 {journal.name}")
    expect(page.locator("a.question")).to_have_text([*third, "e"])
    tabs.nth(1).click()
    expect(page.locator("a.question")).to_have_text(list("ab"))
    expect(fact(page.locator(".heading"), "temperature")).to_have_text("0.5")


def test_a_search_finds_what_was_written_and_no_label(journal, show):
    worker = Reciter("It is 5.", "5", "Count the\nTOKENS: 5", "5", "5", ValueError("a (done) deal"))
    with ScaffoldingLlm(MajorityVote(n=2, early_stop=False), worker, journal=journal) as llm:
        for prompt in ("first", "second", "a prompt"):
            llm.generate(prompt)
    page = show(journal)
    found = {
        "the tokens": ["second"], "prompt": ["a prompt"], "done": ["a prompt"],
        "(done": ["a prompt"], "generation": [], "vote": [], "answer": [], "stop": [],
        "tokens": ["second"],
    }  # fmt: skip
    for query, questions in found.items():
        page.get_by_label("Search").fill(query)
        expect(page.locator("a.question")).to_have_text(questions)
    expect(page.locator(".match mark")).to_have_text("TOKENS")


def test_costs_hold_prompt_tokens_and_prices(journal, show):
    usage = Usage(prompt_tokens=11, cached_tokens=2, completion_tokens=4, reasoning_tokens=3)
    worker = Reciter(Generation(text="5", usage=usage))
    run_one(Sample(), worker, journal=journal, prices=Prices(input=1000, output=10_000))
    page = show(journal)
    totals = ["1", "11 (2 cached)", "4 (3 in thoughts)", "1", "0.051"]
    expect(page.locator(".totals dd")).to_have_text(totals)
    expect(column(page, "Cost")).to_have_text("0.051")


def test_back_and_forward_keep_the_list_and_the_request_in_step(evaluation, show):
    page = show(evaluation, "run=vote-8")

    def state():
        listed = page.locator("tbody .is-number").all_text_contents()
        marked = page.locator("tr[aria-current] .is-number").all_text_contents()
        opened = page.locator(".detail h2").all_text_contents()
        assert opened == [f"Request {number}" for number in marked]
        return listed, marked, page.get_by_label("Search").input_value()

    def after(act):
        before = page.url
        page.evaluate("window.moved = new Promise(r => addEventListener('hashchange', r)), 0")
        act()
        page.evaluate("window.moved.then(() => 0)")
        assert page.url != before
        return state()

    states = [state()]
    states.append(after(lambda: page.get_by_label("Search").press_sequentially("has 1")))
    states.append(after(page.locator("tbody tr").nth(1).click))
    states.append(after(page.get_by_role("link", name="Next", exact=True).click))
    assert [each[1] for each in states] == [[], [], ["9"], ["10"]]
    assert [after(page.go_back) for _ in range(3)] == states[-2::-1]
    assert [after(page.go_forward) for _ in range(3)] == states[1:]
    page.reload()
    assert state() == states[-1]


def test_the_keyboard_and_a_screen_reader(evaluation, show):
    page = show(evaluation, "run=vote-8")
    for key in "jjjjjk":
        page.keyboard.press(key)
    expect(page.get_by_role("heading", name="Request 4")).to_be_focused()
    page.get_by_role("button", name="Open sample 2").press("Enter")
    expect(page.locator(".sample[open] > summary")).to_be_focused()
    spoken = page.locator("body").aria_snapshot()
    assert not re.search(r"- (button|link|combobox|searchbox|slider|img):?$", spoken, re.M)
    for part in ('table "Requests"', 'columnheader "Grade"', "status: 12 of 12", "- main:"):
        assert part in spoken
    page.keyboard.press("Escape")
    expect(page.locator("#request-4")).to_be_focused()
    page.keyboard.press("/")
    page.keyboard.type("flaky")
    expect(page.get_by_role("status")).to_contain_text("1 of 12 requests")
    expect(page.locator(".detail")).to_be_hidden()


def test_a_phone_and_dark_mode(evaluation, page, show):
    page.set_viewport_size({"width": 360, "height": 740})
    show(evaluation)
    for link in (None, page.locator(".tabs a").last, page.locator("#request-4")):
        link and link.click()
        page.wait_for_selector("main > div")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.locator(".tally")).to_be_visible()
    expect(page.locator(".requests")).to_be_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_role("link", name="All requests").click()
    expect(page.locator("#request-4")).to_be_in_viewport()
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 22, 27)")


def test_a_long_list_is_drawn_a_page_at_a_time(journal, show):
    with ScaffoldingLlm(echo, Puppet(), journal=journal) as llm:
        llm.generate([Request(f"question {n}", max_tokens=n) for n in range(1, 251)])
    page = show(journal, "request=200")
    expect(page.locator("a.question")).to_have_count(100)
    expect(page.locator("tr[aria-current]")).to_be_in_viewport()
    page.keyboard.press("j")
    expect(page.locator("a.question").first).to_have_text("question 201")
    page.keyboard.press("Escape")
    page.get_by_role("link", name="Previous").click()
    expect(page.locator("a.question").first).to_have_text("question 101")
    page.get_by_label("Sort by").select_option("-tokens")
    expect(page.locator("a.question").first).to_have_text("question 250")


def test_retried_and_unfinished_requests_of_a_run_that_is_still_going(journal, show):
    def controller(prompt):
        yield say("first")
        return (yield say(prompt, worker_tag="second"))

    broken = {"generation": Puppet(), "second": FunctionWorker(lambda task: 1 / 0)}
    run_one(controller, broken, "retried", journal=journal)
    with ScaffoldingLlm(controller, dict.fromkeys(broken, Puppet()), journal=journal) as llm:
        next(iter(llm.generate_async("hang", stream=True)))
        llm.generate("retried")
        page = show(journal, "request=1")
    expect(page.locator("td.is-question")).to_have_text(["retried", "hangunfinished"])
    expect(page.locator(".task > summary").first).to_contain_text("replayed")
    page.keyboard.press("j")
    expect(page.locator(".task .what")).to_have_text(["Generationfirst"])


@pytest.mark.parametrize("name", ["out.csv", "out.json"])
def test_each_row_finds_its_own_request_in_a_journal_of_another_order(tmp_path, show, name):
    """All answers are alike, and each question is a part of the next."""
    source, out = tmp_path / "in.jsonl", tmp_path / name
    (tmp_path / "same.py").write_text("def same(prompt):\n    yield []\n    return 'B'\n")
    questions = [f"=1+{'1' * n}" for n in range(1, 6)]
    for order in (questions[:0:-1], questions):
        source.write_text("".join(json.dumps({"q": each}) + "\n" for each in order))
        out.unlink(missing_ok=True)
        flags = ["--method", f"{tmp_path / 'same.py'}:same", "--template", "Solve {q} now."]
        assert main(["run", str(source), "--model", PUPIL, *flags, "-o", str(out)]) == 0
    page = show(out)
    expect(page.locator("a.question")).to_have_text([f"Solve {q} now." for q in questions])
    expect(column(page, "q")).to_have_text(questions)


def test_an_evaluation_without_its_journals_still_shows_its_rows(evaluation, tmp_path, show):
    copy = shutil.copytree(
        evaluation, tmp_path / "copy", ignore=shutil.ignore_patterns("*.journal")
    )
    page = show(copy, "run=greedy&request=4")
    row = rows_of(copy / "greedy.jsonl")[3]
    expect(page.locator(".output .said")).to_have_text(row["text"])
    expect(page.locator("#request-4")).to_have_text(row["question"])
