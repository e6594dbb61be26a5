import csv
import datetime
import io
import json
import os
import random
import threading
import tracemalloc

import pytest

from scaffold import ConfigError
from scaffold.runs.input import text_file
from scaffold.runs.input.prompts import open_prompts
from scaffold.runs.input.text_file import RECORD_LIMIT

PROMPTS = ["007", "NA", 'Zoë’s "café", €5; or\tnot?', "two\nlines"]
ROWS = [{"id": f"0{index}", "question": prompt} for index, prompt in enumerate(PROMPTS)]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


def table(delimiter=",", rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=delimiter, lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def json_lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(name, content, **options):
        path = (tmp_path / name).relative_to(tmp_path)
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with open_prompts(path, **options) as prompts:
            return list(prompts)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", table()),
        ("a.CSV", table(";")),
        ("a.tsv", table("\t")),
        ("excel.txt", table("\t")),
        ("a.jsonl", json_lines()),
        ("piped", json_lines()),
        ("a.json", json.dumps(ROWS, indent=2, ensure_ascii=False)),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_every_way_of_saving_gives_the_same_rows(read, name, text, line_end, encoding):
    rows = read(name, text.replace("\n", line_end).encode(encoding))
    assert [row.prompt for row in rows] == PROMPTS
    assert [row.columns for row in rows] == ROWS


@pytest.mark.parametrize(
    "text",
    [
        "My questions, March\n\n" + table(),
        "sep=;\n" + table(";"),
        table().replace("\n01", "\n\n  \n,\n01") + ",\n\n",
        table().replace("id,question", "ID, Question "),
        table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
        table(rows=[row | {"": ""} for row in ROWS]),
        table(rows=[{"": "0"} | row for row in ROWS]),
        table(";", rows=[{"Question": prompt} for prompt in PROMPTS]),
    ],
    ids=["title", "sep", "blanks", "case", "spaces", "last-empty", "index", "one-column"],
)
def test_untidy_tables(read, text):
    assert [row.prompt for row in read("a.csv", text)] == PROMPTS


def test_a_single_column_may_hold_bare_commas(read):
    assert [row.prompt for row in read("a.csv", "prompt\nRed, green, or blue?\n")] == [
        "Red, green, or blue?"
    ]


def test_plain_lines_stay_as_typed(read):
    lines = ['"Hi", she said', "[1] question", "question", "  007\u2028x"]
    assert [row.prompt for row in read("a.txt", "\n\n".join(lines))] == lines
    assert read("a.txt", '{"a": 1}', format="lines")[0].prompt == '{"a": 1}'


def test_guesses_are_announced(read, caplog):
    read("a.csv", "Title\nprompt\ncafé\n".encode("cp1252"))
    assert "Windows-1252" in caplog.text
    assert "the header is line 2" in caplog.text


def test_another_encoding_can_be_named(read):
    assert read("a.txt", "Сколько?".encode("cp1251"), encoding="cp1251")[0].prompt == "Сколько?"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", json_lines([{"messages": CHAT}] * 2)),
        ("a.jsonl", json_lines([CHAT] * 2)),
        ("a.json", json.dumps([CHAT] * 2, indent=1)),
        ("a.jsonl", f"{json.dumps(CHAT, sort_keys=True)}\n" * 2),
        ("a.csv", table(rows=[{"messages": json.dumps(CHAT)}] * 2)),
    ],
)
def test_chats(read, name, text):
    assert [row.prompt for row in read(name, text)] == [CHAT, CHAT]


def test_rows_with_a_column_called_role_are_not_one_chat(read):
    rows = [{"role": "doctor", "question": "a"}, {"role": "pilot", "question": "b"}]
    assert [row.prompt for row in read("a.json", json.dumps(rows))] == ["a", "b"]


def test_parquet(read):
    import pyarrow
    from pyarrow import parquet

    named = [{"role": "user", "content": "Hi", "name": "Kim"}]
    columns = {"messages": [CHAT, named], "day": [datetime.date(2024, 1, 2), None]}
    parquet.write_table(pyarrow.table(columns | {"x": [float("nan"), 1.5]}), "data")
    assert [(row.prompt, row.data) for row in read("data", None)] == [
        (CHAT, {"day": "2024-01-02", "x": None}),
        (named, {"day": None, "x": 1.5}),
    ]


@pytest.mark.parametrize(("value", "kind"), [(2**31 - 1, "date32"), (b"\xff", "string")])
def test_parquet_with_a_value_that_python_cannot_hold(read, value, kind):
    import pyarrow
    from pyarrow import parquet

    column = pyarrow.array([value], "int32" if kind == "date32" else "binary").view(kind)
    parquet.write_table(pyarrow.table({"prompt": ["a"], "x": column}), "a.parquet")
    with pytest.raises(ConfigError, match="cannot be read as Parquet"):
        read("a.parquet", None)


def test_a_named_pipe(read):
    os.mkfifo("pipe")

    def feed():
        with open("pipe", "w") as pipe:
            pipe.write("a\nb\n")

    threading.Thread(target=feed, daemon=True).start()
    assert [row.prompt for row in read("pipe", None)] == ["a", "b"]


def test_a_template_leaves_latex_and_json_alone(read):
    template = r'{Long name} {n}: \boxed{} \frac{n}{b} {"n": 1} {{n}}'
    [row] = read("a.jsonl", '{"long_name": "{n}", "n": 2}', template=template)
    assert row.prompt == r'{n} 2: \boxed{} \frac{n}{b} {"n": 1} {n}'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'id,prompt\n1,"a\nb"\n2,b,c\n', "a.csv, line 4: the row has 3 cell"),
        ("a.csv", "id,prompt\n1\n", "line 2: the row has 1 cell"),
        ("a.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: a quote is opened and never closed"),
        ("a.tsv", 'id\tprompt\n1\t"Hi" he said\n', "line 2: text follows a closing quote"),
        ("a.csv", "prompt,x,x\na,b,c\n", "line 1: two columns are called 'x'"),
        ("a.csv", "id,prompt\n1,\n", "line 2: 'prompt' is empty"),
        ("a.csv", "id,body\n1,a\n", "no header .* --prompt-column. It starts with 'id,body'"),
        ("a.csv", "id,kind,body\n1,question,a\n2,hint,b\n", "line 2: .*--prompt-column"),
        ("a.csv", "prompt,question\na,b\n", "both 'prompt' and 'question'"),
        ("a.csv", "prompt\n", "holds no prompts"),
        ("a.csv", b"", "holds no prompts"),
        ("a.csv", b"PK\x03\x04...", "a workbook"),
        ("a.csv", "prompt\né comes first\n".encode() + b"\xe9\n", "line 3: the text is not utf-8"),
        ("a.csv", b"prompt\n\xe9\n" + "é\n".encode(), "line 3: the text is not cp1252"),
        ("a.csv", "prompt\nСколько\n".encode("cp1251"), "line 2: .*--encoding"),
        ("a.txt", "a\nb".encode("utf-16")[:-1], "the text is not utf-16"),
        ("a.jsonl", '"a"\n{"prompt": "b\n"c"\n', "line 2: .*ends inside a string"),
        ("a.jsonl", '"a"\n\n{"prompt": "b"\n"c"\n', "line 3: invalid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"id": 2}\n', "line 2: 'prompt' is empty or missing"),
        ("a.jsonl", '{"prompt": [{"from": "x"}]}', "line 1: .*each have a 'role'"),
        ("a.jsonl", '{"body": "a"}', "Its columns are 'body'"),
        ("a.json", '[\n"a"\n"b"]', "line 3: invalid JSON: expected a comma"),
        ("a.json", '["a",', "line 1: invalid JSON"),
        ("a.json", b"[" * 99_999, "line 1: invalid JSON"),
        ("a.json", '{"prompt": "a", "n": 1e999}', "line 1: .*too large"),
        ("a.jsonl", '{"messages": [{"role": null}]}', "line 1: .*each have a 'role'"),
        ("a.tsv", 'messages\tid\n[{"role": "user"\t1', "line 2: 'messages' is invalid JSON"),
        ("a.csv", b'messages\n[{"a":' + b"[" * 3000, "line 2: 'messages' is invalid JSON"),
        ("a.parquet", b"PAR1 and no more", "cannot be read as Parquet"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_what_is_broken_gets_its_place_and_cause(read, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.txt", "a\n", "x"), ("a.jsonl", '"a"\n"', "x"), ("a.csv", 'prompt\n"', "x" * 99 + "\n")],
    ids=["lines", "json", "csv"],
)
def test_a_huge_record_is_refused_without_reading_it_all(read, name, start, filler):
    csv.field_size_limit(2**31 - 1)  # As the reading of a stored output leaves it.
    # Whoever reads on to the last byte reports that byte instead.
    content = f"{start}é{filler * (3 * RECORD_LIMIT // len(filler))}".encode() + b"\xff"
    with pytest.raises(ConfigError, match=r"line 2: .*limit of 8,000,000"):
        read(name, content)


def test_json_reads_the_same_wherever_the_blocks_end(read, monkeypatch):
    rng = random.Random(0)
    for _ in range(100):
        rows = [
            {"prompt": "x" + "".join(rng.choices('é"\\\n]},😀', k=9)), "n": rng.random(), "t": True}
            for _ in range(rng.randint(1, 30))
        ]
        text = rng.choice([json_lines(rows), json.dumps(rows), json.dumps(rows, indent=1)])
        monkeypatch.setattr(text_file, "_BLOCK", rng.randint(1, 50))
        assert [row.columns for row in read("a.json", text)] == rows


def test_the_end_of_a_block_cuts_no_number_and_hides_no_chat(read, monkeypatch):
    chat = [{"content": 'a "long" turn ' * 300, "role": "user"}]
    for size in range(1, 12):
        monkeypatch.setattr(text_file, "_BLOCK", size)
        rows = read("a.jsonl", json_lines([12345, -1.5e-9, chat, chat]))
        assert [row.prompt for row in rows] == ["12345", "-1.5e-09", chat, chat]


def test_a_json_array_is_not_held_in_memory(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(json.dumps(["x" * 10_000] * 1000))
    tracemalloc.start()
    try:
        with open_prompts(path) as prompts:
            assert sum(1 for _ in prompts) == 1000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()
