"""Against real servers, whose addresses are in ONEPAN_VLLM. tests/README.md says how to start them."""

import json
import os

import pytest

from common import Run
from helpers import serving, tiny
from helpers.episodes import train_player
from helpers.runs import at_step, column, jsonl, log, run, run_until, samples
from onepan.errors import UserError

URLS = os.environ.get("ONEPAN_VLLM", "").split()
pytestmark = [pytest.mark.skipif(not URLS, reason="ONEPAN_VLLM is not set"), pytest.mark.slow]
both_kinds = pytest.mark.parametrize("kind", [{"lr": 1e-3}, {"lora_r": 8, "lr": 5e-3}], ids=["all", "lora"])


def most_gap(*urls):
    infos = [json.loads(serving.ask(f"{url}/server_info?config_format=json")[1]) for url in urls]
    return 1e-3 if all("float32" in info["vllm_config"]["model_config"]["dtype"] for info in infos) else 0.1


@both_kinds
@pytest.mark.parametrize("url", URLS)
def test_the_reward_rises(flags, url, kind):
    run("grpo", **flags | kind | dict(max_steps=30, group_size=8), sampler_url=url)
    rewards, gaps = column(flags["out"], "reward"), column(flags["out"], "sampler_gap")
    print(f"reward {sum(rewards[:3]) / 3:.2f} to {sum(rewards[-3:]) / 3:.2f}, mean gap {sum(gaps) / 30:.1e}")
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.3 and max(gaps) < most_gap(url)


@both_kinds
def test_sampling_ahead_on_all_servers_and_a_resume(flags, kind):
    flags |= kind | dict(max_steps=30, group_size=8, sampler_url=URLS, max_staleness=2, correction_cap=1.2)
    run_until(10, "grpo", **flags)
    run("grpo", **flags)
    rewards = column(flags["out"], "reward")
    assert column(flags["out"], "staleness") == [0, 1] + [2] * 8 + [0, 1] + [2] * 18
    assert {record["version"] for record in samples(flags["out"]) if record["step"] == 8} == {5}
    assert max(column(flags["out"], "cut_share")) > 0 and sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.2


@both_kinds
@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_sharded_weights_reach_the_server(ranks, flags, engine, kind):
    ranks.run("grpo", **flags | kind, sampler_url=URLS[0], engine=engine, temperature=0.7, suppress_tokens=[200, 201])
    assert max(column(flags["out"], "sampler_gap")) < most_gap(URLS[0])


def test_an_adapter_that_vllm_cannot_hold_is_merged(flags):
    run("grpo", **flags, sampler_url=URLS[0], lora_r=4, dora=True)
    assert max(column(flags["out"], "sampler_gap")) < most_gap(URLS[0])


def test_episodes_of_several_turns(flags, served, tmp_path):
    games = jsonl(tmp_path / "rows.jsonl", [{"prompt": "Play.", "answer": n} for n in (1, 2, 3)])
    flags |= dict(model=train_player(tmp_path, served), data=games, reward=None, max_new_tokens=200, lr=1e-4)
    run("grpo", **flags, sampler_url=URLS[0], environment="guess", max_turns=3)
    assert min(column(flags["out"], "turns")) > 2 and min(column(flags["out"], "reward/environment")) > 0
    assert max(column(flags["out"], "sampler_gap")) < most_gap(URLS[0])


def test_the_other_recipes(flags, flags_of, served, tmp_path):
    shared = dict(model=served, sampler_url=URLS[0], max_steps=2)
    changes = {"distill": dict(student_samples=True, max_new_tokens=6), "one_shot_em": {}, "sft_lora_sudoku": {}}
    for recipe, more in changes.items():
        greedy = {} if recipe == "sft_lora_sudoku" else {"sample_temp": 0}
        run(recipe, **flags_of(recipe) | shared | more | greedy, out=tmp_path / recipe)
        run(
            recipe,
            **flags_of(recipe) | shared | more | greedy | dict(sampler_url=None),
            out=tmp_path / f"{recipe}-local",
        )
        remote, local = (column(tmp_path / name, "loss") for name in (recipe, f"{recipe}-local"))
        assert remote == pytest.approx(local, rel=most_gap(URLS[0]))


@both_kinds
def test_generate_gives_the_greedy_text_of_this_process(flags, kind):
    run("grpo", **flags | kind)
    asked = dict(model=flags["out"], data=flags["data"], max_new_tokens=12, stop_strings=["e", "th"])
    assert run("data_tools.generate", **asked, sampler_url=URLS[0]) == run("data_tools.generate", **asked)


def test_another_model_is_refused(flags, tmp_path):
    with pytest.raises(UserError, match="serves another model"):
        run("grpo", **flags | dict(model=tiny.save(tmp_path / "narrow")), sampler_url=URLS[0])


@both_kinds
def test_a_killed_server_is_waited_for_and_gets_the_weights(flags, kind, restart, monkeypatch):
    monkeypatch.setattr(Run, "save_due", at_step(2, restart))
    printed = run("grpo", **flags | kind | dict(max_steps=5, sampler_timeout=300), sampler_url=URLS[0])
    assert "waiting for" in printed and len(log(flags["out"])) == 5
    assert max(column(flags["out"], "sampler_gap")) < most_gap(URLS[0])
