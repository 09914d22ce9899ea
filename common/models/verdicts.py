"""Remembering that a model has passed the start-up check, which for a large one reads gigabytes."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from transformers import PreTrainedModel

from common import files
from common.fingerprint import digest
from common.models.source import Source
from common.world import join


@cache
def _software() -> str:
    """onepan's own code, and every installed package with its version: a new kernel may change what a layer does."""
    code = [path.read_text() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    packages = sorted(path.name for folder in sys.path for path in Path(folder).glob("*.dist-info"))
    return digest([code, packages])


def _key(lm: PreTrainedModel, source: Source) -> str:
    kinds = {type(module) for module in lm.modules()}
    forwards = sorted(f"{kind.__module__} {getattr(kind.forward, '__module__', None)}" for kind in kinds)  # if patched
    weights = [(name, list(weight.shape), str(weight.dtype)) for name, weight in lm.named_parameters()]
    config = lm.config.to_json_string(use_diff=False)
    return digest([source.name, config, forwards, weights, _software(), join().device.type])


def remembered(check: Callable[[], dict[str, str]], lm: PreTrainedModel, source: Source) -> dict[str, str]:
    """The obstacles that `check` finds. A model that has any is checked at every start, as is remote code."""
    if source.trust_remote_code:
        return check()
    passed = files.cache_folder(source.cache_dir) / "checked" / _key(lm, source)
    with suppress(OSError):
        if passed.exists():
            return {}
    obstacles = check()
    if not obstacles:
        with suppress(OSError):  # a cache that cannot be written costs only time
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
    return obstacles
