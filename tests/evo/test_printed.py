"""The printed lines are the whole model: an interpreter that sees only the text agrees on every row."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from qpnet.evo import RuleSet, RuleSettings, fit_rules

TEXT = r'"(?:[^"\\]|\\.)*"'
NAME = rf'{TEXT}|[^"()<>=,]+?'
CONDITION = rf"\(({NAME}) (<=|>=|<|>|IN|OUT|is missing|is present|is not|is) ?((?:{TEXT}|\([^()]*\)|[^\"()])*?)"
CONDITION += r"( or missing| and not missing)?\)(?: AND | THEN )"


def name_of(text):
    return json.loads(text) if text.startswith('"') else text


def parse(line):
    rest, conditions = re.sub(r"^(ELSE IF|IF|ELSE) |  \[[^\[\]]*\]$", "", line), []
    while found := re.match(CONDITION, rest):
        column, operator, constants, gap = found.groups()
        numbers = [] if operator.startswith("is") else [float(each) for each in constants.strip("()").split(",")]
        names = [json.loads(each) for each in re.findall(TEXT, constants)]
        conditions.append((name_of(column), operator, numbers or names, gap == " or missing"))
        rest = rest[found.end() :]
    return conditions, name_of(rest)


def holds(row, column, operator, constants, or_missing):
    value = row[column]
    if pd.isna(value):
        return or_missing or operator == "is missing"
    return {
        "is missing": lambda: False,
        "is present": lambda: True,
        "is": lambda: value in constants,
        "is not": lambda: value not in constants,
        "<": lambda: value < constants[0],
        "<=": lambda: value <= constants[0],
        ">": lambda: value > constants[0],
        ">=": lambda: value >= constants[0],
        "IN": lambda: constants[0] < value < constants[1],
        "OUT": lambda: value < constants[0] or value > constants[1],
    }[operator]()


def margin(row, condition, ranges):
    column, operator, constants, _ = condition
    if pd.isna(row[column]):
        return -1
    distance = 0.5 if operator.startswith("is") else min(abs(row[column] - c) for c in constants) / ranges[column]
    return distance if holds(row, *condition) else -distance


def interpret(lines, row):
    rules = [parse(line) for line in lines if not line.startswith("OTHERWISE")]
    fired = [rule for rule in rules if all(holds(row, *condition) for condition in rule[0])]
    if not lines[-1].startswith("OTHERWISE"):
        return fired[0][1]
    ranges = {name_of(name): float(span) for name, span in re.findall(rf"[:,] ({NAME}) = ([^,]+)", lines[-1])}
    candidates = [rule for rule in fired if rule[0]] or fired or rules
    return max(candidates, key=lambda rule: min((margin(row, each, ranges) for each in rule[0]), default=0))[1]


def trying_rows(table, rules, seed):
    """New rows with gaps where training had none, unseen categories, and values exactly on the thresholds."""
    random, table = np.random.default_rng(seed), table.astype({"site": object})
    table.loc[random.random(len(table)) < 0.1, "site"] = "unseen"
    for condition in rules.all_conditions:
        for constant in (*condition.constants, np.nan):
            table.loc[random.random(len(table)) < 0.03, condition.column] = constant
    return table


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("list", RuleSettings(max_conditions=14)),
        ("paper", RuleSettings(runs=4, generations=60, literal_threshold=0.85)),
    ],
)
def test_the_printed_rules_give_the_models_own_predictions(messy, recipe, settings, seed):
    table, labels, classes = messy(seed)
    for rules in fit_rules(table, labels, classes, settings, recipe=recipe, seed=seed).runs:
        assert rules.conditions >= 2
        rows = pd.concat([table[:60], trying_rows(messy(seed + 10, 150)[0], rules, seed)])
        lines, predicted = rules.lines(), rules.predict(rows)
        assert [interpret(lines, row) for row in rows.to_dict("records")] == [classes[label] for label in predicted]
        assert np.array_equal(rules.probabilities(rows).argmax(1), predicted)
        assert RuleSet.from_json(json.loads(json.dumps(rules.to_json(), allow_nan=False))) == rules
