"""The classifiers that rules are compared with: the rule paper's six at WEKA's defaults, a tree, and boosting."""

import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import xlogy
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.ensemble import AdaBoostClassifier, HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import CategoricalNB, GaussianNB
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

# The most training rows and cells. The kernel solver's time grows with the square of the rows.
SVM_LIMIT, LIMIT = (10_000, 1_000_000), (100_000, 5_000_000)
MOST_CATEGORIES = 32


def baselines(
    train_table: pd.DataFrame, train_labels: np.ndarray, test_table: pd.DataFrame, *, splits: int, seed: int
) -> dict[str, np.ndarray]:
    """Each classifier's predictions for the test rows. CART gets `splits` splits. Large tables are sampled."""
    rows = _sample(train_labels, train_table.shape[1], LIMIT, seed)
    labels = np.asarray(train_labels)[rows]
    train, test = _encoded(train_table.iloc[rows], test_table)
    imputer = SimpleImputer(keep_empty_features=True).fit(train)
    filled = imputer.transform(train), imputer.transform(test)
    stump = DecisionTreeClassifier(criterion="entropy", max_depth=1)
    models = {
        "Bayes net": BayesNet(),
        "Naive Bayes": GaussianNB(),
        "RBF network": RBFNetwork(seed),
        "SVM": SVC(kernel="linear", max_iter=1_000_000),
        "AdaBoost": AdaBoostClassifier(stump, n_estimators=10, random_state=seed),
        "OneR": OneR(),
        "CART": DecisionTreeClassifier(max_leaf_nodes=max(splits, 1) + 1, random_state=seed),
        "Gradient boosting": HistGradientBoostingClassifier(
            min_samples_leaf=min(20, len(rows) // 10 + 1), early_stopping=False, random_state=seed
        ),
    }
    if len(np.unique(labels)) == 1 or not np.ptp(filled[0], axis=0).any():
        return {name: np.full(len(test), np.bincount(labels).argmax()) for name in models}

    def predictions(name: str, model: Any) -> np.ndarray:
        seen, unseen = (train, test) if name in ("CART", "Gradient boosting") else filled
        use = _sample(labels, seen.shape[1], SVM_LIMIT if name == "SVM" else LIMIT, seed)
        return model.fit(seen[use], labels[use]).predict(unseen)

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return {name: predictions(name, model) for name, model in models.items()}


def _sample(labels: np.ndarray, columns: int, limit: tuple[int, int], seed: int) -> np.ndarray:
    """Random rows within the limit, and one of each class."""
    order = np.random.default_rng(seed).permutation(len(labels))
    return np.union1d(order[: min(limit[0], limit[1] // columns)], np.unique(labels, return_index=True)[1])


def _encoded(train: pd.DataFrame, test: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Numbers scaled to the training range, with NaN for gaps, and categories as indicator columns."""
    numeric = train.select_dtypes("number").columns
    text = train.columns.difference(numeric)

    def plain(table: pd.DataFrame) -> pd.DataFrame:
        numbers = table[numeric].astype(float).replace([np.inf, -np.inf], np.nan)
        return pd.concat([numbers, table[text].astype(object).map(str)], axis=1).rename(columns=str)

    indicators = OneHotEncoder(handle_unknown="ignore", max_categories=MOST_CATEGORIES, sparse_output=False)
    encoder = make_column_transformer((indicators, list(map(str, text))), remainder="passthrough")
    seen, unseen = encoder.fit_transform(plain(train)), encoder.transform(plain(test))
    seen[:, np.isnan(seen).all(0)] = 0
    low, span = np.nanmin(seen, axis=0), np.nanmax(seen, axis=0) - np.nanmin(seen, axis=0)
    span[span == 0] = np.inf
    return (seen - low) / span, np.clip((unseen - low) / span, -1e6, 1e6)


def _counts_by_value(values: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The midpoints between distinct values, and the class counts at each value."""
    distinct, place = np.unique(values, return_inverse=True)
    counts = np.zeros((len(distinct), labels.max() + 1))
    np.add.at(counts, (place, labels), 1)
    return (distinct[1:] + distinct[:-1]) / 2, counts


def _bits(counts: np.ndarray) -> np.ndarray:
    """Entropy times the number of items."""
    return (xlogy(counts.sum(-1), counts.sum(-1)) - xlogy(counts, counts).sum(-1)) / np.log(2)


def mdl_cuts(middles: np.ndarray, counts: np.ndarray) -> list[float]:
    """Fayyad and Irani's discretisation: split at the least entropy while that shortens the description."""
    if not len(middles):
        return []
    whole, left = counts.sum(0), counts.cumsum(0)[:-1]
    at = int((_bits(left) + _bits(whole - left)).argmin())
    parts = np.stack([whole, left[at], whole - left[at]])
    bits, classes, sign = _bits(parts), np.count_nonzero(parts, axis=1), np.array([1, -1, -1])
    cost = np.log2(len(middles)) + np.log2(3.0 ** classes[0] - 2) - sign @ (classes * bits / parts.sum(1))
    if sign @ bits <= max(cost, 1e-9):
        return []
    return [*mdl_cuts(middles[:at], counts[: at + 1]), middles[at], *mdl_cuts(middles[at + 1 :], counts[at + 1 :])]


class BayesNet:
    """WEKA's default network has the class as each variable's only parent: naive Bayes on MDL bins."""

    def fit(self, x: np.ndarray, labels: np.ndarray) -> Self:
        self.cuts = [mdl_cuts(*_counts_by_value(column, labels)) for column in x.T]
        self.model = CategoricalNB(alpha=0.5).fit(self._bins(x), labels)
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.model.predict(self._bins(x))

    def _bins(self, x: np.ndarray) -> np.ndarray:
        return np.column_stack([np.searchsorted(cuts, column) for cuts, column in zip(self.cuts, x.T, strict=True)])


class RBFNetwork:
    """Logistic regression on the memberships of two Gaussian k-means clusters a class."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def fit(self, x: np.ndarray, labels: np.ndarray) -> Self:
        self.scaler = StandardScaler().fit(x)
        clusters = 2 * labels
        for label in np.unique(labels):
            own = labels == label
            clusters[own] += KMeans(min(2, own.sum()), random_state=self.seed).fit_predict(x[own])
        x = self.scaler.transform(x)
        self.basis = GaussianNB().fit(x, clusters)
        self.basis.var_ = np.maximum(self.basis.var_, 0.1**2)
        # Heavy rows weaken the penalty, whose own option is named differently from one scikit-learn to the next.
        self.model = LogisticRegression(max_iter=200).fit(self.basis.predict_proba(x), labels, np.full(len(x), 1e4))
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.model.predict(self.basis.predict_proba(self.scaler.transform(x)))


class OneR:
    """Holte's rule on the single best variable, cut into buckets whose commonest class has at least six items."""

    def fit(self, x: np.ndarray, labels: np.ndarray) -> Self:
        rules = [self._buckets(*_counts_by_value(column, labels)) for column in x.T]
        self.column = int(np.argmax([buckets.max(1).sum() for _, buckets in rules]))
        self.cuts, buckets = rules[self.column]
        self.labels = buckets.argmax(1)
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.labels[np.searchsorted(self.cuts, x[:, self.column], side="right")]

    @staticmethod
    def _buckets(middles: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts, bucket = [0], [0.0] * counts.shape[1]
        for place, (here, commonest) in enumerate(zip(counts.tolist(), counts.argmax(1).tolist(), strict=True)):
            if (most := max(bucket)) >= 6 and bucket.index(most) != commonest:
                starts.append(place)
                bucket = here
            else:
                bucket = [a + b for a, b in zip(bucket, here, strict=True)]
        return middles[np.array(starts[1:], int) - 1], np.add.reduceat(counts, starts)
