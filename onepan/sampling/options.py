"""A sampler's requests, options and results, and how it draws a token."""

import math
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from onepan.errors import require, require_within
from onepan.group import to_device

T = TypeVar("T")

BOUNDS: dict[str, dict[str, float]] = {
    "max_new_tokens": {"at_least": 1},
    "sample_batch": {"at_least": 1},
    "temperature": {"at_least": 0},
    "top_k": {"at_least": 0},
    "top_p": {"above": 0, "at_most": 1},
    "repetition_penalty": {"above": 0},
    "cache_gib": {"above": 0},
}


class Request(NamedTuple):
    prompt: list[int]
    key: Sequence[int]  # the sample's randomness follows from this alone
    max_new_tokens: int | None = None  # fewer than the sampler's own limit


class Sample(NamedTuple):
    ids: list[int]  # with the stop token, if one came
    logp: list[float]  # of each id, under the policy
    finished: bool  # False: cut off at the limit
    entropy: float = 0.0  # of the policy, summed over the ids; only `with_entropy`

    def text(self, tokenizer: PreTrainedTokenizerBase) -> str:
        """Decode the sample with its special tokens, except the stop token, BOS, EOS and padding."""
        written = self.ids[:-1] if self.finished else self.ids
        silent = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        before = tokenizer.encode("a", add_special_tokens=False)  # SentencePiece drops the space at a text's start
        text = tokenizer.decode(before + [token for token in written if token not in silent])
        return str(text[len(tokenizer.decode(before)) :])


class EndedByString(Sample):
    """A sample whose last token completes a stop string, and so belongs to the text."""

    def text(self, tokenizer: PreTrainedTokenizerBase) -> str:
        return Sample(self.ids, self.logp, finished=False).text(tokenizer)


# Work of several turns. It yields a Request and gets its Sample, or yields a Future and gets that back once it is done.
# Other jobs go on meanwhile.
Job = Generator[Request | Future[Any], Any, T]


def ask_once(request: Request) -> Job[Sample]:
    return (yield request)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The sampling settings. Only these apply: a checkpoint's generation config is ignored."""

    stop: Sequence[int]
    max_new_tokens: int = 256
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    suppress: Sequence[int] = ()
    sample_batch: int = 128  # rows decoded together
    with_entropy: bool = False
    stop_strings: Sequence[str] = ()
    cache_gib: float | None = None  # by default, most of the free memory

    def __post_init__(self) -> None:
        for name, bounds in BOUNDS.items():
            if (value := getattr(self, name)) is not None:
                require_within(f"`{name}`", value, **bounds)
        require(all(self.stop_strings), "`stop_strings`: one of them is empty")

    def limit(self, request: Request, context: float) -> int:
        """Return the most new tokens that a request can get."""
        length = len(request.prompt)
        require(0 < length < context, f"a prompt is empty, or fills the model's context of {context}")
        return int(min(self.max_new_tokens, request.max_new_tokens or math.inf, context - length))

    def shaped(self, logits: Tensor) -> Tensor:
        """Apply temperature and suppression, which define the policy's logits. Top-k and top-p only guide the draw."""
        if self.suppress:
            logits = logits.index_fill(-1, to_device(self.suppress, logits.device), -math.inf)
        return logits if self.temperature in (0, 1) else logits / self.temperature

    def draw(self, logits: Tensor, randoms: Sequence[np.random.Generator]) -> Tensor:
        """Draw one token a row by the Gumbel-max trick: first a block of the vocabulary, then a token in it.

        That needs few random numbers. Unlike a search in cumulative sums, it is seldom swayed by rounding.
        """
        if not self.temperature:
            return logits.argmax(-1)
        if self.top_k:
            floor = logits.topk(min(self.top_k, logits.shape[1])).values[:, -1:]
            logits = logits.masked_fill(logits < floor, -math.inf)
        if self.top_p < 1:
            # A GPU would sooner sort everything than wait for the host.
            width = 64 if logits.is_cpu else logits.shape[1]
            logits = logits.masked_fill(logits < _nucleus_floor(logits, self.top_p, width), -math.inf)
        side = math.isqrt(logits.shape[1] - 1) + 1
        square = F.pad(logits, (0, side * side - logits.shape[1]), value=-math.inf).view(-1, side, side)
        noise = to_device(np.stack([random.gumbel(size=(2, side)) for random in randoms]), logits.device)
        block = (square.logsumexp(-1) + noise[:, 0]).argmax(-1)
        return block * side + (square[torch.arange(len(block), device=block.device), block] + noise[:, 1]).argmax(-1)


def _nucleus_floor(logits: Tensor, top_p: float, width: int) -> Tensor:
    """Find the lowest logit of the smallest set with mass `top_p`, which is nearly always among the top `width`."""
    top = logits.topk(min(width, logits.shape[1])).values
    short = ((top - logits.logsumexp(-1, keepdim=True)).exp().cumsum(-1) < top_p).sum(-1, keepdim=True)
    floor, beyond = top.gather(-1, short.clamp(max=top.shape[1] - 1)), short[:, 0] == width
    if width < logits.shape[1] and beyond.any():
        floor[beyond] = _nucleus_floor(logits[beyond], top_p, 16 * width)
    return floor
