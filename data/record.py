"""A data set as plain JSON, from which a run gets exactly its own split back.

Each list has one entry for each item. `splits` has one letter: t(rain), v(alidation), e (test) or d(ropped). A list
that would say nothing is left out.
"""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from qpnet.data.dataset import SPLIT_TYPE, Dataset, Listing, texts
from qpnet.data.decoded import unreadable_error
from qpnet.data.images import ImageRef
from qpnet.data.loading import assemble
from qpnet.data.settings import DataSettings
from qpnet.data.sources import Trained, read
from qpnet.data.splits import link
from qpnet.data.words import counted, listed
from qpnet.errors import UserError, require

if TYPE_CHECKING:
    import pandas as pd

LETTERS = {"train": "t", "validation": "v", "test": "e", "dropped": "d"}
_ADVICE = "Put the data back as it was, or name the data to score, as in `qpnet evaluate RUN DATA`."


def record(dataset: Dataset) -> dict[str, Any]:
    refs, table = dataset.refs or [], dataset.table
    optional = {
        "patients": dataset.patients.tolist(),
        "boxes": [ref.box and list(ref.box) for ref in refs],
        "masks": [ref.mask for ref in refs],
    }
    stored = {
        "origin": dataset.origin,
        "classes": list(dataset.classes),
        "notes": list(dataset.notes),
        "skipped": dict(dataset.skipped),
        "features": [] if table is None else list(table.columns),
        "categories": {}
        if table is None
        else {n: list(c.cat.categories) for n, c in table.items() if c.dtype == "category"},
        "labels": dataset.labels.tolist(),
        "splits": "".join(LETTERS[split] for split in dataset.splits.tolist()),
        "digests": dataset.digests.tolist(),
        "columns": {name: column.tolist() for name, column in dataset.columns.items()},
    }
    if table is None:
        stored["names"] = dataset.names.tolist()
    else:
        stored["rows"] = [int(name.removeprefix("row ")) for name in dataset.names.tolist()]
    return stored | {name: values for name, values in optional.items() if any(values)}


def outline(record: dict[str, Any]) -> Dataset:
    """The recorded names, labels, splits, patients, digests and columns, without pixels or table. Reads no file."""
    splits = {letter: split for split, letter in LETTERS.items()}
    names = np.array(record.get("names") or [f"row {row}" for row in record["rows"]])
    patients, digests = np.array(record.get("patients") or [""] * len(names)), np.array(record["digests"])
    return Dataset(
        origin=record["origin"],
        classes=tuple(record["classes"]),
        names=names,
        labels=np.array(record["labels"], np.int32),
        splits=np.array([splits[letter] for letter in record["splits"]], SPLIT_TYPE),
        patients=patients,
        digests=digests,
        groups=link(patients, digests),
        key="",
        columns={name: texts(column) for name, column in record["columns"].items()},
        notes=tuple(record["notes"]),
        skipped=record["skipped"],
    )


def restore(record: dict[str, Any], settings: DataSettings, *, size: int) -> Dataset:
    """The recorded data set. Files added to its folder since then are no part of it."""
    saved = outline(record)
    listing = Listing(
        labels=texts(saved.classes)[saved.labels],
        splits=saved.splits,
        patients=saved.patients.astype(object),
        columns=saved.columns,
        classes=saved.classes,
    )
    if record["features"]:
        listing = replace(listing, table=_rows(record, settings))
    elif saved.synthetic or saved.origin.startswith("tfds:") or saved.origin.lower().endswith(".npz"):
        listing = _with_contained_images(listing, saved, settings)
    else:
        listing = replace(listing, refs=_files(record))
    dataset = assemble(listing, saved.origin, replace(settings, skip_unreadable=True), size)
    if dataset.skipped:
        raise unreadable_error([f"{path}: {cause}" for path, cause in dataset.skipped.items()], _ADVICE)
    # The demo is drawn anew on each machine, where rounding can move a pixel by one level.
    if not saved.synthetic and (changed := dataset.digests != saved.digests).any():
        count = counted(changed.sum(), dataset.noun)
        raise UserError(
            f"{count} of {saved.origin} changed since the run: {listed(saved.names[changed], 3)}. {_ADVICE}"
        )
    return replace(dataset, patients=saved.patients, notes=saved.notes, skipped=saved.skipped)


def _files(record: dict[str, Any]) -> list[ImageRef]:
    names = record["names"]
    _require_none_gone([name for name in names if not os.path.exists(name)], record["origin"])
    boxes, masks = (record.get(key) or [None] * len(names) for key in ("boxes", "masks"))
    return [ImageRef(name, box and tuple(box), mask) for name, box, mask in zip(names, boxes, masks, strict=True)]


def _with_contained_images(listing: Listing, saved: Dataset, settings: DataSettings) -> Listing:
    _require_origin(saved.origin)
    current = read(saved.origin, settings)
    key = os.path.basename if saved.synthetic else str  # The demo lies in the cache, wherever that is now.
    refs = {key(ref.path): ref for ref in current.refs or []}
    _require_none_gone([name for name in saved.names.tolist() if key(name) not in refs], saved.origin)
    return replace(listing, refs=[refs[key(name)] for name in saved.names.tolist()], identity=current.identity)


def _rows(record: dict[str, Any], settings: DataSettings) -> "pd.DataFrame":
    origin = record["origin"]
    _require_origin(origin)
    table = read(origin, settings, Trained(record["features"], record["categories"])).table
    assert table is not None
    positions = table.index.get_indexer(record["rows"])
    _require_none_gone([f"row {record['rows'][item]}" for item in np.flatnonzero(positions < 0)], origin)
    return table if len(positions) == len(table) else table.iloc[positions]


def _require_origin(origin: str) -> None:
    require(not os.path.isabs(origin) or os.path.exists(origin), f"The run's data, {origin}, is gone. {_ADVICE}")


def _require_none_gone(gone: list[str], origin: str) -> None:
    require(not gone, f"{len(gone):,} of the run's items are gone from {origin}: {listed(gone, 3)}. {_ADVICE}")
