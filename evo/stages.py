"""Short pieces of work on generated data, for timing this hardware."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from qpnet.evo.features import describe
from qpnet.evo.fitting import fit_rules
from qpnet.evo.settings import RuleSettings

RUNS = 4


def generated_table(rows: int = 9_665, columns: int = 29, seed: int = 0) -> tuple[pd.DataFrame, np.ndarray]:
    """By default the size of the rule paper's training set. A quarter of the rows are of class 0."""
    random = np.random.default_rng(seed)
    x, noise = random.normal(size=(rows, columns)), random.normal(size=rows)
    risk = x[:, 0] + (np.abs(x[:, 1]) > 1) + x[:, 2] * (x[:, 3] > 0) + 0.5 * x[:, 4] * x[:, 5] + noise
    table = pd.DataFrame(x, columns=[f"var{column + 1}" for column in range(columns)])
    return table, (risk < np.quantile(risk, 0.75)).astype(int)


def rule_stages() -> dict[str, tuple[Callable[[], object], int]]:
    """For each stage, a call that returns when it is done, and how many images or searches it goes through."""
    images = list(np.random.default_rng(0).integers(0, 256, (256, 224, 224, 1), np.uint8))
    data = *generated_table(), ("a", "b")
    return {
        "descriptor": (lambda: describe(images, np.asarray), len(images)),
        "rule search, list": (lambda: fit_rules(*data, RuleSettings(max_conditions=4, runs=RUNS)), RUNS),
        "rule search, paper": (lambda: fit_rules(*data, RuleSettings(runs=RUNS), recipe="paper"), RUNS),
    }
