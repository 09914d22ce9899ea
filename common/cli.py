"""The command line: flags in, and one short message out when something is wrong."""

import dataclasses
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar, get_origin

import tyro

from common.messages import Failure, first_line, printable, require

C = TypeVar("C")
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|std::bad_alloc|ALLOC_FAILED")
_LOST_RANK = re.compile(r"Connection (closed|reset) by|Broken pipe|remote process exited|ncclRemoteError")
_typed: list[str] = []  # the program and its flags, as last parsed


def parse(config: type[C], argv: Sequence[str] | None = None, aliases: Mapping[str, str] | None = None) -> C:
    """Fill a dataclass from flags. `aliases` maps a published script's flag names to ours, with underscores."""
    aliases = aliases or {}
    types = {field.name: field.type for field in dataclasses.fields(config)}  # type: ignore[arg-type]
    switches = {name for name, kind in types.items() if kind is bool}
    optional = {name for name, kind in types.items() if kind == bool | None}
    tuples = {name for name, kind in types.items() if get_origin(kind) is tuple}
    words: list[str] = []
    name = ""
    module = sys.modules[config.__module__]
    program = Path(getattr(module, "__file__", None) or sys.argv[0])
    shipped = program.parent.name in ("recipes", "data_tools")
    _typed[:] = ["/".join(program.parts[-1 - shipped :]), *(sys.argv[1:] if argv is None else argv)]
    for word in _typed[1:]:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name = aliases.get(name.replace("-", "_"), name.replace("-", "_"))
            if name.removeprefix("no_") in optional and not equals:  # on, off, or left to the model
                words.append(f"--{name.removeprefix('no_')}={not name.startswith('no_')}")
                continue
            words.append(f"--{name}{equals}{value}" if name not in switches else f"--{name}")
            if not (equals and name in switches):
                continue
            word = value
        if name in switches:  # published scripts write `--use_lora True`
            require(word.lower() in _TRUTH, f"{flag(name)} takes no value, or true or false; got {word!r}")
            words[-1] = f"--{name}" if _TRUTH[word.lower()] else f"--no_{name}"
        elif name in tuples:  # and `--betas "(0.9, 0.95)"`
            words += re.findall(r"[^\s,()\[\]]+", word)
        else:
            words.append(word)
    description = module.__doc__ or ""
    if aliases:
        description += "\nAlso accepted: " + ", ".join(f"--{old} ({flag(new)})" for old, new in aliases.items())
    return tyro.cli(config, args=words, description=description, console_outputs=os.environ.get("RANK", "0") == "0")


def command() -> str:
    """This program's command line, quoted for a shell."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    each = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    nodes = ["--nnodes", str(ranks // each)] * (ranks > each)
    return shlex.join([*(["torchrun", *nodes, "--nproc-per-node", str(each)] if ranks > 1 else ["python"]), *_typed])


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def at_least(config: object, low: float, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        require(value is None or low <= value < float("inf"), f"{flag(name)} must be at least {low}, not {value}")


def between(config: object, low: float, high: float, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        require(value is None or low <= value <= high, f"{flag(name)} must be from {low} to {high}, not {value}")


def _report(error: Exception) -> None:
    print(f"\nonepan: error: {printable(str(error))}\n", file=sys.stderr, flush=True)


def tool(main: Callable[[], Any]) -> None:
    """Run a program of one process."""
    try:
        main()
    except (Failure, OSError) as error:
        _report(error)
        sys.exit(getattr(error, "exit_code", 1))
    except KeyboardInterrupt:
        sys.exit(130)


def _explained(error: Exception, config: type) -> Exception | None:
    """A short form of an error that is no bug of ours, or None."""
    if isinstance(error, Failure | OSError):
        return error
    text = str(error) if isinstance(error, RuntimeError) else ""  # torch has no classes for most of these
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text):
        lower = [flag(name) for name in ("micro_tokens", "sample_batch", "max_new_tokens") if hasattr(config, name)]
        remedies = "add --gradient-checkpointing, shard with --engine fsdp or zero3, add --offload, or use --lora-r"
        more = f", {remedies}" if hasattr(config, "engine") else ""
        return Failure(f"out of memory: lower {' or '.join(lower)}{more}. ({first_line(error)[:120]})")
    if _LOST_RANK.search(text):
        return Failure(
            "another rank has died or cannot be reached; the same command resumes. If it was killed by signal 9, "
            "the machine may have run out of memory: lower --micro-tokens"
        )
    return None


def launch(main: Callable[[C], Any], config: type[C], aliases: Mapping[str, str] | None = None) -> NoReturn:
    """Run a program on every rank. Whichever rank fails first prints the message; the others leave quietly."""
    import torch  # slow to import, and the plain tools do without it

    from common.world import join

    tool(join)
    world = join()
    code = 0
    try:
        main(parse(config, aliases=aliases))
    except SystemExit as stop:
        code = int(stop.code or 0)
        with suppress(RuntimeError):
            world.any(True)  # the launcher kills all ranks when one exits, so let the first finish printing
    except KeyboardInterrupt:
        code = 130
    except Exception as error:
        is_first, cause = world.is_first_to_fail(), _explained(error, config)
        if cause is None:
            raise
        code = getattr(cause, "exit_code", 1)
        if is_first:
            _report(cause)
        time.sleep(0.5 * (world.size > 1))
    if code == 0:
        torch.distributed.destroy_process_group()
    sys.exit(code)
