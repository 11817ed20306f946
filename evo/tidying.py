"""Making a rule set easier to read without changing the class of any training item."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from qpnet.evo.conditions import Columns, Condition, written
from qpnet.evo.decimals import between
from qpnet.evo.rules import Rule, RuleSet
from qpnet.evo.settings import Recipe


def rule_set(recipe: Recipe, classes: Sequence[str], rules: Sequence[Rule]) -> RuleSet:
    """Makes the first rule without conditions the last line. In a list, nothing after it could be reached."""
    default = next((line for line, rule in enumerate(rules) if not rule.conditions), len(rules))
    later = [rule for rule in rules[default:] if rule.conditions and recipe == "paper"]
    return RuleSet(recipe, tuple(classes), (*rules[:default], *later, *rules[default : default + 1]))


def tidied(rules: RuleSet, columns: Columns, rows: int) -> RuleSet:
    """Without the rules, conditions and interval ends that change nothing."""
    called = rules.labels_of(columns, rows)
    same = (shorter for shorter in _shorter(rules) if np.array_equal(shorter.labels_of(columns, rows), called))
    if shorter := next(same, None):
        return tidied(shorter, columns, rows)
    return _centred(rules, columns, rows) if rules.recipe == "list" else rules


def _shorter(rules: RuleSet) -> Iterator[RuleSet]:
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


def _centred(rules: RuleSet, columns: Columns, rows: int) -> RuleSet:
    """Each threshold midway between the nearest items that it decides, unless that takes more digits."""
    for line, place in [
        (line, place) for line, rule in enumerate(rules.rules) for place in range(len(rule.conditions))
    ]:
        rule, later = rules.rules[line], replace(rules, rules=rules.rules[line + 1 :])
        condition = rule.conditions[place]
        if condition.operator.startswith("is"):
            continue
        others = replace(rule, conditions=rule.conditions[:place] + rule.conditions[place + 1 :])
        decided = (rules.decide(columns, rows)[0] >= line) & others.fires(columns, rows)
        values = np.asarray(columns[condition.column])[decided & (later.labels_of(columns, rows) != rule.label)]
        constants = tuple(_middle(constant, values) for constant in condition.constants)
        rules = _swapped(rules, line, place, replace(condition, constants=constants))
    return rules


def _middle(constant: float, values: np.ndarray) -> float:
    low, high = values[values <= constant].max(initial=-np.inf), values[values >= constant].min(initial=np.inf)
    if np.isinf([low, high]).any():
        return constant
    middle = between(low, high)
    return middle if low < middle < high and len(written(middle)) <= len(written(constant)) else constant
