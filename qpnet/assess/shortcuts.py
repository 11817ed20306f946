"""How well the class can be told from something that should not tell it.

Each guess is cross-validated by patient on a sample of the non-test items, with every class weighing the same.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from qpnet.data.dataset import Dataset

FOLDS = 3
SAMPLE = 20_000
TABLE_CELLS = 1_000_000
FRAME_CELLS = 16  # Along each side; the frame is one cell deep.
# A cue counts if it goes this share of the way from chance to certainty, and is this many standard errors above chance.
MIN_GAIN, MIN_Z = 0.15, 3.5

# From the sample's training positions, their targets [N, C] and other positions, to class scores for those.
Learner = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class Guess(NamedTuple):
    balanced_accuracy: float
    chance: float
    z: float

    @property
    def beats_chance(self) -> bool:
        return self.z >= MIN_Z and self.balanced_accuracy - self.chance >= MIN_GAIN * (1 - self.chance)


def by_category(dataset: Dataset, values: np.ndarray) -> Guess:
    """Guesses the class in which an item's value is most common."""
    rows = _sample(dataset, SAMPLE)
    return _cross_validate(dataset, rows, _lookup(np.unique(values[rows], return_inverse=True)[1]))


def size_bins(facts: dict[str, np.ndarray]) -> np.ndarray:
    width, height = facts["width"], facts["height"]
    return _quantile_bins(width * height, 8) * 100 + _quantile_bins(width / height, 4)


def by_frame(dataset: Dataset, images: int) -> Guess:
    """Kernel ridge regression on the mean brightness of the 60 cells around the image's edge."""
    rows = _sample(dataset, images)
    cells = frame_cells(dataset, rows)
    cells = (cells - cells.mean(0)) / (cells.std(0) + 1)  # Less than a gray level of spread is not worth magnifying.
    products = cells @ cells.T / cells.shape[1]
    squares = products.diagonal()
    kernel = products + np.exp(-np.sqrt(np.maximum(squares + squares[:, None] - 2 * products, 0)))

    def ridge(train: np.ndarray, targets: np.ndarray, held: np.ndarray) -> np.ndarray:
        system = kernel[np.ix_(train, train)]
        system[np.diag_indices(len(train))] += 0.3 / targets.sum(1)  # Items of a rare class are fitted more closely.
        return kernel[np.ix_(held, train)] @ np.linalg.solve(system, (targets > 0).astype(np.float32))

    return _cross_validate(dataset, rows, ridge)


def frame_cells(dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    assert dataset.pixels is not None
    size = dataset.pixels.shape[1]
    depth, starts = max(size // FRAME_CELLS, 1), np.arange(FRAME_CELLS) * size // FRAME_CELLS
    pixels, widths = np.asarray(dataset.pixels), np.maximum(np.diff(starts, append=size), 1)
    turned = pixels.transpose(0, 2, 1, 3)
    strips = pixels[rows, :depth], pixels[rows, -depth:], turned[rows, :depth], turned[rows, -depth:]
    top, bottom, left, right = (np.add.reduceat(s.mean((1, 3), np.float32), starts, axis=1) / widths for s in strips)
    return np.hstack([top, bottom, left[:, 1:-1], right[:, 1:-1]], dtype=np.float32)


def by_threshold(dataset: Dataset) -> Iterator[tuple[str, Guess]]:
    """For each column of a table: guesses the class of the training row with the nearest value."""
    assert dataset.table is not None
    rows = _sample(dataset, max(min(SAMPLE, TABLE_CELLS // dataset.table.shape[1]), 100))
    for name, column in dataset.table.iloc[rows].items():
        values = column.cat.codes.to_numpy(float) if column.dtype == "category" else column.to_numpy()
        yield str(name), _cross_validate(dataset, rows, _nearest(np.nan_to_num(values, nan=-1e300)))


def _nearest(values: np.ndarray) -> Learner:
    def learner(train: np.ndarray, targets: np.ndarray, held: np.ndarray) -> np.ndarray:
        known = np.unique(values[train])
        return _lookup(np.searchsorted((known[1:] + known[:-1]) / 2, values))(train, targets, held)

    return learner


def _lookup(codes: np.ndarray) -> Learner:
    def learner(train: np.ndarray, targets: np.ndarray, held: np.ndarray) -> np.ndarray:
        votes = np.zeros((codes.max() + 1, targets.shape[1]), targets.dtype)
        np.add.at(votes, (codes[train], targets.argmax(1)), targets.max(1))
        return votes[codes[held]]

    return learner


def _quantile_bins(values: np.ndarray, bins: int) -> np.ndarray:
    """A value on an edge gets a bin of its own, since a very common size is often an edge."""
    edges = np.unique(np.quantile(values, np.linspace(0, 1, bins + 1)[1:-1], method="lower"))
    return np.searchsorted(edges, values, "left") + np.searchsorted(edges, values, "right")


def _sample(dataset: Dataset, most: int) -> np.ndarray:
    """Non-test items, as evenly from each class as their numbers allow."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(dataset.splits != "test"))
    rows = rows[np.argsort(dataset.labels[rows], kind="stable")]
    rank = np.arange(len(rows)) - np.searchsorted(dataset.labels[rows], dataset.labels[rows])
    return np.sort(rows[np.argsort(rank, kind="stable")[:most]])


def _cross_validate(dataset: Dataset, rows: np.ndarray, learner: Learner) -> Guess:
    classes, labels = np.unique(dataset.labels[rows], return_inverse=True)
    _, first, groups = np.unique(dataset.groups[rows], return_index=True, return_inverse=True)
    if len(classes) < 2 or len(first) < FOLDS:
        return Guess(0.0, 1.0, 0.0)
    # Groups are dealt out class by class, so that each fold has its share of each.
    fold = np.argsort(np.lexsort((np.random.default_rng(0).random(len(first)), labels[first])))[groups] % FOLDS
    right = np.zeros(len(rows), bool)
    for number in range(FOLDS):
        train, held = np.flatnonzero(fold != number), np.flatnonzero(fold == number)
        targets = np.eye(len(classes), dtype=np.float32)[labels[train]]
        targets *= len(train) / len(classes) / np.maximum(targets.sum(0), 1)
        right[held] = learner(train, targets, held).argmax(1) == labels[held]
    counts, chance = np.bincount(labels), 1 / len(classes)
    accuracy = float((np.bincount(labels, right) / counts).mean())
    # One patient's items of a class are right or wrong together, so they count as one trial of their joint weight.
    weights = np.bincount(groups * len(classes) + labels, chance / counts[labels])
    error = float(np.sqrt(chance * (1 - chance) * (weights**2).sum()))
    return Guess(accuracy, chance, (accuracy - chance) / error)
