"""The benchmark that replays recorded samples."""

import json

import pytest

from benchmarks.votes import report


def figures(tmp_path, samples, shuffles):
    path = tmp_path / "votes.jsonl"
    path.write_text(json.dumps({"gold_answer": "1", "all_answers": samples}))
    rows = [line.strip("| ").split(" | ") for line in report(path, 8, shuffles) if "`" in line]
    return {name.strip("`"): cells for name, *cells in rows}


def test_the_files_own_order(tmp_path):
    table = figures(tmp_path, [["", 30], *[["1", 10]] * 7], shuffles=0)
    assert table["Sample()"] == ["0.0%", "100.0", "1.00", "1.00", "3.33x"]
    assert table["LeadVote(max_n=8)"] == ["100.0%", "0.0", "3.00", "1.00", "2.00x"]
    assert table["AdaptiveVote(max_n=8)"] == ["100.0%", "0.0", "5.00", "2.00", "1.43x"]


def test_shuffles_even_out_a_lucky_order(tmp_path):
    table = figures(tmp_path, [["1", 10]] * 6 + [["2", 10]] * 2, shuffles=200)
    assert float(table["Sample()"][1]) == pytest.approx(25, abs=8)
