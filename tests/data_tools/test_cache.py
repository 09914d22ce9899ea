"""The cache of encoded rows: the same examples as without it, reused only when nothing has changed."""

import datetime
import hashlib
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
import pytest

from common import Example
from data_tools import ChatData, ChatFlags, Encoder, PromptData, PromptFlags
from data_tools.chat import shapes
from data_tools.chat.templates import Renderer
from data_tools.chat.tokenizing import Words, ids_of
from data_tools.rows import rows
from data_tools.sets import batches, prompts
from helpers import tiny
from helpers.runs import ROOT, jsonl, run, words
from onepan.errors import UserError

WORDS = tiny.TEXT.split()
ROWS = [{"question": f"Say {n}", "answer": " ".join(WORDS[n : n + n % 9]), "id": n % 2 or None} for n in range(90)]
CACHED = dict(cache_examples=True)


@pytest.fixture(autouse=True)
def small_batches(tmp_path, monkeypatch):
    monkeypatch.setenv("ONEPAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(batches, "BATCH_ROWS", 8)


@pytest.fixture
def flags(saved, tmp_path):
    return dict(model=saved(), data=[str(jsonl(tmp_path / "rows.jsonl", ROWS))], out=str(tmp_path / "run"), eval_rows=0)


def entries():
    return {path: path.stat().st_ino for path in Path(os.environ["ONEPAN_CACHE"]).glob("*/*.arrow")}


def plain(row, encoder):
    return encoder.example(encoder.conversation(row))


def load(flags, encode=None, config=ChatFlags):
    cfg = config(**flags)
    encoder = Encoder.of(cfg)
    data = ChatData(cfg, encoder, encode and partial(encode, encoder=encoder))
    return [data[n].branches[0].ids.tolist() for n in range(len(data))]


def hf(flags):
    tokenizer = tiny.tokenizer()
    chats = [[{"role": "user", "content": r["question"]}, {"role": "assistant", "content": r["answer"]}] for r in ROWS]
    return [tokenizer.apply_chat_template(chat)["input_ids"][:-1] for chat in chats if chat[1]["content"]]


def test_workers_and_a_second_start_give_the_hf_ids_and_the_same_counts(flags, capsys):
    assert load(flags) == hf(flags)
    first, written = capsys.readouterr().out, entries()
    assert "80 of 90 rows kept; 10 dropped: no answer; 45 with an unused column 'id'" in first
    assert load(flags) == hf(flags)
    used, second = capsys.readouterr().out.split("\n", 1)
    assert "read from the cache" in used and second == first and entries() == written and len(written) == 1


def test_the_cache_is_private_and_forgets_what_has_not_been_used_for_a_month(flags):
    for length in (100, 101):
        load(flags | dict(max_length=length))
    recent, old = entries()
    for path, days in ((recent, 29), (old, 31)):
        os.utime(path, (time.time() - 86400 * days,) * 2)
    load(flags)
    assert len(entries()) == 2 and recent in entries() and old not in entries()
    assert recent.parent.stat().st_mode & 0o777 == 0o700


def test_rows_are_encoded_in_other_processes(flags):
    found = load(flags | CACHED, lambda row, encoder: Example.of([0, os.getpid()]))
    assert {ids[1] for ids in found[8:]} - {os.getpid()}


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_rows_are_encoded_whatever_the_default_start_method(flags, method):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(method, force=True)
    try:
        assert load(flags) == hf(flags)
    finally:
        multiprocessing.set_start_method(before, force=True)


def test_what_does_not_change_the_ids_does_not_encode_again(flags, tmp_path):
    run("distill", **flags, teacher=flags["model"], dry_run=True)
    written = entries()
    flags["data"] = shutil.copy(flags["data"][0], tmp_path / "copy.jsonl")
    flags["model"] = shutil.copytree(flags["model"], tmp_path / "model")
    run("distill", **flags | dict(out=tmp_path / "other"), teacher=flags["model"], lr=0.1, max_steps=1)
    assert entries() == written


@pytest.mark.parametrize("change", ["row", "tokenizer", "template", "max_length", "kwargs"])
def test_a_change_of_input_encodes_again(flags, change, tmp_path):
    """Each shows only in the last row, so that the first records cannot give it away."""
    last = {"question": "Last", "answer": "zebra " * 30}
    template = tiny.CHATML.replace("{{ m.content }}", "{{ m.content | replace('Last', word or 'Last') }}")
    jsonl(Path(flags["data"][0]), [*ROWS, last])
    flags["model"] = tiny.save(tmp_path / "model", tok=tiny.tokenizer(template=template))
    before = load(flags)
    tokenizer = tiny.tokenizer(template=template.replace("or 'Last'", "or 'End'") if change == "template" else template)
    tokenizer.add_tokens(["zebra"] if change == "tokenizer" else [])
    tokenizer.save_pretrained(flags["model"])
    jsonl(Path(flags["data"][0]), [*ROWS, last | {"question": "Lost"} if change == "row" else last])
    flags |= {"max_length": dict(max_length=100), "kwargs": dict(chat_template_kwargs='{"word": "x"}')}.get(change, {})
    after = load(flags)
    assert after[:7] == before[:7] and after[-1] != before[-1]


MINE = """
import functools
import helper
LIMIT = 1
TABLE = {"a": {1}}
class Rule:
    size = 1
    def value(self):
        return 1
@functools.cache
def cached():
    return 1
def encode(row, encoder, default=1):
    from common import Example
    import late
    if row.value["question"] != "Say 89":
        return Example.of([0, 0])
    found = [LIMIT, max(TABLE["a"]), Rule.size, Rule().value(), cached(), default]
    found += [helper.VALUE, late.value(), encode.attribute]
    return Example.of([0, sum(found) + 1])
encode.attribute = 1
"""


@pytest.mark.parametrize(("file", "old"), [("rules.py", "size = 1"), ("helper.py", "1"), ("inner.py", "1")])
def test_a_change_to_the_users_code_encodes_again(flags, file, old, tmp_path, monkeypatch):
    texts = {"rules.py": MINE, "late.py": "import inner\ndef value():\n    return inner.VALUE"}
    texts |= {"helper.py": "VALUE = 1", "inner.py": "VALUE = 1"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def last_id():
        try:
            return load(flags | CACHED, __import__("rules").encode)[-1][1]
        finally:
            for name in ("rules", "helper", "late", "inner"):
                sys.modules.pop(name, None)

    assert last_id() == last_id() == 10 and len(entries()) == 1
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, old + "1"))
    assert last_id() == 20


@dataclass(kw_only=True)
class Config(ChatFlags):
    extra: int = 1

    @property
    def last(self):
        return self.extra + self.seed


@pytest.mark.parametrize(("change", "expected"), [(dict(extra=2), 2), (dict(seed=4), 5), (dict(lr=0.5), 1)])
def test_with_cache_examples_the_recipes_flags_count(flags, change, expected):
    def last_id(**change):
        cfg = Config(**flags, **change)
        encode = lambda row, encoder: Example.of([0, cfg.last * (row.value["question"] == "Say 89")])  # noqa: E731
        return load(flags | CACHED | change, encode, Config)[-1][1]

    assert (last_id(), last_id(**change)) == (1, expected)
    assert len(entries()) == (1 if "lr" in change else 2)


def test_a_recipes_function_runs_at_every_start_and_in_order(flags):
    seen = []

    def counting(row, encoder):
        seen.append(row.where)
        return Example.of([0, len(seen)])

    assert [ids[1] for _ in range(2) for ids in load(flags, counting)] == list(range(1, 181))
    assert not entries()


@pytest.mark.parametrize("kind", ["subclass", "class", "instance"])
def test_an_edited_encoder_runs_at_every_start(flags, kind, tmp_path, monkeypatch):
    def example(*arguments):
        is_last = arguments[-1].row.value["question"] == "Say 89"
        return Example.of([0, int((tmp_path / "number").read_text()) * is_last])

    cfg = ChatFlags(**flags)
    encoder = (type("Mine", (Encoder,), {"example": example}) if kind == "subclass" else Encoder).of(cfg)
    if kind != "subclass":
        monkeypatch.setattr(Encoder if kind == "class" else encoder, "example", example)
    for number in (7, 8):
        (tmp_path / "number").write_text(str(number))
        assert ChatData(cfg, encoder)[89].branches[0].ids[1] == number


@pytest.mark.parametrize("owner", [shapes, Renderer], ids=["a helper", "a method"])
def test_a_patch_to_the_reader_runs_at_every_start(flags, owner, monkeypatch):
    name = "conversation" if owner is shapes else "turn"
    own = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: own(*arguments))
    assert load(flags) == hf(flags) and not entries()


def test_an_error_in_a_worker_names_its_row_and_leaves_no_entry(flags):
    jsonl(Path(flags["data"][0]), [*ROWS, {"question": "Q", "answer": ["a", "b"]}])
    with pytest.raises(UserError, match="line 91: expected text"):
        load(flags)
    with pytest.raises(ZeroDivisionError, match=r"while encoding .*line 51") as caught:
        load(flags | CACHED, lambda row, encoder: Example.of([0, 1 // (row.value["question"] != "Say 50")]))
    assert caught.traceback[-1].name == "<lambda>"
    assert not entries() and not list(Path(os.environ["ONEPAN_CACHE"]).glob("*/*.partial"))


def test_a_damaged_entry_is_replaced_and_an_unwritable_cache_is_done_without(flags, monkeypatch, capsys):
    load(flags)
    (path,) = entries()
    path.write_bytes(path.read_bytes()[:-100])
    assert load(flags) == hf(flags)
    monkeypatch.setenv("ONEPAN_CACHE", flags["data"][0])
    assert load(flags) == hf(flags) and "is kept in memory" in capsys.readouterr().out


def slowly(row, encoder):
    time.sleep(0.01)
    return plain(row, encoder)


def writer(flags):
    """A process that fills the cache, once it is well under way."""
    process = multiprocessing.get_context("fork").Process(target=load, args=(flags | CACHED, slowly))
    process.start()
    while not (list(Path(os.environ["ONEPAN_CACHE"]).glob("*/*.partial")) and psutil.Process(process.pid).children()):
        assert process.is_alive()
        time.sleep(0.002)
    return process


def test_a_second_writer_waits_for_the_first(flags, monkeypatch):
    first = writer(flags)
    monkeypatch.setattr(batches, "write", lambda *_: pytest.fail("encoded twice"))
    assert load(flags | CACHED, slowly) == hf(flags)
    first.join()
    assert first.exitcode == 0 and len(entries()) == 1


def test_a_killed_writer_leaves_no_entry_and_no_worker(flags):
    first = writer(flags)
    children = psutil.Process(first.pid).children()
    os.kill(first.pid, signal.SIGKILL)
    first.join()
    assert not entries()
    assert load(flags | CACHED, slowly) == hf(flags)  # the workers have let go of the lock
    for child in children:
        with suppress(psutil.NoSuchProcess):  # it has ended, and been reaped
            assert child.status() == psutil.STATUS_ZOMBIE


def test_a_batch_of_long_rows_is_small(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_BYTES", 2000)
    path = jsonl(tmp_path / "long.jsonl", [{"text": "x" * 1000}] * 6)
    assert [len(batch) for batch in batches.Job(str(path), (), dict, None, None).batches()] == [2, 2, 2]


def on_a_node_of_its_own(flags, folder):
    os.environ["ONEPAN_CACHE"], usual = f"{folder}/node-{os.environ['RANK']}", os.environ["ONEPAN_CACHE"]
    try:
        return load(flags), len(entries())
    finally:
        os.environ["ONEPAN_CACHE"] = usual


def test_each_node_fills_its_own_disk(ranks, flags, tmp_path):
    assert ranks.call(on_a_node_of_its_own, flags, tmp_path) == [(hf(flags), 1)] * 2


@pytest.mark.slow
def test_another_process_finds_the_entry(flags):
    command = [sys.executable, ROOT / "recipes" / "dpo.py", "--dry-run", "--cache-examples"]
    jsonl(Path(flags["data"][0]), [row | {"chosen": "A", "rejected": "B"} for row in ROWS])
    for seed in "12":
        subprocess.run([*command, *words(**flags)], env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
    assert len(entries()) == 1


def test_problems_from_the_cache_are_those_of_the_file(flags, tmp_path, capsys):
    columns = {
        "question": [f"Say {n}" for n in range(60)],
        "answer": [["4", "four"] if n % 3 else [] for n in range(60)],
        "price": [Decimal(n) / 4 for n in range(60)],
        "day": [datetime.date(2020, 1, 1 + n % 9) for n in range(60)],
        "moment": [datetime.datetime(2020, 1, 1, n % 9) for n in range(60)],
        "span": [datetime.timedelta(seconds=n / 2) for n in range(60)],
        "tests": [{"input": b"\xff", "sizes": [n, None]} for n in range(60)],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    cfg = PromptFlags(**flags | dict(data=[str(tmp_path / "a.parquet")]))
    encoder = Encoder.of(cfg)
    data = PromptData(cfg, encoder, need_answers=True)
    printed, _ = capsys.readouterr().out.split("the first prompt:")
    expected = prompts.with_answers(prompts.read(cfg.data, encoder, None))
    assert printed == capsys.readouterr().out and "60 with an unused column 'price'" in printed
    assert [(p.ids.tolist(), *p[1:]) for p in data.train] == [(p.ids.tolist(), *p[1:]) for p in expected]
    assert [p.columns for p in data.train] == [r.original for r in rows.read(cfg.data) if r.original["answer"]]
    assert data.train[0].answers == ["4", "four"] and data.columns == list(columns)
    stated = (p.ids.tobytes() + json.dumps(p.columns, default=str, sort_keys=True).encode() for p in expected)
    assert data.fingerprints["data"] == hashlib.sha256(b"".join(stated)).hexdigest()[:16]
    assert data.train.lengths.tolist() == [len(problem.ids) for problem in expected]


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "phrase", "stripping", "numbered"])
def test_remembering_words_gives_the_tokenizers_own_ids(kind):
    from tokenizers import AddedToken

    backend = tiny.tokenizer(600, sentencepiece=kind == "sentencepiece").backend_tokenizer
    more = {"phrase": "a b", "stripping": AddedToken("<a>", rstrip=True), "numbered": "<1>"}
    backend.add_tokens([more[kind]] if kind in more else [])
    remembering, draws = Words(backend), np.random.default_rng(0)
    alphabet = [*"ab  \n\t.,'s=+<>_019é字\u00a0", "<|im_end|>", "<a>", "<1>", " the", "'ll"]
    for text in [tiny.TEXT[:20000], *("".join(draws.choice(alphabet, n % 20)) for n in range(2000))]:
        assert remembering.ids(text) == ids_of(backend, text), text
    assert remembering.remembers == (kind in ("bytes", "numbered"))
