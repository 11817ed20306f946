"""Whether two models that were scored on the same items really differ."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import bdtr

from qpnet.assess.intervals import resampled_counts

REPLICATES = 10_000


def z_test(first: float, second: float, items: int) -> tuple[float, float]:
    """Eq. 7 of the network paper for two accuracies, with its two-sided p. It takes all the answers as independent."""
    pooled = (first + second) / 2
    z = (first - second) / math.sqrt(2 * pooled * (1 - pooled) / items) if 0 < pooled < 1 else 0.0
    return z, math.erfc(abs(z) / math.sqrt(2))


def mcnemar(first: np.ndarray, second: np.ndarray) -> float:
    """The exact, two-sided p from the items that only one of the two got right."""
    only_first, only_second = int((first & ~second).sum()), int((second & ~first).sum())
    return min(1.0, 2 * float(bdtr(min(only_first, only_second), only_first + only_second, 0.5)))


def paired_bootstrap(first: np.ndarray, second: np.ndarray, groups: np.ndarray) -> tuple[list[float], float]:
    """The 95% interval and two-sided p of the difference in accuracy, drawing whole patients."""
    counts = resampled_counts(1 + first.astype(int) - second, groups, 3, REPLICATES)
    differences = (counts[:, 2] - counts[:, 0]) / counts.sum(1)
    tail = min((differences <= 0).sum(), (differences >= 0).sum())
    return np.percentile(differences, [2.5, 97.5]).tolist(), min(1.0, float(2 * (tail + 1) / (REPLICATES + 1)))


def holm(values: Sequence[float]) -> list[float]:
    order = np.argsort(values)
    adjusted = np.empty(len(values))
    adjusted[order] = np.minimum(np.maximum.accumulate(np.array(values)[order] * np.arange(len(values), 0, -1)), 1)
    return adjusted.tolist()


def compare_pairs(
    right: dict[str, np.ndarray], pairs: Sequence[tuple[str, str]], groups: np.ndarray
) -> list[dict[str, Any]]:
    """All three tests for each pair; `right` says which items each model got right. Holm corrects over the pairs."""
    tests: list[dict[str, Any]] = []
    for a, b in pairs:
        z, p = z_test(right[a].mean(), right[b].mean(), len(groups))
        interval, bootstrap_p = paired_bootstrap(right[a], right[b], groups)
        test = {"a": a, "b": b, "difference": float(right[a].mean() - right[b].mean()), "interval": interval}
        tests.append(
            test | {"z": float(z), "p": p, "mcnemar_p": mcnemar(right[a], right[b]), "bootstrap_p": bootstrap_p}
        )
    for key in "p", "mcnemar_p", "bootstrap_p":
        for test, adjusted in zip(tests, holm([test[key] for test in tests]), strict=True):
            test[f"{key}_holm"] = adjusted
    return tests
