"""Tokens in, a trained model out. docs/api.md explains each name.

The names load when they are first used, so that a tool that needs no torch starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from common.cli import launch as launch
    from common.console import say as say
    from common.engine.engine import Engine as Engine
    from common.errors import require as require
    from common.example import Example as Example
    from common.flags import Flags as Flags
    from common.flags import SamplerFlags as SamplerFlags
    from common.flags import flag as flag
    from common.metrics import Metrics as Metrics
    from common.models.head import log_prob as log_prob
    from common.models.model import Model as Model
    from common.models.source import Source as Source
    from common.optim import decay_groups as decay_groups
    from common.run.run import Run as Run
    from common.sampling.sampler import Sampler as Sampler
    from common.schedule import Plan as Plan
    from common.tree.batch import Batch as Batch
    from common.world import join as join

_HOMES = {
    "Flags": "flags",
    "SamplerFlags": "flags",
    "flag": "flags",
    "launch": "cli",
    "require": "errors",
    "say": "console",
    "join": "world",
    "Example": "example",
    "Plan": "schedule",
    "Source": "models.source",
    "Model": "models.model",
    "log_prob": "models.head",
    "decay_groups": "optim",
    "Engine": "engine.engine",
    "Batch": "tree.batch",
    "Metrics": "metrics",
    "Sampler": "sampling.sampler",
    "Run": "run.run",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'common' has no attribute {name!r}")
        return getattr(import_module(f"common.{_HOMES[name]}"), name)
