"""From a table and its labels to a rule set: choosing the size, searching, and keeping the best run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
import pandas as pd

from qpnet.errors import require
from qpnet.evo.blocks import FITNESS
from qpnet.evo.conditions import read_columns
from qpnet.evo.rules import RuleSet
from qpnet.evo.searches import CAPACITY, list_runs, paper_runs
from qpnet.evo.settings import Recipe, RuleSettings
from qpnet.evo.task import Task
from qpnet.evo.tidying import tidied
from qpnet.scores import mcc

FOLDS = 5
FEW_ROWS = 2_500  # With fewer, one held-out fold is too noisy to pick a size, and all folds are cheap.
MOST_CLASSES, MOST_COLUMNS = 200, 20_000


@dataclass(frozen=True)
class RuleFit:
    best: RuleSet
    runs: list[RuleSet]
    curve: list[dict[str, float]]
    """`conditions`, `train_mcc` and `validation_mcc` for each size tried; empty when no size had to be picked."""


def fit_rules(
    table: pd.DataFrame,
    labels: np.ndarray,
    classes: Sequence[str],
    settings: RuleSettings,
    *,
    recipe: Recipe = "list",
    seed: int = 0,
    validation: np.ndarray | None = None,
    one_sided: bool = False,
) -> RuleFit:
    """Rules fitted on all the rows. `validation` marks those that pick a list's size when the settings give none.

    `labels` index `classes`. With `one_sided`, numeric conditions use only < and >.
    """
    require(recipe in get_args(Recipe), f"--recipe must be list or paper for rules, not {recipe!r}.")
    require(seed >= 0, f"--seed must not be negative, and is {seed}.")
    require(table.size, "Rules need a table with at least one row and one column besides the label.")
    require(len(labels) == len(table), f"The table has {len(table):,} rows but {len(labels):,} labels.")
    require(
        len(classes) <= MOST_CLASSES, f"Rules take up to {MOST_CLASSES} classes, not {len(classes):,}. Check --label."
    )
    require(table.shape[1] <= MOST_COLUMNS, f"Rules take up to {MOST_COLUMNS:,} columns, not {table.shape[1]:,}.")
    kinds = {str(name): not pd.api.types.is_any_real_numeric_dtype(kind) for name, kind in table.dtypes.items()}
    task = Task(read_columns(table, kinds), np.asarray(labels, np.int64), tuple(classes), settings, seed, one_sided)

    curve: list[dict[str, float]] = []
    if len(np.unique(labels)) == 1:
        runs = [RuleSet(recipe, task.classes, (task.commonest,))]
    elif recipe == "paper":
        runs = paper_runs(task)
    else:
        size = settings.max_conditions
        if size is None:
            size, curve = _pick_size(task, validation)
        runs = [sizes[-1] for sizes in list_runs(task, np.ones(len(table), bool), size)]
    best = _best(task, runs)
    runs[best] = tidied(runs[best], task)
    runs = [run.counted(task.columns, task.labels) for run in runs]
    return RuleFit(runs[best], runs, curve)


def _best(task: Task, runs: Sequence[RuleSet], among: np.ndarray | slice = slice(None)) -> int:
    merits = [(task.fitness(run, among), -run.thresholds) for run in runs]
    return merits.index(max(merits))


def _held_out(labels: np.ndarray, validation: np.ndarray | None, seed: int) -> list[np.ndarray]:
    if validation is not None and 0 < np.count_nonzero(validation) < len(labels):
        return [np.asarray(validation, bool)]
    fold = np.empty(len(labels), int)
    fold[np.lexsort((np.random.default_rng(seed).random(len(labels)), labels))] = np.arange(len(labels)) % FOLDS
    return [fold == each for each in range(min(FOLDS, len(labels)) if len(labels) < FEW_ROWS else 1)]


def _pick_size(task: Task, validation: np.ndarray | None) -> tuple[int, list[dict[str, float]]]:
    """The smallest size whose held-out fitness is within a quarter of a standard error of the best."""
    most = min(max(CAPACITY, 3 * len(task.classes)), max(2 * len(task.classes), task.rows // 20))
    seen, held = np.zeros((2, most, len(task.classes), len(task.classes)))
    for out in _held_out(task.labels, validation, task.seed):
        for index, runs in enumerate(zip(*list_runs(task, ~out, most, curve=True), strict=True)):
            best = runs[_best(task, runs, ~out)]
            seen[index] += task.confusion(best, ~out)
            held[index] += task.confusion(best, out)
    score = FITNESS[task.settings.fitness]
    merits = score(held)
    top = held[merits.argmax()]
    resampled = np.random.default_rng(task.seed).poisson(top, (200, *top.shape))
    size = 1 + int((merits >= merits.max() - score(resampled).std() / 4).argmax())
    return size, [
        {"conditions": index + 1, "train_mcc": float(mcc(seen[index])), "validation_mcc": float(mcc(held[index]))}
        for index in range(most)
    ]
