"""Hugging Face's side of a comparison: each method as a plain loop, with padded rows, full logits, and `generate`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.harness import Turns
from benchmarks.reward import reward
from common import Example

Load = Callable[[str, bool], Any]  # gives a model for its name, and whether it is frozen


def with_lora(lm: Any, cfg: Any) -> Any:
    """Add the adapter that a recipe with these flags starts from."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(cfg.seed)
    lora = LoraConfig("CAUSAL_LM", r=cfg.lora_r, lora_alpha=2 * cfg.lora_r, target_modules="all-linear")
    return get_peft_model(lm, lora)


def step(lm: Any, optimizer: torch.optim.Optimizer, max_norm: float = 1.0) -> Tensor:
    """Clip and apply the gradient, and return its norm."""
    norm = torch.nn.utils.clip_grad_norm_(lm.parameters(), max_norm)
    optimizer.step()
    optimizer.zero_grad()
    return norm


def prompt_of(example: Example) -> list[int]:
    return example.branches[0].ids[~example.branches[0].is_target].tolist()


def padded(rows: Sequence[Any], device: torch.device, side: str = "right") -> Tensor:
    return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True, padding_side=side).to(device)


def _logp(lm: Any, examples: Sequence[Example]) -> Tensor:
    """Return the log-probabilities as [branches, length], with 0 at what is no target."""
    branches = [b for example in examples for b in example.branches]
    ids = padded([b.ids for b in branches], lm.device)
    labels = ids.masked_fill(~padded([b.is_target for b in branches], lm.device), -100)
    labels = F.pad(labels[:, 1:], (0, 1), value=-100)
    logits = lm(input_ids=ids, use_cache=False).logits.float()
    return -F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view(ids.shape)


def _micro_batches(examples: Sequence[Example], tokens: int) -> Iterator[slice]:
    count = max(1, tokens // max(example.n_tokens for example in examples))
    return (slice(start, start + count) for start in range(0, len(examples), count))


def supervised(lm: Any, examples: Sequence[Example], tokens: int, **_: Any) -> Iterator[Tensor]:
    n_targets = sum(example.n_targets for example in examples)
    for some in _micro_batches(examples, tokens):
        yield -_logp(lm, examples[some]).sum() / n_targets


def dpo(lm: Any, examples: Sequence[Example], tokens: int, reference: Any, cfg: Any) -> Iterator[Tensor]:
    for some in _micro_batches(examples, tokens):
        with torch.no_grad(), lm.disable_adapter() if reference is lm else nullcontext():
            start = _logp(reference, examples[some]).sum(1)
        chosen, rejected = (_logp(lm, examples[some]).sum(1) - start).view(-1, 2).T
        yield -F.logsigmoid(cfg.beta * (chosen - rejected)).sum() / len(examples)


def grpo(lm: Any, examples: Sequence[Example], tokens: int, cfg: Any, **_: Any) -> Iterator[Tensor]:
    """Sample an answer to each example's prompt, and yield the losses on those samples."""
    prompts = [prompt_of(example) for example in examples]
    ids = padded(prompts, lm.device, "left")
    mask = padded([[1] * len(prompt) for prompt in prompts], lm.device, "left")
    options = {"do_sample": True, "top_k": 0, "suppress_tokens": cfg.suppress_tokens, "use_cache": True}
    drawn = lm.generate(input_ids=ids, attention_mask=mask, max_new_tokens=cfg.max_new_tokens, **options)
    torch.clear_autocast_cache()  # its weights were cast without a gradient
    answers = drawn[:, ids.shape[1] :].tolist()
    rewards = torch.tensor(reward(answers), device=lm.device).view(-1, cfg.group_size)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    samples = [Example.of(prompt + answer, first_target=len(prompt)) for prompt, answer in zip(prompts, answers)]
    for some in _micro_batches(examples, tokens):
        logp = _logp(lm, samples[some])
        ratios = (logp - logp.detach()).exp() * (logp != 0)
        yield -(ratios.sum(1) * advantages[some]).sum() / (len(samples) * cfg.max_new_tokens)


LOOPS: dict[str, Callable[..., Iterator[Tensor]]] = {"dpo": dpo, "grpo": grpo}


def train(turns: Turns, recipe: str, cfg: Any, updates: list[list[Example]], tokens: int, load: Load) -> None:
    """End a turn once the model is ready, and then after each update. `tokens` go through the model at a time."""
    lm = reference = load(cfg.model, cfg.lora_r > 0)
    if cfg.lora_r:
        lm = reference = with_lora(lm, cfg)
    elif recipe == "dpo":
        reference = load(cfg.model, True)
    trained = [parameter for parameter in lm.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, cfg.lr, weight_decay=0.0, fused=True)
    turns.end(reference=0.0)  # each update runs its own reference pass
    for examples in updates:
        total = torch.zeros((), device=lm.device)
        losses = LOOPS.get(recipe, supervised)(lm, examples, tokens, reference=reference, cfg=cfg)
        while True:
            with torch.autocast(lm.device.type, torch.bfloat16, enabled=lm.device.type == "cuda"):
                loss = next(losses, None)
            if loss is None:
                break
            loss.backward()
            total += loss.detach()
        step(lm, optimizer, cfg.max_grad_norm)
        turns.end(loss=float(total))
