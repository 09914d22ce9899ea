"""Copies of the released recipes on several ranks, and with the changes that users could make to them."""

from pathlib import Path

import pytest
import torch

from common.errors import UserError
from helpers.cases import ENGINES, RECIPES
from helpers.runs import assert_identical, assert_same_log, column, run, run_until, weights

FROZEN = Path(__file__).with_name("recipes")
START = "engines.start(model, cfg, world)\n"


def changed(recipe, folder, *replacements):
    code = (FROZEN / f"{recipe}.py").read_text()
    for old, new in replacements:
        assert old in code
        code = code.replace(old, new)
    (folder / "mine.py").write_text(code)
    return folder / "mine.py"


@pytest.mark.parametrize("recipe", RECIPES[:8])
def test_a_copy_stops_and_resumes_on_other_engines(ranks, flags_of, alone, recipe, tmp_path):
    first, second = (ENGINES[(RECIPES.index(recipe) + 3 * n) % 5] for n in range(2))
    ranks.run_until(1, f"compat.recipes.{recipe}", **flags_of(recipe, engine=first), out=tmp_path)
    assert "checkpoint-1" in ranks.run(f"compat.recipes.{recipe}", **flags_of(recipe, engine=second), out=tmp_path)
    assert_same_log(tmp_path, alone(recipe))
    assert "is finished" in run(f"compat.recipes.{recipe}", **flags_of(recipe), out=tmp_path)


def test_a_copy_may_change_only_its_free_flags(flags_of, tmp_path):
    run_until(1, "compat.recipes.distill", **flags_of("distill"), out=tmp_path)
    run_until(2, "compat.recipes.distill", **flags_of("distill", sample_batch=3), out=tmp_path)
    with pytest.raises(UserError, match=r"--temperature was 2\.0"):
        run("compat.recipes.distill", **flags_of("distill", temperature=3), out=tmp_path)


@pytest.mark.parametrize("prefix", ["lm.model.", "model."])
def test_lr_scales_match_with_or_without_the_prefix(flags_of, prefix, tmp_path):
    mine = changed("sft", tmp_path, (START, f"engines.start(model, cfg, world, {{{prefix!r}: 0, 'typo': 2}})\n"))
    assert "no trained parameter starts with 'typo'" in run(mine, **flags_of("sft"), out=tmp_path / "out")
    before, after = weights(flags_of("sft")["model"]), weights(tmp_path / "out")
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["lm_head.weight"]


def test_an_optimizer_that_poses_as_adamw_still_resumes(flags_of, alone, tmp_path):
    replaced = "    engine.optimizer = torch.optim.RAdam([{'params': engine.parameters.values(), 'scale': 2.0}])\n"
    mine = changed("sft", tmp_path, (START, START + replaced), ("import math\n", "import math\nimport torch\n"))
    run(mine, **flags_of("sft"), out=tmp_path / "whole")
    run_until(1, mine, **flags_of("sft"), out=tmp_path / "broken")
    run(mine, **flags_of("sft"), out=tmp_path / "broken")
    assert_identical(tmp_path / "whole", tmp_path / "broken")
    assert column(tmp_path / "whole", "loss")[1:] != pytest.approx(column(alone("sft"), "loss")[1:])


def test_a_weight_hidden_in_split_still_arrives(flags_of, alone, tmp_path):
    encode = "lambda row: replace(encoder.example(shapes.conversation(row)), split=3)"
    mine = changed(
        "sft",
        tmp_path,
        ("import dataclass\n", "import dataclass, replace\nfrom common import shapes\n"),
        ("ChatData(cfg, encoder, world)", f"ChatData(cfg, encoder, world, {encode})"),
        ("-out.score / n_targets", "-out.score * batch.examples[0].split / n_targets"),
    )
    run(mine, **flags_of("sft"), out=tmp_path / "out")
    assert column(tmp_path / "out", "loss")[0] == pytest.approx(3 * column(alone("sft"), "loss")[0])


def test_an_engines_tensors_go_by_their_released_names(saved):
    from common import engine as engines
    from common import models
    from common.flags import Flags
    from common.world import join

    cfg, name = Flags(model=saved(), data=["-"], out="-"), "lm.model.norm.weight"
    engine = engines.start(models.trainable(models.Source(saved()), cfg, join()), cfg, join())
    engine.updates = 4
    with engine.restoring():
        engine.write(name, None, torch.full([32], 2.0))
        engine.write(name, "exp_avg", torch.full([32], 3.0))
    assert name in engine.trained and engine.shapes[name] == (32,) and engine.parameters[name][0] == 2
    assert engine.read(name, "exp_avg")[0] == 3 and engine.optimizer.state[engine.parameters[name]]["step"] == 4


def test_a_constant_set_at_its_released_path_takes_effect(monkeypatch):
    from common import engine, head
    from common.engine import engine as new_engine
    from common.models import head as new_head

    monkeypatch.setattr(head, "MIN_ROWS", 5)
    monkeypatch.setattr(engine, "MAX_SKIPS", 9)
    assert (new_head.MIN_ROWS, new_engine.MAX_SKIPS) == (5, 9)


def test_functions_imported_from_the_recipes_give_what_they_gave(flags_of, saved, tmp_path):
    import numpy as np

    from common import chat, engine, examples, models, schedule, tree
    from common.rows import Row
    from common.world import join
    from compat.recipes import dpo as old_dpo
    from compat.recipes import sft_lora_sudoku as old_sudoku
    from recipes import dpo, sft_lora_sudoku

    cfg = dpo.Config(model=saved(), data=[str(flags_of("dpo")["data"])], out="-", nll_coef=0.3, max_steps=1)
    source, found = models.Source(saved()), []
    encoder, started = chat.Encoder(source.tokenizer), engine.start(models.trainable(source, cfg, join()), cfg, join())
    for n, recipe in enumerate([old_dpo, dpo]):
        pair = recipe.pair_of(Row("", {"prompt": "a", "chosen": "b c", "rejected": "d"}), encoder, cfg)
        batch = tree.Batch([pair], [0], join().device)
        figures = recipe.pair_figures(batch, started(batch).score, np.float32([[-3, -4]]), cfg)
        data = examples.ChatData(cfg, encoder, join(), lambda row, recipe=recipe: recipe.pair_of(row, encoder, cfg))
        table = recipe.reference_logp(started, data, schedule.Plan(cfg, 1, data.sizes), tmp_path / str(n), "id")
        found.append([pair.split, *figures.tolist(), *table.flat, (tmp_path / str(n)).stat().st_size])
    assert found[1] == pytest.approx(found[0])
    puzzles = {name: [str(flags_of("sft_lora_sudoku")[name])] for name in ("data", "eval_data")}
    cfg = sft_lora_sudoku.Config(model="-", out="-", **puzzles, train_target_size_max=1)
    assert sft_lora_sudoku.read_puzzles(cfg) == old_sudoku.read_puzzles(cfg)


def test_a_copys_own_flags_keep_their_meaning_under_names_that_are_now_shared(flags_of, alone, tmp_path):
    own = "    merge: bool = False\n    patience: int = 1\n    keep_best: bool = True\n    gpus: int = 8\n"
    mine = changed("sft", tmp_path, ("    merge: bool = False\n", own))
    run(mine, **flags_of("sft"), eval_steps=1, out=tmp_path / "out")
    assert_same_log(tmp_path / "out", alone("sft"))
    assert not (tmp_path / "out" / "best").exists()
