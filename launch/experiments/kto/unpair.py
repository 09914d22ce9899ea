"""Writes each preference pair as two labelled rows. A pair with equal sides is left out.

python launch/experiments/kto/unpair.py --data pairs.jsonl --out labelled.jsonl
"""

import json
from dataclasses import dataclass

from common import cli
from common.launching import tool
from common.paths import new_jsonl
from data_tools.chat import shapes
from data_tools.rows import rows
from onepan import files


@dataclass(kw_only=True)
class Config:
    data: list[str]
    out: str


def main(cfg: Config) -> None:
    lines = []
    for row in rows.read(cfg.data, shapes.COLUMNS):
        chosen, rejected = shapes.sides_of(row)
        if chosen != rejected:
            lines.append(json.dumps({"messages": chosen.messages, "label": True}) + "\n")
            lines.append(json.dumps({"messages": rejected.messages, "label": False}) + "\n")
    files.write_text(new_jsonl(cfg.out), "".join(lines))


if __name__ == "__main__":
    tool(lambda: main(cli.parse(Config)))
