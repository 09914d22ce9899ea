import json
import math

import pytest

from data_tools.chat.encoder import Encoder
from data_tools.chat.shapes import sides_of
from data_tools.rows.row import Row
from helpers import tiny
from helpers.cases import reworded
from helpers.chats import FORGETFUL, TIGHT, messages
from helpers.oracle import checked, first_batch, hf_logp, trl_arguments
from helpers.runs import assert_same_gradients, column, gradients, jsonl, log, run, run_until
from onepan.tree.batch import Batch
from recipes import dpo


@pytest.fixture
def flags(saved, pairs, tmp_path):
    return dict(model=saved(), data=pairs, out=tmp_path / "out", max_steps=1)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_loss_and_gradients_equal_trls(pairs, smoothing, tmp_path):
    import datasets
    import torch
    import trl

    rows = [json.loads(line) for line in pairs.read_text().splitlines()]
    rows = [
        {"prompt": messages(r["prompt"])} | {k: messages("", r[k])[1:] for k in ("chosen", "rejected")} for r in rows
    ]
    tokenizer, policy, reference = tiny.tokenizer(template=TIGHT), tiny.model(), tiny.model(seed=1)
    cfg = dpo.Config(model="m", data=["d"], out="o", label_smoothing=smoothing, beta=0.02)
    examples = [dpo.example_of(Row("", row), Encoder(tokenizer)) for row in rows]
    batch = Batch(examples, range(7), torch.device("cpu"))
    model = checked(policy)
    start = dpo.by_side(batch, checked(reference)(batch).score).detach().numpy()
    batch = Batch([e.with_values(reference=sums) for e, sums in zip(examples, start)], range(7), torch.device("cpu"))
    loss = dpo.pair_terms(batch, model(batch).logp, cfg)["loss"].mean()
    loss.backward()

    arguments = trl_arguments(trl.DPOConfig, tmp_path, beta=0.02, per_device_train_batch_size=7)
    trainer = trl.DPOTrainer(
        policy, reference, arguments, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    inputs = first_batch(trainer)
    swapped = {name: value.roll(7, 0) for name, value in inputs.items()}  # smoothing is a mix with the labels flipped
    expected = (1 - smoothing) * trainer.compute_loss(policy.train(), inputs) + smoothing * trainer.compute_loss(
        policy, swapped
    )
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients({name: p.grad for name, p in model.lm.named_parameters()}, policy)


def test_a_real_update_with_the_nll_term_and_sides_of_several_branches(flags, tmp_path):
    turns = messages("a", "b", "c", "d")
    turns[1]["think"] = "hm"
    rows = [{"chosen": turns, "rejected": messages("a", "x")}, {"prompt": "q", "chosen": "yes", "rejected": "no way"}]
    (tmp_path / "t.jinja").write_text(FORGETFUL)
    flags |= dict(data=jsonl(tmp_path / "a.jsonl", [*rows, {"prompt": "q", "chosen": "a", "rejected": "a"}]))
    printed = run("dpo", **flags, nll_coef=0.2, max_grad_norm=0, chat_template=tmp_path / "t.jinja")
    assert "2 of 3 rows kept; 1 dropped: equal sides" in printed
    lm, encoder, loss = tiny.model(), Encoder(tiny.tokenizer(template=FORGETFUL)), 0
    for row in rows:
        chosen, rejected = (hf_logp(lm, encoder.example(side).branches) for side in sides_of(Row("", row)))
        h = chosen.sum() - rejected.sum()
        loss = loss + (-(0.1 * (h - h.detach())).sigmoid().log() - 0.2 * chosen.mean()) / 2
    loss.backward()
    assert column(flags["out"], "loss") == pytest.approx([loss.item()], rel=1e-5)
    assert_same_gradients(gradients(flags["out"]), lm)


def test_from_an_adapter_with_dropout_the_reference_is_that_adapter_also_after_a_resume(flags, saved, tmp_path):
    run("sft", **flags | dict(model=saved("dropout"), out=tmp_path / "sft"), lora_r=4, lora_dropout=0.3, lr=0.02)
    flags |= dict(
        model=tmp_path / "sft",
        eval_data=reworded(flags["data"]),
        global_batch=2,
        lr=1e-2,
        schedule="constant",
        warmup_ratio=0,
    )
    run("dpo", **flags | dict(max_steps=8, out=tmp_path / "whole"))
    run("dpo", **flags)  # knows the reference for one update only
    run_until(3, "dpo", **flags | dict(max_steps=8))
    run("dpo", **flags | dict(max_steps=8))
    assert column(flags["out"], "loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert column(flags["out"], "loss") == column(tmp_path / "whole", "loss")
    assert (log(flags["out"], "initial_eval")[0]["accuracy"], log(flags["out"], "final_eval")[0]["accuracy"]) == (
        0.5,
        1,
    )
