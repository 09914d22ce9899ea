"""Loading a model as the flags say, and refusing flags that do not go together."""

from importlib.util import find_spec
from typing import Self

import torch
from torch import nn
from transformers import PreTrainedModel

from common.flags import Flags, ModelFlags
from common.models.source import Source
from common.world import join
from onepan import parts
from onepan.errors import require
from onepan.model import model as library
from onepan.model import patches
from onepan.weights import loading
from onepan.weights.source import Lora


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


def lora_of(cfg: ModelFlags, source: Source) -> Lora | None:
    """Return the adapter that the flags ask for. A run that began without `lora_rules` keeps the one it got then."""
    if not cfg.lora_r:
        return None
    return Lora(
        r=cfg.lora_r,
        alpha=cfg.lora_alpha,
        dropout=cfg.lora_dropout,
        targets=cfg.lora_targets,
        modules_to_save=cfg.lora_modules_to_save,
        tokens=cfg.lora_tokens,
        dora=cfg.dora,
        rslora=cfg.rslora,
        seed=cfg.seed,
        strict=not source.resumes or source.resumes.get("lora_rules", 0) > 0,
    )


class Model(library.Model):
    source: Source | None

    @classmethod
    def load(cls, source: Source, cfg: ModelFlags, dropout: bool = True, head: bool = True) -> Self:
        """Load the model to train, with any LoRA. Without `head`, no logits are used, and the files may lack one."""
        source.require_language_model(head)
        dtype = loading.compute_dtype(cfg.dtype, join().device)
        lora = lora_of(cfg, source)
        lm = loading.trainable(source, dtype, lora, head, cfg.gradient_checkpointing, join(), cfg.train_tower)
        if not dropout:
            patches.without_dropout(lm)
        return cls._loaded(lm, source, cfg, dtype, quantize=bool(cfg.quantize) and parts.is_adapted(lm))

    @classmethod
    def frozen(cls, source: Source, cfg: ModelFlags, head: bool = True) -> Self:
        """Load a model that is only read, in the compute dtype: a teacher, a reference, or one to sample from."""
        source.require_language_model(head)
        dtype = loading.compute_dtype(cfg.dtype, join().device)
        return cls._loaded(loading.frozen(source, dtype, head, join()), source, cfg, dtype, bool(cfg.quantize))

    @classmethod
    def _loaded(cls, lm: PreTrainedModel, source: Source, cfg: ModelFlags, dtype: torch.dtype, quantize: bool) -> Self:
        if quantize:
            require(find_spec("bitsandbytes"), "--quantize needs bitsandbytes: pip install bitsandbytes")
            from onepan.weights import nf4

            nf4.quantize(parts.base_of(lm), source, join().device)
        if cfg.picture_processor and not source.processor:
            source.processor = cfg.picture_processor.for_same_tokens(source)
        model = cls(lm, source, join())
        model.is_quantized = quantize
        model.check_later(dtype, cfg.disable)
        return model


def find_model(module: nn.Module) -> Model | None:
    """Find the Model: the module itself, or the one that a recipe's own module is built around."""
    return next((inner for inner in module.modules() if isinstance(inner, Model)), None)
