"""Results as a Markdown table, which also reads well in a terminal."""

from collections.abc import Sequence
from typing import Any


def table(records: Sequence[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for record in records for name in record))
    cells = [[record.get(name, "") for name in names] for record in records]
    lines = [names, *([f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in line] for line in cells)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
