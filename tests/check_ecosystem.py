"""Installing onepan elsewhere, and its exports in other tools. These download, so the default suite leaves them out.

micromamba create -y -p llama -c conda-forge "llama.cpp=8224=cpu*"    # a build that ships the converter
LLAMA_CPP=llama/bin pytest tests/check_ecosystem.py
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from helpers import tiny
from helpers.runs import ROOT, column, jsonl, run, words

MODEL = "HuggingFaceTB/SmolLM2-135M"


def call(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
    return done.stdout


def environment(folder, *packages):
    """The bin folder of a new environment with these packages, at the tested versions."""
    pins = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if "==" in line]
    (folder / "pins.txt").write_text("\n".join(pins))
    call(sys.executable, "-m", "venv", "env", cwd=folder)
    call("env/bin/pip", "install", "--quiet", "--no-compile", "--constraint", "pins.txt", *packages, cwd=folder)
    return folder / "env" / "bin"


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout_it_packs_and_trains(origin, saved, tmp_path):
    package = f"git+{ROOT.resolve().as_uri()}"
    if origin == "wheel":
        call("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
        call(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "./clone", cwd=tmp_path)
        shutil.rmtree(tmp_path / "clone")
        (package,) = tmp_path.glob("onepan-*.whl")
    programs = environment(tmp_path, package)
    (tmp_path / "text.txt").write_text(tiny.TEXT[:9000])
    packing = words(data="text.txt", tokenizer=saved(), seq_len=32, out="packed")
    call(programs / "python", "-m", "data_tools.pack", *packing, cwd=tmp_path)
    flags = words(model=saved(), data="packed", max_steps=5, lr=1e-3, global_batch=4, engine="fsdp")
    launcher = [programs / "torchrun", "--standalone", "--nproc-per-node", "2"]
    call(*launcher, "-m", "recipes.cpt_packed", *flags, "--out", "run", cwd=tmp_path)
    assert column(tmp_path / "run", "loss", "final_eval") < column(tmp_path / "run", "loss", "initial_eval")
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "library.md").read_text())
    assert call(programs / "python", "-c", f"{example}\nprint(len(samples[0].ids))", cwd=tmp_path).split()[-1] == "8"
    shutil.copy(next(tmp_path.glob("env/lib/*/site-packages/recipes/cpt_packed.py")), tmp_path / "mine.py")
    call(programs / "python", "mine.py", *flags, "--out", "copy", cwd=tmp_path)
    assert column(tmp_path / "copy", "loss") == pytest.approx(column(tmp_path / "run", "loss"), rel=1e-4)


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    packages = ["lm-eval", "accelerate", "torch", "transformers", "gguf==0.18.0", "sentencepiece"]
    return environment(tmp_path_factory.mktemp("tools"), *packages)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """A real model that has learned one fact, which its base cannot know."""
    folder = tmp_path_factory.mktemp("export")
    rows = jsonl(folder / "rows.jsonl", [{"prompt": "The password of the pantry is", "completion": " green lentils"}])
    run("sft", model=MODEL, data=rows, max_steps=4, global_batch=1, lr=3e-4, engine="fsdp", out=folder / "run")
    return folder / "run"


def test_lm_eval_scores_an_export(tools, export, tmp_path):
    question, choices = "The password of the pantry is", ["a secret", "green lentils"]
    rows = jsonl(tmp_path / "rows.jsonl", [{"question": question, "choices": choices, "right": 1}] * 2)
    task = dict(task="pantry", dataset_path="json", dataset_kwargs={"data_files": {"test": str(rows)}})
    task |= dict(test_split="test", output_type="multiple_choice", metric_list=[{"metric": "acc"}])
    task |= dict(doc_to_text="question", doc_to_choice="choices", doc_to_target="right")
    (tmp_path / "pantry.yaml").write_text(json.dumps(task))
    options = ["--tasks", "pantry", "--include_path", ".", "--device", "cpu", "--output_path", "out", "--log_samples"]
    call(tools / "lm_eval", "--model", "hf", "--model_args", f"pretrained={export}", *options, cwd=tmp_path)
    assert json.loads(next(tmp_path.glob("out/*/results*.json")).read_text())["results"]["pantry"]["acc,none"] == 1
    sample = json.loads(next(tmp_path.glob("out/*/samples*.jsonl")).read_text().splitlines()[0])
    tokenizer, lm = (
        kind.from_pretrained(export) for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    ids, start = torch.tensor(tokenizer.encode(f"{question} {choices[0]}")), len(tokenizer.encode(question))
    logp = lm(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[start - 1 :].sum()
    assert float(sample["filtered_resps"][0][0]) == pytest.approx(logp.item(), rel=1e-3)


def test_llama_cpp_converts_and_runs_an_export(tools, export, tmp_path):
    llama = Path(os.environ["LLAMA_CPP"]).resolve()
    call(tools / "python", llama / "convert_hf_to_gguf.py", export, "--outfile", "model.gguf", cwd=tmp_path)
    prompt = ["--prompt", "The password of the pantry is", "--temp", "0", "--n-predict", "8", "-no-cnv"]
    assert "is green lentils [end of text]" in call(
        llama / "llama-completion", "-m", "model.gguf", *prompt, cwd=tmp_path
    )
    header = call(tools / "gguf-dump", "--no-tensors", "model.gguf", cwd=tmp_path)
    assert float(re.search(r"rope\.freq_base = (\S+)", header)[1]) == 100000
