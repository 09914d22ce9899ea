"""One cell of a row as text, whatever type the file gave it."""

import datetime
import json
import os
import re
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from data_tools.rows.row import Row, is_blank
from data_tools.rows.text_files import decode_json

MEDIA = re.compile(r"(input_)?(image|img|audio|video)(s|_urls?|_paths?|_files?)?")
PICTURE_COLUMNS = ("images", "image")
PICTURE = "<image>"  # marks a picture's place in a message
_MEDIA_FILE = re.compile(
    r"data:|https?:|(s3|gs|hf|file|zip)://|\S{200}|\["
    r"|.*\.(jpe?g|jfif|picture|png|gif|webp|avif|hei[cf]|bmp|tiff?|p[bgp]m|wav|mp[34]|flac|ogg|avi|webm)\s*$",
    re.I,
)
_PLACE = re.compile(rf"""{PICTURE}|type["']: ?["']image["']""")
TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_OTHER_PARTS = ("thinking", "reasoning", "tool_call", "tool_use", "tool_result", "file", "input_file", "document")


def decoded(value: Any) -> Any:
    """Parse a cell that holds a list or object as JSON text. Return any other value unchanged."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError):
            found, end = decode_json(value.strip())
            return found if end == len(value.strip()) else value
    return value


def path_in(row: Row, text: str) -> str:
    """Make a cell's path absolute. A relative one starts at the row's file, and may be written as on Windows."""
    folder = Path(row.where.rpartition(", ")[0]).parent
    return os.path.abspath(folder / os.path.expanduser(text.strip().replace("\\", "/")))


def holds_media(row: Row, name: str) -> bool:
    """Tell whether a column such as `image` or `audio` holds that. It may just name a container."""
    value = decoded(row.peek(name))
    if is_blank(value):
        return False
    if isinstance(value, str):
        has_place = name in PICTURE_COLUMNS and _PLACE.search(str(row.value))
        return bool(_MEDIA_FILE.match(value) or has_place) or os.path.isfile(path_in(row, value))
    return isinstance(value, dict | list | bytes)


def pictures_of(row: Row) -> list[Any]:
    """Return a cell for each of the row's pictures."""
    names = [name for name in PICTURE_COLUMNS if row.peek(name) is not None and holds_media(row, name)]
    lists = [cells if isinstance(cells, list) else [cells] for cells in (decoded(row.value[name]) for name in names)]
    if lists and lists[0] != lists[-1]:
        raise row.error("has other pictures in `image` than in `images`; keep one of the columns")
    return lists[0] if lists else []


def _scalar_text(value: Any, row: Row) -> str:
    """Convert a type that only tables have, such as a decimal, a date or bytes, to text."""
    if isinstance(value, Decimal):
        digits = format(value, "f")
        return digits.rstrip("0").removesuffix(".") if "." in digits else digits  # the zeros are the column's
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and not value.tzinfo:
        return str(value.date())  # pandas has no type for a date alone
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    raise row.error(f"expected text, found {type(value).__name__}")


def json_ready(value: Any, row: Row) -> Any:
    """Convert the value to what a JSON file would have held."""
    if isinstance(value, dict):
        return {name: json_ready(inner, row) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(inner, row) for inner in value]
    if isinstance(value, float) and row.origin == "arrow" and value.is_integer() and abs(value) <= 2**53:
        return int(value)  # one gap, or one fraction, makes a whole column floats
    if isinstance(value, str | int | float | None):
        return value
    text = _scalar_text(value, row)
    return json.loads(text) if isinstance(value, Decimal) else text


def as_json(value: Any, row: Row) -> str:
    return row.check_text(json.dumps(json_ready(value, row), ensure_ascii=False))


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    kind = value.get("type")
    if isinstance(kind, str):
        return kind in TEXT_PARTS or kind in _OTHER_PARTS or bool(MEDIA.fullmatch(kind))
    names = [name for name, inner in value.items() if inner is not None]
    return bool(names) and all(name == "text" or MEDIA.fullmatch(name) for name in names)


def is_typed_text(value: Any) -> bool:
    listed = value if isinstance(value, list) else [value]
    return any(isinstance(part, dict) and part.get("type") in TEXT_PARTS for part in listed)


def parts_of(value: Any) -> list[Any]:
    """Return the parts of content such as [{"type": "text", "text": ...}], or [] for any other value."""
    listed = value if isinstance(value, list) else [value]
    return listed if any(map(_is_part, listed)) else []


def _part_text(part: Any, row: Row) -> str:
    if not isinstance(part, dict):
        return text_of(part, row)
    filled = {name: inner for name, inner in part.items() if inner is not None}
    kind = filled.pop("type", None) or next(filter(MEDIA.fullmatch, filled), "text")
    if kind == "image" and filled.keys() <= {"index", "text"} and pictures_of(row):
        return PICTURE
    if kind not in TEXT_PARTS:
        advice = 'a part holds text, or nothing but {"type": "image"} for a picture in the `images` column'
        raise row.error(f"has a part of type {kind!r}; {advice}")
    name = next((name for name in ("text", "value", "content") if name in filled), None)
    if name is None and filled:
        raise row.error(f"expected text, found a part with the keys {', '.join(filled)}")
    for other, inner in filled.items():
        if other != name and not is_blank(inner):
            row.note(f"with an unused key {other[:40]!r} beside a text")
    return text_of(filled[name], row) if name else ""


def text_of(value: Any, row: Row) -> str:
    """Convert a cell to text: a string, number, date, null, list of text parts, or object, which becomes JSON."""
    if isinstance(value, str):
        return row.check_text(value)
    if value is None or value != value:
        return ""
    if isinstance(value, dict) and "text" in value and "type" not in value:  # such as SQuAD's answers
        return _part_text(value, row)
    if parts := parts_of(value):
        if len(parts) > 1 and not is_typed_text(parts):
            row.note("with a list of texts, which are joined")
        return "".join(_part_text(part, row) for part in parts)
    if isinstance(value, list) and not any(isinstance(inner, dict) for inner in value):
        if len(value) > 1:
            raise row.error(f"expected text, found a list of {len(value)} values, starting with {str(value[0])[:40]!r}")
        return text_of(value[0], row) if value else ""
    if isinstance(value, dict | list):
        row.note("with an object in place of text, which is written as JSON")
    return as_json(value, row) if isinstance(value, dict | list | int | float) else _scalar_text(value, row)
