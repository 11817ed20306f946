"""Each fast kernel against the plain rule set that it stands for."""

from itertools import combinations, product

import jax
import numpy as np
import pytest

from qpnet.evo import blocks, derex
from qpnet.evo.annealing import search_lists
from qpnet.evo.bitlists import BitList, confusion, slot_of
from qpnet.evo.conditions import read_columns
from qpnet.evo.differential import Evolution
from qpnet.evo.exact import Vacancy, best_condition
from qpnet.evo.searches import list_masks, list_plan, paper_problem, read_list, run_keys
from qpnet.evo.settings import RuleSettings
from qpnet.evo.task import Task
from qpnet.evo.tidying import rule_set


@pytest.fixture
def task(messy):
    table, labels, classes = messy(0)
    columns = read_columns(table, {name: name in ("site", "id") for name in table})
    return Task(columns, labels, classes, RuleSettings(literal_threshold=0.85), seed=0)


def random_lists(masks, count):
    random = np.random.default_rng(0)
    slots = np.array(jax.jit(slot_of)(random.random((count, 4, 3, 4)), masks, False))
    return BitList(slots * (random.random((count, 4, 3, 1)) < 0.5), random.integers(0, 3, (count, 5)))


def test_bit_masks_count_what_the_plain_list_predicts(task):
    grids, masks = list_masks(task, np.ones(task.rows, bool))
    lists = random_lists(masks, 100)
    for slots, labels, table in zip(*lists, jax.jit(jax.vmap(confusion, (0, None)))(lists, masks), strict=True):
        assert np.array_equal(table, task.confusion(rule_set("list", task.classes, read_list(slots, labels, grids))))


def test_the_exact_step_finds_the_best_of_all_conditions(task):
    grids, masks = list_masks(task, np.ones(task.rows, bool))
    worths, columns = np.array([1.0, 2.0, 5.0]), jax.numpy.arange(len(grids))
    spans = [(column, *ends) for column, grid in enumerate(grids) for ends in combinations(range(grid.last + 1), 2)]
    every = np.array([(*span, inside) for span, inside in product(spans, (0, 1))])

    @jax.jit
    def merits(rules, masks):
        def merit(slot):
            return confusion(rules._replace(slots=rules.slots.at[1, 0].set(slot)), masks).diagonal() @ worths

        found = best_condition(Vacancy.of(rules, 1, masks), columns, worths, 0.0, masks)
        return merit(found), jax.vmap(merit)(every).max()

    for slots, labels in zip(*random_lists(masks, 12), strict=True):
        slots[1, :2] = (0, 0, 0, 0), (3, 0, 12, 1)
        found, best = merits(BitList(slots, labels), masks)
        assert found == best


def test_the_paper_kernel_classifies_as_its_printed_rules_do(task):
    variables = derex.variables_of(task.columns)
    levels, form, *_ = paper_problem(task, variables)
    levels = jax.device_put(levels)
    genes = np.random.default_rng(0).random((60, form.rules * (2 + 4 * len(variables))))
    decoded = jax.device_get(jax.jit(jax.vmap(lambda genes: derex.decode(genes, levels, form)))(genes))
    tables = jax.jit(jax.vmap(lambda rules: derex.confusion(rules, levels, form.gaps)))(decoded)
    plain = [derex.rules_of(derex.Decoded(*parts), variables) for parts in zip(*decoded, strict=True)]
    moved = [
        np.abs(task.confusion(rule_set("paper", task.classes, rules)) - table).sum() / 2 / task.rows
        for rules, table in zip(plain, tables, strict=True)
    ]
    assert np.mean(moved) < 0.01  # Printing rounds the constants, which moves the odd item.


def test_a_sample_of_a_large_table_keeps_rare_classes_whole_and_stands_for_all_rows():
    labels = np.repeat([0, 1], [200_000, 300])
    rows, layout = blocks.lay_out(labels, 2, np.ones(len(labels), bool), columns=5, seed=0)
    assert (rows >= 0).sum() <= blocks.MOST_ROWS
    assert np.isin(np.flatnonzero(labels), rows).all()
    np.testing.assert_allclose(layout.confusion((rows >= 0).sum(1)[None])[:, 0], [200_000, 300])


def test_both_searches_lower_for_gpu_and_tpu_as_one_program(task):
    keys, how, platforms = run_keys(0, 4), Evolution.of(task.settings), ["cuda", "tpu"]
    calls = {
        search_lists: (list_masks(task, np.ones(task.rows, bool))[1], list_plan(task, 4), 24, "mcc", how),
        derex.search_sets: paper_problem(task, derex.variables_of(task.columns)),
    }
    for search, arguments in calls.items():
        exported = jax.export.export(search, platforms=platforms)(keys, *arguments)
        assert list(exported.platforms) == platforms
        assert "callback" not in exported.mlir_module()
