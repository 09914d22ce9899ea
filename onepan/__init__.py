"""A prefix tree, a chunked head, weight files and a sampler for any Hugging Face causal LM. See docs/library.md."""

from typing import TYPE_CHECKING

from onepan.lazy_imports import public_names

if TYPE_CHECKING:
    from onepan.model.head import log_prob as log_prob
    from onepan.model.model import wrap as wrap
    from onepan.sampling.scheduler import sample as sample
    from onepan.tree.batch import Batch as Batch
    from onepan.tree.example import Example as Example
    from onepan.weights.rounding import rounded as rounded
else:  # a type checker would accept any name from a __getattr__
    __all__, __getattr__ = public_names(__file__)
