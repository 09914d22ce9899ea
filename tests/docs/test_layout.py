"""The shape of the code: imports run one way, and the interface stays small."""

import ast
import graphlib
import os
import re
import subprocess
import sys
import tomllib
from collections import namedtuple

import numpy as np
import pytest
import setuptools
import torch
from tokenizers import AddedToken

import common
import data_tools
import onepan
from common.flags import spelled
from helpers import tiny
from helpers.runs import ROOT

# A file may import from its own layer and from those before it.
LAYERS = ["onepan", "onepan.tree", "onepan.weights", "onepan.images", "onepan.model", "onepan.sampling", "common"]
LAYERS += ["common.models", "common.engine", "common.checkpoint", "common.run", "common.sampling"]
LAYERS += ["data_tools.rows", "data_tools.chat", "data_tools.sets", "data_tools.rewards", "data_tools.agent"]
LAYERS += ["data_tools.shared", "data_tools.puzzles", "data_tools.reports", "data_tools", "recipes"]
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
FACADES = {"onepan": onepan, "common": common, "data_tools": data_tools}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


FILES = {module_name(path): path for package in (*FACADES, "recipes") for path in (ROOT / package).rglob("[a-z]*.py")}
TREES = {name: list(ast.walk(ast.parse(path.read_text()))) for name, path in FILES.items()}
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
    assert len(RECIPES) == 13
    used = {found for recipe in RECIPES for found in imported(FILES[recipe])}
    assert all(name and not name.startswith("_") and not module.startswith("recipes") for module, name in used)
    assert len(used) <= 44
    for recipe in RECIPES:
        nodes = ast.walk(ast.parse(FILES[recipe].read_text()))
        assert [n.attr for n in nodes if isinstance(n, ast.Attribute) and re.match("_[a-z]", n.attr)] == [], recipe
        assert "sys.path" not in FILES[recipe].read_text()


def test_one_page_explains_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    used = {name for recipe in RECIPES for _, name in imported(FILES[recipe])}
    names = {*common.__all__, *data_tools.__all__, *used}
    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []


def attributes(module):
    return {node.attr for node in TREES[module] if isinstance(node, ast.Attribute)}


def members(module):
    """The methods, fields and attributes that the module's classes define."""
    found = set()
    for definition in (node for node in TREES[module] if isinstance(node, ast.ClassDef)):
        found |= {node.name for node in definition.body if isinstance(node, ast.FunctionDef)}
        targets = [target for node in definition.body for target in ast.iter_child_nodes(node)]
        found |= {node.id for node in targets if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return found | {n.attr for n in TREES[module] if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)}


def test_that_page_has_every_member_that_a_recipe_uses():
    page = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]*)`", (ROOT / "docs" / "api.md").read_text()))))
    shared = {name for module in FILES if module not in RECIPES for name in members(module)}
    flags = members("common.flags") | members("data_tools.chat.flags") | members("data_tools.agent.flags")
    others = [np, dict, list, torch.nn.Linear(1, 1), torch.Tensor, np.ndarray, np.random.Generator, tiny.model().config]
    others.append(AddedToken())
    undocumented = shared - page - flags - {name for other in others for name in dir(other)}
    assert len(shared & attributes("recipes.sft")) > 15
    for recipe in RECIPES:
        assert attributes(recipe) & undocumented <= members(recipe), recipe


def test_the_library_speaks_of_no_flag():
    flags = {spelled(name) for name in members("common.flags")}
    for name, path in FILES.items():
        if name.startswith("onepan."):
            assert flags.isdisjoint(re.findall(r"--[a-z-]+", path.read_text())), name


def test_private_names_of_other_libraries_are_gathered():
    torchs = [torch, torch.Tensor, torch.nn.Linear(1, 1), torch.nn.modules.module, torch.ones(1, requires_grad=True)]
    torchs += [(2 * torchs[-1]).grad_fn, os, namedtuple("Any", [])]
    known = {name for module in FILES for name in members(module)} | {name for one in torchs for name in dir(one)}
    internal = re.compile(r"(?m)^ *from (transformers\.(?!utils |modeling_outputs |utils.chat_template_utils )|peft\.)")
    known |= {node.name for nodes in TREES.values() for node in nodes if isinstance(node, FUNCTIONS)}
    users = {module for module in FILES if any(re.match("_[a-z]", name) for name in attributes(module) - known)}
    users |= {module for module, path in FILES.items() if internal.search(path.read_text())}
    assert users == {"onepan.internals", "onepan.onednn", "common.engine.zero", "common.engine.fsdp"}


def test_nothing_probes_a_config_for_flags():
    assert [name for name, path in FILES.items() if re.search(r"(get|has)attr\([\w.]*cfg\b", path.read_text())] == []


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
    unwanted = ("common.sampling", "onepan.sampling", "common.engine.zero", "common.engine.fsdp", "data_tools.rewards")
    unwanted += ("onepan.tree.recurrence", "onepan.tree.context_parallel", "onepan.tree.varlen", "bitsandbytes")
    unwanted += ("onepan.model.mixers", "onepan.model.compiling", "onepan.model.memory", "wandb")
    unwanted += ("onepan.weights.adapters", "onepan.weights.merging", "onepan.weights.nf4")
    unwanted += ("common.run.preview", "common.config_file", "onepan.images")
    assert "common.run.run" in loaded and [name for name in loaded if name.startswith(unwanted)] == []


def test_commands_without_a_model_start_without_torch():
    script = "import sys, data_tools.report, data_tools.sudoku; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "data_tools.sudoku" in loaded and not {"torch", "transformers"} & {*loaded}


def test_the_wheel_has_every_package():
    include = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]["find"]["include"]
    assert set(setuptools.find_packages(str(ROOT), include=include)) == {name.rpartition(".")[0] for name in FILES}
