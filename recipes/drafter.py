"""A drafter for speculative decoding (arXiv 2211.17192): several tokens for each pass of a frozen model, without loss.

From the state that gave the model's last token, a small network drafts the next few. The model's next pass reads that
token and the draft together. It draws its own token at each position, and keeps them for as long as the draft agreed.

    pass n       ... sat   ->  on                  the model's token, and its state
    drafter      on        ->  the  warm  rug      each from the drafter's last state and token
    pass n + 1   on the warm rug  ->  the  warm  mat  (the rest is dropped)

As in EAGLE (arXiv 2401.15077), the drafter goes from a state and a token to the next state. In place of attention it is
told which tokens followed the latest n-grams earlier in the text. It learns on the model's own answers:

    loss = KL(model || drafter),  a mean over the answers' positions and the 1 to K steps ahead that they are drafted

It reads the rows that sft.py reads, and uses only their prompts. The export is the model, with the drafter in extras/.

    torchrun --nproc-per-node 8 recipes/drafter.py --model Qwen/Qwen3-0.6B --data chats.jsonl --out runs/drafter
    python recipes/drafter.py --generate --model runs/drafter --data prompts.jsonl
"""

import inspect
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache

from common import (
    Batch,
    Engine,
    Example,
    Metrics,
    Model,
    Run,
    Sampler,
    SamplerFlags,
    Source,
    decay_groups,
    flag,
    join,
    launch,
    require,
    say,
)
from data_tools import ChatData, ChatFlags, Encoder, PromptData, Row
from onepan.sampling.options import Options, Sample

LAYERS = 2
NGRAMS = (1, 2, 3, 4, 6, 8, 12)  # the lengths that are looked up
NOT_FOUND = -1


@dataclass(kw_only=True)
class Config(SamplerFlags, ChatFlags):
    out: str = ""
    generate: bool = False
    """Do not train; answer the prompts in --data with the run in --model, as JSON lines."""
    draft_tokens: int = flag(4, at_least=1)
    """K, the tokens in a draft. Generating may use another number than training did."""
    draft_vocab: int = flag(2048, at_least=1)
    """The drafter chooses among this many of the model's most frequent tokens, and those of the text itself."""
    temperature: float = flag(0.0, at_least=0)
    """Of the model's answers, in training as in generating. 0 is greedy."""
    top_p: float = flag(1.0, above=0, at_most=1)
    """Draw from the likeliest tokens that together have this probability."""
    max_new_tokens: int = flag(512, at_least=1)
    """The most tokens in an answer."""
    lr: float = 2e-3
    betas: tuple[float, float] = (0.9, 0.95)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.out or self.generate, "--out is needed to train")
        require(not (self.lora_r or self.quantize), "the model stays as it is, so there is no --lora-r or --quantize")

    def trains_model(self) -> bool:
        return False

    def longest_sample(self) -> int:
        return self.max_new_tokens


# ---- The drafter ----


class Lookup:
    """The token that most recently followed each n-gram of a text."""

    def __init__(self) -> None:
        self.after: dict[tuple[int, ...], int] = {}
        self.n_read = 0

    def ngrams(self, ids: list[int], end: int) -> list[tuple[int, ...]]:
        return [tuple(ids[max(0, end - n) : end]) for n in NGRAMS]

    def read(self, ids: list[int], end: int) -> None:
        """Take in the text's tokens before `end`."""
        for position in range(self.n_read, end):
            self.after.update(dict.fromkeys(self.ngrams(ids, position), ids[position]))
        self.n_read = end

    def hints(self, ids: list[int], end: int) -> list[int]:
        """For each of NGRAMS, find what followed the last time that so many tokens were as they are before `end`."""
        return [self.after.get(ngram, NOT_FOUND) for ngram in self.ngrams(ids, end)]


class Shortlist(NamedTuple):
    """The tokens that the drafter chooses among. The model's whole head would cost more than the drafter itself."""

    ids: Tensor  # [tokens], sorted
    rows: Tensor  # [tokens, width] of the head, which also serve as their embeddings

    def place(self, tokens: Tensor) -> Tensor:
        return torch.searchsorted(self.ids, tokens.contiguous())


def rms_norm(vectors: Tensor) -> Tensor:
    return F.rms_norm(vectors, vectors.shape[-1:], eps=1e-6)


class GatedMLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate_and_up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)
        nn.init.zeros_(self.down.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        gate, up = self.gate_and_up(rms_norm(inputs)).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


class Drafter(nn.Module):
    counts: Tensor  # [vocabulary] how often each token was in the answers that it was trained on

    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("counts", torch.zeros(vocab_size, dtype=torch.long))
        self.inputs = nn.Linear(3 * width, width, bias=False)
        self.match_length = nn.Embedding(len(NGRAMS) + 1, width)
        self.layers = nn.ModuleList(GatedMLP(width) for _ in range(LAYERS))
        self.to_head = nn.Linear(width, width, bias=False)
        self.trust = nn.Linear(width, len(NGRAMS))
        nn.init.normal_(self.match_length.weight, std=0.5)
        nn.init.zeros_(self.to_head.weight)  # so a new drafter only looks up: each hint adds 1 to its token's logit
        nn.init.zeros_(self.trust.weight)
        nn.init.constant_(self.trust.bias, 1 / 3)

    def frequent(self, count: int) -> Tensor:
        return self.counts.argsort(descending=True, stable=True)[:count]

    def forward(self, states: Tensor, tokens: Tensor, hints: Tensor, shortlist: Shortlist) -> tuple[Tensor, Tensor]:
        """Take a step from `states` [n, width] and the `tokens` [n] that came of them, with `hints` [n, NGRAMS].

        Return the next states, and the logits of the next tokens as [n, shortlist].
        """
        is_found = hints != NOT_FOUND
        n_found = is_found.sum(1, keepdim=True)  # a match implies all shorter ones
        places = shortlist.place(hints)
        best_hint = shortlist.rows[places.gather(1, (n_found - 1).clamp(min=0))[:, 0]] * (n_found > 0)
        parts = (states, best_hint, shortlist.rows[shortlist.place(tokens)])
        states = self.inputs(torch.cat([rms_norm(part.float()) for part in parts], dim=1))
        states = states + self.match_length(n_found[:, 0])
        for layer in self.layers:
            states = states + layer(states)
        states = rms_norm(states)
        logits = F.linear(self.to_head(states), shortlist.rows).float()
        return states, logits.scatter_add(1, places, 3 * self.trust(states).float() * is_found)


def centred_head(model: Model) -> Tensor:
    """Read the head's rows [vocabulary, width] by applying it, since it may be sharded or have an adapter."""
    head = model.base.get_output_embeddings()
    basis = torch.eye(head.weight.shape[1], device=join().device)
    rows = (head(basis) - head(0 * basis[:1])).T  # without any bias
    return (rows - rows.mean(0)).contiguous()  # which leaves a softmax as it is


def shortlist_of(head: Tensor, frequent: Tensor, text: Sequence[int] | np.ndarray) -> Shortlist:
    ids = torch.cat([frequent, join().tensor(np.asarray(text))]).unique()
    return Shortlist(ids, head[ids])


def frozen_model(source: Source, cfg: Config) -> Model:
    model = Model.frozen(source, cfg)
    require(not model.is_recurrent, f"{source.name} has recurrent layers, which cannot take back a wrong draft")
    return model


# ---- Decoding ----


@dataclass
class Writer:
    """Answers one prompt at a time, with Hugging Face's forward pass and cache."""

    model: Model
    drafter: Drafter
    options: Options
    cfg: Config

    def __post_init__(self) -> None:
        self.head = centred_head(self.model)
        self.frequent = self.drafter.frequent(self.cfg.draft_vocab)
        arguments = inspect.signature(self.model.base.forward).parameters  # transformers is renaming this one
        self.cache_argument = "cache" if "cache" in arguments else "past_key_values"

    def run_model(self, ids: list[int], cache: DynamicCache, count: int) -> tuple[Tensor, Tensor]:
        """Read the ids into the cache. For the last `count`, return the states that the head gets, and the logits."""
        states: list[Tensor] = []
        cached = {"use_cache": True, self.cache_argument: cache}
        head = self.model.base.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])):
            out = self.model.lm(join().tensor(np.array([ids])), logits_to_keep=count, **cached)
        return states[0][0, -count:], out.logits[0, -count:]

    def draft(self, state: Tensor, ids: list[int], count: int, lookup: Lookup, shortlist: Shortlist) -> list[int]:
        """Draft `count` tokens after `ids`, the last of which came of `state` [1, width]."""
        text = list(ids)
        for _ in range(count):
            hints = join().tensor(np.array([lookup.hints(text, len(text))]))
            state, logits = self.drafter(state, join().tensor(np.array(text[-1:])), hints, shortlist)
            text.append(int(shortlist.ids[logits.argmax()]))
        return text[len(ids) :]

    def verified(self, logits: Tensor, draft: list[int], random: np.random.Generator) -> Iterator[int]:
        """Yield the model's tokens, up to a stop token or the first that differs from the draft.

        Each is drawn just as it would be without a drafter, so the draft cannot change the model's distribution.
        """
        for row, drafted in zip(logits.float().split(1), [*draft, None]):
            token = int(self.options.draw(self.options.shaped(row), [random]))
            yield token
            if token != drafted or token in self.options.stop:
                return

    def write(self, prompt: list[int], key: Sequence[int]) -> tuple[Sample, int]:
        """Return the answer, and the number of the model's passes, that over the prompt included."""
        context = getattr(self.model.config, "max_position_embeddings", sys.maxsize)
        end = min(len(prompt) + self.options.max_new_tokens, context)
        random, cache, lookup = np.random.default_rng(list(key)), DynamicCache(), Lookup()
        ids, shortlist = list(prompt), shortlist_of(self.head, self.frequent, prompt)
        unread, passes = prompt, 0
        draft: list[int] = []
        while True:
            states, logits = self.run_model(unread + draft, cache, count=1 + len(draft))
            passes += 1
            tokens = list(self.verified(logits, draft, random))
            ids += tokens
            has_stopped = ids[-1] in self.options.stop
            if has_stopped or len(ids) == end:
                return Sample(ids[len(prompt) :], logp=[], finished=has_stopped), passes

            n_wrong = len(draft) + 1 - len(tokens)
            if n_wrong:
                cache.crop(-n_wrong)
            if ids[-1] not in shortlist.ids:
                shortlist = shortlist_of(self.head, self.frequent, ids)
            lookup.read(ids, len(ids))
            count = min(self.cfg.draft_tokens, end - len(ids) - 1)
            draft = self.draft(states[None, len(tokens) - 1], ids, count, lookup, shortlist)
            unread = ids[-1:]


def load_run(cfg: Config) -> tuple[Engine, Drafter, Encoder, Options]:
    """Load the export in --model for decoding."""
    encoder = Encoder.of(cfg)
    source = encoder.source
    weights = source.extra("drafter")
    require(weights, f"{cfg.model} has no drafter: --generate needs a finished run of this recipe")
    model = frozen_model(source, cfg)
    drafter = Drafter(*model.base.get_output_embeddings().weight.shape)
    with source.loading("drafter"):
        drafter.load_state_dict(weights)
    options = Options(
        stop=source.stop_ids, max_new_tokens=cfg.max_new_tokens, temperature=cfg.temperature, top_p=cfg.top_p
    )
    return Engine(model, cfg), drafter.to(join().device), encoder, options


def print_answers(cfg: Config) -> None:
    require(join().size == 1, "generating needs one process; run it with python, not torchrun")
    is_plain = not (cfg.stop_strings or cfg.sampler_url or cfg.dry_run)
    require(is_plain, "--generate has no --stop-strings, --sampler-url or --dry-run")
    with redirect_stdout(sys.stderr):  # so that the answers can be piped
        engine, drafter, encoder, options = load_run(cfg)
        problems = PromptData.read(cfg.data, encoder, encoder.max_length - 1, cfg.prompt_column)
    require(not encoder.source.processor, "the drafter takes no pictures")
    with engine.gathered() as model, model.prepared():
        writer = Writer(model, drafter, options, cfg)
        for n, problem in enumerate(problems):
            answer, passes = writer.write(problem.ids.tolist(), key=(cfg.seed, 0, n, 0))  # data_tools/generate.py's
            record = {"prompt": problem.prompt, "completion": answer.text(encoder.tokenizer)}
            say(json.dumps(record | {"tokens_per_pass": len(answer.ids) / passes}))


# ---- Training ----


def prompt_of(row: Row, encoder: Encoder) -> Example | None:
    prompt = encoder.prompt(encoder.question(row))
    if len(prompt) >= encoder.max_length:
        encoder.note("dropped: prompt longer than --max-length")
        return None
    return Example.of(prompt, first_target=len(prompt))


def example_of(prompt: list[int], answer: list[int]) -> Example:
    """Make an example whose targets are the answer. Each has its position in the answer, and its hints."""
    ids, lookup, hints = prompt + answer, Lookup(), []
    for end in range(len(prompt), len(ids)):
        lookup.read(ids, end)
        hints.append(lookup.hints(ids, end))
    example = Example.of(ids, first_target=len(prompt))
    return example.with_target_values(position=np.arange(len(answer)), hints=hints)


def answered(rows: Sequence[Example], keys: Sequence[Sequence[int]], sampler: Sampler, limit: int) -> list[Example]:
    prompts = [row.branches[0].ids.tolist() for row in rows]
    samples = sampler.sample(prompts, keys)
    return [example_of(prompt, sample.ids[: limit - len(prompt)]) for prompt, sample in zip(prompts, samples)]


def n_drafted(examples: Sequence[Example], cfg: Config) -> int:
    """Count the terms of the loss. An answer's first tokens cannot be drafted from so many steps before them."""
    steps_ahead = range(1, cfg.draft_tokens + 1)
    return max(1, sum(max(0, example.n_targets - ahead) for example in examples for ahead in steps_ahead))


def shortlist_for(examples: Sequence[Example], drafter: Drafter, head: Tensor, cfg: Config) -> Shortlist:
    text = np.concatenate([example.branches[0].ids for example in examples])
    return shortlist_of(head, drafter.frequent(cfg.draft_vocab), text)


def draft_terms(engine: Engine, drafter: Drafter, batch: Batch, shortlist: Shortlist, cfg: Config) -> dict[str, Tensor]:
    """Draft each target from 1 to K steps before it, and sum the KL and the drafts that are right."""

    def shortlisted(logits: Tensor, _: slice) -> Tensor:
        """A score's columns after the first come back as `aux`, so put a column of zeros before these."""
        return F.pad(logits[:, shortlist.ids], (1, 0))

    with engine.reading():
        out = engine(batch, score=shortlisted, hidden=True)
    wanted = out.aux.log_softmax(-1)  # [targets, shortlist]
    states, kl, is_right = out.hidden, [], []
    for ahead in range(1, cfg.draft_tokens + 1):
        with engine.autocast():  # each target gets the state and the token of the one before it
            states, logits = drafter(states.roll(1, 0), batch.targets.roll(1), batch["hints"], shortlist)
        can_draft = batch["position"] >= ahead
        kl.append(F.kl_div(logits.log_softmax(-1), wanted, reduction="none", log_target=True).sum(1) * can_draft)
        is_right.append((shortlist.ids[logits.argmax(1)] == batch.targets) & can_draft)
    return {"loss": torch.stack(kl).sum(), "accuracy": torch.stack(is_right).sum()}


def make_optimizer(parameters: dict[str, Tensor], cfg: Config) -> torch.optim.Optimizer:
    return torch.optim.AdamW(decay_groups(parameters, cfg.weight_decay), cfg.lr, cfg.betas, cfg.eps, fused=True)


def evaluate(
    engine: Engine, drafter: Drafter, head: Tensor, examples: Sequence[Example], cfg: Config
) -> dict[str, float]:
    shortlist = shortlist_for(examples, drafter, head, cfg)
    metrics = Metrics()
    for batch in engine.evaluate(examples):
        with torch.no_grad():
            metrics.add(**draft_terms(engine, drafter, batch, shortlist, cfg))
    return metrics.pop(per=n_drafted(examples, cfg))


def main(cfg: Config) -> None:
    if cfg.generate:
        return print_answers(cfg)
    encoder = Encoder.of(cfg)
    source = encoder.source
    require(not source.new_tokens, f"{source.name} has not learned the tokens of --chat-template; run sft.py first")
    data = ChatData(cfg, encoder, partial(prompt_of, encoder=encoder))
    require(not source.processor, "the drafter takes no pictures")
    run = Run.open("drafter", cfg, source, data, samples=1)
    model = frozen_model(source, cfg)
    torch.manual_seed(cfg.seed)
    drafter = Drafter(*model.base.get_output_embeddings().weight.shape)
    if weights := source.extra("drafter"):  # --model is an earlier run, whose drafter goes on learning
        drafter.load_state_dict(weights)
    engine = Engine(model, cfg, partial(make_optimizer, cfg=cfg), extras={"drafter": drafter})
    with engine.reading():
        head = engine.call(centred_head)
    sampler = Sampler(engine, cfg, max_new_tokens=cfg.max_new_tokens, temperature=cfg.temperature, top_p=cfg.top_p)
    keys = [(cfg.seed, 0, n) for n in range(len(data.held_out))]
    data.held_out[:] = answered(data.held_out, keys, sampler, encoder.max_length)
    held_out_metrics = partial(data.held_out.by_source, partial(evaluate, engine, drafter, head, cfg=cfg))
    metrics = Metrics()
    if not run.resume(engine):
        run.log_eval("initial_eval", held_out_metrics())

    # An update has few rows, and sampling is only fast with many. The model never changes, so it can answer ahead.
    at_once = max(1, 4 * cfg.sample_batch * join().size // run.plan.batch)

    @lru_cache(maxsize=1)
    def rollout(number: int) -> dict[int, list[Example]]:
        steps = range(1, run.plan.steps + 1)[number * at_once : (number + 1) * at_once]
        rows = {(cfg.seed, step, n): data[row] for step in steps for n, row in enumerate(run.plan.rows(step))}
        by_step: dict[int, list[Example]] = {step: [] for step in steps}
        for (_, step, _), example in zip(rows, answered([*rows.values()], [*rows], sampler, encoder.max_length)):
            by_step[step].append(example)
        return by_step

    with run.saving_on_outage(engine):
        for step in run.remaining_steps():
            examples = rollout((step - 1) // at_once)[step]
            for example in examples:
                answer = join().tensor(example.branches[0].ids[-example.n_targets :])
                drafter.counts += answer.bincount(minlength=len(drafter.counts))
            shortlist, count = shortlist_for(examples, drafter, head, cfg), n_drafted(examples, cfg)
            for batch in engine.accumulate(examples):
                means = {name: x / count for name, x in draft_terms(engine, drafter, batch, shortlist, cfg).items()}
                engine.backward(means["loss"])
                metrics.add(**means)
            grad_norm = engine.step(run.plan.lr(step))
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
