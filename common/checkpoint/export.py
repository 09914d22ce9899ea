"""From an engine to a model's folder. The weights are gathered and written one at a time."""

import copy
import shutil
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from common.checkpoint import card
from common.engine.engine import Engine
from common.models.model import Model, find_model
from common.models.source import Source
from onepan import files, parts
from onepan.errors import require
from onepan.weights import lazy, tensor_files
from onepan.weights.loading import base_under, with_towers
from onepan.weights.model_files import save_pretrained, save_tensors, values_of
from onepan.weights.rounding import rounded
from onepan.weights.source import EXTRAS

Convert = Callable[[nn.Module, Path], PreTrainedModel]


def _of_other_class(model: Model) -> list[str]:
    """List the extras that the class of `stored_config` has a place for."""
    return parts.beside_body(parts.empty_model(model.stored_config)) if model.stored_config else []


def file_keys(engine: Engine) -> dict[str, str]:
    """Map the tensors that the model's own files hold to their keys there.

    An adapter's file also gets the base weights that are trained or written, or that the adapter came with.
    """
    model = engine.inner
    if model is None:
        return {}
    added = _of_other_class(model)
    if not parts.is_adapted(model.lm):
        return {name: name for name in [*engine.hf_names, *added]}
    carried = model.source.adapter_keys() if model.source else set()
    touched = {*engine.trained, *engine.written}
    changed = [name for name in engine.hf_names if name in touched or parts.base_key(name) in carried]
    return {name: parts.base_key(name) for name in [*changed, *added]} | parts.adapter_keys(model.lm, engine.hf_names)


def _unexpected_keys(engine: Engine, model: Model) -> list[str]:
    """List the tensors that the Hugging Face class would not find, or would have no place for."""
    shapes = {name: engine.shapes[name] for name in engine.hf_names}
    if parts.is_adapted(model.lm):  # an adapter goes on the base model as it was loaded
        adapter = parts.adapter_keys(model.lm, engine.hf_names)
        loaded = {parts.unadapted(name): shape for name, shape in model.loaded_shapes.items()}
        return [name for name in shapes if name not in adapter and loaded.get(parts.unadapted(name)) != shapes[name]]
    with torch.device("meta"):
        hf_tensors = parts.stored_tensors(type(model.base)(copy.deepcopy(model.base.config)))
    return sorted({name for name, _ in shapes.items() ^ {(name, x.shape) for name, x in hf_tensors.items()}})


def check_exportable(engine: Engine) -> None:
    """Refuse a weight that a recipe has put inside the Hugging Face model, since loading the export would drop it."""
    unexpected_keys = _unexpected_keys(engine, engine.inner) if engine.inner and engine.reshaped else []
    require(
        not unexpected_keys,
        f"the model could not be exported: {', '.join(unexpected_keys[:3])} would not load into its Hugging Face "
        "class. Pass modules of your own to the Engine as extras=",
    )


def is_bf16(engine: Engine) -> bool:
    """Say whether the run or its starting model is in bf16. A server would round an fp32 export of it to nearest."""
    source = engine.inner and engine.inner.source
    return engine.dtype == torch.bfloat16 or bool(source and engine.world.on_main(lambda: source.was_bf16))


def name_base(model: Model) -> None:
    """Point an adapter's config at where its base is now, which may be its run's own copy."""
    if model.source and parts.is_adapted(model.lm):
        model.lm.peft_config["default"].base_model_name_or_path = model.source.base


def extra_place(name: str) -> tuple[str, str]:
    """Return an extra tensor's file and key: a module's file holds its state dict, and a lone tensor has its own."""
    owner, _, key = name.partition(".")
    return f"{owner}.safetensors", key or owner


def save_extras(tensors: Mapping[str, Tensor], folder: Path) -> None:
    by_file: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        file, key = extra_place(name)
        by_file[file][key] = tensor.contiguous()
    if by_file:
        with files.staged(folder / EXTRAS) as partial:
            for file, own in by_file.items():
                save_file(own, partial / file)


def _export_adapter(engine: Engine, folder: Path, dtype: torch.dtype, tokenizer: PreTrainedTokenizerBase) -> None:
    keys = {name: key for name, key in file_keys(engine).items() if name in engine.hf_names}
    model = find_model(engine.whole_copy(list(keys), torch.device("cpu") if engine.world.is_main else None, dtype))
    assert model
    name_base(model)
    stored = parts.stored_tensors(model.base)
    base_weights = {key: stored[name] for name, key in keys.items() if key == parts.base_key(name)}
    engine.world.on_main(lambda: save_pretrained(model.lm, tokenizer, folder, base_weights))
    engine.world.on_main(lambda: card.write(folder, model.lm, engine.cfg.command_line.quoted()))


def _restore_base(model: Model, source: Source, held: Collection[str]) -> None:
    """Take the frozen weights from their files again, so that an adapter is not merged into rounded ones."""
    base = base_under(model.base, source, model.group)
    if model.is_quantized:
        from onepan.weights import nf4

        nf4.restore(model.base, base)
    originals = dict(base.named_parameters())
    lazy.replace(model.base, lambda name, p: p if name in held else originals.get(parts.unadapted(name), p))


def _export_model(
    engine: Engine, folder: Path, dtype: torch.dtype, convert: Convert | None, tokenizer: PreTrainedTokenizerBase
) -> None:
    """Write the whole model, with any adapter merged. All ranks take every step, since a read is a collective."""
    assert engine.inner
    # Plain weights are rounded on the device, and only the rank that writes copies them to the host.
    is_plain = not (convert or parts.is_adapted(engine.inner.lm))
    module = engine.lazy_copy(engine.world.device if is_plain else torch.device("cpu"))
    model = find_model(module)
    assert model
    if parts.is_adapted(model.lm):
        from onepan.weights.merging import merged

        if model.source and (model.is_quantized or engine.dtype != torch.float32):
            _restore_base(model, model.source, held=file_keys(engine))
        model.lm = merged(model.lm)
    if model.stored_config:
        added = {name: engine.read(name).cpu() for name in _of_other_class(model)}
        model.lm = parts.around_body(model.lm, model.stored_config, added)
    elif model.source:
        model.lm = with_towers(model.lm, model.source, engine.world)
    lazy.cast(module, dtype)
    hf_parameters = set(model.lm.parameters())
    for parameter in module.parameters():
        if parameter not in hf_parameters:  # now, so that a failure in `convert` cannot leave the ranks out of step
            parameter.data = lazy.whole(parameter)
    with tempfile.TemporaryDirectory() as scratch:
        lm = convert(module, Path(scratch)) if convert else model.lm
        values = values_of(lm)

        def write() -> None:
            with files.staged(folder) as partial:
                shutil.copytree(scratch, partial, dirs_exist_ok=True)
            save_pretrained(lm, tokenizer, folder, values=values)
            card.write(folder, lm, engine.cfg.command_line.quoted())

        _write_on_main(engine, write, values)


def _export_module(engine: Engine, folder: Path, dtype: torch.dtype) -> None:
    """Write a module that holds no Hugging Face model as its state dict."""
    likes = {}
    for name in engine.paths:
        own_dtype = engine.shard(name).values.dtype
        is_rounded = name in engine.parameters and own_dtype.is_floating_point
        likes[name] = tensor_files.like(engine.shapes[name], dtype if is_rounded else own_dtype)
    values = ((name, rounded(engine.read(name), like.dtype, name)) for name, like in likes.items())
    _write_on_main(engine, lambda: save_tensors(likes, values, folder), values)


def _write_on_main(engine: Engine, write: Callable[[], None], values: Iterator[object]) -> None:
    """Write on the first rank, while all ranks go through the `values`, each of which is a collective."""

    def take_part() -> None:
        try:
            if engine.world.is_main:
                write()
        finally:
            deque(values, maxlen=0)

    engine.world.each(take_part)


def export_weights(
    engine: Engine, folder: Path, dtype: torch.dtype, merge: bool = False, convert: Convert | None = None
) -> set[str]:
    """Write the model or its adapter, and return the names of the tensors that it covers. All ranks call this."""
    model = engine.inner
    if model is None:
        _export_module(engine, folder, dtype)
        return {*engine.paths}
    tokenizer = model.source and model.source.tokenizer
    if parts.is_adapted(model.lm) and not (merge or convert):
        _export_adapter(engine, folder, dtype, tokenizer)
        return {*engine.hf_names}
    _export_model(engine, folder, dtype, convert, tokenizer)
    return {*engine.hf_names, *_of_other_class(model), *(engine.paths if convert else ())}


def export(
    engine: Engine, folder: Path, dtype: torch.dtype, merge: bool = False, convert: Convert | None = None
) -> None:
    """Write the model or its adapter, and the recipe's own tensors and extra engines in `extras/`."""
    written = export_weights(engine, folder, dtype, merge, convert)
    extras = {name: engine.read(name).cpu() for name in engine.shapes if name not in written}
    engine.world.on_main(lambda: save_extras(extras, folder))
    for name, extra_engine in engine.extra_engines.items():
        export(extra_engine, folder / EXTRAS / name, dtype, merge)
