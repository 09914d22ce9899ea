"""Weights that stay in their files until they are used, and the start-up check on a cut model."""

import copy
import json
import shutil
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub.constants
import huggingface_hub.utils
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from common import Model, Source
from common.flags import ModelFlags
from common.process import quieten_libraries
from helpers import tiny
from helpers.runs import run, weights
from onepan.errors import UserError
from onepan.model import check, fused
from onepan.weights import lazy, model_files, tensor_files
from onepan.weights.lazy import LazyParameter
from onepan.weights.loading import lazy_model
from onepan.weights.rounding import rounded


def assert_as_hf(folder, dtype=torch.float32):
    ours = lazy_model(Source(str(folder)), with_towers=False)
    lazy.cast(ours, dtype)
    hf = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    n_unread = sum(isinstance(parameter, LazyParameter) for parameter in ours.parameters())
    assert [p.requires_grad for p in ours.parameters()] == [p.requires_grad for p in hf.parameters()]
    for kind in ("named_parameters", "named_buffers"):
        found, expected = ({name: x.detach() for name, x in getattr(lm, kind)()} for lm in (ours, hf))
        if kind == "named_buffers":  # ours stay in fp32; Gemma rounds its scale when it uses it
            found = {name: x.to(expected[name].dtype) for name, x in found.items()}
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return n_unread / len(list(hf.parameters()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_unread_weights_are_those_of_from_pretrained(family, dtype, tmp_path):
    tiny.model(family).bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    assert assert_as_hf(tmp_path, dtype) == 1


def test_files_that_join_q_k_and_v(tmp_path):
    sizes = dict(vocab_size=64, head_dim=8, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("sarvam_moe", **tiny.BODY, **sizes)).save_pretrained(tmp_path)
    assert any("query_key_value" in key for key in weights(tmp_path))
    assert assert_as_hf(tmp_path) == 1


def rewritten(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})
    return folder


def test_keys_without_their_prefix(tmp_path):
    tiny.model("gpt2").save_pretrained(tmp_path / "gpt2")
    rewritten(tmp_path / "gpt2", lambda old: {key.removeprefix("transformer."): x for key, x in old.items()})
    assert assert_as_hf(tmp_path / "gpt2") == 1


@pytest.mark.parametrize(("factor", "share_unread"), [(1, 1), (2, 0)])
def test_a_tied_weight_that_is_stored_twice(factor, share_unread, tmp_path):
    tiny.model("tied").save_pretrained(tmp_path)
    rewritten(tmp_path, lambda old: old | {"lm_head.weight": factor * old["model.embed_tokens.weight"]})
    assert assert_as_hf(tmp_path) == share_unread


def test_other_formats_load_whole_and_faulty_files_are_refused(tmp_path):
    lm = tiny.model()
    lm.config.save_pretrained(tmp_path)
    torch.save(lm.state_dict(), tmp_path / "pytorch_model.bin")
    assert assert_as_hf(tmp_path) == 0
    lm.save_pretrained(tmp_path)
    rewritten(tmp_path, lambda old: {key: x for key, x in old.items() if key != "model.norm.weight"})
    with pytest.raises(UserError, match="lacks 1 weights"):
        lazy_model(Source(str(tmp_path)))
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(UserError, match="cannot load its weights"):
        lazy_model(Source(str(tmp_path)))


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w.data.mul_(2),
        lambda w: torch.no_grad()(torch.nn.init.eye_)(w),
        lambda w: w.detach().__setitem__(0, 7),
        lambda w: setattr(w, "data", torch.ones(2, 3)),
        lambda w: w.T.sum(0),
        lambda w: torch.cat([w, w]),
        lambda w: copy.deepcopy(w) + 1,
        lambda w: torch.autograd.grad((w * w).sum(), w)[0],
    ],
)
def test_an_unread_weight_behaves_like_any_other(use):
    values = torch.arange(6.0).view(2, 3)
    ours = LazyParameter(values, lambda span: values.flatten()[span].clone(), requires_grad=True)
    assert (ours.shape, ours.ndim, len(ours), ours.numel(), type(ours)) == ((2, 3), 2, 2, 6, LazyParameter)
    plain = torch.nn.Parameter(values.clone())
    torch.testing.assert_close([use(ours), ours.detach()], [use(plain), plain.detach()])


def test_tensor_files_agree_with_the_library(tmp_path):
    tensors = {"a": torch.tensor([True, False, True]), "b": torch.randn(5, 3, 2).bfloat16(), "c": torch.tensor(2.5)}
    tensors |= {"d": torch.arange(7), "empty": torch.zeros(0, 2)}
    with (tmp_path / "x").open("wb") as stream:
        writer = tensor_files.Writer(stream, tensors)
        for key, tensor in reversed(tensors.items()):
            writer.write(key, tensor.flatten()[2:], start=2)
            writer.write(key, tensor.flatten()[:2])
    torch.testing.assert_close(load_file(tmp_path / "x"), tensors)
    for key, tensor in tensors.items():
        for span in (slice(start, stop) for start in range(0, 33, 4) for stop in range(0, 33, 5)):
            assert tensor_files.read(tmp_path / "x", key, span).equal(tensor.flatten()[span])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_streamed_export_has_the_keys_and_values_of_save_pretrained(saved, family, tmp_path):
    lm = lazy_model(Source(saved(family)))
    model_files.save_pretrained(lm, tiny.tokenizer(), tmp_path)
    torch.testing.assert_close(weights(tmp_path), weights(saved(family)), rtol=0, atol=0)
    assert all(isinstance(parameter, LazyParameter) for parameter in lm.parameters())


@pytest.fixture
def elements_read(monkeypatch):
    counts, read = Counter(), tensor_files.read

    def counted(path, key, span):
        values = read(path, key, span)
        counts[key] += len(values)
        return values

    monkeypatch.setattr(tensor_files, "read", counted)
    return counts


def test_the_check_reads_as_much_of_a_large_model_as_of_a_small_one(tmp_path, elements_read):
    totals = []
    for layers, vocabulary in ((2, 600), (12, 6000)):
        folder = tiny.save(tmp_path / str(layers), num_hidden_layers=layers, vocab_size=vocabulary, pad_token_id=599)
        model = Model.frozen(Source(folder), ModelFlags())
        assert all(model.features) and all(isinstance(parameter, LazyParameter) for parameter in model.parameters())
        totals.append(elements_read.total())
        elements_read.clear()
    assert totals[0] == totals[1] > 0


def test_the_check_reaches_the_first_layer_of_each_kind(tmp_path, elements_read):
    folder = tiny.save(tmp_path, "qwen2", num_hidden_layers=6, max_window_layers=4)
    assert all(Model.frozen(Source(folder), ModelFlags()).features)
    assert {key.split(".")[2] for key in elements_read if ".layers." in key} == {"0", "4"}


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_running_out_of_memory_is_no_reason_for_the_slow_path(error, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(fused, "linear_forward", fail)
    with pytest.raises(type(error)):
        Model(tiny.model()).unsupported()


def test_casting_reads_nothing_until_it_must(saved, elements_read):
    lm = lazy_model(Source(saved("tied")))
    lazy.cast(lm, torch.bfloat16)
    assert not elements_read and lm.lm_head.weight is lm.model.embed_tokens.weight
    name = "model.embed_tokens.weight"
    assert lm.lm_head.weight.equal(rounded(weights(saved("tied"))[name], torch.bfloat16, name))


class GatedHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(403)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_a_gated_models_error_keeps_its_link(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        with pytest.raises(UserError, match=r"gated repo.* Ask for access at http\S+/some/model,") as refusal:
            _ = Source("some/model", cache_dir=str(tmp_path)).config
        hub.shutdown()
    assert "\n" not in str(refusal.value)


def test_an_adapter_on_the_text_part_of_a_larger_model_names_its_base(flags_of, tmp_path):
    text = tiny.BODY | dict(vocab_size=tiny.VOCAB, head_dim=8, layer_types=["full_attention"] * 2)
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32)
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    assert assert_as_hf(tmp_path / "model") == 1
    run("sft", **flags_of("sft", model=tmp_path / "model", max_steps=1), lora_r=2, out=tmp_path / "out")
    assert Source(str(tmp_path / "out" / "checkpoint-1")).base == str(tmp_path / "out" / "base")
    shutil.rmtree(tmp_path / "model")
    run("data_tools.export", tmp_path / "out", out=tmp_path / "merged")
    shutil.rmtree(tmp_path / "out" / "base")
    with pytest.raises(UserError, match="no longer there"):
        run("data_tools.export", tmp_path / "out", out=tmp_path / "again")


def test_a_model_whose_layers_have_heads_of_several_widths(flags_of, tmp_path):
    sizes = dict(vocab_size=tiny.VOCAB, vocab_size_per_layer_input=tiny.VOCAB, hidden_size_per_layer_input=8)
    sizes |= dict(head_dim=8, global_head_dim=16, layer_types=["sliding_attention", "full_attention"])
    config = AutoConfig.for_model("gemma4_text", **tiny.BODY | sizes | dict(pad_token_id=0))
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    flags = flags_of("sft", model=tmp_path / "model", max_steps=1, out=tmp_path / "out")
    assert "that fits" in run("sft", **flags, dry_run=True) and "done" in run("sft", **flags)
    assert "CPU" in check.varlen_unsupported(config, torch.device("cpu"), torch.bfloat16)


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class MyConfig(LlamaConfig):
    model_type = "mine"
class MyModel(LlamaForCausalLM):
    config_class = MyConfig
"""


def test_a_model_with_its_own_code_loads_from_the_cache_and_so_does_its_checkpoint(flags_of, tmp_path, monkeypatch):
    repository, commit = tmp_path / "cache" / "models--me--mine", "0" * 40
    folder = repository / "snapshots" / commit
    tiny.save(folder)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    (folder / "mine.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "mine.MyConfig", "AutoModelForCausalLM": "mine.MyModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "mine", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    flags = flags_of("sft", model="me/mine", cache_dir=tmp_path / "cache", trust_remote_code=True, max_steps=1)
    run("sft", **flags, out=tmp_path / "out")
    for stored in (tmp_path / "out", tmp_path / "out" / "checkpoint-1"):
        assert type(AutoModelForCausalLM.from_pretrained(stored, trust_remote_code=True)).__name__ == "MyModel"


def test_the_warnings_of_transformers_and_the_bars_of_downloads_stay_on():
    transformers.logging.set_verbosity_warning()  # which another test may have changed
    quieten_libraries()
    assert transformers.logging.get_verbosity() == transformers.logging.WARNING
    assert not huggingface_hub.utils.are_progress_bars_disabled()
