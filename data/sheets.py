"""Writing CSV files in which text stays text."""

import csv
import os
import re
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path

from qpnet.errors import UserError

# Text that a spreadsheet would run as a formula, or such text behind apostrophes of its own. Signed numbers are safe.
_FORMULA = re.compile(r"'*(?![+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\Z)(\s*[=+\-@]|[\t\r])")


def escape(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def write_csv(path: str | Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Writes the file whole or not at all."""
    path = Path(path)
    partial = path.parent / f".{secrets.token_hex(8)}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "x", encoding="utf-8", errors="backslashreplace", newline="") as file:
                writer = csv.writer(file)
                writer.writerow(map(escape, header))
                writer.writerows([escape(str(c)) if isinstance(c, str | Path) else c for c in row] for row in rows)
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}.") from error
