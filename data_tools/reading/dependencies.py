"""A digest of all that a function's results depend on, so that a change to it never meets its old results.

It follows the user's own code through closures, globals, classes and modules, and notices the files that it names.
Libraries and onepan count by name and version.
"""

import dis
import hashlib
import inspect
import os
import pickle
import sys
import sysconfig
from functools import cache, cached_property
from importlib import metadata, util
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from transformers import PreTrainedTokenizerBase

from common.flags import Bounded
from data_tools.reading.chat import Encoder

_ROOT = Path(__file__).parents[2]
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib"))


@cache
def _installation() -> list[object]:
    code = [
        path.read_bytes() for part in ("common", "data_tools/reading") for path in sorted((_ROOT / part).rglob("*.py"))
    ]
    return [code, sys.version, *map(metadata.version, ("transformers", "tokenizers", "jinja2", "pyarrow", "numpy"))]


def _is_users(module: object) -> bool:
    """Of a module's name."""
    if not isinstance(module, str) or module.partition(".")[0] in ("common", "data_tools", *sys.stdlib_module_names):
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""  # a notebook has none
    return module.startswith("recipes.") or not file.startswith(_LIBRARIES)


def _names(code: CodeType) -> set[str]:
    """The globals and attributes that it may look up."""
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}.union(*inner)


def _imports(code: CodeType) -> list[Path]:
    """The files of the modules that a function imports by itself."""
    names = [step.argval.partition(".")[0] for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]
    specs = [util.find_spec(name) for name in names if name]
    folders = [Path(folder) for spec in specs if spec for folder in spec.submodule_search_locations or ()]
    inside = [
        path for folder in folders if not str(folder).startswith(_LIBRARIES) for path in sorted(folder.rglob("*.py"))
    ]
    return [Path(spec.origin) for spec in specs if spec and spec.origin] + inside


def _tokenizer(tokenizer: PreTrainedTokenizerBase) -> object:
    tokenizer.backend_tokenizer.no_truncation()  # these two are left over from its last call
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, str(tokenizer.special_tokens_map)


class _Digester(pickle.Pickler):
    """Pickles into a hash, and nothing is ever unpickled. `persistent_id` says what stands for an object."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        super().__init__(SimpleNamespace(write=self.hash.update))
        self.fast = True  # or two equal strings would differ from one string twice
        self._seen: dict[int, tuple[int, object]] = {}
        self._names: set[str] = set()
        self._namespaces: list[ModuleType | Bounded] = []  # of which only a part counts, once all names are known

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, str | Path):
            is_file = len(str(value)) < 1000 and "." in str(value) and os.path.isfile(value)
            return f"{value} {os.path.getsize(value)} {os.path.getmtime(value)}" if is_file else None
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, CodeType):
            self._names |= _names(value)
            return value.co_code, value.co_consts, value.co_names, value.co_exceptiontable, _imports(value)
        if isinstance(value, FunctionType | type | ModuleType | Bounded | Encoder | PreTrainedTokenizerBase):
            if id(value) in self._seen:
                return self._seen[id(value)][0]
            self._seen[id(value)] = len(self._seen), value
            return [self._contents(value)]
        if callable(value) and hasattr(value, "__wrapped__"):
            return [value.__wrapped__]
        return None

    def _contents(self, value: Any) -> object:
        if isinstance(value, Encoder):
            return type(value), value.settings()
        if isinstance(value, PreTrainedTokenizerBase):
            return _tokenizer(value)
        if isinstance(value, Bounded) or (isinstance(value, ModuleType) and _is_users(value.__name__)):
            self._namespaces.append(value)
            return None
        if isinstance(value, ModuleType):
            return value.__name__, str(getattr(value, "__version__", ""))
        if isinstance(value, FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            if not _is_users(value.__module__):
                return value.__module__, value.__qualname__, cells
            used = {name: value.__globals__[name] for name in sorted(_names(value.__code__) & value.__globals__.keys())}
            return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used
        if not _is_users(value.__module__):
            return value.__module__, value.__qualname__
        return value.__bases__, [_member(name, member) for name, member in vars(value).items()]

    def dump_namespaces(self) -> None:
        """Only what the code names counts, so that --lr or --out changes nothing. That may name still more."""
        done: set[tuple[int, str]] = set()
        while todo := [
            (number, name)
            for number, namespace in enumerate(self._namespaces)
            for name in sorted(self._names.intersection(dir(namespace)))
            if (number, name) not in done
        ]:
            done.update(todo)
            for number, name in todo:
                self.dump(_member(name, inspect.getattr_static(self._namespaces[number], name, None)))


def _member(name: str, member: Any) -> object:
    """Of a class, a module or a Config, without what Python has put there."""
    if isinstance(member, staticmethod | classmethod):
        return name, member.__func__
    if isinstance(member, property):
        return name, member.fget
    if isinstance(member, cached_property):
        return name, member.func
    is_own = isinstance(member, FunctionType) or not name.startswith(("__", "_abc"))
    return (name, member) if is_own else None


def digest(function: object) -> str | None:
    """None if it depends on something that cannot be looked into, such as an open file or a connection."""
    digester = _Digester()
    try:
        digester.dump([_installation(), function])
        digester.dump_namespaces()
    except Exception:  # pickle passes on whatever an object raises
        return None
    return digester.hash.hexdigest()
