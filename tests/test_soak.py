import re

from benchmarks import soak


def test_a_short_soak_meets_only_the_faults_that_it_injects(tiny_folder, capsys):
    # Too short to judge growth. It raises at any other error, a held page or a spoilt cache.
    soak.main(["--model", tiny_folder, "--minutes", "0.03", "--spells", "4", "--fault-rate", "0.1"])
    printed = capsys.readouterr().out
    assert re.search(r"'failed': [1-9]", printed)
    assert "unexpected" not in printed


def test_growth_is_noticed_and_warming_up_is_not():
    flat = dict.fromkeys(soak.SLACK, 100)
    assert soak.grown([flat | {"memory_mb": 50}, flat, flat, flat]) == []
    assert soak.grown([flat | {"files": count} for count in range(8)]) == ["files"]


def test_an_answer_that_holds_the_key_error_is_no_failure():
    answer = '{"scaffold":{"answer":{"error":{"message":"a model wrote this"}}}}'
    failure = '{"error":{"message":"The model failed."}}'
    assert soak.error_in(answer) == ""
    assert soak.error_in(f"data: {answer}\n\ndata: [DONE]\n\n") == ""
    assert soak.error_in(failure) == "The model failed."
    assert soak.error_in(f"data: {answer}\n\ndata: {failure}\n\n") == "The model failed."
