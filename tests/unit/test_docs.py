"""The manual: its links lead somewhere, its commands parse, and its walk-through works."""

import importlib
import re
import shlex

from common import cli
from helpers.runs import ROOT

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
