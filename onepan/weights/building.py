"""A source's Hugging Face model: its class, an empty instance, and transformers' own loader for unusual files."""

import copy
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING as CAUSAL_MODELS
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING as IMAGE_TEXT_MODELS
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

from onepan import internals, parts
from onepan.errors import require
from onepan.group import Group
from onepan.weights.source import Source


def ships_with_tower(config: PreTrainedConfig) -> bool:
    return "vision_config" in config.sub_configs and type(config) in IMAGE_TEXT_MODELS


def auto_class_of(config: PreTrainedConfig) -> Any:
    """Choose the auto class. For a model with a vision tower, AutoModelForCausalLM would give only the text part."""
    return AutoModelForImageTextToText if ships_with_tower(config) else AutoModelForCausalLM


def _auto_class(source: Source, with_towers: bool | None) -> Any:
    """Choose the class that the files ship in, or that of the text part. By default, an adapter's own."""
    if with_towers is None:
        with_towers = not source.is_adapter or any(".language_model." in key for key in source.adapter_keys())
    is_text_part = not with_towers and type(source.config) in CAUSAL_MODELS
    return AutoModelForCausalLM if is_text_part else auto_class_of(source.config)


def _build(source: Source, with_towers: bool | None) -> PreTrainedModel:
    config = copy.deepcopy(source.config)  # a model changes its config, and this source may make another
    own_code = getattr(config, "auto_map", {}).get(AutoModelForCausalLM.__name__)
    if own_code and source.trust_remote_code:  # from_config would not look for it in our cache
        model_class = internals.remote_class(own_code, source.base, AutoModelForCausalLM, **source.hub)
        lm = internals.from_config(model_class, config, dtype=torch.float32)
    else:
        auto_class = _auto_class(source, with_towers)
        lm = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=source.trust_remote_code)
    lm.name_or_path = lm.config.name_or_path = source.base  # which the text part of a larger config lacks
    return lm


def on_meta(source: Source, with_towers: bool | None = None) -> PreTrainedModel:
    """Build the model from its config alone: weights on the meta device, and real buffers."""
    with source.loading("model"), internals.no_init_weights(), init_empty_weights(include_buffers=False):
        lm = _build(source, with_towers)
    lm.tie_weights()
    return lm


def _read(source: Source, needs_head: bool, with_towers: bool | None) -> PreTrainedModel:
    if source.seed is not None:
        torch.manual_seed(source.seed)
        return _build(source, with_towers)
    require(not source.quantization, f"{source.title} is quantized, and not all its weights could be read")
    with source.loading("weights") as options:
        options["use_kernels"] = False  # or this rank alone would swap in code from the hub at every train()
        lm, report = _auto_class(source, with_towers).from_pretrained(
            source.base,
            config=copy.deepcopy(source.config),
            dtype=torch.float32,
            output_loading_info=True,
            **options | source.hub,
        )
    missing = sorted(report["missing_keys"])
    if not needs_head:
        missing = [name for name in missing if not name.startswith(f"{parts.head_name(lm)}.")]
    require(not missing, f"{source.title} lacks {len(missing)} weights, such as {missing[:2]}")
    return lm


def on_first_rank(source: Source, group: Group, needs_head: bool, with_towers: bool | None) -> PreTrainedModel:
    """Load the model without any adapter: whole on the first rank, and uninitialised on the others."""
    loaded = []

    def read() -> dict[str, tuple[torch.dtype, bool]]:
        lm = _read(source, needs_head, with_towers)
        loaded.append(lm)
        return {name: (parameter.dtype, parameter.requires_grad) for name, parameter in lm.named_parameters()}

    kinds = group.on_main(read)
    if loaded:
        return loaded[0]
    with internals.no_init_weights():
        lm = _build(source, with_towers)
    if len(list(lm.parameters())) > len(kinds):
        lm.tie_weights()
    for name, parameter in lm.named_parameters():
        parameter.data = torch.empty_like(parameter, dtype=kinds[name][0])
        parameter.requires_grad_(kinds[name][1])
    return lm
