import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from scaffold.runs.view.page import write_page
from tests.runs.view.pupil import evaluate

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    """For one module only, since Playwright keeps an event loop running in this thread."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page(offline=True)


@pytest.fixture
def page(tab):
    """A tab in which no page may fetch anything or log an error."""
    troubles = []
    listeners = {
        "request": lambda request: request.is_navigation_request() or troubles.append(request.url),
        "pageerror": lambda error: troubles.append(error),
        "console": lambda message: troubles.append(message.text),
    }
    tab.set_viewport_size({"width": 1400, "height": 900})
    tab.emulate_media(color_scheme="light")
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert troubles == []


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "<b>$run.jsonl"


@pytest.fixture
def show(page, tmp_path):
    """Writes the page of a journal, an output or a folder, and opens it at a place."""

    def show(source, place=""):
        out = tmp_path / f"page-{len(list(tmp_path.glob('*.html')))}.html"
        write_page(source, out)
        page.goto(f"{out.as_uri()}#{place}")
        return page

    return show


@pytest.fixture(scope="session")
def evaluation(tmp_path_factory):
    return evaluate(tmp_path_factory.mktemp("evaluation"), questions=12)
