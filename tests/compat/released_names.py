"""A package's public names and signatures, as lines of text. For a new release:

python tests/compat/released_names.py FOLDER_OF_THE_RELEASE > tests/compat/names.txt
"""

import ast
import importlib
import inspect
import sys
from pathlib import Path


def parameters(function):
    """Each parameter as text, without its annotation."""
    found = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in found]))


def defined(nodes):
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from ((n.id, node) for target in targets for n in ast.walk(target) if isinstance(n, ast.Name))


def describe(prefix, owner, nodes):
    for name, node in dict(defined(nodes)).items():
        is_public = not name.startswith("_") or name in ("__call__", "__getitem__", "__len__")
        if not is_public or not hasattr(owner, name):
            continue
        value = getattr(owner, name)
        if isinstance(node, ast.ClassDef):
            yield f"{prefix}{name}{'' if issubclass(value, BaseException) else parameters(value)}"
            yield from describe(f"{prefix}{name}.", value, node.body)
        elif isinstance(node, ast.FunctionDef) and callable(value):
            yield f"{prefix}{name}{parameters(value)}"
        else:
            yield f"{prefix}{name}"


if __name__ == "__main__":
    root = Path(sys.argv[1]).resolve()
    sys.path.insert(0, str(root))
    for package in ("common", "data_tools", "recipes"):
        for path in sorted((root / package).rglob("[a-z]*.py")):
            name = ".".join(path.relative_to(root).with_suffix("").parts)
            print(*describe(f"{name}:", importlib.import_module(name), ast.parse(path.read_text()).body), sep="\n")
