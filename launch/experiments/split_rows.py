"""Writes a file's first rows as train.jsonl, the next as test.jsonl, and the rest as dev.jsonl.

python launch/experiments/split_rows.py --data instructions.json --train 935 --test 110 --out rows
"""

import json
from dataclasses import dataclass

from common import cli, flag, require
from common.launching import tool
from common.paths import new_folder
from data_tools.chat import shapes
from data_tools.rows import rows
from onepan import files


@dataclass(kw_only=True)
class Config:
    data: str
    train: int = flag(1, at_least=1)
    test: int = flag(1, at_least=1)
    out: str


def main(cfg: Config) -> None:
    lines = [json.dumps(row.original, ensure_ascii=False) + "\n" for row in rows.read([cfg.data], shapes.COLUMNS)]
    end = cfg.train + cfg.test
    require(len(lines) >= end, f"{cfg.data} has {len(lines):,} rows, and the split needs {end:,}")
    splits = {"train": lines[: cfg.train], "test": lines[cfg.train : end], "dev": lines[end:]}
    with files.staged(new_folder(cfg.out)) as partial:
        for name, part in splits.items():
            files.write_text(partial / f"{name}.jsonl", "".join(part))


if __name__ == "__main__":
    tool(lambda: main(cli.parse(Config)))
