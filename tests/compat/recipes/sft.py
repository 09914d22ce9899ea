"""Supervised fine-tuning, of all weights or a LoRA adapter.

    loss = -(1 / N) x sum over the N targets of the update of log p(token | the conversation before it)

The targets are the assistant's tokens and its end-of-turn token (InstructGPT, arXiv 2203.02155). Rows may hold
messages, ShareGPT, Alpaca, prompt/completion, question/answer or text; --dry-run shows how yours are read.

    torchrun --nproc-per-node 8 recipes/sft.py --model Qwen/Qwen3-0.6B --data chats.jsonl --out runs/sft
"""

import math
from dataclasses import dataclass

from common import chat, cli, experts, models
from common import engine as engines
from common.examples import ChatData, ChatFlags, encoder_for
from common.export import export
from common.messages import require
from common.run import Run
from common.schedule import Plan
from common.world import join


@dataclass(kw_only=True)
class Config(ChatFlags):
    merge: bool = False
    """With LoRA, also write the model with the adapter folded in, to <out>/merged."""


def main(cfg: Config) -> None:
    world = join()
    source = models.Source.of(cfg)
    require(not cfg.merge or cfg.lora_r or source.is_adapter, "--merge needs --lora-r, or an adapter as --model")
    encoder = encoder_for(source, cfg)
    data = ChatData(cfg, encoder, world)
    plan = Plan(cfg, world.size, data.sizes, cfg.weights)
    if cfg.dry_run:
        return
    run = Run("sft", cfg, world, plan, {"model": source.fingerprint(), **data.fingerprints}, free=["merge"])
    model = models.trainable(source, cfg, world)
    chat.teach_stopping(model, encoder, world)
    engine = engines.start(model, cfg, world)

    def evaluate() -> dict[str, float]:
        if not data.held_out:
            return {}
        nats = -sum(engine(batch).score.double().sum() for batch in engine.evaluate(data.held_out))
        loss = world.sum(nats)[0] / sum(example.n_targets for example in data.held_out)
        return {"loss": loss, "ppl": math.exp(min(loss, 700))}

    if not run.resume(engine):
        run.log_eval("initial_eval", evaluate())
    for step in run.steps():
        examples = [data[row] for row in plan.rows(step)]
        n_targets = sum(example.n_targets for example in examples)  # one denominator for all ranks and micro-batches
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
    if cfg.merge:
        export(engine, source.tokenizer, f"{cfg.out}/merged", merge=True)
    run.finish()


if __name__ == "__main__":
    cli.launch(main, Config)
