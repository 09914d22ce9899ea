"""The start-up check: with which of onepan's features does this model still give its own logits?

It runs on a copy that is cut to one layer of each kind and the first rows of the vocabulary, so depth costs nothing.
An edit may depend on the layer or the token. So an edited model runs whole, but its layers of a kind share weights.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from onepan import internals
from onepan.errors import first_line, is_out_of_memory, log
from onepan.group import all_cores
from onepan.model import edits
from onepan.model.head import Head
from onepan.model.patches import Features, lends_weights, without_dropout
from onepan.parts import attention_sizes, blocks, text_blocks, token_tables, towers, window_of
from onepan.tree.batch import Batch
from onepan.tree.example import Example, branch
from onepan.tree.layout import as_tree
from onepan.tree.sdpa import Rules
from onepan.weights import lazy

TOLERANCE = 1e-3  # of the logits' spread; fp32 rounding stays about a hundred times below
CHECKED = ("tree", "head", "fused")
KNOWN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "linear_attention", "conv", "hybrid"}
KNOWN_LAYERS |= {"attention", "mamba", "mlp", "moe"}
VOCABULARY = 512  # rows of the embeddings and the head that are kept
_SWITCH = bool | str | float | None
DIFFERS = "its logits would differ from its own"
NOT_CAUSAL = "its logits depend on the tokens that follow"

HALF_TOLERANCE = 0.03  # of a result's norm; bf16's rounding stays some five times below
VARLEN_WINDOW = 3  # so short that an off-by-one in the window shows


def _kind(block: nn.Module) -> tuple:
    """Return a key that is equal for two layers with the same modules, shapes and settings."""
    described = []
    for name, module in block.named_modules():
        switches = tuple((key, value) for key, value in vars(module).items() if isinstance(value, _SWITCH))
        shapes = tuple(parameter.shape for parameter in module.parameters(recurse=False))
        described.append((name, type(module), switches, shapes))
    return tuple(described)


def _repeats(model: Any) -> dict[nn.Module, nn.Module]:
    """Map each layer that is not the first of its kind to the one that is, also in a tower that pictures go through."""
    stated = getattr(model.config, "layer_types", None) or [None]
    firsts: dict[tuple, nn.Module] = {}
    layers = enumerate(text_blocks(model.base))
    first_of = {block: firsts.setdefault((_kind(block), stated[n % len(stated)]), block) for n, block in layers}
    tower = model.tower.modules if model.tower else ()
    attending = [block for module in tower for block in blocks(module) if "Attention" in str(block)]
    first_of |= {block: firsts.setdefault(_kind(block), block) for block in attending}
    return {block: first for block, first in first_of.items() if first is not block}


def _skip(outputs: list[Any], *args: Any, **options: Any) -> Any:
    """Pass the hidden states through unchanged, in the form that a layer of this kind last returned."""
    hidden = args[0] if args else options["hidden_states"]
    return hidden if isinstance(outputs[-1], Tensor) else (hidden, *outputs[-1][1:])


def _in_fp32(parameter: Tensor, rows: int | None = None) -> nn.Parameter:
    """Return the parameter, or its first `rows`, in fp32. Half precision would hide a small error in noise."""
    shape = parameter.shape if rows is None else torch.Size([min(rows, len(parameter)), *parameter.shape[1:]])
    values = lazy.part(parameter, slice(shape.numel())).view(shape).cpu()
    return nn.Parameter(values.float() if values.is_floating_point() else values, requires_grad=False)


def _copy(model: Any, copies: dict[int, Any]) -> Any:
    """Copy the model to the CPU in fp32, without idle towers. `copies` maps ids of its parts to replacements."""
    used = model.tower.modules if model.tower else ()
    idle = [module for module in map(model.base.get_submodule, towers(model.base)) if module not in used]
    in_towers = {parameter for module in idle for parameter in module.parameters()}
    for parameter in model.parameters():
        if id(parameter) not in copies:
            copies[id(parameter)] = nn.Parameter(torch.empty(0)) if parameter in in_towers else _in_fp32(parameter)
    return copy.deepcopy(model, copies).cpu().eval()


def _cut(model: Any) -> Any:
    """Copy the model in fp32, cut to one layer of each kind and the first rows of the vocabulary."""
    repeats = _repeats(model)
    skipped = {parameter for block in repeats for parameter in block.parameters()}
    skipped -= {parameter for block in repeats.values() for parameter in block.parameters()}
    copies: dict[int, Any] = {id(p): nn.Parameter(torch.empty(0)) for p in skipped}
    ends = list(token_tables(model.base).values())
    if all(isinstance(end, nn.Embedding | Head) for end in ends):
        copies |= {id(p): _in_fp32(p, VOCABULARY) for end in ends for p in end.parameters()}
    small = _copy(model, copies)
    for end in map(copies.get, map(id, ends)):
        if isinstance(end, nn.Embedding):
            end.padding_idx = None
            end.register_forward_pre_hook(lambda table, args: args[0] % len(table.weight))  # a picture's markers
    for block, first in repeats.items():
        outputs: list[Any] = []
        copies[id(first)].register_forward_hook(lambda _, __, output, seen=outputs: seen.append(output))
        copies[id(block)].forward = partial(_skip, outputs)
    return small


def _uncut(model: Any) -> Any:
    """Copy the model in fp32 with every layer. A layer with lazy weights shares those of the first of its kind."""
    copies: dict[int, Any] = {}
    for block, first in _repeats(model).items():
        for own, lent in zip(block.parameters(), first.parameters()):
            if id(lent) not in copies:
                copies[id(lent)] = _in_fp32(lent)
            if isinstance(own, lazy.LazyParameter):
                copies[id(own)] = copies[id(lent)]
    return _copy(model, copies)


@contextmanager
def _without_zeros(*modules: nn.Module) -> Iterator[None]:
    """Fill all-zero parameters with noise for a while, since zeros would hide what a module does once trained."""
    zeros = [p.data for module in modules for p in module.parameters() if p.is_floating_point() and not p.any()]
    try:
        for values in zeros:
            values.copy_(0.1 * torch.randn(values.shape, generator=torch.Generator().manual_seed(0)))
        yield
    finally:
        for values in zeros:
            values.zero_()


def _batch(vocab_size: int, is_recurrent: bool, picture: np.ndarray | None) -> Batch:
    """Build a test batch of branches that fork, nest and share nothing. The fourth is a prefix of the first."""
    a, b, c = np.random.RandomState(0).randint(0, vocab_size, (3, 10))
    rows = [a, np.concatenate([a[:7], b[:3]]), np.concatenate([a[:2], b[2:]]), a[:5], c]
    if is_recurrent:  # its state is forked only after a long prefix
        rows += [np.concatenate([*[b] * 4, end[:3]]) for end in (a, c)]
    if picture is not None:
        rows.append(np.concatenate([a[:3], picture, b]))
    return Batch.of([Example.of(*rows)])


def _reason(error: Exception) -> str:
    if is_out_of_memory(error):  # that says nothing about the model
        raise error
    return first_line(error)


def _gap(ours: Tensor, hf_logp: Tensor) -> float:
    return float(((ours - hf_logp).std(-1) / hf_logp.std(-1).clamp(min=1e-6)).max())


def _logp(model: Any, on: Sequence[str], batch: Batch) -> Tensor:
    """Compute the batch's log-probabilities with only these features on, and the same random draws each time."""
    model.use(Features(**dict.fromkeys(on, True)))
    with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(model.training):
        torch.default_generator.manual_seed(0)
        return model.logits(batch)(slice(None)).detach().log_softmax(-1)


def _compare(model: Any, names: list[str], batch: Batch) -> dict[str, str]:
    """Try all features at once. If that fails, add one at a time, and keep those that do no harm."""
    try:
        hf, start = _logp(model, [], batch), _logp(model, [], Batch.of([Example.of(batch.branches[3].ids)]))
    except Exception as error:  # such as kernels that need a GPU
        return dict.fromkeys(names, _reason(error))
    before = sum(len(one.ids) - 1 for one in batch.branches[:3])
    followed, padded = hf[: len(start)], hf[before : before + len(start)]
    found: dict[str, str] = {}
    if not model.training and max(_gap(start, followed), _gap(start, padded)) > TOLERANCE:  # training may add noise
        found["tree"] = NOT_CAUSAL
        names = [name for name in names if name != "tree"]

    def problem(on: list[str]) -> str | None:
        try:
            gap = _gap(_logp(model, on, batch), hf)
        except Exception as error:  # unknown model code can fail in any way, and its own forward still works
            return _reason(error)
        return None if gap <= TOLERANCE else f"{DIFFERS} by {gap:.1e}"

    working: list[str] = []
    for name in names if problem(names) else ():
        if reason := problem([*working, name]):
            found[name] = reason
        else:
            working.append(name)
    return found


def _trial(model: Any, known: Mapping[str, str], picture: np.ndarray | None) -> dict[str, str]:
    """Map each feature that would not be exact to the reason, those `known` included. `model` must be a copy."""
    lm, config, found = model.base, model.config, dict(known)
    attends = getattr(config, "num_attention_heads", 0) or not model.is_recurrent
    if kinds := set(getattr(config, "layer_types", None) or ()) - KNOWN_LAYERS:
        found["tree"] = f"it has {', '.join(sorted(kinds))} layers"
    if attends and not internals.takes_attention(lm):
        found.setdefault("tree", "its attention cannot be replaced")
    if not lends_weights(lm.get_output_embeddings()):
        found["head"] = "its head is not a plain linear layer"
    for holder in (config, *lm.modules()):  # the probe is too short to reach a real window
        for name in ("attention_chunk_size", "floor_scale", *(["sliding_window"] if holder is config else [])):
            if getattr(holder, name, None):
                setattr(holder, name, 4)
    batch = _batch(min(config.vocab_size, VOCABULARY), model.is_recurrent, picture)
    with all_cores() if torch.cuda.is_available() else nullcontext():
        return found | _compare(model, [name for name in CHECKED if name not in found], batch)


def unsupported(model: Any, extras: Sequence[nn.Module]) -> dict[str, str]:
    """Map each feature that would change the results of this Model to the reason. Its hooks may use the `extras`."""
    small = _uncut(model) if model.edits else _cut(model)
    picture = small.tower.use_probe() if small.tower else None
    if not model.edits:
        return _trial(small, {}, picture)
    bypassed = edits.bypassed(model.base, model.edits, model.tokenwise_edits)
    without_dropout(small)
    with _without_zeros(small, *extras):
        found = _trial(small, bypassed, picture)
        found = _trial(small.train(), found, picture)
    since = f", since {edits.described(model.edits)}"
    return {name: reason + since * (reason != bypassed.get(name)) for name, reason in found.items()}


def _varlen_and_sdpa(
    sizes: tuple[int, int, int], window: int | None, device: torch.device, dtype: torch.dtype
) -> tuple[list[Tensor], list[Tensor]]:
    """Compute each one's output and q, k, v gradients, for branches that fork, nest, stand apart and span tiles."""
    heads, key_heads, width = sizes
    a, b, c = np.random.RandomState(0).randint(0, 1000, (3, 300))
    rows = [a, np.concatenate([a[:170], b[:3]]), np.concatenate([a[:2], b[2:20]]), a[:5], c[:9], b[:1]]
    layout, random = as_tree([branch(row) for row in rows]), torch.Generator().manual_seed(0)
    drawn = [torch.randn(1, n, layout.ids.size, width, generator=random) for n in (heads, key_heads, key_heads, heads)]

    def results(dtype: torch.dtype, varlen: bool) -> list[Tensor]:
        assert layout.attention
        q, k, v, upstream = (x.to(device, dtype, copy=True).requires_grad_() for x in drawn)
        output = layout.attention(q, k, v, Rules(None, 0.0, window, None, varlen))
        return [x.float() for x in (output.detach(), *torch.autograd.grad(output, (q, k, v), upstream.transpose(1, 2)))]

    return results(dtype, varlen=True), results(torch.float32, varlen=False)


def difference(results: Callable[[], tuple[Sequence[Tensor], Sequence[Tensor]]]) -> str | None:
    """Return why a fast path cannot be used: `results` fails, or its tensors differ from those of the plain way."""
    try:
        found, expected = results()
    except Exception as error:  # such as on an old GPU, or in a torch without the kernel
        return _reason(error)
    gap = float(torch.stack([(ours - plain).norm() / plain.norm() for ours, plain in zip(found, expected)]).max())
    return None if gap <= HALF_TOLERANCE else f"its results would differ by {gap:.1e}"


@torch.enable_grad()
def varlen_unsupported(config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why varlen attention would differ from SDPA, forward or backward, for these heads on this device."""
    layers = enumerate(attention_sizes(config))
    cases = {(sizes, window_of(config, n) and VARLEN_WINDOW) for n, sizes in layers if sizes[0]}
    return next(filter(None, (difference(partial(_varlen_and_sdpa, *case, device, dtype)) for case in cases)), None)


def try_fa3(config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> None:
    """Switch the whole process to flash attention 3, if it is installed and passes the check. It has no dropout."""
    if not find_spec("flash_attn_interface"):
        return
    try:
        torch.nn.attention.activate_flash_attention_impl("FA3")
        reason = varlen_unsupported(config, device, dtype)
    except Exception as error:  # such as from a build for another torch
        reason = _reason(error)
    if reason:
        torch.nn.attention.restore_flash_attention_impl(False)
        log.warning(f"attention runs without flash attention 3: {reason}")
