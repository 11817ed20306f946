"""CSV and xlsx files as people save them: any separator, decimal commas, a title on top, empty rows."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO

import numpy as np
import pandas as pd

from qpnet.data.cells import GAPS, NUMBER, NUMBER_GAPS, decimal_mark, is_gap
from qpnet.data.files import EXTENSIONS
from qpnet.data.limits import MAX_COLUMNS, check_table
from qpnet.data.sheets import unescape
from qpnet.data.words import counted, folded, tidy
from qpnet.errors import UserError, require

SAMPLE_ROWS, SAMPLE_CHARACTERS = 1000, 4_000_000
TITLE_ROWS = 30
SEPARATORS = ";\t|,"  # A tie goes to the first: in a file of decimal commas, commas also split each row evenly.
# Before 3.1, pandas' default parser can miss the nearest float, which moves a value across a rule's threshold.
EXACT = {"float_precision": "round_trip"} if tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1) else {}


@dataclass(frozen=True)
class Layout:
    """What the first rows say about a file."""

    path: str
    workbook: bytes | None  # An xlsx sheet, rewritten as CSV.
    separator: str
    skip: int  # Rows above the data.
    has_header: bool
    sample: dict[str, list[str]]  # Each column's name, and its first cells that are no gaps.
    notes: tuple[str, ...]

    def numeric(self, name: str) -> bool:
        cells = [cell for cell in self.sample[name] if cell not in NUMBER_GAPS]
        return 2 * sum(bool(NUMBER.fullmatch(cell)) for cell in cells) > len(cells)


@dataclass(frozen=True)
class Sheet:
    layout: Layout
    cells: pd.DataFrame  # Indexed by row number, as a spreadsheet shows it. Gaps are NaN.
    numeric: Collection[str]
    decimal: str

    def text(self, name: str | None) -> np.ndarray:
        """A column as stripped text, "" for a gap; all gaps if there is no such column."""
        if name is None:
            return np.full(len(self.cells), "", object)
        codes, values = pd.factorize(self.cells[name])
        cleaned = ["" if is_gap(text) else unescape(text.strip()) for text in map(str, values)]
        return np.array([*cleaned, ""], object)[codes]

    def where(self, position: int, name: str) -> str:
        return f"{self.layout.path}, row {self.cells.index[position]}, column {name!r}"


def read_layout(path: str, no_header: bool, expected: Collection[str]) -> Layout:
    """`expected` holds names that only a header would hold."""
    with _reading(path):
        workbook, notes = _workbook_as_csv(path) if path.lower().endswith((".xlsx", ".xlsm")) else (None, [])
        with io.TextIOWrapper(_open(path, workbook), "utf-8-sig", newline="") as file:
            lines = list(islice(file.readlines(SAMPLE_CHARACTERS), SAMPLE_ROWS))
        require("\0" not in "".join(lines[:5]), f"{path} is not UTF-8 text. Save it as CSV UTF-8 or as xlsx.")
        separator = max(SEPARATORS, key=lambda candidate: _evenness(lines, candidate))
        rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]
    require(any(map(any, rows)), f"{path} is empty.")
    check_table(path, 0, max(map(len, rows)))
    top, has_header = _top_row(rows, {folded(name) for name in expected}, no_header)
    if titles := sum(map(any, rows[:top])):
        notes.append(f"Passed over {counted(titles, 'title row')} above row {top + 1}.")
    if not has_header and not no_header:
        notes.append(f"Row {top + 1} looks like data, so the table is read as having no header.")
    body = [row for row in rows[top + has_header :] if any(row)]
    require(body, f"{path} has a header and no rows.")
    names = _names(path, rows, top, has_header)
    sample = {name: [r[i] for r in body if i < len(r) and not is_gap(r[i])] for i, name in enumerate(names)}
    return Layout(path, workbook, separator, top + has_header, has_header, sample, tuple(notes))


def read_cells(layout: Layout, numeric: Collection[str]) -> Sheet:
    """All the rows. Columns are text, except that the `numeric` ones are numbers wherever they parse as such."""
    names = list(layout.sample)
    decimal = "." if layout.workbook else decimal_mark(cell for name in numeric for cell in layout.sample[name])
    with _reading(layout.path), _open(layout.path, layout.workbook) as file, warnings.catch_warnings():
        check_table(layout.path, sum(block.count(b"\n") for block in iter(lambda: file.read(2**22), b"")), len(names))
        file.seek(0)
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # A cell that is no number is named later.
        cells = pd.read_csv(
            file,
            encoding="utf-8-sig",
            sep=layout.separator,
            decimal=decimal,
            skiprows=layout.skip,
            header=None,
            names=names,
            dtype={name: object for name in names if name not in numeric},
            na_values={name: NUMBER_GAPS if name in numeric else GAPS for name in names},
            keep_default_na=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            **EXACT,
        )
    cells.index += layout.skip + 1
    filled = cells.notna().any(axis=1)
    return Sheet(layout, cells if filled.all() else cells[filled], numeric, decimal)


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as CSV UTF-8 or as xlsx.") from error
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    except (csv.Error, pd.errors.ParserError) as error:
        cause = str(error).rpartition("error: ")[2].strip()
        raise UserError(f"{path}: {cause}. Look there for a stray separator or an unclosed quote.") from error


def _open(path: str, workbook: bytes | None) -> IO[bytes]:
    return open(path, "rb") if workbook is None else io.BytesIO(workbook)


def _workbook_as_csv(path: str) -> tuple[bytes, list[str]]:
    """The first visible sheet that holds a table."""
    import openpyxl

    try:
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):  # About styles that it drops.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            for sheet in sheets:
                sheet.reset_dimensions()  # Some programs write wrong ones, which would cut the table short.
            tables = [s for s in sheets if any(sum(c is not None for c in r) > 1 for r in islice(s.values, TITLE_ROWS))]
            chosen, text = (tables or sheets)[0], io.StringIO()
            csv.writer(text).writerows(row[: MAX_COLUMNS + 1] for row in chosen.values)
    except OSError:
        raise
    except Exception as error:  # A damaged workbook raises errors of zip, XML and openpyxl alike.
        raise UserError(f"{path} is not an xlsx workbook that can be read ({error}). Save it again.") from error
    notes = [f"Read the sheet {chosen.title!r}, the first of {len(tables)} with a table."] if len(tables) > 1 else []
    return text.getvalue().encode(), notes


def _evenness(lines: list[str], separator: str) -> float:
    """The share of the rows that split into the usual number of cells, if that is more than one."""
    widths = Counter(len(row) for row in csv.reader(lines[:100], delimiter=separator, skipinitialspace=True) if row)
    width, count = max(widths.items(), key=lambda item: item[::-1], default=(0, 0))
    return count / widths.total() if width > 1 else -float(separator != ",")


def _top_row(rows: list[list[str]], expected: set[str], no_header: bool) -> tuple[int, bool]:
    """Where the table begins, and whether with a header."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = float(np.median([count for count in filled if count]))
    wide = [number for number, count in enumerate(filled) if count > usual / 2]
    for number in [] if no_header else wide[:TITLE_ROWS]:
        if expected & set(map(folded, rows[number])):
            return number, True
        is_data = _is_mostly_numbers(rows[number]) or any(cell.lower().endswith(EXTENSIONS) for cell in rows[number])
        if is_data and filled[number] >= usual:
            break
    width = Counter(len(rows[number]) for number in wide).most_common(1)[0][0]
    top = next(number for number in wide if len(rows[number]) >= min(width, usual))
    if no_header or not _is_header(rows[top], rows[top + 1 :]):
        # A first row with many gaps is still data.
        above = (n for n in range(top) if len(rows[n]) == width and filled[n] and _is_mostly_numbers(rows[n]))
        return next(above, top), False
    return top, True


def _is_mostly_numbers(row: list[str]) -> bool:
    return 2 * sum(bool(NUMBER.fullmatch(cell)) for cell in row) >= sum(map(bool, row))


def _is_header(row: list[str], below: list[list[str]]) -> bool:
    if row == [str(number) for number in range(len(row))] and len(row) > 2:  # As pandas names columns.
        return True
    columns = [{folded(r[i]) for r in below if i < len(r) and not is_gap(r[i])} for i in range(len(row))]
    words = [(folded(c), cells) for c, cells in zip(row, columns, strict=True) if c not in NUMBER_GAPS]
    words = [(word, cells) for word, cells in words if not NUMBER.fullmatch(word) and word not in cells]
    if any(cells and all(NUMBER.fullmatch(cell) or cell in NUMBER_GAPS for cell in cells) for _, cells in words):
        return True
    # Wavelengths or years, beside a name that its column of few values never repeats.
    steps = np.diff([int(cell) for cell in row if cell.isdecimal()])
    if len(steps) > 1 and len(set(steps)) == 1 and steps[0] > 0 and any(2 * len(c) < len(below) for _, c in words):
        return True
    return len(words) == sum(map(bool, row)) and not any(word.endswith(EXTENSIONS) for word, _ in words)


def _names(path: str, rows: list[list[str]], top: int, has_header: bool) -> list[str]:
    header = rows[top]
    for number, row in enumerate(rows[top:], top + 1):
        short = len(row) < len(header) and sum(map(bool, row)) > 1 and not has_header
        require(
            not any(row[len(header) :]) and not short,
            f"{path}: row {number} has {len(row)} cells and row {top + 1} has {len(header)}. "
            "Look for a missing cell, or for a separator inside a value that has no quotes.",
        )
    given = dict(enumerate(header if has_header else []))
    names = [unescape(tidy(given.get(i, ""))) or f"column {i + 1}" for i in range(max(map(len, rows[top:])))]
    name, count = Counter(names).most_common(1)[0]
    require(count == 1, f"{path}: {count} columns are called {name!r} in row {top + 1}. Give each its own name.")
    return names


def is_unnamed(name: str) -> bool:
    return bool(re.fullmatch(r"column \d+", name))
