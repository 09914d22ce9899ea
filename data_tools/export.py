"""Turn a run or a checkpoint into a model: with any adapter folded in, in any dtype, and a tensor at a time.

python data_tools/export.py runs/sft/best --out models/sft --dtype bf16
"""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import AutoConfig
from tyro.conf import Positional

from common import Source, cli
from common.checkpoint import card, contents, store
from common.checkpoint.export import save_extras
from common.console import say
from common.flags import Bounded
from common.launching import tool
from common.models import kept_base
from common.paths import new_folder
from common.run import best
from common.stored_run import CONFIG, STATE, checkpoints, read
from data_tools.shared import format_1
from onepan import files, parts
from onepan.errors import UserError, require
from onepan.weights import lazy, model_files
from onepan.weights.loading import DTYPES, lazy_model, with_adapter, with_towers
from onepan.weights.merging import merged
from onepan.weights.source import ADAPTER_CONFIG, EXTRAS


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
    cache_dir: str | None = None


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
    require(
        parts.base_key("score.weight") not in source.adapter_keys(), f"{source.name} lacks {store.TRAINING}/config.json"
    )
    return None


def own_files(path: Path, state: dict[str, Any]) -> list[str]:
    """List the files that a recipe has put beside an exported model, such as a semi-autoregressive one's new parts."""
    names = [file.name for pattern in ("*_config.json", "*.safetensors") for file in path.glob(pattern) if not state]
    return [name for name in names if not name.startswith(("model", "adapter_", "generation_", "tokenizer_", "train_"))]


def was_bf16(path: Path, source: Source) -> bool:
    """Return whether the run or its starting model was bf16. For an older checkpoint, the run's settings may tell."""
    record = path.resolve().parent / CONFIG
    if source.was_bf16 or not ((path / STATE).is_file() and record.is_file()):
        return source.was_bf16
    settings, stored = read(record)["settings"], None
    with suppress(UserError):  # the starting model may be gone
        stored = Source(settings["model"], cache_dir=source.cache_dir).config.dtype
    return settings["dtype"] == "bf16" or stored == torch.bfloat16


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
        source, lm, extras, attached = format_1.restore(path, state, source, cfg.model)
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
    card.write(out, lm, cfg.command_line)
    save_extras(extras, out)
    if (path / EXTRAS).is_dir():
        shutil.copytree(path / EXTRAS, out / EXTRAS)
    for name, content in attached.items():
        files.write_bytes(out / name, content)
    say(f"wrote {path} to {out}, in {dtype}")


if __name__ == "__main__":
    tool(lambda: main(cli.parse(Config)))
