"""A small GPT, written out here as a plain nn.Module and trained from random weights. Copy it to change the model.

    loss = -(1 / N) x sum over the N targets of the update of log p(token | the tokens before it in its block)

The layers are Llama's (arXiv 2302.13971): RMSNorm, rotary positions and a gated MLP. --data names folders written by
data_tools/pack.py, and --model gives only the tokenizer. The export is a state dict, which --prompt samples from.

    torchrun --nproc-per-node 8 recipes/gpt_from_scratch.py --model openai-community/gpt2 --data packed --out runs/gpt
    python recipes/gpt_from_scratch.py --out runs/gpt --prompt "ROMEO:"
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from common import (
    Batch,
    Engine,
    Example,
    Flags,
    Metrics,
    Plan,
    Run,
    Source,
    decay_groups,
    flag,
    join,
    launch,
    require,
    say,
)
from data_tools import PackedData


@dataclass(kw_only=True)
class Config(Flags):
    model: str = flag(may_change=True)  # a resume compares the vocabulary instead
    """A hub name or folder, of which only the tokenizer is used."""
    data: list[str]
    """Packed folders."""
    layers: int = flag(4, at_least=1)
    """Transformer blocks."""
    width: int = flag(256, at_least=2)
    """The hidden size."""
    heads: int = flag(4, at_least=1)
    """Attention heads."""
    dropout: float = flag(0.0, at_least=0, at_most=1)
    """The dropout rate."""
    prompt: str | None = None
    """Do not train; continue this text with the finished run in --out."""
    max_new_tokens: int = flag(200, at_least=1, may_change=True)
    """Tokens to write after --prompt."""
    temperature: float = flag(0.8, above=0, may_change=True)
    """The temperature for --prompt."""
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.width % (2 * self.heads) == 0, "--width must be a multiple of twice --heads")
        require(not self.lora_r and self.context_parallel == 1, "this recipe has no --lora-r or --context-parallel")

    def trains_model(self) -> bool:
        return False


def rotated(x: Tensor) -> Tensor:
    """Apply rotary positions to [blocks, heads, length, head width]."""
    length, half = x.shape[2], x.shape[3] // 2
    frequencies = 10_000 ** (-torch.arange(half, device=x.device) / half)
    angles = torch.arange(length, device=x.device)[:, None] * frequencies  # [length, half], in fp32
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Layer(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.heads = cfg.heads
        self.attention_norm = nn.RMSNorm(cfg.width, eps=1e-6)
        self.qkv = nn.Linear(cfg.width, 3 * cfg.width, bias=False)
        self.out = nn.Linear(cfg.width, cfg.width, bias=False)
        self.mlp_norm = nn.RMSNorm(cfg.width, eps=1e-6)
        self.gate_and_up = nn.Linear(cfg.width, 6 * cfg.width, bias=False)
        self.down = nn.Linear(3 * cfg.width, cfg.width, bias=False)
        self.dropout = nn.Dropout(cfg.dropout)

    def forward(self, states: Tensor) -> Tensor:
        """Map [blocks, length, width] to the same shape."""
        qkv = self.qkv(self.attention_norm(states)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each [blocks, heads, length, head width]
        attended = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        states = states + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        gate, up = self.gate_and_up(self.mlp_norm(states)).chunk(2, dim=-1)
        return states + self.dropout(self.down(F.silu(gate) * up))


class GPT(nn.Module):
    def __init__(self, vocab_size: int, cfg: Config) -> None:
        super().__init__()
        self.recomputes = cfg.gradient_checkpointing
        self.embedding = nn.Embedding(vocab_size, cfg.width)
        self.layers = nn.ModuleList(Layer(cfg) for _ in range(cfg.layers))  # fsdp and zero3 gather one at a time
        self.norm = nn.RMSNorm(cfg.width, eps=1e-6)
        self.head = nn.Linear(cfg.width, vocab_size, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:  # as in GPT-2, what adds to the residual stream starts smaller in a deeper model
                adds = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * cfg.layers) if adds else 0.02)

    def forward(self, ids: Tensor) -> Tensor:
        """Map ids [blocks, length] to each next token's logits [blocks, length, vocabulary]."""
        states = self.embedding(ids)
        for layer in self.layers:
            states = checkpoint(layer, states, use_reentrant=False) if self.recomputes else layer(states)
        return self.head(self.norm(states))


def summed_nll(engine: Engine, batch: Batch) -> Tensor:
    ids, _, is_target = batch.padded()
    logits = engine.forward(ids[:, :-1]).float()
    labels = ids.masked_fill(~is_target, -100)[:, 1:]
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def make_optimizer(parameters: dict[str, Tensor], cfg: Config) -> torch.optim.Optimizer:
    return torch.optim.AdamW(decay_groups(parameters, cfg.weight_decay), cfg.lr, cfg.betas, cfg.eps, fused=True)


def evaluate(engine: Engine, held_out: Sequence, data: PackedData) -> dict[str, float]:
    metrics = Metrics()
    for start in range(0, len(held_out), 1024):
        for batch in engine.evaluate([Example.of(ids) for ids, _ in data.read(held_out[start : start + 1024])]):
            n_bytes = int(data.token_sizes[batch.target_ids].sum())
            metrics.add(nats=summed_nll(engine, batch), targets=len(batch.targets), bytes=n_bytes)
    totals = metrics.pop()
    bits_per_byte = totals["nats"] / math.log(2) / max(1, totals["bytes"])
    return {"loss": totals["nats"] / totals["targets"], "bits_per_byte": bits_per_byte}


@torch.no_grad()
def print_sample(model: GPT, source: Source, context: int, cfg: Config) -> None:
    require(Path(cfg.out, "DONE").exists(), f"--prompt needs a finished run in --out {cfg.out}")
    stored = (source.resumes or {}).get("settings", {})
    require(cfg.heads == stored.get("heads"), f"{cfg.out} was trained with --heads {stored.get('heads')}")
    with source.loading("weights"):
        files = sorted(Path(cfg.out).glob("model*.safetensors"))
        model.load_state_dict({name: weight for file in files for name, weight in load_file(file).items()})
    model.to(join().device).eval()
    ids = source.tokenizer.encode(cfg.prompt, add_special_tokens=False) or [source.tokenizer.eos_token_id]
    for _ in range(cfg.max_new_tokens):
        logits = model(torch.tensor([ids[-context:]], device=join().device))[0, -1]
        ids.append(int(torch.multinomial((logits / cfg.temperature).softmax(-1), 1)))
    say(source.tokenizer.decode(ids))


def main(cfg: Config) -> None:
    source = Source.of(cfg)
    source.config = PreTrainedConfig(vocab_size=len(source.tokenizer))  # all that the data is checked against
    data = PackedData(source, cfg.data, cfg.eval_data)
    torch.manual_seed(cfg.seed)
    model = GPT(source.vocab_size, cfg)
    if cfg.prompt is not None:
        return print_sample(model, source, int(data.lengths.max()) - 1, cfg)
    plan = Plan(cfg, cfg.gpus or join().size, data.sizes)
    say(f"{sum(p.numel() for p in model.parameters()):,} weights; {plan.steps:,} updates of {plan.batch:,} blocks")
    if cfg.dry_run:
        return
    run = Run("gpt_from_scratch", cfg, plan, {"model": source.vocabulary_fingerprint(), **data.fingerprints}, data)
    if run.finished:
        return
    engine = Engine(model, cfg, partial(make_optimizer, cfg=cfg))
    held_out_metrics = partial(data.held_out.by_source, partial(evaluate, engine, data=data))
    metrics = Metrics()
    if not run.resume(engine):
        run.log_eval("initial_eval", held_out_metrics())

    for step in run.remaining_steps():
        examples = [Example.of(ids) for ids, _ in data.blocks(plan.rows(step))]
        n_targets = sum(example.n_targets for example in examples)  # one denominator for all ranks and micro-batches
        for batch in engine.accumulate(examples):
            loss = summed_nll(engine, batch) / n_targets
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


if __name__ == "__main__":
    launch(main, Config)
