"""--config FILE."""

import dataclasses
import json

import pytest

from common import cli
from data_tools import generate
from helpers.cases import RECIPES
from helpers.runs import assert_identical, run
from onepan.errors import UserError
from recipes import sft, sft_lora_sudoku

YAML = """\
# mine
model: my/model
data: [a.jsonl, "my file.jsonl"]
eval-data: held.jsonl
out: 1.10
lr: 1e-4
betas:
  - 0.8
  - 0.9
gradient_checkpointing: yes
compile: false
epochs: null
wandb_run_name: no
--wandb-project: -ünï
chat_template_kwargs: {enable_thinking: false}
"""
WORDS = ["--model", "my/model", "--data", "a.jsonl", "my file.jsonl", "--eval-data", "held.jsonl", "--out", "1.10"]
WORDS += ["--lr", "1e-4", "--betas", "0.8", "0.9", "--gradient-checkpointing", "--wandb-run-name", "no"]
WORDS += ["--wandb-project=-ünï", "--chat-template-kwargs", '{"enable_thinking": false}']


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_yaml_gives_what_the_flags_give(encoding, newline, tmp_path):
    (tmp_path / "a.yaml").write_text(YAML, encoding, newline=newline)
    assert cli.parse(sft.Config, ["--config", str(tmp_path / "a.yaml")]) == cli.parse(sft.Config, WORDS)


def test_flags_and_later_files_override_a_file(tmp_path):
    (tmp_path / "a.yaml").write_text(YAML)
    (tmp_path / "b.json").write_text('{"lr": 0.5, "seed": 4, "eval_data": []}')
    files = [f"--config={tmp_path / 'a.yaml'}", "--config", str(tmp_path / "b.json")]
    cfg = cli.parse(sft.Config, ["--data", "c", *files, "--seed", "5", "--no-gradient-checkpointing"])
    changes = dict(data=["c"], eval_data=[], lr=0.5, seed=5, gradient_checkpointing=False)
    assert cfg == dataclasses.replace(cli.parse(sft.Config, WORDS), **changes)


def test_published_names_and_tools(tmp_path):
    (tmp_path / "a.yml").write_text("model_name: m\ntrain_jsonl: t\noutput_dir: o\nlearning_rate: 0.25")
    assert cli.parse(sft_lora_sudoku.Config, ["--config", str(tmp_path / "a.yml")], sft_lora_sudoku.ALIASES).lr == 0.25
    (tmp_path / "b.yml").write_text("model: m\nthink: false\nprompt: |\n  --two\n  lines\n")
    cfg = cli.parse(generate.Config, ["--config", str(tmp_path / "b.yml")])
    assert (cfg.think, cfg.prompt) == (False, "--two\nlines\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lrr: 1", "no flag 'lrr'"),
        ("max_steps: 1\nmax-steps: 2", "twice"),
        ("lr: [1, 2]", "not a list"),
        ("lr:", "no value"),
        ("- lr", "must map flags"),
        ("lr: 1\n  seed: [", "line 2"),
        ("chat_template_kwargs: {a: !!python/name:os.getcwd ''}", "constructor"),
        (None, "No such file"),
    ],
)
def test_a_faulty_file_is_named(text, message, tmp_path):
    if text:
        (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=f"--config .*a.yaml.*{message}"):
        cli.parse(sft.Config, ["--config", str(tmp_path / "a.yaml")])


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_runs_record_repeats_and_extends_it(flags_of, recipe, tmp_path):
    changes = {"cpt_packed": dict(embeddings_only_steps=1, yarn_factor=2), "seminat_fsdp": dict(save_name="sub")}
    run(recipe, **flags_of(recipe, max_steps=1, **changes.get(recipe, {})), out=tmp_path / "first")
    first = tmp_path / "first" / ("sub" if recipe == "seminat_fsdp" else "")
    run(recipe, config=first / "train_config.json", out=tmp_path / "second")
    assert_identical(first, tmp_path / "second")
    assert "checkpoint-1" in run(recipe, config=first / "train_config.json", max_steps=2)
    assert json.loads((first / "train_config.json").read_text())["steps"] == 2
