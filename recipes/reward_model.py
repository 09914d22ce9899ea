"""A reward model: one number for a whole conversation, learned from preferences (Bradley-Terry; arXiv 2203.02155).

    r    = w . (the last layer's state at the conversation's last token)
    loss = -log sigmoid(r(chosen) - r(rejected)) + c x (r(chosen) + r(rejected))^2,  a mean over the pairs

It reads the rows that dpo.py reads, and computes a pair's prompt once. The export, with any adapter folded in, loads
with AutoModelForSequenceClassification, and scores a chat in the model's template as training did.

    torchrun --nproc-per-node 8 recipes/reward_model.py --model runs/sft --data pairs.jsonl --out runs/reward
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from common import Engine, Example, Metrics, Model, Run, Source, decay_groups, flag, launch, require
from data_tools import ChatData, ChatFlags, Encoder, Row


@dataclass(kw_only=True)
class Config(ChatFlags):
    center_coef: float = flag(0.0, at_least=0)
    """The c of the loss, which keeps rewards around 0 (arXiv 2312.09244; 0.01 is usual)."""
    max_length: int | None = None
    """Tokens in a conversation; the model's context by default. A longer pair is dropped, since its end is scored."""
    lr: float = 1e-5


def example_of(row: Row, encoder: Encoder) -> Example | None:
    """Encode a pair as two branches without targets, the chosen one first."""
    chosen, rejected = (encoder.whole(chat) for chat in encoder.sides(row))
    longest = max(len(chosen), len(rejected))
    if chosen == rejected or longest > encoder.max_length:
        encoder.note("dropped: equal sides" if chosen == rejected else "dropped: longer than --max-length")
        return None
    return Example.of(chosen, rejected, first_target=longest)


def pair_terms(rewards: Tensor, cfg: Config) -> dict[str, Tensor]:
    """Compute the loss and the other metrics, each [pairs], from each branch's reward."""
    chosen, rejected = rewards.view(-1, 2).T
    margin = chosen - rejected
    return {
        "loss": -F.logsigmoid(margin) + cfg.center_coef * (chosen + rejected) ** 2,
        "margin": margin,
        "accuracy": (1 + margin.sign()) / 2,
        "chosen_reward": chosen,
        "rejected_reward": rejected,
    }


def empty_classifier(model: Model, source: Source) -> PreTrainedModel:
    """Build the Hugging Face class that the export is for, without weights."""
    config = copy.deepcopy(model.base.config)
    config.num_labels = 1
    config.get_text_config().pad_token_id = source.tokenizer.pad_token_id
    with source.loading("class for sequence classification"), torch.device("meta"):
        classifier = AutoModelForSequenceClassification.from_config(config, attn_implementation="eager")
    body = f"{classifier.base_model_prefix}."
    classifier.config.architectures = [type(classifier).__name__]
    has_plain_head = [name for name in classifier.state_dict() if not name.startswith(body)] == ["score.weight"]
    has_same_body = type(classifier.base_model) is type(model.base.base_model)
    require(has_plain_head and has_same_body, f"a reward model cannot be exported as {type(classifier).__name__}")
    return classifier


def make_head(classifier: PreTrainedModel, source: Source, seed: int) -> nn.Linear:
    """Make the reward head: a new one, unless --model is a reward model already."""
    torch.manual_seed(seed)
    head = nn.Linear(classifier.score.in_features, 1, bias=False)
    nn.init.normal_(head.weight, std=0.02)
    if stored := source.extra("score"):
        with source.loading("reward head"):
            head.load_state_dict(stored)
    return head


def make_optimizer(parameters: dict[str, Tensor], cfg: Config) -> torch.optim.Optimizer:
    return torch.optim.AdamW(decay_groups(parameters, cfg.weight_decay), cfg.lr, cfg.betas, cfg.eps, fused=True)


def evaluate(engine: Engine, head: nn.Linear, pairs: Sequence[Example], cfg: Config) -> dict[str, float]:
    metrics = Metrics()
    for batch in engine.evaluate(pairs):
        metrics.add(**pair_terms(head(engine(batch, hidden=True).branch_ends), cfg))
    return metrics.pop(per=len(pairs))


def main(cfg: Config) -> None:
    encoder = Encoder.of(cfg)
    source = encoder.source
    if encoder.tokenizer.pad_token is None:  # the Hugging Face class needs one to score a batch
        encoder.tokenizer.pad_token = encoder.tokenizer.eos_token
    data = ChatData(cfg, encoder, partial(example_of, encoder=encoder), titles=lambda _: ["chosen", "rejected"])
    run = Run.open("reward_model", cfg, source, data)
    model = Model.load(source, cfg, dropout=False, head=False)
    classifier = empty_classifier(model, source)
    model.stored_config = classifier.config  # checkpoints and the export are of that class, whose head is `score`
    head = make_head(classifier, source, cfg.seed)
    engine = Engine(model, cfg, partial(make_optimizer, cfg=cfg), extras={"score": head})
    held_out_metrics = partial(data.held_out.by_source, partial(evaluate, engine, head, cfg=cfg))
    metrics = Metrics()
    if not run.resume(engine):
        run.log_eval("initial_eval", held_out_metrics())

    for step in run.remaining_steps():
        pairs = [data[row] for row in run.plan.rows(step)]
        for batch in engine.accumulate(pairs):
            out = engine(batch, hidden=True)
            means = {name: term.sum() / len(pairs) for name, term in pair_terms(head(out.branch_ends), cfg).items()}
            loss = means.pop("loss") + out.router_loss
            engine.backward(loss)
            metrics.add(loss=loss, **means)
        grad_norm = engine.step(run.plan.lr(step))
        run.log(grad_norm=grad_norm, **metrics.pop())
        if run.eval_due():
            run.log_eval("eval", held_out_metrics())
        if run.save_due():
            run.save(engine)

    run.log_eval("final_eval", held_out_metrics())
    run.export(engine, merge=True)
    run.finish()


if __name__ == "__main__":
    launch(main, Config)
