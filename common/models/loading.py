"""From a source to a stock model in the right precision, with new tokens and a LoRA adapter if it gets them."""

import copy
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from common.console import say
from common.errors import UserError, first_line, require
from common.flags import ModelFlags
from common.models import experts, parts, stored, unread
from common.models.merging import merged
from common.models.source import Source
from common.world import World, join

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compute_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return DTYPES[name]
    if device.type == "cpu":  # without bf16 instructions a CPU is some 50 times slower in bf16
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _made_up(like: Tensor) -> unread.Unread:
    """A head that only the start-up check will use."""

    def read(span: slice) -> Tensor:
        return 0.02 * torch.randn(len(range(like.numel())[span]), generator=torch.Generator().manual_seed(0))

    return unread.Unread(like, read)


def _stamps(paths: list[Path]) -> list[tuple[int, int]]:
    """Equal on two nodes that see the same files."""
    return [(path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()]


def unread_weights(source: Source, dtype: torch.dtype, needs_head: bool = True) -> PreTrainedModel:
    """The stock model without any adapter, and with its weights still in their files.

    Fresh weights, and files that only `from_pretrained` understands, are left to `Source.weights`.
    """
    world = join()
    source.refuse_quantized()
    is_plain = source.seed is None and not getattr(source.config, "transformers_weights", None)
    paths = world.on_main(source.weight_files) if is_plain else []
    if not paths:
        return source.weights(world, dtype, needs_head)
    lm = source.on_meta(dtype)
    found: dict[str, unread.Unread] = {}

    def look() -> bool:
        with source.loading("weights"):
            everything = stored.tensors(lm, paths)
            found.update(stored.by_first_name(lm, everything))
        if not needs_head and (head := f"{parts.head_name(lm)}.weight") not in everything:
            found.setdefault(head, _made_up(lm.get_parameter(head)))
        return found.keys() >= parts.stored_tensors(lm).keys()

    sees_files = _stamps(paths) == world.on_main(lambda: _stamps(paths))
    if not all(world.each(lambda: not sees_files or look())):
        return source.weights(world, dtype, needs_head)
    stored.attach(lm, found, dtype)
    lm.generation_config = copy.deepcopy(source.generation_config)
    return lm.eval()


def add_lora(lm: PreTrainedModel, cfg: ModelFlags, task: str | None = "CAUSAL_LM") -> PreTrainedModel:
    from peft import LoraConfig, get_peft_model

    targets: list[str] | str = cfg.lora_targets or "all-linear"
    if not cfg.lora_targets and experts.top_k(lm.config.get_text_config()):  # peft has no dropout for fused experts
        linear = [name for name, module in lm.named_modules() if isinstance(module, nn.Linear)]
        targets = sorted({".".join(name.split(".")[-2:]) for name in linear if "attn" in name or "attention" in name})
    lora = LoraConfig(
        r=cfg.lora_r,
        lora_alpha=cfg.lora_alpha or 2 * cfg.lora_r,
        lora_dropout=cfg.lora_dropout,
        target_modules=targets,
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in lm.modules()),
        task_type=task,
    )
    torch.manual_seed(cfg.seed)
    try:
        return get_peft_model(lm, lora)
    except ValueError as error:
        raise UserError(f"--lora-targets: {first_line(error)}") from None


@torch.no_grad()
def add_rows(lm: PreTrainedModel, source: Source, world: World) -> None:
    """New tokens start at the mean of the others, which leaves the model's predictions nearly as they were."""
    new = source.tokenizer.convert_tokens_to_ids(source.new_tokens)
    lm.resize_token_embeddings(max(source.vocab_size, max(new) + 1), mean_resizing=False)
    for layer in (lm.get_input_embeddings(), lm.get_output_embeddings()) if world.is_main else ():
        layer.weight[new] = layer.weight[: min(new)].mean(0)


def trainable(source: Source, cfg: ModelFlags, head: bool) -> PreTrainedModel:
    """What is trained is fp32, and a frozen base has the compute dtype."""
    world = join()
    adapted = source.is_adapter or cfg.lora_r > 0
    require(
        not (adapted and source.new_tokens),
        f"LoRA cannot learn the template's new tokens {' '.join(source.new_tokens)}; use --chat-template plain",
    )
    if adapted and Path(source.base).name.startswith("checkpoint-"):
        say(f"warning: this adapter will need {source.base}, which its run may prune; export.py makes a copy")
    lm = unread_weights(source, compute_dtype(cfg.dtype, world.device) if adapted else torch.float32, head)
    if source.new_tokens:
        add_rows(lm, source, world)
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
        return source.with_adapter(lm, trainable=True)
    return add_lora(lm, cfg) if adapted else lm


def frozen(source: Source, cfg: ModelFlags) -> PreTrainedModel:
    world = join()
    lm = unread_weights(source, compute_dtype(cfg.dtype, world.device))
    if source.new_tokens:
        add_rows(lm, source, world)
    return source.with_adapter(lm, trainable=False).requires_grad_(False).eval()


def merged_weights(source: Source) -> PreTrainedModel:
    """The stock model in fp32, with any adapter folded in, for a tool that works on the weights themselves."""
    return merged(source.with_adapter(unread_weights(source, torch.float32), trainable=False))
