"""The right answers that a row states."""

import datetime
import re
from decimal import Decimal
from typing import Any

from data_tools.rows.row import Row
from data_tools.sets.answers import final

COLUMNS = ["ground_truth", "answer", "final_answer", "expected_answer", "solution", "completion", "output"]
COLUMNS += ["response", "target"]

_DECIMAL_COMMA = re.compile(r"[-+]?(?:\d+|\d{1,3}(?:\.\d{3})+),\d+")  # 12,5 or 1.234,5
_SENTENCE = re.compile(r"(?:[a-z]{2,} ){3}")
_WHOLE_NUMBER = re.compile(r"-?\d+\.0+")  # other zeros stay: 3.10 may be a version


def _number(text: str) -> list[str]:
    shortest = text.rstrip("0").rstrip(".") if "." in text else text
    return [shortest, text]


def _spellings(value: Any, row: Row) -> list[str]:
    """List the ways to write what a cell of the row holds, the plainest first."""
    if isinstance(value, list | tuple):
        return [text for item in value for text in _spellings(item, row)]
    if isinstance(value, bool):
        return [str(value), str(value).lower()]
    if isinstance(value, int | float | Decimal):
        number = Decimal(str(value))
        return [] if number.is_nan() else _number(format(number, "f"))  # a table's gap is NaN
    if isinstance(value, datetime.date | datetime.time):
        return [str(value).removesuffix(" 00:00:00")]  # tables store a day as its midnight
    text = final(value) if isinstance(value, str) else ""
    if row.origin == "semicolon csv" and _DECIMAL_COMMA.fullmatch(text):
        row.note("with a decimal comma in the answer (12,5 is read as 12.5)")
        spellings = _number(text.replace(".", "").replace(",", "."))
        looks_like_thousands = re.search(r",\d{3}$", text)  # as written, 1,500 would let 1500 pass
        return spellings if looks_like_thousands else [*spellings, text]
    if _WHOLE_NUMBER.fullmatch(text):
        return _number(text)
    return [text] if text else []


def accepted(row: Row) -> list[str]:
    """Return the answers in the first column that has any."""
    for name in ["reward_model", *COLUMNS]:
        cell = row.peek(name)
        if name == "reward_model":
            cell = cell.get("ground_truth") if isinstance(cell, dict) else None
        if spellings := _spellings(cell, row):
            row.value.get(name)  # only this column counts as used
            if _SENTENCE.search(spellings[0]) and not re.search(r"\\boxed|answer is", spellings[0]):
                row.note("with an answer in a sentence, which `math` and `exact` want word for word")
            return list(dict.fromkeys(spellings))
    return []
