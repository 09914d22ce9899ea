import itertools
import json

import numpy as np
import pytest
import torch

from helpers import tiny
from helpers.cases import REWARDS, reworded
from helpers.episodes import recorded_episodes
from helpers.oracle import checked, trl_arguments
from helpers.runs import assert_identical, assert_same_gradients, column, gradients, jsonl, log, run, run_until, samples
from onepan.errors import UserError
from onepan.model import head
from onepan.tree.batch import Batch
from onepan.tree.example import Example, branch
from recipes import grpo

VARIANTS = list(itertools.product(["token", "sequence"], ["sequence", "token", "constant"], [0.0, 0.3]))


@pytest.fixture
def flags(saved, pairs, tmp_path):
    sampling = dict(group_size=4, max_new_tokens=6, reward=f"{REWARDS}:varied", temperature=2.0)
    return dict(model=saved(), data=pairs, out=tmp_path / "out", max_steps=1, **sampling)


def padded_logp(lm, prompts, answers, temperature):
    rows = torch.nn.utils.rnn.pad_sequence([torch.tensor(p + a) for p, a in zip(prompts, answers)], batch_first=True)
    logp = (lm(rows).logits[:, :-1] / temperature).log_softmax(-1).gather(-1, rows[:, 1:, None])[..., 0]
    return [row[len(p) - 1 : len(p) + len(a) - 1] for row, p, a in zip(logp, prompts, answers)]


def naive_loss(logps, olds, references, advantages, cfg):
    losses = []
    for logp, old, reference, advantage in zip(logps, olds, references, advantages):
        ratio = (logp - old).exp() if cfg.ratio == "token" else (logp - old).mean().exp()
        surrogate = torch.min(ratio * advantage, ratio.clamp(1 - cfg.clip_low, 1 + cfg.clip_high) * advantage)
        losses.append(-surrogate + cfg.beta * ((reference - logp).exp() - (reference - logp) - 1))
    if cfg.average == "sequence":
        return torch.stack([loss.mean() for loss in losses]).mean()
    return (
        torch.cat(losses).mean()
        if cfg.average == "token"
        else torch.cat(losses).sum() / len(losses) / cfg.max_new_tokens
    )


@pytest.mark.parametrize(("ratio", "average", "beta"), VARIANTS)
def test_each_variant_equals_a_padded_implementation_and_trl(ratio, average, beta, saved, tmp_path):
    import datasets
    import trl

    options = dict(ratio=ratio, average=average, beta=beta, clip_low=0.1, clip_high=0.15, max_new_tokens=9)
    cfg, random = grpo.Config(model="m", data=["d"], out="o", **options), np.random.RandomState(0)
    prompts, answers = (
        [[9, 10, 11]] * 3 + [[12, 13, 14]] * 3,
        [random.randint(1, 400, n).tolist() for n in (1, 9, 4, 2, 7, 3)],
    )
    advantages = torch.tensor(random.randn(6), dtype=torch.float32)
    lm, model = tiny.model(), checked(tiny.model())
    logps = padded_logp(lm, prompts, answers, 0.7)
    olds, references = ([x.detach() + 0.3 * torch.randn(len(x)) for x in logps] for _ in range(2))
    expected = naive_loss(logps, olds, references, advantages, cfg)
    expected.backward()

    batch = Batch([Example([branch(p + a, 3)]) for p, a in zip(prompts, answers)], range(6), torch.device("cpu"))
    logp = model(batch, score=lambda logits, at: head.log_prob(logits / 0.7, batch.targets[at])).score
    losses, clipped, _ = grpo.token_losses(
        logp, torch.cat(olds), torch.cat(references), advantages[batch.owner], batch, cfg
    )
    loss = (losses * torch.tensor(grpo.weights_of(batch.lengths.numpy(), np.ones(6), cfg))[batch.owner]).sum()
    loss.backward()
    ours = {name: p.grad for name, p in model.lm.named_parameters()}
    assert 0 < clipped.sum() < len(clipped) and loss.item() == pytest.approx(expected.item(), rel=1e-4)
    assert_same_gradients(ours, lm)

    kind = {"sequence": "grpo", "token": "bnpo", "constant": "dr_grpo"}[average]  # in one batch, bnpo is dapo
    settings = dict(loss_type=kind, importance_sampling_level=ratio, beta=beta, epsilon=0.1, epsilon_high=0.15)
    settings |= dict(temperature=0.7, max_completion_length=9, num_generations=3, per_device_train_batch_size=6)
    arguments = trl_arguments(trl.GRPOConfig, tmp_path, use_bias_correction_kl=False, **settings)
    trainer = trl.GRPOTrainer(saved(), lambda **_: [], arguments, datasets.Dataset.from_list([{"prompt": "a"}]))
    trainer.current_gradient_accumulation_steps = 1
    padded = dict(
        completion_ids=map(torch.tensor, answers), completion_mask=(torch.ones(len(a)).long() for a in answers)
    )
    padded |= dict(old_per_token_logps=olds, ref_per_token_logps=references)
    inputs = {name: torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True) for name, rows in padded.items()}
    inputs |= dict(prompt_ids=torch.tensor(prompts), prompt_mask=torch.ones(6, 3).long(), advantages=advantages)
    trainer.compute_loss(trainer.model.train(), inputs).backward()
    assert_same_gradients(ours, trainer.model)


@pytest.mark.parametrize("average", ["sequence", "token", "constant"])
def test_a_real_update_uses_the_sampled_ids_and_skips_only_what_cannot_matter(flags, average, monkeypatch):
    drawn = recorded_episodes(monkeypatch)
    flags |= dict(reward=f"{REWARDS}:by_prompt", average=average, max_grad_norm=0, top_p=0.8)
    run("grpo", **flags)
    prompts, answers, tokenizer = [e.turns[0].prompt for e in drawn], [e.ids for e in drawn], tiny.tokenizer()
    assert any(tokenizer.encode(tokenizer.decode(ids)) != ids for ids in answers)
    rewards = torch.tensor([line["reward"] for line in samples(flags["out"])], dtype=torch.float64).view(-1, 4)
    spread = 1 if average == "constant" else rewards.std(1, keepdim=True) + 1e-4
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / spread).flatten().float()
    lm = tiny.model()
    logps = padded_logp(lm, prompts, answers, 2.0)
    same = [logp.detach() for logp in logps]
    naive_loss(
        logps, same, same, advantages, grpo.Config(model="m", data=["d"], out="o", average=average, max_new_tokens=6)
    ).backward()
    assert_same_gradients(gradients(flags["out"]), lm)
    (line,) = log(flags["out"])
    assert line["tied_share"] >= 5 / 7 and line["tokens"] < 0.3 * sum(map(len, prompts + answers))
    assert line["sampler_gap"] < 1e-4 and line["clip_share"] == 0


def test_a_reused_rollout_starts_at_ratio_one_and_the_schedule_counts_updates(flags, saved):
    flags |= dict(model=saved(sharp=1.0))
    flags |= dict(max_steps=None, temperature=0.6, top_p=0.8, ratio="sequence", clip_low=1e-6, clip_high=1e-6)
    run("grpo", **flags, updates_per_rollout=4, global_batch=4, lr=1e-3, schedule="linear", suppress_tokens=[3, 4])
    assert column(flags["out"], "lr") == pytest.approx([1e-3 * (1 - n / 8) for n in range(8)])
    assert [share > 0 for share in column(flags["out"], "clip_share")] == [False, True, True, True] * 2
    assert {line["step"] for line in samples(flags["out"])} == {1, 5}


def test_minibatches_share_out_one_rollout_and_its_old_probabilities(flags, tmp_path):
    flags |= dict(lr=0, max_grad_norm=0, betas=[0.0, 0.9])
    run("grpo", **flags)
    whole = gradients(flags["out"])
    out = tmp_path / "parts"
    run("grpo", **flags | dict(out=out, max_steps=3), minibatches=3, save_steps=1, keep=3)
    assert {line["step"] for line in samples(out)} == {1} and column(out, "tokens")[-1] == log(flags["out"])[0][
        "tokens"
    ]
    parts = [gradients(out, step) for step in (1, 2, 3)]
    for name, gradient in whole.items():
        assert torch.allclose(sum(part[name] for part in parts) / 3, gradient, atol=1e-3 * gradient.abs().max())

    flags |= dict(lr=1e-2, max_steps=6, minibatches=2, updates_per_rollout=2, clip_low=1e-4, clip_high=1e-4)
    run("grpo", **flags | dict(out=tmp_path / "straight"))
    assert [share > 0 for share in column(tmp_path / "straight", "clip_share")] == [
        False,
        True,
        True,
        True,
        False,
        True,
    ]
    run_until(1, "grpo", **flags | dict(out=tmp_path / "stopped"))
    run("grpo", **flags | dict(out=tmp_path / "stopped"))
    assert_identical(tmp_path / "straight", tmp_path / "stopped")


@pytest.mark.parametrize(
    ("how", "by", "expected"),
    [
        ("truncate", "token", [2, 3, 0.5, 0.5]),
        ("mask", "token", [2, 0, 0.5, 0.5]),
        ("truncate", "sequence", [3, 3, 0.25, 0.25]),
        ("mask", "sequence", [0, 0, 0.25, 0.25]),
        ("auto", "token", [1, 1, 1, 1]),
    ],
)
def test_the_correction_for_another_sampler(how, by, expected):
    cfg = grpo.Config(model="m", data=["d"], out="o", correction=how, correction_by=by)
    episodes = [Example.of_turns([([5], [6]), ([7], [8])]), Example.of([5, 6, 7])]
    examples = [example.with_target_values(sampled=np.log([0.1, 0.1])) for example in episodes]
    old = torch.tensor([0.2, 0.4, 0.05, 0.05]).log()
    weights, is_cut = grpo.correction(old, Batch(examples, range(2), torch.device("cpu")), cfg)
    assert weights.tolist() == pytest.approx(expected, rel=1e-5)
    assert is_cut.tolist() == [weight in (0, 3) for weight in expected]


def test_ties(flags):
    assert not grpo.advantages_of(np.full((2, 8), 0.7), scaled=True).any()
    assert grpo.advantages_of(np.array([[1, np.nan, 0]]), scaled=False).tolist() == [[0.5, 0, -0.5]]
    printed = run("grpo", **flags | dict(reward=f"{REWARDS}:constant", max_steps=3), max_idle_rollouts=0)
    assert "3 rollouts taught nothing" in printed and column(flags["out"], "grad_norm") == [0, 0, 0]
    with pytest.raises(UserError, match="--group-size must be at least 2"):
        run("grpo", **flags | dict(group_size=1))


def test_resampling_unties_groups_and_masking_drops_cut_off_samples(flags, tmp_path):
    flags |= dict(group_size=2, temperature=1)
    run("grpo", **flags)
    run("grpo", **flags | dict(out=tmp_path / "again"), resample_tied=20, mask_cut_off=True, max_idle_rollouts=0)
    (before,), (after,) = log(flags["out"]), log(tmp_path / "again")
    assert before["tied_share"] > after["tied_share"] == 0
    assert after["cut_off"] == 1 and after["grad_norm"] == 0 < before["grad_norm"]


@pytest.mark.parametrize("lora_r", [0, 4])
def test_the_reference_is_the_starting_model(flags, lora_r):
    run("grpo", **flags | dict(max_steps=3), beta=0.1, lr=3e-3, lora_r=lora_r)
    first, *later = column(flags["out"], "kl")
    assert first < 1e-7 and min(later) > 1e-5


@pytest.mark.parametrize("ratio", ["token", "sequence"])
def test_it_learns_and_stops_at_its_threshold(flags, saved, ratio):
    flags |= dict(model=saved(sharp=1.0), reward=f"{REWARDS}:low_ids", temperature=1, max_steps=100, ratio=ratio)
    run("grpo", **flags, eval_data=reworded(flags["data"]), lr=1e-2, eval_steps=5, stop_at="reward=0.9")
    first, last = (log(flags["out"], event)[0] for event in ("initial_eval", "final_eval"))
    assert first["reward"] < 0.6 and last["reward"] >= 0.9 and last["step"] < 100


def test_a_trl_reward_function_gets_all_that_trl_gives(flags, tmp_path):
    rows = [{"prompt": "a", "Level": "hard"}, {"prompt": [{"role": "user", "content": "b"}], "Level": "skip"}]
    flags |= dict(
        data=jsonl(tmp_path / "a.jsonl", rows), max_steps=2, reward=[f"{REWARDS}:everything", f"{REWARDS}:constant"]
    )
    run("grpo", **flags, reward_weights=[2, 10], use_wandb=True, wandb_mode="offline")
    assert column(flags["out"], "seen_step") == [0, 1]
    for line in samples(flags["out"]):
        assert (line["reward/everything"] is None) == (line["level"] == "skip")
        assert line["reward"] == pytest.approx(2 * (line["reward/everything"] or 0) + 7)
    tables = [
        json.loads(path.read_text()) for path in flags["out"].glob("wandb/offline-run-*/files/media/table/*.json")
    ]
    assert [len(table["data"]) for table in tables] == [8, 8] and "reward" in tables[0]["columns"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("raises", "raised ZeroDivisionError"),
        ("nan", "returned NaN"),
        ("short", "returned 1 values"),
        ("absent", "no function"),
    ],
)
def test_a_bad_reward_stops_all_ranks_by_name(ranks, flags, name, message):
    with pytest.raises(UserError, match=f"example_rewards.py:{name}.*{message}"):
        ranks.run("grpo", **flags | dict(reward=f"{REWARDS}:{name}"))


def test_built_in_rewards_need_an_answer(flags, tmp_path):
    some = jsonl(tmp_path / "b.jsonl", [{"prompt": "a", "answer": "1"}, {"prompt": "b", "answer": ""}])
    assert "1 dropped for having no answer" in run(
        "grpo", **flags | dict(data=some, reward=["math", "format"]), max_idle_rollouts=0
    )
    with pytest.raises(UserError, match=r"line 1: no answer.*found prompt"):
        run("grpo", **flags | dict(data=jsonl(tmp_path / "a.jsonl", [{"prompt": "a"}]), reward="math"))
