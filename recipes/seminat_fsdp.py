"""Semi-autoregressive training: a decoder that reads and writes chunks of 1 to K tokens, one chunk per step.

    vector = encoder(a chunk's token embeddings)        state = backbone(the vectors so far)
    loss   = mean over chunks of -log p(length | state) + mean over tokens of -log p(token | state, length, slot)

Both terms cover answers only. Their sums over the number of tokens bound the NLL per token from above. The
published script comes without its model code, so this architecture is our own design from the parts it names.
It reads the rows that sft.py reads.

    torchrun --nproc-per-node 8 recipes/seminat_fsdp.py --model allenai/OLMo-2-0425-1B --chat-template chatml \\
        --data chats.jsonl --out runs/seminat
    python recipes/seminat_fsdp.py --model runs/seminat --prompt "Name three colours." --confidence 0.5
"""

import itertools
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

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
    Plan,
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
from common.sampling.decoders import TreeDecoder
from common.sampling.options import Options
from common.tree.layout import Layout
from data_tools import ChatData, ChatFlags, Encoder, PromptData, Row

ALIASES = {"model_path": "model", "data_path": "data", "save_path": "out", "run_name": "wandb_run_name"}
BACKBONES = ("olmo2", "llama", "qwen2", "qwen3")
SHAPE_FILE, WEIGHTS_FILE, FORMAT = "seminat_config.json", "seminat.safetensors", 1

Chunk = tuple[int, ...]


@dataclass(kw_only=True)
class Config(ChatFlags):
    data: list[str] = flag([], may_change=True)
    out: str = ""
    chunk_size_limit: int | None = flag(None, at_least=1, at_most=64)
    """K, the most tokens in a chunk. 4 for a new model; an export brings its own, as for the next two."""
    chunking: Literal["words", "fixed"] | None = None
    """words (for a new model) fills a chunk with whole words; fixed cuts every K tokens."""
    decoder_layers: int | None = flag(None, at_least=1, at_most=64)
    """2 for a new model."""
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

    prompt: list[str] = flag([])
    """Do not train; answer these with the export in --model."""
    generate: bool = False
    """Do not train; answer the prompts in --data."""
    confidence: float = flag(0.0, at_least=0, at_most=1, may_change=True)
    """End a chunk before the first later token whose probability is below this. See docs/seminat.md first."""
    temperature: float = flag(0.0, at_least=0, may_change=True)
    """0 is greedy. Evaluation always is."""
    top_p: float = flag(1.0, above=0, at_most=1, may_change=True)
    max_new_tokens: int = flag(256, at_least=1, may_change=True)
    sample_batch: int = flag(128, at_least=1, may_change=True)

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


@dataclass(frozen=True)
class Shape:
    chunk_size_limit: int = 4
    chunking: str = "words"
    decoder_layers: int = 2

    def stored(self) -> bytes:
        return (json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n").encode()


class Chunker:
    """Cuts tokens into chunks and numbers them. As sequences of those numbers, examples fit the prefix tree."""

    def __init__(self, shape: Shape, starts_word: np.ndarray, stop: Sequence[int]) -> None:
        self.shape, self.starts_word, self.stop = shape, starts_word, set(stop)
        self.limit = shape.chunk_size_limit
        self.numbers: dict[Chunk, int] = {(0,): 0}  # an idle rank runs chunk 0
        self.chunks: list[Chunk] = [(0,)]

    @classmethod
    def of(cls, shape: Shape, tokenizer: PreTrainedTokenizerBase, stop: Sequence[int]) -> "Chunker":
        starts = [text[:1].isspace() or shape.chunking == "fixed" for text in Encoder(tokenizer).token_bytes()]
        return cls(shape, np.array(starts), stop)

    def fresh(self) -> "Chunker":
        """Numbers only have to hold within one update."""
        return Chunker(self.shape, self.starts_word, list(self.stop))

    def number(self, chunk: Chunk) -> int:
        if chunk not in self.numbers:
            self.numbers[chunk] = len(self.chunks)
            self.chunks.append(chunk)
        return self.numbers[chunk]

    def cut(self, ids: list[int]) -> list[Chunk]:
        """As many whole words as fit; a longer word is split. A chunk never goes past an end token."""
        chunks, start, starts_word = [], 0, [*self.starts_word[ids].tolist(), True]
        while start < len(ids):
            room = range(start + 1, min(start + self.limit, len(ids)) + 1)
            forced = next((end for end in room if ids[end - 1] in self.stop), None)
            end = forced or next((end for end in reversed(room) if starts_word[end]), room[-1])
            chunks.append(tuple(ids[start:end]))
            start = end
        return chunks

    def prompt(self, ids: Sequence[int]) -> list[int]:
        return [self.number(chunk) for chunk in self.cut(list(ids))]

    def example(self, example: Example) -> Example:
        """Prompts and answers are cut apart, so a chunk is all target or not at all."""
        branches = []
        for ids, is_target in example.branches:
            parts = [self.prompt(part.tolist()) for part in np.split(ids, np.flatnonzero(np.diff(is_target)) + 1)]
            marks = [n % 2 == 1 for n, part in enumerate(parts) for _ in part]
            branches.append((np.concatenate(parts), marks))
        return example.with_branches(branches)

    def tokens(self, numbers: np.ndarray) -> np.ndarray:
        """[chunks, K], padded on the right with -1."""
        rows = [chunk + (-1,) * (self.limit - len(chunk)) for chunk in map(self.chunks.__getitem__, numbers.flat)]
        return np.array(rows, np.int64).reshape(-1, self.limit)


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


class NewParts(nn.Module):
    """At the start, a chunk of one token is that token, and every slot predicts the backbone's next token."""

    def __init__(self, shape: Shape, width: int) -> None:
        super().__init__()
        self.limit = shape.chunk_size_limit
        self.encoder = Residual(self.limit * width, width)
        self.length_head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, self.limit))
        self.slot, self.length = nn.Embedding(self.limit, width), nn.Embedding(self.limit, width)
        self.decoder = nn.ModuleList(Residual(width, width) for _ in range(shape.decoder_layers))

    def encode(self, embeddings: Tensor, real: Tensor) -> Tensor:
        """[chunks, K, width] -> [chunks, width]. The last token counts most, as it does for what comes next."""
        lengths = real.sum(1, keepdim=True)
        is_last = torch.arange(1, self.limit + 1, device=real.device) == lengths
        blend = (embeddings * ((real / lengths + is_last) / 2).to(embeddings.dtype)[..., None]).sum(1)
        scale = blend.detach().square().mean(-1, keepdim=True).sqrt()  # embeddings are tiny in some models
        return blend + scale * self.encoder((unit(embeddings) * real[..., None]).flatten(1))

    def decode(self, states: Tensor, lengths: np.ndarray) -> Tensor:
        """[chunks, width] -> [tokens, width], a hidden vector for every slot at once. No slot sees a token."""
        chunks, slots = np.nonzero(np.arange(self.limit) < lengths[:, None])
        chunk, slot, last_slot = join().tensor(np.stack([chunks, slots, lengths[chunks] - 1]))
        x = states.index_select(0, chunk)
        position = self.slot(slot) + self.length(last_slot)
        for layer in self.decoder:
            x = x + layer(unit(x) + position)
        return x


class SemiNAT(nn.Module):
    tree = True

    def __init__(self, backbone: Model, shape: Shape) -> None:
        super().__init__()
        self.backbone, self.shape = backbone, shape
        self.new = NewParts(shape, backbone.config.hidden_size)

    def states(self, layout: Layout, chunker: Chunker, device: torch.device) -> Tensor:
        """The backbone's state at each of the layout's sources."""
        assert layout.positions is not None
        lm = self.backbone.base
        tokens = join().tensor(chunker.tokens(layout.ids)).to(device)
        embeddings = lm.get_input_embeddings()(tokens.clamp(min=0))
        vectors = self.new.encode(embeddings, tokens >= 0).to(embeddings.dtype).view(*layout.ids.shape, -1)
        positions = join().tensor(layout.positions)
        output = lm.base_model(inputs_embeds=vectors, position_ids=positions, onepan=layout.attention, use_cache=False)
        return output.last_hidden_state.flatten(0, 1).index_select(0, join().tensor(layout.sources))

    def forward(self, batch: Batch, chunker: Chunker) -> Tensor:
        """Sums over the batch: the lengths' NLL, the tokens' NLL, and how many lengths were predicted right."""
        states = self.states(batch.layout(tree=True), chunker, batch.targets.device)
        tokens = chunker.tokens(batch.target_ids)
        lengths = (tokens >= 0).sum(1)
        length_targets = join().tensor(lengths - 1)
        length_logits = self.new.length_head(unit(states)).float()
        length_nll = F.cross_entropy(length_logits, length_targets, reduction="sum")
        targets = join().tensor(tokens[tokens >= 0])
        hidden = self.new.decode(states, lengths)
        logp = self.backbone.through_head(hidden, lambda logits, at: log_prob(logits, targets[at]), summed=True)
        return torch.stack([length_nll, -logp[0, 0], (length_logits.argmax(-1) == length_targets).sum()])

    @torch.no_grad()
    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        chunker: Chunker,
        options: Options,
        confidence: float = 0.0,
        seed: int = 0,
    ) -> list[list[Chunk]]:
        """Each answer's chunks. A round is: length, tokens, encode, and one cached step of the backbone."""
        device = self.new.slot.weight.device
        answers: list[list[Chunk]] = [[] for _ in prompts]
        randoms = [np.random.default_rng([seed, n]) for n in range(len(prompts) if options.temperature else 0)]
        context = self.backbone.config.max_position_embeddings
        room = [min(options.max_new_tokens, context - len(prompt)) for prompt in prompts]
        for start in range(0, len(prompts), options.sample_batch):
            active, numbered = list(range(len(prompts))[start : start + options.sample_batch]), chunker.fresh()
            cache = TreeDecoder(lambda layout, c=numbered: self.states(layout, c, device), device)  # type: ignore[misc]
            states = cache.prefill([numbered.prompt(prompts[n]) for n in active])
            while True:
                draws = [randoms[n] for n in active] if randoms else []
                length_logits = self.new.length_head(unit(states)).float()
                counts = (1 + options.draw(options.shaped(length_logits), draws)).tolist()
                logits = self.backbone.base.get_output_embeddings()(self.new.decode(states, np.array(counts))).float()
                per_slot = [random for random, count in zip(draws, counts) for _ in range(count)]
                tokens = options.draw(options.shaped(logits), per_slot)
                unsure = (log_prob(logits, tokens).exp() < confidence).tolist() if confidence else None
                ids = tokens.tolist()
                for n, end, count in zip(active, itertools.accumulate(counts), counts):
                    chunk = ids[end - count : end][: room[n]]
                    for k in range(1, len(chunk)):
                        if chunk[k - 1] in options.stop or (unsure and unsure[end - count + k]):
                            chunk = chunk[:k]
                            break
                    answers[n].append(tuple(chunk))
                    room[n] = 0 if chunk[-1] in options.stop else room[n] - len(chunk)
                if not (keep := cache.survivors([room[n] > 0 for n in active])):
                    break
                active = [active[k] for k in keep]
                states = cache.step(keep, [numbered.number(answers[n][-1]) for n in active])
        return answers


def shape_of(source: Source, cfg: Config) -> Shape:
    kind = source.config.model_type
    require(kind in BACKBONES, f"{source.name} is a {kind} model; the backbone must be one of {', '.join(BACKBONES)}")
    given = {name: value for name in asdict(Shape()) if (value := getattr(cfg, name)) is not None}
    if not (path := Path(source.name, SHAPE_FILE)).exists():
        return Shape(**given)
    with source.loading(SHAPE_FILE):
        stored = json.loads(path.read_bytes())
        require(stored.pop("format") <= FORMAT, f"{path} was written by a newer onepan")
        shape = Shape(**stored)
    for name, value in given.items():
        spelled = "--" + name.replace("_", "-")
        require(value == stored[name], f"{spelled} is {value}, but {source.name} was made with {stored[name]}")
    return shape


def build(backbone: Model, source: Source, shape: Shape, seed: int = 0) -> SemiNAT:
    is_usable = backbone.features.tree and backbone.features.head
    require(is_usable, f"{source.name} cannot be a backbone without the prefix tree and the chunked head")
    torch.manual_seed(seed)
    model = SemiNAT(backbone, shape)
    if Path(source.name, SHAPE_FILE).exists() and source.seed is None:
        with source.loading(WEIGHTS_FILE):
            exported = Path(source.name, WEIGHTS_FILE)  # a checkpoint has them among its extras
            model.new.load_state_dict(load_file(exported) if exported.exists() else source.extra("new"))
    return model


def save_new_parts(model: nn.Module, folder: Path) -> PreTrainedModel:
    """An export is the backbone as a stock model, and the new parts beside it."""
    assert isinstance(model, SemiNAT)
    save_file(model.new.state_dict(), folder / WEIGHTS_FILE)
    (folder / SHAPE_FILE).write_bytes(model.shape.stored())
    return model.backbone.lm


def load_export(cfg: Config) -> tuple[SemiNAT, Encoder, Chunker]:
    """The export in --model, ready to generate."""
    is_export = Path(cfg.model, SHAPE_FILE).exists()
    require(is_export, f"{cfg.model} has no {SHAPE_FILE}: generating needs this recipe's export or checkpoint")
    source = Source.of(cfg)
    encoder = Encoder(source.tokenizer, source.context)
    encoder.follow(cfg)
    shape = shape_of(source, cfg)
    model = build(Model.frozen(source, cfg), source, shape)
    model.new.to(model.backbone.base.dtype)
    chunker = Chunker.of(shape, source.tokenizer, encoder.stop_ids(source.generation_config))
    return model.to(join().device).eval(), encoder, chunker


def answer(cfg: Config) -> None:
    require(join().size == 1, "generating needs one process; run it with python, not torchrun")
    model, encoder, chunker = load_export(cfg)
    longest = encoder.max_length - 1
    problems = [] if cfg.prompt else PromptData.read(cfg.data, encoder, longest, cfg.prompt_column)
    prompts = [problem.ids.tolist() for problem in problems]
    prompts += [encoder.prompt(encoder.question(Row("--prompt", text))) for text in cfg.prompt]
    require(max(map(len, prompts)) <= longest, "--prompt fills the model's context")
    options = Options(
        stop=list(chunker.stop),
        max_new_tokens=cfg.max_new_tokens,
        temperature=cfg.temperature,
        top_p=cfg.top_p,
        sample_batch=cfg.sample_batch,
    )
    tokenizer = encoder.tokenizer
    silent = {*chunker.stop, tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
    for n, chunks in enumerate(model.generate(prompts, chunker, options, cfg.confidence, cfg.seed)):
        text = tokenizer.decode([token for chunk in chunks for token in chunk if token not in silent])
        say(text if cfg.prompt else json.dumps({"prompt": problems[n].prompt, "completion": text}))


def make_optimizer(parameters: dict[str, Tensor], cfg: Config) -> torch.optim.Optimizer:
    groups = decay_groups(parameters, cfg.weight_decay, lrs={"new.": cfg.new_parts_lr or cfg.lr})
    return torch.optim.AdamW(groups, cfg.lr, cfg.betas, cfg.eps, fused=True)


def exact_matches(engine: Engine, examples: Sequence[Example], words: Chunker, cfg: Config) -> int:
    """How many of the examples' last answers are generated token for token."""
    prompts, references = [], []
    for example in examples:
        ids, is_target = example.branches[-1]
        start = np.flatnonzero(~is_target)[-1] + 1
        prompts.append(ids[:start].tolist())
        references.append(ids[start:].tolist())
    longest = max(map(len, references), default=1)  # an answer that has outgrown its reference is wrong already
    greedy = Options(stop=list(words.stop), max_new_tokens=longest, sample_batch=cfg.sample_batch)
    with engine.gathered() as model:
        answers = model.generate(prompts, words, greedy, cfg.confidence)
    return sum([*itertools.chain(*chunks)] == reference for chunks, reference in zip(answers, references))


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
    metrics.add(exact=exact_matches(engine, rows[join().share(len(rows))], words, cfg))
    totals = metrics.pop()
    return {
        "loss": totals["length_nll"] / n_chunks + totals["token_nll"] / n_tokens,
        "length_loss": totals["length_nll"] / n_chunks,
        "nat_loss": totals["token_nll"] / n_tokens,
        "nll_bound": (totals["length_nll"] + totals["token_nll"]) / n_tokens,
        "length_accuracy": totals["right_lengths"] / n_chunks,
        "mean_chunk_length": n_tokens / n_chunks,
        "exact_match": totals["exact"] / len(rows),
    }


def main(cfg: Config) -> None:
    if cfg.prompt or cfg.generate:
        return answer(cfg)
    require(cfg.context_parallel == 1, "--context-parallel splits tokens, and this recipe's backbone runs on chunks")
    encoder = Encoder.of(cfg, replace(Source.of(cfg), seed=cfg.seed if cfg.fresh_weights else None))
    source = encoder.source
    shape = shape_of(source, cfg)
    data = ChatData(cfg, encoder, lambda row: encoder.example(encoder.conversation(row)))
    plan = Plan(cfg, join().size, data.sizes, cfg.weights)
    if cfg.dry_run:
        return Run.preview(cfg, plan, source, data.lengths)
    run = Run("seminat_fsdp", cfg, plan, {"model": source.fingerprint(), **data.fingerprints})
    if run.finished:
        return
    run.attached[SHAPE_FILE] = shape.stored()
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
        examples = [chunker.example(row) for row in rows]
        n_chunks = sum(example.n_targets for example in examples)
        n_tokens = sum(row.n_targets for row in rows)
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
