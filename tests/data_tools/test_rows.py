"""Files as people save them."""

import bz2
import gzip
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest

from data_tools.rows import rows
from data_tools.rows.text_files import MAX_ROW
from onepan.errors import UserError

ROWS = [{"prompt": "café; a, b", "completion": 'two\nlines "x"'}, {"prompt": "0012", "completion": "ü"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,completion\n"café; a, b","two\nlines ""x"""\n0012,ü\n'
FILES = {
    "a.jsonl": JSONL.encode(),
    "bom.jsonl": JSONL.encode("utf-8-sig") + b"\x1a",
    "utf16.JSONL": JSONL.replace("\n", "\r\n").encode("utf-16"),
    "no-mark.jsonl": JSONL.encode("utf-16-le"),
    "blank.jsonl": ("\n" + JSONL.replace("\n", "\n  \n{}\n")).encode(),
    "array.jsonl": json.dumps(ROWS, indent=2).encode(),
    "lines.json": JSONL.encode(),
    "wrapped.json": json.dumps({"data": ROWS}).encode(),
    "case.jsonl": JSONL.replace("prompt", "Prompt ").encode(),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.jsonl.bz2": bz2.compress(JSONL.encode(), 1),
    "a.csv.xz": lzma.compress(CSV.encode()),
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "title.csv": ("My data, by prompt,\n,\n" + CSV + ",\n").encode(),
    "semicolons.csv": 'sep=;\nPrompt;Completion;\n"café; a, b";"two\nlines ""x""";\n0012;ü;\n'.encode(),
    "tabs.tsv": 'prompt\tcompletion\ncafé; a, b\t"two\nlines ""x"""\n0012\tü\n'.encode("utf-16"),
}


def read(*specs):
    return [row.value for row in rows.read([str(spec) for spec in specs], ("prompt", "completion"))]


@pytest.mark.parametrize("name", FILES)
def test_the_same_rows_however_saved(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name) == ROWS


def test_parquet_folders_and_globs(tmp_path):
    (tmp_path / "sub").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS[1:]), tmp_path / "sub" / "b.parquet")
    (tmp_path / "a.jsonl").write_text(json.dumps(ROWS[0]))
    for junk in ("README.md", "LICENSE.txt", "._a.jsonl", "picture.png"):
        (tmp_path / junk).write_text("junk")
    assert read(tmp_path) == ROWS and read(tmp_path / "**" / "*.parquet") == ROWS[1:]


def test_a_dataset_repository_streams_through_the_datasets_library(tmp_path):
    (tmp_path / "train.jsonl").write_text(json.dumps(ROWS[0]))
    (tmp_path / "test.jsonl").write_text(json.dumps(ROWS[1]))
    assert read(f"hf:{tmp_path}", f"hf:{tmp_path}:test") == ROWS
    with pytest.raises(UserError, match="cannot be read from the hub"):
        read(f"hf:{tmp_path}:validation")


def test_a_list_of_messages_is_one_row(tmp_path):
    chat = [{"content": 'a "b"', "role": "user"}, {"content": "c", "role": "assistant"}]
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(chat)}\n" * 2)
    (tmp_path / "b.json").write_text(json.dumps([chat, chat], indent=1))
    assert read(tmp_path / "a.jsonl") == read(tmp_path / "b.json") == [chat, chat]


def test_rows_across_read_boundaries_keep_their_line_numbers(tmp_path):
    values = [{"prompt": "é" * (n * 7919 % 150_000), "n": n} for n in range(40)]
    (tmp_path / "a.json").write_text("[\n" + ",\n".join(map(json.dumps, values)) + "]")
    found = list(rows.read([str(tmp_path / "a.json")]))
    assert [row.value for row in found] == values and found[-1].where.endswith("line 41")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL.encode() + b'{"prompt": 1\n{"prompt": 2}\n', "a.jsonl, line 3: not valid JSON"),
        ("a.json", json.dumps(ROWS).encode()[:-1], "ends inside its array"),
        ("a.jsonl", b"[" * 10**5, "nested more than 100 deep"),
        ("a.jsonl", b'{"prompt": ' + b"[" * 700 + b"]" * 700 + b"}", "line 1: the row is nested more than 100 deep$"),
        ("a.jsonl", JSONL.encode() + b'{"prompt": "a", "prompt": "b"}', "line 3: the key 'prompt' stands twice"),
        ("a.jsonl", b'{"messages": [{"content": "a", "content": "b"}]}', "the key 'content' stands twice"),
        ("a.jsonl", b'{"prompt": "a", "Prompt": "b"}', "line 1: two columns are called prompt"),
        ("a.csv", b"prompt,note,note\na,b,c\n", "two columns are called note"),
        ("a.csv", b"prompt,,completion\na,b,c\n", "line 2: column 2 holds text, but has no name"),
        ("a.csv", b",prompt,completion\nA passage.,b,c\n", "line 2: column 1 holds text, but has no name"),
        ("a.csv", b"prompt\n" + b"a\n" * 10**6 + b"caf\xe9", "a.csv, line 1000002: not utf-8 text"),
        ("a.csv", CSV.encode() + b"a,b,c\n", "a.csv, line 5: 3 cells under a header of 2"),
        ("a.csv", CSV.encode() + b'"open,b\nc,d\n', "a.csv, line 5: unexpected end of data"),
        ("a.csv", b"prompt,Prompt\na,b\n", "two columns"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "cannot be read"),
        ("a.parquet", b"nonsense", "not a readable Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"prompt": "'), ("a.csv", "prompt\n"), ("a.txt", "")])
def test_an_oversized_row_is_refused(name, start, tmp_path):
    (tmp_path / name).write_text(start + "a" * (MAX_ROW + 5))
    with pytest.raises(UserError, match="longer than 16,777,216"):
        read(tmp_path / name)


@pytest.mark.parametrize(
    "spec", ["nowhere.jsonl", "no/where.jsonl", "*.nothing", "data/typo", "dta/train", "Data/a:test"]
)
def test_a_wrong_path_is_not_taken_for_a_hub_dataset(spec, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"no such file|matches no file"):
        rows.resolve(spec)


@pytest.mark.parametrize("spec", ["openai/gsm8k:main:train[:100]", "owner/name:test", "hf:dta/train"])
def test_the_hub_is_named_when_it_is_used(spec, tmp_path, monkeypatch, capsys):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    assert rows.resolve(spec) == [spec.removeprefix("hf:")] and "Hugging Face hub" in capsys.readouterr().out


def test_a_hub_dataset_lists_its_configs_and_can_be_sliced(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (repo := tmp_path / "repo").mkdir()
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in ("main", "socratic"))
    (repo / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    for name in ("main", "socratic"):
        (repo / f"{name}.jsonl").write_text(JSONL)
    with pytest.raises(UserError, match=r"CONFIG:SPLIT, with one of main, socratic$"):
        read(f"hf:{repo}")
    assert read(f"hf:{repo}:main:train[:1]") == ROWS[:1] and read(f"hf:{repo}:main:train[1:]") == ROWS[1:]
    assert rows.content_digest(f"hf:{repo}:main:train[:1]") != rows.content_digest(f"hf:{repo}:main:train[1:]")
