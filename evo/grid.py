"""Each column cut into a few ordered bins, and the bit masks "bin < edge" on which lists are searched.

Bin 0 holds the gaps, so edge 0 has no row below it, edge 1 the gaps, and a column's last edge every row.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from qpnet.evo.blocks import BLOCK, Blocks, round_up
from qpnet.evo.conditions import Column, Condition, Operator
from qpnet.evo.decimals import between, shortest
from qpnet.scores import Array

EDGES = 64
CUTS = EDGES - 3
ROWS_PER_BIN, FEWEST_CUTS = 40, 15  # On a small table, finer thresholds mostly fit noise.
WORDS = BLOCK // 32


class Masks(NamedTuple):
    """A set of rows is [WORDS, Q] of uint32. V is the number of columns, rounded up to share compilations."""

    below: Array  # [V, EDGES, WORDS, Q]
    across: Array  # [V, WORDS, Q, EDGES], the same bits, for counting at all edges at once.
    last: Array  # [V], each column's last edge.
    columns: Array  # How many of the V are real.
    blocks: Blocks

    @property
    def present(self) -> Array:
        return self.below[0, -1]


@dataclass(frozen=True)
class Grid:
    name: str
    steps: tuple
    """Rising thresholds that no training value equals; or categories, with None for all the rare and unseen ones."""
    categorical: bool
    gaps: bool

    @classmethod
    def of(cls, name: str, values: Column, labels: np.ndarray) -> "Grid":
        known = ~pd.isna(values)
        if isinstance(values, pd.Categorical):
            return cls(name, _ordered_categories(values[known], labels[known]), True, not known.all())
        finite = np.isfinite(values)
        return cls(name, _thresholds(values[finite], labels[finite]), False, not known.all())

    @property
    def last(self) -> int:
        return len(self.steps) + (1 if self.categorical else 2)

    def bins(self, values: Column) -> np.ndarray:
        if isinstance(values, pd.Categorical):
            place = {name: bin for bin, name in enumerate(self.steps, 1)}
            return np.array([*(place.get(name, place[None]) for name in values.categories), 0])[values.codes]
        return np.where(np.isnan(values), 0, 1 + np.searchsorted(self.steps, values))

    def condition(self, low: int, high: int, inside: bool) -> Condition | bool:
        """The words for "the bin is in low .. high − 1", or outside it; a bool if every row gets the same answer."""
        missing = (low == 0) == inside if self.gaps else None
        chosen = [(low <= bin < high) == inside for bin in range(1, self.last)]
        if len(set(chosen)) == 1:
            if missing in (None, chosen[0]):
                return chosen[0]
            return Condition(self.name, "is missing" if missing else "is present")
        if self.categorical:
            negated = chosen[self.steps.index(None)]
            names = sorted(name for name, met in zip(self.steps, chosen, strict=True) if met != negated)
            return Condition(self.name, "is not" if negated else "is", tuple(names), missing)
        constants = tuple(step for step, a, b in zip(self.steps, chosen, chosen[1:], strict=False) if a != b)
        operators: list[list[Operator]] = [[">", "<"], ["IN", "OUT"]]
        return Condition(self.name, operators[len(constants) - 1][chosen[0]], constants, missing)


def _thresholds(values: np.ndarray, labels: np.ndarray) -> tuple[float, ...]:
    """Near quantiles of a mix in which the classes weigh alike, so that a rare class gets thresholds too."""
    distinct, place = np.unique(values, return_inverse=True)
    most = int(np.clip(len(values) // ROWS_PER_BIN, FEWEST_CUTS, CUTS))
    if len(distinct) <= most + 1:
        cuts = [between(low, high) for low, high in pairwise(distinct)]
    else:
        mass = np.bincount(place, 1 / np.bincount(labels)[labels])
        # A value that many rows share would otherwise use up several quantiles.
        mass = np.cumsum(np.minimum(mass, mass.sum() / most))
        windows = (np.arange(1, most + 1)[:, None] + [-0.3, 0.3]) / (most + 1) * mass[-1]
        cuts = [_cut(distinct, first, last) for first, last in np.searchsorted(mass, windows)]
    return tuple(np.setdiff1d(cuts, distinct).tolist())


def _cut(distinct: np.ndarray, first: int, last: int) -> float:
    """A short threshold among these of the sorted values, which equals none of them."""
    cut = shortest(distinct[first], distinct[last])
    above = max(int(np.searchsorted(distinct, cut)), 1)
    return between(distinct[above - 1], distinct[above]) if cut in distinct[above - 1 : above + 1] else cut


def _ordered_categories(values: pd.Categorical, labels: np.ndarray) -> tuple[str | None, ...]:
    """Categories that favour the same classes side by side. Ones seen once, such as ids, say nothing of new rows."""
    counts = np.zeros((len(values.categories), labels.max(initial=0) + 1))
    np.add.at(counts, (values.codes, labels), 1)
    ranked = np.argsort(-counts.sum(1), kind="stable")[:CUTS]
    common = ranked[counts[ranked].sum(1) > 1]
    totals = counts.sum(0)
    counts = np.vstack([counts[common], totals - counts[common].sum(0)])
    lift = counts / np.maximum(totals, 1) + 1 / max(len(labels), 1)
    names = [*values.categories[common], None]
    return tuple(names[i] for i in np.argsort(lift @ np.arange(len(totals)) / lift.sum(1), kind="stable"))


def pack(grids: list[Grid], columns: list[Column], rows: np.ndarray, blocks: Blocks) -> Masks:
    below = np.zeros((round_up(len(grids), 64), EDGES, WORDS, len(rows)), np.uint32)
    last = np.ones(len(below), np.int32)
    for index, (grid, values) in enumerate(zip(grids, columns, strict=True)):
        bins = np.where(rows < 0, EDGES, grid.bins(values[rows.ravel()]).reshape(rows.shape)).astype(np.uint8)
        bits = np.packbits(bins < np.arange(EDGES, dtype=np.uint8)[:, None, None], axis=-1)
        below[index], last[index] = bits.view(np.uint32).swapaxes(1, 2), grid.last
    return Masks(below, np.ascontiguousarray(np.moveaxis(below, 1, -1)), last, np.int32(len(grids)), blocks)
