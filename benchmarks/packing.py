"""Time and peak memory of packing a text, and ten times that text. Loading the tokenizer is not timed.

python benchmarks/packing.py --text input.txt
"""

import multiprocessing
import resource
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from common import cli
from data_tools import pack
from onepan.weights.source import Source


@dataclass
class Config:
    text: str
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M"
    copies: int = 8
    """Copies of the text in the smaller corpus."""
    rounds: int = 2


def measure(cfg: Config, copies: int) -> str:
    tokenizer, text = Source(cfg.tokenizer).tokenizer, Path(cfg.text).read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/corpus.txt", "wb") as corpus:
            corpus.writelines([text] * copies)
        start = time.perf_counter()
        pack.write(pack.Config(data=[corpus.name], tokenizer=cfg.tokenizer, out=folder), tokenizer, Path(folder))
        seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return f"{len(text) * copies / 1e6:.0f} MB of text: {seconds:.1f} s, peak {peak:,.0f} MB"


def main(cfg: Config) -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        print(*pool.starmap(measure, [(cfg, cfg.copies), (cfg, 10 * cfg.copies)] * cfg.rounds, chunksize=1), sep="\n")


if __name__ == "__main__":
    main(cli.parse(Config))
