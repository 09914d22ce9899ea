"""A reward model from recipes/reward_model.py, as a reward."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from common.engine.engine import Engine
from common.flags import EngineFlags, ModelFlags
from common.models.model import Model
from common.models.source import Source
from data_tools.chat.encoder import Encoder
from data_tools.chat.shapes import Chat
from onepan.errors import require
from onepan.tree.example import Example


class Classifier:
    """Scores conversations with a reward model's own tokenizer and template. Under fsdp and zero3 it is sharded."""

    def __init__(self, folder: str, cfg: Any) -> None:
        self._cfg, self.source = cfg, Source(folder, cfg.trust_remote_code, flag="--reward")
        head = self.source.extra("score")
        is_ours = head and head.keys() == {"weight"} and len(head["weight"]) == 1
        require(is_ours, f"--reward {folder} is no reward model: it lacks the head that reward_model.py trains")
        self._head = head["weight"][0].float()
        self._encoder = Encoder(self.source.tokenizer)
        self._encoder.source = self.source
        self._encoder.follow(cfg)
        self._encoder.max_image_size = None  # it sees a picture as it was trained to

    @cached_property
    def _engine(self) -> Engine:
        cfg = self._cfg
        if cfg.picture_processor:  # the first chats may have no picture
            self._encoder.pictures()
        model = Model.frozen(
            self.source, cfg if isinstance(cfg, ModelFlags) else ModelFlags(dtype=cfg.dtype), head=False
        )
        return Engine(model, cfg if isinstance(cfg, EngineFlags) else EngineFlags(dtype=cfg.dtype))

    def __call__(self, chats: Sequence[Chat]) -> list[float]:
        """Score the chats, with NaN for any beyond the model's context. Every rank passes all and gets all scores."""
        engine, mine = self._engine, dict[int, float]()
        encoded = dict(enumerate(map(self._encoder.whole, chats)))
        fitting = {n: ids for n, ids in encoded.items() if len(ids) <= (self.source.context or len(ids))}
        for batch in engine.evaluate([Example.of(ids, first_target=len(ids)) for ids in fitting.values()]):
            states = engine(batch, hidden=True).branch_ends
            with torch.no_grad():
                rewards = states.float() @ self._head.to(states.device)
            mine.update(zip(batch.indices, rewards.tolist()))
        scores = dict(zip(fitting, engine.world.in_order(mine)))
        return [scores.get(n, math.nan) for n in encoded]
