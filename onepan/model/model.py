"""A Hugging Face causal LM that takes a batch, and runs with each of onepan's features that is exact for it."""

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
from common.flags import ModelFlags
from common.world import join, to_device
from onepan import parts
from onepan.errors import require
from onepan.model import check, edits, experts, head, patches, running
from onepan.model.cost import Cost
from onepan.model.patches import Features
from onepan.tree.batch import Batch
from onepan.tree.layout import Layout
from onepan.weights import lazy, loading
from onepan.weights.source import Source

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
        self.sees_padding = False  # whether an edit lets a token see those after it
        self.edits: list[tuple[str, str]] = []  # that the recipe has made
        self.tokenwise_edits = False  # the recipe's word that its hooks and patches treat each token alone
        self.has_late_edits = False  # made after an engine took its copy of the modules
        self.loaded_shapes = self.hf_shapes()
        if getattr(self.config, "attn_logit_softcapping", None):  # which SDPA cannot do
            self.base.set_attn_implementation("eager")
        patches.register_attention()
        self._attention = running.AttentionSwitch(self.base, patches.TREE_ATTENTION)
        patches.lend_head(self.base)
        self.is_recurrent = any(map(parts.mixers, parts.text_blocks(self.base)))
        if self.is_recurrent:
            from onepan.model import mixers

            mixers.route(self.base)
            if source and (cause := mixers.slow_kernels(self.base)):
                say(f"warning: on a GPU, {source.name} is slow and needs far more memory, since {cause}")
        self._flags: ModelFlags | None = None  # by which `check` chooses the features
        self._features: Features | None = None
        self._said = ""
        self._snapshot = edits.snapshot(self.base)
        self.use(Features())
        self.train(lm.training)

    @classmethod
    def load(cls, source: Source, cfg: ModelFlags, dropout: bool = True, head: bool = True) -> Self:
        """The model to train, with any LoRA. Without `head`, its logits are not used, and the files may lack one."""
        lm = loading.trainable(source, cfg, head)
        if not dropout:
            patches.without_dropout(lm)
        return cls._loaded(lm, source, cfg, bool(cfg.quantize) and parts.is_adapted(lm))

    @classmethod
    def frozen(cls, source: Source, cfg: ModelFlags, head: bool = True) -> Self:
        """A model that is only read, in the compute dtype: a teacher, a reference, or one to sample from."""
        return cls._loaded(loading.frozen(source, cfg, head), source, cfg, bool(cfg.quantize))

    @classmethod
    def _loaded(cls, lm: PreTrainedModel, source: Source, cfg: ModelFlags, quantize: bool) -> Self:
        if quantize:
            require(find_spec("bitsandbytes"), "--quantize needs bitsandbytes: pip install bitsandbytes")
            from onepan.weights import nf4

            nf4.quantize(parts.base_of(lm), source)
        model = cls(lm, source)
        model.is_quantized, model._flags, model._features = quantize, cfg, None
        return model

    @property
    def features(self) -> Features:
        """A loaded model is checked by its engine, or else when this is first needed."""
        if self._features is None:
            self.check()
        assert self._features is not None
        return self._features

    def check(self, *extras: nn.Module) -> None:
        """Turn on the features that are exact for the model as it is now. Its hooks may use the `extras`."""
        self.edits = edits.find(self.base, self._snapshot)
        if not (cfg := self._flags):
            return
        self._set_features(Features())
        unsupported = join().on_main(lambda: self.unsupported(*extras))
        self.sees_padding = unsupported.get("tree", "").startswith(check.NOT_CAUSAL)
        refusal = f"{self.name} is not a causal language model: {check.NOT_CAUSAL}"
        require(self.edits or not self.sees_padding, refusal)
        self._say_fallbacks({name: reason for name, reason in unsupported.items() if name not in cfg.disable})
        self._set_features(Features.without(unsupported, cfg.disable))
        device = join().device
        dtype = loading.compute_dtype(cfg.dtype, device)
        if self.tree and device.type == "cuda" and dtype != torch.float32 and "varlen" not in cfg.disable:
            self.try_varlen(device, dtype)

    def _say_fallbacks(self, unsupported: dict[str, str]) -> None:
        fallbacks = "; and with ".join(f"{FALLBACKS[name]}: {reason}" for name, reason in unsupported.items())
        if fallbacks and fallbacks != self._said:
            say(f"{self.name} runs with {fallbacks}")
        self._said = fallbacks

    def notice_edits(self) -> None:
        """An engine's weights may be in shards, where no check can run. So a new edit turns every feature off."""
        found = [] if self.has_late_edits else edits.find(self.base, self._snapshot)
        if new := [edit for edit in found if edit not in self.edits]:
            cause = f"{edits.described(new)} since the Engine was made; edit it before, so that it can be checked"
            require(self.context_parallel == 1, f"--context-parallel cannot split {self.name}: {cause}")
            say(f"{self.name} runs without the fast paths: {cause}")
            self.edits, self.has_late_edits = self.edits + new, True
            self.use(Features())

    def try_varlen(self, device: torch.device, dtype: torch.dtype) -> None:
        """Use varlen flash attention if it passes its check on every rank."""
        reasons = [reason for reason in join().gather(check.varlen_unsupported(self.config, device, dtype)) if reason]
        if reasons:
            say(f"attention runs through SDPA, not one varlen call: {reasons[0]}")
        self.varlen = not reasons
        self._attention.name = patches.VARLEN_ATTENTION if self.varlen else patches.TREE_ATTENTION

    def split_over(self, ranks: int) -> None:
        """From now on, groups of so many ranks must call `scores` and `logits` together."""
        name, size = self.name, join().size
        require(size % ranks == 0, f"--context-parallel {ranks} does not divide the number of ranks, {size}")
        for feature in ("tree", "head"):
            is_on = getattr(self.features, feature)
            require(is_on, f"--context-parallel cannot split {name}, which runs with {FALLBACKS[feature]}")
        self.context_parallel = ranks

    def _bypassed_edits(self) -> dict[str, str]:
        """The features that would go around an edit, which a comparison of logits need not show."""
        head, embeddings = parts.head_name(self.base), parts.name_of(self.base.get_input_embeddings(), self.base)
        at_head = [(name, edit) for name, edit in self.edits if not name or f"{name}.".startswith(f"{head}.")]
        unsafe = (edits.BACKWARD_HOOK,) if self.tokenwise_edits else edits.CODE  # a tree has all examples in one row
        by_feature = {
            "tree": [(name, edit) for name, edit in self.edits if edit in unsafe],
            "head": at_head,
            "fused": [(name, edit) for name, edit in self.edits if name != embeddings and (name, edit) not in at_head],
        }
        would_help = all(edit != edits.BACKWARD_HOOK for _, edit in self.edits) and not self.tokenwise_edits
        hint = {"tree": ", and model.tokenwise_edits is not set"} if would_help else {}
        return {name: edits.described(found) + hint.get(name, "") for name, found in by_feature.items() if found}

    def unsupported(self, *extras: nn.Module) -> dict[str, str]:
        """The start-up check: the features that would change this model's results, and why."""
        small = (check.uncut if self.edits else check.cut)(self, self.base, shared=self.source)
        attends = getattr(self.config, "num_attention_heads", 0) or not self.is_recurrent

        def logits(features: Features, batch: Batch) -> Tensor:
            small.use(features)
            if features.tree and attends and not patches.takes_attention(small.base):
                raise NotImplementedError("its attention cannot be replaced")
            return small.logits(batch)(slice(None))

        if not self.edits:
            return check.unsupported(small.base, logits, {})
        bypassed = self._bypassed_edits()
        patches.without_dropout(small)
        with check.without_zeros(small, *extras):
            found = check.unsupported(small.base, logits, bypassed)
            found = check.unsupported(small.train().base, logits, found)
        since = f", since {edits.described(self.edits)}"
        return {name: reason + since * (reason != bypassed.get(name)) for name, reason in found.items()}

    def use(self, features: Features) -> None:
        """Take these features, in place of those that a check would choose."""
        self._flags = None
        self._set_features(features)

    def _set_features(self, features: Features) -> None:
        self._features = features
        self._has_dropout = bool(patches.dropout_rates(self.lm))
        self._rescales_rope = parts.rescales_rope(self.lm)
        patches.fuse(self.lm, features.fused)

    @property
    def name(self) -> str:
        return self.source.name if self.source else str(self.config.model_type)

    @property
    def base(self) -> PreTrainedModel:
        """The stock model, with any LoRA layers in it. Its parameters have the names that recipes see."""
        return parts.base_of(self.lm)

    @property
    def tree(self) -> bool:
        return self.features.tree

    def hf_shapes(self) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in parts.stored_tensors(self.base).items()}

    def adapter_off(self) -> AbstractContextManager[None]:
        """Inside, the model runs without its LoRA adapter."""
        return patches.adapter_off(self)

    def warn_if_unable_to_stop(self, end: int, tokenizer: PreTrainedTokenizerBase) -> None:
        layer, token = self.base.get_output_embeddings(), tokenizer.decode([end])
        is_frozen = not any(parameter.requires_grad for parameter in layer.parameters())
        if join().is_main and is_frozen and parts.is_untrained_row(lazy.whole(layer.weight), end):
            say(
                f"warning: this model never learned {token}, and its row is frozen, so it may not learn to stop. "
                "A new adapter trains that row"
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
        rows = self.config.vocab_size
        require(layout.ids.max() < rows, f"token {layout.ids.max()} has no row among the {rows:,} of {self.name}")
        inputs = {"input_ids": to_device(layout.ids, device), "use_cache": False, **options}
        if layout.positions is not None:
            inputs |= {"position_ids": to_device(layout.positions, device), "onepan": layout.attention}
        return parts.body(self.base)(**inputs) if self.features.head else self.lm(**inputs)

    def _run_batch(self, layout: Layout, device: torch.device, **options: object) -> ModelOutput:
        """The same, together with the other ranks of any context-parallel group."""
        if self.context_parallel == 1:
            return self._run(layout, device, **options)
        from onepan.tree.context_parallel import SharedTree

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
