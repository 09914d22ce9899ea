"""Sends imports of what has moved since a release to _compat.py. A program that asks for none never loads that file."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType

PACKAGES = ("common", "data_tools", "recipes")


def _missing(module: ModuleType, name: str) -> object:
    is_submodule = "__path__" in vars(module) and not name.startswith("_") and find_spec(f"{module.__name__}.{name}")
    if name.startswith("_") or is_submodule:
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
    return import_module("common._compat").attribute(module.__name__, name)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module).setdefault("__getattr__", partial(_missing, module))


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.rpartition(".")[0] not in PACKAGES or name == "common._compat":
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None:
            return import_module("common._compat").spec(name)
        if type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.loader.path)
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
