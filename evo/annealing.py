"""The search for a list: an evolved opening, grown by random edits that each end in one exact step.

Edits are accepted as in simulated annealing. Each condition has a price, which rises while the list is longer than
its target and falls while it is not, so weak conditions keep making room for better ones.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from qpnet.evo.bitlists import COLUMN, LOW, OPENING, BitList, all_or_none, confusion, evolve_opening, holding, slot_of
from qpnet.evo.blocks import FITNESS
from qpnet.evo.differential import Evolution, pick
from qpnet.evo.exact import Vacancy, best_condition, worth
from qpnet.evo.grid import Masks

SLOTS = 4
TRIED = 8  # The columns that one exact step looks at.
# The chances of an edit: start a rule, add a condition to one, or drop one. The rest only replace a condition.
START, ADD, DROP = 0.25, 0.2, 0.2
SEEDED = 0.85  # A new rule usually gets a random condition first, since few rules pay with only one.
FIRST_HEAT, LAST_HEAT = 0.3, 0.05  # In prices of a condition.
PRICE_TRAVEL = 25  # How far the price's logarithm can move in a whole search.


class Plan(NamedTuple):
    """What can change without a new compilation."""

    size: int
    max_rules: int
    steps: int
    ramp: float  # The share of the steps over which the target grows to `size`.
    toll: float  # The share of the remaining loss, 1 − fitness, that each threshold must remove.
    one_sided: bool


class Scored(NamedTuple):
    rules: BitList
    confusion: Array
    score: Array

    def toll(self, plan: Plan) -> Array:
        return -self.score * plan.toll


class Chain(NamedTuple):
    current: Scored
    price: Array
    records: Scored  # The best list seen of each length.


def _scored(rules: BitList, table: Array, plan: Plan, fitness: str) -> Scored:
    thresholds = (rules.filled.astype(jnp.int32) + (rules.slots[..., LOW] > 1)).sum()
    score = (FITNESS[fitness](table) - 1.001) * (1 + plan.toll * thresholds)  # Even a perfect list pays a little.
    return Scored(rules, table, jnp.where(rules.filled.any(1).sum() <= plan.max_rules, score, -jnp.inf))


def _edit(rules: BitList, chances: Array, order: Array, masks: Masks, plan: Plan) -> tuple[BitList, Array, Array]:
    """A random change to one rule. Returns the list, that rule, and its slot to refill (`SLOTS` for none)."""
    kind, place, label, relabel, seeded = chances[:5]
    starts, drops = (kind < START) | ~rules.filled.any(), kind > 1 - DROP
    rule, chosen = jnp.divmod((rules.filled * order).argmax(), SLOTS)
    rule = jnp.where(starts, rules.filled.sum(1).argmin(), rule)
    seed = slot_of(chances[5:9], masks, plan.one_sided) * (seeded < SEEDED)
    disturbed = (jnp.arange(SLOTS) == chosen)[:, None]
    slots = jnp.where(starts, seed[None] * disturbed, rules.slots[rule] * ~(disturbed & drops))

    filled = BitList(slots, rules.labels).filled
    wanted = filled ^ (starts | (kind < START + ADD))
    slot = jnp.where(wanted.any() | filled.any(), (order[rule] + wanted).argmax(), SLOTS)

    lines = jnp.arange(len(rules.labels))
    relabelled = (starts & (lines == rule)) | ((relabel < 0.02) & (lines == lines[-1]))
    labels = jnp.where(relabelled, pick(label, masks.blocks.classes), rules.labels)
    target = jnp.where(starts, pick(place, len(rules.slots)), rule)
    rest = lines - (lines > target)
    source = jnp.where(lines == target, rule, rest + (rest >= rule))
    return (
        BitList(jnp.where((source == rule)[:-1, None, None], slots[None], rules.slots[source[:-1]]), labels[source]),
        target,
        slot,
    )


def _trial(current: Scored, chances: Array, order: Array, masks: Masks, plan: Plan, fitness: str) -> Scored:
    rules, rule, slot = _edit(current.rules, chances[1:], order, masks, plan)
    refilled = (jnp.arange(len(order))[:, None] == rule) & (jnp.arange(SLOTS)[None] == slot)
    stride = jnp.maximum(masks.columns // TRIED, 1)
    columns = (pick(chances[0], masks.columns) + stride * jnp.arange(TRIED)) % masks.columns
    # The slot's own column is always among them, so that a condition can move a little.
    columns = jnp.where(
        (jnp.arange(TRIED) == 0) & (rules.filled & refilled).any(), rules.slots[rule, slot, COLUMN], columns
    )

    vacancy = Vacancy.of(rules._replace(slots=rules.slots * ~refilled[..., None]), rule, masks)
    toll = jnp.where(plan.one_sided, jnp.inf, current.toll(plan))
    found = best_condition(vacancy, columns, worth(current.confusion, fitness), toll, masks)
    rules = rules._replace(slots=jnp.where(refilled[..., None], found[None, None], rules.slots))
    meets = holding(found, masks) & all_or_none(rules.filled[rule].any())
    return _scored(rules, vacancy.confusion(meets, masks), plan, fitness)


def _recorded(records: Scored, new: Scored) -> Scored:
    better = (jnp.arange(len(records.score)) == new.rules.filled.sum()) & (new.score > records.score)
    return jax.vmap(lambda flag, kept: jax.tree.map(partial(jnp.where, flag), new, kept))(better, records)


def _step(key: Array, masks: Masks, plan: Plan, fitness: str, step: Array, chain: Chain) -> Chain:
    current, price, records = chain
    chances = jax.random.uniform(jax.random.fold_in(key, step), (11 + current.rules.filled.size,))
    trial = _trial(current, chances[1:11], chances[11:].reshape(-1, SLOTS), masks, plan, fitness)

    done, length = step / plan.steps, current.rules.filled.sum()
    heat = (price + current.toll(plan)) * (FIRST_HEAT + (LAST_HEAT - FIRST_HEAT) * done)
    gain = trial.score - current.score - price * (trial.rules.filled.sum() - length)
    current = jax.tree.map(partial(jnp.where, gain > heat * jnp.log(chances[0])), trial, current)
    too_long = length > jnp.ceil(plan.size * jnp.minimum(done / plan.ramp, 1))
    price = jnp.clip(
        price * (1 + jnp.where(too_long, PRICE_TRAVEL, -PRICE_TRAVEL) / plan.steps), current.toll(plan) / 10, 1
    )
    return Chain(current, price, _recorded(records, trial))


@partial(jax.jit, static_argnames=("capacity", "fitness", "how"))
def search_lists(keys: Array, masks: Masks, plan: Plan, capacity: int, fitness: str, how: Evolution) -> Scored:
    """For each key, the best list found of each length from 0 to `capacity`. A length never seen scores −inf."""
    spare = min(capacity, capacity // 2 + masks.blocks.classes) - OPENING[0]
    rule, slot = jnp.indices(OPENING)
    allowed = (slot * OPENING[0] + rule < plan.size) & (rule < plan.max_rules)

    def run(key: Array) -> Scored:
        first, second = jax.random.split(key)
        opening = evolve_opening(first, masks, allowed, plan.one_sided, fitness, how)
        slots = jnp.pad(opening.slots, ((spare, 0), (0, SLOTS - OPENING[1]), (0, 0)))
        start = _scored(BitList(slots, jnp.pad(opening.labels, (spare, 0))), confusion(opening, masks), plan, fitness)
        records = jax.tree.map(lambda part: jnp.repeat(part[None], capacity + 1, axis=0), start)
        scores = jnp.where(jnp.arange(capacity + 1) == allowed.sum(), start.score, -jnp.inf)
        chain = Chain(start, jnp.float32(0.01), records._replace(score=scores))
        return lax.fori_loop(0, plan.steps, partial(_step, second, masks, plan, fitness), chain).records

    return jax.vmap(run)(keys)
