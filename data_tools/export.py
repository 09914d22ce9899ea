"""Turn a run or a checkpoint into a model: with any adapter folded in, in any dtype, and a tensor at a time.

python data_tools/export.py runs/sft/best --out models/sft --dtype bf16
"""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedModel
from tyro.conf import Positional

from common import Source, cli
from common.checkpoint import card, contents, store
from common.checkpoint.export import save_extras
from common.console import say
from common.credentials import hidden
from common.flags import Bounded, ModelFlags
from common.launching import tool
from common.models import kept_base
from common.models.model import lora_of
from common.paths import new_folder
from common.run import best
from common.stored_run import CONFIG, STATE, checkpoints, read, record_of
from data_tools.chat.encoder import Encoder
from data_tools.chat.templates import set_template
from onepan import files, parts
from onepan.errors import UserError, require
from onepan.weights import lazy, model_files, tensor_files
from onepan.weights.loading import DTYPES, lazy_model, trainable, with_adapter, with_towers
from onepan.weights.merging import merged
from onepan.weights.source import ADAPTER_CONFIG, EXTRAS

_SEMINAT_FILE = "seminat_config.json"
_SEMINAT_SHAPE = {"format": 1, "chunk_size_limit": 4, "chunking": "words", "decoder_layers": 2}


@dataclass(kw_only=True)
class Config(Bounded):
    path: Positional[str]
    """A run's folder, which stands for its best or else its newest checkpoint; a checkpoint; or a model or adapter."""
    out: str
    """A new folder."""
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto is bf16 if the run or its starting model was, and otherwise fp32."""
    merge: bool = True
    """--no-merge writes a LoRA run's adapter alone."""
    model: str | None = None
    """The model that the run started from, if it is no longer where the run found it."""
    trust_remote_code: bool = False
    """Let the repository run its own Python code."""
    cache_dir: str | None = None
    """Where models from the hub are kept."""


def find(path: Path) -> tuple[Path, dict[str, Any]]:
    """Return the folder to read, and its state if it is a checkpoint."""
    require(path.is_dir(), f"{path} is not a folder")
    settings = read(path / CONFIG).get("settings", {}) if (path / CONFIG).is_file() else {}
    if (settings.get("keep_best") or settings.get("patience")) and (path / best.LINK / STATE).is_file():
        path = path / best.LINK
    if (path / STATE).is_file():
        return path, store.verified(path, model_only=True)
    if (path / CONFIG).is_file() and (state := store.newest(path, model_only=dict(checkpoints(path)))):
        return path / f"checkpoint-{state['step']}", state
    is_model = (path / "config.json").is_file() or (path / ADAPTER_CONFIG).is_file()
    require(is_model, f"{path} has no intact checkpoint, and is no model")
    return path, {}


def classifier_config(source: Source) -> Any:
    """Return a reward model's config, or None for any other model."""
    for name in (contents.STORED_CLASS, store.TRAINING):  # older checkpoints have it in the second
        if Path(source.name, name, "config.json").is_file():
            return AutoConfig.from_pretrained(Path(source.name, name))
    if parts.is_classifier(source.config):
        return source.config
    has_head = parts.base_key("score.weight") in source.adapter_keys()
    require(not has_head, f"{source.name} lacks {store.TRAINING}/config.json")
    return None


def own_files(path: Path, state: dict[str, Any]) -> list[str]:
    """List the files that a recipe has put beside an exported model, such as a semi-autoregressive one's new parts."""
    names = [file.name for pattern in ("*_config.json", "*.safetensors") for file in path.glob(pattern) if not state]
    return [name for name in names if not name.startswith(("model", "adapter_", "generation_", "tokenizer_", "train_"))]


def was_bf16(path: Path, source: Source) -> bool:
    """Return whether the run or its starting model was bf16. For an older checkpoint, the run's settings may tell."""
    if source.was_bf16 or not ((path / STATE).is_file() and (record := record_of(path))):
        return source.was_bf16
    settings, stored = record["settings"], None
    with suppress(UserError):  # the starting model may be gone
        stored = Source(settings["model"], cache_dir=source.cache_dir).config.dtype
    return settings["dtype"] == "bf16" or stored == torch.bfloat16


def _started_from(record: dict[str, Any], like: Source, model: str | None) -> Source:
    settings = record["settings"]
    source = replace(like, name=model or settings["model"], flag="--model", resumes=record)
    if adapter := settings.get("init_adapter_dir"):
        source = replace(source, name=adapter, on_base=source.base)
    is_same = source.fingerprint() == record["fingerprints"]["model"]
    require(is_same, f"{source.name} is not the model that this run started from; name that with --model")
    if record["recipe"] != "cpt_packed":
        set_template(source, settings.get("chat_template"))
        source.stop_ids = Encoder(source.tokenizer).stop_ids(source.generation_config)
    if settings.get("yarn_factor", 1) > 1:
        source.stretch_context(settings["yarn_factor"])
    return source


def _seminat_shape(source: Source, settings: dict[str, Any]) -> bytes:
    if (path := Path(source.name, _SEMINAT_FILE)).exists():
        return path.read_bytes()
    return json.dumps({name: settings.get(name) or default for name, default in _SEMINAT_SHAPE.items()}).encode()


def restore_format_1(
    path: Path, state: dict[str, Any], like: Source, model: str | None
) -> tuple[Source, PreTrainedModel, dict[str, Tensor], dict[str, bytes]]:
    """Return the checkpoint's source, its model with lazy weights, and the recipe's own tensors and files.

    A format 1 checkpoint holds only the trained weights. The rest of its model follows from the run's settings.
    """
    record = record_of(path)
    require(record, f"{path} is in format 1, and needs its run's {CONFIG} in the folder above it")
    settings, source = record["settings"], _started_from(record, like, model)
    lora = {name: value for name, value in settings.items() if name in ModelFlags.rules() and name.startswith("lora_")}
    lm = trainable(source, torch.float32, lora_of(ModelFlags(**lora), source))
    stored = {
        key.removeprefix("weight/"): lazy.LazyParameter(other, partial(tensor_files.read, path / file, key))
        for file in state["files"]
        for key, other in tensor_files.contents(path / file).items()
        if key.startswith("weight/")
    }
    prefix = "backbone.lm." if record["recipe"] == "seminat_fsdp" else "lm."

    def trained(name: str, loaded: torch.nn.Parameter) -> torch.nn.Parameter:
        found = stored.pop(prefix + name, stored.pop(prefix + parts.in_text_class(name), loaded))
        require(found.shape == loaded.shape, f"{path} holds {name} in another shape than its model has")
        return found

    lazy.replace(lm, trained)
    for tower in parts.towers(parts.base_of(lm)):  # text gave an adapter there no gradient
        stored = {name: tensor for name, tensor in stored.items() if f".{tower}." not in name}
    unplaced = [name for name in stored if name.startswith(prefix) or ".lm." in name]
    require(not unplaced, f"{path} holds weights that its model has no place for, such as {unplaced[:2]}")
    attached = {_SEMINAT_FILE: _seminat_shape(source, settings)} if record["recipe"] == "seminat_fsdp" else {}
    return source, lm, {name: lazy.whole(tensor) for name, tensor in stored.items()}, attached


def main(cfg: Config) -> None:
    path, state = find(Path(cfg.path))
    has_model = state.get("format") == 1 or (path / "config.json").is_file() or (path / ADAPTER_CONFIG).is_file()
    advice = f"its recipe exports them to --out when the run ends, which --max-steps {state.get('step')} makes it do"
    require(has_model, f"{path} holds only a recipe's own modules; {advice}")
    out = new_folder(cfg.out)
    source = Source(str(path), cfg.trust_remote_code, cfg.cache_dir, flag="the folder")
    extras: dict[str, torch.Tensor] = {}
    attached = {name: (path / name).read_bytes() for name in state.get("attached") or own_files(path, state)}
    if state.get("format") == 1:
        source, lm, extras, attached = restore_format_1(path, state, source, cfg.model)
        classifier = None
    else:
        source.on_base = cfg.model if source.is_adapter else None
        classifier = classifier_config(source)
        lm = with_adapter(lazy_model(source, needs_head=not classifier), source)
    require(cfg.merge or not classifier, "a reward model is always merged")
    lm = merged(lm) if cfg.merge else lm
    if classifier:
        lm = parts.around_body(lm, classifier, {f"score.{key}": x for key, x in source.extra("score").items()})
    elif cfg.merge:
        lm = with_towers(lm, source)
    carried = source.adapter_keys() if parts.is_adapted(lm) else set()
    dtype = cfg.dtype if cfg.dtype != "auto" else "bf16" if was_bf16(path, source) else "fp32"
    lazy.cast(lm, DTYPES[dtype])
    hf_tensors = {parts.base_key(name): tensor for name, tensor in parts.stored_tensors(parts.base_of(lm)).items()}
    base_weights = {key: lazy.whole(hf_tensors[key]) for key in carried.intersection(hf_tensors)}
    if parts.is_adapted(lm) and kept_base.is_from_a_run(Path(source.base)):  # so that the export needs no run
        lm.peft_config["default"].base_model_name_or_path = str(out.resolve() / kept_base.FOLDER)
        kept_base.keep(Path(source.base), out)
    model_files.save_pretrained(lm, source.tokenizer, out, base_weights)
    record = hidden(record_of(path))
    card.write(out, lm, cfg.command_line.quoted(), record if "command" in record else None)
    save_extras(extras, out)
    if (path / EXTRAS).is_dir():
        shutil.copytree(path / EXTRAS, out / EXTRAS)
    for name, content in attached.items():
        files.write_bytes(out / name, content)
    say(f"wrote {path} to {out}, in {dtype}")


if __name__ == "__main__":
    tool(lambda: main(cli.parse(Config)))
