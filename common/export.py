"""Writing the trained model so that stock transformers and PEFT load it, and older readers get the same model."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from common import card, files
from common.engine import Engine
from common.models import DTYPES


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


def _save_model(lm: Any, folder: Path) -> None:
    base = lm.get_base_model() if hasattr(lm, "peft_config") else lm
    base.config.get_text_config().use_cache = True
    # transformers refuses to save sampling settings without do_sample, which many checkpoints ship.
    generation, base.generation_config = base.generation_config, GenerationConfig()
    lm.save_pretrained(folder, **({} if base is lm else {"save_embedding_layers": False}))
    base.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")
    (folder / card.NAME).unlink(missing_ok=True)  # PEFT's blank one


def save_pretrained(lm: Any, tokenizer: Any, folder: Path) -> None:
    """Write a whole stock model, a PEFT model's adapter, or the tokenizer alone, from one process."""
    with files.staged(folder) as partial:
        if lm is not None:
            _save_model(lm, partial)
            if card.may_replace(folder):
                card.write(partial, lm.config.name_or_path, hasattr(lm, "peft_config"))
        tokenizer.save_pretrained(partial)
        _add_old_spellings(partial)


def export(engine: Engine, tokenizer: Any, folder: str | Path, merge: bool = False) -> None:
    """The model or its adapter; with `merge`, the model with its adapter folded in. All ranks call this."""
    adapted = hasattr(engine.model.lm, "peft_config")
    names = engine.trained if adapted and not merge else list(engine.shapes)
    dtype = DTYPES[engine.cfg.export_dtype]
    device = torch.device("cpu") if engine.world.is_main else None
    model = engine.whole_copy(names, device, torch.float32 if merge else dtype)

    def write() -> None:
        lm = model.lm.merge_and_unload().to(dtype) if adapted and merge else model.lm
        save_pretrained(lm, tokenizer, Path(folder))

    engine.world.on_main(write)
