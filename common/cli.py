"""The command line: flags in, and one short message out when something is wrong."""

import copy
import dataclasses
import os
import re
import shlex
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar, get_origin

import tyro

from common import credentials
from common.console import printable, say
from common.flags import Flags, RunFlags, as_words, spelled
from common.stored_run import inherited
from onepan import errors
from onepan.errors import UserError, require

C = TypeVar("C")
ADAPTER_RATE = 10  # times a recipe's default learning rate
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False, "on": True, "off": False}
_typed: list[str] = []  # the program and its flags, as last parsed
given: dict[str, object] = {}  # and what they came to


def _normalised(arguments: Sequence[str], config: type, aliases: Mapping[str, str]) -> list[str]:
    """The words as tyro takes them, with our own flag names."""
    types = {field.name: field.type for field in dataclasses.fields(config)}
    switches = {name for name, kind in types.items() if kind is bool}
    optional = {name for name, kind in types.items() if kind == bool | None}
    tuples = {name for name, kind in types.items() if get_origin(kind) is tuple}
    words: list[str] = []
    name = ""
    for word in arguments:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name = aliases.get(name.replace("-", "_"), name.replace("-", "_"))
            if name.removeprefix("no_") in optional and not equals:  # on, off, or left to the model
                words.append(f"--{name.removeprefix('no_')}={not name.startswith('no_')}")
                continue
            if name in optional and value.lower() in _TRUTH:
                value = str(_TRUTH[value.lower()])
            words.append(f"--{name}{equals}{value}" if name not in switches else f"--{name}")
            if not (equals and name in switches):
                continue
            word = value
        if name in switches:  # published scripts write `--use_lora True`
            require(word.lower() in _TRUTH, f"{spelled(name)} takes no value, or true or false; got {word!r}")
            words[-1] = f"--{name}" if _TRUTH[word.lower()] else f"--no_{name}"
        elif name in tuples:  # and `--betas "(0.9, 0.95)"`
            words += re.findall(r"[^\s,()\[\]]+", word)
        else:
            words.append(word)
    return words


def _without_credentials(arguments: Sequence[str]) -> list[str]:
    shown, name = [], ""
    for word in arguments:
        flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        name = flag[2:].replace("-", "_") or name
        shown.append(flag + equals + credentials.hidden(value, name))
    return shown


def _has_adapter(cfg: Flags) -> bool:
    from transformers.utils import find_adapter_config_file

    with suppress(OSError, ValueError):  # loading the model will say what is wrong with its name
        return bool(cfg.lora_r or find_adapter_config_file(cfg.model, cache_dir=cfg.cache_dir))
    return False


def _parse_run(config: Any, words: list[str], fill: Callable[..., Any]) -> Any:
    """The flags of a recipe, whose defaults depend on the run in --out, and on whether it trains an adapter."""
    typed = {word[2:].partition("=")[0] for word in words if word.startswith("--")}
    typed |= {name.removeprefix("no_") for name in typed}
    cfg = None
    with suppress(UserError, SystemExit):  # the stored flags may make the command whole
        cfg = fill(words, console_outputs=False)
    stored = inherited(config, words, typed, cfg)
    if stored:
        added = [word for name, value in stored.items() for word in as_words(name, value)]
        _typed.extend(_without_credentials(added))
        say(f"from the run in --out: {shlex.join(added)}")
        return fill([*_normalised(added, config, {}), *words])
    cfg = cfg or fill(words)
    if stored is None and "lr" not in typed and isinstance(cfg, Flags) and not config.lora_r and _has_adapter(cfg):
        cfg.lr = float(f"{ADAPTER_RATE * cfg.lr:.12g}")
    return cfg


def parse(config: type[C], argv: Sequence[str] | None = None, aliases: Mapping[str, str] | None = None) -> C:
    """Fill a dataclass from flags. `aliases` maps a published script's flag names to ours, with underscores."""
    aliases = aliases or {}
    module = sys.modules[config.__module__]
    program = Path(getattr(module, "__file__", None) or sys.argv[0])
    shipped = program.parent.name in ("recipes", "data_tools")
    arguments = list(sys.argv[1:] if argv is None else argv)
    _typed[:] = ["/".join(program.parts[-1 - shipped :]), *_without_credentials(arguments)]
    names = [field.name for field in dataclasses.fields(config)]  # type: ignore[arg-type]
    if "config" not in names and any(word.startswith("--config") for word in arguments):
        from common.config_file import expanded

        arguments = expanded(arguments, config, aliases)
        _without_credentials(arguments)
    description = (module.__doc__ or "") + "\n--config FILE reads flags from YAML, or from a run's train_config.json."
    if aliases:
        description += "\nAlso accepted: " + ", ".join(f"--{old} ({spelled(new)})" for old, new in aliases.items())

    def fill(words: list[str], console_outputs: bool = os.environ.get("RANK", "0") == "0") -> C:
        return tyro.cli(config, args=words, description=description, console_outputs=console_outputs)

    words = _normalised(arguments, config, aliases)
    cfg = _parse_run(config, words, fill) if issubclass(config, RunFlags) else fill(words)
    credentials.hidden(vars(cfg))  # a default may come from the environment
    given.clear()
    given.update(copy.deepcopy(vars(cfg)))
    return cfg


def command(shown: Callable[[str], str] = str) -> str:
    """This program's command line, quoted for a shell and without credentials. `shown` may change each argument."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    each = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    nodes = ["--nnodes", str(ranks // each)] * (ranks > each)
    launcher = ["torchrun", *nodes, "--nproc-per-node", str(each)] if ranks > 1 else ["python"]
    return shlex.join([*launcher, *_typed[:1], *map(shown, _typed[1:])])


def _report(error: BaseException, short: object) -> None:
    errors.keep_traceback(error)
    notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
    print(printable(f"{notes}\nonepan: error: {short}\n"), file=sys.stderr, flush=True)


def _memory_advice(config: type) -> str:
    names = ("micro_tokens", "sample_batch", "cache_gib", "max_new_tokens")
    sizes = [spelled(name) for name in names if hasattr(config, name)]
    advice = f"lower {' or '.join(sizes)}"
    if hasattr(config, "engine"):
        advice += ", add --gradient-checkpointing, shard with --engine fsdp or zero3, add --offload, or use --lora-r"
    elif hasattr(config, "sample_sharded"):
        advice += ", or spread the model over several GPUs with torchrun and --sample-sharded"
    return advice


def tool(main: Callable[[], object]) -> None:
    """Run a program of one process."""
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        short = errors.explained(error)
        if short is None:
            raise
        _report(error, short)
        sys.exit(getattr(short, "exit_code", 1))


def launch(main: Callable[[C], object], config: type[C], aliases: Mapping[str, str] | None = None) -> NoReturn:
    """Parse the flags and run `main` on every rank. The first rank to fail says why, and the others leave quietly."""
    from common.world import Heartbeat, join  # torch is slow to import, and the plain tools do without it

    tool(join)
    world = join()
    code, heartbeat = 0, None
    try:
        cfg = parse(config, aliases=aliases)
        if world.size > 1:
            minutes = getattr(cfg, "rank_timeout", RunFlags.rank_timeout)
            heartbeat = Heartbeat(world.store, world.rank, world.size, minutes)
        main(cfg)
    except KeyboardInterrupt:
        sys.exit(130)
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            code = stop.code or 0
        else:  # sys.exit("why")
            code = 1
            if world.is_first_to_fail():
                print(printable(str(stop.code)), file=sys.stderr, flush=True)
        world.wait_to_leave()  # the launcher kills all ranks when one exits, and another may still be printing
    except Exception as error:
        is_first = world.is_first_to_fail()
        short = errors.explained(error, _memory_advice(config))
        if short is None:
            trace = "".join(traceback.format_exception(error))
            if credentials.redacted(trace) == trace:
                raise
            sys.exit(printable(trace))  # Python's own handler, and wandb's, would print the credential
        code = getattr(short, "exit_code", 1)
        if is_first:
            _report(error, short)
        if world.size > 1:
            time.sleep(0.5)
    if heartbeat:
        heartbeat.end()
    if code == 0:
        world.close()
    sys.exit(code)
