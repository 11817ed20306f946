"""A rule set as a plain value. Applying one needs only NumPy and pandas."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from qpnet.evo.conditions import Columns, Condition, Operator, quoted, read_columns, written
from qpnet.evo.settings import Recipe


@dataclass(frozen=True)
class Rule:
    """One line. Without conditions it is the ELSE line, which comes last."""

    conditions: tuple[Condition, ...]
    label: int
    counts: tuple[int, ...] = ()
    """Per class, the training items that this line decides."""

    def fires(self, columns: Columns, rows: int) -> np.ndarray:
        met = [condition.holds(columns[condition.column]) for condition in self.conditions]
        return np.all([np.ones(rows, bool), *met], axis=0)

    def margin(self, columns: Columns, rows: int) -> np.ndarray:
        margins = [condition.margin(columns[condition.column]) for condition in self.conditions]
        return np.min(margins or [np.zeros(rows)], axis=0)

    def probabilities(self) -> np.ndarray:
        """Smoothed shares of the classes. MCC may give a line to its rarer class, which is then lifted to the top."""
        shares = np.array(self.counts) + 0.5
        rivals = shares >= shares[self.label]
        shares[rivals] = shares[rivals].mean()
        shares[self.label] *= 1 + 1e-3 * (rivals.sum() > 1)
        return shares / shares.sum()


@dataclass(frozen=True)
class ConditionTrace:
    column: str
    text: str
    operator: Operator
    constants: tuple[Any, ...]
    value: float | str | None
    """This item's value; None for a gap."""
    holds: bool


@dataclass(frozen=True)
class LineTrace:
    text: str
    label: str
    conditions: tuple[ConditionTrace, ...]
    reached: bool
    """Whether no earlier line of a list took the item. Under `paper` only an ELSE line can go unreached."""
    fired: bool
    """Whether it was reached and all its conditions hold."""
    decided: bool
    """Whether the item's class comes from this line."""
    margin: float | None
    """Given when recovery decided the item: the line with the largest margin wins."""


@dataclass(frozen=True)
class RuleSet:
    """Under `list` the first line that fires decides. Under `paper` all lines are tried, and margins settle doubts."""

    recipe: Recipe
    classes: tuple[str, ...]
    rules: tuple[Rule, ...]

    @property
    def all_conditions(self) -> list[Condition]:
        return [condition for rule in self.rules for condition in rule.conditions]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(condition.column for condition in self.all_conditions))

    @property
    def text_columns(self) -> list[str]:
        """Those that are not compared with numbers, so that a file's "007" must stay text."""
        numeric = {each.column for each in self.all_conditions if not each.operator.startswith("is")}
        return [name for name in self.columns if name not in numeric]

    @property
    def conditions(self) -> int:
        return len(self.all_conditions)

    @property
    def thresholds(self) -> int:
        return sum(condition.thresholds for condition in self.all_conditions)

    def predict(self, table: pd.DataFrame) -> np.ndarray:
        return self.labels_of(self._read(table), len(table))

    def probabilities(self, table: pd.DataFrame) -> np.ndarray:
        lines, _ = self.decide(self._read(table), len(table))
        return np.array([rule.probabilities() for rule in self.rules])[lines]

    def recovered(self, table: pd.DataFrame) -> np.ndarray:
        """The items that met no rule, or rules of several classes, so that margins decided."""
        return self.decide(self._read(table), len(table))[1]

    def decide(self, columns: Columns, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the line that decides it and whether that took recovery."""
        fires = np.array([rule.fires(columns, rows) for rule in self.rules])
        if self.recipe == "list":
            return fires.argmax(0), np.zeros(rows, bool)
        if not self.rules[-1].conditions:
            fires[-1] = ~fires[:-1].any(0)
        margins = np.array([rule.margin(columns, rows) for rule in self.rules])
        lines = np.where(fires | ~fires.any(0), margins, -np.inf).argmax(0)
        labels = np.array([rule.label for rule in self.rules])
        return lines, ~fires.any(0) | (fires & (labels[:, None] != labels[lines])).any(0)

    def labels_of(self, columns: Columns, rows: int) -> np.ndarray:
        return np.array([rule.label for rule in self.rules])[self.decide(columns, rows)[0]]

    def counted(self, columns: Columns, labels: np.ndarray) -> "RuleSet":
        """The same rules, each knowing which of these items it decides."""
        lines, _ = self.decide(columns, len(labels))
        counts = [np.bincount(labels[lines == line], minlength=len(self.classes)) for line in range(len(self.rules))]
        rules = (replace(rule, counts=tuple(n.tolist())) for rule, n in zip(self.rules, counts, strict=True))
        return replace(self, rules=tuple(rules))

    def lines(self) -> list[str]:
        """The whole model as text: a line a rule, then under `paper` one that states the recovery."""
        lines = [f"{self._text(line)}  [{_record(rule)}]" for line, rule in enumerate(self.rules)]
        if self.recipe == "paper" and self.conditions:
            spans = {quoted(each.column): written(each.span) for each in self.all_conditions if each.span}
            ranges = "; ranges: " + ", ".join(f"{name} = {span}" for name, span in spans.items()) if spans else ""
            lines.append(f"OTHERWISE (no line, or lines of different classes) the largest margin wins{ranges}")
        return lines

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def trace(self, row: pd.DataFrame) -> list[LineTrace]:
        """What each rule makes of a table of one item."""
        columns = self._read(row)
        (winner,), (recovered,) = self.decide(columns, 1)
        traces: list[LineTrace] = []
        for line, rule in enumerate(self.rules):
            conditions = tuple(_trace(condition, columns) for condition in rule.conditions)
            reached = (self.recipe == "paper" and bool(conditions)) or not any(trace.fired for trace in traces)
            fired = reached and all(condition.holds for condition in conditions)
            margin = float(rule.margin(columns, 1)[0]) if recovered and reached else None
            label = self.classes[rule.label]
            traces.append(LineTrace(self._text(line), label, conditions, reached, fired, bool(line == winner), margin))
        return traces

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "RuleSet":
        def rule(conditions: list[dict[str, Any]], label: int, counts: list[int]) -> Rule:
            read = (replace(Condition(**each), constants=tuple(each["constants"])) for each in conditions)
            return Rule(tuple(read), label, tuple(counts))

        return cls(saved["recipe"], tuple(saved["classes"]), tuple(rule(**each) for each in saved["rules"]))

    def _read(self, table: pd.DataFrame) -> Columns:
        return read_columns(table, {name: name in self.text_columns for name in self.columns})

    def _text(self, line: int) -> str:
        rule = self.rules[line]
        label = quoted(self.classes[rule.label])
        if not rule.conditions:
            return f"ELSE {label}"
        opening = "ELSE IF" if line and self.recipe == "list" else "IF"
        return f"{opening} {' AND '.join(f'({condition})' for condition in rule.conditions)} THEN {label}"


def _record(rule: Rule) -> str:
    items = sum(rule.counts)
    if not items:
        return "0 items"
    return f"{items:,} item{'s' * (items > 1)}, {rule.counts[rule.label] / items:.1%} right"


def _trace(condition: Condition, columns: Columns) -> ConditionTrace:
    values = columns[condition.column]
    value = None if pd.isna(values[0]) else values.tolist()[0]
    holds = bool(condition.holds(values)[0])
    return ConditionTrace(condition.column, str(condition), condition.operator, condition.constants, value, holds)
