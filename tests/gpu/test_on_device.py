"""The recipes and installed engines on this machine's GPU, against fp32 on its CPU. Without a GPU, both are the CPU.

A process has one device for life, so the CPU's runs are made in one process of their own, and the device's in this one.
"""

import itertools
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from benchmarks import in_memory
from common import Batch, Example, Model, Run, Source, join
from common.flags import ModelFlags
from common.process import configure
from helpers import cases, runs, tiny
from helpers.cases import rotated
from helpers.runs import assert_same_log, column, log, run

pytestmark = pytest.mark.slow
ON_GPU = torch.cuda.is_available()
ENGINES = cases.ENGINES if find_spec("deepspeed") else cases.ENGINES[:2]
PAIRS = list(itertools.product(cases.RECIPES, ENGINES))
FAMILIES = ["mistral", "qwen3_5_text", "granitemoehybrid", "lfm2", "gpt_oss"]
NOISY = "qwen3_5_moe_text"  # bf16 moves the gradient of this random model by up to a quarter, on a CPU too
ONLY_ON_GPU = [  # other tests have these on the CPU
    dict(dtype="bf16", engine="fsdp", offload_params=True),
    *(dict(dtype="bf16", family=name) for name in ("gemma2", "gpt2", "moe", "alibi", "mamba")),
    *(dict(dtype="bf16", family=name) for name in cases.ARCHITECTURES if name not in [*FAMILIES, NOISY]),
    dict(dtype="fp32", family=NOISY),
    *(dict(dtype=dtype, engine=engine) for engine in ENGINES[1:] for dtype in ("bf16", "fp16")),
    *(dict(dtype="bf16", engine=engine, offload=True) for engine in ENGINES[2:]),
    *(dict(dtype="bf16", engine=engine, offload_params=True) for engine in ENGINES[4:]),
]
ROWS = {
    "sft_lora_sudoku": [{"puzzle": "0" * n + "1234341221434321"[n:12] + "4320"} for n in range(1, 4)],
    "one_shot_em": [{"prompt": row["prompt"]} for row in cases.ROWS],  # marking answers would need math-verify
}
SPAWN = multiprocessing.get_context("spawn")  # CUDA does not survive a fork


def train(recipe, flags, die_at=None, rows=None):
    configure()  # this may be a new process
    module = in_memory.recipe(recipe, rows or ROWS.get(recipe, cases.ROWS))
    if die_at:
        Run.save_due = runs.at_step(die_at, lambda: os.kill(os.getpid(), signal.SIGKILL))
    run(module, **flags)
    return join().device.type


@pytest.fixture(scope="module")
def flags_of(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    packed = in_memory.packed(np.random.RandomState(0).randint(0, 60, (22, 32)), folder / "packed", held_out=3)
    flags = cases.flags_by_recipe(folder, saved(), saved("qwen3"), packed, "-")
    return lambda recipe, **changes: flags[recipe] | dict(eval_data=None, dtype="fp32") | changes


@pytest.fixture(scope="module")
def on_cpu(flags_of, tmp_path_factory):
    made = {}
    with ProcessPoolExecutor(1, SPAWN) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            pool.submit(torch.set_num_threads, 1)  # which starts the process

        def get(recipe, rows=None, **changes):
            if (key := (recipe, str(changes))) not in made:
                made[key] = tmp_path_factory.mktemp("cpu")
                assert (
                    pool.submit(train, recipe, flags_of(recipe, **changes, out=made[key]), None, rows).result() == "cpu"
                )
            return made[key]

        yield get


@pytest.mark.parametrize(("recipe", "engine"), PAIRS if ON_GPU else PAIRS[:: len(ENGINES) + 1])
def test_fp32_equals_the_cpu(flags_of, on_cpu, recipe, engine, tmp_path):
    assert train(recipe, flags_of(recipe, engine=engine, out=tmp_path)) == ("cuda" if ON_GPU else "cpu")
    assert_same_log(tmp_path, on_cpu(recipe), rel=2e-3)


@pytest.mark.parametrize(("recipe", "engine"), rotated(cases.RECIPES, ["ddp", "fsdp"], each=1 + ON_GPU))
def test_bf16_stays_near_the_cpu(flags_of, on_cpu, recipe, engine, tmp_path):
    train(recipe, flags_of(recipe, engine=engine, dtype="bf16", out=tmp_path))
    assert all(column(tmp_path, "grad_norm"))
    if recipe == "grpo":  # a rounding may draw other samples, so compare its sampler with its forward pass
        assert max(column(tmp_path, "sampler_gap")) < 0.1
    elif recipe not in cases.SAMPLING:
        assert column(tmp_path, "grad_norm")[0] == pytest.approx(column(on_cpu(recipe), "grad_norm")[0], rel=0.1)
        assert column(tmp_path, "loss") == pytest.approx(column(on_cpu(recipe), "loss"), rel=0.1)


@pytest.mark.parametrize(
    "changes",
    [
        dict(dtype="fp16"),
        dict(dtype="bf16", lora_r=4, gradient_checkpointing=True),
        dict(dtype="bf16", disable="varlen"),
        dict(dtype="bf16", engine="fsdp", offload=True),
        dict(dtype="bf16", engine="fsdp", family="mixtral"),
        *(dict(dtype="bf16", family=name) for name in FAMILIES),
        *(ONLY_ON_GPU if ON_GPU else []),
    ],
    ids=str,
)
def test_other_settings_stay_near_the_cpu(flags_of, on_cpu, saved, changes, tmp_path):
    changes = dict(changes)
    shared = dict(model=saved(changes.pop("family", "llama")), lora_r=changes.pop("lora_r", 0))
    train("sft", flags_of("sft", **shared, **changes, out=tmp_path))
    assert_same_log(tmp_path, on_cpu("sft", **shared), ("loss",), rel=0.1)
    # The median, since rounding moves the spike of a random delta net's gradient by a quarter.
    ratios = np.divide(column(tmp_path, "grad_norm"), column(on_cpu("sft", **shared), "grad_norm"))
    assert np.median(abs(ratios - 1)) < (0.01 if changes["dtype"] == "fp32" else 0.1) and max(abs(ratios - 1)) < 0.5


@pytest.mark.skipif(not ON_GPU, reason="tests/common has this on the CPU")
@pytest.mark.parametrize(
    "changes", [{}, dict(lora_r=4), dict(dtype="bf16"), dict(dtype="bf16", lora_r=4, quantize="nf4")], ids=str
)
def test_compiling_leaves_the_gradient_as_it_is(flags_of, changes, tmp_path):
    if "quantize" in changes:
        pytest.importorskip("bitsandbytes")
    for on in (False, True):
        train("sft", flags_of("sft", **changes, compile=on, out=tmp_path / str(on)))
    assert_same_log(tmp_path / "True", tmp_path / "False", rel=0.1 if "dtype" in changes else 2e-3)


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_nf4_stays_near_the_cpu(flags_of, on_cpu, engine, tmp_path):
    if engine == "fsdp" and torch.__version__ < "2.13":
        pytest.skip("this torch cannot shard NF4's bytes")
    train("sft", flags_of("sft", lora_r=4, quantize="nf4", dtype="bf16", engine=engine, out=tmp_path))
    assert_same_log(tmp_path, on_cpu("sft", lora_r=4, quantize="nf4"), rel=0.1)


@pytest.mark.skipif(not (find_spec("PIL") and find_spec("trl")), reason="needs Pillow, and TRL's chat templates")
@pytest.mark.parametrize(("family", "recipe"), rotated(["idefics3", "qwen3_5", "gemma3"], ["sft", "grpo"], 1 + ON_GPU))
def test_pictures_equal_the_cpu(flags_of, on_cpu, seeing, album, family, recipe, tmp_path):
    rows = [
        row | {"images": [str(album.parent / name) for name in row["images"]]}
        for row in runs.samples(album.parent, album.name)
    ]
    changes = dict(model=seeing(family), train_tower=recipe == "sft")
    expected = on_cpu(recipe, rows, **changes)
    train(recipe, flags_of(recipe, **changes, out=tmp_path / "fp32"), rows=rows)
    assert_same_log(tmp_path / "fp32", expected, rel=2e-3)
    train(recipe, flags_of(recipe, **changes, engine="fsdp", dtype="bf16", out=tmp_path / "bf16"), rows=rows)
    if recipe == "grpo":
        assert max(column(tmp_path / "bf16", "sampler_gap")) < 0.1
    else:
        assert column(tmp_path / "bf16", "loss") == pytest.approx(column(expected, "loss"), rel=0.1)


def test_a_kill_and_a_resume_under_another_engine(flags_of, on_cpu, tmp_path):
    flags = flags_of("grpo", save_steps=1, out=tmp_path)
    killed = SPAWN.Process(target=train, args=("grpo", flags | dict(engine="fsdp"), 2))
    killed.start()
    killed.join()
    assert killed.exitcode == -signal.SIGKILL and not (tmp_path / "checkpoint-2").exists()
    first = log(tmp_path)[0]
    train("grpo", flags)
    assert log(tmp_path)[0] == first  # with its clock, so it has not run again
    assert_same_log(tmp_path, on_cpu("grpo"), rel=2e-3)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_the_kernels_are_those_that_were_chosen(tmp_path):
    model = Model.frozen(Source(tiny.save(tmp_path, "qwen3", head_dim=128)), ModelFlags()).to(join().device)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert all(model.features)
    assert model.varlen == (torch.cuda.get_device_capability()[0] >= 8)
    batch = Batch([Example.of([1, 2, 3, 4], [1, 2, 5])], [0], join().device)
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(batch)
    calls = sum(event.count for event in profile.key_averages() if event.key == "torch_attn::_varlen_attn")
    assert calls == model.varlen * model.config.num_hidden_layers
