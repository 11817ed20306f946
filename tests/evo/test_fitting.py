import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import check_estimator

from qpnet.errors import UserError
from qpnet.evo import RuleClassifier, RuleSettings, describe, fit_rules
from qpnet.evo.annealing import search_lists
from qpnet.evo.features import informative

CLASSES = ("no", "yes")
QUICK_PAPER = RuleSettings(runs=4, generations=60, literal_threshold=0.85)


def uniform(rows=600, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).random((rows, 6)), columns=list("abcdef"))


def test_a_planted_rule_is_found_at_its_own_size_with_short_constants():
    table = uniform()
    labels = ((table.a > 0.37) & table.b.between(0.2, 0.8)).to_numpy(int)
    fit = fit_rules(table, labels, CLASSES, RuleSettings())
    assert np.array_equal(fit.best.predict(table), labels)
    assert sorted(each for condition in fit.best.all_conditions for each in condition.constants) == [0.2, 0.37, 0.8]
    assert [point["conditions"] for point in fit.curve] == list(range(1, 25))


def test_validation_rows_pick_the_size_and_all_rows_are_then_fitted():
    table, validation = uniform(), np.arange(600) < 200
    labels = ((table.a > 0.5) & ((table.b > 0.5) | validation)).to_numpy(int)
    fit = fit_rules(table, labels, CLASSES, RuleSettings(), validation=validation)
    assert fit.curve[1]["train_mcc"] > fit.curve[0]["train_mcc"]
    assert fit.best.conditions == 1
    assert sum(sum(rule.counts) for rule in fit.best.rules) == 600


def test_a_gap_that_tells_the_class_is_used_and_printed():
    table = uniform().assign(a=lambda table: table.a.mask(table.c < 0.3)).drop(columns="c")
    labels = (table.a.isna() | (table.a > 0.6)).to_numpy(int)
    rules = fit_rules(table, labels, CLASSES, RuleSettings(max_conditions=3)).best
    assert rules.lines()[0].split(" THEN")[0] in ("IF (a > 0.6 or missing)", "IF (a < 0.6 and not missing)")
    assert np.array_equal(rules.predict(table), labels)


@pytest.mark.parametrize(("most", "lines"), [(1, 1), (3, 3), (9, 2)])
def test_a_list_keeps_within_its_limits(messy, most, lines):
    fit = fit_rules(*messy(0), RuleSettings(max_conditions=most, max_rules=lines), one_sided=True)
    assert not fit.curve
    for rules in fit.runs:
        assert 1 <= rules.conditions <= most
        assert len(rules.rules) <= lines + 1
        assert not {"IN", "OUT"} & {condition.operator for condition in rules.all_conditions}


def test_paper_keeps_within_its_limits_and_picks_the_best_run_on_training_data():
    table = uniform()
    labels = (table.a + table.b + table.c > 1.5).to_numpy(int)
    settings = RuleSettings(max_conditions=2, runs=5, generations=30, fitness="accuracy", rule_threshold=0.2)
    fit = fit_rules(table, labels, CLASSES, settings, recipe="paper", one_sided=True)
    right = [(rules.predict(table) == labels).mean() for rules in fit.runs]
    assert len(right) == 5
    assert right[fit.runs.index(fit.best)] == max(right) > 0.7
    assert all(rules.conditions <= 2 for rules in fit.runs)
    assert {condition.operator for rules in fit.runs for condition in rules.all_conditions} <= {"<", ">"}


@pytest.mark.parametrize("recipe", ["list", "paper"])
def test_columns_that_say_nothing_give_the_commonest_class(recipe):
    table = pd.DataFrame({"same": 1.0, "empty": np.nan, "id": list("abcdefghij")})
    rules = fit_rules(table, np.arange(10) > 2, CLASSES, RuleSettings(), recipe=recipe).best
    assert rules.lines() == ["ELSE yes  [10 items, 70.0% right]"]


@pytest.mark.parametrize("settings", [RuleSettings(max_rules=1), RuleSettings(max_rules=100, literal_threshold=0.1)])
def test_a_paper_search_that_cannot_work_is_refused(settings):
    with pytest.raises(UserError, match="--max-rules"):
        fit_rules(uniform(), np.arange(600) % 2, CLASSES, settings, recipe="paper")


def test_other_sizes_seeds_and_similar_tables_need_no_new_compilation(messy):
    fit_rules(*messy(0), RuleSettings(max_conditions=2))
    compiled = search_lists._cache_size()
    fit_rules(*messy(1, rows=300), RuleSettings(max_conditions=7), seed=5, one_sided=True)
    assert search_lists._cache_size() == compiled


def test_the_same_seed_gives_the_same_rules_on_one_device_and_on_three(messy):
    jobs = [(*messy(0), RuleSettings(max_conditions=8), "list"), (*messy(0), QUICK_PAPER, "paper")]
    code = (
        "import pickle, sys, jax; from qpnet.evo import fit_rules; assert jax.device_count() == 3;"
        "jobs = pickle.load(sys.stdin.buffer);"
        "pickle.dump([fit_rules(*job, recipe=recipe) for *job, recipe in jobs], sys.stdout.buffer)"
    )
    devices = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"}
    spread = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(jobs), env=devices)
    assert pickle.loads(spread) == [fit_rules(*job, recipe=recipe) for *job, recipe in jobs]
    assert pickle.loads(spread)[0] != fit_rules(*jobs[0][:-1], seed=1)


def test_three_classes_of_colour_images_reach_95_percent():
    random, labels = np.random.default_rng(0), np.arange(450) % 3
    plumage = np.array([(200, 50, 40), (60, 90, 200), (210, 190, 50)])

    def bird(label):
        image = random.integers(0, 256, (16, 16, 3)).repeat(2, 0).repeat(2, 1) * 1.0
        top, left = random.integers(0, 18, 2)
        image[top : top + 14, left : left + 14] = (
            plumage[label] + random.normal(0, 8, 3) + random.normal(0, 4, (14, 14, 3))
        )
        return image.clip(0, 255).astype(np.uint8)

    table = informative(describe([bird(label) for label in labels], np.asarray))
    assert table.shape[1] == 64
    rules = fit_rules(table[:300], labels[:300], ("red", "blue", "yellow"), RuleSettings()).best
    assert (rules.predict(table[300:]) == labels[300:]).mean() >= 0.95


def test_the_estimator_passes_scikit_learns_checks():
    check_estimator(RuleClassifier(max_conditions=3), on_skip=None)


def test_the_estimator_keeps_column_names_and_takes_text_columns():
    table = uniform().assign(ward=np.resize(["north", "south", "east"], 600))
    labels = np.where((table.ward == "east") & (table.a > 0.5), "ill", "well")
    model = RuleClassifier(max_conditions=6).fit(table, labels)
    assert model.score(table, labels) == 1
    assert sorted(model.rules_.columns) == ["a", "ward"]
    assert str(model).startswith("IF (")
