"""Generating with a semi-autoregressive model: batches, the cache, and which of a chunk's tokens to keep."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from common.console import say
from common.flags import flag
from data_tools.chat.encoder import Encoder
from data_tools.chat.flags import ChatFlags
from data_tools.rows.row import Row
from data_tools.sets.chunks import Chunk, Chunker
from onepan.errors import require
from onepan.model.head import log_prob
from onepan.model.model import Model
from onepan.sampling.cache import PagedCache
from onepan.sampling.options import Options
from onepan.tree.example import Example
from onepan.tree.layout import Layout


@dataclass(kw_only=True)
class ChunkWriterFlags(ChatFlags):
    prompt: list[str] = flag([])
    """Do not train; answer these with the export in --model."""
    generate: bool = False
    """Do not train; answer the prompts in --data."""
    confidence: float = flag(0.0, at_least=0, at_most=1, may_change=True)
    """Keep a chunk's later tokens only while their probability is above this."""
    passes: int = flag(1, at_least=1, may_change=True)
    """Run the decoder up to this many times on a chunk, each time for the slots that it was unsure of."""
    temperature: float = flag(0.0, at_least=0, may_change=True)
    """0 is greedy. Evaluation always is."""
    top_p: float = flag(1.0, above=0, at_most=1, may_change=True)
    max_new_tokens: int = flag(256, at_least=1, may_change=True)
    sample_batch: int = flag(128, at_least=1, may_change=True)


class ChunkModel(Protocol):
    backbone: Model

    def context(self, layout: Layout, chunker: Chunker) -> Tensor:
        """[sources, window, ...] what the decoder reads of the latest positions."""

    def length_logits(self, context: Tensor) -> Tensor: ...

    def slots(self, context: Tensor, lengths: np.ndarray, known: np.ndarray) -> Tensor:
        """[tokens, width] for the backbone's head."""


@dataclass
class ChunkWriter:
    """A round is a length, up to `passes` of the decoder for the tokens, and one cached step of the backbone."""

    model: ChunkModel
    chunker: Chunker
    options: Options
    confidence: float = 0.0
    passes: int = 1
    seed: int = 0

    @classmethod
    def of(cls, model: ChunkModel, chunker: Chunker, cfg: ChunkWriterFlags) -> "ChunkWriter":
        options = Options(
            stop=list(chunker.stop),
            max_new_tokens=cfg.max_new_tokens,
            temperature=cfg.temperature,
            top_p=cfg.top_p,
            sample_batch=cfg.sample_batch,
        )
        return cls(model, chunker, options, cfg.confidence, cfg.passes, cfg.seed)

    def _next_chunks(self, context: Tensor, randoms: Sequence[np.random.Generator]) -> list[list[int]]:
        """A pass settles the first open slot, and those after it for as long as their tokens are sure."""
        options, head = self.options, self.model.backbone.base.get_output_embeddings()
        lengths = 1 + options.draw(options.shaped(self.model.length_logits(context)), randoms).cpu().numpy()
        is_slot = np.arange(self.chunker.limit) < lengths[:, None]
        tokens = np.full(is_slot.shape, -1)
        for _ in range(self.passes):
            is_open = is_slot & (tokens < 0)
            rows = np.flatnonzero(is_open.any(1))
            if not len(rows):
                break
            hidden = self.model.slots(context[rows], lengths[rows], tokens[rows])
            logits = head(hidden[is_open[rows][is_slot[rows]]]).float()
            drawn = options.draw(options.shaped(logits), [randoms[row] for row in is_open.nonzero()[0]])
            is_unsure = np.zeros_like(is_open)
            if self.confidence:
                is_unsure[is_open] = (log_prob(logits, drawn).exp() <= self.confidence).tolist()
            is_unsure &= is_open.cumsum(1) > 1
            is_settled = is_open & (is_unsure.cumsum(1) == 0)
            tokens[is_settled] = drawn.cpu().numpy()[is_settled[is_open]]
        return [row[row >= 0].tolist() for row in tokens]

    def _write_together(self, prompts: Sequence[Sequence[int]], first: int) -> list[list[Chunk]]:
        options, backbone, chunker = self.options, self.model.backbone, self.chunker.fresh()
        answers: list[list[Chunk]] = [[] for _ in prompts]
        randoms = [np.random.default_rng([self.seed, first + n]) for n in range(len(prompts))]
        room = [min(options.max_new_tokens, backbone.config.max_position_embeddings - len(ids)) for ids in prompts]
        cache = PagedCache(lambda layout: self.model.context(layout, chunker), backbone.base.device)
        rows = [cache.add(chunker.prompt(ids)) for ids in prompts]
        context = cache.advance(rows)
        active = list(range(len(prompts)))
        while True:
            for n, tokens in zip(active, self._next_chunks(context, [randoms[n] for n in active])):
                ends = [k + 1 for k, token in enumerate(tokens) if token in options.stop]
                chunk = tuple(tokens[: min([room[n], *ends])])
                answers[n].append(chunk)
                room[n] = 0 if chunk[-1] in options.stop else room[n] - len(chunk)
                if room[n] > 0:
                    cache.append(rows[n], chunker.number(chunk))
                else:
                    cache.drop(rows[n])
            keep = [k for k, n in enumerate(active) if room[n] > 0]
            if not keep:
                return answers
            active = [active[k] for k in keep]
            newest = cache.advance([rows[n] for n in active])
            context = torch.cat([context[keep, 1:], newest[:, -1:]], dim=1)

    @torch.no_grad()
    def write(self, prompts: Sequence[Sequence[int]]) -> list[list[Chunk]]:
        """Each answer's chunks."""
        size = self.options.sample_batch
        batches = (self._write_together(prompts[start : start + size], start) for start in range(0, len(prompts), size))
        return [answer for batch in batches for answer in batch]

    def exact_matches(self, examples: Sequence[Example]) -> int:
        """How many of the examples' last answers are written token for token, greedily."""
        prompts, references = [], []
        for example in examples:
            ids, is_target = example.branches[-1]
            start = np.flatnonzero(~is_target)[-1] + 1
            prompts.append(ids[:start].tolist())
            references.append(ids[start:].tolist())
        longest = max(map(len, references), default=1)  # an answer that has outgrown its reference is wrong already
        greedy = replace(self, options=replace(self.options, temperature=0, max_new_tokens=longest))
        return sum([*itertools.chain(*chunks)] == ids for chunks, ids in zip(greedy.write(prompts), references))

    def print_answers(self, encoder: Encoder, cfg: ChunkWriterFlags) -> None:
        """To each --prompt as text, or to the rows of --data as JSON lines."""
        from data_tools.sets.problems import PromptData  # its libraries are not among those of gpu_check.sh

        longest = encoder.max_length - 1
        problems = [] if cfg.prompt else PromptData.read(cfg.data, encoder, longest, cfg.prompt_column)
        prompts = [problem.ids.tolist() for problem in problems]
        prompts += [encoder.prompt(encoder.question(Row("--prompt", text))) for text in cfg.prompt]
        require(max(map(len, prompts)) <= longest, "--prompt fills the model's context")
        tokenizer = encoder.tokenizer
        silent = {*self.chunker.stop, tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        for n, chunks in enumerate(self.write(prompts)):
            text = tokenizer.decode([token for chunk in chunks for token in chunk if token not in silent])
            say(text if cfg.prompt else json.dumps({"prompt": problems[n].prompt, "completion": text}))
