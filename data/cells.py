"""What one cell of a spreadsheet means."""

import math
import re
from collections.abc import Iterable

_GAP_WORDS = "", "?", "na", "n/a", "n.a.", "nan", "null", "<na>", "#n/a", "\\n"
GAPS = frozenset(form for word in _GAP_WORDS for form in (word, word.upper(), word.title())) | {"NaN"}
# In a column of text these can be values, as "none" is of a column of symptoms.
_NUMBER_GAP_WORDS = "-", "--", "–", "—", ".", "none", "missing", "unknown", "nd", "#div/0!", "#value!", "#num!", "#ref!"
NUMBER_GAPS = GAPS | {form for word in _NUMBER_GAP_WORDS for form in (word, word.upper(), word.title())}

# Loosely, with any marks and a currency or percent sign: such a column is of numbers even if they cannot be read.
_NO_DATE = r"(?!\d+\.\d\d?\.\d+$)"
NUMBER = re.compile(_NO_DATE + r"[-+−(]?[$€£]?\s?[-+−]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s?[%$€£)]?")
_PLAIN = {mark: re.compile(rf"[-+]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?") for mark in ".,"}
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def is_gap(text: str) -> bool:
    return text.strip().lower() in GAPS


def decimal_mark(cells: Iterable[str]) -> str:
    """A comma if some number shows that it is: 1,5 does, but 1,500 could be a thousand and a half."""
    commas = (cell.replace("−", "-") for cell in cells if "," in cell)
    return "," if any(_PLAIN[","].fullmatch(cell) and not _THOUSANDS.fullmatch(cell) for cell in commas) else "."


def number(cell: object, decimal: str) -> float | None:
    """NaN for a gap, and None for anything that is not plainly a number."""
    if not isinstance(cell, str):
        return float(cell)  # type: ignore[arg-type]
    text = cell.strip().replace("−", "-")
    if text.lower() in NUMBER_GAPS:
        return math.nan
    return float(text.replace(",", ".")) if _PLAIN[decimal].fullmatch(text) else None
