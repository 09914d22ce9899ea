import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from common import Engine, Model, Source
from data_tools.chat.encoder import Encoder
from data_tools.rows.row import Row
from helpers import tiny
from helpers.cases import ROWS, reworded
from helpers.chats import TIGHT, messages
from helpers.oracle import first_batch, hf_logp, trl_arguments
from helpers.runs import assert_same_gradients, assert_same_log, column, gradients, jsonl, run
from onepan.errors import UserError
from recipes import kto

LABELLED = [{name: row[name] for name in ("prompt", "completion", "label")} for row in ROWS]
WEIGHTS = dict(beta=0.02, desirable_weight=1.5, undesirable_weight=0.7)


@pytest.fixture
def flags(saved, pairs, tmp_path):
    return dict(model=saved(), data=pairs, out=tmp_path / "out", max_steps=1)


def trls_trainer(policy, reference, folder):
    import datasets
    import trl

    rows = [
        row | dict(prompt=messages(row["prompt"]), completion=messages("", row["completion"])[1:]) for row in LABELLED
    ]
    arguments = trl_arguments(trl.KTOConfig, folder, per_device_train_batch_size=7, **WEIGHTS)
    data, tokenizer = datasets.Dataset.from_list(rows), tiny.tokenizer(template=TIGHT)
    return trl.KTOTrainer(policy, reference, arguments, train_dataset=data, processing_class=tokenizer)


def test_the_first_update_equals_trls(flags, tmp_path):
    (tmp_path / "t.jinja").write_text(TIGHT)
    run("kto", **flags, **WEIGHTS, chat_template=tmp_path / "t.jinja", max_grad_norm=0, micro_tokens=60)
    policy = tiny.model()
    trainer = trls_trainer(policy, tiny.model(), tmp_path)
    expected = trainer.compute_loss(policy.train(), first_batch(trainer))
    expected.backward()
    assert column(flags["out"], "loss") == pytest.approx([expected.item()], rel=1e-5)
    assert_same_gradients(gradients(flags["out"]), policy)


@pytest.mark.parametrize(("sharp", "is_clamped"), [(2.0, False), (8.0, True)])
def test_away_from_the_reference_the_kl_loss_and_gradients_equal_trls(saved, tmp_path, sharp, is_clamped):
    policy = tiny.model(sharp=sharp)
    trainer = trls_trainer(policy, tiny.model(), tmp_path)
    expected = trainer.compute_loss(policy.train(), first_batch(trainer))
    expected.backward()

    cfg, encoder = kto.Config(model="m", data=["d"], out="o", **WEIGHTS), Encoder(tiny.tokenizer(template=TIGHT))
    engine = Engine(Model.load(Source(saved(sharp=sharp)), cfg), cfg, lambda weights: kto.make_optimizer(weights, cfg))
    reference = kto.starting_model(engine, engine.model, Source(saved()), cfg)
    examples = [kto.example_of(Row("", row), encoder) for row in LABELLED]
    by_ids = {tuple(example.branches[0].ids): example for example in examples}
    in_trls_order = [by_ids[(*row["prompt_ids"], *row["completion_ids"])] for row in trainer.train_dataset]
    kl = kto.kl_estimate(engine, reference, in_trls_order, 512)
    assert (kl == 0) == is_clamped
    for batch in engine.accumulate(kto.with_reference(reference, examples)):
        loss = kto.row_terms(batch, engine(batch).logp, kl, cfg)["loss"].mean()
        engine.backward(loss)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients({name: weight.grad for name, weight in engine.parameters.items()}, policy)


@pytest.mark.parametrize("recipe", ["kto", "dpo"])
def test_the_first_rewards_are_zero_in_bf16_too(flags, recipe):
    run(recipe, **flags, dtype="bf16")
    assert column(flags["out"], "margin") == [0]


def test_the_kl_is_the_same_on_two_ranks(ranks, flags, tmp_path):
    """With more weight on the good answers, all become likelier. Each epoch ends in an update of one row."""
    flags |= dict(max_steps=4, global_batch=6, lr=1e-3, undesirable_weight=0.1, eval_data=reworded(flags["data"]))
    run("kto", **flags)
    ranks.run("kto", **flags | dict(out=tmp_path / "two"), engine="fsdp", micro_tokens=48)
    assert_same_log(tmp_path / "two", flags["out"], ("loss", "grad_norm", "kl"))
    assert [kl > 0.1 for kl in column(flags["out"], "kl")] == [False, False, True, False]


def test_the_reference_is_the_starting_model_under_a_new_adapter_and_a_continued_one(flags, saved, tmp_path):
    flags |= dict(model=saved("dropout"), max_steps=4, lr=0.01, eval_data=reworded(flags["data"]), lora_r=2)
    for name in ("first", "second"):
        run("kto", **flags | dict(out=tmp_path / name))
        start = AutoModelForCausalLM.from_pretrained(flags["model"])
        trained, encoder, rewards = AutoModelForCausalLM.from_pretrained(tmp_path / name), Encoder(tiny.tokenizer()), []
        for line in flags["eval_data"].read_text().splitlines():
            branches = kto.example_of(Row("", json.loads(line)), encoder).branches
            rewards.append(0.1 * (hf_logp(trained, branches) - hf_logp(start, branches)).sum().item())
        assert column(tmp_path / name, "reward", "final_eval") == pytest.approx([sum(rewards) / 7], rel=1e-3)
        flags |= dict(model=tmp_path / name, lora_r=0)


def test_labels_as_files_spell_them(flags, tmp_path):
    (tmp_path / "a.csv").write_text("Prompt,Completion,Label\r\na,b,TRUE\r\nc,d,0\r\n")
    files = [
        jsonl(tmp_path / "a.jsonl", [dict(prompt=p, completion=c, label=p == "a") for p, c in ("ab", "cd")]),
        jsonl(tmp_path / "b.jsonl", [dict(messages=messages(p, c), kto_tag=str(p == "a")) for p, c in ("ab", "cd")]),
        tmp_path / "a.csv",
    ]
    for n, data in enumerate(files):
        assert "2 of 2 rows kept\n" in run("kto", **flags | dict(data=data, out=tmp_path / str(n)))
        torch.testing.assert_close(gradients(tmp_path / str(n)), gradients(tmp_path / "0"))


def test_a_label_judges_the_last_answer_alone(flags, tmp_path):
    data = jsonl(tmp_path / "a.jsonl", [{"messages": messages("a", "b", "c", "d"), "label": False}])
    printed = run("kto", **flags | dict(data=data))
    assert "[[d" in printed and "[[b" not in printed


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (dict(prompt="a", chosen="b", rejected="c"), "line 1.* has no label.*dpo.py"),
        (dict(prompt="a", completion="b", label=2), "line 1.* label must be true or false.* not 2"),
        (dict(prompt="a", completion="b", label=None), "line 1.* label"),
    ],
)
def test_a_row_without_a_verdict_is_refused(flags, tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        run("kto", **flags | dict(data=jsonl(tmp_path / "a.jsonl", [row])))


def test_an_update_of_one_row_and_a_reference_in_other_precision_are_refused(flags):
    with pytest.raises(UserError, match="needs --lora-r"):
        run("kto", **flags, quantize="nf4")
    with pytest.raises(UserError, match="at least two rows"):
        run("kto", **flags, global_batch=1)
