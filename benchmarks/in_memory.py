"""Recipes that get their rows from a list. The check of a GPU thus needs none of the libraries that read files."""

import importlib.util
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import data_tools
from common import Example
from data_tools import Encoder, Row
from data_tools.puzzles.puzzle_files import puzzle_of
from data_tools.sets import prompts
from data_tools.sets.held_out import HeldOut

RECIPES = Path(__file__).parents[1] / "recipes"


class _Listed(list):
    """All that a recipe asks of its data. The first `held_out` rows are also evaluated on."""

    def __init__(self, items: Sequence[Any], held_out: int) -> None:
        super().__init__(items)
        self.train, self.held_out, self.sizes = self, HeldOut(items[:held_out]), [len(items)]
        self.fingerprints: dict[str, str] = {}
        self.columns: list[str] = []
        self.sources: dict[str, str] = {}
        self.places = [f"memory, row {n}" for n in range(len(items))]

    @property
    def lengths(self) -> np.ndarray:
        return np.array([len(problem.ids) for problem in self])


def recipe(name: str, rows: Sequence[Any]) -> ModuleType:
    """Load a new copy of a recipe that reads these rows: dicts as in a file, or Examples or Problems already."""

    def each(encode: Callable[[Row], Any]) -> list[Any]:
        return [encode(Row("a row", row)) if isinstance(row, dict) else row for row in rows]

    def chats(
        cfg: Any, encoder: Encoder, encode: Callable[[Row], Example | None] | None = None, *_: Any, **__: Any
    ) -> _Listed:
        encode = encode or (lambda row: encoder.example(encoder.conversation(row)))
        return _Listed([example for example in each(encode) if example], cfg.eval_rows)

    def problems(cfg: Any, encoder: Encoder, need_answers: bool = False) -> _Listed:
        return _Listed(each(prompts.Reader(encoder, None).problem), cfg.eval_rows)

    def sudokus(data: Any, eval_data: Any, limit: int, eval_rows: int, *_: Any) -> _Listed:
        return _Listed(each(puzzle_of), eval_rows)

    readers = {"ChatData": chats, "PromptData": problems, "PuzzleData": sudokus}
    spec = importlib.util.spec_from_file_location(f"in_memory_{name}", RECIPES / f"{name}.py")
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    vars(data_tools).update(readers)
    try:
        spec.loader.exec_module(module)
    finally:
        for reader in readers:
            del vars(data_tools)[reader]
    return module


def packed(blocks: np.ndarray, folder: Path, held_out: int = 1) -> Path:
    """Write a packed folder of these [blocks, tokens], of which the first are also evaluated on."""
    folder.mkdir(exist_ok=True)
    manifest: dict[str, Any] = {"seq_len": blocks.shape[1]}
    for split, some in (("train", blocks), ("eval", blocks[:held_out])):
        np.save(folder / f"{split}.npy", some)
        manifest[f"{split}_shards"] = [{"path": f"{split}.npy", "blocks": len(some)}]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder
