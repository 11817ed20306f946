"""Ordered rule lists as small integer arrays, scored on bit masks. R is the number of rules, S of slots in a rule."""

from functools import reduce
from typing import NamedTuple

import chex
import jax.numpy as jnp
from jax import Array, lax

from qpnet.evo.blocks import FITNESS
from qpnet.evo.differential import Evolution, evolve, pick
from qpnet.evo.grid import WORDS, Masks

COLUMN, LOW, HIGH, INSIDE = range(4)
OPENING = (2, 2)  # The rules and slots that evolution fills. On longer genomes it stalls.
OPENING_GENES = 4 * OPENING[0] * OPENING[1] + OPENING[0] + 1


class BitList(NamedTuple):
    slots: Array  # [R, S, 4]: a column's bins LOW .. HIGH − 1, and whether INSIDE them. All zeros is an empty slot.
    labels: Array  # [R + 1], the last for the ELSE line.

    @property
    def filled(self) -> Array:
        return self.slots[..., HIGH] > 0


def everyone(flag: Array) -> Array:
    return jnp.where(flag, jnp.uint32(0xFFFFFFFF), jnp.uint32(0))[..., None, None]


def meeting(slots: Array, masks: Masks) -> Array:
    """The rows that meet all of each rule's conditions, [R, WORDS, Q]. An empty slot lets every row through."""

    def holds(slot: Array) -> Array:
        low, high = (masks.below.at[slot[:, COLUMN], slot[:, end]].get(mode="clip") for end in (LOW, HIGH))
        return low ^ high ^ everyone(slot[:, INSIDE] == 0)

    return reduce(jnp.bitwise_and, map(holds, jnp.unstack(slots, axis=1)))


def first_match(fires: Array, answers: Array) -> Array:
    """For each row, the bit of `answers` that belongs to the first rule that fires, or else the last one."""

    def overrule(later: Array, rule: tuple[Array, Array]) -> tuple[Array, None]:
        fired, answer = rule
        return (fired & answer) | (~fired & later), None

    default = answers[-1] | jnp.zeros_like(fires[0])
    return lax.scan(overrule, default, (fires, answers[:-1]), reverse=True, unroll=OPENING[0])[0]


def count(bits: Array, axis: int) -> Array:
    """Rows per block. XLA fuses a written-out sum with the bit count, and is several times slower with a reduction."""
    chex.assert_axis_dimension(bits, axis, WORDS)
    return sum(map(lax.population_count, jnp.unstack(bits, axis=axis)), jnp.uint32(0)).astype(jnp.int32)


def confusion(rules: BitList, masks: Masks) -> Array:
    fires = meeting(rules.slots, masks) & everyone(rules.filled.any(1))
    answers = everyone(rules.labels[:, None] == jnp.arange(len(masks.blocks.weight))[None])
    called = first_match(fires[:, None], answers) & masks.below[0, -1][None]
    return masks.blocks.confusion(count(called, axis=1))


def slot_of(genes: Array, masks: Masks, one_sided: Array) -> Array:
    """Four numbers in [0, 1] as a condition: its column, its two edges, and below, above, in or out."""
    column = pick(genes[..., 0], masks.columns)
    first, second = (1 + pick(genes[..., gene], masks.last[column]) for gene in (1, 2))
    kind = pick(genes[..., 3], 4)
    interval = (kind > 1) & ~one_sided
    low = jnp.where(interval, jnp.minimum(first, second), 0)
    return jnp.stack([column, low, jnp.where(interval, jnp.maximum(first, second), first), kind % 2], axis=-1)


def evolve_opening(key: Array, masks: Masks, allowed: Array, one_sided: Array, fitness: str, how: Evolution) -> BitList:
    """Plain differential evolution of a list of up to four conditions, in the `allowed` slots of `OPENING`."""

    def decode(genes: Array) -> BitList:
        labels, slots = jnp.split(genes, [OPENING[0] + 1])
        slots = slot_of(slots.reshape(*OPENING, 4), masks, one_sided) * allowed[..., None]
        return BitList(slots, pick(labels, len(masks.blocks.weight)))

    return decode(evolve(key, lambda genes: FITNESS[fitness](confusion(decode(genes), masks)), OPENING_GENES, how))
