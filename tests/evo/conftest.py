import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def messy():
    """Makes a table with gaps, extreme scales, ties, categories and awkward names, and three classes that use them."""

    def make(seed, rows=500):
        random = np.random.default_rng(seed)
        tiny, huge, offset = random.normal(size=(3, rows))
        age, gaps = random.integers(20, 40, rows), random.random((3, rows)) < 0.15
        site = random.choice(['a "b"', "c, d", "e) AND (f", "7", "7.5"], rows)
        score = (tiny > 0.3) + (np.abs(huge) < 0.7) * 1.0 + (offset > 0) + (age > 30) + np.isin(site, ["7", "c, d"])
        labels = np.digitize(score + 2 * gaps[0] + random.normal(0, 0.3, rows), [1.5, 3.5])
        table = pd.DataFrame(
            {
                "tiny": np.where(gaps[0], np.nan, tiny * 1e-200),
                "huge (µm)": np.where(gaps[1], np.nan, huge * 1e200),
                "far from zero": 1e9 + offset * 1e-3,
                "age IN years": age.astype(float),
                "site": pd.Categorical(np.where(gaps[2], None, site)),
                "constant": 1.0,
                "empty": np.nan,
                "id": pd.Categorical([f"p{row}" for row in range(rows)]),
            }
        )
        return table, labels, ("low", "THEN\nagain", "high [3]")

    return make
