import gc
from functools import cache

import harness
import pytest
import tiny
import torch

torch.set_num_threads(1)  # the models are too small to gain from more


def pytest_collection_modifyitems(items):
    for item in items:
        if "ranks" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _fast_collection():
    gc.freeze()  # otherwise every collection walks all of torch and transformers


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    pool = harness.Ranks(tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.stop()


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny model of a family, with its tokenizer."""
    return cache(lambda family="llama", **changes: tiny.save(tmp_path_factory.mktemp(family), family, **changes))


@pytest.fixture(scope="session")
def packed(tmp_path_factory, saved):
    """22 blocks of 32 tokens to train on and 3 held out, from documents of many lengths."""
    folder = tmp_path_factory.mktemp("packed")
    start = 0
    for n in range(21):
        length = 5 + n * 37 % 130
        (folder / f"{n:02d}.txt").write_text(tiny.TEXT[start : start + length])
        start += length
    out = folder / "out"
    harness.run("data_tools.pack", data=folder, tokenizer=saved(), seq_len=32, out=out, eval_fraction=0.125)
    return out


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Seven rows that every chat recipe can read, with answers of 1 to 40 words or so."""
    words = tiny.TEXT.split()
    rows = [
        {
            "prompt": f"Say {n}:",
            "completion": " ".join(words[n : n + length]),
            "chosen": " ".join(words[n : n + length]),
            "rejected": " ".join(words[n + 50 : n + 55]),
        }
        for n, length in enumerate([1, 3, 12, 2, 7, 1, 20])
    ]
    return harness.jsonl(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", rows)
