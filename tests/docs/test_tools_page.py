"""The tool and the environment of docs/tools.md work as written, with the page's own rows and commands."""

import json
import re
import shlex
import subprocess

import pytest

from common import cli
from data_tools import Agent, Encoder, PromptData, Rewards, Toolbox
from helpers.episodes import Script
from helpers.runs import ROOT
from recipes import grpo

PAGE = (ROOT / "docs" / "tools.md").read_text()


def blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", PAGE)


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("\n\n".join(blocks("python")))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # loading the file would add this entry too, and never remove it


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def play(flag, turns, saved):
    """Set up the page's command with this flag on a tiny model, script its turns, and return an episode and metrics."""
    (block,) = [block for block in blocks("bash") if f" {flag} " in block]
    write_rows, train = block.splitlines()
    subprocess.run(["bash", "-c", write_rows], check=True)
    words = shlex.split(train.removeprefix("python recipes/grpo.py "))
    words[words.index("--model") + 1] = saved(max_position_embeddings=2048)
    cfg = cli.parse(grpo.Config, [*words, "--chat-template", "chatml"])
    encoder = Encoder.of(cfg)
    toolbox = Toolbox(cfg, encoder)
    data = PromptData(cfg, encoder, Rewards.need_answers(cfg.reward))
    agent = Agent(cfg, encoder, Script(encoder, turns), toolbox)
    (problem,) = data.train
    (episode,) = agent.play([(problem, (0,))])
    return episode, agent.metrics([episode]) | Rewards.of(cfg, toolbox, data.columns)([problem], [episode]).metrics


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


@pytest.mark.parametrize(("answer", "reward"), [("3", 1), ("2", 0)])
def test_the_tool_counts_and_the_rows_answer_is_rewarded(saved, answer, reward):
    turns = [call("count_letter", word="Strawberry", letter="R"), f"Answer: {answer}"]
    episode, metrics = play("--tools", turns, saved)
    assert results(episode) == ["3"] and episode.finished
    assert (metrics["reward/math"], metrics["tool_calls"], metrics["failed_calls"]) == (reward, 1, 0)


def test_the_environment_keeps_its_state_and_rewards_the_target(saved):
    episode, metrics = play("--environment", [call("add", amount=5), call("add", amount=3), "Done."], saved)
    assert episode.asked[-1]["content"] == "Use the tool. The counter is at 0. Bring it to 8."
    assert results(episode) == ["5", "8"]
    assert metrics["reward"] == metrics["reward/environment"] == 1


def test_the_model_sees_the_environments_error_and_goes_on(saved):
    episode, metrics = play("--environment", [call("add", amount=8), call("add", amount=5), "Done."], saved)
    error, value = results(episode)
    assert "the amount must be from -5 to 5" in json.loads(error)["error"] and value == "5"
    assert (metrics["reward"], metrics["failed_calls"]) == (0, 1)
