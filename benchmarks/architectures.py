"""Builds a tiny model of every causal LM class in transformers, checks it, and writes the list of models.

python -m benchmarks.architectures --out docs/models.md

It fails if onepan accepts a model and then gives other log-probabilities, gradients or samples than its own forward.
"""

import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers import AutoConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.harness import quietly
from benchmarks.tiny_configs import tiny_model
from common import Batch, Example, Model, Source, launch, require, say
from common.flags import ModelFlags
from onepan.errors import UserError, first_line
from onepan.sampling.scheduler import sample
from onepan.tree.example import Branch, branch
from onepan.weights.loading import auto_class_of

TOLERANCE = 1e-3
PAGE = """# Models

[A check at start-up](tree.md#the-fast-paths) decides whether your model runs on the prefix tree or on padded rows.
This page lists the outcome for a tiny random model of each causal LM class in transformers {version}, by `model_type`.
Each model that trains was compared with its own forward pass, on log-probabilities, gradients and samples.
`python -m benchmarks.architectures --out docs/models.md` writes this page.
"""
SECTIONS = {
    "tree": "On the tree",
    "padded": "On padded rows",
    "refused": "Refused",
    "unchecked": "Not checked",
    "wrong": "Wrong",
}


@dataclass(kw_only=True)
class Config:
    types: list[str] = field(default_factory=list)
    """Values of `model_type`; by default all."""
    out: str | None = None
    """A file for the page, which is otherwise printed."""


class Verdict(NamedTuple):
    kind: str  # a key of SECTIONS
    why: str = ""


def _batch() -> Batch:
    """Make a batch of answers to one prompt, a row that leaves it early, and one apart."""
    prompt, a, b = np.split(np.random.RandomState(0).randint(3, 100, 64), [40, 52])
    rows = [np.r_[prompt, a], np.r_[prompt, b[:7]], np.r_[prompt[:9], b], a]
    return Batch([Example.of(*rows)], [0], torch.device("cpu"))


def _hf_logp(lm: PreTrainedModel, branches: Sequence[Branch]) -> Tensor:
    found = []
    for ids, is_target in branches:
        row = torch.as_tensor(ids)
        logits = lm(input_ids=row[None], use_cache=False).logits[0, :-1]
        found.append(-F.cross_entropy(logits, row[1:], reduction="none")[is_target[1:]])
    return torch.cat(found)


def _gradient(lm: PreTrainedModel, names: Sequence[str]) -> Tensor:
    parameters = map(lm.get_parameter, names)
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])


def _differences(model: Model, lm: PreTrainedModel) -> dict[str, Tensor]:
    batch, names = _batch(), [name for name, p in model.base.named_parameters() if p.requires_grad]
    ours, theirs = model(batch).logp, _hf_logp(lm, batch.branches)
    (ours.sum() + theirs.sum()).backward()
    expected = _gradient(lm, names)
    return {
        "log-probabilities": (ours - theirs).abs().max(),
        "gradients": (_gradient(model.base, names) - expected).norm() / expected.norm(),
    }


def _sampling_difference(model: Model, lm: PreTrainedModel) -> Tensor:
    prompts = [one.ids.tolist() for one in _batch().branches]
    samples = sample(model, prompts, stop=[0], max_new_tokens=3, temperature=1.0)
    drawn = [branch(prompt + one.ids, len(prompt)) for prompt, one in zip(prompts, samples)]
    return (torch.tensor([logp for one in samples for logp in one.logp]) - _hf_logp(lm, drawn)).abs().max()


def _notes(model: Model) -> list[str]:
    notes = []
    for name, why in model.unsupported().items():
        is_a_gap = why.startswith("its logits would differ")
        if name == "tree":
            notes.append("a tree would change its logits" if is_a_gap else why)
        elif name == "head":
            notes.append(f"full logits, since {'the chunked head would change them' if is_a_gap else why}")
    return notes


def _verdict(model_type: str, folder: str) -> Verdict:
    try:
        tiny_model(model_type).save_pretrained(folder)
        lm = auto_class_of(AutoConfig.from_pretrained(folder)).from_pretrained(folder, attn_implementation="eager")
        _hf_logp(lm, _batch().branches).sum().backward()
        lm.zero_grad()
    except Exception:  # onepan has had no part in it yet
        return Verdict("unchecked", "the script has no tiny model of it that transformers can train")
    try:
        model = Model.load(Source(folder), ModelFlags(dtype="fp32")).eval()
        gaps = _differences(model, lm) | {"samples": _sampling_difference(model, lm)}
    except UserError as error:
        return Verdict("refused", str(error).replace(f"--model {folder}", "it").replace(folder, "it"))
    except Exception as error:
        return Verdict("wrong", f"{type(error).__name__}: {first_line(error)}")
    if differing := [name for name, gap in gaps.items() if not gap < TOLERANCE]:
        return Verdict("wrong", f"its {' and '.join(differing)} differ")
    return Verdict("tree" if model.features.tree else "padded", "; ".join(_notes(model)))


def check(model_type: str) -> Verdict:
    with tempfile.TemporaryDirectory() as folder, quietly(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _verdict(model_type, folder)


def page(verdicts: dict[str, Verdict]) -> str:
    text = PAGE.format(version=transformers.__version__)
    for kind, title in SECTIONS.items():
        found = {name: verdict.why for name, verdict in verdicts.items() if verdict.kind == kind}
        if found:
            text += f"\n## {title}: {len(found)}\n\n| models | {'note' if kind == 'tree' else 'why'} |\n|---|---|\n"
        for why in sorted(set(found.values())):
            text += f"| {', '.join(name for name in found if found[name] == why)} | {why} |\n"
    return text


def main(cfg: Config) -> None:
    unknown = set(cfg.types) - set(transformers.CONFIG_MAPPING)
    require(not unknown, f"--types: transformers has no {' '.join(sorted(unknown))}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    verdicts = {name: check(name) for name in cfg.types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)}
    wrong = [f"{name}: {verdict.why}" for name, verdict in verdicts.items() if verdict.kind == "wrong"]
    require(not wrong, "\n".join(wrong))
    if cfg.out:
        Path(cfg.out).write_text(page(verdicts))
    else:
        say(page(verdicts))


if __name__ == "__main__":
    launch(main, Config)
