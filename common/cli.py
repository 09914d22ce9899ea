"""From a command line to a Config. Typed flags override those of --config, and both those of the run in --out."""

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import tyro
from tyro.conf import Positional

from common import credentials
from common.console import say
from common.flags import Bounded, CommandLine, Flags, Given, RunFlags, flag_fields, settings_of, spelled
from common.stored_run import inherited
from onepan.errors import UserError, require

C = TypeVar("C")
Group = tuple[str, list[str]]

_SWITCHES = (bool, bool | None)  # the second may also be left to the model
ADAPTER_RATE = 10  # times a recipe's default learning rate
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False, "on": True, "off": False}


def _grouped(arguments: Sequence[str], kinds: Mapping[str, Any], aliases: Mapping[str, str]) -> list[Group]:
    """Pair our own name for each flag with the words that follow it. The positional words come first."""
    switches = [name for name, kind in kinds.items() if kind in _SWITCHES]
    takes_positional = any(Positional in get_args(kind) for kind in kinds.values())
    groups: list[Group] = [("", [])]
    for word in arguments:
        name, words = groups[-1]
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name, words = name.replace("-", "_"), [value] if equals else []
            if name.startswith("no_") and name[3:] in switches and not equals:
                name, words = name[3:], ["false"]
            groups.append((aliases.get(name, name), words))
        elif takes_positional and name in switches and (words or word.lower() not in _TRUTH):
            groups[0][1].append(word)
        else:
            words.append(word)
    return groups


def _normalised(name: str, words: list[str], kind: Any) -> list[str]:
    """Give a value one spelling. Published scripts write `--use_lora True` and `--betas "(0.9, 0.95)"`."""
    said = " ".join(words).lower() if words else "true"
    if kind in _SWITCHES and said in _TRUTH:
        return [str(_TRUTH[said])]
    require(kind is not bool, f"{spelled(name)} takes no value, or true or false; got {' '.join(words)!r}")
    return re.findall(r"[^\s,()\[\]]+", " ".join(words)) if get_origin(kind) is tuple else words


def _given(arguments: Sequence[str], config: type, aliases: Mapping[str, str]) -> Given:
    """Collect the typed flags, and beneath them those of each --config file."""
    kinds = {field.name: field.type for field in flag_fields(config)}
    groups = _grouped(arguments, kinds, aliases)
    typed = dict(groups)
    from_files: Given = {}
    for words in [words for name, words in groups if name == "config" and name not in kinds]:
        from common import config_file

        require(words, "--config needs a file")
        from_files |= config_file.read(Path(words[0]), config, aliases, typed)
        typed[""].extend(words[1:])
        typed.pop("config", None)
    return {name: _normalised(name, words, kinds.get(name)) for name, words in (from_files | typed).items()}


def _spelled(name: str, words: list[str]) -> list[str]:
    if not name:
        return words
    return [f"{spelled(name)}={words[0]}"] if len(words) == 1 else [spelled(name), *words]


def _fill(config: type[C], given: Given, quietly: bool = False) -> C:
    switches, arguments = [field.name for field in flag_fields(config) if field.type is bool], []
    for name, words in sorted(given.items()):
        if name in switches:
            name, words = name if words == ["True"] else f"no_{name}", []
        arguments += _spelled(name, words)
    return tyro.cli(config, args=arguments, console_outputs=not quietly and os.environ.get("RANK", "0") == "0")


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


def _fill_run(config: Any, given: Given) -> tuple[Any, list[str]]:
    """Parse a recipe's flags; also return the arguments inherited from --out. An adapter has another default --lr."""
    cfg = None
    with suppress(UserError, SystemExit):  # the stored flags may supply what the command lacks
        cfg = _fill(config, given, quietly=True)
    if stored := inherited(config, given, cfg):
        added = [word for name, words in stored.items() for word in _spelled(name, words)]
        say(f"from the run in --out: {shlex.join(added)}")
        return _fill(config, stored | given), added
    cfg = cfg or _fill(config, given)
    has_default_rate = stored is None and "lr" not in given
    if has_default_rate and isinstance(cfg, Flags) and cfg.trains_model() and not config.lora_r and _has_adapter(cfg):
        cfg.lr = float(f"{ADAPTER_RATE * cfg.lr:.12g}")
    return cfg, []


def parse(config: type[C], argv: Sequence[str] | None = None, aliases: Mapping[str, str] | None = None) -> C:
    """Fill a dataclass from flags. `aliases` maps a published script's flag names to ours, with underscores."""
    path = Path(getattr(sys.modules[config.__module__], "__file__", None) or sys.argv[0])
    program = f"{path.parent.name}/{path.name}" if path.parent.name in ("recipes", "data_tools") else path.name
    arguments = list(sys.argv[1:] if argv is None else argv)
    if {"-h", "--help"}.intersection(arguments):
        from common import help

        say(help.text(config, program, aliases or {}))
        sys.exit(0)
    shown = [program, *_without_credentials(arguments)]
    given = _given(arguments, config, aliases or {})
    credentials.hidden(given)  # which remembers those from --config
    cfg, added = _fill_run(config, given) if issubclass(config, RunFlags) else (_fill(config, given), [])
    settings = credentials.hidden(settings_of(cfg))  # a default may come from the environment
    if isinstance(cfg, Bounded):
        cfg.command_line = CommandLine((*shown, *_without_credentials(added)), settings)
    return cfg
