"""Measures the time and peak memory of packing a text, and ten times that text. Loading the tokenizer is not timed.

python benchmarks/packing.py --text input.txt
"""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.harness import Record, in_new_process, interleave, peak_megabytes, show, timed
from common import Source, launch
from data_tools import pack


@dataclass
class Config:
    text: str
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M"
    copies: int = 8
    """Copies of the text in the smaller corpus."""
    rounds: int = 2


def measure(path: str, model: str, copies: int) -> Record:
    tokenizer, text = Source(model).tokenizer, Path(path).read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/corpus.txt", "wb") as corpus:
            corpus.writelines([text] * copies)
        cfg = pack.Config(data=[corpus.name], tokenizer=model, out=folder, end_token=pack.end_token(tokenizer, None))
        seconds = timed(pack.write, cfg, tokenizer, Path(folder)).seconds
    return {"MB of text": len(text) * copies / 1e6, "seconds": seconds, "peak MB": round(peak_megabytes(on_host=True))}


def main(cfg: Config) -> None:
    sides = {n: partial(in_new_process, measure, cfg.text, cfg.tokenizer, n) for n in (cfg.copies, 10 * cfg.copies)}
    show([turn.value for turns in interleave(sides, cfg.rounds).values() for turn in turns])


if __name__ == "__main__":
    launch(main, Config)
