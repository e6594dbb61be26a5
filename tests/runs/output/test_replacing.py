"""A file is replaced only by one that holds as much."""

import json

import pytest

from scaffold import ConfigError
from scaffold.runs.output.report_file import store_report
from scaffold.runs.view import page
from tests.core.helpers import echo, run_one, run_script


def test_a_report_keeps_the_lines_that_a_later_one_lacks(tmp_path):
    def store(questions, *methods):
        results = [{"method": method, "n": None, "correct": questions} for method in methods]
        store_report(path, {**head, "questions": questions, "results": results})
        stored = json.loads(path.read_text())
        parts = (stored, *stored.get("earlier", ()))
        return [(part["questions"], [line["method"] for line in part["results"]]) for part in parts]

    path, head = tmp_path / "eval.json", {"format": "scaffold-eval", "version": 1}
    head |= {"input": "in", "settings": {}}
    assert store(2, "greedy", "vote") == store(2, "greedy") == [(2, ["greedy", "vote"])]
    assert store(3, "greedy") == [(3, ["greedy"]), (2, ["vote"])]
    assert store(3, "greedy", "vote") == [(3, ["greedy", "vote"])]


def test_a_page_replaces_only_a_page_and_only_once_it_is_whole(tmp_path, monkeypatch):
    journal, other, out = (tmp_path / name for name in ("run.jsonl", "other.html", "page.html"))
    for path in (journal, other):
        run_one(echo, journal=path)
    page.write_page(journal, out)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ConfigError, match="is no web page"):
        page.write_page(journal, other)
    monkeypatch.setattr(page, "embed", lambda name, data: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        page.write_page(journal, out)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_full_disk_leaves_whole_rows_and_a_shrinking_input_replaces_nothing(tmp_path):
    script = """
        import json, resource
        from pathlib import Path
        from scaffold.runs.input.prompts import open_prompts
        from scaffold.runs.output.output import Output
        os.chdir(sys.argv[1])
        Path("in.txt").write_text("a\\nb\\nc\\n")
        Path("out.json.journal").touch()
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        with open_prompts(Path("in.txt")) as prompts:
            for texts in (["a", "b", "c" * 3000], ["a"]):
                try:
                    output = Output(Path("out.json"), prompts, {}, {"error": "error"}, [])
                    with output.open() as (write, _):
                        for text in texts:
                            write({"text": text, "error": None})
                except (OSError, ConfigError) as error:
                    print(type(error).__name__, len(json.loads(Path("out.json").read_text())))
    """
    assert run_script(script, tmp_path)[0].splitlines() == ["OSError 2", "ConfigError 2"]
