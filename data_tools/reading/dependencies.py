"""A digest of all that a function's results depend on, so that a change to it never meets its old results.

It follows the user's own code through closures, globals, classes and modules. Libraries and onepan count by name and
version.
"""

import dis
import hashlib
import inspect
import os
import pickle
import re
import sys
import sysconfig
from functools import cache, cached_property
from importlib import import_module, metadata
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from transformers import PreTrainedTokenizerBase

from common.errors import first_line
from common.flags import Bounded
from data_tools.reading.chat import Encoder

_ROOT = Path(__file__).parents[2]
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib"))
# Code that uses one of these names gets something from outside the process.
_OUTSIDE = re.compile(
    r"open|read_\w+|load(txt|_\w+)?|from_?(file|pretrained)|[ir]?glob|iterdir|listdir|exists|environ|getenv|now|today"
    r"|urlopen|requests|subprocess"
)
_BY_COMPUTED_NAME = {"getattr", "vars", "asdict", "astuple", "__dict__", "format"}  # these can reach any flag


class Opaque(Exception):
    """There is no telling what the function depends on, for this reason."""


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


def _imports(code: CodeType) -> list[ModuleType]:
    """The modules that a function imports by itself."""
    return [import_module(step.argval) for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]


def _tokenizer(tokenizer: PreTrainedTokenizerBase) -> object:
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()  # these two are left over from its last call
    backend.no_padding()
    names = ("chat_template", "special_tokens_map", "model_max_length", "padding_side", "truncation_side")
    return backend.to_str(), [str(getattr(tokenizer, name)) for name in names]


class _Digester(pickle.Pickler):
    """Pickles into a hash, and nothing is ever unpickled. `persistent_id` says what stands for an object."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        super().__init__(SimpleNamespace(write=self.hash.update))
        self.fast = True  # or two equal strings would differ from one string twice
        self._seen: dict[int, tuple[int, object]] = {}
        self.names: set[str] = set()
        self._namespaces: list[ModuleType | Bounded] = []  # of which only a part counts, once all names are known

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, CodeType):
            if outside := next(filter(_OUTSIDE.fullmatch, value.co_names), None):
                raise Opaque(f"{value.co_name} uses `{outside}`")
            self.names |= _names(value)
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
            return value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), cells, used
        if not _is_users(value.__module__):
            return value.__module__, value.__qualname__
        return value.__bases__, [_member(name, member) for name, member in vars(value).items()]

    def dump_namespaces(self) -> None:
        """Only what the code names counts, so that --lr or --out changes nothing. That may name still more."""
        done: set[tuple[int, str]] = set()

        def counted(namespace: ModuleType | Bounded) -> set[str]:
            names = self.names.intersection(dir(namespace))
            if isinstance(namespace, Bounded) and self.names & _BY_COMPUTED_NAME:
                names |= vars(namespace).keys() - {"dry_run"}
            return names

        while todo := [
            (number, name)
            for number, namespace in enumerate(self._namespaces)
            for name in sorted(counted(namespace))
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


def digest(function: object, paths: object) -> str:
    """`paths` count only if the code looks at where a row stands."""
    digester = _Digester()
    try:
        digester.dump([_installation(), function])
        digester.dump_namespaces()
        digester.dump(paths if "where" in digester.names else None)
    except Opaque:
        raise
    except Exception as error:  # pickle passes on whatever an object raises
        raise Opaque(first_line(error)) from None
    return digester.hash.hexdigest()
