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
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoConfig, AutoModelForImageTextToText

from common import Run, Source
from helpers import serving, tiny
from helpers.runs import at_step, column, run, samples, weights
from onepan.errors import ExternalFailure, UserError
from onepan.sampling import servers
from onepan.sampling.served_files import for_served_class
from onepan.weights.rounding import rounded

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
    flags, served, kind, tmp_path, request, monkeypatch, evaluates_training_rows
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
        with pytest.raises(ExternalFailure, match=r"has been unavailable for --sampler-timeout, 2 s.*Step 2 is saved"):
            run("grpo", **flags | dict(sampler_timeout=2), sampler_url=proxy.url, sample_batch=1, save_steps=0)
    run("grpo", **flags, sampler_url=[])
    assert column(flags["out"], "step") == [1, 2, 3]


def test_a_server_that_aborts_every_sample_counts_as_dead(flags, served, tmp_path):
    with server("lora", tmp_path, served) as proxy:
        answer_looks_again(proxy)
        answer, aborted = proxy.answer, (200, json.dumps({"choices": [{"finish_reason": "abort"}]}))
        loaded = {"/v1/completions": aborted, "/v1/load_lora_adapter": (200, "")}
        proxy.answer = lambda path, body: loaded.get(path) or answer(path, body)
        with pytest.raises(ExternalFailure, match=r"has been unavailable.*'abort'"):
            run("grpo", **flags | WEIGHTS["lora"] | dict(sampler_timeout=2), sampler_url=proxy.url)


def test_a_server_with_another_model_is_refused(flags, served, saved, tmp_path):
    with server("lora", tmp_path, served) as proxy, pytest.raises(UserError, match="serves another model"):
        run("grpo", **flags | dict(model=saved()), sampler_url=proxy.url)
    shape = dict(hidden_size=128, num_attention_heads=2, num_key_value_heads=1)
    flags |= WEIGHTS["lora"] | dict(model=tiny.save(tmp_path / "other", seed=1, sharp=1.0, **shape))
    with server("lora", tmp_path, served) as proxy, pytest.raises(UserError, match="but the adapter is for"):
        run("grpo", **flags, sampler_url=proxy.url)
    with server("lora", tmp_path, flags["model"]) as proxy, pytest.raises(UserError, match="nats a token away"):
        run("grpo", **flags, sampler_url=proxy.url)  # it has been started on that folder, and has other weights


def test_a_server_that_ignores_the_adapter_is_noticed_once_the_weights_have_moved(flags, served, tmp_path):
    with server("lora", tmp_path, served) as proxy:
        answer, first = proxy.answer, {}

        def as_the_zero_adapter(path, body):
            asked = path == "/v1/completions" and json.dumps(json.loads(body) | {"model": ""})
            return first.setdefault(asked, answer(path, body)) if asked else answer(path, body)

        proxy.answer = as_the_zero_adapter
        with pytest.raises(ExternalFailure, match=r"ignores the adapter.*Step 1 is saved"):
            run("grpo", **flags | WEIGHTS["lora"], sampler_url=proxy.url, sample_batch=1)


def test_the_requests_state_the_penalties_and_clear_the_cache(flags, served, tmp_path):
    asked = []
    with server("all", tmp_path, served) as proxy:
        answer = proxy.answer
        proxy.answer = lambda path, body: asked.append((path, body)) or answer(path, body)
        run("grpo", **flags, sampler_url=proxy.url, sample_batch=1)
    bodies = [json.loads(body) for path, body in asked if path == "/v1/completions"]
    assert {(body["presence_penalty"], body["frequency_penalty"]) for body in bodies} == {(0, 0)}
    assert {path for path, _ in asked if path.startswith("/pause")} == {"/pause?mode=keep&clear_cache=true"}


def test_a_server_in_bf16_gets_weights_that_are_rounded_without_bias(flags, served, tmp_path, monkeypatch):
    sent = []
    with server("all", tmp_path, served) as proxy:
        answer = proxy.answer

        def in_bf16(path, body):
            if path == "/collective_rpc" and b"weights_path" in body:
                sent.append(weights(Path(json.loads(body)["kwargs"]["weights_path"])))
            status, text = answer(path, body)
            return status, text.replace("torch.float32", "torch.bfloat16")

        proxy.answer = in_bf16
        run("grpo", **flags, sampler_url=proxy.url, sample_batch=1, save_steps=1, keep=3)
    masters = weights(flags["out"] / "checkpoint-2")
    assert all(sent[2][name].equal(rounded(master, torch.bfloat16, name)) for name, master in masters.items())
    assert not all(sent[2][name].equal(master.bfloat16()) for name, master in masters.items())


def test_an_adapter_for_the_text_part_is_sent_under_the_keys_of_the_whole_model(flags_of, tmp_path):
    text = tiny.BODY | dict(vocab_size=tiny.VOCAB, head_dim=8, layer_types=["full_attention"] * 2)
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32)
    whole = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    )
    whole.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    run("sft", **flags_of("sft", model=tmp_path / "model", lora_r=2, lr=0.1), out=tmp_path / "out")
    sent = for_served_class(tmp_path / "out", Source(str(tmp_path / "out")), tmp_path / "sent")

    assert all(key.startswith("base_model.model.model.language_model.layers.") for key in weights(sent))
    ids = torch.arange(9)[None]
    expected = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits
    assert not torch.allclose(whole(ids).logits, expected, atol=1e-3)
    torch.testing.assert_close(PeftModel.from_pretrained(whole, sent)(ids).logits, expected)
