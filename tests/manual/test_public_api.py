"""What users may rely on is recorded, and the reference shows all of it truly."""

import ast
import difflib
import inspect
import re
from contextlib import suppress

import pytest

from tests.manual import surface
from tests.manual.pages import PAGES, ROOT, Page

ADVICE = """\
The public interface differs from tests/manual/public_api.txt.

A removal or a change (-) breaks programs that were written against a release. So does a new
argument that is required, or that moves a positional one. Make such a change only if users gain by
it, and give its upgrade step in CHANGELOG.md.

To record an addition (+), document it in docs/api.md and run: python -m tests.manual.surface
"""

# What differs from the first release, and where the changelog says so.
UPGRADE_STEPS = {
    "class scaffold.Token: top_logprobs=[]": "`top_logprobs` are read-only",
    "class scaffold.controllers.SelfRefine(Controller): good_enough=1.0": "Pass `good_enough`",
    "class scaffold.controllers.TreeOfThoughts(Controller): scorer=Judge()": "evaluator was cut",
    "class scaffold.workers.LocalWorker(Worker): process=False": "Pass `process=False`",
}

REFERENCE = Page(ROOT / "docs" / "api.md")
# TensorRT-LLM's names clash with ours, and have a page of their own.
THEIRS = [path for path in surface.public_names() if path.startswith("scaffold.trtllm.")]
NAMES = {
    path.rpartition(".")[2]: value
    for path, value in surface.public_names().items()
    if path not in THEIRS
}


def differences(recorded, present):
    """The lines that differ, each with the heading that it stands under."""

    def in_full(text):
        for line in text.splitlines():
            if not line.startswith(" "):
                heading = line
            yield line if line is heading else f"{heading}: {line.strip()}"

    diff = difflib.ndiff([*in_full(recorded)], [*in_full(present)])
    return [line for line in diff if line.startswith(("-", "+"))]


def test_the_interface_is_as_recorded():
    if changed := differences(surface.SNAPSHOT.read_text(encoding="utf-8"), surface.describe()):
        pytest.fail("\n".join([ADVICE, *changed]), pytrace=False)


def test_all_that_the_first_release_offered_is_still_there():
    released = surface.SNAPSHOT.with_name("released_api.txt").read_text(encoding="utf-8")
    gone = [line[2:] for line in differences(released, surface.describe()) if line[0] == "-"]
    assert gone == list(UPGRADE_STEPS)
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert [step for step in UPGRADE_STEPS.values() if step not in changelog] == []


def test_the_page_on_tensorrt_llm_has_every_name_of_its_module():
    shown = {span.partition("(")[0] for span in Page(ROOT / "docs/tensorrt-llm.md").code_spans()}
    assert {path.rpartition(".")[2] for path in THEIRS} - shown == set()


def test_a_changed_default_shows(monkeypatch):
    before = surface.describe()
    monkeypatch.setitem(NAMES["ScaffoldingLlm"].__init__.__kwdefaults__, "seed", 0)
    assert sorted(differences(before, surface.describe())) == [
        "+ class scaffold.ScaffoldingLlm: seed=0",
        "- class scaffold.ScaffoldingLlm: seed=None",
    ]


def test_the_manual_and_the_examples_import_only_what_is_public():
    codes = [block.code for page in PAGES for block in page.blocks("python")]
    codes += [file.read_text(encoding="utf-8") for file in ROOT.glob("examples/*.py")]
    modules = re.findall(r"^\s*(?:from|import) (scaffold[\w.]*)", "\n".join(codes), re.M)
    assert set(modules) == set(surface.MODULES)


def test_the_reference_has_every_name_and_member():
    spans = REFERENCE.code_spans()
    expected = []
    for name, value in NAMES.items():
        is_class = isinstance(value, type)
        is_called = surface.is_made_by_users(value) if is_class else inspect.isfunction(value)
        expected.append(name + surface.signature(value) if is_called else name)
        for member, held in (surface.members(value) if is_class else {}).items():
            if inspect.isfunction(held) and not member.startswith("_"):
                expected.append(f"{name}.{member}{surface.signature(held)}")
            elif not member.startswith("_"):
                expected.append(member)
    missing = [each for each in expected if each not in spans]
    assert not missing, "\n".join(["docs/api.md lacks:", *missing])


def test_the_reference_shows_no_name_or_signature_that_we_lack():
    calls = [re.fullmatch(r"([A-Za-z_]+)(?:\.(\w+))?(\(.*\))", s) for s in REFERENCE.code_spans()]
    assert sum(map(bool, calls)) > len(NAMES) / 2
    for name, member, shown in (call.groups() for call in calls if call):
        assert surface.signature(getattr(NAMES[name], member) if member else NAMES[name]) == shown


@pytest.mark.parametrize("page", PAGES, ids=repr)
def test_calls_in_a_pages_text_name_real_arguments(page):
    for span in page.code_spans():
        name = span.partition("(")[0]
        if (
            name in NAMES
            and page.path.name != "tensorrt-llm.md"
            and span.endswith(")")
            and "=" in span
        ):
            with suppress(SyntaxError):  # A signature, with its `*`.
                keywords = ast.parse(span, mode="eval").body.keywords
                inspect.signature(NAMES[name]).bind_partial(
                    **{keyword.arg: None for keyword in keywords if keyword.arg}
                )


def test_the_manual_mentions_every_flag_method_variable_and_route():
    text = "\n".join(page.text for page in PAGES)
    flags = {
        max(each.opts, key=len)
        for command in surface.commands().values()
        for each in command.params
        if each.param_type_name == "option"
    }
    expected = [*sorted(flags), *surface.METHODS, *surface.variables(), *surface.routes()]
    missing = [each for each in expected if not re.search(rf"[` ]{re.escape(each)}[` =]", text)]
    assert not missing, f"No page mentions {', '.join(missing)}."
