"""Which rows are evaluated on and never trained on. The choice follows from their content alone."""

import hashlib

import numpy as np

from common.console import say


def key_of(tokens: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(tokens, digest_size=8).digest(), "little")


def warn_of_overlap(keys: np.ndarray, eval_keys: np.ndarray) -> None:
    if count := int(np.isin(eval_keys, keys).sum()):
        say(f"warning: {count:,} of the {len(eval_keys):,} rows of --eval-data are in --data too, so not held out")


def hold_out(keys: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows to train on and rows to evaluate on, given a hash of each. No copy of a held-out row is trained on."""
    distinct, first = np.unique(keys, return_index=True)
    count = min(most, len(distinct) // 20) if len(distinct) >= 40 else 0
    train = np.flatnonzero(~np.isin(keys, distinct[:count]))
    if count:
        say(f"no --eval-data: {count:,} rows of --data are held out, and {len(train):,} are trained on")
    elif most:
        say(f"no --eval-data, and {len(distinct)} distinct rows are too few to hold any out: there is no evaluation")
    return train, np.sort(first[:count])
