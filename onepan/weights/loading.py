"""From a source to a model in the right precision, with new tokens and a LoRA adapter if it gets them.

All ranks of a `group` call these functions together.
"""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING as CAUSAL_MODELS
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING as IMAGE_TEXT_MODELS
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

from onepan import internals, parts
from onepan.errors import log, require
from onepan.group import ALONE, Group
from onepan.weights import lazy, stored
from onepan.weights.rounding import rounded
from onepan.weights.source import Lora, Source, processor_files, weight_files

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compute_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return DTYPES[name]
    if device.type == "cpu":  # without bf16 instructions a CPU is some 50 times slower in bf16
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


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


def _on_first_rank(source: Source, group: Group, needs_head: bool, with_towers: bool | None) -> PreTrainedModel:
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


def _random_head(like: Tensor) -> lazy.LazyParameter:
    """Make a random head, which only the start-up check will use."""

    def read(span: slice) -> Tensor:
        return 0.02 * torch.randn(len(range(like.numel())[span]), generator=torch.Generator().manual_seed(0))

    return lazy.LazyParameter(like, read)


def _stamps(paths: list[Path]) -> list[tuple[int, int]]:
    """List the files' sizes and modification times, which are equal on two nodes that see the same files."""
    return [(path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()]


def _from_files(source: Source, group: Group, needs_head: bool, with_towers: bool | None) -> PreTrainedModel:
    """Build the model with lazy weights, unless they are fresh or only `from_pretrained` understands the files."""
    quantization = source.quantization
    is_plain = source.seed is None and not getattr(source.config, "transformers_weights", None)
    paths = group.on_main(lambda: weight_files(source)) if is_plain else []
    if not paths:
        return _on_first_rank(source, group, needs_head, with_towers)

    def has_tower() -> bool:
        """Tell whether the files hold a tower. Some have lost theirs, under a config that still describes it."""
        with source.loading("weights"):
            return any("vision" in key or "visual" in key for key in stored.in_files(paths))

    if ships_with_tower(source.config) and not group.on_main(has_tower):
        with_towers = False
    lm = on_meta(source, with_towers)
    found: dict[str, lazy.LazyParameter] = {}

    def look() -> bool:
        with source.loading("weights"):
            by_key = stored.in_files(paths)
            if quantization or any(x.is_floating_point() and x.element_size() == 1 for x in by_key.values()):
                by_key = stored.dequantized(by_key, quantization or {})
            everything = stored.tensors(lm, by_key)
            found.update(stored.by_first_name(lm, everything))
        if not needs_head and (head := f"{parts.head_name(lm)}.weight") not in everything:
            found.setdefault(head, _random_head(lm.get_parameter(head)))
        return found.keys() >= parts.stored_tensors(lm).keys()

    sees_files = _stamps(paths) == group.on_main(lambda: _stamps(paths))
    if not all(group.each(lambda: not sees_files or look())):
        return _on_first_rank(source, group, needs_head, with_towers)
    stored.attach(lm, found)
    lm.generation_config = copy.deepcopy(source.generation_config)
    return lm.eval()


@torch.no_grad()
def _add_rows(lm: PreTrainedModel, new: list[int], group: Group) -> None:
    """Add rows for new tokens at the mean of the others, which leaves the model's predictions nearly unchanged."""
    lm.resize_token_embeddings(max(lm.config.get_text_config().vocab_size, max(new) + 1), mean_resizing=False)
    for layer in parts.token_tables(lm).values() if group.is_main else ():
        layer.weight[new] = layer.weight[: min(new)].mean(0)


def lazy_model(
    source: Source, needs_head: bool = True, with_towers: bool | None = None, group: Group = ALONE
) -> PreTrainedModel:
    """Build the model in fp32, ready for any adapter, and with its weights still in their files."""
    lm = _from_files(source, group, needs_head, with_towers)
    if added := list(range(lm.config.get_text_config().vocab_size, source.vocab_size)):
        _add_rows(lm, added, group)
    if source.new_tokens:
        _add_rows(lm, source.tokenizer.convert_tokens_to_ids(source.new_tokens), group)
    if parts.towers(lm):
        lm.processor_files = group.on_main(lambda: processor_files(source))  # for an export
    return lm


def with_adapter(lm: PreTrainedModel, source: Source, trainable: bool = False) -> PreTrainedModel:
    """Put the source's adapter, if any, on its base. Refuse one that fits no layer, where PEFT would only warn."""
    if not source.is_adapter:
        return lm
    from peft import PeftModel

    with source.loading("adapter"):
        with lazy.only_looking(lm), warnings.catch_warnings(record=True, action="always") as caught:
            lm = PeftModel.from_pretrained(lm, str(source.folder), is_trainable=trainable, torch_device="cpu")
        if any("missing adapter keys" in str(warning.message) for warning in caught):
            wanted = parts.adapter_keys(lm, list(parts.stored_tensors(parts.base_of(lm)))).values()
            if not any("lora_" in key for key in source.adapter_keys().intersection(wanted)):
                raise ValueError("its weights are for layers that the base model lacks")
    lm.peft_config["default"].base_model_name_or_path = source.base
    lm.peft_config["default"].revision = source.commit
    return lm


def towers_for(source: Source, lora: Lora | None) -> bool | None:
    """Choose `with_towers`. Without pictures a new adapter goes on the text part, the class of a causal LM."""
    return False if lora and not (source.is_adapter or source.processor) else None


def freeze_towers(lm: PreTrainedModel, source: Source, train_tower: bool) -> None:
    require(source.processor or not train_tower, "`train_tower` needs data with pictures")
    require(not (source.is_adapter and train_tower), f"`train_tower` is for a new adapter; merge {source.name} first")
    for name in set(parts.towers(lm)).difference(parts.image_towers(lm) if train_tower else ()):
        lm.get_submodule(name).requires_grad_(False)


def with_towers(lm: PreTrainedModel, source: Source, group: Group = ALONE) -> PreTrainedModel:
    """Put a model without adapter back into the class that its source ships in."""
    if parts.towers(lm) or not ships_with_tower(source.config):
        return lm
    whole = lazy_model(source, needs_head=False, with_towers=True, group=group)
    if not parts.towers(whole):
        return lm
    whole.set_submodule(parts.name_of(whole.get_decoder(), whole), lm.get_decoder())
    whole.set_output_embeddings(lm.get_output_embeddings())
    whole.config.text_config, whole.config.tie_word_embeddings = lm.config, lm.config.tie_word_embeddings
    whole.generation_config = lm.generation_config
    return whole


def _round_frozen(lm: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    lazy.cast(lm, dtype, keep=[parameter for parameter in lm.parameters() if parameter.requires_grad])
    return lm


def trainable(
    source: Source,
    dtype: torch.dtype,
    lora: Lora | None = None,
    head: bool = True,
    gradient_checkpointing: bool = False,
    group: Group = ALONE,
    train_tower: bool = False,
) -> PreTrainedModel:
    """Load a model to train. What is trained is fp32, and a frozen base has the `dtype`."""
    if lora and lora.tokens:
        source.add_rows_for(max(source.tokenizer.get_vocab().get(token, 0) for token in lora.tokens))
    require(
        not (source.is_adapter and source.new_tokens),
        f"{source.name} lacks the tokens {' '.join(source.new_tokens)}; merge the adapter first",
    )
    lm = lazy_model(source, head, towers_for(source, lora), group)
    freeze_towers(lm, source, train_tower)
    if source.stop_ids:  # so that the export's `generate` stops at the end of a turn
        lm.generation_config.eos_token_id = list(source.stop_ids)
    if not head and lm.get_output_embeddings().weight is not lm.get_input_embeddings().weight:
        lm.get_output_embeddings().requires_grad_(False)
    if gradient_checkpointing:
        require(lm.supports_gradient_checkpointing, f"{source.name} does not support `gradient_checkpointing`")
        enable = getattr(lm, "activation_checkpointing_enable", None) or lm.gradient_checkpointing_enable
        enable()
    if source.is_adapter:
        log.info(f"continuing the adapter in {source.name}, with its own rank and targets")
        return _round_frozen(with_adapter(lm, source, trainable=True), dtype)
    if not lora:
        for tensor in parts.unloaded(lm).values() if group.is_main else ():  # its file may not outlast the run
            tensor.data = lazy.whole(tensor)
        return lm
    from onepan.weights.adapters import new_adapter

    return _round_frozen(new_adapter(lm, source, lora, head, group), dtype)


def frozen(source: Source, dtype: torch.dtype, head: bool = True, group: Group = ALONE) -> PreTrainedModel:
    lm = with_adapter(lazy_model(source, head, group=group), source)
    return _round_frozen(lm.requires_grad_(False).eval(), dtype)


def base_under(lm: PreTrainedModel, source: Source, group: Group) -> PreTrainedModel:
    """Load the base of an adapted model as its files have it, in fp32."""
    return lazy_model(source, needs_head=False, with_towers=bool(parts.towers(lm)), group=group)


def changed_base_weights(lm: PreTrainedModel, source: Source, group: Group) -> set[str]:
    """Find the frozen weights under an adapter that no longer equal their files."""
    frozen_weights = {name: p for name, p in lm.named_parameters() if not p.requires_grad}
    read = {name: p for name, p in frozen_weights.items() if not isinstance(p, lazy.LazyParameter)}
    if not group.on_main(lambda: bool(read)):
        return set()
    originals = dict(base_under(lm, source, group).named_parameters())

    def is_changed(name: str) -> bool:
        original, now = originals.get(parts.unadapted(name)), read[name]
        return original is not None and not rounded(lazy.whole(original), now.dtype, name).equal(now.cpu())

    return group.on_main(lambda: set(filter(is_changed, read)))
