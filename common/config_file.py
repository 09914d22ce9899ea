"""--config FILE: flags from YAML, or from a run's train_config.json."""

import argparse
import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, get_origin

import yaml

from common.credentials import HIDDEN
from common.flags import as_words, flag_fields, spelled
from common.stored_run import flags_of
from onepan.errors import UserError, first_line, require


def _value(node: yaml.Node) -> Any:
    """Convert a YAML node, leaving scalars as text for their flags to parse. YAML would turn the name 1.10 into 1.1."""
    if isinstance(node, yaml.SequenceNode):
        return [_value(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):  # for a flag that takes JSON
        return json.dumps(yaml.SafeLoader("").construct_document(node), default=str)
    return None if node.tag.endswith(":null") else node.value


def _settings(path: Path) -> list[tuple[str, Any]]:
    if path.suffix.lower() == ".json":
        found = json.loads(path.read_bytes())
        require(isinstance(found, dict), f"--config {path} must map flags to values")
        if "fingerprints" in found:
            found = flags_of(found)
        return [(name, json.dumps(value) if isinstance(value, dict) else value) for name, value in found.items()]
    root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    require(root is None or isinstance(root, yaml.MappingNode), f"--config {path} must map flags to values")
    return [(str(key.value), _value(value)) for key, value in root.value] if root else []


def _words(
    path: Path, defaults: Mapping[str, object], aliases: Mapping[str, str], lists: Collection[str], typed: Sequence[str]
) -> list[str]:
    """Turn the file into arguments. `defaults` has every flag, and `lists` names those that take several values."""
    try:
        settings = _settings(path)
    except (OSError, ValueError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or first_line(error)
        raise UserError(f"--config {path}{f', line {mark.line + 1}' if mark else ''}: {cause}") from None
    found: dict[str, list[str]] = {}
    for key, value in settings:
        name = key.lstrip("-").replace("-", "_")
        name = aliases.get(name, name)
        require(name in defaults, f"--config {path}: this program has no flag {key!r}")
        require(name not in found, f"--config {path} sets {key!r} twice")
        if HIDDEN in str(value):
            is_typed = any(word.partition("=")[0].replace("_", "-") == spelled(name) for word in typed)
            require(is_typed, f"--config {path} does not store the credential in {spelled(name)}; type that flag")
        elif value is None:
            require(defaults[name] is None or name in lists, f"--config {path} gives {key!r} no value")
            found[name] = [f"--{name}"] * (name in lists)
        else:
            is_list = isinstance(value, list)
            require(name in lists or not is_list, f"--config {path}: {key!r} takes one value, not a list")
            found[name] = as_words(name, [value] if name in lists and not is_list else value)
    return [word for some in found.values() for word in some]


def expanded(argv: Sequence[str], config: type, aliases: Mapping[str, str]) -> list[str]:
    """Replace each --config FILE with the flags in it. They go first, so that typed flags override them."""
    fields = flag_fields(config)
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    finder.add_argument("--config", action="append", type=Path, default=[])
    try:
        found, others = finder.parse_known_args(argv)
    except argparse.ArgumentError:
        raise UserError("--config needs a file") from None
    defaults = {field.name: field.default for field in fields}
    lists = [field.name for field in fields if get_origin(field.type) in (list, tuple)]
    from_files = [word for path in found.config for word in _words(path, defaults, aliases, lists, others)]
    positional = list(itertools.takewhile(lambda word: not word.startswith("--"), others))
    return [*positional, *from_files, *others[len(positional) :]]
