"""Fits a rule set, and gathers the figures of the rule paper's Table 5 and 6."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
import pandas as pd

from qpnet import scores
from qpnet.api.models import Answers, load
from qpnet.api.rule_models import Measurer, RuleModel, column_ranges
from qpnet.api.training import Fitted, Fitter
from qpnet.data.dataset import Dataset
from qpnet.data.loading import load_unsplit
from qpnet.data.record import outline
from qpnet.data.settings import DataSettings
from qpnet.errors import require
from qpnet.evo.features import informative
from qpnet.evo.fitting import RuleFit, fit_rules
from qpnet.runs.folder import RunFolder
from qpnet.settings import DESCRIPTORS, INCIDENTAL, Settings, flag


def inherit(data: str, settings: Settings) -> tuple[Dataset, Settings]:
    """The data of the network named by `--features`, split as it was. With another split, the network would have been
    trained on the rules' test images."""
    require(
        RunFolder(settings.features).started,
        f"--features must be {', '.join(DESCRIPTORS)} or a network's run folder; got {settings.features!r}.",
    )
    folder = RunFolder.open(settings.features)
    names = ["image_size", *(field.name for field in fields(DataSettings) if field.name not in INCIDENTAL)]
    clashes = [
        flag(name) for name in settings.changed(names) if getattr(settings, name) != getattr(folder.settings, name)
    ]
    refusal = f"Rules over {settings.features} inherit its data and its split"
    require(not clashes, f"{refusal}, so {', '.join(clashes)} cannot differ. Leave that out.")
    settings = replace(settings, **{name: getattr(folder.settings, name) for name in names})
    given = load_unsplit(data, settings, size=settings.image_size)
    stored = outline(folder.data)
    # Images are matched by content, so their files may have moved or be listed in another order.
    ours, theirs = (np.lexsort((each.splits == "test", each.digests)) for each in (stored, given))
    contents = [np.sort(np.char.add(each.digests, np.array(each.classes)[each.labels])) for each in (stored, given)]
    require(
        np.array_equal(contents[0], contents[1]),
        f"{refusal}, but {data} holds other images or labels. Give {stored.origin}.",
    )
    splits = np.empty_like(stored.splits)
    splits[theirs] = stored.splits[ours]
    moved = int(((given.splits == "test") != (splits == "test")).sum()) if "test" in given.splits else 0
    require(not moved, f"{refusal}, but {data} puts {moved:,} images on the other side of it.")
    return replace(given, splits=splits, notes=stored.notes), settings


def rule_fitter(dataset: Dataset, settings: Settings) -> Fitter:
    measurer = _measurer(dataset, settings)

    def fit(_: RunFolder) -> Fitted:
        rows = np.flatnonzero(dataset.splits != "dropped")
        table, unfamiliar = (
            measurer.measure_rows(dataset, rows)
            if len(rows) < len(dataset) or dataset.table is None
            else (dataset.table, None)
        )
        splits, labels = dataset.splits[rows], dataset.labels[rows]
        known = splits != "test"
        training = informative(table[known]) if measurer.kind == "color64" else table[known]
        found = fit_rules(
            training,
            labels[known],
            dataset.classes,
            settings,
            recipe=settings.recipe_name,  # type: ignore[arg-type]
            seed=settings.seed,
            validation=splits[known] == "validation",
            one_sided=measurer.kind == "network",
        )
        model = RuleModel(found.best, measurer, list(table.columns), column_ranges(table[known]), dataset.synthetic)
        details = _details(found, (training, labels[known]), (table[~known], labels[~known]), settings)

        def answers(split: str) -> Answers:
            return model.answers(table[splits == split], None if unfamiliar is None else unfamiliar[splits == split])

        return Fitted(model, answers("test"), answers("validation") if "validation" in splits else None, details)

    return Fitter({}, fit)


def _measurer(dataset: Dataset, settings: Settings) -> Measurer:
    require(not settings.masks or settings.features not in DESCRIPTORS, "--masks is for networks, and rules over them.")
    if dataset.table is not None:
        require(not settings.changed(["features"]), f"--features is for images, and {dataset.origin} is a table.")
        return Measurer("table", settings)
    if settings.features in DESCRIPTORS:
        return Measurer(settings.features, settings)
    from qpnet.api.network_models import NetworkModel

    model = load(settings.features)
    require(isinstance(model, NetworkModel), f"--features {settings.features} holds rules. Give a network's run.")
    assert isinstance(model, NetworkModel)
    model.network.require_prototypes("to write rules over")
    return Measurer("network", settings, NetworkModel(model.network, settings, model.synthetic))


Part = tuple[pd.DataFrame, np.ndarray]


def _details(found: RuleFit, train: Part, test: Part, settings: Settings) -> dict[str, Any]:
    classes = len(found.best.classes)

    def confusion(rules: Any, part: Part) -> np.ndarray:
        return scores.confusion_matrix(part[1], rules.predict(part[0]), classes)

    def figures(matrix: np.ndarray, prefix: str = "") -> dict[str, float]:
        return {f"{prefix}{score.__name__}": float(score(matrix)) for score in (scores.accuracy, scores.mcc)}

    runs = [figures(confusion(run, train), "train_") | figures(confusion(run, test), "test_") for run in found.runs]
    matrices = {"train": confusion(found.best, train), "test": confusion(found.best, test)}
    matrices["all"] = matrices["train"] + matrices["test"]
    spread = pd.DataFrame(runs)
    details = {
        "train_mcc": float(scores.mcc(matrices["train"])),
        "runs": runs,
        "over_runs": {
            "mean": spread.mean().to_dict(),
            "best": spread.max().to_dict(),
            "deviation": spread.std().fillna(0).to_dict(),
        },
        "matrices": {name: {"confusion": matrix.tolist()} | figures(matrix) for name, matrix in matrices.items()},
        "recovered": {
            name: float(found.best.recovered(part[0]).mean()) for name, part in (("train", train), ("test", test))
        },
        "size_curve": found.curve,
    }
    if settings.baselines:
        from qpnet.assess.classifiers import baselines

        called = baselines(*train, test[0][train[0].columns], splits=max(found.best.conditions, 1), seed=settings.seed)
        details["baselines"] = {
            name: figures(scores.confusion_matrix(test[1], each, classes)) for name, each in called.items()
        }
    return details
