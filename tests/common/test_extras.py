"""What a recipe adds to a model: it trains, is saved and is exported, or is refused before training."""

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch import nn

from common import Engine, Example, Flags, Model, Source, log_prob
from common.checkpoint import store
from common.checkpoint.export import check_exportable, export
from common.checkpoint.restore import restore
from helpers import tiny
from helpers.cases import ENGINES, adamw, save_checkpoint, start
from onepan.errors import UserError
from onepan.model import head

EXAMPLES = [Example.of(np.arange(n, 2 * n + 9)) for n in (3, 8, 20)]


def train_head(model, name, frozen, dtype, out):
    """Two updates with a resume between them. A running sum and a temperature ride along."""
    cfg = Flags(model=model, data=["-"], out="-", engine=name, dtype=dtype, micro_tokens=20)
    for step in (1, 2):
        torch.manual_seed(0)
        extras = {"head": nn.Linear(32, 1), "log_t": nn.Parameter(torch.zeros(())), "seen": torch.zeros(2).long()}
        engine = Engine((Model.frozen if frozen else Model.load)(Source(model), cfg), cfg, adamw, extras)
        if step == 2:
            restore(out, store.newest(out), engine)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(head, "CPU_CHUNK", 0)
            patch.setattr(head, "MIN_ROWS", 4)
            for batch in engine.accumulate(EXAMPLES):

                def score(logits, at, batch=batch, log_t=extras["log_t"]):
                    return log_prob(logits / log_t.exp(), batch.targets[at])

                output = engine(batch, score, hidden=True)
                engine.backward(extras["head"](output.example_ends).square().sum() - output.logp.sum() / 50)
        norm = engine.step(1e-2)
        extras["seen"] += step
        save_checkpoint(out, step, engine)
    export(engine, out, torch.float32)
    return norm


@pytest.mark.parametrize(
    ("engine", "frozen", "dtype"),
    [
        *((name, False, "fp32") for name in ENGINES),
        *((name, True, "fp32") for name in ("ddp", "zero2", "zero3")),
        *((name, False, "bf16") for name in ("ddp", "fsdp", "zero3")),
    ],
)
def test_two_ranks_equal_one_process(ranks, saved, engine, frozen, dtype, tmp_path):
    two, one = tmp_path / "two", tmp_path / "one"
    two.mkdir(), one.mkdir()
    tolerance = 1e-4 if dtype == "fp32" else 0.08
    expected = train_head(saved(), "ddp", frozen, "fp32", one)
    assert ranks.call(train_head, saved(), engine, frozen, dtype, two) == pytest.approx([expected] * 2, rel=tolerance)
    assert load_file(two / "extras" / "seen.safetensors")["seen"].tolist() == [3, 3]
    assert load_file(two / "extras" / "log_t.safetensors")["log_t"] > 0.015
    for name in ("head", "log_t"):
        ours, theirs = (load_file(out / "extras" / f"{name}.safetensors") for out in (two, one))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance / 2)


def poisoned_extra(model, name):
    """The NaN is in the extra's gradient alone, and on one rank."""
    extra = nn.Parameter(torch.ones(2))
    engine, moved = start(model, extras={"extra": extra}, engine=name), []
    for factor in (float("nan"), 1.0):
        before = [engine.read(name).clone() for name in ("extra", "model.norm.weight")]
        for batch in engine.accumulate(EXAMPLES):
            engine.backward(extra.sum() * (factor if engine.world.rank else 1) - engine(batch).logp.sum())
        engine.step(1e-2)
        after = [engine.read(name) for name in ("extra", "model.norm.weight")]
        assert all(value.isfinite().all() for value in after)
        moved.append([not torch.equal(a, b) for a, b in zip(before, after)])
    return moved


@pytest.mark.parametrize("engine", ENGINES)
def test_a_gradient_that_is_not_finite_skips_the_whole_update(ranks, saved, engine):
    assert ranks.call(poisoned_extra, saved(), engine) == [[[False, False], [True, True]]] * 2


def train_pair(model, names, out):
    """An update under each engine, of an adapter and of a second model. The first also halves a frozen weight."""
    norms, frozen = [], "model.norm.weight"
    for step, name in enumerate(names, 1):
        if step == 1 or name:
            peer = start(model, engine=name)
            engine = start(model, extras={"peer": peer}, engine=name, lora_r=2)
            if step > 1:
                restore(out, store.newest(out), engine)
        for one in (engine, peer):
            for batch in one.accumulate(EXAMPLES):
                one.backward(-one(batch).logp.sum() / 50)
            norms.append(one.step(1e-2))
        if step == 1:
            engine.write(frozen, engine.read(frozen) / 2)
        save_checkpoint(out, step, engine)
    export(engine, out, torch.float32)
    return [*norms, peer.updates]


def test_a_second_trained_engine_and_a_written_frozen_weight_survive_resumes(ranks, saved, tmp_path):
    two, one = tmp_path / "two", tmp_path / "one"
    two.mkdir(), one.mkdir()
    unbroken = train_pair(saved(), ["ddp", None, None, None], one)
    resumed = ranks.call(train_pair, saved(), ["zero3", "fsdp", "zero2", "ddp"], two)[0]
    assert resumed == pytest.approx(unbroken, rel=1e-3)
    exported = AutoPeftModelForCausalLM.from_pretrained(two).get_base_model().model.norm.weight
    assert torch.equal(exported, load_file(f"{saved()}/model.safetensors")["model.norm.weight"] / 2)


def test_a_second_engine_that_got_no_gradient_says_so(saved):
    peer = start(saved())
    engine = start(saved(), extras={"peer": peer})
    for batch in engine.accumulate(EXAMPLES):
        engine.backward(-engine(batch).logp.sum() - peer(batch).logp.sum())
    with pytest.raises(UserError, match="only its own accumulate"):
        peer.step(1e-2)


def test_reading_the_model_in_the_middle_of_an_update_leaves_the_gradient(saved):
    def look(engine):
        with engine.gathered():
            pass

    def norm(between):
        torch.manual_seed(0)
        head = nn.Linear(32, 1)
        engine = start(saved(), extras={"head": head})
        for batch in engine.accumulate(EXAMPLES):
            between(engine)
            engine.backward(head(engine(batch, hidden=True).hidden).sum())
        return engine.step(1e-2)

    assert norm(look) == norm(lambda engine: list(engine.evaluate(EXAMPLES))) == norm(lambda engine: None)


def train_unevenly(model, name):
    """Each micro-batch's loss uses other outputs."""
    torch.manual_seed(0)
    head = nn.Linear(32, 1)
    engine, norms = start(model, extras={"head": head}, engine=name, micro_tokens=1), []
    for _ in range(3):
        for batch in engine.accumulate(EXAMPLES):
            out = engine(batch, hidden=True)
            ends, logp = head(out.example_ends).sum(), out.logp.sum()
            engine.backward({(0,): ends, (1,): ends - logp}.get(tuple(batch.indices), -logp))
        norms.append(engine.step(1e-3))
    return norms


@pytest.mark.parametrize("engine", ENGINES)
def test_ranks_may_use_different_outputs(ranks, saved, engine):
    assert ranks.call(train_unevenly, saved(), engine)[0] == pytest.approx(train_unevenly(saved(), "ddp"), rel=1e-3)


def train_masked(model, name, early):
    cfg = Flags(model=model, data=["-"], out="-", engine=name)
    model, key = Model.load(Source(model), cfg), "model.embed_tokens.weight"
    if early:
        model.base.get_parameter(key).register_hook(torch.zeros_like)
    engine = Engine(model, cfg, adamw)
    if not early:
        engine.parameters[key].register_hook(torch.zeros_like)
    before = engine.read(key).clone()
    for batch in engine.accumulate(EXAMPLES):
        engine.backward(-engine(batch).logp.sum())
    engine.step(1e-2)
    return torch.equal(before, engine.read(key))


@pytest.mark.parametrize("early", [True, False])
def test_a_gradient_hook_runs_or_is_refused(ranks, saved, early):
    assert all(ranks.call(train_masked, saved(), name, early)[0] for name in ("ddp", "zero2", "zero3"))
    with pytest.raises(UserError, match=r"fsdp cannot run a gradient hook.*embed_tokens"):
        ranks.call(train_masked, saved(), "fsdp", early)


class Around(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.policy, self.value = model, nn.Linear(32, 1)

    def forward(self, batch):
        return self.value(self.policy(batch, hidden=True).hidden)


def train_around(model, name, out):
    cfg = Flags(model=model, data=["-"], out="-", engine=name, lora_r=2)
    engine = Engine(Around(Model.load(Source(model), cfg)), cfg, adamw)
    for batch in engine.accumulate(EXAMPLES):
        engine.backward(engine.forward(batch).square().sum())
    engine.step(1e-2)
    export(engine, out, torch.float32)
    return engine.trained[-2:]


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_a_module_around_the_model_is_sharded_with_it_and_its_own_parts_are_exported(ranks, saved, engine, tmp_path):
    assert ranks.call(train_around, saved(), engine, tmp_path / "two")[0] == ["value.weight", "value.bias"]
    train_around(saved(), "ddp", tmp_path / "one")
    for name in ("extras/value.safetensors", "adapter_model.safetensors"):
        torch.testing.assert_close(*(load_file(tmp_path / out / name) for out in ("two", "one")), rtol=0, atol=1e-4)


def add_inside(model):
    model.base.model.gate = nn.Linear(32, 1)


def replace_head(model):
    model.base.lm_head = nn.Linear(32, 1, bias=False)


def resize(model):
    model.base.resize_token_embeddings(416, mean_resizing=False)


def adapt(model):
    model.lm = get_peft_model(model.lm, LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"]))


@pytest.mark.parametrize(
    ("change", "lora_r", "refused"),
    [
        (add_inside, 0, "model.gate.bias"),
        (add_inside, 2, "model.gate.weight"),
        (replace_head, 0, "lm_head.weight"),
        (resize, 2, "model.embed_tokens.weight"),
        (resize, 0, None),
        (adapt, 0, None),
    ],
)
def test_a_change_that_hf_readers_would_lose_is_refused(saved, change, lora_r, refused):
    cfg = Flags(model=saved(), data=["-"], out="-", lora_r=lora_r)
    model = Model.load(Source(saved()), cfg)
    change(model)
    engine = Engine(model, cfg, adamw)
    if refused:
        with pytest.raises(UserError, match=f"could not be exported: .*{refused}"):
            check_exportable(engine)
    else:
        check_exportable(engine)
        assert engine.reshaped


def test_the_refusal_comes_before_training(flags_of, tmp_path):
    from helpers.runs import ROOT, run

    line = "    model = Model.load(encoder.source, cfg)\n"
    code = (ROOT / "recipes" / "sft.py").read_text()
    (tmp_path / "mine.py").write_text(code.replace(line, line + "    model.base.gate = torch.nn.Linear(2, 2)\n"))
    with pytest.raises(UserError, match="could not be exported: gate"):
        run(tmp_path / "mine.py", **flags_of("sft"), out=tmp_path / "out")
    assert not (tmp_path / "out" / "train_log.jsonl").exists()


def test_a_checkpoint_with_other_extras_is_refused(saved, tmp_path):
    save_checkpoint(tmp_path, 1, start(saved(), extras={"mean": torch.zeros(2)}))
    for extras, message in [({}, r"other weights.*mean"), ({"mean": torch.zeros(3)}, r"mean with shape \(2,\)")]:
        with pytest.raises(UserError, match=message):
            restore(tmp_path, store.newest(tmp_path), start(saved(), extras=extras))


def steering_gradient(model, name):
    """The norm for a vector on a frozen model's embeddings. On two ranks, one has no example."""
    cfg = Flags(model=str(model), data=["-"], out="-", engine=name)
    vector = torch.nn.Parameter(torch.zeros(32))
    engine = Engine(Model.frozen(Source(model), cfg), cfg, adamw, {"vector": vector})
    for batch in engine.accumulate([Example.of([5, 6, 7, 8])]):
        engine.backward(engine(batch, summed=True, embed=lambda embeddings, _: embeddings + vector).logp)
    return engine.step(0.0)


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_an_extra_on_the_embeddings_of_a_frozen_model(ranks, saved, name):
    lm, vector, ids = tiny.model(), torch.zeros(32, requires_grad=True), torch.tensor([[5, 6, 7, 8]])
    (3 * lm(inputs_embeds=lm.get_input_embeddings()(ids) + vector, labels=ids).loss).backward()
    assert ranks.call(steering_gradient, saved(), name) == pytest.approx([float(vector.grad.norm())] * 2, rel=1e-4)


@pytest.mark.parametrize("name", ["ddp", "fsdp", "zero3"])
def test_an_argument_of_a_call_is_not_rounded(saved, name):
    value = torch.tensor([1.001])
    assert start(saved(), engine=name, dtype="bf16").call(lambda _, given: given + 0, value).equal(value)
