"""The shell scripts, each really run at a tiny size, from and on paths with spaces."""

import importlib
import itertools
import json
import os
import select
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from common import cli
from helpers import tiny
from helpers.runs import ROOT, column, jsonl, run

pytestmark = pytest.mark.slow

# Stands in for torchrun and python, and hands the command to the test's process, which has the libraries loaded.
RELAY = """#!/usr/bin/env bash
[[ "$1" != -c ]] || exec "$REAL_PYTHON" "$@"
printf '%s\\0' "$@" > "$RELAY/command"; echo > "$RELAY/asked"; read -r < "$RELAY/answered"
"""
BRIEF = ["--max-steps", "1", "--global-batch", "2"]


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Run a script in a copy of launch/ that installs nothing. Returns the recipes' configs; `dry` only parses them."""
    monkeypatch.chdir(tmp_path)
    scripts = shutil.copytree(ROOT / "launch", tmp_path / "my clone" / "launch")
    (scripts / "install.sh").write_text("")
    (scripts.parent / "data_tools").symlink_to(ROOT / "data_tools")
    (relay := tmp_path / "relay").mkdir()
    for name in ("torchrun", "python"):
        (relay / name).write_text(RELAY)
        (relay / name).chmod(0o755)
    for name in ("asked", "answered"):
        os.mkfifo(relay / name)
    asked, answered = (os.open(relay / name, os.O_RDWR) for name in ("asked", "answered"))
    env = os.environ | dict(PATH=f"{relay}:{os.environ['PATH']}", VIRTUAL_ENV="-", OUT="my runs", NPROC="1")
    env |= dict(RELAY=str(relay), REAL_PYTHON=sys.executable)

    def obey(dry):
        argv = (relay / "command").read_text().split("\0")[:-1]
        at, path = next((n, Path(word)) for n, word in enumerate(argv) if word.endswith(".py"))
        module = importlib.import_module(".".join(path.relative_to(scripts.parent).with_suffix("").parts))
        argv = argv[at + 1 :]
        if path.stem == "sudoku":
            return module.main(argv)
        cfg = cli.parse(module.Config, argv, getattr(module, "ALIASES", None))
        if not dry:
            run(module.__name__, *argv, *["--limit", "2", "--rounds", "1"] * hasattr(cfg, "rounds"))
        elif path.parent.name == "recipes":
            Path(cfg.out).mkdir(parents=True)
            Path(cfg.out, "DONE").touch()
        return cfg if path.parent.name == "recipes" else None

    def launch(script, *words, dry=False, **variables):
        configs = []
        process = subprocess.Popen(["bash", scripts / script, *words], env=env | variables, stderr=subprocess.PIPE)
        try:
            while process.poll() is None:
                if select.select([asked], [], [], 0.05)[0] and os.read(asked, 1):
                    try:
                        configs += filter(None, [obey(dry)])
                    finally:
                        os.write(answered, b"\n")
        finally:
            process.kill()
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, script, stderr=process.stderr.read().decode())
        assert all(Path(cfg.out, "DONE").exists() for cfg in configs if not getattr(cfg, "eval_only", False))
        return configs

    yield launch
    os.close(asked)
    os.close(answered)


@pytest.fixture
def files(flags_of, tmp_path):
    """Copies, under names with a space."""
    shutil.copytree(flags_of("sft")["model"], tmp_path / "my model")
    shutil.copytree(flags_of("cpt_packed")["data"], tmp_path / "my blocks")
    shutil.copy(flags_of("sft")["data"], tmp_path / "my rows.jsonl")
    shutil.copy(flags_of("sft_lora_sudoku")["data"], tmp_path / "my puzzles.txt")
    shutil.copy(flags_of("sft_lora_sudoku")["eval_data"], tmp_path / "other puzzles.txt")


@pytest.mark.parametrize(
    ("script", "words", "expected"),
    [
        ("cpt_packed.sh", ["my blocks"], dict(batch_size=2, grad_accum=4, weight_decay=0.1)),
        (
            "sft_lora_sudoku.sh",
            ["my puzzles.txt", "--eval-data", "other puzzles.txt"],
            dict(lora_r=16, eval_value_recall_stop=0.98),
        ),
        (
            "gspo.sh",
            ["my rows.jsonl", "--max-new-tokens", "3", "--max-idle-rollouts", "0"],
            dict(ratio="sequence", clip_high=4e-4),
        ),
        ("one_shot_em.sh", ["my rows.jsonl", "--max-new-tokens", "3"], dict(engine="zero2", offload=True)),
        ("seminat_olmo2.sh", ["my rows.jsonl"], dict(engine="fsdp", chunk_size_limit=4)),
    ],
)
def test_a_preset_and_flags_that_override_it(launch, files, script, words, expected):
    (cfg,) = launch(script, "--model", "my model", "--out", "my run", "--lr", "0.5", "--data", *words, *BRIEF)
    assert {name: getattr(cfg, name) for name in expected} == expected and column("my run", "lr") == [0.5]


def test_a_preset_under_the_real_torchrun(files, tmp_path):
    env = os.environ | dict(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}", VIRTUAL_ENV="-", NPROC="2")
    words = ["--model", "my model", "--data", "my blocks", "--out", "my run", *BRIEF]
    subprocess.run(["bash", ROOT / "launch" / "cpt_packed.sh", *words], cwd=tmp_path, env=env, check=True)
    card = (tmp_path / "my run" / "README.md").read_text()
    assert "torchrun --nproc-per-node 2 recipes/cpt_packed.py " in card and "--data 'my blocks'" in card


def test_a_preset_passes_sigterm_on_and_waits_for_the_save(tmp_path):
    (tmp_path / "torchrun").write_text(
        "#!/bin/bash\ntrap 'sleep .2; echo saved; exit 1' TERM; echo up; while :; do sleep .05; done"
    )
    (tmp_path / "torchrun").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "VIRTUAL_ENV": "-"}
    with subprocess.Popen(["bash", ROOT / "launch" / "gspo.sh"], env=env, stdout=subprocess.PIPE, text=True) as script:
        assert script.stdout.readline() == "up\n"
        script.terminate()
        assert (script.communicate(timeout=20)[0], script.returncode) == ("saved\n", 143)


def test_the_quickstart(launch, files):
    (cfg,) = launch("quickstart.sh", *BRIEF, MODEL="my model")
    assert cfg.max_steps == 1 and Path("my runs/report.png").exists()


def test_the_curriculum_hands_one_adapter_on(launch, files):
    phases = launch("sudoku_curriculum.sh", "my puzzles.txt", "other puzzles.txt", *BRIEF, MODEL="my model")
    assert [cfg.model for cfg in phases[1:]] == [cfg.out for cfg in phases[:-1]]
    assert [cfg.stage for cfg in phases[::2]] == [1, 2, 3] and "value_recall=0.98" in phases[5].stop_at


def test_the_sudoku_demo_starts_both_curricula_from_one_stage_1(launch, files, capsys):
    Path("my runs/data").mkdir(parents=True)
    for name, source in dict(train="my", dev="other", test="other", unique="other").items():
        shutil.copy(f"{source} puzzles.txt", f"my runs/data/{name}.txt")
    *phases, control = launch("experiments/sudoku_demo/run.sh", *BRIEF, "--dtype", "fp32", MODEL="my model")
    assert [(cfg.stage, cfg.scratchpad) for cfg in phases[::2]] == [
        (1, False),
        (2, True),
        (3, True),
        (2, False),
        (3, False),
    ]
    rewarded = [[Path(source).stem for source in cfg.data] for cfg in phases[1::2]]
    assert rewarded == [["cells1"], ["cells1", "cells2"], ["cells1", "cells2", "cells3"], ["cells2"], ["cells3"]]
    assert phases[2].model == phases[6].model == phases[1].out and (control.stage, control.model) == (3, "my model")
    assert "scratchpad/grpo3, at stage 3 with its scratchpad: 0 solved" in capsys.readouterr().out


@pytest.mark.parametrize("script", ["experiments/seminat_demo/run.sh", "experiments/seminat_sentences/run.sh"])
def test_the_seminat_demos_train_both_sides_alike(launch, script):
    Path("my runs/data").mkdir(parents=True)
    for name in ("train", "eval"):
        jsonl(Path(f"my runs/data/{name}.jsonl"), [{"prompt": f"{name}, {n}", "completion": "one"} for n in range(4)])
    jsonl(Path("my runs/data/text.jsonl"), [{"text": tiny.TEXT[:999]}])
    first, second = launch(script, *BRIEF)
    assert (first.model, first.lr, first.max_steps) == (second.model, second.lr, 1)


def test_the_instructions_are_split_and_the_baseline_is_converted(launch, files):
    jsonl(Path("many rows.jsonl"), [{"prompt": f"row {n}", "completion": "one"} for n in range(1047)])
    Path("my runs").mkdir()
    shutil.copy("my rows.jsonl", "my runs/samples.jsonl")
    words = ["many rows.jsonl", *BRIEF, "--dtype", "fp32"]
    baseline, converted = launch("experiments/seminat_instructions/run.sh", *words, MODEL="my model", SPLIT="dev")
    assert converted.model == baseline.out
    splits = [Path(f"my runs/data/{name}.jsonl").read_text().splitlines() for name in ("train", "test", "dev")]
    assert [json.loads(lines[0])["prompt"] for lines in splits] == ["row 0", "row 935", "row 1045"]
    assert sum(map(len, splits)) == 1047


def test_the_preferences_demo_scores_both_recipes_on_the_same_pairs(launch, files):
    jsonl(Path("my pairs.jsonl"), [{"prompt": f"row {n}", "chosen": "one", "rejected": "two"} for n in range(1100)])
    dpo, reward = launch(
        "experiments/preferences_demo/run.sh", "my pairs.jsonl", *BRIEF, "--dtype", "fp32", MODEL="my model"
    )
    assert dpo.eval_data == reward.eval_data and len(Path(dpo.eval_data[0]).read_text().splitlines()) == 200
    assert column(dpo.out, "accuracy", "initial_eval") == [0.5]


def test_the_entropy_demo_starts_each_seed_from_the_untrained_model(launch):
    a_few_sums()
    names = [f"{start}-seed{seed}" for start in ("unsure", "reasoning") for seed in range(3)]
    for name in names:  # these models are never right, so no prompt could be selected
        jsonl(Path(f"my runs/{name}.jsonl"), [{"prompt": "What is 1+1?", "answer": "2"}])
    runs = launch("experiments/one_shot_em_demo/run.sh", *BRIEF)[4:]
    assert [f"{Path(cfg.model).name}-seed{cfg.seed}" for cfg in runs] == names
    assert len(column(runs[0].out, "pass@8", "final_eval")) == 1


def a_few_problems(out):
    run("launch.experiments.one_step_problems", out=out)
    chat = [Path(out, "chat", f"{name}.jsonl").read_text().splitlines() for name in ("train", "dev", "test")]
    assert len({json.loads(line)["prompt"] for lines in chat for line in lines}) == 1700
    for path in Path(out).rglob("*.jsonl"):
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:2]))


def test_entropy_minimisation_of_a_base_model_scores_the_untrained_one_too(launch, files, monkeypatch):
    a_few_problems("my runs/data")
    for seed in range(3):  # this model is never right, so no prompt could be selected
        shutil.copy("my runs/data/answer/train.jsonl", f"my runs/prompt{seed}.jsonl")
    scored = []
    monkeypatch.setattr("data_tools.evaluate.main", scored.append)
    runs = launch("experiments/one_shot_em_base/run.sh", *BRIEF, "--dtype", "fp32", MODEL="my model")
    assert [(cfg.model, cfg.seed, cfg.stop_strings) for cfg in runs] == [("my model", n, ["\n"]) for n in range(3)]
    assert all(cfg.models == ["my model", *(one.out for one in runs)] for cfg in scored) and scored
    scored.clear()
    launch("experiments/one_shot_em_base/formats.sh", MODEL="my model")
    assert len(scored) == 10 and all(Path(cfg.data[0]).is_file() and "test" not in cfg.data[0] for cfg in scored)


def test_self_distillation_and_sft_get_the_same_rows_and_updates(launch, files):
    a_few_problems("my runs/problems")
    Path("my runs/instructions").mkdir()
    shutil.copy("my rows.jsonl", "my runs/instructions/test.jsonl")
    Path("my text.txt").write_text("".join(f"{n} {n}\n" for n in range(1100)))
    words = ["my rows.jsonl", "my text.txt", *BRIEF, "--dtype", "fp32"]
    ours, sft, _, _, *scored = launch("experiments/self_distill/run.sh", *words, MODEL="my model")
    assert (ours.model, ours.data, ours.lr) == (sft.model, sft.data, sft.lr)
    assert [cfg.model for cfg in scored[:3]] == ["my model", ours.out, sft.out]


def test_kto_is_trained_on_single_answers_and_scored_on_pairs(launch, files, monkeypatch):
    jsonl(Path("my pairs.jsonl"), [{"prompt": f"row {n}", "chosen": "one", "rejected": "no way"} for n in range(1100)])
    tables = []
    monkeypatch.setattr("launch.experiments.kto.pair_accuracy.show", tables.append)
    words = ["my pairs.jsonl", "--max-steps", "3", "--dtype", "fp32"]
    launch("experiments/kto/run.sh", *words, MODEL="my model")
    assert [(row["pairs"], row["accuracy"]) for row in tables[0][::2]] == [(200, 0), (200, 1)]


def test_the_drafter_is_timed_beside_decoders_that_write_the_same(launch, files, monkeypatch):
    Path("my problems").mkdir()
    Path("my runs/data").mkdir(parents=True)
    for folder, name in itertools.product(("my problems", "my runs/data"), ("train", "test")):
        jsonl(Path(folder, f"{name}.jsonl"), [{"prompt": f"{folder} {name}"}])
    tables = []
    monkeypatch.setattr("launch.experiments.drafter.decoding.show", tables.append)
    launch("experiments/drafter/run.sh", "my problems", "my rows.jsonl", *BRIEF, "--dtype", "fp32", MODEL="my model")
    assert [(row["answers"], row["same tokens"]) for table in tables for row in table] == [(1, 1)] * 6


def test_the_gpt_learns_a_text_with_a_tokenizer_of_its_own(launch):
    Path("my text.txt").write_text("".join(f"{n} {n * n}\n" for n in range(1400)))
    cfg, sampled = launch("experiments/gpt_from_scratch/run.sh", "my text.txt", *BRIEF)
    assert sampled.width == cfg.width and column(cfg.out, "bits_per_byte", "final_eval")[0] > 0


def test_the_shakespeare_demo_scores_each_swap_on_the_same_blocks(launch, saved):
    shutil.copytree(saved(max_position_embeddings=512), "my model")
    shutil.copytree("my model", "my donor")
    tiny.tokenizer(size=350).save_pretrained("my donor")
    Path("my text.txt").write_text("".join(f"{n}\n" for n in range(1400)))
    words = ["my text.txt", *BRIEF, "--dtype", "fp32"]
    trained, *scored = launch("experiments/shakespeare_demo/run.sh", *words, MODEL="my model", DONOR="my donor")
    assert Path("my runs/test.txt").read_text().startswith("400\n") and not trained.eval_only
    assert [(cfg.eval_only, cfg.data) for cfg in scored] == [(True, ["my runs/new-blocks"])] * 3


def test_the_tokenizer_swap(launch, files):
    tiny.tokenizer(size=350).save_pretrained("my tokenizer")
    Path("my text.txt").write_text(tiny.TEXT[:900])
    Path("other text.txt").write_text(tiny.TEXT[900:1300])
    words = ["my model", "my tokenizer", "my text.txt", "other text.txt", *BRIEF]
    configs = launch("experiments/tokenizer_swap/run.sh", *words, SEQ_LEN="32", EMBEDDING_STEPS="1")
    assert [json.loads(Path(cfg.out, "config.json").read_text())["vocab_size"] for cfg in configs] == [350, 400]


def test_the_tokenizer_extension(launch, saved):
    shutil.copytree(saved(max_position_embeddings=512), "my model")
    for language, words in {"fa-IR": "سلام دنیا بسته سیستم ", "en-US": tiny.TEXT[:20].replace("<", " ")}.items():
        Path("my html", language).mkdir(parents=True)
        for n in range(24):
            paragraphs = f'<div class="para">{words * 90}<b>{n}</b></div><div class="para">not translated</div>'
            Path("my html", language, f"page {n}.html").write_text(f"<html>{paragraphs}</html>")
    configs = launch(
        "experiments/tokenizer_extension/run.sh",
        *BRIEF,
        "--dtype",
        "fp32",
        MODEL="my model",
        HTML="my html",
        VOCAB_SIZE="410",
    )
    assert [json.loads(Path(cfg.out, "config.json").read_text())["vocab_size"] for cfg in configs] == [410, 400]
    splits = [Path(f"my runs/text/{name}.jsonl").read_text() for name in ("train", "dev", "test")]
    assert len(set("".join(splits).splitlines())) == 24 and "not translated" not in "".join(splits)
    assert column("my runs/swapped-trained", "swapped-english/bits_per_byte", "final_eval")[0] > 0


def test_the_calculator_experiment_has_two_seeds_and_a_control(launch):
    _, *seeds, control = launch("experiments/calculator/run.sh", dry=True, OUT="")
    assert [cfg.out for cfg in seeds] == ["runs/calculator/seed-0", "runs/calculator/seed-1"]
    assert Path(control.reward[0].removesuffix(":shuffled")).is_file()


def a_few_sums():
    run("launch.experiments.toy_data", task="arithmetic", out="my runs/data")
    for path in Path("my runs/data").iterdir():
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:12]))


def test_the_tiny_pipeline_goes_on_where_it_stopped(launch, monkeypatch):
    monkeypatch.setattr("recipes.grpo.check_progress", lambda *_: None)  # one update a stage earns no reward
    a_few_sums()
    assert len(launch("pipeline.sh", "tiny", "pretrain", "long", *BRIEF)) == 2
    written = Path("my runs/long/model.safetensors").stat().st_mtime_ns
    assert [cfg.max_steps for cfg in launch("pipeline.sh", "tiny", *BRIEF)] == [1] * 7
    assert Path("my runs/long/model.safetensors").stat().st_mtime_ns == written


def test_the_full_pipeline_has_the_published_settings(launch, tmp_path):
    (tmp_path / "data" / "pretrain").mkdir(parents=True)
    for name in ("long", "reasoning", "rl", "rl.eval", "mixed", "dpo", "distill"):
        (tmp_path / "data" / f"{name}.jsonl").touch()
    for stage, message in (("dpo", "starts from mixed, which has not finished"), ("typo", "no stage typo")):
        with pytest.raises(subprocess.CalledProcessError) as failure:
            launch("pipeline.sh", "full", stage, dry=True, DATA="data")
        assert message in failure.value.stderr
    stages = launch("pipeline.sh", "full", dry=True, DATA="data", NPROC="4")
    assert [cfg.lr for cfg in stages] == pytest.approx([2e-3, 1.2e-3, 2e-4, 5e-6, 2e-4, 5e-6, 2e-4])
    assert [cfg.model for cfg in stages[1:6]] + [stages[6].teacher] == [cfg.out for cfg in stages[:6]]
    assert (stages[3].data, stages[3].eval_data) == (["data/rl.jsonl"], ["data/rl.eval.jsonl"])


# Stands in for `vllm serve`, which has no build for these tests. It takes a while to listen, as that does.
SERVER = """import os, socket, sys, time
open("server", "w").write(" ".join([os.environ["CUDA_VISIBLE_DEVICES"], *sys.argv[1:]]))
time.sleep(1)
listener = socket.create_server(("127.0.0.1", int(os.environ["PORT"])))
open("listening", "w").close()
time.sleep(30)
"""


def test_vllm_gets_a_share_of_the_trainers_gpu_and_starts_first(launch, tmp_path):
    (tmp_path / "vllm").write_text(f"#!{sys.executable}\n{SERVER}")
    (tmp_path / "vllm").chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        variables = dict(MODEL="my model", PORT=str(free.getsockname()[1]), dry=True)
    words = ["--data", "my rows.jsonl", "--out", "rl"]
    with pytest.raises(subprocess.CalledProcessError) as error:
        launch("vllm.sh", *words, VLLM="false", **variables)
    assert "the vLLM server ended before it was ready" in error.value.stderr
    (cfg,) = launch("vllm.sh", *words, VLLM=str(tmp_path / "vllm"), **variables)
    assert (tmp_path / "listening").stat().st_mtime <= Path(cfg.out, "DONE").stat().st_mtime
    started = (tmp_path / "server").read_text()
    assert started.startswith("0 serve my model") and started.endswith("--gpu-memory-utilization 0.3")
    assert cfg.sampler_url == [f"http://127.0.0.1:{variables['PORT']}"]


def test_the_gpu_check_runs_with_only_the_libraries_that_it_names(tmp_path):
    absent = ["chardet", "datasets", "deepspeed", "math_verify", "matplotlib", "msgpack", "pyarrow", "trl", "wandb"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    env = os.environ | dict(PATH=path, VIRTUAL_ENV="-", PYTHONPATH=str(tmp_path), CUDA_VISIBLE_DEVICES="", LIMIT="9999")
    command = ["bash", ROOT / "launch" / "gpu_check.sh", "my table.md"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]
    title, _, _, _, *lines = (tmp_path / "my table.md").read_text().splitlines()
    assert "There is no GPU here" in title
    assert_sides_agree(lines, ["onepan", "transformers"])


def assert_sides_agree(lines, sides):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    long = rows.pop(4 * len(sides))
    assert (long[0], long[2]) == ("GRPO, 2,000 tokens", "onepan") and long[3].replace(",", "").isdigit()
    assert [row[2] for row in rows] == sides * 8 and all(row[3].replace(",", "").isdigit() for row in rows)
    for n, row in enumerate(rows):
        assert float(row[7]) == pytest.approx(float(rows[n - n % len(sides)][7]), abs=2e-4), row


def test_the_gpu_benchmark_has_trl_beside_it():
    printed = run("benchmarks.gpu", updates=1, seconds=9999)
    assert_sides_agree(
        [line for line in printed.splitlines() if line[:1] == "|"][2:], ["onepan", "transformers", "TRL"]
    )
