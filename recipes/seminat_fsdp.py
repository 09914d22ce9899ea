"""Semi-autoregressive training: a decoder that reads and writes chunks of 1 to K tokens, one chunk per step.

    vector = encoder(a chunk's token embeddings)        state = backbone(the vectors so far)
    loss   = mean over chunks of -log p(length | state) + mean over tokens of -log p(token | state, length, slot)

Both terms cover answers only. Their sums over the number of tokens bound the NLL per token from above. The
architecture is our own. It reads the rows that sft.py reads. For open-ended text, docs/seminat.md has the flags to add.

    torchrun --nproc-per-node 8 recipes/seminat_fsdp.py --model allenai/OLMo-2-0425-1B --chat-template chatml \\
        --data chats.jsonl --out runs/seminat
    python recipes/seminat_fsdp.py --model runs/seminat --prompt "Name three colours." --confidence 0.5
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from common import (
    Batch,
    Engine,
    Example,
    Metrics,
    Model,
    Plan,
    Run,
    Source,
    decay_groups,
    flag,
    join,
    launch,
    log_prob,
    require,
)
from data_tools import ChatData, Chunker, ChunkWriter, ChunkWriterFlags, Encoder, Shape
from onepan.tree.layout import Layout
from onepan.weights.rounding import rounded

ALIASES = {"model_path": "model", "data_path": "data", "save_path": "out", "run_name": "wandb_run_name"}
BACKBONES = ("olmo2", "llama", "qwen2", "qwen3")
WEIGHTS_FILE = "seminat.safetensors"
LATEST_STATES = 8  # that the decoder's layers attend to


@dataclass(kw_only=True)
class Config(ChunkWriterFlags):
    data: list[str] = flag([], may_change=True)
    out: str = ""
    chunk_size_limit: int | None = flag(None, at_least=1, at_most=64)
    """K, the most tokens in a chunk. 4 for a new model; an export brings its own, as for the next five."""
    chunking: Literal["words", "fixed"] | None = None
    """words (for a new model) fills a chunk with whole words; fixed cuts every K tokens."""
    decoder_layers: int | None = flag(None, at_least=1, at_most=64)
    """2 for a new model."""
    decoder: Literal["mlp", "attention"] | None = None
    """attention lets slots see each other and the latest states, and copy. mlp for a new model."""
    decoder_window: int | None = flag(None, at_least=LATEST_STATES)
    """How many positions back attention can copy from. 64 for a new model."""
    chunk_prompts: bool | None = None
    """--no-chunk-prompts reads a prompt token by token, as a pretrained backbone is used to."""
    cut_rate: float = flag(0.0, at_least=0, at_most=1)
    """How often a chunk is cut short before one of its later tokens, as --confidence will cut it."""
    reveal_rate: float = flag(0.0, at_least=0, at_most=1)
    """The share of chunks of which the decoder is told the first tokens, as in its later --passes."""
    fresh_weights: bool = False
    """Take only the architecture and tokenizer of --model."""
    new_parts_lr: float | None = flag(None, at_least=0)
    """Peak learning rate of the encoder, length head and decoder; --lr by default."""
    use_lora: bool = False
    """The same as --lora-r 16."""
    save_name: str = flag("", may_change=True)
    """A subfolder of --out."""
    data_type: str = flag("", may_change=True)
    """A label for the data's format, which is recognised without it."""
    data_processess_num: int = flag(0, may_change=True)
    """Has no effect: the ranks share the encoding."""

    engine: Literal["ddp", "fsdp", "zero1", "zero2", "zero3"] = "fsdp"
    grad_accum: int = 1
    batch_size: int = 8
    lr: float = 1e-4

    def __post_init__(self) -> None:
        self.data = self.data or self.prompt
        require(self.out or self.prompt or self.generate, "--out is needed to train")
        self.out, self.save_name = str(Path(self.out, self.save_name)), ""
        self.lora_r = self.lora_r or 16 * self.use_lora
        super().__post_init__()
        require(not self.new_parts_lr or self.lr, "--new-parts-lr needs an --lr above 0")
        require(not (self.fresh_weights and self.lora_r), "LoRA on --fresh-weights would leave the backbone random")


class Residual(nn.Module):
    """An MLP that starts at zero, so that whatever it is added to starts unchanged."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(inputs, 2 * width), nn.Linear(2 * width, width, bias=False)
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))


def unit(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def rms(x: Tensor) -> Tensor:
    return x.detach().square().mean(-1, keepdim=True).sqrt()


class Attention(nn.Module):
    """Each slot attends to the latest states, and to the slots up to itself. Its output starts at zero."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.age = heads, nn.Parameter(torch.randn(LATEST_STATES, width))
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        nn.init.zeros_(self.out.weight)

    def forward(self, slots: Tensor, states: Tensor) -> Tensor:
        seen = torch.cat([unit(states[:, -LATEST_STATES:]) + self.age, slots], dim=1)
        projected = self.query(slots), self.key(seen), self.value(seen)
        q, k, v = (x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in projected)
        mask = slots.new_ones(slots.shape[1], seen.shape[1], dtype=torch.bool).tril(LATEST_STATES)
        return self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


class Copy(nn.Module):
    """Slot k reads the token that came k + 1 places after a state like the present one, or after slot k - 1's token.

    This works from the start, where attention would need much data to learn it.
    """

    def __init__(self, limit: int) -> None:
        super().__init__()
        is_later = (torch.arange(limit) > 0).float()[:, None]  # the first slot starts as the backbone's prediction
        self.sharpness = nn.Parameter(torch.ones(2, limit, 1))
        self.mix = nn.Parameter(torch.stack([1 - 0.6 * is_later, 0.1 * is_later]))

    def forward(self, states: Tensor, tokens: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """[chunks, window, width] twice and [chunks, K, width] -> each slot's starting point, and what it has read."""
        present, width = states[:, -1:], states.shape[2]
        like_state = unit(present) @ unit(states).mT / width
        after_state = torch.cat([F.pad(like_state, (k + 1, -k - 1)) for k in range(previous.shape[1])], dim=1)
        after_token = F.pad(previous @ tokens.mT / width, (1, -1))
        scores = 10 * (self.sharpness[0] * after_state + self.sharpness[1] * after_token)
        copied = scores.softmax(-1) @ tokens
        return self.mix[0] * present + self.mix[1] * rms(present) * copied, copied


class NewParts(nn.Module):
    """At the start, a chunk of one token is that token, and the first slot predicts the backbone's next token."""

    def __init__(self, shape: Shape, width: int, heads: int = 1) -> None:
        super().__init__()
        self.limit = shape.chunk_size_limit
        self.encoder = Residual(self.limit * width, width)
        self.length_head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, self.limit))
        self.slot, self.length = nn.Embedding(self.limit, width), nn.Embedding(self.limit, width)
        self.decoder = nn.ModuleList(Residual(width, width) for _ in range(shape.decoder_layers))
        if shape.decoder == "attention":
            self.attention = nn.ModuleList(Attention(width, heads) for _ in range(shape.decoder_layers))
            self.copy = Copy(self.limit)

    def encode(self, embeddings: Tensor, real: Tensor) -> Tensor:
        """[chunks, K, width] -> [chunks, width]. The last token counts most, as it does for what comes next."""
        lengths = real.sum(1, keepdim=True)
        is_last = torch.arange(1, self.limit + 1, device=real.device) == lengths
        blend = (embeddings * ((real / lengths + is_last) / 2).to(embeddings.dtype)[..., None]).sum(1)
        learned = self.encoder((unit(embeddings) * real[..., None]).flatten(1))
        return blend + rms(blend) * learned  # embeddings are tiny in some models

    def decode(
        self, states: Tensor, lengths: np.ndarray, context: Tensor | None = None, previous: Tensor | None = None
    ) -> Tensor:
        """[chunks, width] -> [tokens, width], all slots at once. `previous` is the token before a slot, if known."""
        slots = np.arange(self.limit)
        given = self.slot(join().tensor(slots)) + self.length(join().tensor(lengths - 1))[:, None]
        x = states[:, None].expand_as(given)
        if context is not None:
            latest_states, latest_tokens = context.unbind(2)
            x, copied = self.copy(latest_states, latest_tokens, previous)
            given = given + copied + previous
        for layer, mlp in enumerate(self.decoder):
            if context is not None:
                x = x + self.attention[layer](unit(x) + given, latest_states)
            x = x + mlp(unit(x) + given)
        return x.flatten(0, 1).index_select(0, join().tensor(np.flatnonzero(slots < lengths[:, None])))


class SemiNAT(nn.Module):
    tree = True

    def __init__(self, backbone: Model, shape: Shape) -> None:
        super().__init__()
        self.backbone, self.shape = backbone, shape
        width = backbone.config.hidden_size
        self.new = NewParts(shape, width, heads=math.gcd(width, backbone.config.num_attention_heads))

    def embed(self, tokens: np.ndarray) -> Tensor:
        """Token -1 gives zeros."""
        ids = join().tensor(tokens)
        return self.backbone.base.get_input_embeddings()(ids.clamp(min=0)) * (ids >= 0)[..., None]

    def states(self, layout: Layout, chunker: Chunker, device: torch.device) -> Tensor:
        """The backbone's state at each of the layout's sources."""
        assert layout.positions is not None
        tokens = chunker.tokens(layout.ids)
        embeddings = self.embed(tokens).to(device)
        vectors = self.new.encode(embeddings, join().tensor(tokens >= 0)).to(embeddings.dtype)[None]
        positions = join().tensor(layout.positions)
        layers = self.backbone.base.base_model
        output = layers(inputs_embeds=vectors, position_ids=positions, onepan=layout.attention, use_cache=False)
        return output.last_hidden_state.flatten(0, 1).index_select(0, join().tensor(layout.sources))

    def context(self, layout: Layout, chunker: Chunker) -> Tensor:
        """[sources, window, 2, width] the latest positions' states, and their last tokens. Zeros before the first."""
        latest = layout.latest(self.shape.decoder_window if self.shape.decoder == "attention" else 1)
        states = self.states(replace(layout, sources=latest.clip(min=0).ravel()), chunker, join().device)
        states = states.unflatten(0, latest.shape) * join().tensor(latest >= 0)[..., None]
        tokens = np.where(latest >= 0, chunker.last_tokens(layout.ids)[latest], -1)
        return torch.stack([states, unit(self.embed(tokens)).to(states.dtype)], dim=2)

    def length_logits(self, context: Tensor) -> Tensor:
        states, _ = context.unbind(2)
        return self.new.length_head(unit(states[:, -1])).float()

    def slots(self, context: Tensor, lengths: np.ndarray, known: np.ndarray) -> Tensor:
        """[tokens, width] for the head. `known` is [chunks, K], with -1 for a token that is not."""
        states, _ = context.unbind(2)
        if self.shape.decoder == "mlp":
            return self.new.decode(states[:, -1], lengths)
        previous = F.pad(unit(self.embed(known)), (0, 0, 1, -1))
        return self.new.decode(states[:, -1], lengths, context, previous)

    def forward(self, batch: Batch, chunker: Chunker) -> Tensor:
        """Sums over the batch: the lengths' NLL, the tokens' NLL, and how many lengths were predicted right."""
        context = self.context(batch.layout(tree=True), chunker)
        tokens = chunker.wanted(batch.target_ids)
        lengths = (tokens >= 0).sum(1)
        length_targets = join().tensor(lengths - 1)
        length_logits = self.length_logits(context)
        length_nll = F.cross_entropy(length_logits, length_targets, reduction="sum")
        targets = join().tensor(tokens[tokens >= 0])
        hidden = self.slots(context, lengths, chunker.known(batch.target_ids))
        logp = self.backbone.through_head(hidden, lambda logits, at: log_prob(logits, targets[at]), summed=True)
        return torch.stack([length_nll, -logp[0, 0], (length_logits.argmax(-1) == length_targets).sum()])


def cut_at_random(row: Example, chunker: Chunker, random: np.random.Generator, cfg: Config) -> Example:
    """A whole chunk is always the target, but the backbone goes on from what is kept of it, as when generating."""
    # Each row has its own rate, with a mean of --cut-rate, so that some are written nearly token by token.
    rate = random.random() ** (1 / cfg.cut_rate - 1) if cfg.cut_rate else 0

    def draw(length: int) -> tuple[int, int]:
        is_cut = random.random(length - 1) < rate
        kept = 1 + int(is_cut.argmax()) if is_cut.any() else length
        is_revealed = length > 1 and random.random() < cfg.reveal_rate
        known = int(random.integers(1, length)) if is_revealed else 0
        return kept, known

    return chunker.example(row, draw)


def shape_of(source: Source, cfg: Config) -> Shape:
    kind = source.config.model_type
    require(kind in BACKBONES, f"{source.name} is a {kind} model; the backbone must be one of {', '.join(BACKBONES)}")
    shape = Shape.of(source, cfg)
    is_for_attention = cfg.reveal_rate or cfg.passes > 1
    require(shape.decoder == "attention" or not is_for_attention, "--reveal-rate and --passes need --decoder attention")
    return shape


def build(backbone: Model, source: Source, shape: Shape, seed: int = 0) -> SemiNAT:
    is_usable = backbone.features.tree and backbone.features.head
    require(is_usable, f"{source.name} cannot be a backbone without the prefix tree and the chunked head")
    torch.manual_seed(seed)
    model = SemiNAT(backbone, shape)
    if Path(source.name, Shape.FILE).exists() and source.seed is None:
        with source.loading(WEIGHTS_FILE):
            exported = Path(source.name, WEIGHTS_FILE)  # a checkpoint has them among its extras
            model.new.load_state_dict(load_file(exported) if exported.exists() else source.extra("new"))
    return model


def save_new_parts(model: nn.Module, folder: Path) -> PreTrainedModel:
    """An export is the backbone as a stock model, and the new parts beside it."""
    assert isinstance(model, SemiNAT)
    save_file(model.new.state_dict(), folder / WEIGHTS_FILE)
    (folder / Shape.FILE).write_bytes(model.shape.stored())
    return model.backbone.lm


def load_export(cfg: Config) -> tuple[SemiNAT, Encoder, Chunker]:
    """The export in --model, ready to generate."""
    is_export = Path(cfg.model, Shape.FILE).exists()
    require(is_export, f"{cfg.model} has no {Shape.FILE}: generating needs this recipe's export or checkpoint")
    source = Source.of(cfg)
    encoder = Encoder(source.tokenizer, source.context)
    encoder.follow(cfg)
    shape = shape_of(source, cfg)
    model = build(Model.frozen(source, cfg), source, shape)
    for name, weight in model.new.named_parameters("new"):
        weight.data = rounded(weight.data, model.backbone.base.dtype, name)
    chunker = Chunker.of(shape, source.tokenizer, encoder.stop_ids(source.generation_config))
    return model.to(join().device).eval(), encoder, chunker


def answer(cfg: Config) -> None:
    require(join().size == 1, "generating needs one process; run it with python, not torchrun")
    model, encoder, chunker = load_export(cfg)
    ChunkWriter.of(model, chunker, cfg).print_answers(encoder, cfg)


def make_optimizer(parameters: dict[str, Tensor], cfg: Config) -> torch.optim.Optimizer:
    groups = decay_groups(parameters, cfg.weight_decay, lrs={"new.": cfg.new_parts_lr or cfg.lr})
    return torch.optim.AdamW(groups, cfg.lr, cfg.betas, cfg.eps, fused=True)


def evaluate(engine: Engine, rows: Sequence[Example], words: Chunker, cfg: Config) -> dict[str, float]:
    if not rows:
        return {}
    chunker = words.fresh()
    examples = [chunker.example(row) for row in rows]
    n_chunks = sum(example.n_targets for example in examples)
    n_tokens = sum(row.n_targets for row in rows)
    metrics = Metrics()
    for batch in engine.evaluate(examples):
        length_nll, token_nll, right_lengths = engine.forward(batch, chunker)
        metrics.add(length_nll=length_nll, token_nll=token_nll, right_lengths=right_lengths)
    if cfg.reveal_rate:  # each slot is told all the tokens before it
        revealed = [chunker.example(row, draw=lambda length: (length, length - 1)) for row in rows]
        for batch in engine.evaluate(revealed):
            metrics.add(in_order_nll=engine.forward(batch, chunker)[:2].sum())
    with engine.gathered() as model:
        metrics.add(exact=ChunkWriter.of(model, words, cfg).exact_matches(rows[join().share(len(rows))]))
    totals = metrics.pop()
    found = {
        "loss": totals["length_nll"] / n_chunks + totals["token_nll"] / n_tokens,
        "length_loss": totals["length_nll"] / n_chunks,
        "nat_loss": totals["token_nll"] / n_tokens,
        "nll_bound": (totals["length_nll"] + totals["token_nll"]) / n_tokens,
        "length_accuracy": totals["right_lengths"] / n_chunks,
        "mean_chunk_length": n_tokens / n_chunks,
        "exact_match": totals["exact"] / len(rows),
    }
    if cfg.reveal_rate:
        found["nll_bound_in_order"] = totals["in_order_nll"] / n_tokens
    return found


def main(cfg: Config) -> None:
    if cfg.prompt or cfg.generate:
        return answer(cfg)
    require(cfg.context_parallel == 1, "--context-parallel splits tokens, and this recipe's backbone runs on chunks")
    encoder = Encoder.of(cfg, replace(Source.of(cfg), seed=cfg.seed if cfg.fresh_weights else None))
    source = encoder.source
    shape = shape_of(source, cfg)
    data = ChatData(cfg, encoder)
    plan = Plan(cfg, join().size, data.sizes, cfg.weights)
    if cfg.dry_run:
        return Run.preview(cfg, plan, source, data.lengths)
    run = Run("seminat_fsdp", cfg, plan, {"model": source.fingerprint(), **data.fingerprints})
    if run.finished:
        return
    run.attached[Shape.FILE] = shape.stored()
    model = build(Model.load(source, cfg), source, shape, cfg.seed)
    engine = Engine(model, cfg, partial(make_optimizer, cfg=cfg))
    engine.micro_tokens = max(1, cfg.micro_tokens // shape.chunk_size_limit)  # the engine counts chunks
    words = Chunker.of(shape, source.tokenizer, source.stop_ids)
    held_out_metrics = partial(data.held_out.by_source, partial(evaluate, engine, words=words, cfg=cfg))
    metrics = Metrics()
    if not run.resume(engine):
        run.log_eval("initial_eval", held_out_metrics())

    for step in run.remaining_steps():
        rows = [data[row] for row in plan.rows(step)]
        chunker = words.fresh()
        random = np.random.default_rng([cfg.seed, step])
        examples = [cut_at_random(row, chunker, random, cfg) for row in rows]
        n_chunks = sum(example.n_targets for example in examples)
        n_tokens = chunker.n_wanted(examples)
        for batch in engine.accumulate(examples):
            length_nll, token_nll, _ = engine.forward(batch, chunker)
            length_loss = length_nll / n_chunks
            nat_loss = token_nll / n_tokens
            loss = length_loss + nat_loss
            engine.backward(loss)
            metrics.add(loss=loss, length_loss=length_loss, nat_loss=nat_loss)
        grad_norm = engine.step(plan.lr(step))
        run.log(grad_norm=grad_norm, tokens=sum(row.n_tokens for row in rows), **metrics.pop())
        if run.eval_due():
            run.log_eval("eval", held_out_metrics())
        if run.save_due():
            run.save(engine)
        if run.interrupted():
            run.exit()

    run.log_eval("final_eval", held_out_metrics())
    run.export(engine, merge=True, convert=save_new_parts)
    run.finish()


if __name__ == "__main__":
    launch(main, Config, ALIASES)
