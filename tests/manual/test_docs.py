"""The manual is true: its Python runs, its commands parse and its links lead somewhere."""

import ast
import inspect
import logging
import re
import socket

import pytest

from tests.manual import stand_ins
from tests.manual.pages import PAGES, ROOT, Page, snippet

# A block that holds one of these needs a cluster or vLLM, so the named file runs it.
RUN_ELSEWHERE = {
    "RayWorker(": "tests/workers/ray/test_ray.py",
    "VllmWorker(": "tests/peers/test_vllm_worker.py",
}

WITH_PYTHON = [page for page in PAGES if any(page.blocks("python"))]
COMMANDS = [words for page in PAGES for words in page.commands()]


@pytest.fixture(scope="module")
def site(tiny_folder):
    with stand_ins.tiny_server(tiny_folder) as site:
        yield site


@pytest.fixture
def run_page(smol, site, tmp_path, monkeypatch, caplog):
    """Runs a page's blocks in order, in one namespace and an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", site.url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("no_proxy", "*")
    stand_ins.replace_models(monkeypatch, smol)
    refused = stand_ins.allow_only(monkeypatch, site.port)

    def run(page):
        namespace = {}
        for block in page.blocks("python"):
            if any(mark in block.code for mark in RUN_ELSEWHERE):
                continue
            code = re.sub(r"https?://[^/\s\"']+", site.url.removesuffix("/v1"), block.code)
            if block.file:
                (tmp_path / block.file).write_text(code, encoding="utf-8")
            namespace["__name__"] = __name__ if block.file else "__main__"
            # The blank lines make a traceback point into the page.
            exec(compile("\n" * (block.line - 1) + code, page.path, "exec"), namespace)
        assert not refused
        # Among many prompts, one that fails is logged and not raised.
        logged = [record for record in caplog.records if record.name.startswith("scaffold")]
        assert not [record.getMessage() for record in logged if record.levelno >= logging.WARNING]

    return run


def check_calls(page):
    """Import what the page imports, and bind each call of a name of ours, even one never made."""
    names = {}
    for block in page.blocks("python"):
        nodes = list(ast.walk(ast.parse("\n" * (block.line - 1) + block.code, page.path)))
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("scaffold"):
                exec(ast.unparse(node), names)
        for node in nodes:
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) in names:
                function = names[node.func.id]
                if isinstance(function, type) and issubclass(function, Exception):
                    continue
                args = [arg for arg in node.args if not isinstance(arg, ast.Starred)]
                kwargs = {keyword.arg: None for keyword in node.keywords if keyword.arg}
                is_whole = len(args) + len(kwargs) == len(node.args) + len(node.keywords)
                signature = inspect.signature(function)
                try:
                    (signature.bind if is_whole else signature.bind_partial)(*args, **kwargs)
                except TypeError as error:
                    pytest.fail(f"{page.path}:{node.lineno}: {node.func.id}: {error}")


@pytest.mark.parametrize("page", WITH_PYTHON, ids=repr)
def test_python_runs(page, run_page):
    run_page(page)


@pytest.mark.parametrize("page", WITH_PYTHON, ids=repr)
def test_calls_fit_the_signatures(page):
    check_calls(page)


@pytest.mark.parametrize(("mark", "file"), RUN_ELSEWHERE.items())
def test_the_blocks_left_out_here_run_elsewhere(mark, file):
    assert mark in snippet(mark)
    assert f'snippet("{mark}")' in (ROOT / file).read_text(encoding="utf-8")


def test_other_commands_name_our_files():
    makefile = (ROOT / "Makefile").read_text(encoding="utf-8")
    for program, *args in COMMANDS:
        if program == "make":
            assert f"\n{args[0]}:" in makefile
        for arg in args:
            if re.match(r"(benchmarks|examples|tests)[./]", arg):
                path = ROOT / (arg.partition(":")[0] if "/" in arg else arg.replace(".", "/"))
                assert path.exists() or path.with_suffix(".py").exists(), arg


@pytest.mark.parametrize("page", PAGES, ids=repr)
def test_links_resolve(page):
    for link in page.links():
        file, _, anchor = link.partition("#")
        target = page.path.parent / file if file else page.path
        assert target.exists(), link
        assert not anchor or anchor in Page(target).anchors(), link


def test_the_readme_leads_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in Page(ROOT / "README.md").links()}
    assert [page for page in PAGES if page.path not in {*linked, ROOT / "README.md"}] == []


def made_up_page(folder, code):
    (folder / "page.md").write_text(f"# Title\n\n```python\n{code}\n```\n", encoding="utf-8")
    return Page(folder / "page.md")


def test_a_wrong_argument_is_found_in_code_that_never_runs(tmp_path):
    code = "from scaffold.workers import RayWorker\nlambda: RayWorker(print, copies=2)"
    with pytest.raises(pytest.fail.Exception, match=r"page\.md:5: RayWorker.*copies"):
        check_calls(made_up_page(tmp_path, code))


def test_a_failure_that_is_only_logged_is_found(run_page, tmp_path):
    code = (
        "from scaffold import ScaffoldingLlm, controllers, workers\n"
        "with ScaffoldingLlm(controllers.Sample(), workers.FunctionWorker(lambda _: 1 / 0)) as llm:"
        "    llm.generate(['a', 'b'])"
    )
    with pytest.raises(AssertionError, match="division by zero"):
        run_page(made_up_page(tmp_path, code))


def test_a_snippet_reaches_no_other_server(run_page, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        code = f"import socket\nwith socket.socket() as s: s.connect({other.getsockname()})"
        with pytest.raises(PermissionError):
            run_page(made_up_page(tmp_path, code))
