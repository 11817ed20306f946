"""95% intervals that respect patients: the images of one patient are not independent evidence."""

from typing import Any

import numpy as np
from scipy.special import expit, logit, ndtri, stdtrit

from qpnet import scores

REPLICATES = 1000
Interval = list[float]


def _quantile(groups: float) -> float:
    return float(stdtrit(max(groups - 1, 1), 0.975))


def _variance(influence: np.ndarray, groups: np.ndarray) -> tuple[float, int]:
    """The cluster-robust variance of an estimate whose error is the sum of `influence`, and the number of clusters."""
    sums = np.bincount(np.unique(groups, return_inverse=True)[1], influence)
    return float(np.square(sums).sum() * len(sums) / max(len(sums) - 1, 1)), len(sums)


def proportion_interval(hits: np.ndarray, groups: np.ndarray) -> Interval | None:
    """Wilson's interval at the sample size that the spread between groups is worth."""
    if not len(hits):
        return None
    share = float(hits.mean())
    members, sizes = np.unique(groups, return_inverse=True, return_counts=True)[1:]
    # The jackknife: how far the share moves when a group is left out. Uneven groups count as fewer even ones.
    moves = np.bincount(members, hits - share) / np.maximum(len(hits) - sizes, 1)
    variance, count = np.square(moves).sum() * (1 - 1 / len(sizes)), len(hits) ** 2 / np.square(sizes).sum()
    # With no mistake, or nothing else, the spread is unknown, and each group counts once.
    size = min(share * (1 - share) / variance, len(hits)) if variance > 1e-18 else count
    size, z = (size, _quantile(count)) if count < len(hits) else (len(hits), float(ndtri(0.975)))
    centre, half = share + z**2 / (2 * size), z * (share * (1 - share) / size + z**2 / (4 * size**2)) ** 0.5
    return np.clip(np.array([centre - half, centre + half]) / (1 + z**2 / size), 0, 1).tolist()


def auroc_interval(truth: np.ndarray, probabilities: np.ndarray, groups: np.ndarray) -> Interval | None:
    """DeLong's variance, summed by group, of the mean one-against-rest area; on the logit scale."""
    areas, influences = [], []
    for label, score in enumerate(probabilities.T):
        positive = truth == label
        if positive.any() and not positive.all():
            won, lost = _share_below(score[positive], score[~positive]), _share_below(score[~positive], score[positive])
            influence = np.zeros(len(truth))
            influence[positive], influence[~positive] = (won - won.mean()) / len(won), (lost.mean() - lost) / len(lost)
            areas.append(won.mean())
            influences.append(influence)
    if not areas or not 0 < (area := float(np.mean(areas))) < 1:
        return None
    variance, count = _variance(np.mean(influences, 0), groups)
    half = _quantile(count) * variance**0.5 / (area * (1 - area))
    return expit(logit(area) + np.array([-half, half])).tolist()


def _share_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    others = np.sort(others)
    return (np.searchsorted(others, values, "left") + np.searchsorted(others, values, "right")) / (2 * len(others))


def resampled_counts(cells: np.ndarray, groups: np.ndarray, size: int, replicates: int = REPLICATES) -> np.ndarray:
    """[replicates, size]: how many items fall in each cell when whole groups are drawn with replacement."""
    rng, members = np.random.default_rng(0), np.unique(groups, return_inverse=True)[1]
    count = members.max() + 1
    if count == len(cells):  # Drawing single items is one multinomial draw, whatever their number.
        return rng.multinomial(count, np.bincount(cells, minlength=size) / count, replicates)
    pairs, items = np.unique(members * size + cells, return_counts=True)
    draws = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(replicates))
    return np.array([np.bincount(pairs % size, drawn[pairs // size] * items, size) for drawn in draws])


def percentile_interval(samples: np.ndarray) -> Interval | None:
    """None where every resample agrees, as when there is no mistake: the bootstrap then knows nothing."""
    return np.percentile(samples, [2.5, 97.5]).tolist() if np.ptp(samples) > 1e-12 else None


def intervals(
    truth: np.ndarray, probabilities: np.ndarray, groups: np.ndarray, classes: tuple[str, ...]
) -> dict[str, Any]:
    called, count = probabilities.argmax(1), len(classes)
    replicates = min(REPLICATES, 10**7 // count**2)
    confusions = resampled_counts(truth * count + called, groups, count**2, replicates).reshape(-1, count, count)

    def of_class(label: int) -> dict[str, Interval | None]:
        agree = (truth == label) == (called == label)
        among = {"precision": called == label, "recall": truth == label, "specificity": truth != label}
        return {name: proportion_interval(agree[items], groups[items]) for name, items in among.items()}

    return {
        "accuracy": proportion_interval(truth == called, groups),
        "balanced_accuracy": percentile_interval(scores.balanced_accuracy(confusions)),
        "mcc": percentile_interval(scores.mcc(confusions)),
        "auroc": auroc_interval(truth, probabilities, groups),
        "per_class": {name: of_class(label) for label, name in enumerate(classes)},
    }
