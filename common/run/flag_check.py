"""Flags that do not go together, for a run and for a dry run alike."""

from common.flags import Flags, RunFlags, spelled
from onepan.errors import require
from onepan.weights.source import Source


def check_flags(cfg: RunFlags) -> None:
    """What would otherwise fail only after the weights have loaded."""
    is_adapted = isinstance(cfg, Flags) and (cfg.lora_r or Source.of(cfg).is_adapter)
    if isinstance(cfg, Flags):
        for name in ("lora_modules_to_save", "lora_tokens", "dora", "rslora"):
            if getattr(cfg, name):
                require(is_adapted, f"{spelled(name)} needs --lora-r")
                require(not Source.of(cfg).is_adapter, f"{spelled(name)} is for a new adapter; merge {cfg.model} first")
        has_frozen_weights = is_adapted or cfg.has_frozen_model()
        require(has_frozen_weights or not cfg.quantize, "--quantize is for frozen weights, and needs --lora-r")
        is_zero = cfg.engine.startswith("zero")
        require(not (is_adapted and cfg.quantize and is_zero), "--quantize with LoRA needs --engine ddp or fsdp")
    require(is_adapted or not cfg.merge, "--merge needs --lora-r, or an adapter as --model")
    require(cfg.eval_steps or not (cfg.keep_best or cfg.patience > 0), "--keep-best and --patience need --eval-steps")
