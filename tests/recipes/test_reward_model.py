import json

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from helpers import tiny
from helpers.cases import reworded
from helpers.chats import messages
from helpers.oracle import first_batch, trl_arguments
from helpers.runs import assert_same_gradients, column, gradients, jsonl, log, run
from onepan.errors import UserError

ENDS_IN_PAD = tiny.CHATML.replace("<|im_end|>\n", "<|endoftext|>")


@pytest.fixture
def flags(saved, pairs, tmp_path, evaluates_training_rows):
    return dict(model=saved(), data=pairs, eval_data=pairs, out=tmp_path / "out", max_steps=1, global_batch=7)


def chats(pairs):
    rows = [json.loads(line) for line in pairs.read_text().splitlines()]
    return [{side: messages(row["prompt"], row[side]) for side in ("chosen", "rejected")} for row in rows]


def hf_rewards(folder, pairs):
    """[pairs, 2], from one padded batch."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForSequenceClassification.from_pretrained(folder)
    sides = [chat for pair in chats(pairs) for chat in pair.values()]
    return model(**tokenizer.apply_chat_template(sides, padding=True, return_tensors="pt")).logits.view(-1, 2).detach()


def test_loss_and_gradients_equal_trls(flags, pairs, tmp_path):
    import datasets
    import trl

    tokenizer = tiny.tokenizer()
    run("reward_model", **flags, lr=0, max_grad_norm=0, center_coef=0.1, micro_tokens=80)
    model = AutoModelForSequenceClassification.from_pretrained(flags["out"])
    arguments = trl_arguments(trl.RewardConfig, tmp_path, per_device_train_batch_size=7, center_rewards_coefficient=0.1)
    data = datasets.Dataset.from_list(chats(pairs))
    trainer = trl.RewardTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)
    loss = trainer.compute_loss(model.train(), first_batch(trainer))
    loss.backward()
    assert column(flags["out"], "loss") == pytest.approx([loss.item()], rel=1e-5)
    assert_same_gradients(gradients(flags["out"]), model, rel=5e-5)


@pytest.mark.parametrize(
    ("family", "template", "changes"),
    [
        ("llama", tiny.CHATML, {}),
        ("tied", ENDS_IN_PAD, dict(lora_r=4)),
        ("gpt2", tiny.CHATML, {}),
        ("alibi", tiny.CHATML, {}),
        ("mixtral", tiny.CHATML, dict(disable=["tree", "head"])),
    ],
    ids=["llama", "ends in the pad token", "gpt2", "padded rows", "moe on its own code"],
)
def test_it_learns_and_the_hf_class_gives_the_same_scores(flags, pairs, family, template, changes, tmp_path):
    tokenizer = tiny.tokenizer(template=template)
    tokenizer.pad_token = None
    flags |= dict(model=tiny.save(tmp_path / "model", family, tokenizer), max_steps=12, lr=5e-3)
    run("reward_model", **flags | changes)
    (final,) = log(flags["out"], "final_eval")
    chosen, rejected = hf_rewards(flags["out"], pairs).T
    expected = dict(chosen_reward=chosen, rejected_reward=rejected, loss=-F.logsigmoid(chosen - rejected))
    assert {name: final[name] for name in expected} == pytest.approx(
        {name: values.mean().item() for name, values in expected.items()}, rel=1e-4, abs=1e-5
    )
    assert final["accuracy"] == 1 and final["loss"] < 0.8 * column(flags["out"], "loss", "initial_eval")[0]


def test_an_export_from_sharded_ranks_is_continued_with_its_head(ranks, flags, pairs, tmp_path):
    flags["eval_data"] = reworded(pairs)
    ranks.run("reward_model", **flags | dict(max_steps=3), lr=5e-3, engine="zero3")
    ranks.run("reward_model", **flags | dict(model=flags["out"], out=tmp_path / "next"), lr=0, engine="fsdp")
    before, after = log(flags["out"], "final_eval")[0], log(tmp_path / "next", "initial_eval")[0]
    assert after["margin"] == pytest.approx(before["margin"], rel=1e-4)
    assert torch.equal(hf_rewards(flags["out"], pairs), hf_rewards(tmp_path / "next", pairs))


def test_a_prompt_is_computed_once_and_unusable_pairs_are_counted(flags, tmp_path, monkeypatch):
    from common import Batch

    sizes, layout = [], Batch.layout

    def counted(*args, **options):
        made = layout(*args, **options)
        sizes.append(made.ids.size)
        return made

    monkeypatch.setattr(Batch, "layout", counted)
    prompt = tiny.TEXT[:300]
    rows = [{"prompt": prompt, "chosen": "a", "rejected": side} for side in ("b", "a", tiny.TEXT[:900])]
    printed = run(
        "reward_model", **flags | dict(data=jsonl(tmp_path / "a.jsonl", rows), eval_data=None), max_length=300
    )
    assert "1 of 3 rows kept; 1 dropped: equal sides; 1 dropped: longer than --max-length" in printed
    assert sizes[-1] == column(flags["out"], "tokens")[0] / 2 + 3  # b, the end of its turn, and a line break


def test_a_model_without_a_hf_classifier_is_refused_before_training(flags, saved):
    with pytest.raises(UserError, match="class for sequence classification"):
        run("reward_model", **flags | dict(model=saved("mamba")))
    assert not (flags["out"] / "train_log.jsonl").exists()
