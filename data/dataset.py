"""A data set as its files describe it, and as it is after reading and splitting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from qpnet.data.images import ImageRef

if TYPE_CHECKING:
    import pandas as pd

SPLITS = "train", "validation", "test"
SPLIT_TYPE = "U10"


@dataclass(frozen=True, kw_only=True, eq=False)
class Listing:
    """What a reader finds: per item, text that is "" where the data says nothing. It has `refs` or a `table`."""

    labels: np.ndarray
    splits: np.ndarray
    patients: np.ndarray
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    refs: Sequence[ImageRef] | None = None
    table: "pd.DataFrame | None" = None  # Indexed by the rows' numbers in the file.
    classes: tuple[str, ...] = ()  # Their order, if the data gives one.
    identity: str = ""  # For images that are no files of their own: changes whenever they do.
    notes: tuple[str, ...] = ()

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=self.notes + notes)

    def only(self, keep: np.ndarray) -> Self:
        if keep.all():
            return self
        return replace(
            self,
            labels=self.labels[keep],
            splits=self.splits[keep],
            patients=self.patients[keep],
            columns={name: column[keep] for name, column in self.columns.items()},
            refs=None if self.refs is None else [self.refs[row] for row in np.flatnonzero(keep).tolist()],
            table=None if self.table is None else self.table[keep],
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Dataset:
    """Every array has one entry for each of the N items, in an order that does not depend on the seed."""

    origin: str  # An absolute path, "demo" or "tfds:NAME".
    classes: tuple[str, ...]
    names: np.ndarray  # An image's path, or "row 12".
    labels: np.ndarray  # int32, into `classes`.
    splits: np.ndarray  # One of SPLITS, or "dropped".
    patients: np.ndarray  # "" where unknown.
    digests: np.ndarray  # Of the decoded content.
    groups: np.ndarray  # int32: items linked by a patient or an image, which never straddle a split.
    key: str  # Identifies the pixels, the masks and their order.
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # The source and other columns, as text.
    refs: Sequence[ImageRef] | None = None
    pixels: np.ndarray | None = None  # uint8 [N, S, S, 1 or 3], mapped from the cache.
    masks: np.ndarray | None = None  # bool [N, S, S]; all True for an image without one.
    facts: dict[str, np.ndarray] = field(default_factory=dict)  # width, height, format, mode, blank, has_mask.
    table: "pd.DataFrame | None" = None  # Floats with NaN for gaps, and categoricals.
    notes: tuple[str, ...] = ()
    skipped: Mapping[str, str] = field(default_factory=dict)  # Unreadable files, with the cause.

    @property
    def synthetic(self) -> bool:
        return self.origin == "demo"

    @property
    def noun(self) -> str:
        return "image" if self.table is None else "row"

    def rows(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.splits == split)

    def __len__(self) -> int:
        return len(self.labels)


def texts(values: Sequence[str]) -> np.ndarray:
    """As objects: in a fixed-width array, one long cell would widen them all."""
    return np.array(values, dtype=object)


def blanks(count: int) -> np.ndarray:
    return np.full(count, "", dtype=object)
