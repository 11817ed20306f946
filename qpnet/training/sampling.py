"""Which images a step sees. Everything follows from the seed and the step's number, so a resumed run repeats it."""

import functools

import numpy as np


class Sampler:
    """Draws from its strata in turn. Each stratum is gone through in a fresh order, whole, before any item repeats."""

    def __init__(self, strata: list[np.ndarray], seed: int) -> None:
        self.strata, self.seed = strata, seed
        self._order = functools.lru_cache(2 * len(strata))(self._shuffled)

    def _shuffled(self, stratum: int, lap: int) -> np.ndarray:
        return np.random.default_rng([self.seed, stratum, lap]).permutation(self.strata[stratum])

    def rows(self, step: int, size: int) -> np.ndarray:
        drawn = []
        for draw in range(step * size, (step + 1) * size):
            turn, stratum = divmod(draw, len(self.strata))
            lap, place = divmod(turn, len(self.strata[stratum]))
            drawn.append(self._order(stratum, lap)[place])
        return np.array(drawn)


def by_class(rows: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    return [rows[labels[rows] == label] for label in np.unique(labels[rows])]


def sample(rows: np.ndarray, labels: np.ndarray, most: int, seed: int = 0, least: int = 1) -> np.ndarray:
    """About `most` of the rows, with an equal allowance for each class that is never below `least`."""
    if len(rows) <= most:
        return rows
    rng, strata = np.random.default_rng(seed), by_class(rows, labels)
    return np.sort(np.concatenate([rng.permutation(own)[: max(most // len(strata), least)] for own in strata]))
