import json

import pytest
import torch
import torch.nn.functional as F

from common import Engine, Flags, Model, Source
from data_tools.chat import shapes
from data_tools.chat.encoder import Encoder
from data_tools.rows.row import Row
from helpers import tiny
from helpers.runs import assert_same_gradients, column, gradients, jsonl, run
from onepan.errors import UserError


@pytest.fixture
def flags(saved, pairs, tmp_path):
    return dict(model=saved(), teacher=saved("qwen3"), data=pairs, out=tmp_path / "out", max_steps=1, max_grad_norm=0)


@pytest.mark.parametrize(("family", "reverse"), [("gemma2", False), ("gemma2", True), ("alibi", False)])
def test_loss_and_gradients_equal_those_of_full_logits_with_padded_heads(flags, saved, family, reverse):
    flags |= dict(model=saved(vocab_size=408), teacher=saved(family, vocab_size=416))
    run("distill", **flags, temperature=2, reverse_kl=reverse, micro_tokens=100)
    student, teacher, parts = tiny.model(vocab_size=408), tiny.model(family, vocab_size=416), []
    for line in flags["data"].read_text().splitlines():
        ((ids, is_target),) = Encoder(tiny.tokenizer()).example(shapes.conversation(Row("", json.loads(line)))).branches
        ids, at = torch.tensor(ids), torch.tensor(is_target[1:])
        parts.append(
            (student(ids[None]).logits[0, :-1][at], teacher(ids[None]).logits[0, :-1][at].detach(), ids[1:][at])
        )
    ours, theirs, targets = map(torch.cat, zip(*parts))
    p, q = (torch.distributions.Categorical(logits=logits[:, :400] / 2) for logits in (ours, theirs))
    kl = torch.distributions.kl_divergence(*((p, q) if reverse else (q, p))).mean()
    loss = 0.6 * F.cross_entropy(ours, targets) + 0.4 * 4 * kl
    loss.backward()
    assert column(flags["out"], "loss") + column(flags["out"], "kl") == pytest.approx(
        [loss.item(), kl.item()], rel=1e-5
    )
    assert_same_gradients(gradients(flags["out"]), student)


def test_a_teacher_equal_to_the_student_has_no_kl(flags):
    run("distill", **flags | dict(teacher=flags["model"]), kd_coef=1)
    assert column(flags["out"], "kl")[0] == pytest.approx(0, abs=1e-7) and column(flags["out"], "grad_norm")[0] < 1e-4


def test_another_tokenizer_is_refused(flags, tmp_path):
    with pytest.raises(UserError, match="another tokenizer"):
        run("distill", **flags | dict(teacher=tiny.save(tmp_path / "t", tok=tiny.tokenizer(390))))


def test_the_students_own_samples_need_only_prompts_and_lower_the_kl(flags, tmp_path):
    data = jsonl(tmp_path / "a.jsonl", [{"prompt": letter} for letter in "abcdefgh"])
    run(
        "distill",
        **flags | dict(data=data, max_steps=25),
        student_samples=True,
        reverse_kl=True,
        max_new_tokens=4,
        lr=1e-2,
    )
    kl = column(flags["out"], "kl")
    assert kl == pytest.approx(column(flags["out"], "loss")) and kl[-1] < 0.6 * kl[0]


def share_held(model, engine):
    cfg = Flags(model=model, data=["-"], out="-", engine=engine)
    parameters = Engine(Model.frozen(Source(model), cfg), cfg).parameters.values()
    return sum(p.to_local().numel() for p in parameters) / sum(p.numel() for p in parameters)


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_the_teacher_is_sharded(ranks, saved, engine):
    assert ranks.call(share_held, saved(), engine) == [0.5, 0.5]
