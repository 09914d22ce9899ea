import json
import math
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from helpers import tiny
from helpers.runs import assert_same_gradients, column, gradients, log, run, run_until, weights
from onepan.errors import UserError


@pytest.fixture
def flags(packed, saved, tmp_path):
    shutil.copytree(packed, tmp_path / "data")
    return dict(model=saved(), data=tmp_path / "data", out=tmp_path / "out", max_steps=1)


def documents(blocks, plain=False):
    for block in blocks.tolist():
        document = []
        for token in block:
            document.append(token)
            if token == 0 and not plain:
                yield document
                document = []
        if document:
            yield document


def hf_nats(lm, rows):
    rows = [torch.tensor([row]) for row in rows if len(row) > 1]
    return sum(lm(row, labels=row).loss * (row.shape[1] - 1) for row in rows), sum(row.shape[1] - 1 for row in rows)


@pytest.mark.parametrize("plain", [False, True])
def test_loss_gradient_and_bits_per_byte_equal_the_hf_models(flags, plain):
    run("cpt_packed", **flags, global_batch=22, max_grad_norm=0, plain_blocks=plain, micro_tokens=100)
    lm, out = tiny.model(), flags["out"]
    nats, count = hf_nats(lm, documents(np.load(flags["data"] / "train-00000.npy"), plain))
    (nats / count).backward()
    assert column(out, "loss") == pytest.approx([nats.item() / count], rel=1e-5)
    assert_same_gradients(gradients(out), lm)
    held = list(documents(np.load(flags["data"] / "eval-00000.npy"), plain))
    size = sum(len(token) for row in held for token in tiny.tokenizer().convert_ids_to_tokens(row[1:], True))
    for event, model in (("initial_eval", lm), ("final_eval", AutoModelForCausalLM.from_pretrained(out))):
        nats, count = hf_nats(model, held)
        expected = dict(loss=nats.item() / count, bits_per_byte=nats.item() / math.log(2) / size)
        assert {name: log(out, event)[0][name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_updates_equal_a_plain_pytorch_loop(flags, saved):
    options = dict(max_steps=3, global_batch=22, lr=1e-2, schedule="constant", warmup_ratio=0, weight_decay=0.5)
    run("cpt_packed", **flags | options | dict(model=saved("phi")))
    lm = tiny.model("phi")
    groups = [{"params": [p for p in lm.parameters() if p.ndim == n], "weight_decay": (n - 1) / 2} for n in (1, 2)]
    optimizer, expected = torch.optim.AdamW(groups, 1e-2), []
    for _ in range(3):
        nats, count = hf_nats(lm, documents(np.load(flags["data"] / "train-00000.npy")))
        (nats / count).backward()
        expected.append(torch.nn.utils.clip_grad_norm_(lm.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    assert column(flags["out"], "grad_norm") == pytest.approx(expected, rel=1e-4)
    for name in ("lm_head.bias", "lm_head.weight", "model.final_layernorm.weight"):
        assert (weights(flags["out"])[name] - lm.get_parameter(name)).abs().mean() < 1e-5


def bare(folder, blocks, **manifest):
    folder.mkdir(exist_ok=True)
    np.save(folder / "x.npy", blocks)
    shards = [{"path": "x.npy", "blocks": len(blocks)}]
    (folder / "manifest.json").write_text(json.dumps({"train_shards": shards, **manifest}), encoding="utf-8-sig")
    return folder


def test_a_bare_manifest_and_the_published_flags(flags, saved, tmp_path):
    data = bare(tmp_path / "bare", np.random.RandomState(0).randint(0, 100, (20, 8192)).astype(np.int8))
    published = "--epochs 0.1 --batch-size 1 --grad-accum 1 --lr 2e-5 --warmup-ratio 0.03 --eval-steps 1 --save-steps 1"
    published += " --max-steps 0 --eval-max-batches 1 --num-workers 0 --gradient-checkpointing"
    model = saved(max_position_embeddings=8192)
    printed = run("cpt_packed", *published.split(), model=model, data=data, out=flags["out"])
    assert "1 of its last blocks are held out" in printed and column(flags["out"], "tokens") == [8192, 16384]


def test_folders_mix_by_weight(flags, tmp_path):
    short, long = (bare(tmp_path / str(n), np.ones((8, n), np.int32), seq_len=n) for n in (4, 10))
    run("cpt_packed", **flags | dict(data=[short, long]), weights=[3, 1], global_batch=16)
    assert column(flags["out"], "tokens") == [12 * 4 + 4 * 10]


def test_changed_data_under_the_same_name_is_refused(flags):
    run_until(1, "cpt_packed", **flags | dict(max_steps=2))
    blocks = np.load(flags["data"] / "train-00000.npy")
    blocks[11, 5] += 1
    np.save(flags["data"] / "train-00000.npy", blocks)
    with pytest.raises(UserError, match="--data has other content"):
        run("cpt_packed", **flags | dict(max_steps=2))


def edit_manifest(data, **changes):
    (data / "manifest.json").write_text(json.dumps(json.loads((data / "manifest.json").read_text()) | changes))


SHARD = "train-00000.npy"
FAULTS = {
    "has no manifest.json": lambda data: (data / "manifest.json").unlink(),
    "not valid JSON": lambda data: (data / "manifest.json").write_text("{"),
    f"{SHARD} is in the manifest but missing": lambda data: (data / SHARD).unlink(),
    f"{SHARD} is truncated": lambda data: (data / SHARD).write_bytes((data / SHARD).read_bytes()[:-9]),
    "manifest says 23 blocks": lambda data: edit_manifest(data, train_shards=[{"path": SHARD, "blocks": 23}]),
    "shards must be a list": lambda data: edit_manifest(data, train_shards=[SHARD]),
    "not a table of integers": lambda data: np.save(data / SHARD, np.zeros((22, 32))),
    "id 400, outside the model's vocabulary": lambda data: np.save(data / SHARD, np.full((21, 32), 400)),
    "longer than the context": lambda data: bare(data, np.ones((2, 513), int), seq_len=513),
    "nothing to train on": lambda data: edit_manifest(data, train_shards=[]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_data_is_refused_before_the_run_starts(flags, message):
    FAULTS[message](flags["data"])
    with pytest.raises(UserError, match=message):
        run("cpt_packed", **flags)
    assert not flags["out"].exists()


def test_a_wrong_model_is_refused(flags, tmp_path):
    with pytest.raises(UserError, match="packed with another tokenizer"):
        run("cpt_packed", **flags | dict(model=tiny.save(tmp_path / "other", tok=tiny.tokenizer(390))))
    with pytest.raises(UserError, match=r"--model .*nowhere: cannot load"):
        run("cpt_packed", **flags | dict(model=tmp_path / "nowhere"))
    tiny.model().save_pretrained(tmp_path / "mute")
    with pytest.raises(UserError, match="tokenizer"):
        run("cpt_packed", **flags | dict(model=tmp_path / "mute"))
    tiny.model().model.save_pretrained(tiny.save(tmp_path / "headless"))
    with pytest.raises(UserError, match="lacks 1 weights"):
        run("cpt_packed", **flags | dict(model=tmp_path / "headless"))


def test_an_adapter_folder_is_continued(flags, tmp_path):
    run("cpt_packed", **flags, lora_r=4, lr=1e-2)
    run("cpt_packed", **flags | dict(model=flags["out"], out=tmp_path / "next"))
    assert column(tmp_path / "next", "loss", "initial_eval") == pytest.approx(
        column(flags["out"], "loss", "final_eval")
    )
    assert weights(tmp_path / "next").keys() == weights(flags["out"]).keys()


def test_the_embeddings_phase_leaves_the_body_alone_and_resumes(flags):
    flags |= dict(embeddings_only_steps=2, max_steps=4)
    run_until(3, "cpt_packed", **flags)
    assert "resuming" in run("cpt_packed", **flags)
    before, between, after = (weights(f) for f in (flags["model"], flags["out"] / "embeddings", flags["out"]))
    moved = [name for name in before if not torch.equal(before[name], between[name])]
    assert sorted(moved) == ["lm_head.weight", "model.embed_tokens.weight"]
    assert not any(torch.equal(between[name], after[name]) for name in after)


def test_yarn_extends_the_context_and_the_export_agrees(flags, tmp_path):
    blocks = np.random.RandomState(0).randint(1, 400, (1, 1024))
    data = bare(tmp_path / "long", blocks, seq_len=1024, eval_shards=[{"path": "x.npy", "blocks": 1}])
    run("cpt_packed", **flags | dict(data=data), yarn_factor=4)
    config = json.loads((flags["out"] / "config.json").read_text())
    assert config["max_position_embeddings"] == 2048
    assert config["rope_scaling"] == {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512}
    nats, count = hf_nats(AutoModelForCausalLM.from_pretrained(flags["out"]), blocks.tolist())
    assert column(flags["out"], "loss", "final_eval") == pytest.approx([nats.item() / count], rel=1e-5)
