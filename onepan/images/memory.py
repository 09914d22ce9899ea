"""The memory that pictures take in a vision tower, for a dry run."""

from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from onepan import parts
from onepan.images.processor import Processor
from onepan.images.tower import KEPT_BYTES


class TowerSizes(NamedTuple):
    """Counts of activations, for one token that a picture has in the language model."""

    in_layer: float
    between_layers: float
    layers: int
    is_trained: bool

    @staticmethod
    def of(lm: PreTrainedModel, processor: Processor) -> "TowerSizes":
        config, (small, picture) = lm.config.vision_config, processor.probe
        values = small.inputs([picture])[0]["pixel_values"].numel()
        patches = values / (3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1))
        per_token = patches / small.expansion(picture).tokens
        tower = nn.ModuleList(map(lm.get_submodule, parts.image_towers(lm)))
        return TowerSizes(
            in_layer=per_token * (8 * config.hidden_size + 2 * config.intermediate_size),
            between_layers=per_token * config.hidden_size,
            layers=sum(len(parts.blocks(module)) for module in tower),
            is_trained=any(parameter.requires_grad for parameter in tower.parameters()),
        )

    def bytes(self, tokens: int, longest: int, b: int, is_checkpointed: bool) -> float:
        """Estimate the peak, as if all `tokens` of a micro-batch were pictures', and the `longest` row were one."""
        working = b * longest * self.in_layer
        if not self.is_trained:
            return working + KEPT_BYTES
        return working + b * tokens * self.layers * (self.between_layers if is_checkpointed else self.in_layer)
