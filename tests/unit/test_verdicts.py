"""A model that has passed the start-up check is not checked again, until something changes that could matter."""

import json
import sys

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from common import Model, Source
from common.flags import ModelFlags
from common.models import probe, verdicts
from helpers import tiny


@pytest.fixture
def is_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("ONEPAN_CACHE", str(tmp_path / "cache"))
    calls, obstacles = [], probe.obstacles
    monkeypatch.setattr(probe, "obstacles", lambda *args: calls.append(1) or obstacles(*args))

    def load(folder, trust=False, **flags):
        calls.clear()
        Model.load(Source(folder, trust), ModelFlags(**flags))
        return bool(calls)

    yield load
    verdicts._software.cache_clear()


def test_the_second_start_has_the_same_features_without_a_check(saved, is_checked):
    assert is_checked(saved()) and not is_checked(saved())
    assert all(Model.load(Source(saved()), ModelFlags()).features)
    assert not Model.load(Source(saved()), ModelFlags(disable=["tree"])).tree


def test_another_config_adapter_layer_or_package_is_checked_anew(is_checked, tmp_path, monkeypatch):
    folder = tiny.save(tmp_path / "model")
    assert is_checked(folder) and is_checked(folder, lora_r=2)
    config = tmp_path / "model" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": "gelu"}))
    assert is_checked(folder) and not is_checked(folder)
    (tmp_path / "site" / "fla-1.0.dist-info").mkdir(parents=True)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site")])
    verdicts._software.cache_clear()
    assert is_checked(folder) and not is_checked(folder)
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: torch.cumsum(x, 1))  # which mixes tokens
    assert not Model.load(Source(folder), ModelFlags()).tree


def test_an_obstacle_and_remote_code_are_checked_every_time(saved, is_checked):
    assert is_checked(saved("alibi")) and is_checked(saved("alibi"))
    assert is_checked(saved(), trust=True) and is_checked(saved(), trust=True)


def test_a_cache_that_cannot_be_written_costs_only_the_check(saved, is_checked, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert is_checked(saved()) and is_checked(saved())
