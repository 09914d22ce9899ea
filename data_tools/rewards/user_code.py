"""The user's own rewards, tools and environments: loading FILE.py:NAME, and reporting what fails in it."""

import asyncio
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from common.errors import UserCodeError, first_line, require

LOOP = "user code"  # async rewards and tools share one event loop, and so can share a client
_PLUMBING = (str(Path(__file__).parent.parent), str(Path(asyncio.__file__).parent), "<frozen importlib")


def raised(what: str, error: BaseException, details: str = "") -> UserCodeError:
    """The traceback and the details travel with the message to the rank that prints."""
    problem = f"raised {type(error).__name__}: {first_line(error)}"
    if isinstance(error, SystemExit):
        problem = f"called exit({'' if error.code is None else repr(error.code)})"
    failure = UserCodeError(f"{what} {problem}")
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_PLUMBING):
        frames = frames.tb_next
    failure.add_note("".join(traceback.format_exception(type(error), error, frames)) + details)
    return failure


def _module(file: Path) -> ModuleType:
    """As `import` would give it from the file's folder: run once, and able to import its neighbours."""
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == str(file):
            return module
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # at the end, so that a neighbour hides nothing that is installed
    importlib.invalidate_caches()
    name = file.stem
    if "." in name or name in sys.modules or getattr(importlib.util.find_spec(name), "origin", None) != str(file):
        name = f"onepan_user_{len(sys.modules)}"  # its own name is taken
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def load(spec: str, flag: str, expected: str, kind: str = "function") -> Any:
    """What FILE.py:NAME names. `expected` lists what the flag takes."""
    file, _, name = spec.rpartition(":")
    require(file.endswith(".py"), f"{flag} {spec}: expected {expected}")
    require(Path(file).is_file(), f"{flag} {spec}: there is no file {file}")
    try:
        module = _module(Path(file).resolve())
    except (Exception, SystemExit) as error:
        raise raised(f"{flag} {spec}: the file", error) from None
    require(callable(getattr(module, name, None)), f"{flag} {spec}: the file has no {kind} {name}")
    return getattr(module, name)
