"""No rank holds the model: each reads its own shard, and writes its part of a checkpoint while training goes on."""

import gc
import io
import os
import shutil
import sys
import threading
import weakref
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from common import Engine, Example, Flags, Model, Run, Sampler, Source, join
from common.checkpoint import store
from common.checkpoint.export import export
from helpers.cases import ENGINES, adamw, rotated, start
from helpers.ranks import Job
from helpers.runs import assert_identical, assert_same_log, log, run, run_until, weights, words
from onepan.errors import Failure
from onepan.weights import lazy, tensor_files

pytestmark = pytest.mark.slow
SHARDED = ["fsdp", "zero3"]


def shares_read(flags):
    """Of the model's files and of a checkpoint's, the elements that this rank has read in a run."""
    counts, read = Counter(), tensor_files.read

    def counted(path, key, span):
        values = read(path, key, span)
        counts["checkpoint" if "checkpoint-" in str(path) else "model"] += len(values)
        return values

    with patch.object(tensor_files, "read", counted), patch.object(Model, "unsupported", lambda *_: {}):
        run("cpt_packed", **flags)
    return counts


@pytest.mark.parametrize("engine", SHARDED)
def test_each_rank_reads_half_of_the_model_and_of_a_checkpoint(ranks, flags_of, saved, engine, tmp_path):
    flags = flags_of("cpt_packed", engine=engine, out=tmp_path)
    run_until(1, "cpt_packed", **flags | dict(engine="ddp"))
    size = sum(tensor.numel() for tensor in weights(saved()).values())
    for counts in ranks.call(shares_read, flags):
        assert counts["model"] == size / 2
        assert counts["checkpoint"] == pytest.approx(3 * size / 2, rel=0.4 if engine == "zero3" else 0.01)


def changed_before_the_engine(model, name):
    cfg = Flags(model=model, data=["-"], out="-", engine=name)
    loaded = Model.load(Source(model), cfg)
    if join().is_main:
        loaded.base.model.norm.weight.data.mul_(3)
    torch.nn.init.zeros_(loaded.base.lm_head.weight)
    engine = Engine(loaded, cfg, adamw)
    return [float(engine.read(name).abs().mean()) for name in ("model.norm.weight", "lm_head.weight")]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_recipes_change_to_a_weight_is_kept(ranks, saved, engine):
    assert ranks.call(changed_before_the_engine, saved(), engine) == [[3, 0]] * 2


def bytes_written(flags):
    written, write = [], tensor_files.Writer.write

    def counted(self, key, values, start=0):
        written.append(values.nbytes * (threading.current_thread() is not threading.main_thread()))
        write(self, key, values, start)

    with patch.object(tensor_files.Writer, "write", counted):
        run("cpt_packed", **flags)
    return sum(written)


@pytest.mark.parametrize("engine", ENGINES)
def test_both_ranks_write_about_half(ranks, flags_of, saved, engine, tmp_path):
    flags = flags_of("cpt_packed", model=saved(num_hidden_layers=8), engine=engine, out=tmp_path)
    first, second = ranks.call(bytes_written, flags)
    assert first > 0 and first == pytest.approx(second, rel=0.15)


def with_a_slow_disk(flags):
    """No file of step 1's checkpoint is written until step 3 has changed the weights twice."""
    gate, write, log_step = threading.Event(), store.Save._write, Run.log

    def slow(*args):
        assert gate.wait(60)
        return write(*args)

    def logged(run, **metrics):
        log_step(run, **metrics)
        if run.step == 3:
            assert not list(run.out.glob("checkpoint-*"))
            join().any(True)
            gate.set()

    with patch.object(store.Save, "_write", slow), patch.multiple(Run, log=logged, save_due=lambda run: run.step % 2):
        run("cpt_packed", **flags)


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", "zero3"])
def test_training_goes_on_during_a_save_which_holds_its_own_step(ranks, flags_of, engine, tmp_path):
    flags = flags_of("cpt_packed", engine=engine)
    ranks.call(with_a_slow_disk, flags | dict(out=tmp_path / "slow"))
    ranks.run_until(1, "cpt_packed", **flags, out=tmp_path / "stopped")
    slow, stopped = (store.verified(tmp_path / name / "checkpoint-1") for name in ("slow", "stopped"))
    assert slow["files"] == stopped["files"] and slow["tokens"] == stopped["tokens"]


def with_a_full_disk_on(rank, flags):
    def full(*_):
        raise OSError("No space left on device")

    with patch.object(tensor_files.Writer, "write", full if join().rank == rank else tensor_files.Writer.write):
        run("cpt_packed", **flags)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_save_that_fails_on_one_rank_soon_ends_the_run_on_all(ranks, flags_of, rank, tmp_path):
    flags = flags_of("cpt_packed", engine="fsdp", max_steps=10**4, save_steps=0, out=tmp_path)
    ranks.run_until(1, "cpt_packed", **flags)
    with pytest.raises(Failure, match=r"cannot save .*checkpoint-2: No space"):
        ranks.call(with_a_full_disk_on, rank, flags | dict(save_steps=2))
    assert [path.name for path in tmp_path.glob("*checkpoint*")] == ["checkpoint-1"] and len(log(tmp_path)) <= 4


def on_own_disk(folder, step, flags):
    """Relative paths then lead to another folder on each rank, as they would on two nodes."""
    before = os.getcwd()
    os.chdir(folder / str(join().rank))
    try:
        return run_until(step, "sft", **flags) if step else run("sft", **flags)
    finally:
        os.chdir(before)


@pytest.mark.parametrize(("engine", "dtype"), rotated(["ddp", "fsdp", "zero2", "zero3"], ["fp32", "bf16"]))
def test_weights_and_a_folder_that_only_the_first_node_sees(ranks, flags_of, saved, engine, dtype, tmp_path):
    shutil.copytree(saved("mixtral"), tmp_path / "0" / "model")
    shutil.copytree(saved("mixtral"), tmp_path / "1" / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    flags = flags_of("sft", engine=engine, dtype=dtype, model="model", keep_best="loss", out="out")
    ranks.call(on_own_disk, tmp_path, 1, flags)
    assert "checkpoint-1" in ranks.call(on_own_disk, tmp_path, 0, flags)[0]
    assert not (tmp_path / "1" / "out").exists()
    ranks.run("sft", **flags | dict(model=saved("mixtral"), out=tmp_path / "shared"))
    assert_identical(tmp_path / "0" / "out", tmp_path / "shared")


def tensors_left(model, name, lora_r, folder):
    """How many weights of whole copies are still alive, with only reference counts to free them."""
    engine = start(model, engine=name, lora_r=lora_r, gradient_checkpointing=True)
    alive, read = weakref.WeakSet(), []
    whole_copy, part = Engine.whole_copy, lazy.part

    def copied(*args):
        copy = whole_copy(*args)
        read.append(alive.update(parameter.untyped_storage() for parameter in copy.parameters() if parameter.numel()))
        return copy

    def gathered(*args):
        values = part(*args)
        read.append(alive.add(values.untyped_storage()))
        return values

    gc.disable()
    try:
        with patch.object(Engine, "whole_copy", copied), patch.object(lazy, "part", gathered):
            for _ in range(2):
                Sampler(engine, max_new_tokens=2).sample([[1, 2], [3]])
            export(engine, folder / "plain", torch.bfloat16)
            export(engine, folder / "merged", torch.float32, merge=True)
        return len(alive), len(read) > 20
    finally:
        gc.enable()


@pytest.mark.parametrize("engine", SHARDED)
@pytest.mark.parametrize("lora_r", [0, 2])
def test_sampling_and_exporting_leave_no_copy_behind(ranks, saved, engine, lora_r, tmp_path):
    assert ranks.call(tensors_left, saved(), engine, lora_r, tmp_path) == [(0, True)] * 2


def chat(model, **flags):
    with patch.object(sys, "stdin", io.StringIO("Say\nmore\n" if join().is_main else "")):
        return run("data_tools.generate", model=model, max_new_tokens=5, **flags)


def tool_without_a_whole_copy(program, **flags):
    engines, forward = set(), Engine.forward
    with patch.multiple(Engine, gathered=None, forward=lambda *a, **k: engines.add(a[0].sharded) or forward(*a, **k)):
        printed = chat(**flags) if program == "chat" else run(f"data_tools.{program}", **flags)
    assert engines == {True}
    return printed


def test_the_tools_run_a_model_that_is_spread_over_the_ranks(ranks, alone, pairs):
    model = alone("sft", lora_r=2) / "checkpoint-3"
    sampled = dict(data=pairs, max_new_tokens=5, temperature=1)
    for program, flags in (("generate", dict(model=model, **sampled)), ("evaluate", dict(models=model, **sampled))):
        spread = ranks.call(tool_without_a_whole_copy, program, **flags, sample_sharded=True)[0]
        assert spread == run(f"data_tools.{program}", **flags)
    assert ranks.call(tool_without_a_whole_copy, "chat", model=model, sample_sharded=True)[0] == chat(model)


def on_main_without_gathering():
    with patch.object(dist, "all_gather_object", None), patch.object(dist, "all_gather", None):
        return join().on_main(lambda: f"from {join().rank}")


def test_on_main_is_a_broadcast(ranks):
    assert ranks.call(on_main_without_gathering) == ["from 0"] * 2


def counting_sums_across_nodes(main):
    all_reduce, count = dist.all_reduce, Counter()

    def counted(tensor, *args, **options):
        count["large"] += tensor.numel() > 100
        return all_reduce(tensor, *args, **options)

    def counting(cfg):
        dist.all_reduce = counted
        main(cfg)
        Path(f"{cfg.out}-{join().rank}").write_text(str(count["large"]))

    return counting


def test_shards_within_nodes_cross_the_network_once_an_update(flags_of, alone, tmp_path):
    flags = flags_of("cpt_packed", engine="fsdp", shard_within_node=True, micro_tokens=32, out=tmp_path / "out")
    job = Job.of("cpt_packed", words(**flags), tmp_path / "said", 4, per_node=2, around=counting_sums_across_nodes)
    assert job.finish() == [0] * 4, job.printed
    assert (tmp_path / "out-3").read_text() == str(3 * 3)  # updates of two micro-batches, times two layers and the root
    assert_same_log(tmp_path / "out", alone("cpt_packed"))


def timer_of_deepspeed(model):
    engine = start(model, engine="zero2")
    with patch("deepspeed.utils.timer.get_accelerator", None):  # through which it would wait for the device
        for _ in range(4):
            for batch in engine.accumulate([Example.of([1, 2, 3])]):
                engine.backward(engine(batch, summed=True).logp)
            engine.step(1e-3)
    return engine.updates


def test_deepspeed_never_waits_for_its_timer(ranks, saved):
    assert ranks.call(timer_of_deepspeed, saved()) == [4, 4]
