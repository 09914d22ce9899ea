"""A Hugging Face causal LM that takes a batch, and runs with each of onepan's features that is exact for it."""

import shlex
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.utils import ModelOutput

from common.console import say
from common.errors import require
from common.flags import ModelFlags
from common.models import experts, head, loading, parts, patches, probe, unread, verdicts
from common.models.cost import Cost
from common.models.patches import Features
from common.models.source import Source
from common.tree.batch import Batch
from common.tree.layout import Layout
from common.world import join, to_device

FALLBACKS = {
    "tree": "stock padded rows, not a prefix tree",
    "head": "full logits, not the chunked head",
    "fused": "its own layers, not the fused ones",
}


class Output(NamedTuple):
    score: Tensor  # [targets], or one number if summed: the log-probabilities, or what `score=` returned
    aux: Tensor  # [targets, columns], or [columns] if summed: the further columns of `score=`, without gradient
    balance: Tensor  # the expert balance loss, summed over the examples; 0 for a dense model
    load: Tensor  # [layers, experts] tokens routed to each expert; empty for a dense model
    # With `hidden=True`, the last layer's states in fp32. A token that examples share appears for each of them.
    hidden: Tensor  # [targets, width] the state that predicts each target
    branch_ends: Tensor  # [branches, width] the state at each branch's last token
    example_ends: Tensor  # [examples, width] the same for each example's last branch

    @property
    def logp(self) -> Tensor:
        """The usual name of `score`."""
        return self.score


class Model(nn.Module):
    """`lm` is the stock model, or its PEFT wrapper. Made directly, it has no feature on until `use`."""

    def __init__(self, lm: PreTrainedModel, source: Source | None = None) -> None:
        super().__init__()
        self.lm: PreTrainedModel = lm
        self.source = source
        self.config = self.base.config.get_text_config()
        self.top_k = experts.top_k(self.config)
        # The config of another stock class to store it as, such as a classifier whose head is among the extras.
        self.stored_config: PreTrainedConfig | None = None
        self.cost: Cost | None = None  # an engine sets it
        self.flops = 0.0  # that this rank has spent on training
        self.varlen = False  # whether the tree may go through the kernel of tree/varlen.py
        self.context_parallel = 1  # ranks that run each micro-batch together
        self.is_quantized = False
        self._has_dropout = bool(patches.dropout_rates(lm))
        self._rescales_rope = parts.rescales_rope(lm)
        self.loaded_shapes = self.stock_shapes()
        is_capped = getattr(self.config, "attn_logit_softcapping", None)  # which SDPA cannot do
        self._stock_attention = "eager" if is_capped else self.base.config._attn_implementation
        patches.lend_head(self.base)
        self.is_recurrent = any(map(parts.mixers, parts.text_blocks(self.base)))
        if self.is_recurrent:
            from common.models import mixers

            mixers.route(self.base)
        self.use(Features())
        self.train(lm.training)

    @classmethod
    def load(cls, source: Source, cfg: ModelFlags, dropout: bool = True, head: bool = True) -> Self:
        """The model to train, with any LoRA. Without `head`, its logits are not used, and the files may lack one."""
        lm = loading.trainable(source, cfg, head)
        if not dropout:
            patches.without_dropout(lm)
        model = cls(lm, source)._checked(source, cfg)
        return model._quantized() if cfg.quantize and parts.is_adapted(lm) else model

    @classmethod
    def frozen(cls, source: Source, cfg: ModelFlags, head: bool = True) -> Self:
        """A model that is only read, in the compute dtype: a teacher, a reference, or one to sample from."""
        model = cls(loading.frozen(source, cfg, head), source)._checked(source, cfg)
        return model._quantized() if cfg.quantize else model

    def _quantized(self) -> Self:
        require(find_spec("bitsandbytes"), "--quantize needs bitsandbytes: pip install bitsandbytes")
        from common.models import nf4

        assert self.source
        nf4.quantize(self.base, self.source)
        self.is_quantized, self.loaded_shapes = True, self.stock_shapes()
        return self

    def _checked(self, source: Source, cfg: ModelFlags) -> Self:
        obstacles = join().on_main(lambda: verdicts.remembered(self.obstacles, self.lm, source))
        if obstacles:
            fallbacks = (f"{FALLBACKS[name]}: {reason}" for name, reason in obstacles.items())
            say(f"{source.name} runs with {'; and with '.join(fallbacks)}")
        self.use(Features.without(obstacles, cfg.disable))
        device = join().device
        dtype = loading.compute_dtype(cfg.dtype, device)
        if self.tree and device.type == "cuda" and dtype != torch.float32 and "varlen" not in cfg.disable:
            self.try_varlen(device, dtype)
        return self

    def try_varlen(self, device: torch.device, dtype: torch.dtype) -> None:
        """Use varlen flash attention if it passes its check on every rank."""
        from common.models import varlen_check

        reasons = [reason for reason in join().gather(varlen_check.obstacle(self.config, device, dtype)) if reason]
        if reasons:
            say(f"attention runs through SDPA, not one varlen call: {reasons[0]}")
        self.varlen = not reasons
        self.use(self.features)

    def split_over(self, ranks: int) -> None:
        """From now on, groups of so many ranks must call `scores` and `logits` together."""
        name, size = self.source.name if self.source else self.config.model_type, join().size
        require(size % ranks == 0, f"--context-parallel {ranks} does not divide the number of ranks, {size}")
        for feature in ("tree", "head"):
            is_on = getattr(self.features, feature)
            require(is_on, f"--context-parallel cannot split {name}, which runs with {FALLBACKS[feature]}")
        self.context_parallel = ranks

    def obstacles(self) -> dict[str, str]:
        """The start-up check: the features that would change this model's logits, and why."""
        small = probe.cut(self, self.base, shared=self.source)

        def logits(features: Features, batch: Batch) -> Tensor:
            small.use(features)
            attends = getattr(small.config, "num_attention_heads", 0) or not small.is_recurrent
            if features.tree and attends and not small.config._attn_implementation.startswith("onepan"):
                raise NotImplementedError("its attention cannot be replaced")
            return small.logits(batch)(slice(None))

        return probe.obstacles(small.base, logits)

    def use(self, features: Features) -> None:
        self.features = features
        self._set_attention(features.tree)
        patches.fuse(self.lm, features.fused)

    def _set_attention(self, tree: bool) -> None:
        ours = patches.VARLEN_ATTENTION if self.varlen else patches.TREE_ATTENTION
        patches.set_attention(self.base, ours if tree else self._stock_attention)

    @property
    def base(self) -> PreTrainedModel:
        """The stock model, with any LoRA layers in it. Its parameters have the names that recipes see."""
        return parts.base_of(self.lm)

    @property
    def tree(self) -> bool:
        return self.features.tree

    def stock_shapes(self) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in parts.stored_tensors(self.base).items()}

    def adapter_off(self) -> AbstractContextManager[None]:
        """Inside, the model runs without its LoRA adapter."""
        return patches.adapter_off(self)

    def warn_if_unable_to_stop(self, end: int, tokenizer: PreTrainedTokenizerBase) -> None:
        layer, token = self.base.get_output_embeddings(), tokenizer.decode([end])
        is_frozen = not any(parameter.requires_grad for parameter in layer.parameters())
        if join().is_main and is_frozen and parts.is_untrained_row(unread.whole(layer.weight), end):
            say(
                f"warning: this model never learned {token}, and LoRA leaves its row frozen, so it may not learn to "
                f"stop. Add --lora-tokens {shlex.quote(token)}"
            )

    def finish_logits(self, logits: Tensor) -> Tensor:
        """What some architectures do between the head and the softmax. The start-up check catches any other."""

        def stated(*names: str) -> Any:
            return next(filter(None, (getattr(self.config, name, None) for name in names)), None)

        scale = (stated("logit_scale") or 1) / (stated("logits_scaling", "logits_mup_width_multiplier") or 1)
        cap = stated("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
        if size := stated("unpadded_vocab_size"):
            logits = logits[..., :size]
        logits = logits if scale == 1 else logits * scale
        return torch.tanh(logits / cap) * cap if cap else logits

    def _run(self, layout: Layout, device: torch.device, **options: object) -> ModelOutput:
        """The stock output: of the body for the chunked head, or else of the whole model."""
        inputs = {"input_ids": to_device(layout.ids, device), "use_cache": False, **options}
        is_tree = layout.positions is not None
        if layout.positions is not None:
            inputs |= {"position_ids": to_device(layout.positions, device), "onepan": layout.attention}
        if is_tree != self.features.tree:  # the decoder need not attend as training does
            self._set_attention(is_tree)
        output = parts.body(self.base)(**inputs) if self.features.head else self.lm(**inputs)
        if is_tree != self.features.tree:
            self._set_attention(self.features.tree)
        return output

    def _run_batch(self, layout: Layout, device: torch.device, **options: object) -> ModelOutput:
        """The same, together with the other ranks of any context-parallel group."""
        if self.context_parallel == 1:
            return self._run(layout, device, **options)
        from common.tree.split import SharedTree

        tree = SharedTree(layout, self.context_parallel)
        output = self._run(tree.part, device, **options)
        last, *routers = tree.to_owners([output.last_hidden_state, *(getattr(output, "router_logits", None) or ())])
        return MoeModelOutputWithPast(last_hidden_state=last[None], router_logits=tuple(routers))

    def _layout(self, batch: Batch, hidden: bool = False) -> Layout:
        """A branch's last tokens predict nothing. They run only where they would change a result all the same."""
        are_counted = self.top_k > 0 or self._has_dropout  # by the balance loss, or by the random draws
        return batch.layout(self.features.tree, whole=hidden or self._rescales_rope or (self.training and are_counted))

    def _at_sources(self, output: ModelOutput, layout: Layout) -> Tensor:
        """Hidden vectors for the chunked head, or else logits."""
        return _at(output.last_hidden_state if self.features.head else output.logits, layout.sources)

    def through_head(self, states: Tensor, score: head.Score, summed: bool) -> Tensor:
        """`score` of the states' logits, as [states, columns] or summed to [1, columns]."""
        if not self.features.head:
            with torch.autocast(states.device.type, enabled=False):
                values = head.columns(score(states.float(), slice(0, len(states))))
            return values.sum(0, keepdim=True) if summed else values

        def work(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return head.chunked(hidden, weight, bias, lambda x, at: score(self.finish_logits(x), at), summed)

        return self.base.get_output_embeddings()(states, work)

    def forward(self, *args: object, method: str = "scores", **options: object) -> Any:
        """Sharded engines gather the weights around `forward` alone, so every use of them comes through here."""
        return getattr(self, method)(*args, **options)

    def scores(
        self, batch: Batch, score: head.Score | None = None, summed: bool = False, hidden: bool = False
    ) -> Output:
        layout, device = self._layout(batch, hidden), batch.targets.device
        options = {}
        if self.top_k and self.training:
            options["output_router_logits"] = True
        if hidden and not self.features.head:
            options["output_hidden_states"] = True
        output = self._run_batch(layout, device, **options)
        states = self._at_sources(output, layout)
        if self.training and self.cost and batch.examples:
            self.flops += self.cost.flops(layout.depths, len(layout.sources))
        score = score or (lambda logits, at: head.log_prob(logits, batch.targets[at]))
        values = self.through_head(states, score, summed)
        values = values[0] if summed else values
        balance, load = experts.balance(getattr(output, "router_logits", None) or (), self.top_k, batch, layout)
        vectors = [torch.empty(0, device=device)] * 3
        if hidden:
            last = output.last_hidden_state if self.features.head else output.hidden_states[-1]
            branch_ends = np.array([path[-1] for path in layout.paths[: len(batch.branches)]], np.int64)
            last_branches = np.cumsum([len(example.branches) for example in batch.examples], dtype=np.int64) - 1
            vectors = [_at(last, at).float() for at in (layout.sources, branch_ends, branch_ends[last_branches])]
        return Output(values[..., 0].clone(), values[..., 1:].detach(), balance, load, *vectors)

    def logits(self, batch: Batch) -> Callable[[slice], Tensor]:
        """A teacher's view: a function that gives the logits of any chunk of the batch's targets."""
        layout = self._layout(batch)
        states = self._at_sources(self._run_batch(layout, batch.targets.device), layout)
        if not self.features.head:
            return lambda at: states[at].float()
        weight, bias = self.base.get_output_embeddings()(states, lambda _, weight, bias: (weight, bias))
        return lambda at: self.finish_logits(F.linear(states[at].to(weight.dtype), weight, bias).float())

    def next_logits(self, layout: Layout, device: torch.device, **options: object) -> tuple[Tensor, ModelOutput]:
        """A sampler's view: the logits at the layout's sources, and the stock output, which may hold a cache."""
        output = self._run(layout, device, **options)
        states = self._at_sources(output, layout)
        if self.features.head:
            return self.finish_logits(self.base.get_output_embeddings()(states).float()), output
        return states.float(), output


def _at(states: Tensor, indices: np.ndarray) -> Tensor:
    return states.flatten(0, 1).index_select(0, to_device(indices, states.device))


def find_model(module: nn.Module) -> Model | None:
    """The module itself, or the Model that a recipe's own module is built around."""
    return next((inner for inner in module.modules() if isinstance(inner, Model)), None)
