"""DEREx, the rule paper's classifier, reconstructed from that paper's description.

A genome has, for each of R rules, an active gene, a class gene, and for each of V variables the genes (active,
operator, C1, C2). The line with the largest margin decides every item, which also covers the undisputed ones: a
margin is positive exactly when its rule fires. A rule with no condition has margin 0, so it acts as an ELSE line.
"""

import math
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from qpnet.evo.blocks import BLOCK, FITNESS, Blocks
from qpnet.evo.conditions import Column, Columns, Condition, Operator
from qpnet.evo.decimals import shortest
from qpnet.evo.differential import Evolution, evolve, pick
from qpnet.evo.rules import Rule
from qpnet.evo.settings import RuleSettings
from qpnet.scores import Array

OPERATORS: tuple[Operator, ...] = ("<", ">", "<=", ">=", "IN", "OUT")  # Each odd one negates the one before it.
LEVELS = 10_000  # Steps of a variable's range. Margins then fit 16 bits, which doubles the rows per instruction.
GAP = -1
MOST_CATEGORIES = 16
QUANTILES = np.linspace(0, 1, 33)


class Variable(NamedTuple):
    """A numeric column, or one category of a categorical one."""

    column: str
    gaps: bool
    low: float = 0.0
    span: float = 1.0
    category: str | None = None

    def levels(self, values: Column) -> np.ndarray:
        share = (values - self.low) / self.span if isinstance(values, np.ndarray) else values == self.category
        return np.where(pd.isna(values), GAP, np.rint(np.clip(share, 0, 1) * LEVELS)).astype(np.int16)

    def condition(self, operator: int, low: int, high: int) -> Condition:
        missing = False if self.gaps else None
        if self.category is not None:
            return Condition(self.column, "is" if operator % 2 else "is not", (self.category,), missing)
        step = self.span / LEVELS
        levels = (low, high) if operator > 3 else (high,)
        constants = (shortest(self.low + (level - 2) * step, self.low + (level + 2) * step) for level in levels)
        return Condition(self.column, OPERATORS[operator], tuple(sorted(constants)), missing, self.span)


class Levels(NamedTuple):
    values: Array  # [V + 1, rows] of int16; the last is all zeros, for unused slots to read.
    quantiles: Array  # [V, QUANTILES], the levels that a constant's gene runs through.
    categorical: Array  # [V]
    present: Array  # [Q, BLOCK], false where a block is not full.
    blocks: Blocks


class Form(NamedTuple):
    """What a genome can express."""

    rules: int
    slots: int
    max_conditions: int
    operators: int
    rule_threshold: float
    literal_threshold: float
    gaps: bool

    @classmethod
    def of(cls, settings: RuleSettings, variables: list[Variable], classes: int, one_sided: bool) -> "Form":
        # Work follows the slots and not the variables. A random genome overflows these less than once in 1,000 rules.
        expected = len(variables) * (1 - settings.literal_threshold)
        slots = min(len(variables), math.ceil(expected + 4 * math.sqrt(expected)) or 1)
        rules = settings.max_rules or classes
        most, operators = settings.max_conditions or rules * slots, 2 if one_sided else len(OPERATORS)
        thresholds = settings.rule_threshold, settings.literal_threshold
        return cls(rules, min(slots, most), most, operators, *thresholds, any(each.gaps for each in variables))


class Decoded(NamedTuple):
    active: Array  # [R]
    label: Array  # [R]
    filled: Array  # [R, S], as are the rest.
    variable: Array
    operator: Array
    low: Array
    high: Array


def variables_of(columns: Columns) -> list[Variable]:
    """Constant columns give none."""
    variables = []
    for name, values in columns.items():
        gaps = bool(pd.isna(values).any())
        if isinstance(values, pd.Categorical):
            counts = values.value_counts().nlargest(MOST_CATEGORIES)
            variables += [Variable(name, gaps, category=str(each)) for each, n in counts.items() if 1 < n < len(values)]
        elif len(finite := values[np.isfinite(values)]) and (span := np.ptp(finite)):
            variables.append(Variable(name, gaps, float(finite.min()), shortest(span, span * 1.01)))
    return variables


def levels_of(variables: list[Variable], columns: Columns, rows: np.ndarray, blocks: Blocks) -> Levels:
    values = [each.levels(columns[each.column][rows.ravel()]) for each in variables]
    categorical = np.array([each.category is not None for each in variables])
    seen = [row[(rows.ravel() >= 0) & (row != GAP)] for row in values]
    quantiles = np.array([np.quantile(row if len(row) else 0, QUANTILES) for row in seen], np.float32)
    quantiles[categorical] = LEVELS / 2
    return Levels(np.stack([*values, np.zeros(rows.size, np.int16)]), quantiles, categorical, rows >= 0, blocks)


def _constant(gene: Array, variable: Array, levels: Levels) -> Array:
    """Genes spread over the training range as the rows do, so that few constants land where no row lies."""
    steps = len(QUANTILES) - 1
    step = pick(gene, steps)
    low, high = (levels.quantiles.at[variable, end].get(mode="clip") for end in (step, step + 1))
    return jnp.rint(low + (gene * steps - step) * (high - low)).astype(jnp.int32)


def decode(genes: Array, levels: Levels, form: Form) -> Decoded:
    genes = genes.reshape(form.rules, -1)
    literals = genes[:, 2:].reshape(form.rules, -1, 4)
    active = genes[:, 0] >= jnp.minimum(form.rule_threshold, genes[:, 0].max())  # One rule is always on.
    rank = jnp.cumsum((literals[..., 0] >= form.literal_threshold) & active[:, None], axis=1)
    variable = (rank[:, None] <= jnp.arange(form.slots)[None, :, None]).sum(-1)
    filled = variable < literals.shape[1]
    filled &= (jnp.cumsum(filled.T) <= form.max_conditions).reshape(form.slots, form.rules).T

    _, operator, first, second = jnp.unstack(jnp.take_along_axis(literals, variable[..., None], 1, mode="clip"), axis=2)
    categorical = levels.categorical.at[variable].get(mode="clip")
    operator = pick(operator, form.operators) % jnp.where(categorical, 2, len(OPERATORS))
    first, second = (_constant(gene, variable, levels) for gene in (first, second))
    low = jnp.where(filled & (operator > 3), jnp.minimum(first, second), -2 * LEVELS)
    high = jnp.where(filled, jnp.where(operator > 3, jnp.maximum(first, second), first), 2 * LEVELS)
    label = pick(genes[:, 1], levels.blocks.classes)
    return Decoded(active, label, filled, jnp.where(filled, variable, literals.shape[1]), operator * filled, low, high)


def classify(rules: Decoded, values: Array, gaps: bool) -> Array:
    """Each row's class."""
    low, high, sign = (part.astype(jnp.int16) for part in (rules.low, rules.high, 1 - 2 * (rules.operator % 2)))
    ceiling = jnp.where(rules.active, 2 * LEVELS * rules.filled.any(1), -2 * LEVELS).astype(jnp.int16)

    def margin(rule: int, slot: int) -> Array:
        value = values.at[rules.variable[rule, slot]].get(mode="promise_in_bounds", wrap_negative_indices=False)
        inside = jnp.minimum(value - low[rule, slot], high[rule, slot] - value) * sign[rule, slot]
        return jnp.where(value == GAP, -LEVELS, inside) if gaps else inside

    # Written out over rules and slots, this compiles to one pass over the rows.
    best, called = jnp.int16(-3 * LEVELS), jnp.int16(0)
    for rule, slots in enumerate(rules.filled):
        own = reduce(jnp.minimum, (margin(rule, slot) for slot in range(len(slots))), ceiling[rule])
        best, called = jnp.maximum(own, best), jnp.where(own > best, rules.label[rule].astype(jnp.int16), called)
    return called


def confusion(rules: Decoded, levels: Levels, gaps: bool) -> Array:
    called = classify(rules, levels.values, gaps).reshape(-1, BLOCK)
    classes = jnp.arange(levels.blocks.classes, dtype=jnp.int16)
    # Broadcasting over the classes instead of looping would stop XLA from fusing `classify`.
    counts = jax.lax.map(lambda label: ((called == label) & levels.present).sum(-1, dtype=jnp.uint8), classes)
    return levels.blocks.confusion(counts)


@partial(jax.jit, static_argnames=("form", "fitness", "how"))
def search_sets(keys: Array, levels: Levels, form: Form, fitness: str, how: Evolution) -> Decoded:
    """For each key, the rule set that one run of DEREx ends with."""

    def score(genes: Array) -> Array:
        return FITNESS[fitness](confusion(decode(genes, levels, form), levels, form.gaps))

    genes = form.rules * (2 + 4 * len(levels.categorical))
    return jax.vmap(lambda key: decode(evolve(key, score, genes, how), levels, form))(keys)


def rules_of(found: Decoded, variables: list[Variable]) -> list[Rule]:
    def conditions(rule: int) -> tuple[Condition, ...]:
        slots = np.stack([found.variable, found.operator, found.low, found.high], axis=-1)[rule, found.filled[rule]]
        return tuple(variables[variable].condition(*rest) for variable, *rest in slots.tolist())

    return [Rule(conditions(rule), int(found.label[rule])) for rule in np.flatnonzero(found.active).tolist()]
