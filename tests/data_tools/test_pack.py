import gzip
import json

import numpy as np
import pytest

import data_tools.pack
from data_tools.rows import documents
from helpers import tiny
from helpers.chats import INPUTS
from helpers.ranks import Job
from helpers.runs import jsonl, run, words
from onepan.errors import UserError
from onepan.weights import vocab


def pack(tmp_path, data, tokenizer, name="out", **flags):
    run("data_tools.pack", data=data, tokenizer=tokenizer, out=tmp_path / name, **{"seq_len": 16} | flags)
    manifest = json.loads((tmp_path / name / "manifest.json").read_text())
    splits = [[np.load(tmp_path / name / e["path"]) for e in manifest[f"{s}_shards"]] for s in ("train", "eval")]
    return manifest, *([block.tolist() for shard in shards for block in shard] for shards in splits)


def test_every_token_is_packed_or_reported(tmp_path, saved):
    tok, texts = tiny.tokenizer(), ["~" * n for n in (1, 16, 17, 48)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    manifest, train, held = pack(tmp_path, tmp_path / "a.jsonl", saved(), shard_tokens=48)
    stream = [n for text in texts for n in [*tok.encode(text), tok.eos_token_id]]
    assert manifest["tokens"] == {"read": 86, "train": 64, "eval": 16, "remainder": 6} and len(stream) == 86
    assert np.ravel(train + held).tolist() == stream[:80]
    assert [entry["blocks"] for entry in manifest["train_shards"]] == [3, 1] and manifest["documents"] == 4


@pytest.mark.parametrize("kind", [{}, {"bos": True}, {"sentencepiece": True, "bos": True}], ids=str)
def test_a_long_file_in_pieces_equals_the_file_tokenized_whole(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "PIECE", 300)
    tok, text = tiny.tokenizer(600, **kind), tiny.TEXT[:30000] + " naïve 日本語"
    tok.save_pretrained(tmp_path / "tok")
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(text.replace("\n", "\r\n").encode("utf-8-sig")))
    manifest, train, held = pack(tmp_path, tmp_path / "a.txt.gz", tmp_path / "tok", eval_fraction=0.1)
    stream = [*tok.encode(text), tok.eos_token_id]
    blocks = [stream[at : at + 16] for at in range(0, len(stream) - 15, 16)]
    assert held == blocks[9::10] and train == [block for n, block in enumerate(blocks) if n % 10 != 9]
    assert manifest["tokens"]["read"] == len(stream) and manifest["bytes"]["read"] == len(text.encode())
    table = vocab.token_bytes(tok)
    assert b"".join(table[n] for n in stream).lstrip() == text.encode().lstrip()


def documents_in(blocks, end):
    """The whole ones."""
    return [tuple(ids) for ids in np.split(np.ravel(blocks), np.flatnonzero(np.ravel(blocks) == end) + 1)[:-1]]


def test_whole_documents_are_held_out_with_their_copies_and_end_in_end_of_text(tmp_path):
    tok = tiny.tokenizer()
    tok.eos_token = "<|im_end|>"
    tok.save_pretrained(tmp_path / "tok")
    data, end = INPUTS / "documents-for-a-chat-tokenizer.jsonl", tok.convert_tokens_to_ids("<|endoftext|>")
    whole = {(*tok.encode(json.loads(line)["text"]), end) for line in data.read_text().splitlines()}
    manifest, *splits = pack(tmp_path, [data, data], tmp_path / "tok", eval_fraction=0.1)
    train, held = (set(documents_in(blocks, end)) for blocks in splits)
    assert manifest["eos_token_id"] == end and len(held) > 1 and not train & held and train | held == whole
    manifest, train, _ = pack(tmp_path, data, tmp_path / "tok", "other", end_token="<|im_end|>")
    assert manifest["eos_token_id"] == tok.eos_token_id and documents_in(train, tok.eos_token_id)
    with pytest.raises(UserError, match="has no token <nothing>"):
        pack(tmp_path, data, tmp_path / "tok", "third", end_token="<nothing>")


def test_a_folders_test_split_is_held_out_and_its_documents_are_not_trained_on(tmp_path, saved):
    (tmp_path / "set").mkdir()
    for name, marks in (("train", "~^"), ("test", "^")):
        jsonl(tmp_path / "set" / f"{name}.jsonl", [{"text": mark * 15} for mark in marks])
    manifest, train, held = pack(tmp_path, tmp_path / "set", saved())
    assert [tiny.tokenizer().decode(block[:-1]) for block in train + held] == ["~" * 15, "^" * 15]
    assert manifest["tokens"] == {"read": 48, "train": 16, "eval": 16, "dropped": 16, "remainder": 0}


def test_markers_in_the_text_stay_text_unless_asked(tmp_path, saved):
    (tmp_path / "a.txt").write_text("one two <|endoftext|>" * 20)
    assert 0 not in np.ravel(pack(tmp_path, tmp_path / "a.txt", saved())[1])
    assert 0 in np.ravel(pack(tmp_path, tmp_path / "a.txt", saved(), "other", special_tokens=True)[1])


def test_a_named_column_and_separate_evaluation_text(tmp_path, saved):
    (tmp_path / "a.csv").write_text("id;Story\n1;" + "~" * 31)
    (tmp_path / "b.txt").write_text("^" * 15)
    _, train, held = pack(tmp_path, tmp_path / "a.csv", saved(), text_column="story", eval_data=tmp_path / "b.txt")
    assert [tiny.tokenizer().decode(block, skip_special_tokens=True) for block in train + held] == [
        "~" * 16,
        "~" * 15,
        "^" * 15,
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "hi"}', "less than one block"),
        ('{"story": "hi"}', "line 1: no column text .* found story"),
        ('{"text": "a"}\n{"text": 5}', "line 2: expected text"),
        ('{"text": "\\ud83d"}', "half of a Unicode character"),
    ],
)
def test_bad_input_leaves_nothing_behind(content, message, tmp_path, saved):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(UserError, match=message):
        pack(tmp_path, tmp_path / "a.jsonl", saved())
    assert not list((tmp_path / "out").iterdir())


def test_packed_data_is_not_overwritten(packed, saved):
    with pytest.raises(UserError, match="already holds"):
        run("data_tools.pack", data=packed.parent / "00.txt", tokenizer=saved(), out=packed)


@pytest.mark.slow
def test_a_second_pack_on_one_folder_is_refused_and_harms_nothing(tmp_path, saved, monkeypatch):
    (tmp_path / "a.txt").write_text("~" * 159)
    write = data_tools.pack.write

    def write_and_pack_again(*arguments):
        manifest = write(*arguments)
        second = words(data=tmp_path / "a.txt", tokenizer=saved(), out=arguments[-1].parent)
        job = Job.of("data_tools.pack", second, tmp_path / "said")
        assert job.finish() == [2] and "in use by a pack" in job.printed
        return manifest

    monkeypatch.setattr(data_tools.pack, "write", write_and_pack_again)
    _, train, held = pack(tmp_path, tmp_path / "a.txt", saved(), shard_tokens=32)
    assert len(train + held) == 10


def test_packs_inside_the_corpus_are_no_part_of_it(tmp_path, saved):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "a.txt").write_text("~" * 63)
    (tmp_path / "b.txt").write_text("^" * 63)
    with pytest.raises(UserError, match="holds some of the data"):
        pack(tmp_path, tmp_path, saved(), "texts")
    assert pack(tmp_path, tmp_path, saved(), "first") == pack(tmp_path, tmp_path, saved(), "second")


def test_unused_columns_are_named_once_with_a_count(tmp_path, saved):
    (tmp_path / "a.csv").write_text(f"text,title,empty\n{'~' * 40},a,\nb,,\n,c,\n")
    said = run("data_tools.pack", data=tmp_path / "a.csv", tokenizer=saved(), out=tmp_path / "out", seq_len=16)
    assert "3 rows; 1 skipped for having no text; 2 with an unused column 'title'\n" in said
    assert said.count("an unused") == 1


def test_a_batch_of_long_rows_is_bounded_by_its_size(tmp_path):
    text = "word " * 2**18
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": text}) * 3)
    batches = data_tools.pack.batches(documents.read([str(tmp_path / "a.jsonl")]))
    sizes = [sum(len(piece.text) for piece in batch) for batch in batches]
    assert sum(sizes) == 3 * len(text) and max(sizes) < len(text)
