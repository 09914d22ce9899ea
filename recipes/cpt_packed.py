"""(Continued) pretraining on packed blocks.

    loss = -(1 / N) x sum over the N targets of the update of log p(token | the tokens before it in its document)

Attention and positions restart after each end-of-text token, as in Llama 3 (arXiv 2407.21783). A block is one
example. --data names folders written by data_tools/pack.py: a manifest.json beside .npy shards.

    torchrun --nproc-per-node 8 recipes/cpt_packed.py --model Qwen/Qwen3-0.6B --data packed --out runs/cpt
"""

import gc
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from common import Engine, Example, Flags, Metrics, Model, Plan, Run, Source, decay_groups, flag, join, launch, require
from data_tools import PackedData


@dataclass(kw_only=True)
class Config(Flags):
    data: list[str]
    """Packed folders."""
    weights: list[float] = flag([])
    """Each folder's share of the blocks. By default, in proportion to size."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """muon takes the hidden matrices, at AdamW's size of update, and leaves it the embeddings, head and vectors."""
    weight_decay: float = 0.1
    micro_tokens: int = 8192
    plain_blocks: bool = False
    """Let attention and positions run across the documents of a block."""
    eval_max_batches: int = flag(0, at_least=0, may_change=True)
    """Evaluate on at most this many x --batch-size blocks, evenly spaced (0: all)."""
    eval_only: bool = False
    """Log the held-out metrics of --model, and train nothing."""
    num_workers: int = flag(2, at_least=0, may_change=True)
    """Threads that read an update's blocks (0: none)."""
    embeddings_only_steps: int = flag(0, at_least=0)
    """First train the embeddings and the head alone for this many extra steps, as after a tokenizer swap."""
    embeddings_lr: float = flag(1e-3, at_least=0)
    """Peak learning rate of that phase, which has its own schedule and goes to <out>/embeddings."""
    yarn_factor: float = flag(1.0, at_least=1)
    """Stretch the model's context this many times with YaRN (arXiv 2309.00071)."""


def examples_of(blocks: Sequence[tuple[np.ndarray, int]], engine: Engine, cfg: Config) -> list[Example]:
    examples = []
    for ids, eos in blocks:
        documents = [ids] if cfg.plain_blocks else np.split(ids, np.flatnonzero(ids[:-1] == eos) + 1)
        if engine.tree:
            examples.append(Example.of(*documents))
        else:  # kept together, every short document would be padded to the length of the longest
            examples += [Example.of(document) for document in documents]
    return examples


def make_optimizer(parameters: dict[str, Tensor], model: Model, cfg: Config) -> list[torch.optim.Optimizer]:
    matrices = {}
    if cfg.optimizer == "muon":  # arXiv 2502.16982
        head = model.base.get_output_embeddings()
        modules = model.base.named_modules()
        ends = tuple(f"{name}." for name, module in modules if module is head or isinstance(module, nn.Embedding))
        matrices = {name: p for name, p in parameters.items() if p.ndim == 2 and not name.startswith(ends)}
    others = {name: p for name, p in parameters.items() if name not in matrices}
    optimizers: list[torch.optim.Optimizer] = []
    if matrices:
        groups = decay_groups(matrices, cfg.weight_decay)
        optimizers.append(torch.optim.Muon(groups, cfg.lr, adjust_lr_fn="match_rms_adamw"))
    if others:
        groups = decay_groups(others, cfg.weight_decay)
        optimizers.append(torch.optim.AdamW(groups, cfg.lr, cfg.betas, cfg.eps, fused=True))
    return optimizers


def evaluate(engine: Engine, held_out: Sequence, data: PackedData, cfg: Config) -> dict[str, float]:
    metrics = Metrics()
    stride = 64 * join().size
    for start in range(0, len(held_out), stride):
        examples = examples_of(data.read(held_out[start : start + stride]), engine, cfg)
        for batch in engine.evaluate(examples):
            n_bytes = int(data.token_sizes[batch.target_ids].sum())
            metrics.add(nats=-engine(batch).logp, targets=len(batch.targets), bytes=n_bytes)
    totals = metrics.pop()
    if not totals.get("targets"):
        return {}
    loss = totals["nats"] / totals["targets"]
    bits_per_byte = totals["nats"] / math.log(2) / max(1, totals["bytes"])
    return {"loss": loss, "ppl": math.exp(min(loss, 700)), "bits_per_byte": bits_per_byte}


def train(cfg: Config, embeddings_only: bool = False) -> None:
    source = Source.of(cfg)
    if cfg.lora_r or source.is_adapter:
        is_plain = cfg.yarn_factor == 1 and not cfg.embeddings_only_steps
        require(is_plain, "--yarn-factor and --embeddings-only-steps do not go with LoRA")
    if cfg.yarn_factor > 1:
        source.stretch_context(cfg.yarn_factor)
    data = PackedData(source, cfg.data, cfg.eval_data, cfg.eval_max_batches * cfg.batch_size, cfg.num_workers)
    plan = Plan(cfg, join().size, data.sizes, cfg.weights)
    if cfg.dry_run:
        return Run.preview(cfg, plan, source, data.lengths)
    run = Run("cpt_packed", cfg, plan, {"model": source.fingerprint(), **data.fingerprints}, data)
    if run.finished:  # Run.open would end the program, and a second phase may follow
        return
    model = Model.load(source, cfg)
    if embeddings_only:
        model.requires_grad_(False)
        model.base.get_input_embeddings().requires_grad_(True)
        model.base.get_output_embeddings().requires_grad_(True)
    engine = Engine(model, cfg, partial(make_optimizer, model=model, cfg=cfg))
    held_out_metrics = partial(data.held_out.by_source, partial(evaluate, engine, data=data, cfg=cfg))
    metrics = Metrics()
    if not run.resume(engine):
        run.log_eval("initial_eval", held_out_metrics())
    if cfg.eval_only:
        return run.close()

    for step in run.remaining_steps():
        examples = examples_of(data.blocks(plan.rows(step)), engine, cfg)
        n_targets = max(1, sum(example.n_targets for example in examples))
        for batch in engine.accumulate(examples):
            out = engine(batch, summed=True)  # the sum of the targets' log-probabilities
            loss = -out.logp / n_targets + out.router_loss
            engine.backward(loss)
            metrics.add(loss=loss)
        grad_norm = engine.step(plan.lr(step))
        run.log(grad_norm=grad_norm, **metrics.pop())
        if run.eval_due():
            run.log_eval("eval", held_out_metrics())
        if run.save_due():
            run.save(engine)

    run.log_eval("final_eval", held_out_metrics())
    run.export(engine)
    run.finish()


def main(cfg: Config) -> None:
    if cfg.embeddings_only_steps and not cfg.eval_only and not cfg.dry_run:
        first = replace(cfg, out=f"{cfg.out}/embeddings", max_steps=cfg.embeddings_only_steps, epochs=None)
        taken = Path(cfg.out, "train_log.jsonl").exists() or Path(cfg.out, "config.json").exists()
        require(not taken or Path(first.out).exists(), f"--out {cfg.out} holds another run or a model")
        train(replace(first, lr=cfg.embeddings_lr, seed=cfg.seed + 1), embeddings_only=True)
        gc.collect()  # the first phase's engine holds its memory in reference cycles
        cfg = replace(cfg, model=first.out, yarn_factor=1.0)
    train(cfg)


if __name__ == "__main__":
    launch(main, Config)
