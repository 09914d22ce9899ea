"""Writing the trained model so that stock transformers and PEFT load it, and older readers get the same model."""

import copy
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from common import files
from common.engine.engine import Engine
from common.errors import require
from common.models import parts
from common.models.model import Model, find_model
from common.models.source import ADAPTER_WEIGHTS, quieten_libraries
from common.run import card

Convert = Callable[[nn.Module, Path], PreTrainedModel]

EXTRAS = "extras"
_WEIGHT_FILES = ("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json")


def _add_old_spellings(folder: Path) -> None:
    """Readers from before transformers 5 ignore `rope_parameters`, and would silently use a RoPE base of 10000."""
    if (path := folder / "config.json").exists():
        config = json.loads(path.read_bytes())
        rope = dict(config.get("rope_parameters") or {})
        if "sliding_attention" in rope:  # one set for each kind of layer
            config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = dict(rope.get("full_attention", rope))
        if "rope_theta" in rope:
            config["rope_theta"] = rope.pop("rope_theta")
            if rope.get("rope_type", "default") != "default":
                config["rope_scaling"] = rope
        files.write_json(path, {**config, "torch_dtype": config.get("dtype")})
    if (path := folder / "tokenizer_config.json").exists():
        config = json.loads(path.read_bytes())
        if config.get("tokenizer_class") == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        files.write_json(path, config)


def _save_model(lm: PreTrainedModel, folder: Path) -> None:
    base = parts.base_of(lm)
    base.config.get_text_config().use_cache = True
    if parts.is_adapted(lm):
        lm.save_pretrained(folder, save_embedding_layers=False)
    else:
        # transformers refuses to save sampling settings without do_sample, which many checkpoints ship.
        generation, base.generation_config = getattr(base, "generation_config", None), GenerationConfig()
        lm.save_pretrained(folder)
        base.generation_config = generation
    if base.can_generate():
        base.generation_config.to_json_file(folder / "generation_config.json")
    (folder / card.NAME).unlink(missing_ok=True)  # PEFT's blank one


def _remove_earlier_weights(folder: Path, written: set[str]) -> None:
    """An earlier export may have had another number of shards, and readers prefer a single file to an index."""
    for path in [path for pattern in _WEIGHT_FILES for path in folder.glob(pattern)]:
        if path.name not in written:
            path.unlink()


def save_pretrained(
    lm: PreTrainedModel | None,
    tokenizer: PreTrainedTokenizerBase,
    folder: Path,
    base_weights: dict[str, Tensor] | None = None,
) -> None:
    """Write a whole stock model, a PEFT model's adapter with any `base_weights`, or the tokenizer alone."""
    quieten_libraries()
    with files.staged(folder) as partial:
        if lm is not None:
            _save_model(lm, partial)
            if base_weights:
                path = partial / ADAPTER_WEIGHTS
                save_file(base_weights | load_file(path), path, {"format": "pt"})
            if card.may_replace(folder):
                card.write(partial, lm.config.name_or_path, parts.is_adapted(lm))
        tokenizer.save_pretrained(partial)
        _add_old_spellings(partial)
        written = {path.name for path in partial.iterdir()}
    if lm is not None and not parts.is_adapted(lm):
        _remove_earlier_weights(folder, written)


def save_configs(model: Model, folder: Path) -> None:
    """All that `from_pretrained` needs beside the weights."""
    if parts.is_adapted(model.lm):
        config = copy.copy(model.lm.peft_config["default"])
        config.inference_mode = True
    else:
        config = copy.deepcopy(model.base.config)
        config.architectures = [type(model.base).__name__]
        config.get_text_config().use_cache = True
    config.save_pretrained(folder)
    model.base.generation_config.to_json_file(folder / "generation_config.json")
    if model.source:
        model.source.tokenizer.save_pretrained(folder)
    _add_old_spellings(folder)


def file_keys(engine: Engine) -> dict[str, str]:
    """The tensors that the model's own files hold, and their keys there.

    An adapter's file also gets the base weights that are trained or written, or that the adapter came with.
    """
    model = engine.inner
    if model is None or not parts.is_adapted(model.lm):
        return {name: name for name in engine.stock_names}
    carried = model.source.adapter_keys() if model.source else set()
    touched = {*engine.trained, *engine.written}
    changed = [name for name in engine.stock_names if name in touched or parts.base_key(name) in carried]
    return {name: parts.base_key(name) for name in changed} | parts.adapter_keys(model.lm, engine.stock_names)


def _strangers(engine: Engine, model: Model) -> list[str]:
    """The tensors that a stock reader would not find, or would have no place for."""
    shapes = {name: engine.shapes[name] for name in engine.stock_names}
    if parts.is_adapted(model.lm):  # which goes on the base model as it was loaded
        adapter = parts.adapter_keys(model.lm, engine.stock_names)
        loaded = {_unadapted(name): shape for name, shape in model.loaded_shapes.items()}
        return [name for name in shapes if name not in adapter and loaded.get(_unadapted(name)) != shapes[name]]
    with torch.device("meta"):
        stock = parts.stored_tensors(type(model.base)(copy.deepcopy(model.base.config)))
    return sorted({name for name, _ in shapes.items() ^ {(name, x.shape) for name, x in stock.items()}})


def _unadapted(name: str) -> str:
    return name.replace(".base_layer.", ".").replace(".original_module.", ".")


def check_exportable(engine: Engine) -> None:
    """Stock readers would drop a weight that a recipe has put inside the stock model."""
    strangers = _strangers(engine, engine.inner) if engine.inner and engine.reshaped else []
    require(
        not strangers,
        f"the model could not be exported: {', '.join(strangers[:3])} would not load into its stock class. "
        "Pass modules of your own to the Engine as extras=",
    )


def _save_extras(tensors: dict[str, Tensor], folder: Path) -> None:
    """A file for each: a module's holds its state dict, and a tensor's holds it under its name."""
    by_owner: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        owner, _, key = name.partition(".")
        by_owner[owner][key or owner] = tensor.contiguous()
    with files.staged(folder) as partial:
        for owner, own in by_owner.items():
            save_file(own, partial / f"{owner}.safetensors")


def export(
    engine: Engine,
    folder: Path,
    dtype: torch.dtype,
    merge: bool = False,
    convert: Convert | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> None:
    """The model or its adapter, and the recipe's own tensors in `extras/`. All ranks call this."""
    assert engine.inner
    is_main, stock_names, keys = engine.world.is_main, set(engine.stock_names), file_keys(engine)
    own = [name for name in engine.shapes if name not in stock_names]
    names = [*(engine.stock_names if merge else keys), *own]
    module = engine.whole_copy(names, torch.device("cpu") if is_main else None, torch.float32 if merge else dtype)
    extras = {name: engine.read(name).cpu() for name in own if not (convert and name in engine.paths)}

    def write() -> None:
        model = find_model(module)
        assert model
        if merge and parts.is_adapted(model.lm):
            model.lm = model.lm.merge_and_unload()
        lm = model.lm.to(dtype) if merge else model.lm
        base_weights = {}
        if parts.is_adapted(lm):
            stored = parts.stored_tensors(model.base)
            base_weights = {key: stored[name] for name, key in keys.items() if key == parts.base_key(name)}
        if convert:
            with files.staged(folder) as partial:
                lm = convert(module, partial)
        save_pretrained(lm, tokenizer or (model.source and model.source.tokenizer), folder, base_weights)
        if extras:
            _save_extras(extras, folder / EXTRAS)

    engine.world.on_main(write)
    for name, companion in engine.companions.items():
        export(companion, folder / EXTRAS / name, dtype, merge)
