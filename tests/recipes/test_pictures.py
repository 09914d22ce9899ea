"""The recipes and tools on rows with pictures."""

import itertools
import json
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import AutoPeftModel
from transformers import AutoModelForImageTextToText, AutoModelForSequenceClassification

from helpers import cases, pictures, runs
from helpers.cases import ENGINES
from helpers.pictures import FAMILIES
from helpers.ranks import kill_at_step
from helpers.runs import assert_identical, assert_same_gradients, assert_same_log, column, run, weights
from onepan.errors import UserError

RECIPES = ["sft", "dpo", "reward_model", "kto", "distill", "grpo"]


@pytest.fixture(scope="module")
def flags(seeing, album):
    def get(recipe, family="gemma3", **changes):
        own = {
            "grpo": dict(reward=f"{cases.REWARDS}:varied", group_size=3, max_new_tokens=4, beta=0.1),
            "distill": dict(teacher=seeing(family, seed=1)),
        }
        shared = dict(model=seeing(family), data=album, global_batch=7, max_steps=2, lr=1e-4)
        return shared | own.get(recipe, {}) | changes

    return get


@pytest.fixture(scope="module")
def single(flags, tmp_path_factory):
    @cache
    def get(recipe, family, **changes):
        out = tmp_path_factory.mktemp(recipe)
        run(recipe, **flags(recipe, family, **changes), out=out)
        return out

    return get


def answer_logps(lm, folder, album, side="chosen"):
    """Each row's log-probabilities of its answer, from Hugging Face's processor and forward alone."""
    processor, found = pictures.processor_of(folder), []
    for row in map(json.loads, album.read_text().splitlines()):
        ids = pictures.hf_inputs(processor, row, album.parent, side)["input_ids"][0, :-1]
        found.append(pictures.hf_logp(lm, processor, row, album.parent, ids))
    return found


def is_tower(name):
    return bool(re.search("vis|connector|projector", name))


@pytest.mark.parametrize("family", FAMILIES)
def test_sft_has_hugging_faces_loss_and_gradient(flags, seeing, album, family, tmp_path):
    run("sft", **flags("sft", family, max_steps=1, max_grad_norm=0, train_tower=True, micro_tokens=90), out=tmp_path)
    lm = AutoModelForImageTextToText.from_pretrained(seeing(family))
    loss = -torch.cat(answer_logps(lm, seeing(family), album)).mean()
    loss.backward()
    assert column(tmp_path, "loss") == pytest.approx([loss.item()], rel=1e-5)
    assert_same_gradients(runs.gradients(tmp_path), lm, rel=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_dpo_has_the_formulas_gradient(flags, seeing, album, family, tmp_path):
    run("dpo", **flags("dpo", family, max_steps=1, max_grad_norm=0, train_tower=True), out=tmp_path)
    lm = AutoModelForImageTextToText.from_pretrained(seeing(family))
    chosen, rejected = (answer_logps(lm, seeing(family), album, side) for side in ("chosen", "rejected"))
    margins = torch.stack([a.sum() - b.sum() for a, b in zip(chosen, rejected)])
    (-F.logsigmoid(0.1 * (margins - margins.detach())).mean()).backward()
    assert_same_gradients(runs.gradients(tmp_path), lm, rel=1e-4)


@pytest.mark.parametrize(("recipe", "family"), cases.rotated(RECIPES, ["gemma3", "qwen3_5"]))
def test_the_tree_trains_as_padded_rows_do_and_leaves_the_tower(single, seeing, flags, recipe, family, tmp_path):
    run(recipe, **flags(recipe, family), disable="tree", out=tmp_path)
    assert_same_log(single(recipe, family), tmp_path)
    before, after = weights(seeing(family)), weights(single(recipe, family))
    changed = [name for name in before.keys() & after.keys() if not before[name].equal(after[name])]
    assert changed and not any(map(is_tower, changed)) and any(map(is_tower, after))
    assert pictures.processor_of(single(recipe, family)).image_processor


@pytest.mark.parametrize(("lora_r", "train_tower"), [(0, False), (0, True), (2, True)])
@pytest.mark.parametrize(("engine", "family"), [*cases.rotated(ENGINES, FAMILIES), ("zero3", "idefics3")])
def test_two_ranks_train_as_one_though_a_rank_has_no_picture(
    ranks, single, flags, engine, family, lora_r, train_tower, tmp_path
):
    changes = dict(lora_r=lora_r, train_tower=train_tower, global_batch=3, max_steps=3)
    ranks.run("sft", **flags("sft", family, **changes), engine=engine, micro_tokens=1, out=tmp_path)
    assert_same_log(single("sft", family, **changes), tmp_path)


@pytest.mark.parametrize("engine", ["fsdp", "zero2", "zero3"])
@pytest.mark.parametrize("more", [dict(disable="tree", micro_tokens=1), dict(gradient_checkpointing=True)])
def test_two_ranks_on_padded_rows_and_with_several_pictures_in_a_pass(ranks, single, flags, engine, more, tmp_path):
    ranks.run("dpo", **flags("dpo", "qwen3_5", train_tower=True), **more, engine=engine, out=tmp_path)
    assert_same_log(single("dpo", "qwen3_5", train_tower=True), tmp_path)


@pytest.mark.parametrize(
    ("recipe", "more"),
    [
        ("grpo", dict(engine="fsdp")),
        ("grpo", dict(engine="zero3", sample_sharded=True)),
        ("distill", dict(engine="zero3")),
        ("kto", dict(engine="fsdp")),
        ("reward_model", dict(engine="zero2")),
    ],
)
def test_the_other_recipes_on_two_ranks(ranks, single, flags, recipe, more, tmp_path):
    ranks.run(recipe, **flags(recipe, "qwen3_5"), **more, out=tmp_path)
    assert_same_log(single(recipe, "qwen3_5"), tmp_path)


@pytest.mark.parametrize(
    ("recipe", "family", "more"),
    [
        ("sft", "idefics3", dict(engine="zero3", train_tower=True)),
        ("dpo", "gemma3", dict(engine="fsdp", lora_r=2, dtype="bf16")),
        ("grpo", "qwen3_5", dict(engine="ddp", updates_per_rollout=3, dtype="bf16")),
    ],
)
def test_a_killed_run_resumes_bit_for_bit(ranks, flags, recipe, family, more, tmp_path):
    given = flags(recipe, family, global_batch=3, max_steps=4, save_steps=2, **more)
    ranks.stop()  # ZeRO-3 has left its own F.linear in them, which rounds a bias differently than new ranks would
    ranks.run(recipe, **given, out=tmp_path / "whole")
    kill_at_step(3, recipe, **given, out=tmp_path / "killed")
    ranks.run(recipe, **given, out=tmp_path / "killed")
    assert_identical(tmp_path / "whole", tmp_path / "killed")


@pytest.mark.parametrize("train_tower", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_and_its_merge_load_in_their_class_and_give_our_results(flags, album, family, train_tower, tmp_path):
    out = tmp_path / "run"
    run("sft", **flags("sft", family, lora_r=2, lr=1e-2, merge=True, train_tower=train_tower), out=out)
    assert any(map(is_tower, weights(out))) == train_tower
    run("sft", **flags("sft", model=out, max_steps=1, max_grad_norm=0), out=tmp_path / "next")
    run("data_tools.export", out, out=tmp_path / "exported")
    loaded = {out: AutoPeftModel.from_pretrained(out, is_trainable=True)}
    loaded |= {at: AutoModelForImageTextToText.from_pretrained(at) for at in (out / "merged", tmp_path / "exported")}
    for folder, lm in loaded.items():
        loss = -torch.cat(answer_logps(lm, folder, album)).mean()
        assert column(tmp_path / "next", "loss") == pytest.approx([loss.item()], rel=1e-4)
        loss.backward()
    assert_same_gradients(runs.gradients(tmp_path / "next"), loaded[out].get_base_model(), rel=1e-4)


def test_a_reward_model_scores_pictures_in_its_class_and_in_evaluate(single, seeing, album, tmp_path):
    folder = single("reward_model", "gemma3")
    options = dict(data=album, max_new_tokens=3, reward=folder, out=tmp_path / "scored.jsonl")
    run("data_tools.evaluate", models=seeing("idefics3"), max_image_size=56, **options)
    classifier, processor = AutoModelForSequenceClassification.from_pretrained(folder), pictures.processor_of(folder)
    records = runs.samples(tmp_path, "scored.jsonl")
    assert len(records) == 7
    for row, record in zip(map(json.loads, album.read_text().splitlines()), records):
        row["said"] = [{"role": "assistant", "content": record["completion"]}]
        expected = classifier(**pictures.hf_inputs(processor, row, album.parent, "said")).logits.item()
        assert record["reward"] == pytest.approx(expected, abs=1e-4)


def test_a_reward_function_gets_the_pictures_as_images(seeing, album, tmp_path):
    (tmp_path / "own.py").write_text("def widths(images, **_): return [sum(x.width for x in some) for some in images]")
    options = dict(max_new_tokens=1, reward=f"{tmp_path / 'own.py'}:widths", out=tmp_path / "scored.jsonl")
    run("data_tools.generate", model=seeing("gemma3"), data=album, **options)
    assert [record["reward"] for record in runs.samples(tmp_path, "scored.jsonl")] == [90, 60, 90, 0, 140, 0, 90]


def test_selected_prompts_take_their_pictures_along(seeing, album, tmp_path, monkeypatch):
    verdicts = itertools.cycle([True, False])
    monkeypatch.setattr("data_tools.rewards.checking.grade", lambda *_: next(verdicts))
    data = runs.jsonl(album.with_name("asked.jsonl"), [{"image": "1.png", "prompt": "What?", "answer": "1"}])
    run("data_tools.select_prompts", model=seeing("gemma3"), data=data, k=2, max_new_tokens=1, out=tmp_path / "a.jsonl")
    (row,) = runs.samples(tmp_path, "a.jsonl")
    assert (tmp_path / row["image"]).read_bytes() == album.with_name("1.png").read_bytes()


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_writes_what_hugging_face_does(seeing, album, family, tmp_path):
    run("data_tools.generate", model=seeing(family), data=album, max_new_tokens=4, out=tmp_path / "said.jsonl")
    lm, processor = AutoModelForImageTextToText.from_pretrained(seeing(family)), pictures.processor_of(seeing(family))
    for row, record in zip(map(json.loads, album.read_text().splitlines()), runs.samples(tmp_path, "said.jsonl")):
        inputs = pictures.hf_inputs(processor, row, album.parent)
        written = lm.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert record["completion"] == processor.tokenizer.decode(written)
    again = dict(data=tmp_path / "said.jsonl", max_new_tokens=4, out=tmp_path / "again.jsonl")  # in another folder
    run("data_tools.generate", model=seeing(family), **again)
    first, second = ([one["completion"] for one in runs.samples(tmp_path, f"{x}.jsonl")] for x in ("said", "again"))
    assert first == second


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_the_bound_on_size_shortens_rows_and_goes_into_the_export(flags, album, family, tmp_path):
    run("sft", **flags("sft", family, max_image_size=56, lora_r=2), out=tmp_path / "bounded")
    run("sft", **flags("sft", family, lora_r=2), out=tmp_path / "whole")
    assert column(tmp_path / "bounded", "tokens")[0] < column(tmp_path / "whole", "tokens")[0]
    processor, rows = pictures.processor_of(tmp_path / "bounded"), map(json.loads, album.read_text().splitlines())
    lengths = [pictures.hf_inputs(processor, row, album.parent, "chosen")["input_ids"].numel() - 1 for row in rows]
    printed = run("sft", **flags("sft", model=tmp_path / "bounded"), dry_run=True, out=tmp_path / "dry")
    assert column(tmp_path / "bounded", "tokens")[0] == sum(lengths)
    assert f"tokens in a row: {min(lengths)} to {max(lengths)}" in printed and "pictures 0." in printed


@pytest.mark.parametrize("recipe", ["sft", "dpo", "grpo"])
def test_a_resume_notices_a_changed_picture_but_not_a_moved_folder(flags, album, recipe, tmp_path):
    data = Path(shutil.copytree(album.parent, tmp_path / "moved"), album.name)
    runs.run_until(1, recipe, **flags(recipe, max_steps=3), out=tmp_path / "run")
    runs.run_until(2, recipe, **flags(recipe, max_steps=3, data=data), out=tmp_path / "run")
    pictures.noise(6).save(data.with_name("3.png"))
    with pytest.raises(UserError, match="--data has other content"):
        run(recipe, **flags(recipe, max_steps=3, data=data), out=tmp_path / "run")


def test_what_cannot_take_pictures_is_refused_by_name(flags, seeing, saved, pairs, single, tmp_path):
    run("sft", **flags("sft", "qwen3_5", data=pairs, lora_r=2), out=tmp_path / "text")
    run("sft", **flags("sft", "idefics3", max_image_size=56), out=tmp_path / "small")
    refusals = [
        ("grpo", dict(sampler_url="http://localhost:1"), "--sampler-url takes no pictures"),
        ("sft", dict(context_parallel=2), "--context-parallel takes no pictures"),
        ("sft", dict(model=saved()), "rows.jsonl, line 1: has a picture, and the model has no vision tower"),
        ("sft", dict(model=tmp_path / "text"), "its adapter is for the text part alone"),
        ("sft", dict(data=pairs, train_tower=True), "--train-tower needs data with pictures"),
        ("sft", dict(max_image_size=64), "--max-image-size: .* gives every picture the same size"),
        ("sft", dict(chat_template="chatml"), "line 1: has 1 pictures, but the chat template shows 0"),
        ("distill", dict(model=seeing("idefics3"), teacher=tmp_path / "small"), "makes other tokens of a picture"),
        ("grpo", dict(reward=single("reward_model", "gemma3", model=saved(), data=pairs)), "has no vision tower"),
        ("drafter", {}, "the drafter takes no pictures"),
    ]
    for n, (recipe, changes, message) in enumerate(refusals):
        with pytest.raises(UserError, match=message):
            run(recipe, **flags(recipe, **changes), out=tmp_path / str(n))


@pytest.mark.parametrize("recipe", ["self_distill", "one_shot_em"])
def test_two_more_recipes_take_pictures_on_the_tree_as_on_padded_rows(flags, recipe, tmp_path):
    for name, disable in (("tree", None), ("rows", "tree")):
        run(recipe, **flags(recipe, "qwen3_5", max_new_tokens=4), disable=disable, out=tmp_path / name)
    assert_same_log(tmp_path / "tree", tmp_path / "rows")


@pytest.mark.slow
def test_a_run_on_text_loads_nothing_for_pictures(seeing, pairs, tmp_path):
    script = "import sys, common.cli, recipes.sft as r; r.main(common.cli.parse(r.Config)); print(*sys.modules)"
    words = runs.words(model=seeing("gemma3"), data=pairs, max_steps=1, out=tmp_path)
    loaded = subprocess.check_output([sys.executable, "-c", script, *words], text=True).split()
    assert "data_tools.sets.cache" in loaded
    assert [name for name in loaded if re.match(r"onepan\.images|data_tools\..*picture", name)] == []
