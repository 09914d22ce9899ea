"""Writes the paragraphs of a translation of the Debian Administrator's Handbook, split by page.

python launch/experiments/tokenizer_extension/handbook_text.py --html FOLDER --language fa-IR --out text
"""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from common import cli, require
from common.launching import tool
from common.paths import new_folder
from onepan import files


@dataclass(kw_only=True)
class Config:
    html: str
    language: str
    """One that is not written in Latin letters."""
    out: str


def paragraphs(page: Path) -> list[str]:
    found = ElementTree.parse(page).iterfind(".//*[@class='para']")
    return [" ".join("".join(paragraph.itertext()).split()) for paragraph in found]


def is_translated(paragraph: str) -> bool:
    return sum(not letter.isascii() for letter in paragraph) > len(paragraph) / 2


def main(cfg: Config) -> None:
    pages = sorted(Path(cfg.html, cfg.language).glob("*.html"))
    require(pages, f"{cfg.html} has no pages in {cfg.language}; they are in Debian's package debian-handbook")
    splits: dict[str, list[str]] = {"train": [], "dev": [], "test": [], "english": []}
    for page in pages:
        split = {0: "test", 1: "dev"}.get(zlib.crc32(page.name.encode()) % 16, "train")
        splits[split].append("\n".join(filter(is_translated, paragraphs(page))))
        if split == "test":
            splits["english"].append("\n".join(paragraphs(Path(cfg.html, "en-US", page.name))))
    with files.staged(new_folder(cfg.out)) as partial:
        for name, texts in splits.items():
            lines = [json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts if text]
            files.write_text(partial / f"{name}.jsonl", "".join(lines))


if __name__ == "__main__":
    tool(lambda: main(cli.parse(Config)))
