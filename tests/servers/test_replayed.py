"""Runs against what a real vLLM server has answered. With ONEPAN_VLLM_RECORD=URL, they record it anew.

The server's log-probabilities of each step must be those of the weights that this run then has.
"""

import itertools
import json
import os
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from common import Run
from common.errors import Outage, UserError
from common.sampling import servers
from common.sampling.remote import Remote
from helpers import serving, tiny
from helpers.runs import at_step, column, run, samples

RECORD = os.environ.get("ONEPAN_VLLM_RECORD")
WEIGHTS = {"all": {}, "lora": {"lora_r": 4, "lr": 1e-2}}


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    if not RECORD:
        monkeypatch.setattr(servers, "PAUSE", 0.01)


@contextmanager
def server(name, folder, root, record=False):
    path = Path(__file__).parent / "recordings" / f"{name}.jsonl"
    recorded = [] if record else map(json.loads, path.read_text().splitlines())
    with serving.Proxy(folder, root, record, recorded) as proxy:
        yield proxy
        Remote.release()
    if record:
        path.write_text("".join(json.dumps(exchange) + "\n" for exchange in proxy.exchanges))


def assert_on_policy(flags):
    assert max(column(flags["out"], "sampler_gap")) < 1e-3 and min(column(flags["out"], "grad_norm")[:2]) > 0
    assert [record["version"] for record in samples(flags["out"])] == [0] * 4 + [1] * 4 + [2] * 4


@pytest.mark.parametrize("kind", WEIGHTS)
def test_every_update_reaches_the_server(flags, served, kind, tmp_path, request):
    if RECORD:
        request.getfixturevalue("restart")()
        wait_for(RECORD)
    with server(kind, tmp_path, served, RECORD) as proxy:
        run("grpo", **flags | WEIGHTS[kind], sampler_url=proxy.url, sample_batch=1)
    assert_on_policy(flags)
    assert not any(proxy.left.values()) and not (flags["out"] / "sampler").exists()


def wait_for(url):
    for _ in range(300):
        try:
            return serving.ask(f"{url}/health")
        except OSError:
            time.sleep(1)
    pytest.fail(f"{url} has not come back")


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_server_that_has_restarted_unnoticed_gets_the_weights_again(
    flags, served, kind, tmp_path, request, monkeypatch
):
    if RECORD:
        restart = request.getfixturevalue("restart")
        monkeypatch.setattr(Run, "save_due", at_step(1, lambda: (restart(), wait_for(RECORD))))
    flags |= WEIGHTS[kind] | dict(eval_data=flags["data"], eval_steps=1)  # an evaluation has sent step 1's weights
    with server(f"{kind}-restarted", tmp_path, served, RECORD) as proxy:
        printed = run("grpo", **flags, sampler_url=proxy.url, sample_batch=1)
    assert_on_policy(flags)
    assert f"waiting for {proxy.url}" in printed


@pytest.mark.parametrize("status", [0, 503, "slow"])
def test_a_request_that_fails_or_takes_too_long_is_made_again(flags, served, status, tmp_path):
    count = itertools.count()

    def trouble(path):
        if path == "/v1/completions" and next(count) == 6:
            return threading.Event().wait(5) and 0 if status == "slow" else status
        return None

    with server("all", tmp_path, served) as proxy:
        answer_looks_again(proxy)
        proxy.trouble = trouble
        printed = run("grpo", **flags | dict(sampler_timeout=2), sampler_url=proxy.url, sample_batch=1)
    assert_on_policy(flags)
    assert f"waiting for {proxy.url}" in printed


def answer_looks_again(proxy):
    """After a failure the sampler asks the server for its state, which is what the server said last."""
    answer, last, is_looking = proxy.answer, {}, []

    def repeating(path, body):
        if path == "/v1/models" and path in last:
            is_looking.extend(["/v1/models", "/weight_info", "/resume"])
        if path in is_looking:
            is_looking.remove(path)
        else:
            last[path] = answer(path, body)
        return last[path]

    proxy.answer = repeating


def test_a_dead_server_ends_the_run_with_a_checkpoint(flags, served, tmp_path, monkeypatch):
    with server("all", tmp_path, served) as proxy:
        monkeypatch.setattr(Run, "save_due", at_step(2, lambda: setattr(proxy, "trouble", lambda path: 0)))
        with pytest.raises(Outage, match=r"has been unavailable for --sampler-timeout, 2 s.*Step 2 is saved"):
            run("grpo", **flags | dict(sampler_timeout=2), sampler_url=proxy.url, sample_batch=1, save_steps=0)
    run("grpo", **flags)  # without the server
    assert column(flags["out"], "step") == [1, 2, 3]


def test_a_server_that_aborts_every_sample_counts_as_dead(flags, served, tmp_path):
    with server("lora", tmp_path, served) as proxy:
        answer_looks_again(proxy)
        answer, aborted = proxy.answer, (200, json.dumps({"choices": [{"finish_reason": "abort"}]}))
        loaded = {"/v1/completions": aborted, "/v1/load_lora_adapter": (200, "")}
        proxy.answer = lambda path, body: loaded.get(path) or answer(path, body)
        with pytest.raises(Outage, match=r"has been unavailable.*'abort'"):
            run("grpo", **flags | WEIGHTS["lora"] | dict(sampler_timeout=2), sampler_url=proxy.url)


def test_a_server_with_another_model_is_refused(flags, served, saved, tmp_path):
    with server("lora", tmp_path, served) as proxy, pytest.raises(UserError, match="serves another model"):
        run("grpo", **flags | dict(model=saved()), sampler_url=proxy.url)
    shape = dict(hidden_size=128, num_attention_heads=2, num_key_value_heads=1)
    flags |= WEIGHTS["lora"] | dict(model=tiny.save(tmp_path / "other", seed=1, sharp=1.0, **shape))
    with server("lora", tmp_path, served) as proxy, pytest.raises(UserError, match="nats a token away"):
        run("grpo", **flags, sampler_url=proxy.url)
