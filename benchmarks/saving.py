"""Each rank's peak memory over a whole run, and how long a save holds training up, for a model of 1 GB.

torchrun --nproc-per-node 4 -m benchmarks.saving --engine fsdp
"""

import contextlib
import io
import resource
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoConfig

from benchmarks import gpu_cases, in_memory
from common import Run, Source, cli, join, say
from onepan.weights import tensor_files
from recipes import cpt_packed


@dataclass
class Config:
    engine: Literal["fsdp", "zero3"] = "fsdp"
    layers: int = 18
    """Of 15M weights each."""
    lora_r: int = 0
    saves: int = 3


def save_model(folder: Path, layers: int) -> int:
    """A tensor at a time, so that this rank's peak stays low. Returns its bytes."""
    gpu_cases.save_shape("small", folder)
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 4}
    AutoConfig.for_model("llama", vocab_size=4096, num_hidden_layers=layers, **sizes).save_pretrained(folder)
    tensors = Source(str(folder)).on_meta().state_dict()
    with (folder / "model.safetensors").open("wb") as stream:
        writer = tensor_files.Writer(stream, tensors)
        for name, like in tensors.items():
            writer.write(name, 0.02 * torch.randn(like.shape))
    return sum(like.nbytes for like in tensors.values())


def main(cfg: Config) -> None:
    world, held, written, save = join(), [], [], Run.save
    folder = Path(world.on_main(tempfile.mkdtemp))
    size = world.on_main(lambda: save_model(folder / "model", cfg.layers))
    data = world.on_main(lambda: in_memory.packed(np.arange(1, 257).reshape(16, 16), folder / "packed"))

    def timed(run: Run, *args: Any) -> None:
        start = time.perf_counter()
        save(run, *args)
        held.append(max(world.gather(time.perf_counter() - start)))
        run.wait_for_save()  # as if the next save were far off
        written.append(time.perf_counter() - start)

    flags: dict[str, Any] = {"engine": cfg.engine, "lora_r": cfg.lora_r, "max_steps": cfg.saves, "save_steps": 1}
    flags |= {"model": str(folder / "model"), "data": [str(data)], "out": str(folder / "out"), "keep": 1}
    with patch.object(Run, "save", timed), contextlib.redirect_stdout(io.StringIO()):
        cpt_packed.main(cpt_packed.Config(global_batch=world.size, **flags))
    peaks = world.gather(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    world.on_main(lambda: shutil.rmtree(folder))
    say(f"a model of {size / 1e6:,.0f} MB under {cfg.engine}, on {world.size} ranks")
    spread = (max(peaks) - min(peaks)) / size
    say(f"peaks: {', '.join(f'{peak / 1e6:,.0f}' for peak in peaks)} MB; they differ by {spread:.1%} of the model")
    say(f"a save holds training up for {', '.join(f'{seconds:.2f}' for seconds in held)} s")
    say(f"it is on the disk after {', '.join(f'{seconds:.1f}' for seconds in written)} s")


if __name__ == "__main__":
    cli.launch(main, Config)
