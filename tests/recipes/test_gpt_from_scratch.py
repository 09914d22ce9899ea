import math

import numpy as np
import pytest
import torch
import transformers as hf

from helpers import tiny
from helpers.cases import ENGINES
from helpers.runs import assert_identical, assert_same_log, column, gradients, log, run, weights
from onepan.errors import UserError
from recipes.gpt_from_scratch import GPT, Config

RECIPE, SHAPE = "gpt_from_scratch", dict(layers=2, width=16, heads=2)


@pytest.fixture
def flags(packed, tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path / "tokenizer")  # with no model beside it
    return dict(model=tmp_path / "tokenizer", data=packed, out=tmp_path / "out", max_steps=4, global_batch=5, **SHAPE)


def as_llamas(ours):
    """Rename a GPT's weights, or their gradients."""
    plain = {"attention_norm": ["input_layernorm"], "mlp_norm": ["post_attention_layernorm"]}
    plain |= {"qkv": [f"self_attn.{x}_proj" for x in "qkv"], "out": ["self_attn.o_proj"]}
    plain |= {"gate_and_up": ["mlp.gate_proj", "mlp.up_proj"], "down": ["mlp.down_proj"]}
    names = {"embedding": ["model.embed_tokens"], "norm": ["model.norm"], "head": ["lm_head"]}
    for n in range(2):
        names |= {f"layers.{n}.{name}": [f"model.layers.{n}.{x}" for x in parts] for name, parts in plain.items()}
    return {
        f"{theirs}.weight": part
        for name, parts in names.items()
        for theirs, part in zip(parts, ours[f"{name}.weight"].chunk(len(parts)))
    }


def llama(ours):
    sizes = dict(hidden_size=16, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2)
    lm = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=tiny.VOCAB, **sizes))
    lm.load_state_dict(as_llamas(ours))
    return lm.eval()


def blocks(folder, split):
    return torch.tensor(np.concatenate([np.load(path) for path in sorted(folder.glob(f"{split}*.npy"))]).astype(int))


def test_loss_and_gradients_equal_llamas(flags, packed):
    run(RECIPE, **flags | dict(max_steps=1, global_batch=21), max_grad_norm=0, micro_tokens=100, seed=3)
    torch.manual_seed(3)
    lm = llama(GPT(tiny.VOCAB, Config(model="m", data=["d"], out="o", **SHAPE)).state_dict())
    loss = lm(blocks(packed, "train"), labels=blocks(packed, "train")).loss
    loss.backward()
    assert column(flags["out"], "loss") == pytest.approx([loss.item()], rel=1e-5)
    expected = {name: weight.grad for name, weight in lm.named_parameters()}
    torch.testing.assert_close(as_llamas(gradients(flags["out"])), expected, rtol=1e-3, atol=1e-8)


def test_the_export_has_the_final_loss_and_continues_a_prompt(flags, packed):
    run(RECIPE, **flags | dict(max_steps=60), lr=0.02, dropout=0.1)
    lm, ids, tokenizer = llama(weights(flags["out"])), blocks(packed, "eval"), tiny.tokenizer()
    (final,) = log(flags["out"], "final_eval")
    assert final["loss"] == pytest.approx(lm(ids, labels=ids).loss.item(), rel=1e-5) and final["loss"] < 5.5
    n_bytes = len("".join(tokenizer.batch_decode(ids[:, 1:], skip_special_tokens=True)).encode())
    assert final["bits_per_byte"] == pytest.approx(final["loss"] * ids[:, 1:].numel() / n_bytes / math.log(2), rel=0.01)
    greedy = lm.generate(tokenizer("The ", return_tensors="pt").input_ids, max_new_tokens=9, eos_token_id=None)
    printed = run(RECIPE, out=flags["out"], prompt="The ", max_new_tokens=9, temperature=1e-5)
    assert printed.endswith(tokenizer.decode(greedy[0]) + "\n")
    with pytest.raises(UserError, match="was trained with --heads 2"):
        run(RECIPE, out=flags["out"], prompt="The ", heads=4)


@pytest.mark.parametrize("engine", ENGINES)
def test_two_ranks_equal_one_process(ranks, flags, engine, tmp_path):
    """The fifth update has one block, and leaves a rank without any."""
    flags |= dict(max_steps=6)
    run(RECIPE, **flags)
    more = dict(engine=engine, micro_tokens=64, gradient_checkpointing=engine in ("fsdp", "zero3"))
    ranks.run(RECIPE, **flags | dict(out=tmp_path / "two"), **more)
    assert_same_log(tmp_path / "two", flags["out"])
    torch.testing.assert_close(weights(tmp_path / "two"), weights(flags["out"]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("engine", ["fsdp", "zero2"])
def test_resume_is_exact_with_dropout_in_bf16(ranks, flags, engine, tmp_path):
    flags |= dict(engine=engine, dropout=0.2, dtype="bf16")
    ranks.run(RECIPE, **flags | dict(out=tmp_path / "whole"))
    ranks.run_until(2, RECIPE, **flags)
    assert "checkpoint-2" in ranks.run(RECIPE, **flags)
    assert_identical(tmp_path / "whole", flags["out"])


def test_a_dry_run_counts_and_writes_nothing(flags):
    assert run(RECIPE, **flags, dry_run=True) == "19,536 weights; 4 updates of 5 blocks\n"
    assert not flags["out"].exists()


def test_mistakes(flags, tmp_path):
    tiny.tokenizer(390).save_pretrained(tmp_path / "other")
    mistakes = {
        "packed with another tokenizer": dict(model=tmp_path / "other"),
        "multiple of twice --heads": dict(heads=3),
        "no --lora-r": dict(lora_r=2),
        "needs a finished run": dict(prompt="a"),
    }
    for message, change in mistakes.items():
        with pytest.raises(UserError, match=message):
            run(RECIPE, **flags | change)
