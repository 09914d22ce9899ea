"""Rows that hold token ids in place of text: `input_ids`, with `labels` or a mask."""

import numpy as np

from data_tools.rows.cells import decoded
from data_tools.rows.row import Row
from onepan.tree.example import Branch

IGNORED = -100  # the label of a token that is no target


def _numbers(row: Row, name: str, length: int | None = None) -> np.ndarray:
    values = decoded(row.value[name])
    if not isinstance(values, list) or not all(isinstance(n, int) and abs(n) < 2**31 for n in values):
        raise row.error(f"{name} must be a list of whole numbers")
    if length is not None and len(values) != length:
        raise row.error(f"{name} has {len(values)} entries for {length} input_ids")
    return np.array(values, np.int64)


def branch_of(row: Row) -> Branch:
    ids = _numbers(row, "input_ids")
    is_target = np.ones(len(ids), bool)
    if isinstance(decoded(row.peek("labels")), list):
        labels = _numbers(row, "labels", len(ids))
        is_target = labels != IGNORED
        if (labels != ids)[is_target].any():
            raise row.error(f"each label must be its token or {IGNORED}; do not shift the labels")
    for name in ("completion_mask", "assistant_masks", "loss_mask"):
        if row.peek(name) is not None:
            is_target &= _numbers(row, name, len(ids)) != 0
    if row.peek("attention_mask") is not None:
        is_real = _numbers(row, "attention_mask", len(ids)) != 0
        ids, is_target = ids[is_real], is_target[is_real]
    is_target[:1] = False
    return Branch(ids, is_target)
