"""The shape of the code: imports run one way, and the interface stays small."""

import ast
import graphlib
import re
import subprocess
import sys
import tomllib

import pytest
import setuptools

import common
import data_tools
from helpers.runs import ROOT

# A file may import from its own layer and from those before it.
LAYERS = ["common", "common.tree", "common.models", "common.engine", "common.run", "common.sampling"]
LAYERS += ["data_tools.reading", "data_tools.rewards", "data_tools.agent", "data_tools.shared", "data_tools", "recipes"]
FACADES = {"common": common, "data_tools": data_tools}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


FILES = {
    module_name(path): path
    for package in ("common", "data_tools", "recipes")
    for path in (ROOT / package).rglob("[a-z]*.py")
}
RECIPES = [name for name in FILES if name.startswith("recipes.")]


def imported(path):
    """(module, name) for each of our own that the file imports, anywhere in it. A module itself has no name."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names if alias.name.split(".")[0] in LAYERS)
        elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] in LAYERS:
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield (whole, None) if whole in FILES else (node.module, alias.name)


def home(module, name):
    return getattr(FACADES[module], name).__module__ if module in FACADES else module


def layer(module):
    return LAYERS.index(module.rpartition(".")[0])


GRAPH = {name: {home(*found) for found in imported(path)} for name, path in FILES.items()}


def test_imports_run_one_way():
    assert [(name, other) for name in GRAPH for other in GRAPH[name] if layer(other) > layer(name)] == []
    graphlib.TopologicalSorter(GRAPH).prepare()  # raises on a circle


def test_recipes_stand_alone_and_use_few_shared_names():
    assert len(RECIPES) == 9
    used = {found for recipe in RECIPES for found in imported(FILES[recipe])}
    assert all(name and not name.startswith("_") and not module.startswith("recipes") for module, name in used)
    assert len(used) <= 36
    for recipe in RECIPES:
        nodes = ast.walk(ast.parse(FILES[recipe].read_text()))
        assert [n.attr for n in nodes if isinstance(n, ast.Attribute) and re.match("_[a-z]", n.attr)] == [], recipe
        assert "sys.path" not in FILES[recipe].read_text()


def test_one_page_explains_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    used = {name for recipe in RECIPES for _, name in imported(FILES[recipe])}
    names = {*common.__all__, *data_tools.__all__, *used}
    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []


def test_the_top_level_of_data_tools_holds_commands_only():
    for path in (ROOT / "data_tools").glob("[a-z]*.py"):
        assert 'if __name__ == "__main__":' in path.read_text(), path


@pytest.mark.slow
def test_a_recipe_loads_nothing_that_it_does_not_use_and_importing_changes_no_setting():
    script = """
import os, sys, transformers as hf
def settings():
    return os.environ["PATH"], hf.logging.get_verbosity(), list(hf.AttentionInterface())
before = settings()
import recipes.sft
assert settings() == before
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    unwanted = ("common.sampling", "common.engine.zero", "common.engine.fsdp", "data_tools.rewards")
    unwanted += ("onepan.tree.recurrence", "onepan.tree.context_parallel", "bitsandbytes")
    unwanted += ("onepan.model.mixers", "onepan.weights.nf4")
    unwanted += ("onepan.weights.adapters", "onepan.weights.merging", "onepan.model.compiling")
    unwanted += ("common.run.preview", "onepan.model.memory")
    unwanted += ("common.checkpoint.restore", "wandb", "common.config_file", "onepan.tree.varlen")
    assert "common.run.run" in loaded and [name for name in loaded if name.startswith(unwanted)] == []


def test_commands_without_a_model_start_without_torch():
    script = "import sys, data_tools.report, data_tools.sudoku; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "data_tools.sudoku" in loaded and not {"torch", "transformers"} & {*loaded}


def test_the_wheel_has_every_package():
    include = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]["find"]["include"]
    assert set(setuptools.find_packages(str(ROOT), include=include)) == {name.rpartition(".")[0] for name in FILES}
