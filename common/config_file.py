"""--config FILE: flags from YAML, or from a run's train_config.json."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, get_origin

import yaml

from common.credentials import HIDDEN
from common.flags import Given, as_words, flag_fields, spelled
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


def read(path: Path, config: type, aliases: Mapping[str, str], typed: Collection[str]) -> Given:
    try:
        settings = _settings(path)
    except (OSError, ValueError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or first_line(error)
        raise UserError(f"--config {path}{f', line {mark.line + 1}' if mark else ''}: {cause}") from None
    fields = {field.name: field for field in flag_fields(config)}
    found: Given = {}
    for key, value in settings:
        name = key.lstrip("-").replace("-", "_")
        name = aliases.get(name, name)
        require(name in fields, f"--config {path}: this program has no flag {key!r}")
        require(name not in found, f"--config {path} sets {key!r} twice")
        takes_several = get_origin(fields[name].type) in (list, tuple)
        if HIDDEN in str(value):
            require(name in typed, f"--config {path} does not store the credential in {spelled(name)}; type that flag")
        elif takes_several:
            found[name] = [] if value is None else as_words(value)
        elif value is None:
            require(fields[name].default is None, f"--config {path} gives {key!r} no value")
        else:
            require(not isinstance(value, list), f"--config {path}: {key!r} takes one value, not a list")
            found[name] = as_words(value)
    return found
