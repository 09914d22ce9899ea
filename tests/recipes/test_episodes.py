import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from helpers.cases import reworded
from helpers.episodes import DROPS_THOUGHTS, KEEPS_THOUGHTS, recorded_episodes
from helpers.runs import (
    assert_same_gradients,
    assert_same_log,
    gradients,
    jsonl,
    log,
    run,
    run_until,
    samples,
    weights,
)
from onepan.errors import ExternalFailure
from onepan.tree.example import Example

TOOLS = Path(__file__).parents[1] / "helpers" / "example_tools.py"


@pytest.fixture
def games(tmp_path):
    return jsonl(tmp_path / "games.jsonl", [{"prompt": "Play.", "answer": n} for n in (1, 2, 3)])


@pytest.fixture
def flags(player, games, tmp_path):
    playing = dict(environment="guess", max_turns=4, max_new_tokens=100, group_size=4)
    return dict(model=player, data=games, out=tmp_path / "out", max_steps=1, **playing)


@pytest.mark.parametrize("template", [KEEPS_THOUGHTS, DROPS_THOUGHTS], ids=["keeps", "drops"])
def test_the_gradient_equals_that_of_padded_rows_turn_by_turn(flags, template, tmp_path, monkeypatch):
    episodes = recorded_episodes(monkeypatch)
    (tmp_path / "template.jinja").write_text(template)
    run("grpo", **flags, chat_template=tmp_path / "template.jinja", max_grad_norm=0)
    rewards = torch.tensor([episode.environment_reward for episode in episodes]).view(-1, 4)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    turns = [(n, prompt, ids) for n, episode in enumerate(episodes) for prompt, ids in episode.pairs]
    rows = torch.nn.utils.rnn.pad_sequence([torch.tensor(prompt + ids) for _, prompt, ids in turns], batch_first=True)
    lm = AutoModelForCausalLM.from_pretrained(flags["model"])
    logps = lm(rows).logits[:, :-1].log_softmax(-1).gather(-1, rows[:, 1:, None])[..., 0]
    loss = 0
    for logp, (n, prompt, ids) in zip(logps, turns):
        loss -= advantages[n] * logp[len(prompt) - 1 :][: len(ids)].sum() / len(episodes[n].ids) / len(episodes)
    loss.backward()
    assert_same_gradients(gradients(flags["out"]), lm, rel=1e-4)

    longest = max(episodes, key=lambda episode: episode.calls - episode.malformed_calls)
    branches = len(Example.of_turns(longest.pairs).branches)
    assert len(longest.turns) >= 3 and branches == (len(longest.turns) if template == DROPS_THOUGHTS else 1)
    (line,) = log(flags["out"])
    assert line["sampler_gap"] < 1e-4 and line["turns"] == len(turns) / 12 and line["tool_calls"] > 1
    assert [record["messages"] for record in samples(flags["out"])] == [episode.messages for episode in episodes]


@pytest.mark.parametrize("engine", [dict(engine="ddp"), dict(engine="fsdp", sample_sharded=True)])
def test_two_ranks_play_and_score_the_same_episodes(ranks, flags, engine, tmp_path):
    flags |= dict(
        reward=f"{TOOLS}:guesses", max_steps=2, resample_tied=1, eval_data=reworded(flags["data"]), global_batch=3
    )
    run("grpo", **flags)
    ranks.run("grpo", **flags | dict(out=tmp_path / "two"), **engine)
    assert_same_log(
        flags["out"], tmp_path / "two", ("grad_norm", "reward/guesses", "reward/environment", "turns"), 1e-3
    )


def test_a_stopped_run_resumes_exactly(flags, tmp_path):
    flags |= dict(
        max_steps=3, updates_per_rollout=2, lr=1e-3, eval_data=reworded(flags["data"]), eval_steps=1, eval_samples=2
    )
    run("grpo", **flags)
    run_until(1, "grpo", **flags | dict(out=tmp_path / "stopped"))
    run("grpo", **flags | dict(out=tmp_path / "stopped"))
    assert_same_log(flags["out"], tmp_path / "stopped")  # a tool's timing decides the batches, and so the rounding
    straight, stopped = weights(flags["out"]), weights(tmp_path / "stopped")
    assert all(torch.equal(straight[name], stopped[name]) for name in straight)
    assert samples(flags["out"], "eval_samples.jsonl") == samples(tmp_path / "stopped", "eval_samples.jsonl")


def test_generate_and_evaluate_play_the_same_episodes(player, games, tmp_path):
    flags = dict(data=games, environment="guess", reward=f"{TOOLS}:guesses", max_turns=4, temperature=1)
    run("data_tools.generate", model=player, out=tmp_path / "generated.jsonl", **flags)
    printed = run("data_tools.evaluate", models=player, out=tmp_path / "evaluated.jsonl", **flags)
    generated, evaluated = (samples(tmp_path, f"{name}.jsonl") for name in ("generated", "evaluated"))
    assert [(one["messages"], one["reward"]) for one in generated] == [(e["messages"], e["reward"]) for e in evaluated]
    for record in generated:
        said = [message["content"] for message in record["messages"] if message["role"] == "tool"]
        assert record["reward/environment"] == (0.9 ** said.index("right") if "right" in said else 0)
    assert f"{sum(record['reward'] for record in evaluated) / 3:.4f}" in printed


def test_generate_shows_the_calls_of_one_prompt_and_of_a_chat(player, monkeypatch):
    expected = json.dumps({"error": "there is no such tool; there are add"})
    flags = dict(model=player, tools=f"{TOOLS}:add", max_turns=1)
    prompt = "Play.\nFind the number with the tool guess."
    printed = run("data_tools.generate", prompt=prompt, **flags)
    assert 'guess({"number": ' in printed and f"-> {expected}" in printed
    lines = iter([prompt, "/quit"])
    monkeypatch.setattr("builtins.input", lambda _: next(lines))
    assert printed in run("data_tools.generate", **flags)


def test_a_prompt_that_an_environment_makes_too_long_is_named(flags, tmp_path):
    rows = jsonl(tmp_path / "rows.jsonl", [{"prompt": "Go.", "start": 10**600}])
    with pytest.raises(ExternalFailure, match=r"rows.jsonl.*line 1: the prompt fills the sampler's context of 512"):
        run("grpo", **flags | dict(data=rows, environment=f"{TOOLS}:Ledger"))
