"""Semi-autoregressive training: a model that reads and writes a chunk of 1 to K tokens per step, not one token.

Text is cut into chunks, and a Hugging Face decoder, the backbone, runs on one vector per chunk. From its state, a
length head predicts how long the next chunk is, and a small decoder predicts that chunk's tokens, one in each of its
slots. The decoder is non-autoregressive (NAT): it fills all slots in one pass.

    chunks      [The cat]  [sat on the]
                    |           |
    encoder      vector      vector
                    |           |
    backbone      state ----> state ---> length head
    (causal)                    |             |
                                +-- length 2 -+
                                |
                           +----+----+
    decoder              slot 0    slot 1
                           |         |
    backbone's head      [warm      mat]   the next chunk

    length_loss = mean over chunks of -log p(length | state)
    nat_loss    = mean over tokens of -log p(token | state, length, slot)
    loss        = length_loss + nat_loss, on answers only

Slots are drawn independently, so a chunk can mix two continuations. Against that, --confidence keeps a chunk's tokens
only up to the first unsure one, and --passes runs the decoder again on the rest. --cut-rate and --reveal-rate train
for these two. Nothing checks a chunk, so for open text use drafter.py. The architecture is our own, and
docs/seminat.md has results. It reads the rows that sft.py reads.

    torchrun --nproc-per-node 8 recipes/seminat_fsdp.py --model allenai/OLMo-2-0425-1B --chat-template chatml \\
        --data chats.jsonl --out runs/seminat
    python recipes/seminat_fsdp.py --model runs/seminat --prompt "Name three colours."
"""

import itertools
import json
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from common import (
    Batch,
    Engine,
    Example,
    Metrics,
    Model,
    Run,
    Source,
    decay_groups,
    flag,
    join,
    launch,
    log_prob,
    require,
    say,
)
from data_tools import ChatData, ChatFlags, Encoder, Row
from onepan import rounded
from onepan.sampling.cache import PagedCache
from onepan.sampling.options import Options
from onepan.tree.layout import Layout
from onepan.weights.vocab import token_bytes

BACKBONES = ("olmo2", "llama", "qwen2", "qwen3")
LATEST_STATES = 8  # how many backbone states the decoder's attention sees
COPY_SCALE = 10  # an inverse temperature, for cosine similarities that lie between -1 and 1


# ---- Flags ----


@dataclass(kw_only=True)
class Config(ChatFlags):
    data: list[str] = flag([], may_change=True)  # a resume compares the content instead
    out: str = ""
    engine: Literal["ddp", "fsdp", "zero1", "zero2", "zero3"] = "fsdp"
    grad_accum: int = 1
    batch_size: int = 8
    lr: float = 1e-4

    # The model's shape. An export brings its own, which these flags may only repeat.
    chunk_size_limit: int | None = flag(None, at_least=1, at_most=64)
    """K, the most tokens in a chunk. 4 for a new model; an export brings its own, as for the next three."""
    chunking: Literal["words", "fixed"] | None = None
    """words (for a new model) fills a chunk with whole words; fixed cuts every K tokens."""
    decoder_layers: int | None = flag(None, at_least=1, at_most=64)
    """2 for a new model."""
    decoder_window: int | None = flag(None, at_least=LATEST_STATES)
    """How many positions back the decoder can copy from. 64 for a new model."""
    decoder: Literal["mlp", "attention"] | None = None
    """Only a stored run or export can have mlp, whose slots see neither each other nor earlier states."""
    chunk_prompts: bool | None = None
    """Only a stored run or export can read its prompts in chunks."""

    # Training
    cut_rate: float | None = flag(None, at_least=0, at_most=1)
    """How often a chunk is cut short before one of its later tokens, as --confidence will cut it. 0.15 by default."""
    reveal_rate: float | None = flag(None, at_least=0, at_most=1)
    """The share of chunks of which the decoder is told the first tokens, as in its later --passes. 0.5 by default."""
    fresh_weights: bool = False
    """Take only the architecture and tokenizer of --model."""
    new_parts_lr: float | None = flag(None, at_least=0)
    """Peak learning rate of the encoder, length head and decoder; --lr by default."""

    # Decoding
    prompt: list[str] = flag([])
    """Do not train; answer these with the export in --model."""
    generate: bool = False
    """Do not train; answer the prompts in --data."""
    confidence: float | None = flag(None, at_least=0, at_most=1, may_change=True)
    """Keep a chunk's later tokens only while their probability is above this. 0.9 by default."""
    passes: int | None = flag(None, at_least=1, may_change=True)
    """The most runs of the decoder on a chunk, each for the slots that it was unsure of. K by default."""
    temperature: float = flag(0.0, at_least=0, may_change=True)
    """0 is greedy. Evaluation always is."""
    top_p: float = flag(1.0, above=0, at_most=1, may_change=True)
    """Draw from the likeliest tokens that together have this probability."""
    max_new_tokens: int = flag(256, at_least=1, may_change=True)
    """The most tokens in an answer."""
    sample_batch: int = flag(128, at_least=1, may_change=True)
    """Prompts decoded together."""

    # Only so that command lines of the earlier, published seminat_fsdp.py still work: see the end of this file.
    use_lora: bool = False
    """The same as --lora-r 16."""
    save_name: str = flag("", may_change=True)
    """A subfolder of --out."""
    data_type: str = flag("", may_change=True)
    """Has no effect."""
    data_processess_num: int = flag(0, may_change=True)
    """Has no effect."""

    def __post_init__(self) -> None:
        require(self.out or self.prompt or self.generate, "--out is needed to train")
        self.data = self.data or self.prompt  # Flags wants some --data, which --prompt never opens
        apply_published_flags(self)
        super().__post_init__()
        require(not self.new_parts_lr or self.lr, "--new-parts-lr needs an --lr above 0")
        require(not (self.fresh_weights and self.lora_r), "LoRA on --fresh-weights would leave the backbone random")


# ---- Chunking ----

Tokens = tuple[int, ...]
NO_TOKEN = -1  # pads a chunk to K slots


class Chunk(NamedTuple):
    """One position of the backbone. Unless training cuts or reveals it, all its tokens are kept and none is known."""

    tokens: Tokens  # the decoder's targets
    n_kept: int  # the backbone reads only so many of them, and the next chunk starts after those
    n_known: int  # the decoder is told so many of them


def whole(tokens: Tokens) -> Chunk:
    return Chunk(tokens, n_kept=len(tokens), n_known=0)


def revealed(tokens: Tokens) -> Chunk:
    """Make a chunk in which each slot is told all the tokens before it."""
    return Chunk(tokens, n_kept=len(tokens), n_known=len(tokens) - 1)


class Chunker:
    """Cuts tokens into chunks, and gives each distinct chunk an id.

    An Example of chunk ids is like one of token ids, so the engine batches it and shares its prefixes as usual.
    The model looks the tokens up again here.
    """

    def __init__(self, limit: int, starts_word: np.ndarray, stop: Sequence[int], chunk_prompts: bool = False) -> None:
        self.limit = limit  # K
        self.starts_word = starts_word  # [vocabulary] whether a token starts a word
        self.stop = stop  # the tokens that end an answer
        self.chunk_prompts = chunk_prompts  # or else a prompt is read token by token, as the backbone is used to
        self.chunks: list[Chunk] = []  # by id
        self.ids: dict[Chunk, int] = {}
        self.id_of(whole((0,)))  # a rank without examples runs id 0, so it must exist

    def fresh(self) -> "Chunker":
        """Return a copy that has seen no chunks. Ids only have to hold within one update."""
        return Chunker(self.limit, self.starts_word, self.stop, self.chunk_prompts)

    def id_of(self, chunk: Chunk) -> int:
        if chunk not in self.ids:
            self.ids[chunk] = len(self.chunks)
            self.chunks.append(chunk)
        return self.ids[chunk]

    def chunk_end(self, tokens: list[int], start: int) -> int:
        """Find where the chunk from `start` ends: after a stop token, or else after as many whole words as fit."""
        furthest = min(start + self.limit, len(tokens))
        ends = range(start + 1, furthest + 1)
        for end in ends:
            if tokens[end - 1] in self.stop:
                return end
        for end in reversed(ends):
            if end == len(tokens) or self.starts_word[tokens[end]]:
                return end
        return furthest  # a word of more than K tokens is split

    def split(self, tokens: list[int], make_chunk: Callable[[Tokens], Chunk] = whole) -> list[int]:
        """Cut tokens into chunks, and return their ids."""
        chunk_ids = []
        start = 0
        while start < len(tokens):
            end = self.chunk_end(tokens, start)
            chunk = make_chunk(tuple(tokens[start:end]))
            chunk_ids.append(self.id_of(chunk))
            start += chunk.n_kept
        return chunk_ids

    def split_prompt(self, tokens: Sequence[int]) -> list[int]:
        if self.chunk_prompts:
            return self.split(list(tokens))
        return [self.id_of(whole((token,))) for token in tokens]

    def example(self, row: Example, make_chunk: Callable[[Tokens], Chunk] = whole) -> Example:
        """Turn an example of tokens into one of chunks. No chunk holds both prompt and answer."""
        branches = []
        for tokens, is_target in row.branches:
            chunk_ids: list[int] = []
            is_target_chunk: list[bool] = []
            boundaries = np.flatnonzero(np.diff(is_target)) + 1
            for index, part in enumerate(np.split(tokens, boundaries)):
                is_answer = index % 2 == 1  # they take turns, and a branch's first token is never a target
                part_ids = self.split(part.tolist(), make_chunk) if is_answer else self.split_prompt(part.tolist())
                chunk_ids += part_ids
                is_target_chunk += [is_answer] * len(part_ids)
            branches.append((chunk_ids, is_target_chunk))
        return row.with_branches(branches)

    def n_target_tokens(self, examples: Sequence[Example]) -> int:
        """Count the tokens that the decoder predicts in these examples of chunks."""
        count = 0
        for example in examples:
            for chunk_ids, is_target in example.branches:
                count += sum(len(chunk.tokens) for chunk in self.look_up(chunk_ids[is_target]))
        return count

    def look_up(self, chunk_ids: np.ndarray) -> list[Chunk]:
        return [self.chunks[chunk_id] for chunk_id in chunk_ids.flat]

    def padded(self, chunks: Sequence[Tokens]) -> np.ndarray:
        """Stack the tokens of several chunks as [chunks, K], with NO_TOKEN on the right."""
        rows = [tokens + (NO_TOKEN,) * (self.limit - len(tokens)) for tokens in chunks]
        return np.array(rows, np.int64).reshape(-1, self.limit)


def cut_at_random(
    row: Example, chunker: Chunker, random: np.random.Generator, cut_rate: float, reveal_rate: float
) -> Example:
    """Chunk a training example, and imitate decoding: cut some chunks short, and reveal the start of some."""
    # Each row has its own rate, with a mean of --cut-rate, so that some are written nearly token by token.
    rate = random.random() ** (1 / cut_rate - 1) if cut_rate else 0

    def make_chunk(tokens: Tokens) -> Chunk:
        length = len(tokens)
        is_cut = random.random(length - 1) < rate  # after each token but the last
        n_kept = 1 + int(is_cut.argmax()) if is_cut.any() else length
        is_revealed = length > 1 and random.random() < reveal_rate
        n_known = int(random.integers(1, length)) if is_revealed else 0
        return Chunk(tokens, n_kept, n_known)

    return chunker.example(row, make_chunk)


# ---- The stored shape ----

SHAPE_FILE = "seminat_config.json"
SHAPE_FORMAT = 2
ABSENT_IN_FORMAT_1: dict[str, Any] = {"decoder": "mlp", "chunk_prompts": True}


@dataclass(frozen=True)
class Shape:
    """The flags that a trained model depends on, with a new model's defaults. Exports and checkpoints store them."""

    chunk_size_limit: int = 4
    chunking: str = "words"
    decoder_layers: int = 2
    decoder: str = "attention"
    decoder_window: int = 64
    chunk_prompts: bool = False

    def stored(self) -> bytes:
        return (json.dumps({"format": SHAPE_FORMAT, **asdict(self)}, indent=2) + "\n").encode()

    def chunker(self, tokenizer: PreTrainedTokenizerBase, stop: Sequence[int]) -> Chunker:
        is_fixed = self.chunking == "fixed"  # every token counts as a word
        starts_word = np.array([is_fixed or text[:1].isspace() for text in token_bytes(tokenizer)])
        return Chunker(self.chunk_size_limit, starts_word, stop, self.chunk_prompts)


def typed_flags(cfg: Config, names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in asdict(cfg).items() if name in names and value is not None}


def shape_of(source: Source, cfg: Config) -> Shape:
    """Read the shape of an export or of the run that is resumed, or take that of a new model from the flags."""
    kind = source.config.model_type
    require(kind in BACKBONES, f"{source.name} is a {kind} model; the backbone must be one of {', '.join(BACKBONES)}")
    source.is_a_backbone = True  # or Model.load would refuse an export, which is no ordinary language model
    typed = typed_flags(cfg, asdict(Shape()))
    saved = Path(cfg.out).glob("checkpoint-*") if source.resumes else ()
    checkpoints = [one for one in saved if (one / "state.json").exists()]
    folder = next((one for one in (Path(source.name), *checkpoints) if (one / SHAPE_FILE).exists()), None)
    if folder is None and checkpoints:  # those of format 1 have no shape
        return Shape(**ABSENT_IN_FORMAT_1 | typed)
    if folder is None:
        require(cfg.decoder != "mlp" and not cfg.chunk_prompts, "a new model has no --decoder mlp or --chunk-prompts")
        return Shape(**typed)
    with source.loading(SHAPE_FILE):
        stored = json.loads((folder / SHAPE_FILE).read_bytes())
        require(stored.pop("format") <= SHAPE_FORMAT, f"{folder / SHAPE_FILE} was written by a newer onepan")
        shape = Shape(**ABSENT_IN_FORMAT_1 | stored)
    for name, value in typed.items():
        made_with = getattr(shape, name)
        option = "--" + name.replace("_", "-")
        require(value == made_with, f"{option} is {value}, but {folder} was made with {made_with}")
    return shape


@dataclass(frozen=True)
class Settings:
    """How chunks are decoded, and how training imitates that. The flags of these names override them."""

    confidence: float
    passes: int
    cut_rate: float
    reveal_rate: float


def settings_of(shape: Shape, cfg: Config) -> Settings:
    defaults = Settings(confidence=0.9, passes=shape.chunk_size_limit, cut_rate=0.15, reveal_rate=0.5)
    if shape.decoder == "mlp":  # it cannot be told a chunk's first tokens, and writes each chunk in one pass
        require(not cfg.reveal_rate and cfg.passes in (None, 1), "an mlp decoder has no --reveal-rate or --passes")
        defaults = Settings(confidence=0, passes=1, cut_rate=0, reveal_rate=0)
    return replace(defaults, **typed_flags(cfg, asdict(defaults)))


# ---- The model ----

WEIGHTS_FILE = "seminat.safetensors"


def rms_norm(vectors: Tensor) -> Tensor:
    return F.rms_norm(vectors, vectors.shape[-1:], eps=1e-6)


def rms(vectors: Tensor) -> Tensor:
    """Measure each vector's scale, without a gradient."""
    return vectors.detach().square().mean(-1, keepdim=True).sqrt()


class Residual(nn.Module):
    """An MLP that starts at zero, so that whatever it is added to starts unchanged."""

    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(input_width, 2 * width)
        self.down = nn.Linear(2 * width, width, bias=False)
        nn.init.zeros_(self.down.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(inputs)))


class Attention(nn.Module):
    """Lets each slot attend to the latest states, and to the slots up to itself. Its output starts at zero."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.age = nn.Parameter(torch.randn(LATEST_STATES, width))  # a position embedding for the states
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        nn.init.zeros_(self.out.weight)

    def split_heads(self, vectors: Tensor) -> Tensor:
        return vectors.unflatten(2, (self.heads, -1)).transpose(1, 2)  # [chunks, heads, positions, head width]

    def forward(self, slots: Tensor, states: Tensor) -> Tensor:
        """Map slots [chunks, K, width] and states [chunks, window, width] to [chunks, K, width]."""
        latest_states = rms_norm(states[:, -LATEST_STATES:]) + self.age
        visible = torch.cat([latest_states, slots], dim=1)  # [chunks, LATEST_STATES + K, width]
        queries = self.split_heads(self.query(slots))
        keys = self.split_heads(self.key(visible))
        values = self.split_heads(self.value(visible))
        mask = slots.new_ones(slots.shape[1], visible.shape[1], dtype=torch.bool).tril(LATEST_STATES)
        attended = F.scaled_dot_product_attention(queries, keys, values, mask)
        return self.out(attended.transpose(1, 2).flatten(2))


class Copy(nn.Module):
    """Lets each slot copy a token from the window, so that a chunk can go on with an earlier passage.

    Slot k looks k + 1 places after a state like the present one, and one place after a token like that of slot k - 1.
    This works from the start, where attention would need much data to learn it.
    """

    def __init__(self, limit: int) -> None:
        super().__init__()
        is_later = (torch.arange(limit) > 0).float()[:, None]  # the first slot starts as the backbone's prediction
        self.sharpness = nn.Parameter(torch.ones(2, limit, 1))  # for each slot: of the match by state, and by token
        # A later slot starts as 0.4 of the state and 0.1 of what it copies.
        self.mix = nn.Parameter(torch.stack([1 - 0.6 * is_later, 0.1 * is_later]))

    def forward(self, states: Tensor, embeddings: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """Return each slot's starting state, and the embedding that it copies. Both are [chunks, K, width].

        `states` and `embeddings` are [chunks, window, width]. `previous` is as in NewParts.decode.
        """
        _, limit, width = previous.shape
        present = states[:, -1:]  # [chunks, 1, width]
        like_state = rms_norm(present) @ rms_norm(states).mT / width  # [chunks, 1, window]
        shifted = [F.pad(like_state, (slot + 1, -slot - 1)) for slot in range(limit)]  # right, by slot + 1
        after_state = torch.cat(shifted, dim=1)  # [chunks, K, window]
        like_token = previous @ embeddings.mT / width  # [chunks, K, window]
        after_token = F.pad(like_token, (1, -1))
        state_sharpness, token_sharpness = self.sharpness  # each [K, 1]
        scores = COPY_SCALE * (state_sharpness * after_state + token_sharpness * after_token)
        copied = scores.softmax(-1) @ embeddings
        state_mix, copy_mix = self.mix  # each [K, 1]
        start = state_mix * present + copy_mix * rms(present) * copied
        return start, copied


class NewParts(nn.Module):
    """The encoder, the length head and the decoder: all that is added to the backbone.

    At the start, a chunk of one token is encoded as that token, and the first slot predicts what the backbone would.
    """

    def __init__(self, shape: Shape, width: int, heads: int) -> None:
        super().__init__()
        self.limit = shape.chunk_size_limit
        self.has_attention = shape.decoder == "attention"
        self.encoder = Residual(self.limit * width, width)
        self.length_head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, self.limit))
        self.slot = nn.Embedding(self.limit, width)
        self.length = nn.Embedding(self.limit, width)
        self.decoder = nn.ModuleList(Residual(width, width) for _ in range(shape.decoder_layers))
        if self.has_attention:
            self.attention = nn.ModuleList(Attention(width, heads) for _ in range(shape.decoder_layers))
            self.copy = Copy(self.limit)

    def encode(self, embeddings: Tensor, is_token: Tensor) -> Tensor:
        """Turn each chunk's embeddings [chunks, K, width] into one vector. `is_token` [chunks, K] masks the padding."""
        lengths = is_token.sum(1, keepdim=True)  # [chunks, 1]
        is_last = torch.arange(1, self.limit + 1, device=is_token.device) == lengths  # [chunks, K]
        weights = (is_token / lengths + is_last) / 2  # half the mean, and half the last token, which says most
        blend = (embeddings * weights.to(embeddings.dtype)[..., None]).sum(1)  # [chunks, width]
        concatenated = (rms_norm(embeddings) * is_token[..., None]).flatten(1)  # [chunks, K * width]
        correction = self.encoder(concatenated)  # [chunks, width]
        return blend + rms(blend) * correction  # to scale, since embeddings are tiny in some models

    def decode(self, states: Tensor, embeddings: Tensor, lengths: np.ndarray, previous: Tensor | None) -> Tensor:
        """Compute the hidden state of every token in the next chunks, in one pass, as [tokens, width].

        `states` and `embeddings` [chunks, window, width] are the two halves of SemiNAT.history.
        `previous` [chunks, K, width] embeds the token before each slot, or is zero where that is not known.
        Without attention, the decoder reads only the last state and `lengths` [chunks].
        """
        slots = np.arange(self.limit)
        slot_embeddings = self.slot(join().tensor(slots))  # [K, width]
        length_embeddings = self.length(join().tensor(lengths - 1))  # [chunks, width]
        conditioning = slot_embeddings + length_embeddings[:, None]  # [chunks, K, width], an input of every layer
        if self.has_attention:
            hidden, copied = self.copy(states, embeddings, previous)
            conditioning = conditioning + copied + previous
        else:
            hidden = states[:, -1:].expand_as(conditioning)
        for layer, mlp in enumerate(self.decoder):
            if self.has_attention:
                hidden = hidden + self.attention[layer](rms_norm(hidden) + conditioning, states)
            hidden = hidden + mlp(rms_norm(hidden) + conditioning)
        used_slots = np.flatnonzero(slots < lengths[:, None])  # [tokens]
        return hidden.flatten(0, 1).index_select(0, join().tensor(used_slots))


class SemiNAT(nn.Module):
    """The backbone with its new parts. Training and decoding both call history, length_logits and slot_states."""

    tree = True  # tells the engine that a micro-batch runs as a prefix tree

    def __init__(self, backbone: Model, shape: Shape) -> None:
        super().__init__()
        self.backbone = backbone
        self.shape = shape
        width = backbone.config.hidden_size
        self.new = NewParts(shape, width, heads=math.gcd(width, backbone.config.num_attention_heads))

    def embed(self, tokens: np.ndarray) -> Tensor:
        """Look tokens up in the backbone's embeddings. NO_TOKEN gives zeros."""
        ids = join().tensor(tokens)
        embeddings = self.backbone.base.get_input_embeddings()(ids.clamp(min=0))
        return embeddings * (ids != NO_TOKEN)[..., None]

    def run_backbone(self, tokens: np.ndarray, layout: Layout) -> Tensor:
        """Encode the chunks in `tokens` [positions, K], and return the backbone's states [positions, width]."""
        assert layout.positions is not None
        embeddings = self.embed(tokens)  # [positions, K, width]
        vectors = self.new.encode(embeddings, join().tensor(tokens != NO_TOKEN))  # [positions, width]
        output = self.backbone.base.base_model(
            inputs_embeds=vectors.to(embeddings.dtype)[None],
            position_ids=join().tensor(layout.positions),
            onepan=layout.attention,  # over the prefix tree in training, and over the KV cache in decoding
            use_cache=False,
        )
        return output.last_hidden_state.flatten(0, 1)

    def history(self, layout: Layout, chunker: Chunker) -> Tensor:
        """Run the backbone, and gather the window of positions before each chunk that is to be predicted.

        The result is [chunks, window, 2, width], oldest position first, with zeros before the start of the text.
        It stacks two things for each position: the backbone's state, and the embedding of the chunk's last token.
        """
        kept = [chunk.tokens[: chunk.n_kept] for chunk in chunker.look_up(layout.ids)]
        all_states = self.run_backbone(chunker.padded(kept), layout)  # [positions, width]
        all_last_tokens = np.array([tokens[-1] for tokens in kept], np.int64)  # [positions]

        window = layout.latest(self.shape.decoder_window if self.new.has_attention else 1)  # [chunks, window]
        exists = window >= 0
        states = all_states.index_select(0, join().tensor(window.clip(min=0).ravel()))
        states = states.unflatten(0, window.shape) * join().tensor(exists)[..., None]  # [chunks, window, width]
        last_tokens = np.where(exists, all_last_tokens[window], NO_TOKEN)  # [chunks, window]
        embeddings = rms_norm(self.embed(last_tokens)).to(states.dtype)  # [chunks, window, width]
        return torch.stack([states, embeddings], dim=2)

    def length_logits(self, history: Tensor) -> Tensor:
        """Predict each next chunk's length, as [chunks, K] logits for the lengths 1 to K."""
        states, _ = history.unbind(2)
        return self.new.length_head(rms_norm(states[:, -1])).float()

    def slot_states(self, history: Tensor, lengths: np.ndarray, known: np.ndarray) -> Tensor:
        """Run the decoder, and return [tokens, width] for the head. `known` [chunks, K] has the tokens it is told."""
        states, embeddings = history.unbind(2)
        previous = None
        if self.new.has_attention:
            previous = F.pad(rms_norm(self.embed(known)), (0, 0, 1, -1))  # slot k gets the token of slot k - 1
        return self.new.decode(states, embeddings, lengths, previous)

    def forward(self, batch: Batch, chunker: Chunker) -> Tensor:
        """Return three sums over the batch: the lengths' NLL, the tokens' NLL, and the lengths predicted right."""
        history = self.history(batch.layout(tree=True), chunker)
        chunks = chunker.look_up(batch.target_ids)
        tokens = chunker.padded([chunk.tokens for chunk in chunks])  # [chunks, K]
        known = chunker.padded([chunk.tokens[: chunk.n_known] for chunk in chunks])  # [chunks, K]
        is_token = tokens != NO_TOKEN
        lengths = is_token.sum(1)  # [chunks]

        length_targets = join().tensor(lengths - 1)
        length_logits = self.length_logits(history)
        length_nll = F.cross_entropy(length_logits, length_targets, reduction="sum")
        right_lengths = (length_logits.argmax(-1) == length_targets).sum()

        targets = join().tensor(tokens[is_token])  # [tokens]
        hidden = self.slot_states(history, lengths, known)  # [tokens, width], given the true lengths
        token_nll = -self.backbone.log_probs(hidden, targets, summed=True)
        return torch.stack([length_nll, token_nll, right_lengths])


def build(backbone: Model, source: Source, shape: Shape, seed: int = 0) -> SemiNAT:
    """Add the new parts to a backbone, with their trained weights if the source is an export or a checkpoint."""
    is_usable = backbone.features.tree and backbone.features.head
    require(is_usable, f"{source.name} cannot be a backbone without the prefix tree and the chunked head")
    torch.manual_seed(seed)
    model = SemiNAT(backbone, shape)
    has_fresh_weights = source.seed is not None
    if Path(source.name, SHAPE_FILE).exists() and not has_fresh_weights:
        with source.loading(WEIGHTS_FILE):
            exported = Path(source.name, WEIGHTS_FILE)  # a checkpoint has these weights among its extras instead
            model.new.load_state_dict(load_file(exported) if exported.exists() else source.extra("new"))
    return model


def save_new_parts(model: nn.Module, folder: Path) -> PreTrainedModel:
    """Write the new parts into an export, and return the backbone, which is saved there as a Hugging Face model."""
    assert isinstance(model, SemiNAT)
    save_file(model.new.state_dict(), folder / WEIGHTS_FILE)
    (folder / SHAPE_FILE).write_bytes(model.shape.stored())
    return model.backbone.lm


def load_export(cfg: Config) -> tuple[SemiNAT, Encoder, Chunker]:
    """Load the export in --model for decoding."""
    is_export = Path(cfg.model, SHAPE_FILE).exists()
    require(is_export, f"{cfg.model} has no {SHAPE_FILE}: generating needs this recipe's export or checkpoint")
    source = Source.of(cfg)
    encoder = Encoder(source.tokenizer, source.context)  # the export has the template and stop tokens of its training
    encoder.follow(cfg)
    shape = shape_of(source, cfg)
    model = build(Model.frozen(source, cfg), source, shape)
    for name, weight in model.new.named_parameters(prefix="new"):  # the rounding that training used follows the name
        weight.data = rounded(weight.data, model.backbone.base.dtype, name)
    chunker = shape.chunker(source.tokenizer, encoder.stop_ids(source.generation_config))
    return model.to(join().device).eval(), encoder, chunker


# ---- Decoding ----


@dataclass
class ChunkWriter:
    """Writes answers chunk by chunk: a length, up to `passes` of the decoder, and one cached step of the backbone."""

    model: SemiNAT
    chunker: Chunker
    options: Options
    confidence: float = 0.0
    passes: int = 1
    seed: int = 0

    @classmethod
    def of(cls, model: SemiNAT, chunker: Chunker, cfg: Config) -> "ChunkWriter":
        options = Options(
            stop=chunker.stop,
            max_new_tokens=cfg.max_new_tokens,
            temperature=cfg.temperature,
            top_p=cfg.top_p,
            sample_batch=cfg.sample_batch,
        )
        settings = settings_of(model.shape, cfg)
        return cls(model, chunker, options, settings.confidence, settings.passes, cfg.seed)

    def draw(self, logits: Tensor, randoms: Sequence[np.random.Generator]) -> Tensor:
        return self.options.draw(self.options.shaped(logits), randoms)

    def next_chunks(self, history: Tensor, randoms: Sequence[np.random.Generator]) -> list[list[int]]:
        """Draw the next chunk of each answer. Slots that are still open after the last pass are left off."""
        head = self.model.backbone.base.get_output_embeddings()
        lengths = 1 + self.draw(self.model.length_logits(history), randoms).cpu().numpy()  # [answers]
        is_slot = np.arange(self.chunker.limit) < lengths[:, None]  # [answers, K], like the masks below
        tokens = np.full(is_slot.shape, NO_TOKEN)
        for _ in range(self.passes):
            is_open = is_slot & (tokens == NO_TOKEN)
            if not is_open.any():
                break

            # Draw a token for every open slot.
            rows = np.flatnonzero(is_open.any(1))
            hidden = self.model.slot_states(history[rows], lengths[rows], tokens[rows])  # [their slots, width]
            is_open_slot = is_open[rows][is_slot[rows]]  # [their slots]
            logits = head(hidden[is_open_slot]).float()  # [open slots, vocabulary]
            row_of_slot, _ = is_open.nonzero()
            drawn = self.draw(logits, [randoms[row] for row in row_of_slot])  # [open slots]

            # Settle a chunk's first open slot, and those after it up to the first unsure one.
            is_unsure = np.zeros_like(is_open)
            if self.confidence:
                probabilities = log_prob(logits, drawn).exp()
                is_unsure[is_open] = (probabilities <= self.confidence).tolist()
            is_unsure &= is_open.cumsum(1) > 1
            is_settled = is_open & (is_unsure.cumsum(1) == 0)
            tokens[is_settled] = drawn.cpu().numpy()[is_settled[is_open]]
        return [row[row != NO_TOKEN].tolist() for row in tokens]

    def write_batch(self, prompts: Sequence[Sequence[int]], first_index: int) -> list[list[Tokens]]:
        """Answer prompts together. An answer's randomness follows from the seed and its prompt's index."""
        backbone = self.model.backbone
        stop = self.options.stop
        chunker = self.chunker.fresh()
        answers: list[list[Tokens]] = [[] for _ in prompts]
        randoms = [np.random.default_rng([self.seed, first_index + index]) for index in range(len(prompts))]
        max_length = backbone.config.max_position_embeddings
        tokens_left = [min(self.options.max_new_tokens, max_length - len(prompt)) for prompt in prompts]

        cache = PagedCache(partial(self.model.history, chunker=chunker), backbone.base.device)
        cache_rows = [cache.add(chunker.split_prompt(prompt)) for prompt in prompts]
        history = cache.advance(cache_rows)  # [active, window, 2, width]
        active = list(range(len(prompts)))
        while True:
            chunks = self.next_chunks(history, [randoms[index] for index in active])
            for index, tokens in zip(active, chunks):
                ends = [slot + 1 for slot, token in enumerate(tokens) if token in stop]
                length = min([tokens_left[index], *ends])
                kept = tuple(tokens[:length])
                answers[index].append(kept)
                tokens_left[index] = 0 if kept[-1] in stop else tokens_left[index] - len(kept)
                if tokens_left[index] > 0:
                    cache.append(cache_rows[index], chunker.id_of(whole(kept)))
                else:
                    cache.drop(cache_rows[index])

            continuing = [place for place, index in enumerate(active) if tokens_left[index] > 0]
            if not continuing:
                return answers
            active = [active[place] for place in continuing]
            # A cached step computes only the newest position, so slide the window on by that one.
            newest = cache.advance([cache_rows[index] for index in active])[:, -1:]
            history = torch.cat([history[continuing, 1:], newest], dim=1)

    @torch.no_grad()
    def write(self, prompts: Sequence[Sequence[int]]) -> list[list[Tokens]]:
        """Answer each prompt with a list of chunks."""
        answers = []
        for start in range(0, len(prompts), self.options.sample_batch):
            answers += self.write_batch(prompts[start : start + self.options.sample_batch], start)
        return answers


def print_answers(cfg: Config) -> None:
    """Answer each --prompt as text, or the rows of --data as JSON lines."""
    from data_tools import PromptData  # training does without its libraries

    require(join().size == 1, "generating needs one process; run it with python, not torchrun")
    model, encoder, chunker = load_export(cfg)
    longest = encoder.max_length - 1
    if cfg.prompt:
        prompts = [encoder.prompt(encoder.question(Row("--prompt", text))) for text in cfg.prompt]
        require(max(map(len, prompts)) <= longest, "--prompt fills the model's context")
    else:
        problems = PromptData.read(cfg.data, encoder, longest, cfg.prompt_column)
        prompts = [problem.ids.tolist() for problem in problems]
    tokenizer = encoder.tokenizer
    unprinted = {*chunker.stop, tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
    for index, chunks in enumerate(ChunkWriter.of(model, chunker, cfg).write(prompts)):
        text = tokenizer.decode([token for token in itertools.chain(*chunks) if token not in unprinted])
        say(text if cfg.prompt else json.dumps({"prompt": problems[index].prompt, "completion": text}))


# ---- Training ----


def make_optimizer(parameters: dict[str, Tensor], cfg: Config) -> torch.optim.Optimizer:
    new_parts_lr = cfg.lr if cfg.new_parts_lr is None else cfg.new_parts_lr
    groups = decay_groups(parameters, cfg.weight_decay, lrs={"new.": new_parts_lr})  # the parameters of SemiNAT.new
    return torch.optim.AdamW(groups, cfg.lr, cfg.betas, cfg.eps, fused=True)


def count_exact_matches(writer: ChunkWriter, rows: Sequence[Example]) -> int:
    """Count the rows whose last answer greedy decoding writes token for token."""
    prompts = []
    references = []
    for row in rows:
        tokens, is_target = row.branches[-1]
        answer_start = np.flatnonzero(~is_target)[-1] + 1
        prompts.append(tokens[:answer_start].tolist())
        references.append(tokens[answer_start:].tolist())
    longest = max(map(len, references), default=1)  # an answer that has outgrown its reference is wrong already
    greedy = replace(writer.options, temperature=0, max_new_tokens=longest)
    answers = replace(writer, options=greedy).write(prompts)
    return sum(list(itertools.chain(*chunks)) == reference for chunks, reference in zip(answers, references))


def evaluate(engine: Engine, rows: Sequence[Example], chunker: Chunker, shape: Shape, cfg: Config) -> dict[str, float]:
    """Measure held-out rows, cutting no chunk short. nll_bound is comparable with an autoregressive model's loss."""
    chunker = chunker.fresh()
    examples = [chunker.example(row) for row in rows]
    n_chunks = sum(example.n_targets for example in examples)
    n_tokens = sum(row.n_targets for row in rows)
    metrics = Metrics()
    for batch in engine.evaluate(examples):
        length_nll, token_nll, right_lengths = engine.forward(batch, chunker)
        metrics.add(length_nll=length_nll, token_nll=token_nll, right_lengths=right_lengths)
    if has_passes := settings_of(shape, cfg).reveal_rate > 0:
        for batch in engine.evaluate([chunker.example(row, revealed) for row in rows]):
            length_nll, token_nll, _ = engine.forward(batch, chunker)
            metrics.add(in_order_nll=length_nll + token_nll)
    with engine.gathered() as model:
        this_ranks_rows = rows[join().share(len(rows))]
        metrics.add(exact=count_exact_matches(ChunkWriter.of(model, chunker, cfg), this_ranks_rows))
    totals = metrics.pop()
    results = {
        "loss": totals["length_nll"] / n_chunks + totals["token_nll"] / n_tokens,
        "length_loss": totals["length_nll"] / n_chunks,
        "nat_loss": totals["token_nll"] / n_tokens,
        # An upper bound on the NLL per token, since other chunkings could write the same text too.
        "nll_bound": (totals["length_nll"] + totals["token_nll"]) / n_tokens,
        "length_accuracy": totals["right_lengths"] / n_chunks,
        "mean_chunk_length": n_tokens / n_chunks,
        "exact_match": totals["exact"] / len(rows),
    }
    if has_passes:
        # The same bound, when each slot is told the tokens before it.
        results["nll_bound_in_order"] = totals["in_order_nll"] / n_tokens
    return results


def main(cfg: Config) -> None:
    if cfg.prompt or cfg.generate:
        return print_answers(cfg)
    require(cfg.context_parallel == 1, "--context-parallel splits tokens, and this recipe's backbone runs on chunks")
    encoder = Encoder.of(cfg, replace(Source.of(cfg), seed=cfg.seed if cfg.fresh_weights else None))
    source = encoder.source
    shape = shape_of(source, cfg)
    settings = settings_of(shape, cfg)
    data = ChatData(cfg, encoder)
    run = Run.open("seminat_fsdp", cfg, source, data)
    run.attached[SHAPE_FILE] = shape.stored()
    model = build(Model.load(source, cfg), source, shape, cfg.seed)
    engine = Engine(model, cfg, partial(make_optimizer, cfg=cfg))
    engine.micro_tokens = max(1, cfg.micro_tokens // shape.chunk_size_limit)  # the engine counts chunks
    chunker = shape.chunker(source.tokenizer, source.stop_ids)
    held_out_metrics = partial(
        data.held_out.by_source, partial(evaluate, engine, chunker=chunker, shape=shape, cfg=cfg)
    )
    metrics = Metrics()
    if not run.resume(engine):
        run.log_eval("initial_eval", held_out_metrics())

    for step in run.remaining_steps():
        rows = [data[row] for row in run.plan.rows(step)]
        chunker = chunker.fresh()
        random = np.random.default_rng([cfg.seed, step])
        examples = [cut_at_random(row, chunker, random, settings.cut_rate, settings.reveal_rate) for row in rows]
        n_chunks = sum(example.n_targets for example in examples)
        n_predicted = chunker.n_target_tokens(examples)  # the tokens after a cut count again in the next chunk
        for batch in engine.accumulate(examples):
            length_nll, token_nll, _ = engine.forward(batch, chunker)
            length_loss = length_nll / n_chunks
            nat_loss = token_nll / n_predicted
            loss = length_loss + nat_loss
            engine.backward(loss)
            metrics.add(loss=loss, length_loss=length_loss, nat_loss=nat_loss)
        grad_norm = engine.step(run.plan.lr(step))
        run.log(grad_norm=grad_norm, tokens=sum(row.n_tokens for row in rows), **metrics.pop())
        if run.eval_due():
            run.log_eval("eval", held_out_metrics())
        if run.save_due():
            run.save(engine)

    run.log_eval("final_eval", held_out_metrics())
    run.export(engine, merge=True, convert=save_new_parts)
    run.finish()


# ---- The published script's spellings, which the method does not need ----

ALIASES = {"model_path": "model", "data_path": "data", "save_path": "out", "run_name": "wandb_run_name"}


def apply_published_flags(cfg: Config) -> None:
    """Turn --save-name into a part of --out, and --use-lora into --lora-r."""
    cfg.out = str(Path(cfg.out, cfg.save_name))
    cfg.save_name = ""
    if cfg.use_lora and not cfg.lora_r:
        cfg.lora_r = 16


if __name__ == "__main__":
    launch(main, Config, ALIASES)
