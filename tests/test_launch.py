"""The shell scripts: every command that they issue must parse, with the published settings."""

import importlib
import os
import subprocess
from pathlib import Path

import pytest
from harness import ROOT

from common import cli

RECORDER = """#!/usr/bin/env bash
printf '%s\\t' "$@" >> "$COMMANDS"; echo >> "$COMMANDS"
while (($#)); do [[ "$1" == --out && "$2" != *.jsonl ]] && mkdir -p "$2" && touch "$2/DONE"; shift; done; true
"""


@pytest.fixture
def launch(tmp_path):
    """Run a script with torchrun and python replaced by a recorder, and parse the recipes' command lines."""
    for name in ("torchrun", "python"):
        (tmp_path / name).write_text(RECORDER)
        (tmp_path / name).chmod(0o755)

    def run(script, *words, **variables):
        env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "VIRTUAL_ENV": "-", "COMMANDS": "commands"}
        command = ["bash", ROOT / "launch" / script, *words]
        subprocess.run(command, cwd=tmp_path, env=env | variables, check=True, capture_output=True, text=True)
        configs = []
        for line in (tmp_path / "commands").read_text().splitlines():
            argv = line.split("\t")[:-1]
            at, path = next((n, Path(word)) for n, word in enumerate(argv) if word.endswith(".py"))
            if path.parent.name == "benchmarks":
                continue
            module = importlib.import_module(f"{path.parent.name}.{path.stem}")
            if hasattr(module, "Config"):
                cfg = cli.parse(module.Config, argv[at + 1 :], getattr(module, "ALIASES", None))
                configs += [cfg] * (path.parent.name == "recipes")
        return configs

    return run


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("cpt_packed.sh", dict(batch_size=2, grad_accum=4, weight_decay=0.1)),
        ("sft_lora_sudoku.sh", dict(lora_r=16, eval_value_recall_stop=0.98)),
        ("gspo.sh", dict(ratio="sequence", updates_per_rollout=4, clip_high=4e-4)),
        ("one_shot_em.sh", dict(engine="zero2", offload=True, global_batch=64)),
        ("seminat_olmo2.sh", dict(engine="fsdp", chunk_size_limit=4)),
    ],
)
def test_a_preset_and_flags_that_override_it(launch, script, expected):
    (cfg,) = launch(script, "--model", "my model", "--data", "d", "--lr", "0.5")
    assert {name: getattr(cfg, name) for name in expected} == expected and (cfg.model, cfg.lr) == ("my model", 0.5)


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


def test_the_curriculum_hands_one_adapter_on(launch):
    phases = launch("sudoku_curriculum.sh", "a.txt", "b.txt")
    assert [cfg.model for cfg in phases[1:]] == [cfg.out for cfg in phases[:-1]]
    assert [cfg.stage for cfg in phases[::2]] == [1, 2, 3] and "value_recall=0.98" in phases[5].stop_at


def test_the_comparisons_train_both_sides_alike(launch):
    configs = launch("seminat_demo.sh") and launch("tokenizer_swap.sh", "m", "t", "a", "b", "--max-steps", "7")
    assert (configs[0].model, configs[0].lr) == (configs[1].model, configs[1].lr)
    assert [cfg.max_steps for cfg in configs[2:]] == [7, 7]


def test_the_full_pipeline(launch, tmp_path):
    (tmp_path / "data" / "pretrain").mkdir(parents=True)
    for name in ("long", "reasoning", "rl", "rl.eval", "mixed", "dpo", "distill"):
        (tmp_path / "data" / f"{name}.jsonl").touch()
    for stage, message in (("dpo", "starts from mixed, which has not finished"), ("typo", "no stage typo")):
        with pytest.raises(subprocess.CalledProcessError) as failure:
            launch("pipeline.sh", "full", stage, DATA="data")
        assert message in failure.value.stderr
    stages = launch("pipeline.sh", "full", DATA="data", NPROC="4")
    assert [cfg.lr for cfg in stages] == pytest.approx([2e-3, 1.2e-3, 2e-4, 5e-6, 2e-4, 5e-6, 2e-4])
    assert [cfg.model for cfg in stages[1:6]] + [stages[6].teacher] == [cfg.out for cfg in stages[:6]]
    assert (stages[3].data, stages[3].eval_data) == (["data/rl.jsonl"], ["data/rl.eval.jsonl"])
