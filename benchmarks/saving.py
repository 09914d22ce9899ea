"""Measures each rank's peak memory over a whole run, and how long a save holds training up, for a model of 1 GB.

torchrun --nproc-per-node 4 -m benchmarks.saving --engine fsdp
"""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoConfig

from benchmarks import in_memory
from benchmarks.harness import now, peak_megabytes, quietly, show
from benchmarks.shapes import save_with_tokenizer
from common import Run, Source, join, launch
from onepan.weights import tensor_files
from onepan.weights.loading import on_meta
from recipes import cpt_packed


@dataclass
class Config:
    engine: Literal["fsdp", "zero3"] = "fsdp"
    layers: int = 18
    """Of 15M weights each."""
    lora_r: int = 0
    saves: int = 3


def save_model(folder: Path, layers: int) -> int:
    """Write random weights a tensor at a time, so that this rank's peak stays low. Return their bytes."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 4}
    save_with_tokenizer(AutoConfig.for_model("llama", vocab_size=4096, num_hidden_layers=layers, **sizes), folder)
    tensors = on_meta(Source(str(folder))).state_dict()
    with (folder / "model.safetensors").open("wb") as stream:
        writer = tensor_files.Writer(stream, tensors)
        for name, like in tensors.items():
            writer.write(name, 0.02 * torch.randn(like.shape))
    return sum(like.nbytes for like in tensors.values())


def main(cfg: Config) -> None:
    world, saves, save = join(), [], Run.save
    folder = Path(world.on_main(tempfile.mkdtemp))
    size = world.on_main(lambda: save_model(folder / "model", cfg.layers))
    data = world.on_main(lambda: in_memory.packed(np.arange(1, 257).reshape(16, 16), folder / "packed"))

    def timed_save(run: Run, *args: Any) -> None:
        began = now()
        save(run, *args)
        held = max(world.gather(now() - began))
        run.wait_for_save()  # as if the next save were far off
        saves.append({"a save holds training up for, s": held, "it is on the disk after, s": now() - began})

    flags: dict[str, Any] = {"engine": cfg.engine, "lora_r": cfg.lora_r, "max_steps": cfg.saves, "save_steps": 1}
    flags |= {"model": str(folder / "model"), "data": [str(data)], "out": str(folder / "out"), "keep": 1}
    with patch.object(Run, "save", timed_save), quietly():
        cpt_packed.main(cpt_packed.Config(global_batch=world.size, **flags))
    peaks = world.gather(2**20 * peak_megabytes(on_host=True))
    world.on_main(lambda: shutil.rmtree(folder))
    show(saves, f"A model of {size / 1e9:.2f} GB under {cfg.engine}, on {world.size} ranks:")
    spread = f"The peaks differ by {(max(peaks) - min(peaks)) / size:.1%} of the model:"
    show([{"rank": rank, "peak GB": peak / 1e9} for rank, peak in enumerate(peaks)], spread)


if __name__ == "__main__":
    launch(main, Config)
