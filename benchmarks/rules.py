"""The rule searches beside SciPy's differential evolution, FIGS and ConTree.

    python -m benchmarks.rules [FEATURES.csv]

The table has numeric columns, `label` and `split` (train or test). Without one, a table of the rule paper's size is
generated. The peers need `pip install imodels pycontree`. Our times are warm; each note gives the first call's too.
"""

import sys
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import pandas as pd
from scipy.optimize import differential_evolution

from qpnet.evo.bitlists import OPENING, evolve_opening
from qpnet.evo.differential import Evolution
from qpnet.evo.fitting import RuleFit, fit_rules
from qpnet.evo.searches import PAPER_RUNS, list_masks, run_keys
from qpnet.evo.settings import Recipe, RuleSettings
from qpnet.evo.stages import generated_table
from qpnet.evo.task import Task
from qpnet.scores import confusion_matrix, mcc

T = TypeVar("T")
PAPER = RuleSettings()
CLASSES = ("0", "1")


class Part(NamedTuple):
    table: pd.DataFrame
    labels: np.ndarray

    def mcc(self, predicted: np.ndarray) -> float:
        return float(mcc(confusion_matrix(self.labels, predicted, len(CLASSES))))


def load(path: str | None) -> tuple[Part, Part]:
    if path is None:
        return Part(*generated_table()), Part(*generated_table(4_143, seed=1))
    frame = pd.read_csv(path)
    labels, classes = pd.factorize(frame.pop("label"), sort=True)
    if len(classes) != len(CLASSES):
        raise SystemExit(f"{path} has {len(classes)} classes, and this comparison needs two.")
    test = (frame.pop("split") == "test").to_numpy()
    return Part(frame[~test], labels[~test]), Part(frame[test], labels[test])


def timed(call: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def ours(train: Part, settings: RuleSettings, recipe: Recipe) -> tuple[RuleFit, float, float]:
    """The fit, its warm time and its first time."""
    (_, first), (fit, warm) = (timed(lambda: fit_rules(*train, CLASSES, settings, recipe=recipe)) for _ in range(2))
    return fit, warm, first


def sparse_loss(train: Part) -> Callable[[np.ndarray], float]:
    """−MCC of a DEREx genome in NumPy, in float32 and touching only the literals that are on.

    Its constants are spread evenly over each column's range, where ours follow the quantiles.
    """
    x = train.table.to_numpy().T
    x = np.ascontiguousarray((x - x.min(1, keepdims=True)) / np.maximum(np.ptp(x, 1, keepdims=True), 1e-30), np.float32)
    positive, rows = train.labels == 1, len(train.labels)
    positives, nothing = int(positive.sum()), np.zeros(rows, np.float32)

    def margin(literals: np.ndarray) -> np.ndarray:
        least = None
        for variable in np.flatnonzero(literals[:, 0] >= PAPER.literal_threshold):
            _, operator, a, b = literals[variable].tolist()
            operator = min(int(operator * 6), 5)
            value, bound = (x[variable], a) if operator < 4 else (np.abs(x[variable] - (a + b) / 2), abs(a - b) / 2)
            own = value - bound if operator % 2 else bound - value
            least = own if least is None else np.minimum(least, own, out=own)
        return nothing if least is None else least

    def loss(genes: np.ndarray) -> float:
        first, second = genes.reshape(2, -1)
        if (first[1] < 0.5) == (second[1] < 0.5):
            return 0.0
        yes, no = (second, first) if first[1] < 0.5 else (first, second)
        called = margin(yes[2:].reshape(-1, 4)) > margin(no[2:].reshape(-1, 4))
        calls, hits = int(np.count_nonzero(called)), int(np.count_nonzero(called & positive))
        spread = calls * (rows - calls) * positives * (rows - positives)
        return -(hits * rows - calls * positives) / spread**0.5 if spread else 0.0

    return loss


def scipy_runs(train: Part) -> list[Any]:
    loss, genes = sparse_loss(train), 2 * (2 + 4 * train.table.shape[1])
    return [
        differential_evolution(
            loss,
            [(0, 1)] * genes,
            strategy="currenttobest1bin",  # SciPy's name for Storn's rand-to-best/1/bin.
            init=np.random.default_rng(run).random((PAPER.population, genes)),
            maxiter=PAPER.generations,
            mutation=PAPER.mutation,
            recombination=PAPER.crossover,
            updating="deferred",
            polish=False,
            tol=0,
            seed=run,
        )
        for run in range(PAPER_RUNS)
    ]


def bit_mask_rate(train: Part) -> tuple[float, float]:
    """Rule sets scored a second by plain evolution of four conditions, and the time of the first call."""
    task = Task({name: column.to_numpy() for name, column in train.table.items()}, train.labels, CLASSES, PAPER, 0)
    _, masks = list_masks(task, np.ones(task.rows, bool))
    allowed, how, keys = np.ones(OPENING, bool), Evolution.of(PAPER), run_keys(0, PAPER_RUNS)
    search = jax.jit(jax.vmap(lambda key, masks: evolve_opening(key, masks, allowed, False, "mcc", how), (0, None)))
    first, warm = (timed(lambda: jax.block_until_ready(search(keys, masks)))[1] for _ in range(2))
    return len(keys) * how.population * (how.generations + 1) / warm, first


def row(work: str, ours: float | None, peer: str, theirs: float | None, unit: str, note: str) -> dict[str, Any]:
    ratio = (theirs / ours if unit == "s" else ours / theirs) if ours and theirs else None
    return {"work": work, "ours": ours, "peer": peer, "theirs": theirs, "unit": unit, "ratio": ratio, "note": note}


def against_scipy(train: Part) -> Iterator[dict[str, Any]]:
    fit, warm, first = ours(train, PAPER, "paper")
    results, seconds = timed(lambda: scipy_runs(train))
    means = np.mean([train.mcc(run.predict(train.table)) for run in fit.runs]), np.mean([-r.fun for r in results])
    note = f"mean training MCC {means[0]:.3f}, theirs {means[1]:.3f}; first call {first:.1f} s"
    yield row(f"{PAPER_RUNS} paper searches", warm, "SciPy DE", seconds, "s", note)

    rate, first = bit_mask_rate(train)
    theirs, note = sum(r.nfev for r in results) / seconds, f"4 conditions on bit masks; first call {first:.1f} s"
    yield row("plain differential evolution", rate, "SciPy DE", theirs, "rule sets/s", note)


def figs(splits: int) -> Any:
    from imodels import FIGSClassifier

    return FIGSClassifier(max_rules=splits, random_state=0)


def contree(splits: int) -> Any:
    from pycontree import ConTree

    return ConTree(max_depth=splits.bit_length(), time_limit=15)


def comparisons(features: str | None = None) -> Iterator[dict[str, Any]]:
    """A ratio above 1 means that we are faster. A peer that is not installed has None for its figures."""
    train, test = load(features)
    yield from against_scipy(train)
    for peer, package, build, size in (("FIGS", "imodels", figs, 12), ("ConTree", "pycontree", contree, 3)):
        work = f"a list of {size} conditions"
        if not find_spec(package):
            yield row(work, None, peer, None, "s", f"skipped: pip install {package}")
            continue
        fit, warm, first = ours(train, RuleSettings(max_conditions=size), "list")
        model = build(size)
        _, seconds = timed(lambda model=model: model.fit(train.table.to_numpy(), train.labels))
        scores = test.mcc(fit.best.predict(test.table)), test.mcc(model.predict(test.table.to_numpy()))
        note = f"test MCC {scores[0]:.3f} with {fit.best.thresholds} thresholds, theirs {scores[1]:.3f} with {size}"
        yield row(work, warm, peer, seconds, "s", f"{note}; first call {first:.1f} s")


if __name__ == "__main__":
    print(pd.DataFrame(comparisons(*sys.argv[1:2])).to_string(index=False, float_format="{:,.2f}".format))
