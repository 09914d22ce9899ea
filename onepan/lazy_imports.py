"""A package's public names load when they are first used, so that a tool that needs no torch starts quickly."""

import ast
from collections.abc import Callable
from importlib import import_module
from pathlib import Path


def public_names(init_file: str) -> tuple[list[str], Callable[[str], object]]:
    """Build a package's `__all__` and `__getattr__` from the imports that it makes for type checkers."""
    (block, *_) = (node for node in ast.parse(Path(init_file).read_bytes()).body if isinstance(node, ast.If))
    imports = [node for node in block.body if isinstance(node, ast.ImportFrom)]
    modules = {alias.name: str(node.module) for node in imports for alias in node.names}

    def load(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {Path(init_file).parent.name!r} has no attribute {name!r}")
        return getattr(import_module(modules[name]), name)

    return list(modules), load
