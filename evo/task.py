"""What a search is given, and how its results are judged."""

from dataclasses import dataclass

import numpy as np

from qpnet.evo.blocks import FITNESS, MOST_ROWS
from qpnet.evo.conditions import Columns
from qpnet.evo.rules import Rule, RuleSet
from qpnet.evo.settings import RuleSettings
from qpnet.scores import confusion_matrix


@dataclass(frozen=True)
class Task:
    columns: Columns
    labels: np.ndarray
    classes: tuple[str, ...]
    settings: RuleSettings
    seed: int
    one_sided: bool = False

    @property
    def rows(self) -> int:
        return len(self.labels)

    @property
    def commonest(self) -> Rule:
        return Rule((), int(np.bincount(self.labels).argmax()))

    @property
    def toll(self) -> float:
        """The share of the loss, 1 − fitness, that a threshold must remove: about what it could by fitting noise."""
        return min(30 / min(self.rows, MOST_ROWS), 0.1)

    def confusion(self, rules: RuleSet, among: np.ndarray | slice = slice(None)) -> np.ndarray:
        called = rules.labels_of(self.columns, self.rows)
        return confusion_matrix(self.labels[among], called[among], len(self.classes))

    def fitness(self, rules: RuleSet, among: np.ndarray | slice = slice(None)) -> float:
        return float(FITNESS[self.settings.fitness](self.confusion(rules, among)))
