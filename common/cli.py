"""From a command line to a Config."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, get_origin

import tyro

from common import credentials
from common.console import say
from common.flags import Bounded, CommandLine, Flags, RunFlags, as_words, flag_fields, settings_of, spelled
from common.stored_run import inherited
from onepan.errors import UserError, require

C = TypeVar("C")
ADAPTER_RATE = 10  # times a recipe's default learning rate
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False, "on": True, "off": False}


def _normalised(arguments: Sequence[str], config: type, aliases: Mapping[str, str]) -> list[str]:
    """Rewrite the arguments in the form that tyro takes, with aliases replaced by our own flag names."""
    types = {field.name: field.type for field in flag_fields(config)}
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
        elif name in optional and word.lower() in _TRUTH:
            words[-1] = f"--{name}={_TRUTH[word.lower()]}"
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


def _parse_run(config: Any, words: list[str], fill: Callable[..., Any]) -> tuple[Any, list[str]]:
    """Parse a recipe's flags; also return the arguments inherited from --out. An adapter has another default --lr."""
    typed = {word[2:].partition("=")[0] for word in words if word.startswith("--")}
    typed |= {name.removeprefix("no_") for name in typed}
    cfg = None
    with suppress(UserError, SystemExit):  # the stored flags may supply what the command lacks
        cfg = fill(words, console_outputs=False)
    stored = inherited(config, words, typed, cfg)
    if stored:
        added = [word for name, value in stored.items() for word in as_words(name, value)]
        say(f"from the run in --out: {shlex.join(added)}")
        return fill([*_normalised(added, config, {}), *words]), added
    cfg = cfg or fill(words)
    has_default_rate = stored is None and "lr" not in typed
    if has_default_rate and isinstance(cfg, Flags) and cfg.trains_model() and not config.lora_r and _has_adapter(cfg):
        cfg.lr = float(f"{ADAPTER_RATE * cfg.lr:.12g}")
    return cfg, []


def parse(config: type[C], argv: Sequence[str] | None = None, aliases: Mapping[str, str] | None = None) -> C:
    """Fill a dataclass from flags. `aliases` maps a published script's flag names to ours, with underscores."""
    aliases = aliases or {}
    module = sys.modules[config.__module__]
    program = Path(getattr(module, "__file__", None) or sys.argv[0])
    shipped = program.parent.name in ("recipes", "data_tools")
    arguments = list(sys.argv[1:] if argv is None else argv)
    shown = ["/".join(program.parts[-1 - shipped :]), *_without_credentials(arguments)]
    names = [field.name for field in flag_fields(config)]
    if "config" not in names and any(word.startswith("--config") for word in arguments):
        from common.config_file import expanded

        arguments = expanded(arguments, config, aliases)
        _without_credentials(arguments)
    if {"-h", "--help"}.intersection(arguments):
        from common import help

        say(help.text(config, shown[0], aliases))
        sys.exit(0)

    def fill(words: list[str], console_outputs: bool = os.environ.get("RANK", "0") == "0") -> C:
        return tyro.cli(config, args=words, console_outputs=console_outputs)

    words = _normalised(arguments, config, aliases)
    cfg, added = _parse_run(config, words, fill) if issubclass(config, RunFlags) else (fill(words), [])
    settings = credentials.hidden(settings_of(cfg))  # a default may come from the environment
    if isinstance(cfg, Bounded):
        cfg.command_line = CommandLine((*shown, *_without_credentials(added)), settings)
    return cfg
