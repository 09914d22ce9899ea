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
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from common import chat, cli, files, head, models, prompts, sampling, shapes, vocab
from common import engine as engines
from common.decoding import TreeDecoder
from common.examples import ChatData, ChatFlags, encoder_for
from common.export import save_pretrained
from common.forward import TreeLM
from common.messages import UserError, first_line, require, say
from common.rows import Row
from common.run import Run
from common.schedule import Plan
from common.tree import Batch, Branch, Example, Layout
from common.world import World, join, to_device

ALIASES = {"model_path": "model", "data_path": "data", "save_path": "out", "run_name": "wandb_run_name"}
BACKBONES = ("olmo2", "llama", "qwen2", "qwen3")
SHAPE_FILE, WEIGHTS_FILE, FORMAT = "seminat_config.json", "seminat.safetensors", 1

Chunk = tuple[int, ...]


@dataclass(kw_only=True)
class Config(ChatFlags):
    data: list[str] = field(default_factory=list)
    out: str = ""
    chunk_size_limit: int | None = None
    """K, the most tokens in a chunk. 4 for a new model; an export brings its own, as for the next two."""
    chunking: Literal["words", "fixed"] | None = None
    """words (for a new model) fills a chunk with whole words; fixed cuts every K tokens."""
    decoder_layers: int | None = None
    """2 for a new model."""
    fresh_weights: bool = False
    """Take only the architecture and tokenizer of --model."""
    new_parts_lr: float | None = None
    """Peak learning rate of the encoder, length head and decoder; --lr by default."""
    use_lora: bool = False
    """The same as --lora-r 16."""
    save_name: str = ""
    """A subfolder of --out."""
    data_type: str = ""
    """A label for the data's format, which is recognised without it."""
    data_processess_num: int = 0
    """Has no effect: the ranks share the encoding."""

    prompt: list[str] = field(default_factory=list)
    """Do not train; answer these with the export in --model."""
    generate: bool = False
    """Do not train; answer the prompts in --data."""
    confidence: float = 0.0
    """End a chunk before the first later token whose probability is below this. See docs/seminat.md first."""
    temperature: float = 0.0
    """0 is greedy. Evaluation always is."""
    top_p: float = 1.0
    max_new_tokens: int = 256
    sample_batch: int = 128

    engine: Literal["ddp", "fsdp", "zero1", "zero2", "zero3"] = "fsdp"
    grad_accum: int = 1
    batch_size: int = 8
    lr: float = 1e-4

    def __post_init__(self) -> None:
        self.data = self.data or self.prompt
        require(self.out or self.prompt or self.generate, "--out is needed to train")
        self.out = str(Path(self.out, self.save_name))
        self.lora_r = self.lora_r or 16 * self.use_lora
        super().__post_init__()
        cli.between(self, 1, 64, "chunk_size_limit", "decoder_layers")
        cli.between(self, 0, 1, "confidence")
        cli.at_least(self, 0, "new_parts_lr")
        require(not self.new_parts_lr or self.lr, "--new-parts-lr needs an --lr above 0")
        require(not (self.fresh_weights and self.lora_r), "LoRA on --fresh-weights would leave the backbone random")


@dataclass(frozen=True)
class Shape:
    chunk_size_limit: int = 4
    chunking: str = "words"
    decoder_layers: int = 2


class Chunker:
    """Cuts tokens into chunks and numbers them. As sequences of those numbers, examples fit the prefix tree."""

    def __init__(self, shape: Shape, starts_word: np.ndarray, stop: Sequence[int]) -> None:
        self.shape, self.starts_word, self.stop = shape, starts_word, set(stop)
        self.limit = shape.chunk_size_limit
        self.numbers: dict[Chunk, int] = {(0,): 0}  # an idle rank runs chunk 0
        self.chunks: list[Chunk] = [(0,)]

    @classmethod
    def of(cls, shape: Shape, tokenizer: Any, stop: Sequence[int]) -> "Chunker":
        starts = [text[:1].isspace() or shape.chunking == "fixed" for text in vocab.token_bytes(tokenizer)]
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
            branches.append(Branch(np.concatenate(parts), np.array(marks)))
        return Example(branches)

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
        chunk, slot, last_slot = to_device(np.stack([chunks, slots, lengths[chunks] - 1]), states.device)
        x, place = states.index_select(0, chunk), self.slot(slot) + self.length(last_slot)
        for layer in self.decoder:
            x = x + layer(unit(x) + place)
        return x


class SemiNAT(nn.Module):
    tree = True

    def __init__(self, backbone: TreeLM, shape: Shape) -> None:
        super().__init__()
        self.backbone, self.shape = backbone, shape
        self.new = NewParts(shape, backbone.config.hidden_size)

    def states(self, layout: Layout, chunker: Chunker, device: torch.device) -> Tensor:
        """The backbone's state at each of the layout's sources."""
        tokens, lm = to_device(chunker.tokens(layout.ids), device), self.backbone.base
        embeddings = lm.get_input_embeddings()(tokens.clamp(min=0))
        vectors = self.new.encode(embeddings, tokens >= 0).to(embeddings.dtype).view(*layout.ids.shape, -1)
        positions, sources = (to_device(x, device) for x in (layout.positions, layout.sources))
        output = lm.base_model(inputs_embeds=vectors, position_ids=positions, onepan=layout.attention, use_cache=False)
        return output.last_hidden_state.flatten(0, 1).index_select(0, sources)

    def forward(self, batch: Batch, chunker: Chunker) -> Tensor:
        """Sums over the batch: the lengths' NLL, the tokens' NLL, and how many lengths were predicted right."""
        states = self.states(batch.layout(tree=True), chunker, batch.targets.device)
        tokens = chunker.tokens(batch.target_ids)
        lengths, targets = (to_device(x, states.device) for x in ((tokens >= 0).sum(1), tokens[tokens >= 0]))
        length_logits = self.new.length_head(unit(states)).float()
        hidden = self.new.decode(states, (tokens >= 0).sum(1))
        logp = self.backbone.through_head(hidden, lambda logits, at: head.log_prob(logits, targets[at]), summed=True)
        length_nll = F.cross_entropy(length_logits, lengths - 1, reduction="sum")
        return torch.stack([length_nll, -logp[0, 0], (length_logits.argmax(-1) == lengths - 1).sum()])

    @torch.no_grad()
    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        chunker: Chunker,
        options: sampling.Options,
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
            states = cache.prefill([numbered.prompt(prompts[n]) for n in active], options.max_new_tokens)
            while True:
                draws = [randoms[n] for n in active] if randoms else []
                lengths = 1 + sampling.draw(options.shaped(self.new.length_head(unit(states)).float()), options, draws)
                counts = lengths.tolist()
                logits = self.backbone.base.get_output_embeddings()(self.new.decode(states, np.array(counts))).float()
                per_slot = [random for random, count in zip(draws, counts) for _ in range(count)]
                tokens = sampling.draw(options.shaped(logits), options, per_slot)
                unsure = (head.log_prob(logits, tokens).exp() < confidence).tolist() if confidence else None
                ids = tokens.tolist()
                for n, end, count in zip(active, itertools.accumulate(counts), counts):
                    chunk = ids[end - count : end][: room[n]]
                    for k in range(1, len(chunk)):
                        if chunk[k - 1] in options.stop or (unsure and unsure[end - count + k]):
                            chunk = chunk[:k]
                            break
                    answers[n].append(tuple(chunk))
                    room[n] = 0 if chunk[-1] in options.stop else room[n] - len(chunk)
                if not (keep := sampling.survivors([room[n] > 0 for n in active])):
                    break
                active = [active[k] for k in keep]
                states = cache.step(keep, [numbered.number(answers[n][-1]) for n in active])
        return answers


def shape_of(source: models.Source, cfg: Config) -> Shape:
    kind = source.config.model_type
    require(kind in BACKBONES, f"{source.name} is a {kind} model; the backbone must be one of {', '.join(BACKBONES)}")
    given = {name: value for name in asdict(Shape()) if (value := getattr(cfg, name)) is not None}
    if not (path := Path(source.name, SHAPE_FILE)).exists():
        return Shape(**given)
    try:
        stored = json.loads(path.read_bytes())
        require(stored.pop("format") <= FORMAT, f"{path} was written by a newer onepan")
        shape = Shape(**stored)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged: {first_line(error)}") from None
    for name, value in given.items():
        require(value == stored[name], f"{cli.flag(name)} is {value}, but {source.name} was made with {stored[name]}")
    return shape


def build(backbone: TreeLM, source: models.Source, shape: Shape, seed: int = 0) -> SemiNAT:
    require(backbone.tree, f"{source.name} cannot be a backbone, since it does not run as a prefix tree")
    torch.manual_seed(seed)
    model = SemiNAT(backbone, shape)
    if Path(source.name, SHAPE_FILE).exists() and source.seed is None:
        try:
            model.new.load_state_dict(load_file(Path(source.name, WEIGHTS_FILE)))
        except (OSError, SafetensorError, RuntimeError) as error:
            raise UserError(f"{source.name}: cannot load {WEIGHTS_FILE}: {first_line(error)}") from None
    return model


def load(folder: str, world: World, cfg: Config) -> tuple[SemiNAT, chat.Encoder, Chunker]:
    """An export, ready to generate."""
    require(Path(folder, SHAPE_FILE).exists(), f"{folder} has no {SHAPE_FILE}: generating needs this recipe's export")
    source = replace(models.Source.of(cfg), name=folder)
    shape, encoder = shape_of(source, cfg), chat.Encoder(source.tokenizer, source.context)
    model = build(models.frozen(source, world, cfg.dtype), source, shape)
    model.new.to(models.compute_dtype(cfg.dtype, world.device))
    stop = encoder.stop_ids(model.backbone.base.generation_config)
    return model.to(world.device).eval(), encoder, Chunker.of(shape, source.tokenizer, stop)


def export(engine: engines.Engine, tokenizer: Any, folder: Path) -> None:
    """The backbone as a stock model, with any adapter folded in, and the new parts beside it."""
    device, dtype = torch.device("cpu") if engine.world.is_main else None, models.DTYPES[engine.cfg.export_dtype]
    model = engine.whole_copy(list(engine.shapes), device, torch.float32)

    def write() -> None:
        lm = model.backbone.lm
        save_pretrained((lm.merge_and_unload() if hasattr(lm, "peft_config") else lm).to(dtype), tokenizer, folder)
        with files.staged(folder) as partial:
            save_file(model.new.to(dtype).state_dict(), partial / WEIGHTS_FILE)
            files.write_json(partial / SHAPE_FILE, {"format": FORMAT, **asdict(model.shape)})

    engine.world.on_main(write)


def answer_prompts(cfg: Config, world: World, options: sampling.Options) -> None:
    require(world.size == 1, "generating needs one process; run it with python, not torchrun")
    model, encoder, chunker = load(cfg.model, world, cfg)
    longest = encoder.max_length - 1
    problems = [] if cfg.prompt else prompts.read(cfg.data, encoder, longest, cfg.prompt_column)
    ids = [p.ids.tolist() for p in problems] + [encoder.prompt(shapes.prompt(Row("--prompt", p))) for p in cfg.prompt]
    require(max(map(len, ids)) <= longest, "--prompt fills the model's context")
    answers = model.generate(ids, chunker, replace(options, stop=list(chunker.stop)), cfg.confidence, cfg.seed)
    for n, chunks in enumerate(answers):
        tokens = [token for chunk in chunks for token in chunk if token not in chunker.stop]
        text = encoder.tokenizer.decode(tokens, skip_special_tokens=True)
        say(text if cfg.prompt else json.dumps({"prompt": problems[n].prompt, "completion": text}))


def main(cfg: Config) -> None:
    world = join()
    shared = {name: getattr(cfg, name) for name in ("max_new_tokens", "temperature", "top_p", "sample_batch")}
    options = sampling.Options(stop=(), **shared)
    if cfg.prompt or cfg.generate:
        return answer_prompts(cfg, world, options)
    source = replace(models.Source.of(cfg), seed=cfg.seed if cfg.fresh_weights else None)
    shape, encoder = shape_of(source, cfg), encoder_for(source, cfg)
    data = ChatData(cfg, encoder, world)
    plan = Plan(cfg, world.size, data.sizes, cfg.weights)
    if cfg.dry_run:
        return
    free = ["confidence", *shared, "data_type", "data_processess_num", "save_name"]
    run = Run("seminat_fsdp", cfg, world, plan, {"model": source.fingerprint(), **data.fingerprints}, free)
    backbone = models.trainable(source, cfg, world)
    greedy = replace(options, temperature=0, stop=chat.teach_stopping(backbone, encoder, world))
    words = Chunker.of(shape, source.tokenizer, greedy.stop)
    boost = {"new.": cfg.new_parts_lr / cfg.lr} if cfg.new_parts_lr else {}
    engine = engines.start(build(backbone, source, shape, cfg.seed), cfg, world, lr_scales=boost)
    engine.micro_tokens = max(1, cfg.micro_tokens // shape.chunk_size_limit)  # the engine counts chunks

    def chunked(examples: Sequence[Example]) -> tuple[list[Example], Chunker, Tensor]:
        """The examples as chunks, and the denominators of the model's three sums."""
        chunker = words.fresh()
        as_chunks = [chunker.example(example) for example in examples]
        n_chunks, n_tokens = (sum(example.n_targets for example in group) for group in (as_chunks, examples))
        return as_chunks, chunker, to_device([n_chunks, n_tokens, n_chunks], world.device)

    def exact_matches() -> int:
        """On this rank's share of the held-out rows: is the last answer generated token for token?"""
        lasts = [example.branches[-1] for example in data.held_out[world.share(len(data.held_out))]]
        starts = [int(np.flatnonzero(~b.is_target)[-1]) + 1 for b in lasts]
        # An answer that has outgrown its reference is wrong already.
        longest = max((len(b.ids) - start for b, start in zip(lasts, starts)), default=1)
        with engine.gathered() as model:
            asked = [b.ids[:start].tolist() for b, start in zip(lasts, starts)]
            answers = model.generate(asked, words, replace(greedy, max_new_tokens=longest), cfg.confidence)
        return sum([*itertools.chain(*got)] == b.ids[start:].tolist() for got, b, start in zip(answers, lasts, starts))

    def evaluate() -> dict[str, float]:
        if not data.held_out:
            return {}
        examples, chunker, counts = chunked(data.held_out)
        sums = torch.stack([engine(batch, chunker) for batch in engine.evaluate(examples)]).sum(0)
        length_nll, token_nll, right_lengths, exact = world.sum(*sums, exact_matches())
        n_chunks, n_tokens, _ = counts.tolist()
        return {
            "loss": length_nll / n_chunks + token_nll / n_tokens,
            "length_loss": length_nll / n_chunks,
            "nat_loss": token_nll / n_tokens,
            "nll_bound": (length_nll + token_nll) / n_tokens,
            "length_accuracy": right_lengths / n_chunks,
            "mean_chunk_length": n_tokens / n_chunks,
            "exact_match": exact / len(examples),
        }

    if not run.resume(engine):
        run.log_eval("initial_eval", evaluate())
    for step in run.steps():
        rows = [data[row] for row in plan.rows(step)]
        examples, chunker, counts = chunked(rows)
        means = torch.zeros(3, device=world.device)
        for batch in engine.accumulate(examples):
            terms = engine(batch, chunker) / counts
            engine.backward(terms[0] + terms[1])
            means += terms.detach()
        grad_norm = engine.step(plan.lr(step))
        length_loss, nat_loss, _ = world.sum(*means)
        losses = {"loss": length_loss + nat_loss, "length_loss": length_loss, "nat_loss": nat_loss}
        run.log_train(grad_norm=grad_norm, tokens=sum(example.n_tokens for example in rows), **losses)
        if run.eval_due():
            run.log_eval("eval", evaluate())
        run.end_step(engine)
    run.log_eval("final_eval", evaluate())
    export(engine, source.tokenizer, run.out)
    run.finish()


if __name__ == "__main__":
    cli.launch(main, Config, ALIASES)
