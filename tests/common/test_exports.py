"""An adapter has what its flags name, and an export has all that its readers need."""

import json
import shutil
import zipfile

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from common import Source
from data_tools import ChatFlags, Encoder
from helpers import cases, tiny
from helpers.cases import rotated
from helpers.chats import INPUTS
from helpers.oracle import hf_logp
from helpers.runs import column, jsonl, run, run_until, weights
from onepan.errors import UserError


@pytest.fixture
def flags(flags_of, tmp_path):
    return flags_of("sft", out=tmp_path / "run")


def assert_hf_gives_the_final_loss(lm, flags):
    encoder = Encoder.of(ChatFlags(model="-", data=["-"], out="-"), Source(str(flags["out"])))
    rows = [json.loads(line) for line in flags["eval_data"].read_text().splitlines()]
    branches = [encoder.exchange(row["prompt"], row["completion"]).branches[0] for row in rows]
    assert -hf_logp(lm, branches).mean().item() == pytest.approx(column(flags["out"], "loss", "final_eval")[0], 1e-4)


def adapted(out):
    return {key.partition(".lora_")[0].rpartition(".")[2] for key in weights(out) if ".lora_" in key}


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_target_that_matches_nothing_is_refused_by_name(flags, saved, dry_run):
    with pytest.raises(UserError, match=r"has no q_proj, k_proj, v_proj, gate_proj, up_proj; .* qkv_proj"):
        config = INPUTS / "lora-target-matches-nothing.yaml"
        run("sft", **flags | dict(model=saved("phi3")), config=config, dry_run=dry_run)


@pytest.mark.parametrize(("engine", "family"), rotated(["ddp", "fsdp", "zero3"], ["gpt_oss", "qwen3_moe"]))
def test_fused_experts_get_an_adapter(ranks, flags, saved, family, engine):
    flags |= dict(model=saved(family), lr=1e-2, engine=engine, merge=True)
    ranks.run("sft", **flags, config=INPUTS / "lora-on-fused-experts.yaml")
    before, after = (AutoModelForCausalLM.from_pretrained(path) for path in (flags["model"], flags["out"] / "merged"))
    changed = {name for name, weight in after.named_parameters() if not weight.equal(before.get_parameter(name))}
    ends = {name.removesuffix(".weight").rpartition(".")[2] for name in changed}
    assert ends == {"q_proj", "v_proj", "gate_up_proj", "down_proj"}
    for lm in (after, AutoPeftModelForCausalLM.from_pretrained(flags["out"])):
        assert_hf_gives_the_final_loss(lm, flags)


@pytest.mark.parametrize(
    ("family", "expected"), [("llama", "down_proj"), ("nemotron_h", "in_proj"), ("moe", "experts")]
)
def test_all_linear(flags, saved, family, expected):
    flags |= dict(model=saved(family), lr=1e-2)
    run("sft", **flags, lora_r=2, lora_targets="all-linear")
    assert {"q_proj", expected} <= adapted(flags["out"]) and "lm_head" not in adapted(flags["out"])
    assert_hf_gives_the_final_loss(AutoPeftModelForCausalLM.from_pretrained(flags["out"]), flags)


@pytest.mark.parametrize("family", ["llama", "tied"])
def test_an_end_token_that_was_never_trained_gets_its_row_trained(flags, family, tmp_path):
    lm = tiny.model(family)
    lm.lm_head.weight.data[1:9] = lm.lm_head.weight[1] + 1e-3 * torch.randn(8, 32)
    lm.save_pretrained(tiny.save(tmp_path / "base", family))
    flags |= dict(model=tmp_path / "base", lora_r=2, lr=1e-2, merge=True)
    run_until(1, "sft", **flags)
    assert "never learned <|im_end|>, so its row is trained" in run("sft", **flags)
    head = AutoModelForCausalLM.from_pretrained(flags["out"] / "merged").lm_head.weight
    assert (head != lm.lm_head.weight).any(1).nonzero().tolist() == [[3]]
    assert_hf_gives_the_final_loss(AutoPeftModelForCausalLM.from_pretrained(flags["out"]), flags)


@pytest.mark.parametrize("lora_r", [0, 2])
def test_tokens_without_rows_get_them_if_the_data_has_them(flags, lora_r, tmp_path):
    case, tokenizer = json.loads((INPUTS / "tokens-without-rows.json").read_text()), tiny.tokenizer()
    tokenizer.add_tokens(case["tokens"])
    flags |= dict(model=tiny.save(tmp_path / "base", tok=tokenizer), lora_r=lora_r, lr=1e-2, merge=bool(lora_r))
    run("sft", **flags | dict(out=tmp_path / "unused"))
    data = jsonl(tmp_path / "rows.jsonl", case["rows"])
    flags |= dict(data=data, eval_data=cases.reworded(data, 3))
    run_until(1, "sft", **flags)
    run("sft", **flags)
    unused, lm = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name / ("merged" * bool(lora_r))) for name in ("unused", "run")
    )
    assert unused.config.vocab_size == 400 and lm.config.vocab_size == 402
    assert not lm.lm_head.weight[400].equal(lm.lm_head.weight[401])
    assert_hf_gives_the_final_loss(lm, flags)


def every_export(flags, lora_r):
    """A run's export, its checkpoint, and what export.py makes of that."""
    out = flags["out"]
    run("sft", **flags, lora_r=lora_r, merge=bool(lora_r))
    run("data_tools.export", out / "checkpoint-3", out=out.parent / "exported")
    return [out / "merged" if lora_r else out, out.parent / "exported", *([] if lora_r else [out / "checkpoint-3"])]


@pytest.mark.parametrize("lora_r", [0, 2])
def test_an_export_keeps_the_sentencepiece_file_and_the_tokenizers_inputs(flags, lora_r, tmp_path):
    base = tmp_path / "base"
    zipfile.ZipFile(INPUTS / "sentencepiece-file.zip").extractall(base)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base)).save_pretrained(base)
    for folder in every_export(flags | dict(model=base, chat_template="chatml"), lora_r):
        assert (folder / "tokenizer.model").read_bytes() == (base / "tokenizer.model").read_bytes()
        config = json.loads((folder / "tokenizer_config.json").read_text())
        assert config["model_input_names"] == ["input_ids", "attention_mask"]
        assert config["added_tokens_decoder"]["320"]["content"] == "<|im_end|>"  # which that file lacks
        assert AutoTokenizer.from_pretrained(folder).encode("a b") == AutoTokenizer.from_pretrained(base).encode("a b")


@pytest.mark.parametrize("lora_r", [0, 2])
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_an_export_keeps_weights_that_its_class_does_not_load(flags, saved, family, lora_r, tmp_path):
    base, extra = shutil.copytree(saved(family), tmp_path / "base"), torch.randn(3, 5).bfloat16()
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    save_file(weights(base) | stale | {"mtp.fc.weight": extra}, base / "model.safetensors", {"format": "pt"})
    for folder in every_export(flags | dict(model=base), lora_r):
        assert weights(folder)["mtp.fc.weight"].equal(extra) and len(weights(folder)) == len(weights(base)) - 1


@pytest.mark.parametrize("lora_r", [0, 2])
def test_an_export_names_a_new_stop_token_everywhere(flags, lora_r, tmp_path):
    template = (INPUTS / "own-end-of-turn.jinja").read_text().replace("im_end", "turn_end")
    (tmp_path / "own.jinja").write_text(template)
    for folder in every_export(flags | dict(chat_template=tmp_path / "own.jinja"), lora_r):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.eos_token == "<|turn_end|>" and tokenizer.pad_token == "<|endoftext|>"
        assert AutoConfig.from_pretrained(folder).eos_token_id == tokenizer.eos_token_id == 400
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [400, 0]


@pytest.mark.parametrize(
    ("recipe", "changes", "inside", "message"),
    [
        ("reward_model", {}, "", "is a reward model"),
        ("reward_model", {"lora_r": 2}, "checkpoint-3", "is a reward model"),
        ("seminat_fsdp", {}, "", "is a semi-autoregressive model"),
        ("seminat_fsdp", {}, "checkpoint-3", "is a semi-autoregressive model"),
    ],
)
def test_another_kind_of_model_is_refused_as_a_language_model(
    flags_of, alone, saved, recipe, changes, inside, message, tmp_path
):
    folder = alone(recipe, model=saved("tied"), **changes) / inside  # whose head is there, since it is tied
    uses = [("sft", flags_of("sft", model=folder)), ("distill", flags_of("distill", teacher=folder))]
    for program, flags in [*uses, ("data_tools.generate", dict(model=folder, prompt="a"))]:
        with pytest.raises(UserError, match=message):
            run(program, **flags, out=tmp_path / program)
