import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from statsmodels.stats.contingency_tables import mcnemar as reference_mcnemar
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import proportion_confint, proportions_ztest

from qpnet import scores
from qpnet.assess.intervals import auroc_interval, intervals, proportion_interval
from qpnet.assess.significance import holm, mcnemar, paired_bootstrap, z_test


@pytest.mark.parametrize("classes", [2, 4])
def test_scores_match_scikit_learn(classes):
    rng = np.random.default_rng(classes)
    truth = rng.integers(classes, size=300)
    shares = rng.integers(1, 5, (300, classes)) + 2.0 * np.eye(classes)[truth]  # Whole numbers, so there are ties.
    shares /= shares.sum(1, keepdims=True)
    called = shares.argmax(1)
    found = scores.summary(truth, called, shares, "abcd"[:classes])
    assert found["confusion"] == metrics.confusion_matrix(truth, called).tolist()
    assert found["mcc"] == pytest.approx(metrics.matthews_corrcoef(truth, called))
    assert found["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(truth, called))
    for label, line in enumerate(found["per_class"].values()):
        sides = truth == label, called == label
        expected = [
            *metrics.precision_recall_fscore_support(*sides, average="binary")[:3],
            metrics.recall_score(*sides, pos_label=False),
        ]
        assert [line[key] for key in ("precision", "recall", "f1", "specificity")] == pytest.approx(expected)
        assert line["auroc"] == pytest.approx(metrics.roc_auc_score(sides[0], shares[:, label]))


def test_the_rule_papers_table_5_gives_its_scores():
    matrices = np.array([[[1574, 967], [955, 6169]], [[670, 405], [396, 2672]], [[2244, 1372], [1351, 8841]]])
    np.testing.assert_allclose(scores.mcc(matrices), [0.486, 0.496, 0.489], atol=1e-3)
    np.testing.assert_allclose(scores.accuracy(matrices), [0.8011, 0.8067, 0.8028], atol=1e-4)


@pytest.mark.parametrize(("other", "z", "one_tail"), [(0.9883, 2.433, 0.0075), (0.9903, 0.232, 0.408)])
def test_eq_7_gives_the_network_papers_values(other, z, one_tail):
    assert z_test(0.9905, other, 25_658) == pytest.approx((z, 2 * one_tail), abs=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_the_tests_match_statsmodels(seed):
    rng = np.random.default_rng(seed)
    a, b, values = rng.random(200) < 0.85, rng.random(200) < 0.8, rng.random(6) / 4
    assert z_test(a.mean(), b.mean(), 200) == pytest.approx(proportions_ztest([a.sum(), b.sum()], [200, 200]))
    assert mcnemar(a, b) == pytest.approx(reference_mcnemar(metrics.confusion_matrix(a, b), exact=True).pvalue)
    assert holm(values) == pytest.approx(multipletests(values, method="holm")[1])
    assert proportion_interval(a, np.arange(200)) == pytest.approx(proportion_confint(a.sum(), 200, method="wilson"))


def test_equal_answers_are_no_difference():
    right = np.ones(20, bool)
    assert (z_test(1, 1, 20), mcnemar(right, right), paired_bootstrap(right, right, np.arange(20))) == (
        (0, 1),
        1,
        ([0, 0], 1),
    )


def test_the_paired_bootstrap_matches_scipy_and_is_not_fooled_by_copies():
    rng = np.random.default_rng(0)
    a, b = rng.random(150) < 0.85, rng.random(150) < 0.8
    expected = stats.bootstrap((a * 1.0 - b,), np.mean, method="percentile", rng=0).confidence_interval
    alone = paired_bootstrap(a, b, np.arange(150))
    copied = paired_bootstrap(*(np.repeat(each, 20) for each in (a, b, np.arange(150))))
    assert alone[0] == pytest.approx(expected, abs=0.01)
    assert copied[0] == pytest.approx(expected, abs=0.01)
    assert copied[1] == pytest.approx(alone[1], abs=0.03)


@pytest.mark.parametrize(("patients", "accuracy"), [(40, 0.85), (100, 0.9), (400, 0.97)])
def test_with_correlated_slices_the_patient_interval_covers_the_truth(patients, accuracy):
    rng, covered = np.random.default_rng(0), []
    for _ in range(3000):
        groups = np.repeat(np.arange(patients), rng.integers(5, 40, patients))
        hits = rng.random(len(groups)) < rng.beta(3 * accuracy, 3 * (1 - accuracy), patients)[groups]
        ends = proportion_interval(hits, groups), proportion_confint(hits.sum(), len(hits), method="wilson")
        covered.append([low <= accuracy <= high for low, high in ends])
    by_patient, by_slice = np.mean(covered, 0)
    assert 0.93 <= by_patient <= 0.97
    assert by_slice < 0.7


def test_the_auroc_interval_covers_the_truth():
    rng, groups, covered = np.random.default_rng(0), np.repeat(np.arange(80), 5), []
    for _ in range(500):
        score = groups % 2 + (rng.standard_normal(80)[groups] + rng.standard_normal(400)) / 2**0.5
        low, high = auroc_interval(groups % 2, np.stack([-score, score], 1), groups)
        covered.append(low <= stats.norm.cdf(2**-0.5) <= high)
    assert 0.92 <= np.mean(covered) <= 0.98


def test_a_perfect_score_claims_no_certainty():
    truth = np.arange(40) % 2
    found = intervals(truth, np.eye(2)[truth], np.arange(40), ("a", "b"))
    assert found["accuracy"][0] < 0.92
    assert found["mcc"] is found["auroc"] is None
