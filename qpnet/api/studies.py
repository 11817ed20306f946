"""`study`: a grid of models, backbones and seeds on one split or on folds, and the network paper's tables for it."""

import itertools
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qpnet import scores as metrics
from qpnet.api.comparison import Outcomes, outcomes, tests_between
from qpnet.api.models import PathLike
from qpnet.api.training import announce, fitter_for, require_outside, run_job, start_devices
from qpnet.assess.audit import audit
from qpnet.data import loading
from qpnet.data.dataset import Dataset
from qpnet.data.record import record
from qpnet.errors import UserError, require
from qpnet.evo.settings import RuleSettings
from qpnet.progress import note
from qpnet.report.tables import write_study
from qpnet.runs.folder import RunFolder
from qpnet.settings import DESCRIPTORS, Settings
from qpnet.training.devices import Devices

FIGURES = "accuracy", "precision", "recall", "f1", "mcc"


class Entry(NamedTuple):
    """One line of Table 1. It has a cell for each seed and fold."""

    model: str
    backbone: str | None

    @property
    def name(self) -> str:
        return "-".join(filter(None, self))


def study(
    data: PathLike,
    out: PathLike,
    *,
    models: str | Sequence[str] = ("quasi", "blackbox"),
    backbones: str | Sequence[str] = (),
    seeds: int | Sequence[int] = 1,
    folds: int | None = None,
    config: PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """`seeds` is a count, starting at the `seed` option, or a list. The `seed` option alone decides the split.

    Each cell is a run folder under `out/cells`. Finished ones are kept, and one that fails does not stop the others.
    """
    models, backbones = (list(dict.fromkeys(v.split(",") if isinstance(v, str) else v)) for v in (models, backbones))
    require(models and "model" not in options, "Name the study's models with --models.")
    base = Settings.of(options | {"model": next((model for model in models if model != "rules"), "rules")}, config)
    backbones, place = backbones or [base.backbone], Path(out).expanduser().absolute()
    seeds = range(base.seed, base.seed + seeds) if isinstance(seeds, int) else list(dict.fromkeys(seeds))
    entries = list(dict.fromkeys(Entry(m, None if m == "rules" else b) for b in backbones for m in models))
    plans = {(entry, seed): _cell_settings(base, entry, seed) for entry in entries for seed in seeds}
    require(plans, "--seeds must be at least 1.")
    require(
        len(backbones) == 1 or base.weights in (None, "none"), "--weights fits one backbone, and the study has several."
    )
    require(base.features in DESCRIPTORS, f"In a study, --features must be {' or '.join(DESCRIPTORS)}.")
    require(
        not (base.distributed or base.coordinator),
        "A study runs on one host. Leave out --distributed and --coordinator.",
    )
    usable = not place.exists() or (place.is_dir() and ((place / "cells").is_dir() or not any(place.iterdir())))
    require(usable, f"--out {out} is not empty and is not a study. Name a new or an empty folder.")
    require_outside(out, data)

    devices = start_devices(base)
    if folds is None:
        parts = [loading.load(str(data), base, size=base.image_size, seed=base.seed)]
    else:
        parts = loading.folds(
            loading.load_unsplit(str(data), base, size=base.image_size), folds, base.seed, base.validation_share
        )
    announce(parts[0])
    cells = {
        (entry, seed, fold): RunFolder(
            place / "cells" / f"{entry.name}-seed{seed}{f'-fold{fold + 1}' if folds else ''}"
        )
        for (entry, seed), fold in itertools.product(plans, range(len(parts)))
    }
    records = [record(part) for part in parts]
    for (entry, seed, fold), folder in cells.items():
        difference = folder.started and folder.difference(plans[entry, seed], records[fold], {})
        require(
            not difference, f"{out} holds another study: in {folder.path.name}, {difference}. Choose another --out."
        )
    failed = {}
    for (entry, seed, fold), folder in cells.items():
        if not folder.finished and (failure := _train_cell(parts[fold], plans[entry, seed], devices, folder)):
            failed[folder.path.name] = failure

    whole = {key: [cells[*key, fold] for fold in range(len(parts))] for key in plans}
    whole = {key: folders for key, folders in whole.items() if all(folder.finished for folder in folders)}
    require(whole, f"Every cell of the study failed. The first: {next(iter(failed.values()), '')}")
    result = _results(whole) | {"failed": failed, "classes": list(parts[0].classes), "folds": folds}
    result |= {
        "synthetic": parts[0].synthetic,
        "findings": [{"kind": f.kind, "message": f.message} for f in audit(parts[0], quick=True)],
    }
    write_study(place, result)
    return result | {"report": str(place / "report.html")}


def _cell_settings(base: Settings, entry: Entry, seed: int) -> Settings:
    """Each kind of model takes its own options, so adding a kind to a study leaves the other's cells as they are."""
    if entry.backbone:
        unused = {
            name: getattr(Settings, name) for name in (*(f.name for f in fields(RuleSettings)), "features", "baselines")
        }
        return replace(base, model=entry.model, backbone=entry.backbone, seed=seed, **unused)  # type: ignore[arg-type]
    return replace(
        base, model="rules", seed=seed, backbone=Settings.backbone, recipe="paper" if base.recipe == "paper" else None
    )


def _train_cell(dataset: Dataset, settings: Settings, devices: Devices, folder: RunFolder) -> str | None:
    """Returns the cause, if it fails."""
    note(f"Cell {folder.path.name}")
    try:
        run_job(dataset, settings, devices, fitter_for(dataset, settings, devices), folder.path, report=False)
    except Exception as error:
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        note(f"{folder.path.name} failed: {cause}")
        return cause
    return None


def _results(cells: dict[tuple[Entry, int], list[RunFolder]]) -> dict[str, Any]:
    """The tests take each entry's first seed, with its folds joined so that every item counts once."""
    entries = list(dict.fromkeys(entry for entry, _ in cells))
    by_entry = {entry: [folders for (own, _), folders in cells.items() if own == entry] for entry in entries}
    joined = {
        entry.name: Outcomes(*map(np.concatenate, zip(*map(outcomes, seeds[0]), strict=True)))
        for entry, seeds in by_entry.items()
    }
    lead = "quasi" if any(entry.model == "quasi" for entry in entries) else entries[0].model
    pairs = [
        (a.name, b.name)
        for a, b in itertools.permutations(entries, 2)
        if a.model == lead and (b.model != lead) and (a.backbone == b.backbone or None in (a.backbone, b.backbone))
    ]
    pairs = pairs or list(itertools.combinations(joined, 2))
    return {"rows": [_row(entry, seeds) for entry, seeds in by_entry.items()], "tests": tests_between(joined, pairs)}


def _row(entry: Entry, seeds: list[list[RunFolder]]) -> dict[str, Any]:
    """Precision, recall and F1 are means over the classes."""
    runs = [folder.read("scores.json") for folders in seeds for folder in folders]
    confusions = np.array([run["confusion"] for run in runs])
    figures = {name: getattr(metrics, name)(confusions).reshape(len(runs), -1).mean(1) for name in FIGURES}
    history = runs[0].get("history", [])
    projections = [[line["projection"] for line in run.get("history", []) if "projection" in line] for run in runs]
    row = {"name": entry.name, "model": entry.model, "backbone": entry.backbone, "runs": len(runs)}
    return (
        row
        | {name: float(values.mean()) for name, values in figures.items()}
        | {
            "deviation": {
                name: float(values.std(ddof=1)) if len(runs) > 1 else None for name, values in figures.items()
            },
            "confusion": confusions[: len(seeds[0])].sum(0).tolist(),
            "curve": [
                [line["epoch"], line["validation_accuracy"]] for line in history if "validation_accuracy" in line
            ],
            "projection": {
                key: float(np.mean([each[-1][key] for each in projections]))
                for key in ("accuracy_before", "accuracy_after")
            }
            if all(projections)
            else None,
        }
    )
