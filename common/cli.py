"""The command line: flags in, and one short message out when something is wrong."""

import dataclasses
import os
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar, get_origin

import tyro

from common.messages import Failure, printable, require

C = TypeVar("C")
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def parse(config: type[C], argv: Sequence[str] | None = None, aliases: Mapping[str, str] | None = None) -> C:
    """Fill a dataclass from flags. `aliases` maps a published script's flag names to ours, with underscores."""
    aliases = aliases or {}
    types = {field.name: field.type for field in dataclasses.fields(config)}  # type: ignore[arg-type]
    switches = {name for name, kind in types.items() if kind is bool}
    optional = {name for name, kind in types.items() if kind == bool | None}
    tuples = {name for name, kind in types.items() if get_origin(kind) is tuple}
    words: list[str] = []
    name = ""
    for word in sys.argv[1:] if argv is None else argv:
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
    description = sys.modules[config.__module__].__doc__ or ""
    if aliases:
        description += "\nAlso accepted: " + ", ".join(f"--{old} ({flag(new)})" for old, new in aliases.items())
    return tyro.cli(config, args=words, description=description, console_outputs=os.environ.get("RANK", "0") == "0")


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
        world.any(True)  # the launcher kills all ranks when one exits, so let the first finish printing
    except KeyboardInterrupt:
        code = 130
    except (Failure, OSError) as error:
        code = getattr(error, "exit_code", 1)
        if world.store.add("onepan/failed", 1) == 1:
            _report(error)
        time.sleep(0.5 * (world.size > 1))
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) and world.store.add("onepan/failed", 1) == 1:
            remedies = "lower --micro-tokens or --sample-batch, add --gradient-checkpointing, or shard with --engine"
            _report(Failure(f"the GPU is out of memory: {remedies}"))
        if world.store.add("onepan/failed", 0) == 0:
            raise
        code = 1  # a collective broke because another rank has already explained itself and left
    if code == 0:
        torch.distributed.destroy_process_group()
    sys.exit(code)
