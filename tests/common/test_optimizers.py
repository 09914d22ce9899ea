"""Any torch optimizer: it gives the plain result and resumes anywhere, or the engine refuses it by name."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.optim import Optimizer

from common import Example, decay_groups
from common.checkpoint import store
from common.checkpoint.restore import restore
from helpers import tiny
from helpers.cases import save_checkpoint, start
from helpers.oracle import hf_logp
from helpers.runs import assert_identical, assert_same_log, column, run, run_until, weights
from onepan.errors import UserError

EXAMPLES = [Example.of(np.arange(n, 2 * n + 9)) for n in (3, 8, 20)]
LR = 1e-3


class Lookback(Optimizer):
    """Its state has a list, a plain number and a norm of the whole tensor."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                state["count"] = state.get("count", 0) + 1
                state["norms"] = [*state.get("norms", []), p.grad.norm()]
                p.sub_(p.grad / (sum(state["norms"]) / state["count"] + 1e-6), alpha=group["lr"])


class Counting(Optimizer):
    """It counts in its groups, and scales by a sum over all weights, as Prodigy does."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "k": 0})

    @torch.no_grad()
    def step(self):
        total = sum(p.grad.abs().sum() for group in self.param_groups for p in group["params"])
        for group in self.param_groups:
            group["k"] += 1
            for p in group["params"]:
                p.sub_(p.grad * (100 * group["lr"] * group["k"] / total))


class Ticking(Optimizer):
    """It counts on itself."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.t = 0

    @torch.no_grad()
    def step(self):
        self.t += 1
        for group in self.param_groups:
            for p in group["params"]:
                p.sub_(p.grad, alpha=group["lr"] * self.t)


class Geared(Optimizer):
    """A setting that is in no group."""

    def __init__(self, params, lr, gain=1):
        super().__init__(params, {"lr": lr})
        self._gain = gain

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.sub_(p.grad, alpha=group["lr"] * self._gain)


class Hoarding(torch.optim.SGD):
    def step(self):
        self.norms = [*getattr(self, "norms", []), self.param_groups[0]["params"][0].norm()]
        super().step()


class Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for p in [p for group in self.param_groups for p in group["params"]]:
            p.add_(torch.randn_like(p), alpha=LR)


class Opaque(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["projector"] = range(3)
        super().step()


ELEMENTWISE = ["Adadelta", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "SGD"]
CLASSES = {name: getattr(torch.optim, name) for name in [*ELEMENTWISE, "Adafactor", "LBFGS"]}
CLASSES |= {kind.__name__: kind for kind in (Lookback, Counting, Ticking, Hoarding, Noisy, Opaque)}
CLASSES["Geared"] = partial(Geared, gain=10)
WALKS = dict.fromkeys(ELEMENTWISE, ("zero2", "fsdp", "zero3", "ddp"))
WALKS |= {"Adafactor": ("fsdp", "ddp", "fsdp", "fsdp"), "Lookback": ("fsdp", "ddp", "fsdp"), "Counting": ("ddp",) * 3}
WALKS |= {"Ticking": ("ddp",) * 3, "Geared": ("fsdp", "zero2")}


def make(name, parameters):
    values = list(parameters.values())
    return CLASSES[name]([{"params": values[:5]}, {"params": values[5:], "lr": 2 * LR}], lr=LR)


def walk(model, name, out):
    """One update under each engine, handed on through a checkpoint. An extra scales the loss."""
    norms = []
    for step, kind in enumerate(WALKS[name], 1):
        scale = torch.nn.Parameter(torch.ones(2))
        engine = start(model, partial(make, name), {"scale": scale}, engine=kind, lr=LR, micro_tokens=20)
        if step > 1:
            restore(out, store.newest(out), engine)
        for batch in engine.accumulate(EXAMPLES):
            engine.backward(-engine(batch).logp.sum() * scale.prod() / 50)
        norms.append(engine.step(LR))
        save_checkpoint(out, step, engine)
    return norms, {name: engine.read(name).numpy() for name in engine.trained}


@pytest.mark.parametrize("name", WALKS)
def test_it_gives_the_plain_result_through_a_resume_on_each_engine(ranks, saved, name, tmp_path):
    lm = tiny.model()
    parameters = {**dict(lm.named_parameters()), "scale": torch.nn.Parameter(torch.ones(2))}
    before = {key: p.detach().clone() for key, p in parameters.items()}
    optimizer, expected = make(name, parameters), []
    for _ in WALKS[name]:
        logp = hf_logp(lm, [example.branches[0] for example in EXAMPLES])
        (-logp.sum() * parameters["scale"].prod() / 50).backward()
        expected.append(torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    norms, found = ranks.call(walk, saved(), name, tmp_path)[1]
    assert norms == pytest.approx(expected, rel=1e-4) and min(norms) > 1
    for key, parameter in parameters.items():
        error = (torch.tensor(found[key]) - parameter).abs().mean()
        assert error < 0.01 * (parameter - before[key]).abs().mean() + 1e-7, key


def noisy_weights(model):
    engine = start(model, partial(make, "Noisy"), lr=LR)
    for _ in range(2):
        torch.manual_seed(engine.world.rank)  # as a run does, for dropout
        for batch in engine.accumulate(EXAMPLES):
            engine.backward(-engine(batch).logp.sum())
        engine.step(LR)
    return engine.read("lm_head.weight").numpy()


def test_an_optimizers_noise_is_the_same_on_every_rank(ranks, saved):
    first, second = ranks.call(noisy_weights, saved())
    assert np.array_equal(first, second)
    np.testing.assert_allclose(first, noisy_weights(saved()), atol=LR / 100)


def two_kinds(parameters):
    values = list(parameters.values())
    return [torch.optim.SGD(values[:3], LR), torch.optim.Adam(values[3:], LR)]


def started(model, make_optimizer, engine):
    start(model, make_optimizer, engine=engine)


@pytest.mark.parametrize(
    ("make_optimizer", "engine", "message"),
    [
        (partial(make, "Adafactor"), "zero1", "zero1 cannot run Adafactor.*use ddp or fsdp"),
        (partial(make, "Lookback"), "zero3", "zero3 cannot run Lookback"),
        (partial(make, "Counting"), "fsdp", "fsdp cannot run Counting.*use ddp"),
        (partial(make, "Counting"), "zero2", "zero2 cannot run Counting.*use ddp$"),
        (partial(make, "Ticking"), "zero3", "zero3 cannot run Ticking"),
        (partial(make, "Hoarding"), "ddp", "Hoarding keeps state in self.norms"),
        (partial(make, "Noisy"), "fsdp", "fsdp cannot run Noisy.*use ddp"),
        (partial(make, "Opaque"), "ddp", "Opaque keeps a range in its state"),
        (two_kinds, "zero2", "zero2 runs one optimizer, not SGD and Adam"),
    ],
)
def test_what_an_engine_cannot_run_is_refused_by_name(ranks, saved, make_optimizer, engine, message):
    with pytest.raises(UserError, match=message):
        ranks.call(started, saved(), make_optimizer, engine)


@pytest.mark.parametrize(
    ("make_optimizer", "message"),
    [
        (lambda named: torch.optim.LBFGS(named.values()), "LBFGS needs a closure"),
        (lambda named: torch.optim.SGD([named["lm_head.weight"]]), "no optimizer holds 20 .*model.embed_tokens.weight"),
        (lambda named: torch.optim.SGD([*named.values(), torch.ones(1, requires_grad=True)]), "as extras="),
        (lambda named: [torch.optim.SGD(named.values()), torch.optim.Adam(named.values())], "in two of"),
        (lambda named: torch.optim.SGD(decay_groups(named, 0, {"lm.model.": 0})), "starts with 'lm.model.'"),
    ],
)
def test_a_mistake_in_the_groups_is_named(saved, make_optimizer, message):
    with pytest.raises(UserError, match=message):
        start(saved(), make_optimizer)


def test_an_empty_group_is_pointed_out(saved, capsys):
    start(saved(), lambda named: torch.optim.SGD([{"params": []}, {"params": named.values()}]))
    assert "a group of SGD has no parameter" in capsys.readouterr().out


def test_under_lora_parameters_keep_the_hf_models_names(saved):
    assert start(saved(), lora_r=2).trained[0] == "model.layers.0.self_attn.q_proj.lora_A.default.weight"


@pytest.fixture
def muon(flags_of, tmp_path):
    return flags_of("cpt_packed", optimizer="muon", lr=1e-3, max_steps=4, out=tmp_path / "out")


@pytest.mark.parametrize("family", ["llama", "gpt2", "moe"])
def test_pretraining_gives_muon_the_hidden_matrices_alone(muon, saved, family):
    run("cpt_packed", **muon | dict(model=saved(family), max_steps=1))
    kinds = {name: stored["class"] for name, stored in store.newest(muon["out"])["optimizer"].items()}
    for name, parameter in tiny.model(family).named_parameters():
        is_hidden_matrix = parameter.ndim == 2 and (".layers." in name or ".h." in name)
        assert not parameter.requires_grad or kinds[name] == ("Muon" if is_hidden_matrix else "AdamW"), name


@pytest.mark.parametrize("layout", [dict(engine="fsdp"), dict(engine="fsdp", offload=True)], ids=str)
def test_muon_under_fsdp_resumes_exactly_and_equals_one_process(ranks, muon, layout, tmp_path):
    ranks.run_until(2, "cpt_packed", **muon | layout)
    ranks.run("cpt_packed", **muon | layout)
    ranks.run("cpt_packed", **muon | layout | dict(out=tmp_path / "whole"))
    assert_identical(muon["out"], tmp_path / "whole")
    run("cpt_packed", **muon | dict(out=tmp_path / "alone"))
    assert_same_log(muon["out"], tmp_path / "alone", rel=2e-3)  # it iterates in bf16
    name = "model.layers.0.mlp.up_proj.weight"
    before, ours, alone = (weights(folder)[name] for folder in (muon["model"], muon["out"], tmp_path / "alone"))
    assert (ours - alone).norm() < 0.05 * (alone - before).norm()


def test_zero_refuses_muon_before_the_first_update(ranks, muon):
    with pytest.raises(UserError, match="--engine zero2 cannot run Muon"):
        ranks.run("cpt_packed", **muon | dict(engine="zero2"))
    ranks.run("cpt_packed", **muon)
    assert len(column(muon["out"], "loss")) == 4


def test_a_checkpoint_of_another_optimizer_is_refused(flags_of, tmp_path):
    from helpers.cookbook import copy_with

    run_until(1, "sft", **flags_of("sft"), out=tmp_path / "out")
    with pytest.raises(UserError, match="with AdamW, not SGD"):
        run(copy_with("Another optimizer", tmp_path), **flags_of("sft"), out=tmp_path / "out")
