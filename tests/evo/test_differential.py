from typing import get_args

import jax
import numpy as np
import pytest

from qpnet.evo.differential import DONORS, Evolution, Population, crossing, donors, evolve, mutants
from qpnet.evo.settings import Strategy

RANDOM = np.random.default_rng(0)


def test_donors_differ_from_each_other_and_from_the_parent_and_are_equally_likely():
    picked = np.stack(jax.jit(jax.vmap(donors))(RANDOM.random((3000, 7, DONORS))), axis=-1)
    assert all(len({parent, *row}) == DONORS + 1 for draw in picked[:200] for parent, row in enumerate(draw))
    for donor in range(DONORS):
        np.testing.assert_allclose(np.bincount(picked[:, 0, donor]) / 3000, [0] + [1 / 6] * 6, atol=0.03)


@pytest.mark.parametrize(
    ("scheme", "weights"),
    [
        ("best/1", {"best": 1, 0: 0.7, 1: -0.7}),
        ("rand/1", {2: 1, 0: 0.7, 1: -0.7}),
        ("rand-to-best/1", {"own": 0.3, "best": 0.7, 0: 0.7, 1: -0.7}),
        ("best/2", {"best": 1, 0: 0.7, 1: -0.7, 2: 0.7, 3: -0.7}),
        ("rand/2", {4: 1, 0: 0.7, 1: -0.7, 2: 0.7, 3: -0.7}),
    ],
)
def test_mutants_follow_storns_formulas(scheme, weights):
    genes, chances = np.eye(8), RANDOM.random((8, DONORS))
    members = {"own": np.arange(8), "best": np.full(8, 7), **dict(enumerate(donors(chances)))}
    expected = sum(weight * genes[members[who]] for who, weight in weights.items())
    np.testing.assert_allclose(mutants(Population(genes, np.arange(8)), chances, scheme, 0.7), expected, atol=1e-6)


@pytest.mark.parametrize(("kind", "mean"), [("bin", 1 + 19 * 0.6), ("exp", 1 / 0.4)])
def test_crossover_takes_at_least_one_gene_and_exp_takes_one_stretch(kind, mean):
    crossed = np.array(crossing(RANDOM.random((4000, 20)), RANDOM.random(4000), kind, 0.6))
    assert crossed.any(1).all()
    assert crossed.sum(1).mean() == pytest.approx(mean, rel=0.05)
    assert ((crossed & ~np.roll(crossed, 1, axis=1)).sum(1) <= 1).all() == (kind == "exp")


@pytest.mark.parametrize("strategy", get_args(Strategy))
def test_every_strategy_finds_the_best_point_within_bounds(strategy):
    peak, how = np.array([0.2, 0.7, 1.5]), Evolution(20, 150, 0.7, 0.6, strategy)
    best = jax.jit(lambda key: evolve(key, lambda genes: -abs(genes - peak).sum(), 3, how))(jax.random.key(0))
    np.testing.assert_allclose(best, [0.2, 0.7, 1], atol=0.01)
