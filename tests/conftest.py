import gc
import os
from functools import cache

import numpy as np
import pytest
import torch

from common import process
from helpers import cases, episodes, runs, tiny
from helpers.ranks import Ranks


def pytest_collection_modifyitems(items):
    for item in items:
        if "ranks" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _session(tmp_path_factory):
    os.environ["ONEPAN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    process.configure()
    torch.set_num_threads(1)
    gc.freeze()  # otherwise every collection walks all of torch and transformers


@pytest.fixture(autouse=True)
def _one_thread():
    """The models are too small to gain from more, and ranks have one. TRL's trainers change the number."""
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    pool = Ranks(tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.stop()


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny model of a family, with its tokenizer."""
    return cache(lambda family="llama", **changes: tiny.save(tmp_path_factory.mktemp(family), family, **changes))


@pytest.fixture(scope="session")
def packed(tmp_path_factory, saved):
    return cases.packed(tmp_path_factory.mktemp("packed"), saved())


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    return cases.pairs(tmp_path_factory.mktemp("pairs"))


@pytest.fixture(scope="session")
def player(tmp_path_factory):
    """The folder of a tiny model that plays --environment guess, at random."""
    return episodes.train_player(tmp_path_factory.mktemp("player"))


@pytest.fixture(scope="session")
def flags_of(saved, packed, pairs, tmp_path_factory):
    """The flags of a recipe's tiny run."""
    flags = cases.flags_by_recipe(tmp_path_factory.mktemp("puzzles"), saved(), saved("qwen3"), packed, pairs)
    return lambda recipe, **changes: flags[recipe] | changes


@pytest.fixture(scope="session")
def alone(flags_of, tmp_path_factory):
    """The folder of that run in one process, made once."""

    @cache
    def get(recipe, **changes):
        out = tmp_path_factory.mktemp(recipe)
        runs.run(recipe, **flags_of(recipe, **changes), out=out)
        return out

    return get


@pytest.fixture
def evaluates_training_rows(monkeypatch):
    """For tests of what a model has memorised: the rows of --eval-data are trained on too, in this process."""
    monkeypatch.setattr("data_tools.sets.held_out._unseen", lambda prompts, keys, count: np.arange(count))


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """The folder of a tiny vision-language model of a family, with its processor."""
    from helpers import pictures  # the check of a GPU may lack its libraries

    return cache(lambda family, seed=0: pictures.save(tmp_path_factory.mktemp(family), family, seed))


@pytest.fixture(scope="session")
def album(tmp_path_factory):
    """A JSONL file of rows with pictures, which lie beside it."""
    from helpers import pictures

    return pictures.data(tmp_path_factory.mktemp("album"))
