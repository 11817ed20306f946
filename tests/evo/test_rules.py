import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from qpnet.errors import UserError
from qpnet.evo.conditions import Condition
from qpnet.evo.decimals import shortest
from qpnet.evo.rules import Rule, RuleSet
from qpnet.evo.settings import RuleSettings

LIST = RuleSet(
    "list",
    ("ill", "well"),
    (
        Rule((Condition("age", ">", (60.5,), True), Condition("ward", "is", ("3", "B"))), 0, (40, 60)),
        Rule((Condition("age", "IN", (20.5, 30.5), False),), 1, (1, 999)),
        Rule((), 0, (0, 0)),
    ),
)
PAPER = RuleSet(
    "paper",
    ("ill", "well"),
    (
        Rule((Condition("x", ">", (5.0,), span=10.0),), 0, (9, 1)),
        Rule((Condition("y", "<=", (50.0,), span=100.0),), 1, (1, 9)),
    ),
)


def test_a_list_prints_its_conditions_gaps_and_record():
    assert LIST.lines() == [
        'IF (age > 60.5 or missing) AND (ward is one of "3", "B") THEN ill  [100 items, 40.0% right]',
        "ELSE IF (age IN (20.5, 30.5) and not missing) THEN well  [1,000 items, 99.9% right]",
        "ELSE ill  [0 items]",
    ]
    assert (LIST.conditions, LIST.thresholds, LIST.columns, LIST.text_columns) == (3, 4, ["age", "ward"], ["ward"])


def test_the_most_probable_class_is_the_lines_own_even_where_it_is_the_rarer_one():
    shares = LIST.probabilities(pd.DataFrame({"age": [70, 25, 40], "ward": "B"}))
    assert shares.argmax(1).tolist() == [0, 1, 0]
    np.testing.assert_allclose(shares, [[0.5, 0.5], [0.0015, 0.9985], [0.5, 0.5]], atol=1e-3)


def test_a_category_code_is_the_same_with_or_without_gaps_in_its_column():
    table = pd.DataFrame({"age": np.nan, "ward": [3.0, np.nan]})
    assert [LIST.trace(table[row : row + 1])[0].fired for row in range(2)] == [True, False]


def test_a_trace_says_why_earlier_lines_did_not_fire():
    first, second, last = LIST.trace(pd.DataFrame({"age": [25], "ward": ["B"]}))
    assert [(each.value, each.holds) for each in first.conditions] == [(25, False), ("B", True)]
    states = [(line.reached, line.fired, line.decided) for line in (first, second, last)]
    assert states == [(True, False, False), (True, True, True), (False, False, False)]


def test_recovery_gives_yes_yes_and_no_no_items_to_the_largest_margin():
    table = pd.DataFrame({"x": [6, 1, 9, 6, 4, 1], "y": [90, 10, 40, 10, 90, 60]})
    assert PAPER.predict(table).tolist() == [0, 1, 0, 1, 0, 1]
    assert PAPER.recovered(table).tolist() == [False, False, True, True, True, True]
    assert [line.margin for line in PAPER.trace(table[2:3])] == pytest.approx([0.4, 0.1])


@pytest.mark.parametrize(
    ("table", "message"),
    [({"age": [1]}, "lacks 'ward'"), ({"age": ["1", "old"], "ward": "B"}, "'age' must hold numbers.*row 2 has 'old'")],
)
def test_an_unfit_table_is_refused_by_name(table, message):
    with pytest.raises(UserError, match=message):
        LIST.predict(pd.DataFrame(table))


@pytest.mark.parametrize(
    "bad",
    [{"max_conditions": 0}, {"runs": 1.5}, {"population": None}, {"crossover": float("nan")}, {"strategy": "best"}],
)
def test_a_bad_setting_is_refused_by_its_flag(bad):
    with pytest.raises(UserError, match="--" + next(iter(bad)).replace("_", "-")):
        RuleSettings(**bad)


@pytest.mark.parametrize(
    ("low", "high", "expected"), [(0.1234, 0.1391, 0.13), (-3, 2, 0), (87, 140, 100), (-2.6e-200, -1.9e-200, -2e-200)]
)
def test_the_shortest_decimal_is_found_at_any_scale(low, high, expected):
    assert shortest(low, high) == expected


def test_applying_rules_imports_neither_jax_nor_sklearn():
    code = "import sys; from qpnet.evo import RuleSet; assert not {'jax', 'sklearn'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
