"""Each recipe's search from columns to rule sets: preparing the rows, running on all devices, reading the result."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from qpnet.errors import require
from qpnet.evo import derex
from qpnet.evo.annealing import Plan, search_lists
from qpnet.evo.blocks import lay_out
from qpnet.evo.conditions import Condition
from qpnet.evo.differential import Evolution
from qpnet.evo.grid import Grid, Masks, pack
from qpnet.evo.rules import Rule, RuleSet
from qpnet.evo.task import Task
from qpnet.evo.tidying import rule_set

LIST_RUNS, PAPER_RUNS = 4, 25
MOST_VARIABLES, MOST_SLOTS = 2_000, 400
CAPACITY = 24  # Lists up to this long share one compiled search.


def run_keys(seed: int, runs: int) -> jax.Array:
    """A key for each run, spread over this host's devices. Spare runs fill the last device."""
    devices = jax.local_devices()[:runs]
    keys = np.random.SeedSequence(seed).generate_state(2 * (runs + -runs % len(devices))).reshape(-1, 2)
    return jax.random.wrap_key_data(jax.device_put(keys, NamedSharding(Mesh(devices, "runs"), PartitionSpec("runs"))))


def paper_problem(task: Task, variables: list[derex.Variable]) -> tuple[Any, ...]:
    """The arguments of `derex.search_sets` after the keys."""
    rows, blocks = lay_out(task.labels, len(task.classes), np.ones(task.rows, bool), len(variables), task.seed)
    form = derex.Form.of(task.settings, variables, len(task.classes), task.one_sided)
    require(form.rules > 1, "--recipe paper has no ELSE line of its own, so --max-rules must be at least 2.")
    require(
        len(variables) <= MOST_VARIABLES and form.rules * form.slots <= MOST_SLOTS,
        f"--recipe paper takes up to {MOST_VARIABLES:,} variables and {MOST_SLOTS} conditions, and this search has "
        f"{len(variables):,} and room for {form.rules * form.slots:,}. Use --recipe list, or fewer columns, "
        "a lower --max-rules or a higher --literal-threshold.",
    )
    levels = derex.levels_of(variables, task.columns, rows, blocks)
    return levels, form, task.settings.fitness, Evolution.of(task.settings)


def paper_runs(task: Task) -> list[RuleSet]:
    runs, variables = task.settings.runs or PAPER_RUNS, derex.variables_of(task.columns)
    if not variables:
        return [rule_set("paper", task.classes, [task.commonest])] * runs
    found = jax.device_get(derex.search_sets(run_keys(task.seed, runs), *paper_problem(task, variables)))
    each = (derex.Decoded(*(part[run] for part in found)) for run in range(runs))
    return [rule_set("paper", task.classes, derex.rules_of(decoded, variables)) for decoded in each]


def list_masks(task: Task, use: np.ndarray) -> tuple[list[Grid], Masks]:
    rows, blocks = lay_out(task.labels, len(task.classes), use, len(task.columns), task.seed)
    grids = [Grid.of(name, values[use], task.labels[use]) for name, values in task.columns.items()]
    return grids, pack(grids, list(task.columns.values()), rows, blocks)


def list_plan(task: Task, size: int, curve: bool = False) -> Plan:
    # Few rows allow few different lists, and a longer search would only fit their noise.
    effort = np.clip(task.rows / 5_000, 0.25, 1) * np.clip(len(task.columns) / 64, 1, 32)
    steps = int((800 + 160 * size) * effort)
    return Plan(size, task.settings.max_rules or size, steps, 1.0 if curve else 0.3, task.toll, task.one_sided)


def list_runs(task: Task, use: np.ndarray, size: int, *, curve: bool = False) -> list[list[RuleSet]]:
    """From the rows in `use`: for each run, its best list of at most 1, 2, … `size` conditions."""
    settings, runs = task.settings, task.settings.runs or LIST_RUNS
    grids, masks = list_masks(task, use)
    plan, how = list_plan(task, size, curve), Evolution.of(settings)
    found = search_lists(run_keys(task.seed, runs), masks, plan, max(size, CAPACITY), settings.fitness, how)
    (slots, labels), _, scores = jax.device_get(found)

    def best(run: int, most: int) -> RuleSet:
        length = scores[run, : most + 1].argmax()
        rules = read_list(slots[run, length], labels[run, length], grids) if length else [task.commonest]
        return rule_set("list", task.classes, rules)

    return [[best(run, most) for most in range(1, size + 1)] for run in range(runs)]


def read_list(slots: np.ndarray, labels: np.ndarray, grids: list[Grid]) -> list[Rule]:
    rules = []
    for rule, label in zip(slots.tolist(), labels.tolist(), strict=False):
        parts = [grids[column].condition(low, high, bool(inside)) for column, low, high, inside in rule if high]
        if parts and all(parts):
            rules.append(Rule(tuple(part for part in parts if isinstance(part, Condition)), label))
    return [*rules, Rule((), int(labels[-1]))]
