"""report.py: a sweep's table and plot, the rows of an update, and samples."""

import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from matplotlib.figure import Figure

from common import Engine
from common.run import curves
from helpers import tiny
from helpers.cases import RECIPES, ROWS
from helpers.runs import column, jsonl, run, run_until, samples
from onepan.errors import UserError


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")


def report(*runs, **flags):
    return run("data_tools.report", *runs, **flags)


def records(printed):
    names, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"\|.*", printed))
    return [dict(zip(names, line)) for line in lines]


def logged(name, settings, **metrics):
    """A finished run's folder, with an evaluation at every step."""
    Path(name).mkdir(parents=True)
    Path(name, "train_config.json").write_text(json.dumps(dict(recipe="sft", settings=settings | dict(out=name))))
    lines = [dict(event="eval", step=n, **dict(zip(metrics, some))) for n, some in enumerate(zip(*metrics.values()))]
    jsonl(Path(name, "train_log.jsonl"), lines)
    for file in ["DONE", *["samples.jsonl"] * ("reward" in metrics)]:
        Path(name, file).touch()
    return name


def test_one_run_has_a_row_for_each_metric(alone, flags_of):
    found = {row["metric"]: row for row in records(report(alone("dpo")))}
    margins = [f"{column(alone('dpo'), 'margin', event)[0]:.4f}" for event in ("initial_eval", "final_eval")]
    assert [found["margin"][name] for name in ("on", "first", "last")] == ["held out", *margins]
    assert found["margin"]["best"] and not found["rejected_reward"]["best"]
    assert records(report(alone("kto")))[0]["metric"] == "loss"  # though it logs a `reward`
    assert "margin" not in report(alone("dpo"), figures=["grad_norm"])
    run_until(2, "sft", **flags_of("sft", eval_data=None), out="_$x^$")
    printed = report("_$x^$")
    first, last = (f"{loss:.4f}" for loss in column("_$x^$", "loss"))
    assert "(unfinished), at step 2" in printed
    assert records(printed) == [dict(metric="loss", on="train", first=first, last=last)]
    assert len(records(report("_$x^$", alone("dpo")))) == 2 and curves.is_ours(Path("report.png"))


def test_a_sweep_is_sorted_and_has_the_flags_that_differ():
    logged("runs/a", dict(lr=0.1, lora_r=0, seed=0), loss=[3.0, 2.0, 2.5])
    logged("runs/b", dict(lr=9.0, lora_r=0, seed=0), loss=[3.0, 7.0, None])
    logged("runs/c", dict(lr=0.1, lora_r=8, seed=0), loss=[3.0, 2.2, 1.0])
    logged("runs/d", dict(lr=1.0, lora_r=8, seed=0), loss=[3.0, 4.0, 5.0])
    Path("runs/notes.txt").touch()
    printed = report(*sorted(Path("runs").iterdir()))
    assert "left out: runs/notes.txt" in printed
    assert list(records(printed)[0]) == ["run", "--lr", "--lora-r", "steps", "best loss", "at step", "last loss"]
    assert [list(row.values()) for row in records(printed)] == [
        ["runs/c", "0.1", "8", "2", "1.0000", "2", "1.0000"],
        ["runs/a", "0.1", "0", "2", "2.0000", "1", "2.5000"],
        ["runs/d", "1.0", "8", "2", "3.0000", "0", "5.0000"],
        ["runs/b", "9.0", "0", "2", "3.0000", "0", "nan"],
    ]


def test_a_length_has_no_best_unless_a_direction_is_stated():
    hacked = logged("hacked", dict(beta=0), reward=[0.1, 0.5, 0.4], length=[10.0, 50.0, 900.0])
    sound = logged("sound", dict(beta=1), reward=[0.1, 0.2, 0.6], length=[10.0, 8.0, 12.0])
    assert [(row["metric"], row["best"]) for row in records(report(hacked))] == [("reward", "0.5000"), ("length", "")]
    assert [row["run"] for row in records(report(hacked, sound))] == ["sound", "hacked"]
    printed = report(hacked, sound, each=True, figures=["typo", "length"])
    assert re.findall(r"(\w+), at step", printed) == ["hacked", "sound"] and "no run has logged typo" in printed
    assert re.findall(r"length \| held out \| 10.0000 \| ([\d.]+)", printed) == ["900.0000", "12.0000"]
    assert "best" not in report(hacked, sound, figures=["length"], plot="")
    assert records(report(hacked, sound, figures=["min:length"]))[0]["best length"] == "8.0000"


def test_the_plot_of_twelve_runs_is_readable(monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, *a, **k: (save(figure, *a, **k), figures.append(figure)))
    report(*(logged(f"r{n}", dict(lr=n), loss=[20.0, 13.0 - n, 14.0]) for n in range(12)))
    (axes,), (legend,) = figures[0].axes, figures[0].legends
    assert not legend.get_window_extent().overlaps(axes.get_window_extent())
    assert [text.get_text() for text in legend.texts] == [*(f"lr {n}" for n in reversed(range(12))), "best: step 1"]
    *lines, star = axes.lines
    assert len({(line.get_color(), line.get_linestyle()) for line in lines}) == 12
    assert star.get_xydata().tolist() == [[1, 2]] and all(tick % 1 == 0 for tick in axes.get_xticks())


def test_a_report_names_what_is_wrong_and_replaces_no_other_file(alone, tmp_path):
    (tmp_path / "mine.png").write_text("mine")
    for message, folders, flags in [
        ("has no train_log", [tmp_path], {}),
        ("no such folder", [alone("sft"), "typo"], {}),
        ("logged no typo", [alone("sft")], dict(figures="typo")),
        ("not an earlier report", [alone("sft")], dict(plot=tmp_path / "mine.png")),
        ("take one run", [alone("sft"), alone("dpo")], dict(step=1)),
        ("step 4", [alone("sft")], dict(step=4)),
        ("not reached step 4", [alone("grpo")], dict(samples=True, step=4)),
        ("logs no samples", [alone("sft")], dict(samples=True)),
    ]:
        with pytest.raises(UserError, match=message):
            report(*folders, **flags)
    assert (tmp_path / "mine.png").read_text() == "mine"


def write_rows(path, rows):
    """Write the rows in the format of the path's name, and return where each stands."""
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return [f"{path}, row {n + 1}" for n in range(len(rows))]
    if path.suffix == ".json":  # on one line
        path.write_text(json.dumps(rows))
        return [f"{path}, line 1", *(f"{path}, row {n + 1}" for n in range(1, len(rows)))]
    if path.suffix == ".csv":
        path.write_text("q,a\r\n" + "".join(f'{row["q"]},"{row["a"]}\r\n."\r\n' for row in rows), "utf-8-sig")
        return [f"{path}, line {2 * n + 2}" for n in range(len(rows))]
    path.write_text("".join(f"\n{json.dumps(row)}\n" for row in rows))
    return [f"{path}, line {2 * n + 2}" for n in range(len(rows))]


@pytest.fixture
def trained(monkeypatch):
    """The texts of each update, as the engine gets them."""
    updates, accumulate = [], Engine.accumulate

    def recorded(engine, examples, *more):
        updates.append([tiny.tokenizer().decode(example.branches[0].ids) for example in examples])
        return accumulate(engine, examples, *more)

    monkeypatch.setattr(Engine, "accumulate", recorded)
    return updates


def test_an_updates_rows_are_those_that_the_engine_got(saved, trained, tmp_path, monkeypatch):
    """With dropped and held-out rows, several sources and formats, a cache that other paths filled, and a resume."""
    Path("first/more").mkdir(parents=True)
    names, places = ["a.jsonl", "b.parquet", "more/c.csv", "more/d.json"], []
    for n, name in enumerate(names):
        rows = [dict(q=f"Say {k}!", a="" if k % 7 == 3 else "yes") for k in range(15 * n, 15 * n + 15)]
        places += [place.replace("first", "second") for place in write_rows(Path("first", name), rows)]
    flags = dict(model=saved(), prompt_column="q", completion_column="a", global_batch=10, max_steps=6, log_steps=0)
    run("sft", **flags, data=[f"first/{name}" for name in (*names[:2], "more")], dry_run=True, out="run")
    shutil.move("first", "second")
    flags |= dict(data=[f"second/{name}" for name in (*names[:2], "more")], out="run")
    run_until(2, "sft", **flags)
    assert "read from the cache" in run("sft", **flags)
    monkeypatch.chdir("second")
    assert len(trained) == 6
    for step, texts in enumerate(trained, 1):
        expected = {(places[int(k)], k) for text in texts for k in re.findall(r"Say (\d+)!", text)}
        assert set(re.findall(r"== (.*)\nq: Say (\d+)!", report(tmp_path / "run", step=step))) == expected != set()


def test_a_planted_row_is_found_from_its_spike_and_a_changed_file_is_not_misquoted(saved):
    words = random.Random(0)
    rows = [dict(prompt=f"Say {n}", completion=" ".join(words.choices(["the", "a"], k=6))) for n in range(160)]
    rows[77]["completion"] = "Zq\x1b[2J 7#%K" * 3
    flags = dict(model=saved(), data=jsonl(Path("chats.jsonl"), rows), eval_rows=0, global_batch=4, epochs=2, lr=1e-2)
    run("sft", **flags, out="run")
    step = int(re.search(r"see --step (\d+)", report("run", plot=""))[1])
    assert "== chats.jsonl, line 78\nprompt: Say 77\ncompletion: Zq\\x1b[2J 7#%K" in report("run", step=step)
    assert "[... 31 characters ...]" in report("run", step=step, max_chars=2)
    jsonl(Path("chats.jsonl"), rows[1:])
    printed = report("run", step=step)
    assert "has changed" in printed and "chats.jsonl, line 78" in printed and "Say" not in printed


def test_files_that_have_swapped_names_are_not_misquoted(saved):
    Path("data").mkdir()
    for n in (1, 2):
        jsonl(Path(f"data/{n}.jsonl"), [dict(prompt=f"Say {n}", completion="yes")])
    run("sft", model=saved(), data="data", out="run")
    assert "data/1.jsonl, line 1\nprompt: Say 1" in report("run", step=1)
    for n in (1, 2):
        Path(f"data/{n}.jsonl").rename(f"data/{n - 1}.jsonl")
    assert "Say" not in report("run", step=1)


def test_a_steep_start_is_no_spike_and_an_rl_run_hides_no_loss():
    losses = [1 + 2 * np.exp(-step / 4) + 0.8 * (step == 120) for step in range(1, 200)]
    lines = [dict(event="train", step=step, loss=loss) for step, loss in enumerate(losses, 1)]
    jsonl(Path(logged("sft", {}), "train_log.jsonl"), lines)
    assert "at step 120, from about 1.0000 to 1.8000" in report("sft", plot="")
    noise = np.random.RandomState(0).normal(1, 0.2, 200)
    jsonl(Path(logged("noisy", {}), "train_log.jsonl"), [line | dict(loss=x) for line, x in zip(lines, noise)])
    assert "no clear spike" in report("noisy", plot="")
    both = records(report("sft", logged("rl", {}, reward=[0.5], loss=[-0.5]), plot=""))
    assert [(row["last train loss"], row["last reward"]) for row in both] == [("", "0.5000"), ("1.0000", "")]


def test_packed_blocks_are_shown_as_text(flags_of, trained):
    run("cpt_packed", **flags_of("cpt_packed", max_steps=1), plain_blocks=True, out="run")
    printed = report("run", step=1)
    places = re.findall(r"== (.*), block (\d+)", printed)
    assert sorted(tiny.tokenizer().decode(np.load(file)[int(n)]) for file, n in places) == sorted(trained[0])
    assert all(text.lstrip() in printed for text in trained[0])


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_records_its_rows(alone, flags_of, recipe):
    printed = report(alone(recipe), step=1)
    shown = re.findall(rf"== {re.escape(str(flags_of(recipe)['data']))}.*, \w+ (\d+)\n(.+)", printed)
    assert len(shown) == flags_of(recipe)["global_batch"]
    if recipe not in ("cpt_packed", "sft_lora_sudoku"):
        assert all(text == f"prompt: {ROWS[int(line) - 1]['prompt']}" for line, text in shown)


def test_samples_are_the_best_and_worst_of_a_group_early_and_late(alone):
    headings = re.findall(
        r"best.*worst.*\n\| reward ([\d.-]+) +\| reward ([\d.-]+)", report(alone("grpo"), samples=True)
    )
    for step, heading in zip((1, 3), headings, strict=True):
        groups = np.reshape([one["reward"] for one in samples(alone("grpo")) if one["step"] == step], (-1, 3))
        widest = groups[np.ptp(groups, axis=1).argmax()]
        assert list(map(float, heading)) == pytest.approx([widest.max(), widest.min()], rel=1e-3)
    assert re.findall(r"== step (\d+)", report(alone("grpo"), samples=True, step=2)) == ["1"]  # which it reuses
    assert re.findall(r"== step (\d+)", report(alone("one_shot_em"), samples=True)) == ["1", "3"]


def test_a_sample_is_text_whatever_it_holds():
    logged("run", dict(group_size=2), reward=[0.0])
    texts = ["[bold]x[/bold] :smile: [/]", "\x1b[2J\r<b>$x$</b>\ud800", "字" * 70, "a\tb\n\nc"]
    lines = [dict(step=1 + n // 2, prompt="p", completion=text, reward=[1, 0, 5, 5][n]) for n, text in enumerate(texts)]
    jsonl(Path("run/samples.jsonl"), lines)
    printed = report("run", samples=True)
    assert re.search(r"\| \[bold\]x\[/bold\] :smile: \[/\] +\| \\x1b\[2J\\r<b>\$x\$</b>\\ud800 +\|", printed)
    assert "no group's rewards differ" in printed and printed.count("字") == 70
    assert {len(line) + line.count("字") for line in printed.splitlines() if line.startswith("|")} == {120}
