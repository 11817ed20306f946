"""Every score of a model on one split: by item, by patient and by any column."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qpnet.assess.intervals import intervals, proportion_interval
from qpnet.data.dataset import Dataset
from qpnet.data.words import folded, listed
from qpnet.errors import require
from qpnet.scores import summary

MOST_GROUPS = 1000


def score(dataset: Dataset, rows: np.ndarray, probabilities: np.ndarray, by: Sequence[str] = ()) -> dict[str, Any]:
    truth, groups, patients = dataset.labels[rows].astype(np.int64), dataset.groups[rows], dataset.patients[rows]
    result = summary(truth, probabilities.argmax(1), probabilities, dataset.classes)
    result["intervals"] = intervals(truth, probabilities, groups, dataset.classes)
    result["intervals"]["by"] = "patient" if (patients != "").any() else dataset.noun
    if (patients != "").any():
        result["patients"] = _by_patient(dataset, rows, probabilities)
    columns = {folded(name): name for name in dataset.columns}
    for name in by:
        require(
            folded(name) in columns,
            f"--by {name}: the data has no such column. It has: {listed(dataset.columns) or 'none'}.",
        )
    wanted = [columns[folded(name)] for name in by or ["source"] if folded(name) in columns]
    if wanted := [name for name in wanted if by or len(set(dataset.columns[name][rows])) <= MOST_GROUPS]:
        result["by"] = {name: _by_column(dataset, rows, probabilities, name) for name in wanted}
    return result


def _by_patient(dataset: Dataset, rows: np.ndarray, probabilities: np.ndarray) -> dict[str, Any]:
    """A patient's answer is the mean of their probabilities. One with items of two classes counts once for each."""
    patients = np.unique(dataset.patients[rows], return_inverse=True)[1]
    patients = np.where(dataset.patients[rows] == "", len(rows) + np.arange(len(rows)), patients)
    cases, members = np.unique(patients * len(dataset.classes) + dataset.labels[rows], return_inverse=True)
    means = np.stack([np.bincount(members, column) for column in probabilities.T], 1) / np.bincount(members)[:, None]
    return summary(cases % len(dataset.classes), means.argmax(1), means, dataset.classes)


def _by_column(dataset: Dataset, rows: np.ndarray, probabilities: np.ndarray, name: str) -> dict[str, Any]:
    values, members = np.unique(dataset.columns[name][rows].astype(str), return_inverse=True)
    require(
        len(values) <= MOST_GROUPS, f"--by {name} has {len(values):,} different values; the limit is {MOST_GROUPS:,}."
    )
    parts = {}
    for number, value in enumerate(values.tolist()):
        items = members == number
        truth, called = dataset.labels[rows[items]], probabilities[items].argmax(1)
        parts[value] = summary(truth, called, probabilities[items], dataset.classes)
        parts[value]["accuracy_interval"] = proportion_interval(truth == called, dataset.groups[rows[items]])
    return parts
