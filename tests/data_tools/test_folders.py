"""Which files a folder or a glob stands for, and what is said of the others."""

import hashlib
import json
import shutil

import datasets
import pytest

from data_tools.rows import rows
from helpers.runs import log, run, run_until
from onepan.errors import UserError


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}))


def listed(folder, pattern=""):
    return [str(path.relative_to(folder)) for path in rows.resolve(str(folder / pattern))]


def texts(path):
    return [row.value["text"] for row in rows.read([str(path)])]


@pytest.mark.parametrize("pattern", ["", "**/*.jsonl", "**"])
def test_the_order_and_the_fingerprint_are_stored_format(pattern, tmp_path, capsys):
    names = ["B.jsonl", "a/10.jsonl", "a/2.jsonl", "a-b/c.jsonl", "a.jsonl"]
    make(tmp_path, *reversed(names), ".hidden/a.jsonl")
    assert listed(tmp_path, pattern) == names
    digests = b"".join(hashlib.sha256((tmp_path / name).read_bytes()).digest() for name in names)
    assert rows.fingerprint([str(tmp_path / pattern)]) == hashlib.sha256(digests).hexdigest()[:16]
    assert capsys.readouterr().out == ""


def test_a_content_digest_follows_the_content_and_the_format_but_not_the_place(tmp_path):
    make(tmp_path, "a.jsonl", "b.jsonl")
    for copy in ("moved.jsonl", "a.csv"):
        shutil.copy(tmp_path / "a.jsonl", tmp_path / copy)
    a, b, moved, table = (
        rows.content_digest(str(tmp_path / n)) for n in ("a.jsonl", "b.jsonl", "moved.jsonl", "a.csv")
    )
    assert a == moved and len({a, b, table}) == 3


def test_every_entry_is_read_or_named_once(tmp_path, capsys):
    make(tmp_path, "data/a.jsonl.zst", "data/bare", "data/a.jsonl.bak", "data/README.md", "elsewhere/b.jsonl")
    data = tmp_path / "data"
    links = {"b.jsonl": "../elsewhere/b.jsonl", "shards": "../elsewhere", "gone.jsonl": "nowhere", "loop": "."}
    for name, target in links.items():
        (data / name).symlink_to(target)
    assert listed(data) == listed(data) == ["a.jsonl.zst", "b.jsonl"]
    said = capsys.readouterr().out
    for name in ("bare", "a.jsonl.bak", "README.md", "shards", "gone.jsonl", "loop"):
        assert said.count(name) == 1, name
    assert listed(data, "**/b.jsonl") == ["b.jsonl", "shards/b.jsonl"]
    assert listed(data / "shards") == ["b.jsonl"]


@pytest.mark.parametrize("pattern", ["", "**/*"])
@pytest.mark.parametrize(
    "stray", ["test/0000.parquet", "gsm_test.parquet", "valSet.csv", "DATASHEET.md", "README.md", "notes.txt"]
)
def test_a_stray_file_is_skipped_and_named(stray, pattern, tmp_path, capsys):
    make(tmp_path, "latest.jsonl", stray)
    assert listed(tmp_path, pattern) == ["latest.jsonl"]
    said = capsys.readouterr().out
    assert f"({stray})" in said and "latest" not in said


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        (["train.jsonl"], ["test.jsonl"], ["NOTES.txt", "stats.json"]),
        (["data/train-00000-of-00001.jsonl"], ["data/validation-00000-of-00001.jsonl"], ["data/test-00000.jsonl"]),
        (["train/a.txt", "train/b.txt"], ["test/a.txt"], ["notes.txt"]),
        (["wiki.train.txt"], ["wiki.valid.txt"], []),
        (["a test of time.txt", "b.txt", "c.txt", "d.txt", "night_train.txt"], [], []),
        (["TinyStories-train.txt"], ["TinyStories-valid.txt"], []),
        (["data.jsonl"], ["held_out.jsonl"], []),
        (["train/unit_tests.jsonl"], [], []),
    ],
)
def test_the_splits_of_a_folder(train, test, others, tmp_path):
    make(tmp_path, *train, *test, *others)
    assert listed(tmp_path) == train
    assert rows.items(rows.test_splits([str(tmp_path)])) == [tmp_path / name for name in test]
    assert len(rows.resolve(f"{tmp_path}:all")) == len(train + test + others)


def test_many_texts_beside_a_table_are_not_taken_for_notes(tmp_path):
    make(tmp_path, "extra.jsonl", *(f"book{n}.txt" for n in range(9)))
    with pytest.raises(UserError, match=":all to read both"):
        listed(tmp_path)


def test_files_that_are_asked_for_need_no_warning(tmp_path, capsys):
    make(tmp_path, "test/0000.jsonl", "gsm_test.jsonl", "a/README.md")
    assert listed(tmp_path / "test") == ["0000.jsonl"]
    assert listed(tmp_path, "*_test.*") == ["gsm_test.jsonl"]
    assert listed(tmp_path, "*/README.md") == ["a/README.md"]
    assert capsys.readouterr().out == ""


def test_a_saved_dataset_gives_its_training_rows_once(tmp_path, capsys):
    expected = [f"row {n}" for n in range(12)]
    train = datasets.Dataset.from_dict({"text": expected})
    datasets.DatasetDict(train=train, test=train.select([0])).save_to_disk(tmp_path, num_shards={"train": 3, "test": 1})
    datasets.load_from_disk(tmp_path)["train"].map(lambda row: {"text": "mapped"})  # leaves a cache among the shards
    assert texts(tmp_path) == texts(tmp_path / "train") == expected
    assert "outside the train split" in capsys.readouterr().out
    assert texts(tmp_path / "test") == ["row 0"]
    (tmp_path / "train" / "data-00001-of-00003.arrow").unlink()
    with pytest.raises(UserError, match=r"data-00001-of-00003\.arrow is missing"):
        texts(tmp_path)


@pytest.mark.parametrize("pattern", ["", "**/*.json*"])
def test_outputs_and_caches_are_no_data(pattern, tmp_path, packed):
    make(tmp_path, "a.jsonl", "runs/1/train_config.json", "runs/1/samples.jsonl", "c/CACHEDIR.TAG", "c/d/a.json")
    shutil.copytree(packed, tmp_path / "packed")
    assert listed(tmp_path, pattern) == ["a.jsonl"]
    assert listed(tmp_path, "runs/*/samples.jsonl") == ["runs/1/samples.jsonl"]


@pytest.mark.parametrize("out", ["run", "."])
@pytest.mark.parametrize("recipe", ["sft", "sft_lora_sudoku"])
def test_a_run_inside_its_data_folder_resumes_and_extends(recipe, out, tmp_path, flags_of):
    shutil.copy(flags_of(recipe)["data"], tmp_path)
    flags = flags_of(recipe, data=tmp_path, out=tmp_path / out, max_steps=2)
    run_until(1, recipe, **flags)
    assert "resuming from" in run(recipe, **flags)
    assert "resuming from" in run(recipe, **flags | {"max_steps": 3})
    assert [line["step"] for line in log(tmp_path / out)] == [1, 2, 3]
