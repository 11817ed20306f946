"""A sheet of features: numbers with gaps, and categories."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from qpnet.data.cells import NUMBER, number
from qpnet.data.dataset import Listing
from qpnet.data.frames import Sheet, is_unnamed
from qpnet.data.roles import Roles, column, described
from qpnet.data.words import listed, natural, spellings
from qpnet.errors import UserError, require

MAX_CATEGORIES = 200
FOOTER_ROWS = 5
SUMMARY = re.compile(r"((grand )?totals?|sum|mean|average|median|sd):?", re.IGNORECASE)
ID_NAME = re.compile(
    r"(?i:(.*[ _.-])?id|index|idx|row|no\.|#|unnamed: \d+|(row|case|sample|record)[ _.-]?(id|no\.?|number))"
    r"|.*[a-z]I[dD]"
)


def read_table(sheet: Sheet, roles: Roles) -> Listing:
    features, left_out = {}, []
    for name in roles.rest:
        if sheet.cells[name].isna().all():
            left_out += [] if is_unnamed(name) else [f"{name!r} (empty)"]
        elif ID_NAME.fullmatch(name) or _counts_the_rows(sheet, name):
            left_out.append(f"{name!r} (an id)")
        elif name in sheet.numeric:
            features[name] = _numbers(sheet, name)
        elif len((values := _categories(sheet, name)).categories) > min(MAX_CATEGORIES, max(len(values) / 2, 10)):
            left_out.append(f"{name!r} ({len(values.categories):,} different texts)")
        else:
            features[name] = values
    notes = [f"Not used as features: {listed(left_out)}."] if left_out else []
    require(features, " ".join([f"{sheet.layout.path} has no column of features, and lists no images.", *notes]))
    if categorical := [repr(name) for name in features if name not in sheet.numeric]:
        notes.append(f"Read as categories: {listed(categorical)}.")
    table = pd.DataFrame(features, index=sheet.cells.index, copy=False)
    return _without_footer(replace(described(sheet, roles), table=table).noting(*notes), table)


def known_features(sheet: Sheet, names: Sequence[str], categories: Mapping[str, Sequence[str]] | None) -> pd.DataFrame:
    """The columns that a model was trained on, under its names for them and for their categories."""
    found = {name: column(sheet.layout, name, "", optional=True) for name in names}
    missing = listed(repr(name) for name, own in found.items() if own is None)
    require(not missing, f"{sheet.layout.path} lacks columns that the model was trained on: {missing}.")

    def values(name: str, own: str) -> np.ndarray | pd.Categorical:
        is_category = own not in sheet.numeric if categories is None else name in categories
        return _categories(sheet, own, (categories or {}).get(name, ())) if is_category else _numbers(sheet, own)

    columns = {name: values(name, own) for name, own in found.items() if own is not None}
    return pd.DataFrame(columns, index=sheet.cells.index, copy=False)


def row_hashes(table: pd.DataFrame) -> pd.Series:
    return pd.util.hash_pandas_object(table, index=False)


def row_digests(table: pd.DataFrame) -> np.ndarray:
    """Equal rows are ordinary, so a row's second copy has another digest than its first."""
    hashes = row_hashes(table)
    numbered = hashes.to_numpy() + hashes.groupby(hashes.to_numpy()).cumcount().to_numpy(np.uint64)
    return np.frombuffer(numbered.astype(">u8").tobytes().hex().encode(), "S16").astype("U16")


def _without_footer(listing: Listing, table: pd.DataFrame) -> Listing:
    """A total or a remark below the table would otherwise be a class of one row."""
    keep = np.ones(len(table), bool)
    for row in range(max(len(table) - FOOTER_ROWS, 0), len(table)):
        label = listing.labels[row]
        if label and (SUMMARY.fullmatch(label) or table.iloc[row].isna().all()):
            keep[row] = (listing.labels == label).sum() > 1
    if keep.all():
        return listing
    return listing.only(keep).noting(f"Left out as a footer: {listed(map(repr, listing.labels[~keep]))}.")


def _counts_the_rows(sheet: Sheet, name: str) -> bool:
    """A first column that goes up in ones, or an unnamed one of different whole numbers, as pandas and R write."""
    cells, layout = sheet.cells[name], sheet.layout
    if name != sheet.cells.columns[0] or cells.dtype.kind not in "iuf" or not cells.is_unique or (cells % 1).any():
        return False
    return (layout.has_header and is_unnamed(name)) or (len(cells) >= 20 and bool((np.diff(cells) == 1).all()))


def _numbers(sheet: Sheet, name: str) -> np.ndarray:
    cells = sheet.cells[name]
    if cells.dtype.kind in "iuf":
        values = cells.to_numpy(np.float64)
    else:
        codes, distinct = pd.factorize(cells)
        parsed = [number(cell, sheet.decimal) for cell in distinct]
        values = np.array([np.inf if value is None else value for value in parsed] + [np.nan])[codes]
    if (wrong := np.isinf(values)).any():
        row = int(wrong.argmax())
        cell = str(cells.iloc[row])
        advice = f"Correct it, empty it, or use --categorical or --ignore-columns {name!r}."
        if NUMBER.fullmatch(cell.strip()):
            advice = f"Write numbers with {sheet.decimal!r} as the only decimal mark, and no thousands marks or units."
        raise UserError(f"{sheet.where(row, name)}: {cell!r} is not a plain, finite number. {advice}")
    return values


def _categories(sheet: Sheet, name: str, known: Sequence[str] = ()) -> pd.Categorical:
    cells = sheet.text(name)
    spelling = spellings(cells, known)
    names = dict.fromkeys([*known, *sorted(set(spelling.values()) - {""}, key=natural)])
    codes = {name: code for code, name in enumerate(names)}
    return pd.Categorical.from_codes([codes.get(spelling[cell], -1) for cell in cells], list(names))
