"""Damaged files are read or refused, and whatever is read can be hashed and written out."""

import json
import logging
import random
import re
from contextlib import suppress
from pathlib import Path

import pytest

from scaffold import ConfigError
from scaffold.runs.evaluation.answer_key import AnswerKey
from scaffold.runs.input.prompts import open_prompts
from scaffold.runs.output.manifest import Manifest
from scaffold.runs.output.output import Output, check_paths
from scaffold.runs.output.writers import SUFFIXES, writer_for
from scaffold.runs.view.page import write_page

ROUNDS = 150
STORED = Path(__file__).parents[1] / "cli" / "fixtures" / "run-1"
CHAT = [{"role": "user", "content": "Hi"}]
ROWS = [{"question": 'é "a", b\nc', "answer": 1.5}, {"question": CHAT, "answer": "#### 2"}]
SAMPLES = {
    "a.csv": 'Title\nid,question,answer\n1,"é ""a"", b\nc",2\n2,d,3\n',
    "a.tsv": f"messages\tanswer\n{json.dumps(CHAT)}\t1\n",
    "a.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
    "a.json": json.dumps(ROWS, indent=1, ensure_ascii=False),
    "a.txt": "prompt;answer\none;1\n",
    "chats": f"{json.dumps(CHAT)}\n" * 2,
}
PIECES = [
    *(bytes([byte]) for byte in b'",;\t|\r\n\\[]{}: \0\x1f\xff\xe9'),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"\\ud83d", b"null", b"NaN", b"1e999", b"question", b"PAR1"),
    *(b"9" * 5000, b"[" * 3000, b"[" * 600 + b"]" * 600),
]
VALUES = [None, True, -1, 0, 2**70, 1.5, float("inf"), "", "x", "\ud83d", [], [[]], {}, {"a": 1}]


@pytest.fixture(autouse=True)
def _quietly_in_its_own_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.ERROR, "scaffold")


def damage_bytes(rng, data):
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(data))
        end = start + rng.choice([0, 0, 1, 1, 5, 40, len(data)])
        data = (
            data[:start]
            + rng.choice([b"", data[rng.randint(0, start) : end], *PIECES])
            + data[end:]
        )
    return data


def damage_value(rng, value):
    """The same JSON value, with one part of it replaced or gone."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice(VALUES)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = damage_value(rng, value[key])
    return value


def no_constant(name):
    raise AssertionError(f"{name} is not JSON.")


def read_and_write(path, **options):
    with open_prompts(path, **options) as prompts:
        rows = list(prompts)
        assert len(rows) == len(prompts) > 0
        for suffix in SUFFIXES:
            writer = writer_for(Path(f"out{suffix}"), prompts.columns)
            text = writer.header + writer.row(rows[0].columns) + writer.footer
            if "json" in suffix:
                json.loads(text, parse_constant=no_constant)
        with suppress(ConfigError):
            AnswerKey(prompts)


@pytest.mark.parametrize("name", SAMPLES)
def test_prompt_files(name):
    rng, refused = random.Random(name), 0
    for _ in range(ROUNDS):
        data = SAMPLES[name].encode(rng.choice(["utf-8", "utf-8", "utf-8", "utf-16", "cp1252"]))
        if "json" in name and rng.random() < 0.5:
            data = json.dumps(damage_value(rng, ROWS)).encode()
        else:
            data = damage_bytes(rng, data)
        Path(name).write_bytes(data)
        try:
            read_and_write(Path(name), template=rng.choice([None, None, None, "{question}"]))
        except ConfigError as error:
            assert name in str(error)  # noqa: PT017
            refused += 1
    assert 0 < refused < ROUNDS


def test_parquet():
    import pyarrow
    from pyarrow import parquet

    columns = {"question": ["é", "b"], "day": pyarrow.array([1, 2], pyarrow.date32())}
    parquet.write_table(pyarrow.table(columns), "whole", compression="none")
    rng, whole, refused = random.Random(0), Path("whole").read_bytes(), 0
    for _ in range(ROUNDS):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.randrange(256)
        Path("a.parquet").write_bytes(data)
        try:
            read_and_write(Path("a.parquet"))
        except ConfigError:
            refused += 1
    assert 0 < refused < ROUNDS


def test_the_record_of_a_run():
    rng, whole, refused = random.Random(0), (STORED / "out.jsonl.run.json").read_bytes(), 0
    stored, output = Manifest.read(STORED / "out.jsonl.run.json"), Path("out.jsonl")
    for name in ("out.jsonl", "out.jsonl.journal"):
        Path(name).write_bytes((STORED / name).read_bytes())
    with open_prompts(STORED / "in.csv") as prompts:
        for _ in range(ROUNDS):
            changed = json.dumps(damage_value(rng, json.loads(whole))).encode()
            Path("out.jsonl.run.json").write_bytes(rng.choice([changed, damage_bytes(rng, whole)]))
            try:
                check_paths(STORED / "in.csv", output)
                resumed = Output(output, prompts, stored.settings, stored.columns, ())
            except ConfigError:
                refused += 1
            else:
                json.loads(json.dumps(resumed.manifest.model_dump()), parse_constant=no_constant)
    assert 0 < refused < ROUNDS
    assert output.read_bytes() == (STORED / "out.jsonl").read_bytes()


def test_the_page_of_a_damaged_journal():
    rng = random.Random(0)
    header, *lines = (STORED / "out.jsonl.journal").read_text().splitlines()
    for _ in range(ROUNDS):
        damaged, at = lines.copy(), rng.randrange(len(lines))
        damaged[at] = json.dumps(damage_value(rng, json.loads(lines[at])), separators=(",", ":"))
        Path("journal").write_text("\n".join([header, *damaged, ""]))
        assert write_page("journal", "page.html") >= 1  # The other request is whole.
        for entry in re.findall(r'json">(\{.*)</script>', Path("page.html").read_text()):
            json.loads(entry, parse_constant=no_constant)


def test_an_infinite_time_does_not_reach_the_page():
    whole = (STORED / "out.jsonl.journal").read_text()
    Path("journal").write_text(re.sub(r'"(time|ended)":[\d.]+', r'"\1":1e999', whole))
    write_page("journal", "page.html")
    assert ": Infinity" not in Path("page.html").read_text()
