"""--help: the required flags, then the program's own, and then the shared ones in groups."""

import ast
import enum
import inspect
import itertools
import shutil
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, get_args, get_origin, get_type_hints

from tyro.conf import Positional

from common.credentials import hidden
from common.flags import defaults_of, flag_fields, spelled

COLUMN = 30  # where a flag's text begins
EPILOG = "--no-NAME turns a switch off. --config FILE reads flags from YAML, or from a run's train_config.json."


def texts_of(config: type) -> dict[str, str]:
    """Map each field that this class itself documents to the string that follows it."""
    with suppress(OSError, TypeError):  # a class from a notebook has no source
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(config))).body
        return {
            ast.unparse(field.target): " ".join(str(text.value.value).split())
            for field, text in itertools.pairwise(definition.body)  # type: ignore[attr-defined]
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr) and isinstance(text.value, ast.Constant)
        }
    return {}


def _placeholder(kind: Any) -> str:
    """Describe the values of a type, such as INT, {a,b} or STR ..."""
    inner = [one for one in get_args(kind) if one is not type(None)]
    if get_origin(kind) is Literal or isinstance(kind, enum.EnumType):
        return "{" + ",".join(map(str, inner or kind.__members__)) + "}"
    if not inner:
        return "" if kind is bool else getattr(kind, "__name__", "value").upper()
    parts = list(map(_placeholder, inner))
    if get_origin(kind) is list:
        return f"{parts[0]} ..."
    return (" " if get_origin(kind) is tuple else "|").join(parts)


def _entry(start: str, words: list[str]) -> str:
    """Lay out a flag and its text in two columns. A long flag gets a line of its own."""
    indent, width = " " * COLUMN, min(shutil.get_terminal_size().columns, 120)
    text = textwrap.fill(
        " ".join(words), width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
    return f"{start.rstrip()}\n{text}" if len(start) >= COLUMN else start + text[len(start) :]


def text(config: type, program: str, aliases: Mapping[str, str]) -> str:
    """Write the help. A shared flag is listed under the first sentence of the class that documents it."""
    texts, defaults = {one: texts_of(one) for one in config.__mro__}, hidden(defaults_of(config))
    kinds, annotated = get_type_hints(config), get_type_hints(config, include_extras=True)
    own = f"Flags of {program}"
    titles = {one: own if one.__module__ == config.__module__ else str(one.__doc__).split(".")[0] for one in texts}
    groups: dict[str, list[str]] = {title: [] for title in ("Required", *titles.values())}
    for name in (field.name for field in flag_fields(config)):
        home = next((one for one in texts if name in texts[one]), config)
        words = [texts[home].get(name, ""), *(f"Also --{old}." for old, new in aliases.items() if new == name)]
        default = defaults.get(name)
        if default is not False and default not in (None, "", []):
            words.append(f"(default: {' '.join(map(str, default)) if isinstance(default, list) else default})")
        is_positional = Positional in get_args(annotated[name])
        start = f"  {name.upper()}" if is_positional else f"  {spelled(name)} {_placeholder(kinds[name])}"
        groups[titles[home] if name in defaults else "Required"].append(_entry(start, words))
    sections = [f"{title}:\n" + "\n".join(entries) for title, entries in groups.items() if entries]
    return "\n\n".join([inspect.getdoc(inspect.getmodule(config)) or program, *sections, EPILOG])
