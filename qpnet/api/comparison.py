"""`compare`: finished runs side by side, with tests of their differences."""

import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qpnet.api.models import PathLike
from qpnet.assess.significance import compare_pairs
from qpnet.data.record import outline
from qpnet.data.splits import link
from qpnet.data.words import folded
from qpnet.errors import require
from qpnet.runs.folder import RunFolder


class Outcomes(NamedTuple):
    """A run's test items, sorted by content so that two runs line up however their files were named or listed."""

    items: np.ndarray
    right: np.ndarray
    patients: np.ndarray
    images: np.ndarray  # "" for a table, whose equal rows are separate items.


def outcomes(folder: RunFolder) -> Outcomes:
    called, dataset = np.array(folder.read("answers.json")["test"]), outline(folder.data)
    rows, classes = dataset.rows("test"), np.array([folded(name) for name in dataset.classes])
    items = np.char.add(dataset.digests[rows], classes[dataset.labels[rows]])
    images = np.full(len(rows), "") if folder.data["features"] else dataset.digests[rows]
    order = np.argsort(items, kind="stable")
    return Outcomes(items[order], (called == dataset.labels[rows])[order], dataset.patients[rows][order], images[order])


def tests_between(results: dict[str, Outcomes], pairs: Sequence[tuple[str, str]]) -> list[dict[str, Any]]:
    (first, reference), *others = results.items()
    for name, other in others:
        require(
            np.array_equal(reference.items, other.items),
            f"{first} and {name} were not tested on the same items ({len(reference.items):,} and {len(other.items):,}, "
            f"with {np.isin(other.items, reference.items).sum():,} in common), so their scores cannot be compared. "
            "Train both on the same data with the same --seed or split column, or use `qpnet study`.",
        )
    groups = link(reference.images, *(result.patients for result in results.values()))
    return compare_pairs({name: result.right for name, result in results.items()}, pairs, groups)


def row_of(folder: RunFolder) -> dict[str, Any]:
    scores = folder.read("scores.json")
    row = {
        name: scores.get(name) for name in ("model", "recipe", "backbone", "n", "accuracy", "mcc", "auroc", "synthetic")
    }
    return row | {"accuracy_interval": scores["intervals"]["accuracy"]}


def compare(runs: Sequence[PathLike]) -> dict[str, Any]:
    """Tests every pair of the runs, which must share their test items."""
    folders = {os.fspath(run): RunFolder.open(run) for run in runs}
    require(len(folders) >= 2, "Give at least two different runs to compare.")
    tests = tests_between(
        {name: outcomes(folder) for name, folder in folders.items()}, list(itertools.combinations(folders, 2))
    )
    return {"rows": [{"run": name} | row_of(folder) for name, folder in folders.items()], "tests": tests}
