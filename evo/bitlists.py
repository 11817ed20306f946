"""Ordered rule lists as small integer arrays, scored on bit masks. R is the number of rules, S of slots in a rule."""

from functools import reduce
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from qpnet.evo.blocks import FITNESS
from qpnet.evo.differential import Evolution, evolve, pick
from qpnet.evo.grid import EDGES, WORDS, Masks

COLUMN, LOW, HIGH, INSIDE = range(4)
OPENING = (2, 2)  # The rules and slots that evolution fills. On longer genomes it stalls.
OPENING_GENES = 4 * OPENING[0] * OPENING[1] + OPENING[0] + 1


class BitList(NamedTuple):
    slots: Array  # [R, S, 4]: a column's bins LOW .. HIGH − 1, and whether INSIDE them. All zeros is an empty slot.
    labels: Array  # [R + 1], the last for the ELSE line.

    @property
    def filled(self) -> Array:
        return self.slots[..., HIGH] > 0


def spread(flag: Array) -> Array:
    """A flag as a word of 32 equal bits."""
    return jnp.where(flag, jnp.uint32(0xFFFFFFFF), jnp.uint32(0))


def all_or_none(flag: Array) -> Array:
    """A flag as a set of rows."""
    return spread(flag)[..., None, None]


def holding(slots: Array, masks: Masks) -> Array:
    """The rows that meet each of some conditions. An empty slot lets every row through."""
    below = masks.below.reshape(-1, *masks.present.shape)
    low, high = (
        below.at[slots[..., COLUMN] * EDGES + slots[..., end]].get(mode="clip", wrap_negative_indices=False)
        for end in (LOW, HIGH)
    )
    return low ^ high ^ all_or_none(slots[..., INSIDE] == 0)


def meeting(rules: BitList, masks: Masks) -> Array:
    """The rows that meet all of each rule's conditions, [R, WORDS, Q]."""
    return reduce(jnp.bitwise_and, (holding(slots, masks) for slots in jnp.unstack(rules.slots, axis=1)))


def overrule(before: Array, fired: Array, answer: Array) -> Array:
    return (fired[None] & all_or_none(answer)) | (~fired[None] & before)


def first_match(fires: Array, answers: Array) -> Array:
    """For each of A yes-or-no questions, the rows whose first firing line answers yes. `answers` is [R + 1, A]."""
    default = jnp.broadcast_to(all_or_none(answers[-1]), (answers.shape[1], *fires.shape[1:]))
    return lax.fori_loop(1, len(answers), lambda i, later: overrule(later, fires[-i], answers[-i - 1]), default)


def count(bits: Array, axis: int) -> Array:
    """Rows per block. XLA fuses a written-out sum with the bit count, and is several times slower with a reduction."""
    chex.assert_axis_dimension(bits, axis, WORDS)
    return sum(map(lax.population_count, jnp.unstack(bits, axis=axis)), jnp.uint32(0)).astype(jnp.int32)


def one_hot(labels: Array, masks: Masks) -> Array:
    return jax.nn.one_hot(labels, masks.blocks.classes, dtype=bool)


def tally(called: Array, masks: Masks) -> Array:
    """The confusion matrix, from the rows given to each class."""
    return masks.blocks.confusion(count(called & masks.present[None], axis=1))


def confusion(rules: BitList, masks: Masks) -> Array:
    fires = meeting(rules, masks) & all_or_none(rules.filled.any(1))
    return tally(first_match(fires, one_hot(rules.labels, masks)), masks)


def slot_of(genes: Array, masks: Masks, one_sided: Array | bool) -> Array:
    """Four numbers in [0, 1] as a condition: its column, its two edges, and below, above, in or out."""
    column = pick(genes[..., 0], masks.columns)
    first, second = (1 + pick(genes[..., gene], masks.last[column]) for gene in (1, 2))
    kind = pick(genes[..., 3], 4)
    interval = kind > jnp.where(one_sided, 3, 1)
    low = jnp.where(interval, jnp.minimum(first, second), 0)
    return jnp.stack([column, low, jnp.where(interval, jnp.maximum(first, second), first), kind % 2], axis=-1)


def evolve_opening(
    key: Array, masks: Masks, allowed: Array, one_sided: Array | bool, fitness: str, how: Evolution
) -> BitList:
    """Plain differential evolution of a list of up to four conditions, in the `allowed` slots of `OPENING`."""

    def decode(genes: Array) -> BitList:
        labels, slots = jnp.split(genes, [OPENING[0] + 1])
        slots = slot_of(slots.reshape(*OPENING, 4), masks, one_sided) * allowed[..., None]
        return BitList(slots, pick(labels, masks.blocks.classes))

    return decode(evolve(key, lambda genes: FITNESS[fitness](confusion(decode(genes), masks)), OPENING_GENES, how))
