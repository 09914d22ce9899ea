"""Writing the trained model so that stock transformers, PEFT, older readers and llama.cpp all load it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from common import files
from common.engine import Engine
from common.messages import Failure, first_line
from common.models import DTYPES


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` once all of them are written."""
    partial = folder / ".export.partial"
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
        for path in partial.iterdir():
            files.sync(path)
        for path in partial.iterdir():
            path.replace(folder / path.name)
    except (OSError, SafetensorError) as error:
        raise Failure(f"cannot export to {folder}: {first_line(error)}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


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


def save_pretrained(lm: Any, tokenizer: Any, folder: Path) -> None:
    """Write a whole stock model, or a PEFT model's adapter, from one process."""
    with staged(folder) as partial:
        lm.config.get_text_config().use_cache = True
        # transformers refuses to save sampling settings without do_sample, which many checkpoints ship.
        generation = lm.generation_config
        lm.generation_config = type(generation)()
        lm.save_pretrained(partial, **({"save_embedding_layers": False} if hasattr(lm, "peft_config") else {}))
        generation.to_json_file(partial / "generation_config.json")
        lm.generation_config = generation
        (partial / "README.md").unlink(missing_ok=True)  # PEFT's blank model card would replace the user's notes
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
