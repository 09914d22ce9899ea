"""How each tensor of a model is stored: under which key, perhaps one for each expert, and perhaps in FP8 or MXFP4."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from onepan import internals
from onepan.weights import lazy, tensor_files
from onepan.weights.lazy import LazyParameter

# Buffers that older versions of transformers stored, and the scales of quantized activations.
_NO_WEIGHT = re.compile(r"(inv_freq|position_ids|(attn|attention)\.(masked_)?bias|\.(input|k|v|kv)_scale)$")

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)

Keys = list[tuple[str, LazyParameter, str | None]]  # each with its tensor, and the pattern of a converter that takes it


def _convert(converter: Any, first: str, keys: Keys, empty: Any, read: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for key, tensor, pattern in keys:
        converter.add_tensor(first, key, pattern, read(tensor))
    converted = converter.convert(first, model=empty, config=empty.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


def _read_converted(convert: Any, name: str, span: slice) -> Tensor:
    return convert(lazy.whole)[name].flatten()[span]


def in_files(paths: Sequence[Path]) -> dict[str, LazyParameter]:
    listed = [(path, key, like) for path in paths for key, like in tensor_files.contents(path).items()]
    return {key: LazyParameter(like, partial(tensor_files.read, path, key)) for path, key, like in listed}


def tensors(lm: PreTrainedModel, by_key: Mapping[str, LazyParameter]) -> dict[str, LazyParameter]:
    """Rename and convert the files' tensors as `from_pretrained` would, lazily. The rest go to `parts.unloaded`."""
    transforms = internals.get_model_conversion_mapping(lm)
    renamings = [one for one in transforms if isinstance(one, internals.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, internals.WeightConverter)]
    converter_of = {pattern: one for one in converters for pattern in one.source_patterns}
    wanted = lm.state_dict(keep_vars=True)
    sources, lm.unloaded_weights = defaultdict(list), {}
    for key in sorted(by_key, key=internals.dot_natural_key):
        name, pattern = internals.rename_source_key(key, renamings, converters, lm.base_model_prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name in wanted:
            sources[name].append((key, by_key[key], pattern))
        elif not _NO_WEIGHT.search(key):
            lm.unloaded_weights[key] = by_key[key]
    internals.remember_conversions(lm, [one for one in transforms if one.was_used()])  # an export undoes them
    empty = copy.deepcopy(lm) if converters else None  # some look up shapes, which an engine may change
    found = {}
    for name, keys in sources.items():
        _, tensor, pattern = keys[0]
        if pattern is None:
            found[name] = tensor
            continue
        convert = partial(_convert, converter_of[pattern], name, keys, empty)
        for target, like in convert(lambda x: tensor_files.like(x.shape, x.dtype)).items():
            found[target] = LazyParameter(like, partial(_read_converted, convert, target))
    return found


def by_first_name(lm: PreTrainedModel, found: dict[str, LazyParameter]) -> dict[str, LazyParameter]:
    """Key each tensor by its first name, as files may hold a tied one under any. Drop it if its copies differ."""
    names = defaultdict(list)
    for name, tensor in lm.state_dict(keep_vars=True).items():
        names[tensor].append(name)
    matched = {}
    for tensor, aliases in names.items():
        copies = [found[name] for name in aliases if name in found]
        if copies and copies[0].shape == tensor.shape and all(_is_same(copies[0], other) for other in copies[1:]):
            matched[aliases[0]] = copies[0]
    return matched


def _is_same(first: Tensor, second: Tensor) -> bool:
    spans = (slice(start, start + 2**22) for start in range(0, first.numel(), 2**22))
    return first.shape == second.shape and all(lazy.part(first, s).equal(lazy.part(second, s)) for s in spans)


def attach(lm: PreTrainedModel, found: dict[str, LazyParameter]) -> None:
    """Give a model on the meta device lazy weights. Its buffers are small, and are read now."""

    def weight(name: str, parameter: nn.Parameter) -> LazyParameter:
        read = found[name].read if name in found else None
        return LazyParameter(parameter, read, parameter.is_floating_point())  # as from_pretrained does

    lazy.replace(lm, weight)
    for name, buffer in lm.named_buffers():
        if name in found:
            buffer.data = lazy.whole(found[name]).to(buffer.dtype)


def _block_shape(settings: Mapping[str, Any]) -> Sequence[int] | None:
    groups = (settings.get("config_groups") or {}).values()
    stated = [settings.get("weight_block_size"), *(group["weights"].get("block_structure") for group in groups)]
    return next(filter(None, stated), None)


def _read_fp8(weight: LazyParameter, scales: LazyParameter, block: Sequence[int] | None, span: slice) -> Tensor:
    """Dequantize a span of an FP8 weight. A scale covers the tensor, a row or a block; the last blocks may be short."""
    values, factors = lazy.whole(weight).float(), lazy.whole(scales)
    factors = (factors.float() - 127).exp2() if factors.dtype == torch.uint8 else factors.float()
    factors = factors.view(*factors.shape, *[1] * (values.ndim - factors.ndim))
    for dim in (-2, -1):
        size, count = values.shape[dim], factors.shape[dim]
        if count not in (1, size):
            each = block[dim] if block else size // count
            if count != -(-size // each):
                raise ValueError(f"scales of shape {tuple(scales.shape)} do not fit {tuple(weight.shape)} weights")
            factors = factors.repeat_interleave(each, dim).narrow(dim, 0, size)
    return (values * factors).flatten()[span]


def _read_mxfp4(blocks: LazyParameter, scales: LazyParameter, span: slice) -> Tensor:
    """Dequantize a span of an MXFP4 weight, reading only the experts that it touches."""
    each = 2 * blocks.shape[1:].numel()
    start, stop, _ = span.indices(len(blocks) * each)
    first, last = start // each, -(-stop // each)

    def experts(x: LazyParameter) -> Tensor:
        size = x.shape[1:].numel()
        return lazy.part(x, slice(first * size, last * size)).view(last - first, *x.shape[1:])

    values = internals.convert_moe_packed_tensors(experts(blocks), experts(scales), dtype=torch.float32)
    return values.flatten()[start - first * each : stop - first * each]


def dequantized(stored: Mapping[str, LazyParameter], settings: Mapping[str, Any]) -> dict[str, LazyParameter]:
    """Replace FP8 and MXFP4 tensors by lazy fp32 ones. `settings` is the `quantization_config`."""
    plain = dict(stored)
    for key, tensor in stored.items():
        if tensor.dtype in FP8:
            # Despite its name, `_scale_inv` is a factor too.
            scale_keys = f"{key}_scale_inv", f"{key}_scale", f"{key.removesuffix('.weight')}.scale"
            scales = next((plain.pop(name) for name in scale_keys if name in stored), None)
            if scales is None:
                raise ValueError(f"{key} is in FP8, and has no scale")
            read = partial(_read_fp8, tensor, scales, _block_shape(settings))
            plain[key] = LazyParameter(tensor_files.like(tensor.shape, torch.float32), read)
        elif key.endswith("_blocks"):
            name, (experts, outputs, groups, size) = key.removesuffix("_blocks"), tensor.shape
            like = tensor_files.like([experts, 2 * groups * size, outputs], torch.float32)
            plain[name] = LazyParameter(like, partial(_read_mxfp4, plain.pop(key), plain.pop(f"{name}_scales")))
        elif key.endswith(".weight") and not tensor.is_floating_point():
            raise ValueError(f"{key} is quantized to integers")
    return plain
