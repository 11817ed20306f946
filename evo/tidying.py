"""The last pass over a rule set, on all training rows: nothing idle stays, and thresholds find their best place."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from qpnet.evo.conditions import Condition, written
from qpnet.evo.decimals import between, shortest
from qpnet.evo.rules import Rule, RuleSet
from qpnet.evo.settings import Recipe
from qpnet.evo.task import Task

LEAST_GAIN = 0.02  # The share of the loss that a threshold must remove to leave the grid, which costs it digits.


def rule_set(recipe: Recipe, classes: Sequence[str], rules: Sequence[Rule]) -> RuleSet:
    """Makes the first rule without conditions the last line. In a list, nothing after it could be reached."""
    default = next((line for line, rule in enumerate(rules) if not rule.conditions), len(rules))
    later = [rule for rule in rules[default:] if rule.conditions and recipe == "paper"]
    return RuleSet(recipe, tuple(classes), (*rules[:default], *later, *rules[default : default + 1]))


def tidied(rules: RuleSet, task: Task) -> RuleSet:
    """Never less fit on the training rows. Under `paper` constants stay put, since margins depend on them."""
    if rules.recipe == "list":
        for line, rule in enumerate(rules.rules):
            for place, condition in enumerate(rule.conditions):
                if not condition.operator.startswith("is"):
                    rules = _placed(rules, line, place, task)
    return _pruned(rules, task)


def _pruned(rules: RuleSet, task: Task) -> RuleSet:
    fitness = task.fitness(rules)
    shorter = next((each for each in _shorter(rules) if task.fitness(each) >= fitness), None)
    return _pruned(shorter, task) if shorter else rules


def _shorter(rules: RuleSet) -> Iterator[RuleSet]:
    """With one rule, one condition or one end of an interval less."""
    for line, rule in enumerate(rules.rules):
        if len(rules.rules) > 1 and (rule.conditions or rules.recipe == "paper"):
            yield replace(rules, rules=rules.rules[:line] + rules.rules[line + 1 :])
        for place, condition in enumerate(rule.conditions):
            yield _swapped(rules, line, place)
            if condition.operator in ("IN", "OUT"):
                above, below = condition.constants[:: 1 if condition.operator == "IN" else -1]
                yield _swapped(rules, line, place, replace(condition, operator=">", constants=(above,)))
                yield _swapped(rules, line, place, replace(condition, operator="<", constants=(below,)))


def _swapped(rules: RuleSet, line: int, place: int, *new: Condition) -> RuleSet:
    lines, old = list(rules.rules), rules.rules[line].conditions
    lines[line] = replace(lines[line], conditions=(*old[:place], *new, *old[place + 1 :]))
    return rule_set(rules.recipe, rules.classes, lines)


def _decided(rules: RuleSet, line: int, place: int, task: Task) -> tuple[np.ndarray, np.ndarray]:
    """The sorted values of the items whose class hangs on this condition, and the gain if each one meets it."""
    rule, (columns, labels, rows) = rules.rules[line], (task.columns, task.labels, task.rows)
    values = np.asarray(columns[rule.conditions[place].column])
    others = replace(rule, conditions=rule.conditions[:place] + rule.conditions[place + 1 :])
    otherwise = replace(rules, rules=rules.rules[line + 1 :]).labels_of(columns, rows)
    offered = (rules.decide(columns, rows)[0] >= line) & others.fires(columns, rows)
    decided = np.flatnonzero(offered & (otherwise != rule.label) & np.isfinite(values))
    decided = decided[np.argsort(values[decided])]
    gains = (1.0 * (labels == rule.label) - (labels == otherwise)) / np.sqrt(np.bincount(labels))[labels]
    return values[decided], gains[decided]


def _placed(rules: RuleSet, line: int, place: int, task: Task) -> RuleSet:
    """Each constant at the best of all cuts if that clearly helps, and then midway between its nearest items."""
    values, gains = _decided(rules, line, place, task)
    condition = rules.rules[line].conditions[place]

    def having(end: int, constant: float) -> Condition:
        return replace(condition, constants=(*condition.constants[:end], constant, *condition.constants[end + 1 :]))

    for end in range(len(condition.constants)):
        low, _, high = (-np.inf, *condition.constants, np.inf)[end : end + 3]
        free = (low < values) & (values < high)
        holds_below = (condition.operator in ("<", "OUT")) == (end == 0)
        if (cut := _best_cut(values[free], gains[free] if holds_below else -gains[free])) is not None:
            old, new = (1 - task.fitness(_swapped(rules, line, place, each)) for each in (condition, having(end, cut)))
            if new * (1 + max(task.toll, LEAST_GAIN)) < old:
                condition = having(end, cut)
        condition = having(end, _middle(condition.constants[end], values[free]))
    return _swapped(rules, line, place, condition)


def _best_cut(values: np.ndarray, gains: np.ndarray) -> float | None:
    """The number below which the gains add up to the most."""
    lows, highs = np.nextafter(values[:-1], np.inf), np.nextafter(values[1:], -np.inf)
    if not len(room := np.flatnonzero(lows <= highs)):
        return None
    best = room[gains.cumsum()[room].argmax()]
    return shortest(lows[best], highs[best])


def _middle(constant: float, values: np.ndarray) -> float:
    low, high = values[values <= constant].max(initial=-np.inf), values[values >= constant].min(initial=np.inf)
    if np.isinf([low, high]).any():
        return constant
    middle = between(low, high)
    return middle if low < middle < high and len(written(middle)) <= len(written(constant)) else constant
