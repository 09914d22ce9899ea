"""--dry-run's figures, the memory formula, and the log's count of operations."""

import re
import shlex
import weakref

import numpy as np
import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig

from common import Example, Source, metrics
from common.flags import Flags
from common.run.run import Run
from common.schedule import Plan
from helpers import tiny
from helpers.cases import RECIPES, ROWS, start
from helpers.chats import messages
from helpers.runs import column, jsonl, log, run
from onepan.errors import UserError
from onepan.model import head, memory
from onepan.model.cost import Cost
from onepan.weights.loading import on_meta

LLAMA_70B = dict(hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, vocab_size=128256)
LLAMA_70B |= dict(num_attention_heads=64, num_key_value_heads=8)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A config and a tokenizer, and no weights."""
    folder = tmp_path_factory.mktemp("70b")
    LlamaConfig(**LLAMA_70B).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def number(pattern, text):
    return float(re.search(pattern, text)[1].replace(",", ""))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_dry_run_foretells_the_run(flags_of, alone, recipe, tmp_path):
    printed = run(recipe, **flags_of(recipe), dry_run=True, out=tmp_path / "out")
    lines = log(alone(recipe))
    assert number(r"([\d,]+) updates", printed) == len(lines) and "that fits" in printed
    assert number(r"([\d,]+) tokens\n", printed) == pytest.approx(lines[-1]["tokens"], rel=0.2)
    assert not (tmp_path / "out").exists() and "GPU" not in printed


def test_a_dry_run_on_a_cpu_is_for_fp32_and_this_machines_memory(flags_of, large, tmp_path):
    flags = flags_of("sft", model=large, dry_run=True, out=tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Source, "fetch", lambda _: None)  # it has no weights
        printed = run("sft", **flags)
    assert number(r"weights and optimizer ([\d.]+)", printed) == pytest.approx(16 * 70_553_706_496 / 2**30, abs=0.1)
    assert number(r"does not fit in (\d+) GiB", printed) <= round(psutil.virtual_memory().total / 2**30)
    assert not re.search("gpu|offload", printed, re.IGNORECASE)


@pytest.mark.parametrize("recipe", ["dpo", "reward_model"])
def test_the_first_pair_says_which_side_is_chosen(flags_of, recipe, tmp_path):
    printed = run(recipe, **flags_of(recipe), dry_run=True, out=tmp_path)
    chosen, rejected = re.search(r"(?s)\nchosen:\n(.*)\n---\nrejected:\n(.*?)\n\n", printed).groups()
    assert ROWS[0]["rejected"] in rejected and ROWS[0]["rejected"] not in chosen and ROWS[0]["chosen"] in chosen


def test_a_dry_run_shows_a_chat_of_several_turns_and_names_dropped_rows(saved, tmp_path):
    chats = [messages("a", "b"), messages("c", ""), messages("d", "e", "f", "g")]
    flags = dict(model=saved(), data=jsonl(tmp_path / "chats.jsonl", chats), dry_run=True, out=tmp_path / "out")
    printed = run("sft", **flags)
    assert "the first dropped: line 2\n" in printed and re.search(r"(?s)\[\[b<.*more turns.*\[\[e<.*\[\[g<", printed)
    assert "the first prompt:\n<|im_start|>user\na<|im_end|>" in run("grpo", **flags, reward="format")


def test_the_plan_is_for_the_given_gpus(flags_of, tmp_path):
    flags = flags_of("cpt_packed", global_batch=None, max_steps=None, batch_size=1, grad_accum=1, epochs=2)
    assert "12 updates of 4 rows: 2 epochs, and about 1,344 tokens" in run(
        "cpt_packed", **flags, dry_run=True, gpus=4, out=tmp_path
    )


@pytest.mark.parametrize(("recipe", "gpus"), [("sft", 8), ("grpo", 32)])
def test_each_remedy_for_a_70b_fits(flags_of, large, recipe, gpus, tmp_path):
    flags = flags_of(recipe, model=large, dry_run=True, gpus=gpus, out=tmp_path, engine=None)
    words = [word for name, value in flags.items() if value is not None for word in (f"--{name}", value)]
    printed = run(recipe, *words)
    assert "70,553,706,496 weights" in printed and "does not fit in 80 GiB" in printed
    ways = printed.split("one of these:\n")[1].splitlines()
    ways = [way for way in ways if way.startswith("  ")]
    assert len(ways) >= 2 and all("that fits" in run(recipe, *words, *shlex.split(way)) for way in ways)
    assert any("--sample-sharded" in way for way in ways) == (recipe == "grpo")


def test_the_samplers_copy_and_cache_count(large):
    sizes = memory.Sizes.of(on_meta(Source(str(large))))
    setup = memory.Setup("fsdp", 64, 2, 4096, True, samples=64 * 10, sample_length=1000)
    terms = memory.need(sizes, setup)
    assert terms["the sampler's copy"] == 2 * 70_553_706_496
    assert terms["its cache"] == pytest.approx(10 * 1000 * 80 * 2 * 8 * 128 * 2, rel=0.01)
    assert "the sampler's copy" not in memory.need(sizes, setup._replace(sample_sharded=True))


class PeakBytes(TorchDispatchMode):
    """Of the tensors that are made inside it."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        given = [x.untyped_storage() for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        result = function(*args, **(kwargs or {}))
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if not any(storage is other for other in given):
                self.alive[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


@pytest.mark.parametrize("summed", [True, False])
@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_heads_term_bounds_what_it_allocates(dtype, trained, summed, monkeypatch):
    """In an 8B's proportions: the head has four chunks' numbers, and so have the logits."""
    vocabulary, width, tokens = 16000, 512, 512
    monkeypatch.setattr(head, "CPU_CHUNK", 128 * vocabulary)
    hidden = torch.ones(tokens, width, dtype=dtype, requires_grad=True)
    weight, targets = torch.zeros(vocabulary, width, dtype=dtype, requires_grad=trained), torch.arange(tokens)
    with PeakBytes() as measured:
        head.chunked(
            hidden, weight, None, lambda logits, at: head.log_prob(logits, targets[at]), summed
        ).sum().backward()
    sizes = memory.Sizes(*[0] * 11)._replace(vocabulary=vocabulary, trained_head=weight.numel() * trained)
    expected = memory.head_bytes(sizes, memory.Setup("fsdp", 1, dtype.itemsize, tokens, chunk=head.CPU_CHUNK))
    assert 0.45 * expected < measured.peak < 1.05 * expected


@pytest.mark.parametrize(("family", "lora_r"), [("llama", 0), ("tied", 0), ("llama", 4)])
def test_the_operations_equal_torchs_count(saved, family, lora_r):
    engine = start(saved(family, num_hidden_layers=8), lora_r=lora_r)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}  # which torch does not count
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        for batch in engine.accumulate([Example.of(range(40), [0, 1, 2, 9, 9], first_target=3)]):
            engine.backward(engine(batch, summed=True).logp)
    counts = counter.get_flop_counts()["Global"]
    products = sum(count for op, count in counts.items() if "attention" not in str(op) and "bmm" not in str(op))
    attention = 8 * 12 * 32 * (sum(range(1, 40)) + 4)  # layers, 12 x width, keys that the tokens see
    assert engine.inner.flops - attention == pytest.approx(products, rel=0.03)


def test_windows_and_idle_experts_lower_the_count():
    cost = Cost.of(tiny.model("mistral"))
    assert cost.flops(np.arange(9), 0) - 9 * cost.per_token == 2 * 12 * 32 * (1 + 2 + 3 + 4 + 5 * 5)
    dense, sparse = (Cost.of(tiny.model(family)).per_token for family in ("llama", "mixtral"))
    assert sparse - dense == 2 * 6 * (3 * 32 * 48 + 4 * 32)  # a second expert, and the router


def test_the_log_has_mfu_where_the_peak_is_known(flags_of, alone, monkeypatch, tmp_path):
    assert "mfu" not in log(alone("sft"))[0] and all(column(alone("sft"), "peak_memory_gib"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H100 80GB HBM3")
    assert metrics.peak_flops(torch.device("cuda")) == 989e12
    monkeypatch.setattr(metrics, "peak_flops", lambda _: 1e6)
    run("cpt_packed", **flags_of("cpt_packed", max_steps=1), plain_blocks=True, dtype="bf16", out=tmp_path)
    (line,) = log(tmp_path)
    per_token = Cost.of(tiny.model()).flops(np.arange(31), 31) / 32
    assert line["mfu"] * 1e6 / line["tokens_per_sec"] == pytest.approx(per_token, rel=0.02)


def test_a_recipe_that_forgets_the_dry_run_does_not_train(tmp_path):
    cfg = Flags(model=str(tmp_path), data=["-"], out=str(tmp_path / "out"), dry_run=True)
    with pytest.raises(UserError, match="has no --dry-run"):
        Run("mine", cfg, Plan(cfg, 1, [4]), {})
    assert not (tmp_path / "out").exists()
