import math
from collections import Counter

import pytest

from common.flags import Flags
from common.schedule import Plan
from onepan.errors import UserError


def plan(sizes=(10,), ranks=1, weights=(), fill=False, reuse=1, **flags):
    return Plan(Flags(model="m", data=["d"], out="o", **flags), ranks, sizes, weights, fill, reuse)


@pytest.mark.parametrize(
    ("flags", "steps"),
    [({}, 3), ({"epochs": 2}, 6), ({"epochs": 0.5}, 2), ({"max_steps": 20}, 20), ({"epochs": 2, "max_steps": 20}, 6)],
)
def test_number_of_updates(flags, steps):
    assert plan(global_batch=4, **flags).steps == steps


def test_each_epoch_has_every_row_once_in_a_new_order():
    p = plan(batch_size=1, grad_accum=2, ranks=2)
    first, second = ([row for step in steps for row in p.rows(step)] for steps in ((1, 2, 3), (4, 5, 6)))
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert len(p.rows(3)) == 2 and p.rows(5) == plan(global_batch=4).rows(5) != plan(global_batch=4, seed=1).rows(5)


def test_weights_set_the_shares_and_no_row_repeats_before_its_source_is_used_up():
    p = plan((90, 10), weights=(1, 1), global_batch=100)
    counts = Counter(row for step in range(1, 10) for row in p.rows(step))
    assert {counts[row] for row in range(90)} == {5} and {counts[row] for row in range(90, 100)} == {45}


def test_fill_and_reuse():
    p = plan((1,), fill=True, global_batch=5)
    assert p.rows(7) == [0] * 5
    p = plan(global_batch=5, reuse=4)
    assert p.steps == 8 and p.rows(1) == p.rows(4) != p.rows(5)


def test_rates_equal_the_formulas():
    def rates(schedule, **flags):
        p = plan(max_steps=10, lr=1.0, warmup_ratio=0.2, schedule=schedule, **flags)
        return [p.lr(step) for step in range(1, 11)]

    assert rates("constant") == [0.5] + [1] * 9
    assert rates("cosine") == pytest.approx([0.5, 1] + [(1 + math.cos(math.pi * n / 8)) / 2 for n in range(8)])
    assert rates("linear", lr_start=0.5, lr_floor=0.2) == pytest.approx([0.75, 1] + [1 - 0.1 * n for n in range(8)])
    assert rates("wsd", decay_ratio=0.4) == pytest.approx([0.5] + [1] * 6 + [0.75, 0.5, 0.25])
    assert plan(max_steps=1).lr(1) == 2e-5


@pytest.mark.parametrize(
    "bad", [dict(sizes=(0,)), dict(weights=(1, 2)), dict(weights=(0,)), dict(epochs=0), dict(lr=-1)]
)
def test_impossible_plans_are_refused(bad):
    with pytest.raises(UserError):
        plan(**bad)
