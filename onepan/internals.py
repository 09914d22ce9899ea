"""Every private name of transformers, PEFT and safetensors that onepan uses. An upgrade of one starts here.

Those of DeepSpeed are all in common/engine/zero.py, and those of FSDP2 in common/engine/fsdp.py.
"""

from typing import Any

import torch
from safetensors.torch import _TYPES
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping as get_model_conversion_mapping
from transformers.convert_slow_tokenizer import bytes_to_unicode as bytes_to_unicode
from transformers.core_model_loading import WeightConverter as WeightConverter
from transformers.core_model_loading import WeightRenaming as WeightRenaming
from transformers.core_model_loading import dot_natural_key as dot_natural_key
from transformers.core_model_loading import rename_source_key as rename_source_key
from transformers.core_model_loading import revert_weight_conversion as revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save, get_class_from_dynamic_module
from transformers.initialization import no_init_weights as no_init_weights
from transformers.integrations.mxfp4 import convert_moe_packed_tensors as convert_moe_packed_tensors
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model
from transformers.utils import cached_file
from transformers.utils.chat_template_utils import _compile_jinja_template

SAFETENSORS_DTYPES: dict[str, Any] = _TYPES
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # the attribute of a layer that recomputes its activations
compile_chat_template = _compile_jinja_template


def hub_file(repository: str, name: str, needed: bool, **hub: Any) -> str:
    """Find or download a model's file. Return None if it is missing and not `needed`."""
    return cached_file(repository, name, _raise_exceptions_for_missing_entries=needed, **hub)


def from_config(model_class: Any, config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    return model_class._from_config(config, **options)


def remote_class(reference: str, repository: str, auto_class: type, **hub: Any) -> type:
    """Import the model class that a repository's own code defines."""
    model_class = get_class_from_dynamic_module(reference, repository, **hub)
    model_class.register_for_auto_class(auto_class)
    return add_generation_mixin_to_remote_model(model_class)


def save_remote_code(lm: PreTrainedModel, folder: object, config: PreTrainedConfig) -> None:
    """Copy the model's own code to the folder, if it brings any."""
    if lm._auto_class:
        custom_object_save(lm, folder, config=config)


def remember_conversions(lm: PreTrainedModel, conversions: list[Any]) -> None:
    """Note how the files' keys were converted, for `revert_weight_conversion`."""
    lm._weight_conversions = conversions or None


def fp32_patterns(lm: PreTrainedModel, dtype: torch.dtype) -> list[str]:
    """List the globs of the parameters that stay in fp32 when the model has this dtype."""
    return list(lm._get_dtype_plan(dtype))


def takes_attention(lm: PreTrainedModel) -> bool:
    """Tell whether the language model uses transformers' attention interface. If not, it silently keeps its own."""
    text = lm.config.get_text_config()
    models = [module for module in lm.modules() if isinstance(module, PreTrainedModel) and module.config is text]
    return all(model._can_set_attn_implementation() for model in models)


def swap_attention(config: PreTrainedConfig, name: str) -> str:
    """Choose the attention of this config alone, without transformers' checks. Return the one that it had."""
    before, config._attn_implementation_internal = config._attn_implementation, name
    return before


def disable_adapters(model: nn.Module, is_disabled: bool) -> None:
    """Switch PEFT's layers off or on. PEFT's own switch also flips requires_grad, which breaks sharded weights."""
    for module in model.modules():
        if hasattr(module, "_disable_adapters"):
            vars(module)["_disable_adapters"] = is_disabled


def lora_input(layer: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a LoRA layer's input as PEFT would."""
    return layer._cast_input_dtype(x, dtype)
