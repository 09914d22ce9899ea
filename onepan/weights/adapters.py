"""A new PEFT adapter from the LoRA flags."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from common.console import say
from common.flags import ModelFlags
from common.world import join
from onepan import parts
from onepan.errors import UserError, first_line, require
from onepan.model import experts
from onepan.weights import lazy
from onepan.weights.source import Source

ALL_LINEAR = "all-linear"
# PEFT refuses to adapt the out_proj of their Mamba layers, since a fused kernel reads its weight directly.
_WITHOUT_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def _linear_names(lm: PreTrainedModel) -> list[str]:
    """The projections that PEFT can adapt."""
    head = lm.get_output_embeddings()
    linear = [name for name, module in lm.named_modules() if isinstance(module, nn.Linear) and module is not head]
    if lm.config.model_type in _WITHOUT_OUT_PROJ:
        linear = [name for name in linear if not name.endswith((".out_proj", ".dt_proj"))]
    return linear


def _targets(lm: PreTrainedModel, named: list[str]) -> list[str] | str:
    """By default every projection. In a mixture, for whose experts PEFT has no dropout, those of attention."""
    others, linear = [name for name in named if name != ALL_LINEAR], _linear_names(lm)
    attention = [name for name in linear if "attn" in name or "attention" in name]
    if named and ALL_LINEAR not in named:
        return named
    if not named and attention and experts.top_k(lm.config.get_text_config()):
        linear = attention
    elif not others and lm.config.model_type not in _WITHOUT_OUT_PROJ:
        return ALL_LINEAR
    return sorted({*others, *(".".join(name.split(".")[-2:]) for name in linear)})


def _fused_experts(lm: PreTrainedModel, named: list[str]) -> list[str]:
    """The named weights that hold a matrix for each expert. They are no modules, so PEFT would pass them over."""
    stacks = [name for name, weight in lm.named_parameters() if weight.ndim == 3]
    return [end for end in named if any(_is_named(name, [end]) for name in stacks)]


def _require_matches(adapted: PreTrainedModel, named: list[str]) -> None:
    """PEFT is content if one target matches. It has renamed those that older files had for a mixture's experts."""
    config, tuner = adapted.peft_config["default"], adapted.base_model
    names = [*tuner.targeted_module_names, *tuner.targeted_parameter_names]
    absent = [
        end for end in named if end in config.target_modules and not any(_is_named(name, [end]) for name in names)
    ]
    known = sorted({parts.unadapted(name).rpartition(".")[2] for name in _linear_names(tuner.model)} - {"default"})
    require(not absent, f"--lora-targets: the model has no {', '.join(absent)}; its projections are {', '.join(known)}")


def token_ids(source: Source, cfg: ModelFlags) -> list[int]:
    """The rows to train: those that were asked for, and the new ones."""
    tokens = [*cfg.lora_tokens, *source.new_tokens]
    vocabulary = source.tokenizer.get_vocab() if tokens else {}
    unknown = [token for token in tokens if token not in vocabulary]
    require(not unknown, f"--lora-tokens: {source.name} has no token {' '.join(unknown)}")
    return sorted({vocabulary[token] for token in tokens})


def _is_named(module: str, ends: list[str]) -> bool:
    return any(f".{module}".endswith(f".{end}") for end in ends)


def _vocabulary_options(lm: PreTrainedModel, saved: list[str], tokens: list[int]) -> dict[str, Any]:
    """Tied embeddings stay tied. Where a whole matrix is trained, its single rows need not be."""
    names = list(parts.token_tables(lm))
    not_saved = [name for name in names if not _is_named(name, saved)]
    if lm.get_input_embeddings().weight is lm.get_output_embeddings().weight and names[:2] != not_saved[:2]:
        return {"ensure_weight_tying": True}
    return {"trainable_token_indices": dict.fromkeys(not_saved, tokens)} if tokens and not_saved else {}


def add_lora(
    lm: PreTrainedModel,
    cfg: ModelFlags,
    task: str | None = "CAUSAL_LM",
    tokens: list[int] | None = None,
    strict: bool = True,
) -> PreTrainedModel:
    """Unless `strict`, targets that are no module are left to PEFT, which ignores most."""
    from peft import LoraConfig, get_peft_model

    saved = cfg.lora_modules_to_save
    absent = [end for end in saved if not any(_is_named(name, [end]) for name, _ in lm.named_modules())]
    require(not absent, f"--lora-modules-to-save: the model has no module {' '.join(absent)}")
    lora = LoraConfig(
        r=cfg.lora_r,
        lora_alpha=cfg.lora_alpha or 2 * cfg.lora_r,
        lora_dropout=cfg.lora_dropout,
        target_modules=_targets(lm, cfg.lora_targets),
        target_parameters=(strict and _fused_experts(lm, cfg.lora_targets)) or None,
        exclude_modules="|".join(rf"{name}\..*" for name in parts.towers(lm)) or None,
        modules_to_save=list(saved) or None,
        use_dora=cfg.dora,
        use_rslora=cfg.rslora,
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in lm.modules()),
        task_type=task,
        **_vocabulary_options(lm, saved, tokens or []),
    )
    torch.manual_seed(cfg.seed)
    try:
        with lazy.only_looking():
            adapted = get_peft_model(lm, lora)
    except (ValueError, TypeError) as error:
        raise UserError(f"--lora-targets{' or --lora-modules-to-save' * bool(saved)}: {first_line(error)}") from None
    if strict:
        _require_matches(adapted, cfg.lora_targets)
    return adapted


def follows_todays_rules(source: Source) -> bool:
    """A run that began without the record's `lora_rules` keeps the adapter that it was given then."""
    return not source.resumes or source.resumes.get("lora_rules", 0) > 0


def _untrained_end_token(lm: PreTrainedModel, source: Source, cfg: ModelFlags) -> list[int]:
    """With its row frozen, the model could not learn to stop."""
    is_adapted = any(_is_named(name, cfg.lora_targets) for name in parts.token_tables(lm))
    if is_adapted or not source.stop_ids or source.stop_ids[0] in token_ids(source, cfg):
        return []
    end, head = source.stop_ids[0], lm.get_output_embeddings().weight
    if not join().on_main(lambda: parts.is_untrained_row(lazy.whole(head), end)):
        return []
    say(f"{source.name} never learned {source.tokenizer.decode([end])}, so its row is trained beside the adapter")
    return [end]


def new_adapter(lm: PreTrainedModel, source: Source, cfg: ModelFlags, head: bool) -> PreTrainedModel:
    strict, tokens = follows_todays_rules(source), token_ids(source, cfg)
    if strict and head:
        tokens += _untrained_end_token(lm, source, cfg)
    adapted = add_lora(lm, cfg, tokens=sorted(tokens), strict=strict)
    adapted.peft_config["default"].revision = source.commit
    return adapted
