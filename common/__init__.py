"""Tokens in, a trained model out. docs/api.md explains each name."""

from typing import TYPE_CHECKING

from onepan.lazy_imports import public_names

if TYPE_CHECKING:
    from common.console import say as say
    from common.engine.engine import Engine as Engine
    from common.flags import Flags as Flags
    from common.flags import SamplerFlags as SamplerFlags
    from common.flags import flag as flag
    from common.launching import launch as launch
    from common.metrics import Metrics as Metrics
    from common.models.model import Model as Model
    from common.models.source import Source as Source
    from common.run.run import Run as Run
    from common.sampling.sampler import Sampler as Sampler
    from common.schedule import Plan as Plan
    from common.world import join as join
    from onepan.errors import require as require
    from onepan.model.head import log_prob as log_prob
    from onepan.optimizers import decay_groups as decay_groups
    from onepan.tree.batch import Batch as Batch
    from onepan.tree.example import Example as Example
else:  # a type checker would accept any name from a __getattr__
    __all__, __getattr__ = public_names(__file__)
