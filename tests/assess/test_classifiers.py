import numpy as np
import pandas as pd

from qpnet.assess.classifiers import BayesNet, OneR, baselines


def test_every_baseline_learns_through_gaps_categories_and_extreme_scales():
    random, labels = np.random.default_rng(0), np.arange(400) % 3
    table = pd.DataFrame(
        {
            "tiny": np.where(random.random(400) < 0.05, np.nan, (labels + random.normal(0, 0.1, 400)) * 1e-30),
            "huge": random.normal(size=400) * 1e100,
            "ward": pd.Categorical(np.where(np.arange(400) == 399, "new", np.where(labels == 1, "b", None))),
            "empty": np.nan,
        }
    )
    predictions = baselines(table[:300], labels[:300], table[300:], splits=3, seed=0)
    assert len(predictions) == 8
    for name, predicted in predictions.items():
        assert (predicted == labels[300:]).mean() > 0.9, name


def test_the_tree_has_only_the_splits_it_is_given():
    table = pd.DataFrame({"x": np.arange(100.0)})
    assert len(set(baselines(table, np.arange(100) // 20, table, splits=2, seed=0)["CART"])) == 3


def test_a_table_that_says_nothing_gives_the_commonest_class():
    table = pd.DataFrame({"x": np.ones(5)})
    assert np.all(np.array(list(baselines(table, np.array([0, 1, 1, 1, 0]), table, splits=0, seed=0).values())) == 1)


def test_oner_makes_as_many_buckets_as_have_six_items():
    x = np.arange(30.0)[:, None]
    labels = np.repeat([0, 1, 0, 1, 0], [6, 6, 6, 2, 10])
    assert OneR().fit(x, labels).predict(x).tolist() == [0] * 6 + [1] * 6 + [0] * 18


def test_mdl_cuts_where_the_class_changes_and_leaves_noise_whole():
    x = np.column_stack([np.arange(300.0), np.random.default_rng(0).random(300)])
    assert BayesNet().fit(x, np.repeat([0, 1, 0], 100)).cuts == [[99.5, 199.5], []]
