"""A Hugging Face causal LM that takes a batch, and runs with each of onepan's features that is exact for it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.utils import ModelOutput

from onepan import internals, parts
from onepan.errors import log, require
from onepan.group import ALONE, Group, to_device
from onepan.model import check, edits, fused, head, patches, routing
from onepan.model.cost import Cost
from onepan.model.patches import Features
from onepan.tree.batch import Batch
from onepan.tree.example import Example
from onepan.tree.layout import Layout
from onepan.weights import lazy
from onepan.weights.source import Source

FALLBACKS = {
    "tree": "padded rows, not a prefix tree",
    "head": "full logits, not the chunked head",
    "fused": "its own layers, not the fused ones",
}


Embed = Callable[[Tensor, Example], Tensor]  # a branch's input embeddings and its example -> those to use


class Output(NamedTuple):
    score: Tensor  # [targets], or one number if summed: the log-probabilities, or what `score=` returned
    aux: Tensor  # [targets, columns], or [columns] if summed: the further columns of `score=`, without gradient
    balance: Tensor  # the expert balance loss, summed over the examples; 0 for a dense model
    load: Tensor  # [layers, experts] tokens routed to each expert; empty for a dense model
    # With `hidden=True`, the last layer's states in fp32. A token that examples share appears for each of them.
    hidden: Tensor  # [targets, width] the state that predicts each target
    branch_ends: Tensor  # [branches, width] the state at each branch's last token
    example_ends: Tensor  # [examples, width] the same for each example's last branch
    layers: list[Tensor]  # for each of `layers=`, [targets, width] in fp32: the states after that many layers
    router_loss: Tensor  # this batch's part of the update's weighted balance loss, to add to the loss

    @property
    def logp(self) -> Tensor:
        """The usual name of `score`."""
        return self.score


class Model(nn.Module):
    """A Hugging Face or PEFT model `lm` that takes batches. Made directly, it has no feature on until `use`."""

    def __init__(self, lm: PreTrainedModel, source: Source | None = None, group: Group = ALONE) -> None:
        super().__init__()
        self.lm: PreTrainedModel = lm
        self.source, self.group = source, group
        self.config = self.base.config.get_text_config()
        self.top_k = parts.top_k(self.config)
        # The config of another Hugging Face class to save as, such as a classifier whose head is among the extras.
        self.stored_config: PreTrainedConfig | None = None
        self.cost: Cost | None = None  # an engine sets it
        self.flops = 0.0  # spent on training by this rank
        self.varlen = False  # whether the tree may go through the kernel of tree/varlen.py
        self.context_group: Group | None = None  # the ranks that run each micro-batch together
        self.balance_coef = 0.0  # the weight of `router_loss`
        self.is_quantized = False
        self.may_replay = True  # whether a decoding step may run as one graph: CUDA's, or a compiled one
        self.compiles_whole = False  # whether a sampler's pass may be compiled as one graph
        self.sees_padding = False  # whether an edit lets a token see those after it
        self.edits: list[tuple[str, str]] = []  # the recipe's changes to the model
        self.tokenwise_edits = False  # the recipe's promise that its hooks and patches treat each token alone
        self.has_late_edits = False  # whether an edit was made after the check
        self.watches_edits = False  # whether each call looks for late edits; an engine does so once an update
        self._is_in_call = False
        self._has_unknown_head = False  # whether the model does more to its logits than `finish_logits` does
        self.loaded_shapes = self.hf_shapes()
        if getattr(self.config, "attn_logit_softcapping", None):  # which SDPA cannot do
            self.base.set_attn_implementation("eager")
        self._attention = routing.AttentionSwitch.of(self.base)
        patches.lend_head(self.base)
        self.is_recurrent = any(map(parts.mixers, parts.text_blocks(self.base)))
        if self.is_recurrent:
            from onepan.model import mixers

            mixers.route(self.base)
            if cause := mixers.slow_kernels(self.base):
                log.warning(f"warning: on a GPU, {self.name} is slow and needs far more memory, since {cause}")
        self.tower = None  # if the data has pictures
        if source and source.processor:
            from onepan.images.tower import Tower

            self.tower = Tower(self.base, source.processor, group)
        self._wanted: tuple[torch.dtype, Collection[str]] | None = None  # the arguments of `check_later`
        self._features: Features | None = None
        self._logged_fallbacks: list[str] = []
        self._snapshot = edits.snapshot(self.base)
        self.use(Features())
        self.train(lm.training)

    def check_later(self, dtype: torch.dtype, disable: Collection[str] = ()) -> None:
        """Let a later `check` choose the features, for arithmetic in this dtype. Those in `disable` stay off."""
        self._wanted, self._features = (dtype, disable), None
        self.may_replay = "graphs" not in disable

    @property
    def features(self) -> Features:
        """The features that are on. If no engine has checked the model yet, the first access does."""
        if self._features is None:
            self.check()
        assert self._features is not None
        return self._features

    def check(self, *extras: nn.Module) -> None:
        """Turn on the features that are exact for the model as it is now. Its hooks may use the `extras`."""
        self.edits = edits.find(self.base, self._snapshot)
        if not self._wanted:
            return
        dtype, disable = self._wanted
        self._set_features(Features())
        unsupported = self.group.on_main(lambda: self.unsupported(*extras))
        self._has_unknown_head = unsupported.get("head", "").startswith(check.DIFFERS)
        self.sees_padding = unsupported.get("tree", "").startswith(check.NOT_CAUSAL)
        refusal = f"{self.name} is not a causal language model: {check.NOT_CAUSAL}"
        require(self.edits or not self.sees_padding, refusal)
        fallbacks = [f"{FALLBACKS[name]}: {reason}" for name, reason in unsupported.items() if name not in disable]
        if fallbacks and fallbacks != self._logged_fallbacks:
            log.warning(f"{self.name} runs with {'; and with '.join(fallbacks)}")
        self._logged_fallbacks = fallbacks
        self._set_features(Features.without(unsupported, disable))
        device = self.group.device
        if self.tree and device.type == "cuda" and dtype != torch.float32 and "varlen" not in disable:
            self.try_varlen(device, dtype)

    def notice_edits(self) -> None:
        """Turn every feature off if the model has a new edit, since no check can run on an engine's sharded weights."""
        found = [] if self.has_late_edits else edits.find(self.base, self._snapshot)
        if new := [edit for edit in found if edit not in self.edits]:
            cause = f"{edits.described(new)} since its check; edit it before `wrap` or the Engine"
            require(not self.context_group, f"`context_parallel` cannot split {self.name}: {cause}")
            log.warning(f"{self.name} runs without the fast paths: {cause}")
            self.edits, self.has_late_edits = self.edits + new, True
            self.use(Features())

    def try_varlen(self, device: torch.device, dtype: torch.dtype) -> None:
        """Use varlen flash attention if it passes its check on every rank."""
        reason = next(filter(None, self.group.gather(check.varlen_unsupported(self.config, device, dtype))), None)
        if reason:
            log.warning(f"attention runs through SDPA, not one varlen call: {reason}")
        self.varlen = not reason
        self._attention.name = routing.VARLEN_ATTENTION if self.varlen else routing.TREE_ATTENTION

    def split_over(self, group: Group) -> None:
        """Split each batch over the group's ranks, which must from now on call `scores` and `logits` together."""
        for feature, is_on in (("tree", self.features.tree), ("head", self.features.head)):
            require(is_on, f"`context_parallel` cannot split {self.name}, which runs with {FALLBACKS[feature]}")
        self.context_group = group

    def unsupported(self, *extras: nn.Module) -> dict[str, str]:
        """Run the start-up check, and map each feature that would change this model's results to the reason."""
        return check.unsupported(self, extras)

    def use(self, features: Features) -> None:
        """Use these features, in place of those that a check would choose."""
        self._wanted = None
        self._set_features(features)

    def _set_features(self, features: Features) -> None:
        self._features = features
        self._has_dropout = bool(patches.dropout_rates(self.lm))
        if self.tower:
            self.tower.is_plain = not (self.edits or patches.dropout_rates(self.tower.modules))
            self.tower.kept.clear()
        self._rescales_rope = parts.rescales_rope(self.lm)
        fused.fuse(self.lm, features.fused)

    @property
    def name(self) -> str:
        return self.source.name if self.source else str(self.config.model_type)

    @property
    def base(self) -> PreTrainedModel:
        """The Hugging Face model, with any LoRA layers in it. Its parameters have the names that recipes see."""
        return parts.base_of(self.lm)

    @property
    def tree(self) -> bool:
        return self.features.tree

    def hf_shapes(self) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in parts.stored_tensors(self.base).items()}

    @contextmanager
    def adapter_off(self) -> Iterator[None]:
        """Run the model without its LoRA adapter."""
        try:
            internals.disable_adapters(self, True)
            yield
        finally:
            internals.disable_adapters(self, False)

    def prepared(self) -> AbstractContextManager[None]:
        """Speed up many small passes inside the block, in which no weight may change."""
        return fused.prepared(self.base) if self.features.fused else nullcontext()

    def warn_if_unable_to_stop(self, end: int, tokenizer: PreTrainedTokenizerBase) -> None:
        layer, token = self.base.get_output_embeddings(), tokenizer.decode([end])
        if self.group.is_main and not parts.is_trained(layer) and parts.is_untrained_row(lazy.whole(layer.weight), end):
            log.warning(
                f"warning: this model never learned {token}, and its row is frozen, so it may not learn to stop. "
                "A new adapter trains that row"
            )

    def _logit_settings(self) -> tuple[int | None, float, float | None]:
        """Read from the config how many logits count, their scale, and their soft cap."""

        def stated(*names: str) -> Any:
            return next(filter(None, (getattr(self.config, name, None) for name in names)), None)

        scale = (stated("logit_scale") or 1) / (stated("logits_scaling", "logits_mup_width_multiplier") or 1)
        cap = stated("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
        return stated("unpadded_vocab_size"), scale, cap

    def finish_logits(self, logits: Tensor) -> Tensor:
        """Cut, scale and softcap the logits as the config asks. The start-up check catches any other transform."""
        size, scale, cap = self._logit_settings()
        logits = logits[..., :size] if size else logits
        logits = logits if scale == 1 else logits * scale
        return torch.tanh(logits / cap) * cap if cap else logits

    def _run(self, layout: Layout, device: torch.device, **options: Any) -> ModelOutput:
        """Run the layout's tokens, and any pictures among them. A CUDA graph's step, on the device, has none."""
        forward: Callable[..., ModelOutput] = partial(self._run_tokens, device, **options)
        if not (self.tower and isinstance(layout.ids, np.ndarray)):
            return forward(layout)
        is_cached = any(isinstance(value, Cache) for value in options.values())
        return self.tower.run(forward, layout, device, is_cached)

    def _run_tokens(self, device: torch.device, layout: Layout, whole: bool = False, **options: object) -> ModelOutput:
        """Run the model's body if the chunked head is on, or else the whole model, and return Hugging Face's output."""
        if isinstance(layout.ids, np.ndarray):  # a CUDA graph's ids are on the device, and the model has drawn them
            rows, last = self.config.vocab_size, layout.ids.max()
            require(last < rows, f"token {last} has no row among the {rows:,} of {self.name}")
        inputs = {"input_ids": to_device(layout.ids, device), "use_cache": False, **options}
        if layout.positions is not None:
            inputs |= {"position_ids": to_device(layout.positions, device), "onepan": layout.attention}
        if not self.features.head:
            return self.lm(**inputs)
        if whole and self.compiles_whole and layout.ids.size > 1:  # a single token would need a graph of its own
            from onepan.model.compiling import NO_GRAPH, forward_whole

            with suppress(*NO_GRAPH), self._attention.using(layout.attention):
                return forward_whole(parts.body(self.base), **inputs)
            log.info(f"{self.name} does not compile as one graph, so sampling runs its compiled layers")
            self.compiles_whole = False
        return parts.body(self.base)(**inputs)

    def _run_batch(self, layout: Layout, device: torch.device, **options: Any) -> ModelOutput:
        """Call `_run`, together with the other ranks of any context-parallel group."""
        if not self.context_group:
            return self._run(layout, device, **options)
        from onepan.tree.context_parallel import SharedTree

        tree = SharedTree(layout, self.context_group)
        output = self._run(tree.part, device, **options)
        layers, routers = output.get("hidden_states") or (), output.get("router_logits") or ()
        last, *others = tree.to_owners([output.last_hidden_state, *layers, *routers])
        layers, routers = tuple(x[None] for x in others[: len(layers)]), tuple(others[len(layers) :])
        return MoeModelOutputWithPast(last_hidden_state=last[None], hidden_states=layers, router_logits=routers)

    def _layout(self, batch: Batch, whole: bool = False, shared: bool = True) -> Layout:
        """Lay out the batch. A branch's last tokens predict nothing, so they run only if they would change a result."""
        are_counted = self.top_k > 0 or self._has_dropout  # by the balance loss, or by the random draws
        whole = whole or self._rescales_rope or (self.training and are_counted)
        return batch.layout(self.features.tree, whole, shared)

    def _at_sources(self, output: ModelOutput, layout: Layout) -> Tensor:
        """Select, at the layout's sources, the hidden states if the chunked head is on, or else the logits."""
        return _at(output.last_hidden_state if self.features.head else output.logits, layout.sources)

    def _through_head(self, states: Tensor, score: head.Score, summed: bool) -> Tensor:
        """Apply `score` to the states' logits, and return [states, columns], or the sum as [1, columns]."""
        if not self.features.head:
            with torch.autocast(states.device.type, enabled=False):
                values = head.columns(score(states.float(), slice(0, len(states))))
            return values.sum(0, keepdim=True) if summed else values

        def work(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            if self._logit_settings() == (None, 1, None):
                return head.chunked(hidden, weight, bias, score, summed)
            return head.chunked(hidden, weight, bias, lambda x, at: score(self.finish_logits(x), at), summed)

        return self.base.get_output_embeddings()(states, work)

    def log_probs(self, states: Tensor, targets: Tensor, summed: bool = False) -> Tensor:
        """Run the head on [n, width] states of your own, and give the [n] targets' log-probabilities or their sum."""
        if not self.features.head:
            require(not self._has_unknown_head, f"log_probs cannot repeat what {self.name} does around its head")
            layer = self.base.get_output_embeddings()
            states = self.finish_logits(layer(states.to(layer.weight.dtype)).float())
        values = self._through_head(states, head.LogProbs(targets), summed)
        return values[0, 0] if summed else values[:, 0]

    def __call__(self, *args: Any, **options: Any) -> Any:
        """Call `forward`. A function that it runs may call the model again, which must not repeat an engine's hooks."""
        return self.forward(*args, **options) if self._is_in_call else super().__call__(*args, **options)

    def forward(self, *args: object, method: str | Callable[..., Any] = "scores", **options: object) -> Any:
        """Run a method, or a function of the model. Sharded engines gather the weights around `forward` alone."""
        was_in_call, self._is_in_call = self._is_in_call, True
        try:
            return method(self, *args, **options) if callable(method) else getattr(self, method)(*args, **options)
        finally:
            self._is_in_call = was_in_call

    def _embedding_with(self, embed: Embed, batch: Batch, layout: Layout) -> AbstractContextManager[object]:
        """Pass each branch's input embeddings through `embed` until the block ends."""
        require(not self.context_group, "embed= does not go with `context_parallel`, which splits an example")
        owners = [example for example in batch.examples for _ in example.branches]

        def replace(module: nn.Module, inputs: object, embeddings: Tensor) -> Tensor:
            if torch.is_grad_enabled():  # so that a rank without examples has the same backward pass as the others
                embeddings.requires_grad_()
            if not owners:
                return embeddings
            flat, tokens = embeddings.flatten(0, 1), to_device(np.concatenate(layout.paths), embeddings.device)
            branches = flat.index_select(0, tokens).split([len(path) for path in layout.paths])
            changed = torch.cat([embed(branch, example) for branch, example in zip(branches, owners)])
            return flat.index_copy(0, tokens, changed.to(flat.dtype)).view_as(embeddings)

        return self.base.get_input_embeddings().register_forward_hook(replace)

    def scores(
        self,
        batch: Batch,
        score: head.Score | None = None,
        summed: bool = False,
        hidden: bool = False,
        layers: Sequence[int] = (),
        embed: Embed | None = None,
    ) -> Output:
        """Score the batch's targets. This is what calling the model does, and docs/library.md has the arguments."""
        if self.watches_edits:
            self.notice_edits()
        if batch.targets.is_cpu and not (weight := next(self.parameters())).is_cpu:
            batch = Batch(batch.examples, batch.indices, weight.device)
        layout = self._layout(batch, whole=hidden or bool(embed), shared=not embed)
        device = batch.targets.device
        options = {}
        if self.top_k:  # whatever the config says
            options["output_router_logits"] = self.training
        if layers or (hidden and not self.features.head):
            options["output_hidden_states"] = True
        with self._embedding_with(embed, batch, layout) if embed else nullcontext():
            output = self._run_batch(layout, device, **options)
        states = self._at_sources(output, layout)
        if self.training and self.cost and batch.examples:
            self.flops += self.cost.flops(layout.depths, len(layout.sources))
        values = self._through_head(states, score or head.LogProbs(batch.targets), summed)
        values = values[0] if summed else values
        balance, load = _balance(getattr(output, "router_logits", None) or (), self.top_k, batch, layout)
        last_states = [torch.empty(0, device=device)] * 3
        if hidden:
            last = output.last_hidden_state if self.features.head else output.hidden_states[-1]
            branch_ends = np.array([path[-1] for path in layout.paths[: len(batch.branches)]], np.int64)
            last_branches = np.cumsum([len(example.branches) for example in batch.examples], dtype=np.int64) - 1
            last_states = [_at(last, at).float() for at in (layout.sources, branch_ends, branch_ends[last_branches])]
        return Output(
            score=values[..., 0].clone(),
            aux=values[..., 1:].detach(),
            balance=balance,
            load=load,
            hidden=last_states[0],
            branch_ends=last_states[1],
            example_ends=last_states[2],
            layers=[_at(output.hidden_states[n], layout.sources).float() for n in layers],
            router_loss=self.balance_coef * (balance / max(1, batch.update_size)),
        )

    def logits(self, batch: Batch) -> Callable[[slice], Tensor]:
        """Run the batch as a teacher: return a function that gives the logits of any slice of its targets."""
        layout = self._layout(batch)
        states = self._at_sources(self._run_batch(layout, batch.targets.device), layout)
        if not self.features.head:
            return lambda at: states[at].float()
        weight, bias = self.base.get_output_embeddings()(states, lambda _, weight, bias: (weight, bias))
        return lambda at: self.finish_logits(F.linear(states[at].to(weight.dtype), weight, bias).float())

    def next_logits(self, layout: Layout, device: torch.device, **options: Any) -> tuple[Tensor, ModelOutput]:
        """Return a sampler's logits at the layout's sources, and Hugging Face's output, which may hold a cache."""
        output = self._run(layout, device, **options)
        states = self._at_sources(output, layout)
        if self.features.head:
            return self.finish_logits(self.base.get_output_embeddings()(states).float()), output
        return states.float(), output


def _balance(routers: Sequence[Tensor], k: int, batch: Batch, layout: Layout) -> tuple[Tensor, Tensor]:
    """Return the loss summed over layers and examples, and each expert's token count, [layers, experts].

    For one layer and one example of L tokens, it is the sum over the E experts of
    (picks x E / (L k)) x mean router probability, which is 1 when the load is even. Hugging Face's classes pool the
    tokens of a batch instead, which would make the result depend on how the examples are partitioned.
    """
    device = batch.targets.device
    if not routers:
        return torch.zeros((), device=device), torch.zeros(0, 0, device=device)
    logits = torch.stack([layer.flatten(0, -2) for layer in routers], dim=1).float()  # [tokens, layers, experts]
    picks = torch.zeros_like(logits).scatter_(-1, logits.topk(k).indices, 1.0)
    sizes = np.array([example.n_tokens for example in batch.examples], np.int64)
    lengths, owner = to_device(sizes, device), to_device(np.arange(len(sizes)).repeat(sizes), device)
    indices = to_device(np.concatenate(layout.paths)[: len(owner)], device)

    def per_example(x: Tensor) -> Tensor:
        return x.new_zeros(len(lengths), *x.shape[1:]).index_add(0, owner, x.index_select(0, indices))

    counts, probability = per_example(picks), per_example(logits.softmax(-1))
    losses = (counts * probability).sum((1, 2)) * logits.shape[-1] / (k * lengths**2)
    return losses.sum(), counts.sum(0)


def _at(states: Tensor, indices: np.ndarray) -> Tensor:
    return states.flatten(0, 1).index_select(0, to_device(indices, states.device))


def wrap(
    lm: PreTrainedModel, disable: Collection[str] = (), tokenwise_edits: bool = False, balance_coef: float = 0.0
) -> Model:
    """Wrap a Hugging Face or PEFT causal LM, with every fast path that a check finds exact. It keeps its weights."""
    known = [*Features._fields, "varlen", "graphs"]
    unknown = set(disable) - set(known)
    require(not unknown, f"disable takes {', '.join(known)}, not {', '.join(sorted(unknown))}")
    model = Model(lm, group=Group(0, 1, lm.device))
    model.tokenwise_edits, model.balance_coef, model.watches_edits = tokenwise_edits, balance_coef, True
    model.check_later(lm.dtype, disable)
    model.check()
    require(not model.sees_padding, f"{model.name} is not a causal language model: {check.NOT_CAUSAL}")
    return model
