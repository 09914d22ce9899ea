"""Running a model on tokens of which some are pictures.

On a tree the tower runs once for each picture, and its features replace those tokens' embeddings. On padded rows
Hugging Face's forward gets the pixels itself, which is also what the start-up check compares the tree with.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from onepan import parts
from onepan.errors import require
from onepan.group import ALONE, Group, to_device
from onepan.images.processor import Processor
from onepan.tree.example import FIRST_PICTURE
from onepan.tree.layout import Layout

KEPT_BYTES = 2**28  # of a frozen tower's latest features, so that a rollout's pictures are not encoded again to train


class Tower:
    """The pictures of one model. All ranks of the group call `run` together, unless the weights are only read whole."""

    def __init__(self, lm: PreTrainedModel, processor: Processor, group: Group) -> None:
        names = parts.image_towers(lm)
        advice = "its adapter is for the text part alone, so merge that first" if processor.source.is_adapter else ""
        require(names, f"{processor.source.title} cannot take pictures: {advice or 'its files lack the vision tower'}")
        self.lm, self.processor, self.group = lm, processor, group
        self.modules = nn.ModuleList(map(lm.get_submodule, names))
        self.is_sharded = False  # an engine sets it
        self.is_plain = True  # whether there is no edit and no dropout; the model sets it
        self._is_adapted = any(parts.unadapted(name) != name for name, _ in self.modules.named_parameters())
        self._has_mrope = hasattr(parts.body(lm), "get_rope_index")
        self.kept: OrderedDict[int, Tensor] = OrderedDict()
        lm.processor_files = group.on_main(processor.files)

    def use_probe(self) -> np.ndarray:
        """Swap the data's pictures for a small one, and return its tokens. This is for the check's copy of a model."""
        self.processor, picture = self.processor.probe
        self.group = ALONE
        ids = self.processor.expansion(picture).ids
        return np.where(ids == self.processor.token, picture, ids)

    def _idle_calls(self, own: int) -> int:
        """Count the further calls of the tower with which this rank keeps in step with the others."""
        has_backward = torch.is_grad_enabled() and parts.is_trained(self.modules)
        if self.group.size == 1 or not (self.is_sharded or has_backward):
            return 0
        return max(has_backward, *self.group.gather(own)) - own

    def _encode(self, processor: Processor, picture: int, device: torch.device) -> Tensor:
        """Compute a picture's features, [tokens, width]. Alone in its call, it is rounded alike in every batch."""
        inputs = {name: x.to(device) for name, x in processor.inputs([picture])[0].items()}
        features = parts.body(self.lm).get_image_features(**inputs, return_dict=True).pooler_output  # type: ignore[operator]
        return (features if isinstance(features, Tensor) else torch.cat(list(features))).flatten(0, -2)

    def _features(self, pictures: Sequence[int], device: torch.device) -> list[Tensor]:
        """Return each picture's features, and after them those of any idle calls."""
        # An adapter may be switched off.
        is_fixed = self.is_plain and not (self._is_adapted or parts.is_trained(self.modules))
        found = {picture: self.kept.pop(picture) for picture in pictures if is_fixed and picture in self.kept}
        missing = [picture for picture in pictures if picture not in found]
        n_idle = self._idle_calls(len(missing))
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_fixed):
            found |= {picture: self._encode(self.processor, picture, device) for picture in missing}
            idle = [self._encode(*self.processor.probe, device) for _ in range(n_idle)]
        if is_fixed and found:
            self.kept.update(found)
            size = sum(features.nbytes for features in self.kept.values())
            while size > KEPT_BYTES:
                size -= self.kept.popitem(last=False)[1].nbytes
        return [*map(found.__getitem__, pictures), *idle]

    def _offsets(self, picture: int) -> tuple[np.ndarray, int]:
        """Return M-RoPE's positions less a plain count of tokens: [3, tokens] within a picture, and after it."""
        expansion = self.processor.expansion(picture)
        ids = torch.full((1, expansion.tokens), self.processor.token)
        positions, shift = parts.body(self.lm).get_rope_index(  # type: ignore[operator]
            input_ids=ids, mm_token_type_ids=torch.ones_like(ids), image_grid_thw=expansion.grid
        )
        return positions[:, 0].numpy() - np.arange(expansion.tokens), int(shift)

    def shift(self, ids: Sequence[int]) -> int:
        """Return the position of the token after these, less their number."""
        runs = (picture for picture, _ in groupby(ids) if picture >= FIRST_PICTURE)
        return sum(self._offsets(picture)[1] for picture in runs) if self._has_mrope else 0

    def _positions(self, layout: Layout, places: dict[int, np.ndarray]) -> np.ndarray:
        """Compute M-RoPE's positions, [3, 1, tokens]. A picture shifts all that follows it in its branch."""
        assert layout.tree
        positions, shifts = np.tile(layout.depths, (3, 1)), np.zeros(layout.ids.size, np.int64)
        for picture, at in places.items():
            within, shifts[at[:, -1]] = self._offsets(picture)
            positions[:, at] += within[:, None]
        for path, new in layout.tree.segments:
            positions[:, path[-new:]] += (shifts[path].cumsum() - shifts[path])[-new:]
        return positions[:, None]

    def _on_tree(self, forward: Callable[..., Any], layout: Layout, device: torch.device) -> Any:
        ids, is_picture = layout.ids[0], layout.ids[0] >= FIRST_PICTURE
        pictures = np.unique(ids[is_picture]).tolist()
        features = self._features(pictures, device)
        if not features:
            return forward(layout)
        places = {}  # of each picture's tokens, [times that it occurs, tokens]
        source = np.zeros(len(ids), np.int64)  # of each such token among all the features
        first = 0
        for picture, own in zip(pictures, features):
            at = np.flatnonzero(ids == picture)
            require(len(at) % len(own) == 0, f"a picture of {len(own)} tokens has been cut to {len(at) % len(own)}")
            places[picture] = at.reshape(-1, len(own))
            source[places[picture]] = first + np.arange(len(own))
            first += len(own)

        # A picture's tokens see each other in all layers of Gemma 3, and in some Gemma 4 models' sliding layers.
        only_in_windows = getattr(self.lm.config.get_text_config(), "use_bidirectional_attention", None) == "vision"
        if pictures and layout.tree and (only_in_windows or self.lm.config.model_type == "gemma3"):
            layout.tree.see_both_ways(is_picture[: len(layout.tree.depth)], only_in_windows)
        positions = self._positions(layout, places) if pictures and self._has_mrope else layout.positions
        values = torch.cat(features).index_select(0, to_device(source[is_picture], device))
        targets = to_device(np.flatnonzero(is_picture), device)

        def insert(module: nn.Module, inputs: object, embeddings: Tensor) -> Tensor:
            return embeddings.index_copy(1, targets, values[None].to(embeddings.dtype))

        tokens = replace(layout, ids=np.where(is_picture, self.processor.token, layout.ids), positions=positions)
        with self.lm.get_input_embeddings().register_forward_hook(insert, prepend=True):
            return forward(tokens, whole=False)

    def _pictures_in(self, ids: np.ndarray) -> list[int]:
        """List the pictures among these tokens, each as often as it occurs."""
        tokens, pictures = ids[ids >= FIRST_PICTURE], []
        while len(tokens):
            count = self.processor.expansion(picture := int(tokens[0])).tokens
            require((tokens[:count] == picture).sum() == count, f"a picture of {count} tokens has been cut")
            tokens = tokens[count:]
            pictures.append(picture)
        return pictures

    def _on_rows(self, forward: Callable[..., Any], layout: Layout, device: torch.device) -> Any:
        embeddings, token = self.lm.get_input_embeddings(), self.processor.token
        pictures = self._pictures_in(layout.ids)
        if self._idle_calls(min(1, len(pictures))):

            def idle(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
                return output + 0 * self._encode(*self.processor.probe, device).sum().to(output.dtype)

            with embeddings.register_forward_hook(idle):  # where the other ranks call the tower
                return forward(layout)
        if not pictures:
            return forward(layout)

        is_picture, (inputs, type_names) = layout.ids >= FIRST_PICTURE, self.processor.inputs(pictures)
        inputs |= dict.fromkeys(type_names, torch.from_numpy(is_picture).long())
        # A model may sample the picture token itself. Only the embeddings see it, or it would count as a picture's.
        is_sampled = layout.ids == token
        ids, restored = np.select([is_picture, is_sampled], [token, 0], layout.ids), to_device(is_sampled, device)
        with embeddings.register_forward_pre_hook(lambda _, args: args[0].masked_fill(restored, token)):
            return forward(replace(layout, ids=ids), **{name: x.to(device) for name, x in inputs.items()})

    def run(self, forward: Callable[..., Any], layout: Layout, device: torch.device, is_cached: bool) -> Any:
        """Call `forward(layout, **inputs)` on ordinary ids. `is_cached`: the rows go on in Hugging Face's cache."""
        if layout.positions is not None:
            return self._on_tree(forward, layout, device)
        if self._has_mrope and not is_cached:  # the model keeps the last prompt's shift
            parts.body(self.lm).rope_deltas = None  # type: ignore[assignment]
        return self._on_rows(forward, layout, device)
