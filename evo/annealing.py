"""The search for a list: an evolved opening, grown by random edits that each end in one exact step.

Edits are accepted as in simulated annealing. Each condition has a price, which rises while the list is longer than
its target and falls while it is not, so weak conditions keep making room for better ones.
"""

import os
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from qpnet.evo.bitlists import (
    COLUMN,
    INSIDE,
    LOW,
    OPENING,
    BitList,
    confusion,
    count,
    everyone,
    evolve_opening,
    first_match,
    meeting,
    slot_of,
)
from qpnet.evo.blocks import FITNESS
from qpnet.evo.differential import Evolution, pick
from qpnet.evo.grid import EDGES, Masks

SLOTS = 4
TRIED = 8  # Columns that one exact step looks at.
GAIN_UNITS = 2.0**28  # Gains are summed as integers, so that no device's order of addition changes the result.


class Plan(NamedTuple):
    """What can change without a new compilation."""

    size: int
    max_rules: int
    steps: int
    ramp: float  # The share of the steps over which the target grows to `size`.
    toll: float  # The fitness that a threshold must earn.
    one_sided: bool
    p: Array


class Chain(NamedTuple):
    rules: BitList
    confusion: Array
    score: Array
    price: Array
    best: BitList  # The best list seen of each length.
    best_scores: Array


def worth(table: Array, fitness: str) -> Array:
    """Per class, the fitness gained by getting one more of its items right."""
    classes = len(table)
    smooth = table + 0.01 * table.sum(1, keepdims=True) / classes + 1e-3  # MCC has no slope where one class gets all.
    slope, errors = jax.grad(FITNESS[fitness])(smooth), smooth * (1 - jnp.eye(classes))
    return jnp.maximum(slope.diagonal() - (slope * errors).sum(1) / errors.sum(1), 1e-12)


def exact_step(
    rules: BitList, rule: Array, columns: Array, worths: Array, toll: Array, one_sided: Array, masks: Masks
) -> Array:
    """The best condition on any of `columns` to add to a rule, given what each class's items are worth."""
    own = jnp.arange(len(rules.slots)) == rule
    member, present = masks.blocks.member, masks.below[0, -1]
    meets, answers = meeting(rules.slots, masks), everyone(member.T[rules.labels] > 0)[:, None, :, 0, 0]
    others = rules.filled.any(1) & ~own
    with_and_without = meets[:, None] & everyone(jnp.stack([others | own, others], axis=1))
    decided = jnp.bitwise_xor(*first_match(with_and_without, answers[:, None]))

    worths *= masks.blocks.weight
    per_block = worths[member.argmax(1)]
    unit = GAIN_UNITS / (per_block * count(present, axis=0)).sum()
    signed = (jnp.where(answers[rule, 0] > 0, per_block, -per_block) * unit).astype(jnp.int32)
    below = (count(masks.across[columns] & decided[None, :, :, None], axis=1) * signed[None, :, None]).sum(1)

    # The gain of bins low .. high − 1 is gain[high] − gain[low], plus the total if the condition is their outside.
    gain = jnp.stack([-below, below])
    base = jnp.stack([below[:, -1:], jnp.zeros_like(below[:, -1:])])
    open_ended = gain - jnp.minimum(gain[..., :1], gain[..., 1:2])
    closed = gain - lax.cummin(gain, axis=2) - jnp.where(one_sided, 2 * GAIN_UNITS, toll * unit).astype(jnp.int32)
    options = jnp.stack([open_ended + base, closed + base])
    interval, inside, tried, high = jnp.unravel_index(options.argmax(), options.shape)
    starts = jnp.arange(EDGES) < jnp.where(interval, high, jnp.minimum(high, 2))
    low = jnp.where(starts, gain[inside, tried], jnp.iinfo(jnp.int32).max).argmin()
    return jnp.stack([columns[tried], low, high, inside]) * (high > 0)


def edit(rules: BitList, chances: Array, masks: Masks, plan: Plan) -> tuple[BitList, Array, Array, Array]:
    """A random change to one rule. Returns the list, that rule, its slot to refill and the column that slot had."""
    p = plan.p
    rule_count, classes = len(rules.slots), len(masks.blocks.weight)
    (kind, moves, place, label, relabels, which, first, second, source, borrows), fresh = chances[:10], chances[10:14]
    lengths = rules.filled.sum(1)
    born = (kind < p[0]) | (lengths.sum() == 0)
    donor_rule, donor_slot = jnp.divmod(_pick_among(rules.filled.ravel(), source), SLOTS)
    rule = jnp.where(born, lengths.argmin(), _pick_among(rules.filled.ravel(), which) // SLOTS)
    slots = rules.slots[rule] * ~born

    # One slot is disturbed: seeded in a new rule, sometimes emptied in an old one. The exact step refills another.
    borrowed = rules.slots[donor_rule, donor_slot]
    borrowed = borrowed.at[INSIDE].set(borrowed[INSIDE] ^ ((first < 0.5) & (lengths.sum() > 0)))
    seed = jnp.where(borrows < p[1], borrowed, slot_of(fresh, masks, plan.one_sided)) * (borrows < p[2])
    filled = slots[:, 2] > 0
    drops = ~born & (kind > 1 - p[3])
    disturbed = jnp.arange(SLOTS) == _pick_among(filled | born, first)
    slots = jnp.where(disturbed[:, None] & (born | drops), seed[None] * born, slots)
    filled = slots[:, 2] > 0
    adds = (born | (kind < p[0] + p[4])) & ~filled.all()
    slot = jnp.where(adds, filled.argmin(), _pick_among(filled, second))
    column = slots[slot, COLUMN]
    dies = drops & (~filled.any() | (borrows < p[5]))
    slots = slots.at[slot].set(0) * ~dies

    lines = jnp.arange(rule_count + 1)
    relabelled = (born & (lines == rule)) | ((relabels < 0.02) & (lines == rule_count))
    labels = jnp.where(relabelled, pick(label, classes), rules.labels)
    target = jnp.where(born | (moves < p[6]), pick(place, rule_count), rule)
    without = lines - (lines > target)
    order = jnp.where(lines == target, rule, without + (without >= rule))
    moved = BitList(rules.slots.at[rule].set(slots)[order[:-1]], labels[order])
    return moved, target, jnp.where(dies, SLOTS, slot), jnp.where(adds | (chances[14] < p[7]), -1, column)


def _pick_among(allowed: Array, chance: Array) -> Array:
    return (jnp.cumsum(allowed) > pick(chance, jnp.maximum(allowed.sum(), 1))).argmax()


def _step(key: Array, masks: Masks, plan: Plan, fitness: str, step: Array, chain: Chain) -> Chain:
    p = plan.p
    chances = jax.random.uniform(jax.random.fold_in(key, step), (16 + TRIED,))
    rules, rule, slot, column = edit(chain.rules, chances, masks, plan)
    columns = (
        pick(chances[16], masks.columns) + jnp.arange(TRIED) * jnp.maximum(masks.columns // TRIED, 1)
    ) % masks.columns
    columns = jnp.where((jnp.arange(TRIED) == 0) & (column >= 0), column, columns)
    found = exact_step(rules, rule, columns, worth(chain.confusion, fitness), plan.toll, plan.one_sided, masks)
    # Step 0 only scores the opening.
    rules = _choose(step > 0, rules._replace(slots=rules.slots.at[rule, slot].set(found, mode="drop")), chain.rules)

    table, length, before = confusion(rules, masks), rules.filled.sum(), chain.rules.filled.sum()
    score = FITNESS[fitness](table) - plan.toll * (length + (rules.slots[..., LOW] > 1).sum())
    score = jnp.where(rules.filled.any(1).sum() <= plan.max_rules, score, -jnp.inf)
    record = score > chain.best_scores.at[length].get(mode="fill", fill_value=jnp.inf)
    row = jnp.where(record, length, len(chain.best_scores))
    best = jax.tree.map(
        lambda kept, new: kept.at[row].set(new, mode="drop"), (chain.best, chain.best_scores), (rules, score)
    )

    done = step / plan.steps
    heat = (chain.price + plan.toll) * (p[8] * (1 - done) + p[9] * done)
    accepted = score - chain.score - chain.price * (length - before) >= heat * jnp.log(chances[15])
    too_long = before > jnp.ceil(plan.size * jnp.minimum(done / plan.ramp, 1))
    price = jnp.clip(chain.price * jnp.where(too_long, 1 + p[10], 1 - p[11]), plan.toll / 10, 0.5)
    return Chain(*_choose(accepted, (rules, table, score), chain[:3]), price, *best)


def _choose(flag, new, old):
    return jax.tree.map(partial(jnp.where, flag), new, old)


@partial(jax.jit, static_argnames=("capacity", "fitness", "how"))
def search_lists(
    keys: Array, masks: Masks, plan: Plan, capacity: int, fitness: str, how: Evolution
) -> tuple[BitList, Array]:
    """For each key, the best list found of each length from 0 to `capacity`, and their scores."""
    classes = len(masks.blocks.weight)
    rule_count = min(capacity, capacity // 2 + classes)
    rule, slot = jnp.indices(OPENING)
    allowed = (slot * OPENING[0] + rule < plan.size) & (rule < plan.max_rules)

    def run(key: Array) -> tuple[BitList, Array]:
        key = jax.random.split(key)
        opening = evolve_opening(key[0], masks, allowed, plan.one_sided, fitness, how)
        spare = rule_count - OPENING[0]
        rules = BitList(
            jnp.pad(opening.slots, ((spare, 0), (0, SLOTS - OPENING[1]), (0, 0))), jnp.pad(opening.labels, (spare, 0))
        )
        best = jax.tree.map(lambda part: jnp.zeros((capacity + 1, *part.shape), part.dtype), rules)
        unscored = jnp.full(capacity + 1, -jnp.inf, jnp.float32)
        chain = Chain(rules, jnp.ones((classes, classes)), unscored[0], jnp.float32(0.01), best, unscored)
        chain = lax.fori_loop(0, plan.steps, partial(_step, key[1], masks, plan, fitness), chain)
        return chain.best, chain.best_scores

    return jax.vmap(run)(keys)
