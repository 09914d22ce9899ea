"""Loading a model as the flags say."""

from importlib.util import find_spec
from typing import Self

import torch
from torch import nn
from transformers import PreTrainedModel

from common.flags import ModelFlags
from common.models.source import Source
from common.world import join
from onepan import parts
from onepan.errors import require
from onepan.model import model as library
from onepan.model import patches
from onepan.weights import loading
from onepan.weights.source import Lora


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
