"""A new PEFT adapter from the LoRA flags."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from common.errors import UserError, first_line, require
from common.flags import ModelFlags
from common.models import experts, parts, unread
from common.models.source import Source

# PEFT refuses to adapt the out_proj of their Mamba layers, since a fused kernel reads its weight directly.
_WITHOUT_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def _default_targets(lm: PreTrainedModel) -> list[str] | str:
    """Every projection. In a mixture, for whose experts PEFT has no dropout, those of attention if it names them so."""
    head = lm.get_output_embeddings()
    linear = [name for name, module in lm.named_modules() if isinstance(module, nn.Linear) and module is not head]
    attention = [name for name in linear if "attn" in name or "attention" in name]
    if attention and experts.top_k(lm.config.get_text_config()):
        linear = attention
    elif lm.config.model_type in _WITHOUT_OUT_PROJ:
        linear = [name for name in linear if not name.endswith((".out_proj", ".dt_proj"))]
    else:
        return "all-linear"
    return sorted({".".join(name.split(".")[-2:]) for name in linear})


def token_ids(source: Source, cfg: ModelFlags) -> list[int]:
    """The rows to train: those that were asked for, and a chat template's new ones."""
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
    lm: PreTrainedModel, cfg: ModelFlags, task: str | None = "CAUSAL_LM", tokens: list[int] | None = None
) -> PreTrainedModel:
    from peft import LoraConfig, get_peft_model

    saved = cfg.lora_modules_to_save
    absent = [end for end in saved if not any(_is_named(name, [end]) for name, _ in lm.named_modules())]
    require(not absent, f"--lora-modules-to-save: the model has no module {' '.join(absent)}")
    lora = LoraConfig(
        r=cfg.lora_r,
        lora_alpha=cfg.lora_alpha or 2 * cfg.lora_r,
        lora_dropout=cfg.lora_dropout,
        target_modules=cfg.lora_targets or _default_targets(lm),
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
        with unread.only_looking():
            return get_peft_model(lm, lora)
    except (ValueError, TypeError) as error:
        raise UserError(f"--lora-targets{' or --lora-modules-to-save' * bool(saved)}: {first_line(error)}") from None
