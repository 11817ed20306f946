"""Scores of a classifier. A confusion matrix has the true classes as rows.

The functions of a confusion matrix take NumPy or JAX arrays of shape [..., C, C], so a search can use them as its
fitness and a bootstrap can score all its samples at once. A ratio with a zero denominator is 0.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

Array = Any  # A NumPy or a JAX array; naming JAX's type would import JAX.


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    cells = np.asarray(truth, np.int64) * classes + predicted
    return np.bincount(cells, minlength=classes * classes).reshape(classes, classes)


def _ratio(top: Array, bottom: Array) -> Array:
    return top / (bottom + (bottom == 0))


def _margins(confusion: Array) -> tuple[Array, Array, Array]:
    """Per class: the items called right, the items that belong to it, and the items given to it."""
    counts = confusion * 1.0
    return counts.diagonal(axis1=-2, axis2=-1), counts.sum(-1), counts.sum(-2)


def accuracy(confusion: Array) -> Array:
    right, actual, _ = _margins(confusion)
    return _ratio(right.sum(-1), actual.sum(-1))


def precision(confusion: Array) -> Array:
    right, _, called = _margins(confusion)
    return _ratio(right, called)


def recall(confusion: Array) -> Array:
    right, actual, _ = _margins(confusion)
    return _ratio(right, actual)


def specificity(confusion: Array) -> Array:
    right, actual, called = _margins(confusion)
    others = actual.sum(-1, keepdims=True) - actual
    return _ratio(others - (called - right), others)


def f1(confusion: Array) -> Array:
    right, actual, called = _margins(confusion)
    return _ratio(2 * right, actual + called)


def _mean_over_present(per_class: Array, confusion: Array) -> Array:
    present = confusion.sum(-1) > 0
    return _ratio((per_class * present).sum(-1), present.sum(-1))


def balanced_accuracy(confusion: Array) -> Array:
    return _mean_over_present(recall(confusion), confusion)


def macro_f1(confusion: Array) -> Array:
    return _mean_over_present(f1(confusion), confusion)


def mcc(confusion: Array) -> Array:
    """Matthews' correlation coefficient, in Gorodkin's form for any number of classes."""
    right, actual, called = _margins(confusion)
    total = actual.sum(-1, keepdims=True)
    covariance = (right * total - actual * called).sum(-1)
    spread = (actual * (total - actual)).sum(-1) ** 0.5 * (called * (total - called)).sum(-1) ** 0.5
    return _ratio(covariance, spread) * (spread > 0)


def roc_curve(positive: np.ndarray, score: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False and true positive rates at each distinct score, from (0, 0) to (1, 1)."""
    order = np.argsort(-score, kind="stable")
    ends = np.flatnonzero(np.append(np.diff(score[order]) != 0, True))
    hits = np.append(0, np.cumsum(positive[order])[ends])
    misses = np.append(0, ends + 1) - hits
    return _ratio(misses, misses[-1]), _ratio(hits, hits[-1])


def auroc(positive: np.ndarray, score: np.ndarray) -> float | None:
    """One class against the rest; None when either side is empty."""
    if positive.all() or not positive.any():
        return None
    false_rate, true_rate = roc_curve(positive, score)
    return float(np.trapezoid(true_rate, false_rate))


def calibration_error(truth: np.ndarray, probabilities: np.ndarray, bins: int = 15) -> float:
    """The expected gap between the verdict's probability and how often it is right, over equal-width bins."""
    confidence = probabilities.max(1)
    gaps = (probabilities.argmax(1) == truth) - confidence
    return float(np.abs(np.bincount(np.minimum(confidence * bins, bins - 1).astype(int), gaps)).sum() / len(truth))


def summary(
    truth: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray, classes: Sequence[str]
) -> dict[str, Any]:
    """Every score of one set of predictions, as JSON values."""
    confusion = confusion_matrix(truth, predicted, len(classes))
    areas = [auroc(truth == c, probabilities[:, c]) for c in range(len(classes))]
    defined = [area for area in areas if area is not None]
    columns = {score.__name__: score(confusion).tolist() for score in (precision, recall, specificity, f1)}
    columns |= {"auroc": areas, "n": confusion.sum(1).tolist()}
    return {
        "n": len(truth),
        "accuracy": float(accuracy(confusion)),
        "balanced_accuracy": float(balanced_accuracy(confusion)),
        "mcc": float(mcc(confusion)),
        "auroc": float(np.mean(defined)) if defined else None,
        "calibration_error": calibration_error(truth, probabilities),
        "confusion": confusion.tolist(),
        "per_class": {name: {key: column[c] for key, column in columns.items()} for c, name in enumerate(classes)},
    }
