import os
import shlex
import subprocess

import pytest

from helpers import serving
from helpers.cases import REWARDS
from helpers.runs import jsonl


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    return serving.write_model(tmp_path_factory.mktemp("served"))


@pytest.fixture
def flags(served, tmp_path):
    data = jsonl(tmp_path / "rows.jsonl", [{"prompt": f"Say {n}:", "answer": "1"} for n in range(2)])
    sampling = dict(group_size=2, max_new_tokens=6, reward=f"{REWARDS}:low_ids", sampler_timeout=120)
    return dict(model=served, data=data, out=tmp_path / "out", max_steps=3, lr=1e-3, **sampling)


@pytest.fixture
def restart():
    """Kills the first server, and returns once a new one has been started."""
    command = os.environ.get("ONEPAN_VLLM_RESTART") or pytest.skip("ONEPAN_VLLM_RESTART is not set")
    return lambda: subprocess.run(shlex.split(command), check=True)
