"""A new PEFT adapter for a model."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from onepan import parts
from onepan.errors import UserError, first_line, log, require
from onepan.group import Group
from onepan.weights import lazy
from onepan.weights.source import Lora, Source

ALL_LINEAR = "all-linear"
# PEFT refuses to adapt the out_proj of their Mamba layers, since a fused kernel reads its weight directly.
_WITHOUT_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def _linear_names(lm: PreTrainedModel) -> list[str]:
    """List the projections that PEFT can adapt."""
    head = lm.get_output_embeddings()
    linear = [name for name, module in lm.named_modules() if isinstance(module, nn.Linear) and module is not head]
    if lm.config.model_type in _WITHOUT_OUT_PROJ:
        linear = [name for name in linear if not name.endswith((".out_proj", ".dt_proj"))]
    return linear


def _targets(lm: PreTrainedModel, named: Sequence[str]) -> list[str] | str:
    """Choose the modules to adapt: by default all projections, but in an MoE only attention's.

    PEFT has no dropout for experts.
    """
    others, linear = [name for name in named if name != ALL_LINEAR], _linear_names(lm)
    attention = [name for name in linear if "attn" in name or "attention" in name]
    if named and ALL_LINEAR not in named:
        return list(named)
    if not named and attention and parts.top_k(lm.config.get_text_config()):
        linear = attention
    elif not others and lm.config.model_type not in _WITHOUT_OUT_PROJ:
        return ALL_LINEAR
    return sorted({*others, *(".".join(name.split(".")[-2:]) for name in linear)})


def _fused_experts(lm: PreTrainedModel, named: Sequence[str]) -> list[str]:
    """List the named weights that hold a matrix for each expert. They are not modules, so PEFT would skip them."""
    stacks = [name for name, weight in lm.named_parameters() if weight.ndim == 3]
    return [end for end in named if any(_is_named(name, [end]) for name in stacks)]


def _require_matches(adapted: PreTrainedModel, named: Sequence[str]) -> None:
    """Require every target to match, where PEFT needs only one. Old expert names that PEFT has renamed are exempt."""
    config, tuner = adapted.peft_config["default"], adapted.base_model
    names = [*tuner.targeted_module_names, *tuner.targeted_parameter_names]
    absent = [end for end in _unmatched(named, names) if end in config.target_modules]
    known = sorted({parts.unadapted(name).rpartition(".")[2] for name in _linear_names(tuner.model)} - {"default"})
    require(not absent, f"`lora_targets`: the model has no {', '.join(absent)}; its projections are {', '.join(known)}")


def token_ids(source: Source, lora: Lora) -> list[int]:
    """List the ids whose rows are trained: the tokens that were asked for, and the new ones."""
    tokens = [*lora.tokens, *source.new_tokens]
    vocabulary = source.tokenizer.get_vocab() if tokens else {}
    unknown = [token for token in tokens if token not in vocabulary]
    require(not unknown, f"`lora_tokens`: {source.name} has no token {' '.join(unknown)}")
    return sorted({vocabulary[token] for token in tokens})


def _is_named(module: str, ends: Sequence[str]) -> bool:
    return any(f".{module}".endswith(f".{end}") for end in ends)


def _unmatched(ends: Sequence[str], names: Collection[str]) -> list[str]:
    return [end for end in ends if not any(_is_named(name, [end]) for name in names)]


def _vocabulary_options(lm: PreTrainedModel, saved: Sequence[str], tokens: list[int]) -> dict[str, Any]:
    """Choose LoraConfig options that keep tied embeddings tied, and train single rows unless the whole matrix is."""
    names = list(parts.token_tables(lm))
    not_saved = [name for name in names if not _is_named(name, saved)]
    if lm.get_input_embeddings().weight is lm.get_output_embeddings().weight and names[:2] != not_saved[:2]:
        return {"ensure_weight_tying": True}
    return {"trainable_token_indices": dict.fromkeys(not_saved, tokens)} if tokens and not_saved else {}


def add_lora(lm: PreTrainedModel, lora: Lora, tokens: Sequence[int] = (), pictures: bool = False) -> PreTrainedModel:
    """Wrap the model in a new adapter, which also trains the rows of these tokens. It leaves out a frozen tower."""
    from peft import LoraConfig, get_peft_model

    saved = lora.modules_to_save
    absent = _unmatched(saved, dict(lm.named_modules()))
    require(not absent, f"`lora_modules_to_save`: the model has no module {' '.join(absent)}")
    frozen = [name for name in parts.towers(lm) if not parts.is_trained(lm.get_submodule(name))]
    config = LoraConfig(
        r=lora.r,
        lora_alpha=lora.alpha or 2 * lora.r,
        lora_dropout=lora.dropout,
        target_modules=_targets(lm, lora.targets),
        target_parameters=(lora.strict and _fused_experts(lm, lora.targets)) or None,
        exclude_modules="|".join(rf"{name}\..*" for name in frozen) or None,
        modules_to_save=list(saved) or None,
        use_dora=lora.dora,
        use_rslora=lora.rslora,
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in lm.modules()),
        task_type=None if pictures else "CAUSAL_LM",  # which AutoPeftModel would load without its tower
        **_vocabulary_options(lm, saved, list(tokens)),
    )
    torch.manual_seed(lora.seed)
    try:
        with lazy.only_looking(lm):
            adapted = get_peft_model(lm, config)
    except (ValueError, TypeError) as error:
        raise UserError(f"`lora_targets`{' or `lora_modules_to_save`' * bool(saved)}: {first_line(error)}") from None
    if lora.strict:
        _require_matches(adapted, lora.targets)
    return adapted


def _untrained_end_token(lm: PreTrainedModel, source: Source, lora: Lora, group: Group) -> list[int]:
    """List the end token if it is untrained and its row would be frozen, since the model could not learn to stop."""
    is_adapted = any(_is_named(name, lora.targets) for name in parts.token_tables(lm))
    if is_adapted or not source.stop_ids or source.stop_ids[0] in token_ids(source, lora):
        return []
    end, head = source.stop_ids[0], lm.get_output_embeddings().weight
    if not group.on_main(lambda: parts.is_untrained_row(lazy.whole(head), end)):
        return []
    log.info(f"{source.name} never learned {source.tokenizer.decode([end])}, so its row is trained beside the adapter")
    return [end]


def new_adapter(lm: PreTrainedModel, source: Source, lora: Lora, head: bool, group: Group) -> PreTrainedModel:
    tokens = token_ids(source, lora)
    if lora.strict and head:
        tokens += _untrained_end_token(lm, source, lora, group)
    adapted = add_lora(lm, lora, sorted(tokens), bool(source.processor))
    adapted.peft_config["default"].revision = source.commit
    return adapted
