"""One condition on one column: what it means and how it is written."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from qpnet.errors import UserError, require

Operator = Literal["<", "<=", ">", ">=", "IN", "OUT", "is", "is not", "is missing", "is present"]
Column: TypeAlias = np.ndarray | pd.Categorical  # Float64 with NaN for gaps, or categories named by text.
Columns = Mapping[str, Column]

_COMPARISONS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
_PLAIN_NAME = re.compile(r"\w[\w.–\-/%+]*( [\w.–\-/%+]+)*")
_KEYWORD = re.compile(r"\b(IF|THEN|ELSE|AND|IN|OUT|OTHERWISE|is|missing)\b")


@dataclass(frozen=True)
class Condition:
    column: str
    operator: Operator
    constants: tuple[Any, ...] = ()
    """One or two numbers, or the categories of `is` and `is not`. IN and OUT both leave out the two ends."""
    missing: bool | None = None
    """Whether a gap meets the condition. None, where training had no gap, reads as False and is not printed."""
    span: float | None = None
    """The column's training range, by which the `paper` recipe scales margins."""

    def __str__(self) -> str:
        gap = {None: "", True: " or missing", False: " and not missing"}[self.missing]
        return " ".join(filter(None, (quoted(self.column), self.operator, self._written_constants()))) + gap

    def _written_constants(self) -> str:
        if self.operator in ("is", "is not"):
            names = ", ".join(json.dumps(name, ensure_ascii=False) for name in self.constants)
            return names if len(self.constants) == 1 else f"one of {names}"
        numbers = ", ".join(map(written, self.constants))
        return f"({numbers})" if len(self.constants) == 2 else numbers

    @property
    def thresholds(self) -> int:
        return 2 if self.operator in ("IN", "OUT") else 1

    def holds(self, values: Column) -> np.ndarray:
        gaps = pd.isna(values)
        if self.operator in ("is missing", "is present"):
            return gaps == (self.operator == "is missing")
        if isinstance(values, pd.Categorical):
            met = values.isin(self.constants) == (self.operator == "is")
        elif self.operator == "IN":
            met = (values > self.constants[0]) & (values < self.constants[1])
        elif self.operator == "OUT":
            met = (values < self.constants[0]) | (values > self.constants[1])
        else:
            met = _COMPARISONS[self.operator](values, self.constants[0])
        return np.where(gaps, bool(self.missing), met)

    def margin(self, values: Column) -> np.ndarray:
        """The distance to the nearest constant as a share of the span, positive when the condition holds."""
        if isinstance(values, pd.Categorical):
            distance = np.full(len(values), 0.5)
        else:
            distance = np.abs(values[:, None] - np.array(self.constants)).min(1) / self.span
        return np.where(pd.isna(values), -1.0, np.where(self.holds(values), distance, -distance))


def quoted(name: str) -> str:
    """A column or class name, in quotes if it could be mistaken for a part of the rule."""
    plain = _PLAIN_NAME.fullmatch(name) and not _KEYWORD.search(name)
    return name if plain else json.dumps(name, ensure_ascii=False)


def written(number: float) -> str:
    """The shortest text that reads back as exactly this number."""
    text = repr(float(number) + 0.0).removesuffix(".0")
    return np.format_float_scientific(number, trim="-") if text.endswith("0" * 7) else text


def read_columns(table: pd.DataFrame, categorical: Mapping[str, bool]) -> dict[str, Column]:
    """The named columns, each as categories or as numbers."""
    table = table.rename(columns=str)
    absent = [name for name in categorical if name not in table.columns]
    require(not absent, f"The table lacks {_listed(absent)}, which the rules read. Use the column names of training.")
    repeated = [name for name in table.columns[table.columns.duplicated()] if name in categorical]
    require(not repeated, f"The table has more than one column named {_listed(repeated)}. Rename or remove the copy.")
    return {name: (_categories if kind else _numbers)(table[name]) for name, kind in categorical.items()}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def _categories(column: pd.Series) -> pd.Categorical:
    codes, values = pd.factorize(column.astype(object))
    # A column of codes turns from 3 into 3.0 as soon as it has a gap, and is still the same category.
    names = [str(int(value)) if isinstance(value, float) and value.is_integer() else str(value) for value in values]
    known = pd.Categorical(names)
    return pd.Categorical.from_codes(np.append(known.codes, np.int64(-1))[codes], known.categories)


def _numbers(column: pd.Series) -> np.ndarray:
    if not pd.api.types.is_numeric_dtype(column):
        numbers = pd.to_numeric(column.astype(object), errors="coerce")
        if len(text := np.flatnonzero(numbers.isna() & column.notna())):
            raise UserError(
                f"Column {column.name!r} must hold numbers, but row {text[0] + 1} has {column.iloc[text[0]]!r}. "
                "Correct the cell, or empty it if the value is unknown."
            )
        column = numbers
    return column.to_numpy(np.float64, na_value=np.nan)
