"""What is made of a finished run: its model card, its curves, and the folder to publish."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from common.checkpoint import card
from common.run import curves
from helpers import tiny
from helpers.cases import RECIPES
from helpers.runs import assert_identical, run, weights

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def test_the_cards_command_has_no_local_path_and_makes_the_same_model(flags_of, tmp_path, monkeypatch):
    flags = flags_of("sft", lora_r=2)
    run("sft", **flags, wandb_project="it's $HOME", out=tmp_path / "first")
    assert "pytest-" not in (tmp_path / "first" / "README.md").read_text()
    for path in {Path(flags["model"]), flags["data"], flags["eval_data"]}:
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    written = ModelCard.load(tmp_path / "first" / "README.md")
    assert written.data.library_name == "peft" and written.data.base_model is None
    launcher, program, *argv = shlex.split(next(line for line in written.text.splitlines() if line.startswith("    ")))
    assert (launcher, program) == ("python", "recipes/sft.py") and "it's $HOME" in argv
    run("sft", *argv, out=tmp_path / "second")
    assert_identical(tmp_path / "first", tmp_path / "second")


def test_a_card_names_a_base_model_from_the_hub(tmp_path):
    lm = tiny.model()
    lm.config.name_or_path = "Qwen/Qwen3-0.6B"
    card.write(tmp_path, lm, "python mine.py")
    assert ModelCard.load(tmp_path / "README.md").data.base_model == "Qwen/Qwen3-0.6B"


def test_an_exports_card_names_the_model_that_its_run_began_with(alone, tmp_path):
    record = shutil.copytree(alone("sft"), tmp_path / "run") / "train_config.json"
    stored = json.loads(record.read_text())
    stored["parts"]["model"]["commit of Qwen/Qwen3-0.6B"] = "0" * 40
    record.write_text(json.dumps(stored | dict(settings=stored["settings"] | dict(model="Qwen/Qwen3-0.6B"))))
    run("data_tools.export", tmp_path / "run", dtype="fp32", out=tmp_path / "model")
    assert ModelCard.load(tmp_path / "model" / "README.md").data.base_model == "Qwen/Qwen3-0.6B"


def test_a_runs_relative_paths_are_no_hub_names_when_it_is_exported_from_elsewhere(flags_of, tmp_path, monkeypatch):
    flags = flags_of("sft", eval_data=None)
    shutil.copytree(flags["model"], tmp_path / "client" / "base")
    shutil.copy(flags["data"], tmp_path / "client" / "chats.jsonl")
    monkeypatch.chdir(tmp_path)
    run("sft", **flags | dict(model="client/base", data="client/chats.jsonl"), out="run")
    monkeypatch.chdir("run")
    run("data_tools.export", ".", out=tmp_path / "model")
    written = ModelCard.load(tmp_path / "model" / "README.md")
    assert written.data.base_model is None and "--data chats.jsonl" in written.text and "client" not in written.text


def test_a_card_follows_the_run_until_someone_edits_it(flags_of, tmp_path):
    path = tmp_path / "README.md"
    for steps in (1, 2):
        run("sft", **flags_of("sft", max_steps=steps), out=tmp_path)
        assert f"--max-steps {steps}" in path.read_text()
    path.write_text(edited := path.read_text().replace("A model", "My model"))
    run("sft", **flags_of("sft"), out=tmp_path)
    assert path.read_text() == edited


@pytest.mark.parametrize(("recipe", "changes"), [("grpo", {}), ("dpo", dict(lora_r=2))])
def test_what_is_published_is_the_model_alone(alone, recipe, changes, tmp_path):
    """docs/reports.md uploads the folder that export.py writes."""
    run("data_tools.export", alone(recipe, **changes), out=tmp_path / "model")
    names = "README.md chat_template.jinja config.json generation_config.json model.safetensors"
    assert {path.name for path in (tmp_path / "model").iterdir()} == {*names.split(), *TOKENIZER_FILES}
    assert f"python recipes/{recipe}.py --model " in (tmp_path / "model" / "README.md").read_text()
    for path in (tmp_path / "model").iterdir():
        assert b"pytest-" not in path.read_bytes() and b"Say 1:" not in path.read_bytes(), path


@pytest.mark.parametrize(
    ("family", "changes"), [("tied", {}), ("moe", {}), ("gpt2", {}), ("llama", dict(lora_r=2))], ids=str
)
def test_a_checkpoint_opens_as_the_model_and_holds_it_once(flags_of, saved, family, changes, tmp_path):
    run("sft", **flags_of("sft", model=saved(family), lr=1e-2, **changes), out=tmp_path)
    reader, ids = AutoPeftModelForCausalLM if changes else AutoModelForCausalLM, torch.arange(20)[None]
    exported, stored = (reader.from_pretrained(folder) for folder in (tmp_path, tmp_path / "checkpoint-3"))
    torch.testing.assert_close(exported.state_dict(), stored.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(exported(ids).logits, stored(ids).logits)
    assert AutoTokenizer.from_pretrained(tmp_path / "checkpoint-3").chat_template == tiny.CHATML
    assert all(key.startswith("optimizer/") for key in weights(tmp_path / "checkpoint-3" / "training"))


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_draws_its_curves(flags_of, saved, recipe, tmp_path):
    model = saved("moe" if recipe == "sft" else "llama")  # whose log has lists too
    run(recipe, **flags_of(recipe, model=model, max_steps=1), draw=True, out=tmp_path)
    assert curves.is_ours(tmp_path / "curves.png")
