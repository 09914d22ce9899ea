"""Values ride on examples, and reach the batch as tensors."""

import numpy as np
import pytest
import torch

from common import Batch, Example
from data_tools import ChatData, ChatFlags, Encoder
from helpers.oracle import CPU
from helpers.runs import jsonl

FIRST = Example.of([1, 2, 3], [1, 2], first_target=1).with_values(weight=2, pair=[0.5, 1.5])
SECOND = Example.of([4, 5, 6], first_target=2).with_values(weight=0.25, pair=[2.0, 3.0])
EXAMPLES = [FIRST.with_target_values(keep=[True, False, True]), SECOND.with_target_values(keep=[False])]


def test_a_batch_gives_them_by_target_and_by_example():
    batch = Batch(EXAMPLES, [0, 1], CPU)
    assert batch["weight"].tolist() == [2, 2, 2, 0.25] and batch["weight"].dtype == torch.float32
    assert batch["keep"].tolist() == [True, False, True, False]
    assert batch.values("pair").tolist() == [[0.5, 1.5], [2, 3]]
    assert batch.per_example(batch["pair"]).tolist() == [[1.5, 4.5], [2, 3]]
    assert batch.per_branch(batch["weight"]).tolist() == [4, 2, 0.25]


def test_an_idle_ranks_batch_has_the_same_shapes_and_types():
    batch = Batch([], [], CPU, like=EXAMPLES)
    assert batch.values("pair").shape == batch["pair"].shape == (0, 2) and batch["keep"].dtype == torch.bool


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"'weight' must be a number.*'0\.5'"):
        FIRST.with_values(weight="0.5")
    with pytest.raises(ValueError, match="has 3 targets"):
        FIRST.with_target_values(keep=[1, 2])
    with pytest.raises(KeyError, match="no value 'keep'"):
        Batch([EXAMPLES[0], SECOND], [0, 1], CPU)["keep"]


def read(model, path, weigh):
    cfg = ChatFlags(model=model, data=[str(path)], out="-")
    encoder = Encoder.of(cfg)

    def encode(row):
        example = encoder.example(encoder.conversation(row))
        ramp = np.arange(2 * example.n_targets).reshape(-1, 2)[:, ::-1]
        return example.with_values(weight=row.value["weight"]).with_target_values(ramp=ramp) if weigh else example

    data = ChatData(cfg, encoder, encode)
    held_out = [example.branches[0].ids.tolist() for example in data.held_out]
    values = [(e.values["weight"].item(), e.target_values["ramp"][0].tolist()) for e in data.held_out if weigh]
    return data.fingerprints, held_out, values


def test_they_count_in_the_fingerprint_but_not_in_the_held_out_split(ranks, saved, tmp_path):
    rows = [{"prompt": f"{n}", "completion": "a", "weight": n / 10} for n in range(60)]
    plain, weighted = (read(saved(), jsonl(tmp_path / "a.jsonl", rows), weigh) for weigh in (False, True))
    assert ranks.call(read, saved(), tmp_path / "a.jsonl", True) == [weighted] * 2
    rows[7]["weight"] = 9
    changed = read(saved(), jsonl(tmp_path / "a.jsonl", rows), True)
    assert plain[1] == weighted[1] == changed[1] and len(plain[1]) == 3
    assert plain[0] != weighted[0] != changed[0] and plain[0].items() < weighted[0].items()
    assert all(ramp == [1, 0] and weight in [n / 10 for n in range(60)] for weight, ramp in weighted[2])
