"""Each change in docs/new-method.md and examples/ is short, and gives what plain PyTorch gives."""

import json
import re
import subprocess
from functools import cache

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from common.flags import PlanFlags
from common.schedule import Plan
from helpers import plain, tiny
from helpers.cases import reworded, rotated
from helpers.chats import TIGHT, messages
from helpers.cookbook import COOKBOOK, DIFFS, EXAMPLES, changed_lines, copy_with
from helpers.oracle import first_batch, trl_arguments
from helpers.ranks import TORCHRUN, kill_at_step
from helpers.runs import assert_same_gradients, column, gradients, jsonl, run, run_until, weights, words
from onepan.errors import UserError

STEPS = 6
WORDS = tiny.TEXT.split()
# Prompts repeat and answers start alike, so that examples share targets on the tree.
ROWS = [
    {
        "prompt": f"Say {n % 2}:",
        "completion": " ".join(WORDS[: 1 + 2 * n]),
        "chosen": " ".join(WORDS[: 1 + 2 * n]),
        "rejected": " ".join(WORDS[50 + n : 53 + n]),
        "weight": [1, 0.25, 3, 0, 2][n],
        "rating": n - 2,
    }
    for n in range(5)
]
LORA, OWN_MODEL = "LoRA plus trained embeddings", "A model of your own"
MODEL_CHANGES = ["Noise on the embeddings", "A loss on a middle layer", "Multi-token prediction", "Masked diffusion"]


class Focal(plain.Sft):
    def token_losses(self, row, logits, hidden, targets):
        probability = logits.softmax(-1)[torch.arange(len(targets)), targets]
        return -((1 - probability) ** 2) * probability.log()


METHODS = plain.METHODS | {"A new loss": Focal}


@cache
def expected(title):
    method = METHODS[title]
    if issubclass(method, plain.InRunOrder):
        return method(ROWS, Plan(PlanFlags(global_batch=5), 1, [5]).rows).train(STEPS)
    return method(ROWS).train(STEPS)


@pytest.fixture
def flags(saved, tmp_path):
    data = jsonl(tmp_path / "rows.jsonl", ROWS)
    schedule = dict(max_steps=STEPS, global_batch=5, lr=plain.LR, schedule="constant", warmup_ratio=0)
    return dict(model=saved(), data=data, eval_data=reworded(data), out=tmp_path / "out", **schedule)


def exported_extras(out):
    files = [*out.glob("extras/*.safetensors"), *out.glob("extras/*/model.safetensors")]
    owners = {path: path.stem if path.parent.name == "extras" else path.parent.name for path in files}
    return {f"{owner}.{key}": value for path, owner in owners.items() for key, value in load_file(path).items()}


def assert_as_plain(out, title):
    """Muon iterates in bf16, which magnifies the rounding of a gradient."""
    method, rel = expected(title), 1e-2 if title == "Muon" else 1e-4
    assert column(out, "loss") == pytest.approx(method.losses, rel=rel)
    assert column(out, "grad_norm") == pytest.approx(method.norms, rel=rel)
    reader = AutoPeftModelForCausalLM if title == LORA else AutoModelForCausalLM
    found = weights(out) if title == OWN_MODEL else dict(reader.from_pretrained(out).named_parameters())
    found |= exported_extras(out)
    wanted = dict(method.lm.named_parameters()) | method.extras
    assert found.keys() == wanted.keys()
    for name, value in wanted.items():
        assert (found[name] - value).abs().mean() < 10 * rel * plain.LR, name


def test_every_change_is_short_and_needs_no_private_name():
    assert DIFFS.keys() == METHODS.keys()
    for title, (_, diff) in DIFFS.items():
        assert changed_lines(title) <= (30 if title in ("A scalar head", OWN_MODEL, *MODEL_CHANGES) else 15), title
        assert not re.search(r"[. ]_[a-z]|from (common|data_tools)\.", diff), title


def test_the_cookbook_links_to_every_example():
    assert set(re.findall(r"\(\.\./examples/(.+?)\)", COOKBOOK.read_text())) == {path.name for path in EXAMPLES}


def test_the_new_loss_at_gamma_0_is_sft(flags, tmp_path):
    run(copy_with("A new loss", tmp_path), **flags, gamma=0)
    run("sft", **flags | dict(out=tmp_path / "sft"))
    for name in ("loss", "nll"):
        assert column(flags["out"], name) == pytest.approx(column(tmp_path / "sft", "loss"), rel=1e-4)


@pytest.mark.parametrize("title", DIFFS)
def test_one_process(flags, title, tmp_path):
    run(copy_with(title, tmp_path), **flags, lora_r=4 * (title == LORA))
    assert_as_plain(flags["out"], title)


@pytest.mark.parametrize(("title", "other"), rotated(DIFFS, ["zero2", "ddp", "zero1"]))
def test_two_ranks_and_then_under_other_engines(ranks, flags, title, other, tmp_path):
    """Small micro-batches, and on two ranks an idle one."""
    mine = copy_with(title, tmp_path)
    flags |= dict(lora_r=4 * (title == LORA), micro_tokens=50, save_steps=2, eval_steps=4)
    stop = kill_at_step if title in ("An EMA teacher", "Multi-token prediction", OWN_MODEL) else ranks.run_until
    stop(3, mine, **flags, engine="fsdp")
    second, third = ("ddp", "fsdp") if title == "Muon" else ("zero3", other)
    ranks.run_until(5, mine, **flags, engine=second)
    assert "checkpoint-5" in run(mine, **flags, engine=third)
    assert_as_plain(flags["out"], title)


@pytest.mark.parametrize(("size", "engine"), [(1, "ddp"), (2, "fsdp")])
@pytest.mark.parametrize("title", [*MODEL_CHANGES, OWN_MODEL])
def test_a_change_to_the_model_in_bf16(ranks, flags, title, size, engine, tmp_path):
    flags |= dict(dtype="bf16", engine=engine, micro_tokens=50)
    (ranks.run if size > 1 else run)(copy_with(title, tmp_path), **flags)
    assert column(flags["out"], "loss") == pytest.approx(expected(title).losses, rel=5e-3)
    assert column(flags["out"], "grad_norm") == pytest.approx(expected(title).norms, rel=5e-2)
    assert {tensor.dtype for tensor in weights(flags["out"]).values()} == {torch.bfloat16}


@pytest.mark.parametrize("title", MODEL_CHANGES)
def test_a_change_to_the_model_without_the_fast_paths(flags, title, tmp_path):
    run(copy_with(title, tmp_path), **flags, disable=["tree", "head", "fused"], gradient_checkpointing=True)
    assert_as_plain(flags["out"], title)


@pytest.mark.parametrize("engine", ["ddp", "zero1", "zero2", "zero3"])
def test_a_model_of_ones_own_is_exported_by_every_engine(ranks, flags, engine, tmp_path):
    ranks.run(copy_with(OWN_MODEL, tmp_path), **flags, engine=engine)
    assert_as_plain(flags["out"], OWN_MODEL)


def test_a_middle_layer_under_context_parallelism(ranks, flags, tmp_path):
    ranks.run(copy_with("A loss on a middle layer", tmp_path), **flags, context_parallel=2)
    assert_as_plain(flags["out"], "A loss on a middle layer")


def test_other_weights_in_the_rows_are_refused(flags, tmp_path):
    mine = copy_with("A weight per row", tmp_path)
    run_until(1, mine, **flags)
    jsonl(flags["data"], [*ROWS[:-1], ROWS[-1] | {"weight": 2.5}])
    with pytest.raises(UserError, match="--data has other content"):
        run(mine, **flags)
    jsonl(flags["data"], ROWS)
    assert "--data is the same, but now gives other examples" in run("sft", **flags)  # without their weights


def test_a_row_that_breaks_the_users_code_is_named(flags, tmp_path):
    jsonl(flags["data"], [ROWS[0], ROWS[1] | {"weight": "heavy"}])
    with pytest.raises(ValueError, match=r"(?s)heavy.*rows\.jsonl, line 2"):
        run(copy_with("A weight per row", tmp_path), **flags)


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero3"])
def test_in_bf16_the_average_still_follows_small_steps(ranks, flags, engine, tmp_path):
    flags |= dict(lr=1e-6, max_steps=1, dtype="bf16", export_dtype="fp32", engine=engine)
    ranks.run(copy_with("An EMA teacher", tmp_path), **flags)
    folders = flags["model"], flags["out"], flags["out"] / "extras" / "ema"
    start, model, average = (weights(folder)["model.layers.0.mlp.up_proj.weight"].double() for folder in folders)
    assert (average - start).norm() / (model - start).norm() == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize("family", ["llama", "tied"])
def test_trained_embeddings_stay_in_an_adapter_that_is_continued_or_merged(flags, saved, family, tmp_path):
    flags |= dict(model=saved(family), max_steps=2)
    run(copy_with(LORA, tmp_path), **flags, lora_r=4, merge=True)
    run("sft", **flags | dict(model=flags["out"], out=tmp_path / "next"))
    loaded = [(flags["out"], flags["out"] / "merged"), (flags["out"], flags["out"] / "checkpoint-2")]
    for n, (trained, folder) in enumerate([*loaded, (tmp_path / "next", tmp_path / "next")]):
        run("sft", **flags | dict(model=folder, out=tmp_path / str(n), max_steps=1))
        assert column(tmp_path / str(n), "loss", "initial_eval") == pytest.approx(
            column(trained, "loss", "final_eval"), rel=1e-5
        )


@pytest.mark.slow
def test_ipo_under_the_real_torchrun_equals_trls(pairs, tmp_path):
    import datasets
    import trl

    rows = [json.loads(line) for line in pairs.read_text().splitlines()]
    rows = [
        {"prompt": messages(r["prompt"])} | {k: messages("", r[k])[1:] for k in ("chosen", "rejected")} for r in rows
    ]
    tokenizer, policy = tiny.tokenizer(template=TIGHT), tiny.model()
    flags = dict(model=tiny.save(tmp_path / "model", tok=tokenizer), data=jsonl(tmp_path / "pairs.jsonl", rows))
    flags |= dict(out=tmp_path / "out", engine="fsdp", beta=0.25, max_steps=1, global_batch=7, max_grad_norm=0)
    subprocess.run([*TORCHRUN, copy_with("IPO", tmp_path).name, *words(**flags)], cwd=tmp_path, check=True)

    arguments = trl_arguments(trl.DPOConfig, tmp_path, loss_type=["ipo"], beta=0.25, per_device_train_batch_size=7)
    data = datasets.Dataset.from_list(rows)
    trainer = trl.DPOTrainer(policy, tiny.model(), arguments, train_dataset=data, processing_class=tokenizer)
    loss = trainer.compute_loss(policy.train(), first_batch(trainer))
    loss.backward()
    assert column(tmp_path / "out", "loss") == pytest.approx([loss.item()], rel=1e-4)
    assert_same_gradients(gradients(tmp_path / "out"), policy)
