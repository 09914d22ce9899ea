"""(Continued) pretraining on packed blocks.

    loss = -(1 / N) x sum over the N targets of the update of log p(token | the tokens before it in its document)

Attention and positions restart after each end-of-text token, as in Llama 3 (arXiv 2407.21783). A block is one
example. --data names folders written by data_tools/pack.py: a manifest.json beside .npy shards.

    torchrun --nproc-per-node 8 recipes/cpt_packed.py --model Qwen/Qwen3-0.6B --data packed --out runs/cpt
"""

import gc
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from common import cli, experts, models, vocab
from common import engine as engines
from common.export import export
from common.flags import Flags
from common.messages import require, say
from common.run import Finished, Run
from common.schedule import Plan
from common.tree import Example, branch
from common.world import join
from data_tools.packed import Blocks, Packed

Place = tuple[Blocks, int, int]  # a split, a block's number in it, and the id that ends a document there


@dataclass(kw_only=True)
class Config(Flags):
    data: list[str]
    """Packed folders."""
    weights: list[float] = field(default_factory=list)
    """Each folder's share of the blocks. By default, in proportion to size."""
    weight_decay: float = 0.1
    micro_tokens: int = 8192
    plain_blocks: bool = False
    """Let attention and positions run across the documents of a block."""
    eval_max_batches: int = 0
    """Evaluate on at most this many x --batch-size blocks, evenly spaced (0: all)."""
    eval_only: bool = False
    """Log the held-out figures of --model, and train nothing."""
    num_workers: int = 2
    """Threads that read an update's blocks (0: none)."""
    embeddings_only_steps: int = 0
    """First train the embeddings and the head alone for this many extra steps, as after a tokenizer swap."""
    embeddings_lr: float = 1e-3
    """Peak learning rate of that phase, which has its own schedule and goes to <out>/embeddings."""
    yarn_factor: float = 1.0
    """Stretch the model's context this many times with YaRN (arXiv 2309.00071)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        cli.at_least(self, 0, "eval_max_batches", "num_workers", "embeddings_only_steps", "embeddings_lr")
        cli.at_least(self, 1, "yarn_factor")


def stretch_context(source: models.Source, factor: float) -> None:
    config = source.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    require(
        rope.get("rope_type") in ("default", "yarn"), f"--yarn-factor needs plain RoPE or YaRN, unlike {source.name}"
    )
    original = rope.get("original_max_position_embeddings", config.max_position_embeddings)
    config.max_position_embeddings = round(config.max_position_embeddings * factor)
    stretched = {"factor": config.max_position_embeddings / original, "original_max_position_embeddings": original}
    config.rope_parameters = {**rope, "rope_type": "yarn", **stretched}


class Corpus:
    """The blocks of some packed folders, numbered end to end, and the blocks held out from them."""

    def __init__(self, cfg: Config, source: models.Source) -> None:
        self.source = source
        self.folders = [self.open(name) for name in cfg.data]
        self.eval_folders = [self.open(name) for name in cfg.eval_data]
        self.sizes = [len(folder.train) for folder in self.folders]
        splits = [(f.eval if len(f.eval) else f.train, self.eos(f)) for f in self.eval_folders]
        splits = splits or [(f.eval, self.eos(f)) for f in self.folders]
        if not any(len(blocks) for blocks, _ in splits):  # a manifest without eval shards: keep each folder's tail
            self.sizes = [size - min(256, math.ceil(size / 100)) * (size >= 20) for size in self.sizes]
            tails = zip(self.folders, self.sizes)
            self.held_out = [(f.train, n, self.eos(f)) for f, size in tails for n in range(size, len(f.train))]
            say(f"--data has no eval shards: {len(self.held_out)} of its last blocks are held out")
        else:
            self.held_out = [(blocks, n, eos) for blocks, eos in splits for n in range(len(blocks))]
        limit = cfg.eval_max_batches * cfg.batch_size
        if 0 < limit < len(self.held_out):
            self.held_out = [self.held_out[n * len(self.held_out) // limit] for n in range(limit)]

    def open(self, name: str) -> Packed:
        folder, source = Packed(name, self.source.vocab_size), self.source
        packed_with = folder.manifest.get("tokenizer_fingerprint")
        require(
            packed_with is None or packed_with == vocab.fingerprint(source.tokenizer),
            f"{name} was packed with another tokenizer ({folder.manifest.get('tokenizer_name')}) than {source.name}'s",
        )
        require(
            folder.seq_len <= (source.context or folder.seq_len),
            f"{name} has blocks of {folder.seq_len}, longer than the context of {source.name}, {source.context}; "
            "pack with a lower --seq-len, or pass --yarn-factor",
        )
        return folder

    def eos(self, folder: Packed) -> int:
        return folder.manifest.get("eos_token_id", self.source.tokenizer.eos_token_id)

    def place(self, row: int) -> Place:
        for folder, size in zip(self.folders, self.sizes):
            if row < size:
                return folder.train, row, self.eos(folder)
            row -= size
        raise IndexError(row)

    def fingerprints(self) -> dict[str, str]:
        folders = {"data": self.folders, "eval_data": self.eval_folders}
        return {name: " ".join(f.train.scan() + f.eval.scan() for f in group) for name, group in folders.items()}


def train(cfg: Config, embeddings_only: bool = False) -> None:
    world = join()
    source = models.Source.of(cfg)
    if cfg.yarn_factor > 1 or cfg.embeddings_only_steps:
        require(
            not cfg.lora_r and not source.is_adapter, "--yarn-factor and --embeddings-only-steps do not go with LoRA"
        )
    if cfg.yarn_factor > 1:
        stretch_context(source, cfg.yarn_factor)
    corpus = Corpus(cfg, source)
    plan = Plan(cfg, world.size, corpus.sizes, cfg.weights)
    inputs = world.on_main(lambda: {"model": source.fingerprint(), **corpus.fingerprints()})
    run = Run("cpt_packed", cfg, world, plan, inputs, free=("eval_max_batches", "num_workers"))
    model = models.trainable(source, cfg, world)
    if embeddings_only:
        model.requires_grad_(False)
        model.base.get_input_embeddings().requires_grad_(True)
        model.base.get_output_embeddings().requires_grad_(True)
    engine = engines.start(model, cfg, world)
    byte_counts = np.array([len(text) for text in vocab.token_bytes(source.tokenizer)] + [0] * source.vocab_size)
    readers = ThreadPoolExecutor(max(1, cfg.num_workers))

    def examples_at(places: Sequence[Place]) -> list[Example]:
        examples = []
        blocks = (readers.map if cfg.num_workers else map)(lambda place: place[0][place[1]], places)
        for ids, (_, _, eos) in zip(blocks, places):
            documents = [ids] if cfg.plain_blocks else np.split(ids, np.flatnonzero(ids[:-1] == eos) + 1)
            branches = [branch(document) for document in documents]
            # On stock rows, a block kept together would pad every short document to the length of its longest.
            examples += [Example(branches)] if model.tree else [Example([b]) for b in branches]
        return examples

    def evaluate() -> dict[str, float]:
        nats, n_targets, n_bytes = 0.0, 0, 0
        for start in range(0, len(corpus.held_out), 64 * world.size):
            for batch in engine.evaluate(examples_at(corpus.held_out[start : start + 64 * world.size])):
                nats -= engine(batch).score.double().sum()
                n_targets += len(batch.targets)
                n_bytes += int(byte_counts[batch.target_ids].sum())
        nats, targets, size = world.sum(nats, n_targets, n_bytes)
        if not targets:
            return {}
        loss = nats / targets
        return {"loss": loss, "ppl": math.exp(min(loss, 700)), "bits_per_byte": nats / math.log(2) / max(1, size)}

    if not run.resume(engine):
        run.log_eval("initial_eval", evaluate())
    if cfg.eval_only:
        return run.close()
    for step in run.steps():
        examples = examples_at([corpus.place(row) for row in plan.rows(step)])
        n_targets = max(1, sum(example.n_targets for example in examples))
        routing = experts.Tally(cfg.balance_coef, len(examples))
        total = 0.0
        for batch in engine.accumulate(examples):
            out = engine(batch, summed=True)  # the sum of the targets' log-probabilities
            loss = -out.score / n_targets + routing.loss(out)
            engine.backward(loss)
            total += loss.detach()
        grad_norm = engine.step(plan.lr(step))
        tokens = sum(example.n_tokens for example in examples)
        run.log_train(loss=world.sum(total)[0], grad_norm=grad_norm, tokens=tokens, **routing.figures(world))
        if run.eval_due():
            run.log_eval("eval", evaluate())
        run.end_step(engine)
    run.log_eval("final_eval", evaluate())
    export(engine, source.tokenizer, cfg.out)
    run.finish()


def main(cfg: Config) -> None:
    if cfg.embeddings_only_steps and not cfg.eval_only:
        first = replace(cfg, out=f"{cfg.out}/embeddings", max_steps=cfg.embeddings_only_steps, epochs=None)
        taken = Path(cfg.out, "train_log.jsonl").exists() or Path(cfg.out, "config.json").exists()
        require(not taken or Path(first.out).exists(), f"--out {cfg.out} holds another run or a model")
        with suppress(Finished):
            train(replace(first, lr=cfg.embeddings_lr, seed=cfg.seed + 1), embeddings_only=True)
        gc.collect()  # the first phase's engine holds its memory in reference cycles
        cfg = replace(cfg, model=first.out, yarn_factor=1.0)
    train(cfg)


if __name__ == "__main__":
    cli.launch(main, Config)
