"""Finding things in a model: its layers, its stored tensors, and the names that they have in its files."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from onepan import internals

NF4_BLOCK, NF4_BLOCK_BYTES = 64, 36  # so many weights share a scale, and take so many bytes with it


def is_adapted(lm: nn.Module) -> bool:
    return hasattr(lm, "get_base_model")


def base_of(lm: PreTrainedModel) -> PreTrainedModel:
    """Return the Hugging Face model, without PEFT's wrapper around it."""
    return lm.get_base_model() if is_adapted(lm) else lm


def is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def name_of(part: nn.Module, model: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is part)


def head_name(lm: PreTrainedModel) -> str:
    return name_of(lm.get_output_embeddings(), lm)


def token_tables(lm: PreTrainedModel) -> dict[str, Any]:
    """Find the modules with a row for each token: the embeddings, the head, and Gemma's per-layer embeddings."""
    per_layer = [module for name, module in lm.named_modules() if name.endswith(".embed_tokens_per_layer")]
    return {name_of(table, lm): table for table in [lm.get_input_embeddings(), lm.get_output_embeddings(), *per_layer]}


def blocks(model: nn.Module) -> list[nn.Module]:
    """List the repeated layers, which are the units of sharding and compilation."""
    if isinstance(model, nn.ModuleList):
        return list(model)
    return [block for child in model.children() for block in blocks(child)]


def mixers(block: nn.Module) -> list[nn.Module]:
    """List a block's recurrent modules. Gated delta nets, Mamba and convolution layers each hold a Conv1d."""
    return [module for module in block.modules() if any(isinstance(child, nn.Conv1d) for child in module.children())]


def body(lm: PreTrainedModel) -> nn.Module:
    """Find the module that turns tokens into the hidden states that the head reads."""
    if lm.base_model is not lm:
        return lm.base_model
    embeddings, head = lm.get_input_embeddings(), lm.get_output_embeddings()
    inner = (module for module in lm.modules() if isinstance(module, PreTrainedModel))
    return next((module for module in inner if embeddings in module.modules() and head not in module.modules()), lm)


def towers(lm: PreTrainedModel) -> list[str]:
    """List the names of a multimodal model's modules for images or sound."""
    decoder = lm.get_decoder()
    if lm.config.get_text_config() is lm.config or decoder is lm:
        return []
    text = {*decoder.parameters(), *lm.get_output_embeddings().parameters()}
    names: list[str] = []
    for name, module in lm.named_modules():
        own = set(module.parameters())
        if own and own.isdisjoint(text) and not name.startswith(tuple(f"{outer}." for outer in names)):
            names.append(name)
    return names


def image_towers(lm: PreTrainedModel) -> list[str]:
    """List the names of the vision tower and of what joins it to the language model."""
    return [name for name in towers(lm) if "audio" not in name]


def in_text_class(name: str) -> str:
    """Convert a tensor's name in a model with a tower to its name in the text-only class."""
    return name.replace("language_model.", "")


def unadapted(name: str) -> str:
    """Strip PEFT's wrappers from a base weight's name."""
    return re.sub(r"\.(base_layer|original_module|token_adapter)\b", "", name)


def kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> set[nn.Parameter]:
    """Find the parameters that transformers keeps in fp32 in a model of this dtype, such as a router's."""
    lm: Any = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    patterns = [pattern.replace("*", ".*") for pattern in internals.fp32_patterns(lm, dtype)] if lm else []
    named = lm.named_parameters() if patterns else ()
    return {weight for name, weight in named if any(re.search(pattern, unadapted(name)) for pattern in patterns)}


def text_blocks(lm: PreTrainedModel) -> list[nn.Module]:
    return blocks(lm.get_decoder() if towers(lm) else lm)


def quantizable(lm: PreTrainedModel) -> dict[str, nn.Linear]:
    """Find the frozen linear layers in the language model's blocks, except an adapter's own and any kept in fp32."""
    inside = {module for block in text_blocks(lm) for module in block.modules()}
    found = {}
    for name, module in lm.named_modules():
        is_linear = getattr(type(module), "hf_class", type(module)) is nn.Linear and module in inside
        is_adapters = any(part in name for part in ("lora_", "modules_to_save", "original_module"))
        if is_linear and not (is_adapters or module.weight.requires_grad or module.weight.numel() % NF4_BLOCK):
            found[name] = module
    narrowest = min((module.weight.element_size() for module in found.values()), default=0)
    return {name: module for name, module in found.items() if module.weight.element_size() == narrowest}


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and persistent buffers by name. A tied weight appears once."""
    persistent = module.state_dict(keep_vars=True)
    buffers = {path: buffer for path, buffer in module.named_buffers() if path in persistent}
    return {**dict(module.named_parameters()), **buffers}


def unloaded(lm: PreTrainedModel) -> dict[str, Tensor]:
    """Return, by key, the files' tensors that the class has no place for, such as `mtp.*`. An export keeps them."""
    return getattr(lm, "unloaded_weights", {})


def attention_sizes(config: PreTrainedConfig) -> list[tuple[int, int, int]]:
    """List each layer's (heads, key heads, head width). A model without attention has 0 heads."""
    sizes = []
    for layer in config.per_layer_config if config.is_heterogeneous else [config] * config.num_hidden_layers:
        heads = getattr(layer, "num_attention_heads", 0)
        width = getattr(layer, "head_dim", None) or layer.hidden_size // max(1, heads)
        sizes.append((heads, getattr(layer, "num_key_value_heads", None) or heads, width))
    return sizes


def window_of(config: PreTrainedConfig, layer: int) -> int | None:
    """Read a layer's sliding window from the config, since some models apply it only in the mask that we replace."""
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None


def chunk_of(config: PreTrainedConfig, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    return config.attention_chunk_size if kinds and kinds[layer] == "chunked_attention" else None


def top_k(config: PreTrainedConfig) -> int:
    """Return the number of experts per token, or 0 for a dense model."""
    if any(getattr(config, name, None) == 0 for name in ("num_local_experts", "num_experts", "n_routed_experts")):
        return 0
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "moe_k", None) or 0


def rescales_rope(lm: nn.Module) -> bool:
    """Tell whether the model's RoPE depends on the input's length, in any kind of layer."""
    kinds = str([module.rope_type for module in lm.modules() if hasattr(module, "rope_type")])
    return "dynamic" in kinds or "longrope" in kinds


def is_classifier(config: PreTrainedConfig) -> bool:
    return (config.architectures or [""])[0].endswith("ForSequenceClassification")


def empty_model(config: PreTrainedConfig) -> PreTrainedModel:
    """Build the Hugging Face class that the config names, on the meta device."""
    with torch.device("meta"):
        model_class = getattr(transformers, config.architectures[0])
        return internals.from_config(model_class, copy.deepcopy(config), attn_implementation="eager")


def beside_body(model: PreTrainedModel) -> list[str]:
    """List the names of the tensors outside the model's body, which are those of its head."""
    return [name for name in stored_tensors(model) if not name.startswith(f"{model.base_model_prefix}.")]


def around_body(lm: PreTrainedModel, config: PreTrainedConfig, head: Mapping[str, Tensor]) -> PreTrainedModel:
    """Build the class that the config names, with the body of `lm` and the given head."""
    other = empty_model(config)
    other.load_state_dict(head, strict=False, assign=True)
    setattr(other, other.base_model_prefix, lm.base_model)
    other.processor_files = getattr(lm, "processor_files", {})
    return other


def first_names(module: nn.Module) -> dict[str, str]:
    """Map each later name of a tied weight to its first name."""
    first_of = {parameter: name for name, parameter in module.named_parameters()}
    every = module.named_parameters(remove_duplicate=False)
    return {name: first_of[parameter] for name, parameter in every if name != first_of[parameter]}


def adapter_keys(lm: PreTrainedModel, names: list[str]) -> dict[str, str]:
    """Map those of the tensor names that belong to the adapter to the keys that PEFT stores them under.

    PEFT stores a tied weight under each of its names.
    """
    from peft import get_peft_model_state_dict

    names = [*names, *first_names(base_of(lm))]
    numbered = {base_key(name): torch.tensor(n) for n, name in enumerate(names)}
    stored = get_peft_model_state_dict(lm, numbered, save_embedding_layers=False)
    return {names[int(number)]: key for key, number in stored.items()}


def base_key(name: str) -> str:
    """Return the key in an adapter's file from which PEFT loads a tensor over the base model's own."""
    return f"base_model.model.{name}"


def is_untrained_row(head: Tensor, token: int) -> bool:
    """Tell whether pretraining never had the token as a target. Only such tokens' rows end up almost parallel."""
    row = head[token].float()
    parallel_rows = sum(int((F.cosine_similarity(part.float(), row[None]) > 0.999).sum()) for part in head.split(4096))
    return parallel_rows > 3 or not row.any()
