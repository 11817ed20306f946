"""The exact step: the best condition to add to one rule of a list, with everything else held.

Near a given list the fitness is almost a weighted count of the items called right. Under such weights one count of
the rows that the condition decides, at every edge of a column, scores all of that column's intervals.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from qpnet.evo.bitlists import BitList, all_or_none, count, first_match, meeting, one_hot, overrule, spread, tally
from qpnet.evo.blocks import FITNESS
from qpnet.evo.grid import EDGES, Masks

UNITS = 2.0**28  # Gains are summed as integers, so that no device's order of addition changes the result.


class Vacancy(NamedTuple):
    """A list as one of its rules sees it."""

    offered: Array  # The rows that reach the rule and meet its conditions so far.
    otherwise: Array  # [C, WORDS, Q], the rows that each class gets without the rule.
    answer: Array  # [C], true at the rule's class.

    @classmethod
    def of(cls, rules: BitList, rule: Array, masks: Masks) -> "Vacancy":
        lines, answers, meets = jnp.arange(len(rules.labels)), one_hot(rules.labels, masks), meeting(rules, masks)
        others = meets & all_or_none(rules.filled.any(1) & (lines[:-1] != rule))
        matched = first_match(others, jnp.column_stack([answers, lines > rule]))
        return cls(matched[-1] & meets[rule], matched[:-1], answers[rule])

    def confusion(self, meets: Array, masks: Masks) -> Array:
        """Of the list whose rule takes those of the offered rows that are in `meets`."""
        return tally(overrule(self.otherwise, self.offered & meets, self.answer), masks)


def worth(confusion: Array, fitness: str) -> Array:
    """Per class, the fitness gained by getting one more of its items right."""
    classes = len(confusion)
    smooth = confusion + 0.01 * confusion.sum(1, keepdims=True) / classes + 1e-3  # MCC has no slope at an empty column.
    slope, errors = jax.grad(FITNESS[fitness])(smooth), smooth * (1 - jnp.eye(classes))
    return jnp.maximum(slope.diagonal() - (slope * errors).sum(1) / errors.sum(1), 1e-12)


def best_condition(vacancy: Vacancy, columns: Array, worths: Array, toll: Array, masks: Masks) -> Array:
    """The slot, on any of `columns`, that gains the most. An interval must gain `toll` more than one threshold."""
    member = masks.blocks.member.T > 0
    own = (member & vacancy.answer[:, None]).any(0)
    # The rows that the rule turns from wrong to right, or from right to wrong, if it takes them.
    turned = vacancy.otherwise & spread(member ^ own[None])[:, None] & vacancy.offered[None]
    decided = jnp.bitwise_or.reduce(turned, axis=0)
    per_row = (worths * masks.blocks.weight)[member.argmax(0)]
    unit = UNITS / (per_row * count(masks.present, axis=0)).sum()
    signed = (jnp.where(own, per_row, -per_row) * unit).astype(jnp.int32)
    gains = (count(masks.across[columns] & decided[None, :, :, None], axis=1) * signed[None, :, None]).sum(1)
    tried, low, high, inside = _best_interval(gains, jnp.minimum(toll * unit, 4 * UNITS).astype(jnp.int32))
    # At edge 0 the condition takes every row, as an empty slot does, or else none, as bins 1 .. 0 do.
    return jnp.where(high > 0, jnp.stack([columns[tried], low, high, inside]), inside * jnp.array([0, 1, 1, 1]))


def _best_interval(below: Array, toll: Array) -> tuple[Array, ...]:
    """From the gain of taking the rows below each edge of each column: the column, two edges, and whether inside."""
    # Bins low .. high − 1 gain rising[high] − rising[low]. Their outside gains the total less that.
    rising = jnp.stack([-below, below])
    base = jnp.stack([below[:, -1:], jnp.zeros_like(below[:, -1:])])
    lowest = lax.cummin(rising, axis=2)
    one_threshold = rising - jnp.maximum(lowest, lowest[..., 1:2])  # From edge 0 or 1: with the gaps, or without.
    options = jnp.stack([one_threshold + base, rising - lowest - toll + base])
    closed, inside, column, high = jnp.unravel_index(options.argmax(), options.shape)
    starts = jnp.arange(EDGES) < jnp.where(closed, high, jnp.minimum(high, 2))
    return column, jnp.where(starts, rising[inside, column], jnp.iinfo(jnp.int32).max).argmin(), high, inside
