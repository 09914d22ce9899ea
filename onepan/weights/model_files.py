"""Writing a model's folder so that plain transformers and PEFT load it, and older readers get the same model."""

import copy
import itertools
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from onepan import files, internals, parts
from onepan.errors import UserError
from onepan.weights import lazy, tensor_files
from onepan.weights.source import ADAPTER_WEIGHTS, INDEX, WEIGHTS

Named = Iterable[tuple[str, Tensor]]

SHARD_BYTES = 50 * 10**9  # as transformers cuts them
_WEIGHT_FILES = (WEIGHTS, "model-?????-of-?????.safetensors", INDEX)


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a JSON file's content, and write it back. A missing file gives nothing, and stays missing."""
    content = json.loads(path.read_bytes()) if path.exists() else {}
    yield content
    if path.exists():
        files.write_json(path, content)


def add_old_spellings(folder: Path) -> None:
    """Add the config keys of transformers 4, which ignores `rope_parameters` and silently uses a RoPE base of 10000."""
    with _editing(folder / "config.json") as config:
        rope = config.get("rope_parameters") or {}
        if "sliding_attention" in rope:  # one set for each kind of layer
            config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = dict(rope.get("full_attention", rope))
        if "rope_theta" in rope:
            config["rope_theta"] = rope.pop("rope_theta")
            if rope.get("rope_type", "default") != "default":
                config["rope_scaling"] = rope
        config["torch_dtype"] = config.get("dtype")
    with _editing(folder / "tokenizer_config.json") as config:
        if config.get("tokenizer_class") == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")


def _new_stop_id(lm: PreTrainedModel | None) -> int | None:
    """Return the token that now ends the model's turn, if its config does not name it as an end token yet."""
    stops = lm.generation_config.eos_token_id if lm is not None and lm.can_generate() else None
    if not (lm and stops and isinstance(stops, list)):
        return None
    return None if stops[0] in np.ravel(getattr(lm.config.get_text_config(), "eos_token_id", [])) else stops[0]


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path, lm: PreTrainedModel | None) -> None:
    """Save the tokenizer, also for transformers 4 and llama.cpp.

    Readers look for the stop token in three files, so all of them name it.
    """
    tokenizer.save_pretrained(folder)
    stop, original = _new_stop_id(lm), Path(tokenizer.init_kwargs.get("vocab_file") or "")
    with _editing(folder / "tokenizer_config.json") as config:
        config["model_input_names"] = tokenizer.model_input_names  # transformers 4 would add token_type_ids
        if original.suffix == ".model" and original.is_file():  # SentencePiece's own file, which lacks added tokens
            shutil.copyfile(original, folder / original.name)
            config["added_tokens_decoder"] = {n: x.__getstate__() for n, x in tokenizer.added_tokens_decoder.items()}
        if stop is not None and "eos_token" not in str(tokenizer.chat_template):  # or it would write other text
            config["eos_token"] = tokenizer.convert_ids_to_tokens(stop)
    if stop is not None:
        with _editing(folder / "config.json") as config:
            for part in (config, config.get("text_config", {})):
                if "eos_token_id" in part:
                    part["eos_token_id"] = stop


def _save_settings(base: PreTrainedModel, folder: Path) -> None:
    """Save the settings of the processor and of generation."""
    for name, content in getattr(base, "processor_files", {}).items():
        (folder / name).write_bytes(content)
    if base.can_generate():  # save_pretrained refuses sampling settings without do_sample, which many models ship
        base.generation_config.to_json_file(folder / "generation_config.json")


def save_configs(lm: PreTrainedModel, folder: Path, config: PreTrainedConfig | None = None) -> None:
    """Save all that `from_pretrained` needs beside the weights. `config` replaces that of a model without adapter."""
    base = parts.base_of(lm)
    if parts.is_adapted(lm):
        config = copy.copy(lm.peft_config["default"])
        config.inference_mode = True
    else:
        architectures = config.architectures if config else [type(base).__name__]
        config = copy.deepcopy(config or base.config)
        config.architectures, config.dtype = architectures, base.dtype
        config.get_text_config().use_cache = True
        internals.save_remote_code(base, folder, config)
    config.save_pretrained(folder)
    _save_settings(base, folder)


def save_index(folder: Path, file_of: Mapping[str, str], total_bytes: int) -> None:
    files.write_json(folder / INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": dict(file_of)})


def values_of(lm: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    """Yield each stored tensor's name and values. Lazy ones stay lazy, so only one is in memory at a time."""
    for name, tensor in parts.stored_tensors(lm).items():
        yield name, lazy.whole(tensor)


def _layer(item: tuple[str, Tensor]) -> str:
    return re.split(r"(?<=\d)\.", item[0])[0]


def _as_published(lm: PreTrainedModel, tensors: Named) -> Named:
    """Convert tensors to their published keys, such as one per expert. A key may join several tensors of a layer."""
    for _, layer in itertools.groupby(tensors, _layer):
        yield from internals.revert_weight_conversion(lm, dict(layer)).items()


def _finite(key: str, tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() and tensor.numel() and not all(end.isfinite() for end in tensor.aminmax()):
        advice = ": it does not fit fp16, so export in bf16 or fp32" * (tensor.dtype == torch.float16)
        raise UserError(f"nothing is exported, since {key} would hold NaN or infinity{advice}")
    return tensor


def _save_weights(lm: PreTrainedModel, values: Named, folder: Path) -> None:
    likes = [(name, tensor_files.like(x.shape, x.dtype)) for name, x in parts.stored_tensors(lm).items()]
    shards: list[dict[str, Tensor]] = []
    room = 0
    unloaded = parts.unloaded(lm)
    for key, like in [*_as_published(lm, likes), *unloaded.items()]:
        if like.nbytes > room or not shards:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][key] = like
        room -= like.nbytes
    published = itertools.chain(_as_published(lm, values), ((key, lazy.whole(x)) for key, x in unloaded.items()))
    file_of: dict[str, str] = {}
    for n, shard in enumerate(shards, 1):
        name = f"model-{n:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else WEIGHTS
        file_of |= dict.fromkeys(shard, name)
        with (folder / name).open("wb") as stream:
            writer = tensor_files.Writer(stream, shard)
            for key, tensor in itertools.islice(published, len(shard)):
                writer.write(key, tensor if key in unloaded else _finite(key, tensor))
    if len(shards) > 1:
        save_index(folder, file_of, sum(like.nbytes for shard in shards for like in shard.values()))


def save_tensors(likes: Mapping[str, Tensor], values: Named, folder: Path) -> None:
    """Write the weights of any module to one file, a tensor at a time. `likes` has their shapes and dtypes."""
    with files.staged(folder) as partial, (partial / WEIGHTS).open("wb") as stream:
        writer = tensor_files.Writer(stream, likes)
        for key, tensor in values:
            writer.write(key, _finite(key, tensor))


def _save_adapter(lm: PreTrainedModel, base_weights: Mapping[str, Tensor] | None, folder: Path) -> None:
    lm.save_pretrained(folder, state_dict=lm.state_dict(keep_vars=True), save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank one
    _save_settings(parts.base_of(lm), folder)
    tensors = {**(base_weights or {}), **load_file(folder / ADAPTER_WEIGHTS)}
    save_file({key: _finite(key, x) for key, x in tensors.items()}, folder / ADAPTER_WEIGHTS, {"format": "pt"})


def save_pretrained(
    lm: PreTrainedModel | None,
    tokenizer: PreTrainedTokenizerBase,
    folder: Path,
    base_weights: Mapping[str, Tensor] | None = None,
    values: Named | None = None,
) -> None:
    """Write a Hugging Face model, a PEFT model's adapter with any `base_weights`, or the tokenizer alone.

    `values` is `values_of(lm)`, for a caller that has to finish it even if writing fails.
    """
    with files.staged(folder) as partial:
        if lm is not None and parts.is_adapted(lm):
            _save_adapter(lm, base_weights, partial)
        elif lm is not None:
            save_configs(lm, partial)
            _save_weights(lm, values or values_of(lm), partial)
        save_tokenizer(tokenizer, partial, lm and parts.base_of(lm))
        add_old_spellings(partial)
        written = {path.name for path in partial.iterdir()}
    # An earlier export's shard count may differ, and readers prefer one file to an index.
    for pattern in _WEIGHT_FILES if lm is not None and not parts.is_adapted(lm) else ():
        for path in [path for path in folder.glob(pattern) if path.name not in written]:
            path.unlink()
