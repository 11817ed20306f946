"""Training rows laid out in blocks of one class each, so that a confusion matrix is a sum of counts per block.

Q is the number of blocks and C of classes.
"""

from typing import NamedTuple

import numpy as np

from qpnet import scores
from qpnet.scores import Array

BLOCK = 128
MOST_ROWS = 50_000  # More rows than this no longer change which short rules are best.
MOST_CELLS = 20_000_000

FITNESS = {
    "mcc": scores.mcc,
    "accuracy": scores.accuracy,
    "f1": scores.macro_f1,
    "balanced-accuracy": scores.balanced_accuracy,
}


class Blocks(NamedTuple):
    member: Array  # [Q, C], 1 at the block's class.
    weight: Array  # [C], the training rows that each sampled row stands for.

    @property
    def classes(self) -> int:
        return len(self.weight)

    def confusion(self, called: Array) -> Array:
        """From the rows of each block given to each class, [C, Q]. Counts up to 128 are exact at any precision."""
        return (called.astype(np.float32) @ self.member).T * self.weight[:, None]


def lay_out(labels: np.ndarray, classes: int, use: np.ndarray, columns: int, seed: int) -> tuple[np.ndarray, Blocks]:
    """The row numbers [Q, BLOCK], −1 where a block is not full. Of a large table, the large classes are sampled.

    Q does not depend on `use` and is rounded up, so that folds and similar tables share one compiled search.
    """
    most = min(MOST_ROWS, max(MOST_CELLS // columns, BLOCK * classes))
    quota = most if use.sum() <= most else max(most // classes, 1)
    rows = np.full((round_up(min(len(labels), most) // BLOCK + classes, 8), BLOCK), -1)
    member, weight = np.zeros((len(rows), classes), np.float32), np.ones(classes, np.float32)
    random, start = np.random.default_rng(seed), 0
    for label in np.unique(labels[use]):
        own = np.flatnonzero(use & (labels == label))
        if len(own) > quota:
            weight[label] = len(own) / quota
            own = np.sort(random.choice(own, quota, replace=False))
        end = start + -(-len(own) // BLOCK)
        rows[start:end].flat[: len(own)] = own
        member[start:end, label] = 1
        start = end
    return rows, Blocks(member, weight)


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step
