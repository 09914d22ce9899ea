"""A Hugging Face causal LM, run on a prefix tree where that is exact and on stock rows where it is not."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from common import attention, experts, head, lean
from common.tree import Batch, Layout
from common.world import to_device

AttentionInterface.register(attention.NAME, attention.interface)


class Output(NamedTuple):
    score: Tensor  # [targets], or one number if summed; the targets' log-probabilities unless `score=` says otherwise
    notes: Tensor  # [targets, notes], or [notes] if summed; the score function's other columns, without gradient
    balance: Tensor  # the expert balance loss, summed over the examples; 0 for a dense model
    load: Tensor  # [layers, experts] tokens routed to each expert; empty for a dense model


def blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated layers: the units of sharding and compilation."""
    if isinstance(model, nn.ModuleList):
        return list(model)
    return [block for child in model.children() for block in blocks(child)]


class TreeLM(nn.Module):
    """`lm` is the stock model, or its PEFT wrapper. It runs as stock rows until `use_tree(True)`."""

    def __init__(self, lm: Any) -> None:
        super().__init__()
        self.lm: Any = lm
        self.config = self.base.config.get_text_config()
        self.tree = False
        self.top_k = experts.top_k(self.config)
        # SDPA cannot soft-cap.
        capped = getattr(self.config, "attn_logit_softcapping", None)
        self._stock_attention = "eager" if capped else self.base.config._attn_implementation
        if type(self.base.get_output_embeddings()) is nn.Linear:
            self.base.get_output_embeddings().__class__ = head.Head
        self.use_tree(False)
        self.train(lm.training)

    @property
    def base(self) -> Any:
        return self.lm.get_base_model() if hasattr(self.lm, "peft_config") else self.lm

    def use_tree(self, tree: bool) -> None:
        self.tree = tree
        self.base.set_attn_implementation(attention.NAME if tree else self._stock_attention)
        lean.use(self.lm, tree)

    def finish_logits(self, logits: Tensor) -> Tensor:
        """What some architectures do between the head and the softmax. The start-up check catches any other."""
        scale = (getattr(self.config, "logit_scale", None) or 1) / (getattr(self.config, "logits_scaling", None) or 1)
        cap = getattr(self.config, "final_logit_softcapping", None)
        logits = logits if scale == 1 else logits * scale
        return torch.tanh(logits / cap) * cap if cap else logits

    def _run(self, layout: Layout, device: torch.device, **options: Any) -> tuple[Tensor, Any]:
        """The state at each source, a hidden vector on the tree and logits on stock rows; and the model's output."""
        ids, sources = to_device(layout.ids, device), to_device(layout.sources, device)
        options = {"use_cache": False, **options}
        if self.tree:
            positions = to_device(layout.positions, device)
            output = self.base.base_model(input_ids=ids, position_ids=positions, onepan=layout.attention, **options)
            states = output.last_hidden_state
        else:
            output = self.lm(input_ids=ids, **options)
            states = output.logits
        return states.flatten(0, 1).index_select(0, sources), output

    def through_head(self, states: Tensor, score: head.Score, summed: bool) -> Tensor:
        """`score` of the states' logits, as [states, columns] or summed to [1, columns]."""
        if not self.tree:
            with torch.autocast(states.device.type, enabled=False):
                values = head.columns(score(states.float(), slice(0, len(states))))
            return values.sum(0, keepdim=True) if summed else values

        def work(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return head.chunked(hidden, weight, bias, lambda x, at: score(self.finish_logits(x), at), summed)

        return self.base.get_output_embeddings()(states, work)

    def forward(self, *args: Any, method: str = "scores", **options: Any) -> Any:
        """Sharded engines gather the weights around `forward` alone, so every use of them comes through here."""
        return getattr(self, method)(*args, **options)

    def scores(self, batch: Batch, score: head.Score | None = None, summed: bool = False) -> Output:
        layout, device = batch.layout(self.tree), batch.targets.device
        routed = {"output_router_logits": True} if self.top_k and self.training else {}
        states, output = self._run(layout, device, **routed)
        values = self.through_head(
            states, score or (lambda logits, at: head.log_prob(logits, batch.targets[at])), summed
        )
        values = values[0] if summed else values
        routers = getattr(output, "router_logits", None) or ()
        balance, load = experts.balance(routers, self.top_k, batch, layout)
        return Output(values[..., 0].clone(), values[..., 1:].detach(), balance, load)

    def logits(self, batch: Batch) -> Callable[[slice], Tensor]:
        """A teacher's view: a function that gives the logits of any chunk of the batch's targets."""
        states, _ = self._run(batch.layout(self.tree), batch.targets.device)
        if not self.tree:
            return lambda at: states[at].float()
        weight, bias = self.base.get_output_embeddings()(states, lambda _, weight, bias: (weight, bias))
        return lambda at: self.finish_logits(F.linear(states[at].to(weight.dtype), weight, bias).float())

    def next_logits(self, layout: Layout, device: torch.device, **options: Any) -> tuple[Tensor, Any]:
        """A sampler's view: the logits at the layout's sources, and the model's output, which may hold a cache."""
        states, output = self._run(layout, device, **options)
        if self.tree:
            return self.finish_logits(self.base.get_output_embeddings()(states).float()), output
        return states.float(), output
