"""The rules as a scikit-learn classifier."""

from dataclasses import fields
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, check_X_y, validate_data

from qpnet.evo.fitting import fit_rules
from qpnet.evo.settings import Fitness, Recipe, RuleSettings, Strategy


class RuleClassifier(ClassifierMixin, BaseEstimator):
    """Evolved IF-THEN rules. Printing a fitted classifier shows them.

    A DataFrame may hold text, categories and gaps, and its column names appear in the rules; an array's columns are
    x0, x1, …. `recipe` is "list" or "paper", and the other parameters are those of `RuleSettings`. Fitting sets
    `rules_`, a `RuleSet`, and `curve_`, the scores of each size if `max_conditions` left the size open.
    """

    def __init__(
        self,
        max_conditions: int | None = RuleSettings.max_conditions,
        *,
        recipe: Recipe = "list",
        runs: int | None = RuleSettings.runs,
        fitness: Fitness = RuleSettings.fitness,
        population: int = RuleSettings.population,
        generations: int = RuleSettings.generations,
        crossover: float = RuleSettings.crossover,
        mutation: float = RuleSettings.mutation,
        strategy: Strategy = RuleSettings.strategy,
        max_rules: int | None = RuleSettings.max_rules,
        rule_threshold: float = RuleSettings.rule_threshold,
        literal_threshold: float = RuleSettings.literal_threshold,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.max_conditions = max_conditions
        self.recipe = recipe
        self.runs = runs
        self.fitness = fitness
        self.population = population
        self.generations = generations
        self.crossover = crossover
        self.mutation = mutation
        self.strategy = strategy
        self.max_rules = max_rules
        self.rule_threshold = rule_threshold
        self.literal_threshold = literal_threshold
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        settings = RuleSettings(**{field.name: getattr(self, field.name) for field in fields(RuleSettings)})
        table = self._table(X, reset=True)
        _, y = check_X_y(np.zeros((len(table), 1)), y, estimator=self)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        state = self.random_state
        seed = state if isinstance(state, Integral) else check_random_state(state).randint(2**31 - 1)
        fit = fit_rules(table, labels, list(map(str, self.classes_)), settings, recipe=self.recipe, seed=int(seed))
        self.rules_, self.curve_ = fit.best, fit.curve
        return self

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.classes_[self.rules_.predict(self._table(X, reset=False))]

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.rules_.probabilities(self._table(X, reset=False))

    def __str__(self) -> str:
        return str(self.rules_) if hasattr(self, "rules_") else repr(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _table(self, X: Any, *, reset: bool) -> pd.DataFrame:
        framed = isinstance(X, pd.DataFrame)
        X = validate_data(self, X, reset=reset, skip_check_array=framed, dtype=np.float64, ensure_all_finite=False)
        names = getattr(self, "feature_names_in_", [f"x{column}" for column in range(X.shape[1])])
        return pd.DataFrame(X).set_axis(names, axis=1).infer_objects()
