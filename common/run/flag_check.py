"""Flags that do not go together, for a run and for a dry run alike."""

from common.flags import Flags
from common.models.source import Source
from onepan.errors import require


def check_flags(cfg: Flags) -> None:
    """Refuse what would otherwise fail only after the weights have loaded."""
    is_adapter = Source.of(cfg).is_adapter
    is_adapted = cfg.lora_r or is_adapter
    of_new_adapter = {
        "--lora-modules-to-save": cfg.lora_modules_to_save,
        "--lora-tokens": cfg.lora_tokens,
        "--dora": cfg.dora,
        "--rslora": cfg.rslora,
    }
    for name, value in of_new_adapter.items():
        require(not value or is_adapted, f"{name} needs --lora-r")
        require(not (value and is_adapter), f"{name} is for a new adapter; merge {cfg.model} first")
    has_frozen_weights = is_adapted or cfg.has_frozen_model()
    require(has_frozen_weights or not cfg.quantize, "--quantize is for frozen weights, and needs --lora-r")
    is_zero = cfg.engine.startswith("zero")
    require(not (is_adapted and cfg.quantize and is_zero), "--quantize with LoRA needs --engine ddp or fsdp")
    require(is_adapted or not cfg.merge, "--merge needs --lora-r, or an adapter as --model")
    require(cfg.eval_steps or not (cfg.keep_best or cfg.patience > 0), "--keep-best and --patience need --eval-steps")
