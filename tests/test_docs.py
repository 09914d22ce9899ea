"""The manual: its links lead somewhere, its commands parse, and its walk-through works."""

import importlib
import json
import re
import shlex
import subprocess

import pytest
import tiny
from harness import ROOT, TORCHRUN, assert_same_gradients, column, gradients, jsonl, words
from oracle import first_batch, trl_arguments
from test_chat import messages
from test_dpo import TIGHT

from common import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^):]+)\)", page.read_text())]
    assert links
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / (name or page.name)
        assert target.exists(), (page.name, link)
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
            page.name,
            link,
        )


def test_commands_parse():
    pattern = r"(?:torchrun|python) [^`\n|]*?\b(recipes|data_tools|benchmarks)[/.](\w+)(?:\.py)?([^`\n|]*)"
    commands = [found for page in PAGES for found in re.findall(pattern, page.read_text().replace("\\\n", " "))]
    assert len(commands) > 30
    for folder, name, rest in commands:
        module = importlib.import_module(f"{folder}.{name}")
        if rest and "..." not in rest and hasattr(module, "Config"):
            cli.parse(module.Config, shlex.split(rest, comments=True), getattr(module, "ALIASES", None))


@pytest.mark.slow
def test_the_walk_through_makes_ipo(pairs, tmp_path):
    import datasets
    import trl

    code, page = (ROOT / "recipes" / "dpo.py").read_text(), (ROOT / "docs" / "new-method.md").read_text()
    for old, new in re.findall(r"(?m)^-( .*)\n\+( .*)$", page):
        assert code.count(old) == 1, old
        code = code.replace(old, new)
    (tmp_path / "ipo.py").write_text(code)
    rows = [json.loads(line) for line in pairs.read_text().splitlines()]
    rows = [
        {"prompt": messages(r["prompt"])} | {k: messages("", r[k])[1:] for k in ("chosen", "rejected")} for r in rows
    ]
    tokenizer, policy = tiny.tokenizer(template=TIGHT), tiny.model()
    flags = dict(model=tiny.save(tmp_path / "model", tok=tokenizer), data=jsonl(tmp_path / "pairs.jsonl", rows))
    flags |= dict(out=tmp_path / "out", engine="fsdp", beta=0.25, max_steps=1, global_batch=7, max_grad_norm=0)
    subprocess.run([*TORCHRUN, "ipo.py", *words(**flags)], cwd=tmp_path, check=True)

    arguments = trl_arguments(trl.DPOConfig, tmp_path, loss_type=["ipo"], beta=0.25, per_device_train_batch_size=7)
    data = datasets.Dataset.from_list(rows)
    trainer = trl.DPOTrainer(policy, tiny.model(), arguments, train_dataset=data, processing_class=tokenizer)
    expected = trainer.compute_loss(policy.train(), first_batch(trainer))
    expected.backward()
    assert column(tmp_path / "out", "loss") == pytest.approx([expected.item()], rel=1e-4)
    assert_same_gradients(gradients(tmp_path / "out"), policy)
