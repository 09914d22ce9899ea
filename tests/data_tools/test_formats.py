"""Each format as its usual writer saves it."""

import csv
import datetime
import gzip
import json
import tracemalloc
from decimal import Decimal

import datasets
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from data_tools.rows import documents, rows
from helpers.chats import INPUTS
from helpers.runs import run
from onepan.errors import UserError

ROWS = [{"prompt": "café, a; b", "completion": 'two\nlines "x"'}, {"prompt": "0012", "completion": "ü"}]
FRAME = pandas.DataFrame(ROWS)
TABLE = pyarrow.Table.from_pylist(ROWS)
CHAT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]


def read(path):
    return [row.value for row in rows.read([str(path)], ("prompt", "completion"))]


def written(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def write_zstd(path):
    """A frame for each row, as joined files have."""
    path.write_bytes(b"".join(pyarrow.compress(json.dumps(row).encode(), "zstd", asbytes=True) for row in ROWS))


def write_arrow_stream(path):
    with pyarrow.ipc.new_stream(str(path), TABLE.schema) as writer:
        writer.write_table(TABLE)


WRITERS = {
    "a.jsonl": ("json", lambda path: written(path, FRAME.to_json(orient="records", lines=True))),
    "a.json": ("json", lambda path: written(path, json.dumps(ROWS, indent=1))),
    "a.jsonl.zst": ("json", write_zstd),
    "a.csv": ("csv", lambda path: written(path, FRAME.to_csv())),
    "a.csv.gz": ("csv", lambda path: path.write_bytes(gzip.compress(FRAME.to_csv(index=False).encode()))),
    "semicolons.csv": ("semicolon csv", lambda path: written(path, FRAME.to_csv(sep=";"))),
    "a.tsv": ("csv", lambda path: written(path, FRAME.to_csv(sep="\t"))),
    "a.parquet": ("arrow", lambda path: pyarrow.parquet.write_table(TABLE, path)),
    "file.arrow": ("arrow", lambda path: pyarrow.feather.write_feather(TABLE, path)),
    "stream.arrow": ("arrow", write_arrow_stream),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_is_read_with_its_origin(name, tmp_path):
    origin, write = WRITERS[name]
    write(path := tmp_path / name)
    assert [(row.value, row.origin) for row in rows.read([str(path)])] == [(row, origin) for row in ROWS]
    assert [piece.text for piece in documents.read([str(path)], "completion")] == [row["completion"] for row in ROWS]


@pytest.mark.parametrize("rename", ["{}.bak", "train", "data.txt"])
@pytest.mark.parametrize("name", WRITERS)
def test_a_table_under_another_name_is_refused(name, rename, tmp_path):
    WRITERS[name][1](path := tmp_path / rename.format(name))
    for reader in (rows.read, documents.read):
        with pytest.raises(
            UserError, match=r"end its name in|call it \.jsonl or \.csv|save the file as UTF-8|cannot be read"
        ):
            list(reader([str(path)]))


def test_lines_above_a_header_are_named(tmp_path, capsys):
    assert read(written(tmp_path / "a.csv", "My data\n" + FRAME.to_csv())) == ROWS
    assert "line 2 is the header" in capsys.readouterr().out


def test_a_short_row_is_remarked_on(tmp_path):
    path = written(tmp_path / "a.tsv", "prompt\tcompletion\na\tbroken\nline\n")
    assert [row.notes for row in rows.read([str(path)])] == [set(), {"with fewer cells than the header"}]


@pytest.mark.parametrize(
    "lines",
    [
        ["[1] A footnote.", "[2] Another."],
        ["{name} is a placeholder", "and so is {this}"],
        ["Hello, world", "Goodbye, moon", "Again, please"],
        ["text", "is what follows"],
        ["Question, answer", "Thesis, antithesis"],
        ["Question, answer me", "in plain words"],
        ['{"title": "front matter"}', "Then prose.", "More prose."],
    ],
)
def test_prose_stays_text(lines, tmp_path):
    found = rows.read([str(written(tmp_path / "a.txt", "\n".join(lines)))])
    assert [(row.value, row.origin) for row in found] == [(line, "text") for line in lines]


@pytest.mark.parametrize(
    "values",
    [
        [["q", "a"]],
        [["q", "a"], ["r", "b"]],
        [[["q", "a"], ["r", "b"]]] * 2,
        [CHAT],
        [{"messages": CHAT}],
        [{"prompt": CHAT[0], "completion": CHAT[1]}],
        [{"prompt": "q", "data": [{"a": 1}]}],
        [{"data": [{"a": 1}]}] * 2,
    ],
    ids=str,
)
def test_a_line_of_json_is_one_row(values, tmp_path):
    assert read(written(tmp_path / "a.jsonl", "\n".join(map(json.dumps, values)))) == values


@pytest.mark.parametrize("index", [[0, 1], [10, 9], ["x", "y"]], ids=str)
@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_every_orient_of_pandas(orient, index, tmp_path):
    expected = [row | {"messages": CHAT} for row in ROWS]
    pandas.DataFrame(expected, index).to_json(tmp_path / "a.json", orient=orient)
    assert [{name: row[name] for name in row if name != "index"} for row in read(tmp_path / "a.json")] == expected


def test_lists_of_values_and_of_texts(tmp_path):
    assert read(written(tmp_path / "a.json", FRAME.to_json(orient="values"))) == FRAME.values.tolist()
    assert read(written(tmp_path / "c.json", '["one text", "another"]')) == ["one text", "another"]


def test_what_stands_beside_wrapped_rows_is_named(tmp_path, capsys):
    path = written(tmp_path / "a.json", json.dumps({"version": 1, "data": ROWS, "test": ROWS}))
    assert read(path) == read(path) == ROWS
    assert capsys.readouterr().out.count("left out: 'version', 'test'") == 1


@pytest.mark.parametrize(
    "cells",
    [
        [['"Hello," she said.', "a"], ["b", "c"]],
        [['"Hello"', "a"], ["b", '"c"']],
        [['"never closed', "a"], ["b", "c"]],
        [['"opened', "a"], ["b", "c"], ['closed"', "d"]],
        [["a", '"opened'], ["b", "c"], ["d", 'a nail of 5"']],
        [['"opened', "a"], ["b", 'closed"']],
        [["a", "b"]] * 5000 + [['"late"', "c"]],
    ],
    ids=lambda cells: str(cells[-2:]),
)
def test_a_tsv_whose_quotes_may_be_text_is_refused(cells, tmp_path):
    path = written(tmp_path / "a.tsv", "\n".join(map("\t".join, [["prompt", "completion"], *cells])))
    with pytest.raises(UserError, match=r"line \d+: .*save it as JSONL"):
        read(path)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("cell", ['"Hello"', '"open', "a\tb", "a\nb", "a\n\nb\tc", 'a "b" c'])
def test_a_tsv_from_pandas_loses_the_quotes_that_pandas_added(cell, quoting, tmp_path):
    expected = [{"prompt": cell, "completion": "a, b"}, {"prompt": "c", "completion": cell}]
    pandas.DataFrame(expected).to_csv(tmp_path / "a.tsv", sep="\t", index=False, quoting=quoting)
    assert read(tmp_path / "a.tsv") == expected


def test_a_tsv_from_excel_loses_the_quotes_around_a_comma_and_keeps_those_within_a_cell(tmp_path):
    path = written(tmp_path / "excel.tsv", 'prompt\tcompletion\n"a, b"\tsay "c"\n')
    assert read(path) == [{"prompt": "a, b", "completion": 'say "c"'}]


def test_excel_on_windows_is_an_ordinary_file_whose_encoding_is_named(saved, tmp_path):
    path = INPUTS / "excel-on-windows.csv"
    assert read(path)[1] == {"prompt": "0. Was kostet ein Brötchen?", "completion": "Ungefähr 0,60 €."}
    assert "read as Windows-1252" in run("sft", model=saved(), data=path, out=tmp_path, dry_run=True).splitlines()[0]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "It’s “déjà vu” – a naïve façade."),
        ("cp1250", "Zażółć gęślą jaźń, dzień dobry, proszę usiąść."),
        ("cp1251", "Сколько стоит хлеб? Около сорока рублей."),
        ("cp932", "東京の人口はどのくらいですか。"),
        ("gbk", "北京的人口有多少？大约两千万。"),
    ],
)
def test_a_code_page_is_read(encoding, text, tmp_path):
    (tmp_path / "a.csv").write_bytes(("prompt;completion\r\n" + f"{text};{text}\r\n" * 3).encode(encoding))
    assert read(tmp_path / "a.csv") == [{"prompt": text, "completion": text}] * 3


def test_parquet_values_are_those_that_were_written(tmp_path):
    narrow = pyarrow.float32()
    columns = {
        "score": ([0.1, None], narrow),
        "scores": ([[0.3, None], []], pyarrow.list_(narrow)),
        "map": ([{"a": 1.1}, None], pyarrow.map_(pyarrow.string(), narrow)),
        "nested": (
            [{"arguments": {"port": "Brest"}}, {"arguments": None}],
            pyarrow.struct({"arguments": pyarrow.map_(pyarrow.string(), pyarrow.string())}),
        ),
        "count": ([2, None], pyarrow.int64()),
        "price": ([Decimal("1.50"), None], pyarrow.decimal128(5, 2)),
        "day": ([datetime.date(2020, 1, 2), None], pyarrow.date32()),
        "raw": ([b"\xff", b"a"], pyarrow.binary()),
    }
    table = pyarrow.table({name: pyarrow.array(*column) for name, column in columns.items()})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    expected = [{name: cells[n] for name, (cells, _) in columns.items()} for n in range(2)]
    assert repr(read(tmp_path / "a.parquet")) == repr(expected)


def test_objects_that_datasets_stores_as_json_are_parsed(tmp_path):
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_list([{"messages": CHAT}], features).to_parquet(tmp_path / "train.parquet")
    assert read(tmp_path / "train.parquet") == read(f"hf:{tmp_path}") == [{"messages": CHAT}]


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.gz"])
def test_long_rows_are_held_a_few_at_a_time(name, tmp_path):
    text, path = "word " * 2**16, tmp_path / name
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": [text] * 256}), path)
    else:
        path.write_bytes(gzip.compress(json.dumps({"text": text}).encode() + b"\n") * 256)
    next(rows.read([str(path)]))  # imports are not counted
    tracemalloc.start()
    size = sum(len(piece.text) for piece in documents.read([str(path)]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size == 256 * len(text) and peak < size / 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["a", "é", "日本語", "😀", "+AGE-", "\x1b$B", '<?xml encoding="latin-1"?>é'])
def test_a_byte_order_mark_settles_the_encoding(text, encoding, tmp_path):
    (tmp_path / "a.txt").write_bytes(f"\ufeff{text}".encode(encoding))
    assert read(tmp_path / "a.txt") == [text]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["0000301220030300", "Grüße aus Büsum", "plain " * 1000 + "日本語"], ids=len)
def test_utf16_without_a_mark(text, encoding, tmp_path):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read(tmp_path / "a.txt") == [text]


def test_utf8_is_never_taken_for_anything_else(tmp_path):
    short = ["a", "é", "日本", "Bush hid the facts", "+AGE-", "\x01\x02é", "GIF89a é", "# coding: utf-16 é"]
    cut_by_the_sample = ["a" * n + "日😀" for n in (4096, *range(2**18 - 4, 2**18 + 2), 2**20)]
    for text in [*short, *cut_by_the_sample, "中文" * 3000]:
        assert read(written(tmp_path / "a.txt", text)) == [text]


def test_a_hub_dataset_gives_the_same_rows_streamed_and_downloaded(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "repo").mkdir()
    spec, digests = f"hf:{tmp_path / 'repo'}", set()
    for score in (0.1, 0.7):
        table = pyarrow.table({"score": pyarrow.array([score], pyarrow.float32())})
        pyarrow.parquet.write_table(table, tmp_path / "repo" / "train.parquet")
        for download in (False, True):
            assert [(row.value, row.origin) for row in rows.read([spec], (), download)] == [({"score": score}, "arrow")]
        digests |= {rows.content_digest(spec), rows.content_digest(spec)}
    assert len(digests) == 2
