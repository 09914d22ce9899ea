"""From a source to a stock model in the right precision, with new tokens and a LoRA adapter if it gets them."""

import copy
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from common.console import say
from common.flags import ModelFlags
from common.world import join
from onepan import parts
from onepan.errors import require
from onepan.weights import lazy, stored
from onepan.weights.rounding import rounded
from onepan.weights.source import Source, ships_with_tower

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compute_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return DTYPES[name]
    if device.type == "cpu":  # without bf16 instructions a CPU is some 50 times slower in bf16
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _made_up(like: Tensor) -> lazy.LazyParameter:
    """A head that only the start-up check will use."""

    def read(span: slice) -> Tensor:
        return 0.02 * torch.randn(len(range(like.numel())[span]), generator=torch.Generator().manual_seed(0))

    return lazy.LazyParameter(like, read)


def _stamps(paths: list[Path]) -> list[tuple[int, int]]:
    """Equal on two nodes that see the same files."""
    return [(path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()]


def _from_files(source: Source, needs_head: bool) -> PreTrainedModel:
    """Fresh weights, and files that only `from_pretrained` understands, are left to `Source.weights`."""
    world = join()
    quantization = source.quantization
    is_plain = source.seed is None and not getattr(source.config, "transformers_weights", None)
    paths = world.on_main(source.weight_files) if is_plain else []
    if not paths:
        return source.weights(world, needs_head)

    def has_tower() -> bool:
        """Some files have lost theirs, under a config that still describes it."""
        with source.loading("weights"):
            return any("vision" in key or "visual" in key for key in stored.in_files(paths))

    if ships_with_tower(source.config) and not world.on_main(has_tower):
        source = source.as_class(with_towers=False)
    lm = source.on_meta()
    found: dict[str, lazy.LazyParameter] = {}

    def look() -> bool:
        with source.loading("weights"):
            by_key = stored.in_files(paths)
            if quantization or any(x.is_floating_point() and x.element_size() == 1 for x in by_key.values()):
                from onepan.weights.stored import dequantized

                by_key = dequantized(by_key, quantization or {})
            everything = stored.tensors(lm, by_key)
            found.update(stored.by_first_name(lm, everything))
        if not needs_head and (head := f"{parts.head_name(lm)}.weight") not in everything:
            found.setdefault(head, _made_up(lm.get_parameter(head)))
        return found.keys() >= parts.stored_tensors(lm).keys()

    sees_files = _stamps(paths) == world.on_main(lambda: _stamps(paths))
    if not all(world.each(lambda: not sees_files or look())):
        return source.weights(world, needs_head)
    stored.attach(lm, found)
    lm.generation_config = copy.deepcopy(source.generation_config)
    return lm.eval()


@torch.no_grad()
def _add_rows(lm: PreTrainedModel, new: list[int]) -> None:
    """New tokens start at the mean of the others, which leaves the model's predictions nearly as they were."""
    lm.resize_token_embeddings(max(lm.config.get_text_config().vocab_size, max(new) + 1), mean_resizing=False)
    for layer in parts.token_tables(lm).values() if join().is_main else ():
        layer.weight[new] = layer.weight[: min(new)].mean(0)


def lazy_model(source: Source, needs_head: bool = True) -> PreTrainedModel:
    """The stock model in fp32, ready for any adapter, and with its weights still in their files."""
    lm = _from_files(source, needs_head)
    if added := list(range(lm.config.get_text_config().vocab_size, source.vocab_size)):
        _add_rows(lm, added)
    if source.new_tokens:
        _add_rows(lm, source.tokenizer.convert_tokens_to_ids(source.new_tokens))
    for name in parts.towers(lm):
        lm.get_submodule(name).requires_grad_(False)
    if parts.towers(lm):
        lm.processor_files = join().on_main(source.processor_files)  # for an export
    return lm


def as_trained(source: Source, cfg: ModelFlags) -> Source:
    """A new adapter goes on the class of AutoModelForCausalLM. On any other, AutoPeftModel would silently drop it."""
    return source.as_class(with_towers=False) if cfg.lora_r and not source.is_adapter else source


def with_towers(lm: PreTrainedModel, source: Source) -> PreTrainedModel:
    """A model without adapter, in the class that its source ships in. All ranks call this."""
    if parts.towers(lm) or not ships_with_tower(source.config):
        return lm
    whole = lazy_model(source.as_class(with_towers=True), needs_head=False)
    if not parts.towers(whole):
        return lm
    whole.set_submodule(parts.name_of(whole.get_decoder(), whole), lm.get_decoder())
    whole.set_output_embeddings(lm.get_output_embeddings())
    whole.config.text_config, whole.config.tie_word_embeddings = lm.config, lm.config.tie_word_embeddings
    whole.generation_config = lm.generation_config
    return whole


def _round_frozen(lm: PreTrainedModel, cfg: ModelFlags) -> PreTrainedModel:
    trained = [parameter for parameter in lm.parameters() if parameter.requires_grad]
    lazy.cast(lm, compute_dtype(cfg.dtype, join().device), keep=trained)
    return lm


def trainable(source: Source, cfg: ModelFlags, head: bool) -> PreTrainedModel:
    """What is trained is fp32, and a frozen base has the compute dtype."""
    if cfg.lora_tokens:
        source.add_rows_for(max(source.tokenizer.get_vocab().get(token, 0) for token in cfg.lora_tokens))
    require(
        not (source.is_adapter and source.new_tokens),
        f"{source.name} lacks the tokens {' '.join(source.new_tokens)}; merge it first, with export.py",
    )
    source.require_language_model(head)
    lm = lazy_model(as_trained(source, cfg), head)
    if source.stop_ids:  # so that the export's `generate` stops at the end of a turn
        lm.generation_config.eos_token_id = list(source.stop_ids)
    if not head and lm.get_output_embeddings().weight is not lm.get_input_embeddings().weight:
        lm.get_output_embeddings().requires_grad_(False)
    if cfg.gradient_checkpointing:
        require(lm.supports_gradient_checkpointing, f"{source.name} does not support --gradient-checkpointing")
        enable = getattr(lm, "activation_checkpointing_enable", None) or lm.gradient_checkpointing_enable
        enable()
    if source.is_adapter:
        say(f"continuing the adapter in {source.name}, with its own rank and targets")
        return _round_frozen(source.with_adapter(lm, trainable=True), cfg)
    if not cfg.lora_r:
        for tensor in parts.unloaded(lm).values() if join().is_main else ():  # its file may not outlast the run
            tensor.data = lazy.whole(tensor)
        return lm
    from onepan.weights.adapters import new_adapter

    return _round_frozen(new_adapter(lm, source, cfg, head), cfg)


def frozen(source: Source, cfg: ModelFlags, head: bool = True) -> PreTrainedModel:
    source.require_language_model(head)
    lm = source.with_adapter(lazy_model(source, head), trainable=False)
    return _round_frozen(lm.requires_grad_(False).eval(), cfg)


def base_under(lm: PreTrainedModel, source: Source) -> PreTrainedModel:
    """The base of an adapted model as its files have it, in fp32. All ranks call this."""
    return lazy_model(source.as_class(with_towers=bool(parts.towers(lm))), needs_head=False)


def changed_base_weights(lm: PreTrainedModel, source: Source) -> set[str]:
    """The frozen weights under an adapter that no longer equal their files. All ranks call this."""
    read = {name: p for name, p in lm.named_parameters() if not (p.requires_grad or isinstance(p, lazy.LazyParameter))}
    if not join().on_main(lambda: bool(read)):
        return set()
    originals = dict(base_under(lm, source).named_parameters())

    def is_changed(name: str) -> bool:
        original, now = originals.get(parts.unadapted(name)), read[name]
        return original is not None and not rounded(lazy.whole(original), now.dtype, name).equal(now.cpu())

    return join().on_main(lambda: set(filter(is_changed, read)))
