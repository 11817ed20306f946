"""`evaluate`: a run's scores on its own data or on other data."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np

from qpnet.api.models import Answers, Model, PathLike, load
from qpnet.assess.scoring import score
from qpnet.data.dataset import SPLITS, Dataset
from qpnet.data.loading import load_for_scoring
from qpnet.data.record import outline, restore
from qpnet.data.settings import DataSettings
from qpnet.data.sheets import write_csv
from qpnet.data.words import split_named
from qpnet.errors import require
from qpnet.progress import note
from qpnet.runs.files import require_new_or_ours
from qpnet.runs.folder import RunFolder
from qpnet.settings import Settings, flag

FIXED_BY_THE_MODEL = "window", "masks"


def evaluate(
    run: PathLike,
    data: PathLike | None = None,
    *,
    split: str | None = None,
    checkpoint: str | int | None = None,
    by: Sequence[str] = (),
    include_seen: bool = False,
    out: PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Scores the run's own test split, or `data` (its test split if it names one, else all of it).

    A `checkpoint` is scored on validation data unless `split` says otherwise: choosing one by its test score would
    spend the test set. `out` gets each item's prediction as CSV, and `options` are those of `DataSettings`.
    """
    folder, model = RunFolder.open(run), load(run, checkpoint)
    model.settings = settings = _reading(folder, options)
    if data is None:
        split = split or ("test" if checkpoint is None else "validation")
        split = split_named(split) or split
        require(split in (*SPLITS, "all"), f"--split must be train, validation, test or all; got {split!r}.")
        dataset = restore(folder.data, settings, size=settings.image_size)
        rows = np.flatnonzero(dataset.splits != "dropped") if split == "all" else dataset.rows(split)
        require(len(rows), f"{run} has no {split} split.")
    else:
        dataset = _other_data(folder, str(data), settings, split, include_seen)
        rows, split = dataset.rows("test"), split or "test"
        for line in dataset.notes:
            note(line)
    if out is not None:
        require_new_or_ours(out, "path,label,predicted,")
    answers = model.answer_rows(dataset, rows)
    result = scores_of(model, dataset, rows, answers, split, [by] if isinstance(by, str) else by)
    if out is not None:
        _write_predictions(out, dataset, rows, answers)
    stored = folder.read("scores.json") if folder.finished and checkpoint is None else {}
    own = {key: stored[key] for key in ("train_mcc", "runs") if key in stored}
    counts = counts_of(outline(folder.data)) | ({} if data is None else {"test": len(rows)})
    return (
        result
        | own
        | {"counts": counts}
        | ({} if checkpoint is None else {"checkpoint": folder.checkpoint(str(checkpoint)).name})
    )


def _reading(folder: RunFolder, options: dict[str, Any]) -> Settings:
    """The run's way of reading data, with the given changes."""
    allowed = [field.name for field in fields(DataSettings) if field.name not in FIXED_BY_THE_MODEL]
    refused = [flag(name) for name in options if name not in allowed]
    require(
        not refused, f"{', '.join(refused)}: not an option of evaluate. The run decides how its model reads images."
    )
    return Settings.of(asdict(folder.settings) | options)


def _other_data(folder: RunFolder, data: str, settings: Settings, split: str | None, include_seen: bool) -> Dataset:
    own = outline(folder.data)
    seen = np.isin(own.splits, ("train", "validation"))
    dataset = load_for_scoring(
        data,
        settings,
        size=settings.image_size,
        classes=own.classes,
        seen_digests=own.digests[seen].tolist(),
        seen_patients=own.patients[seen].tolist(),
        split=split,
        include_seen=include_seen,
        features=folder.data["features"],
        categories=folder.data["categories"],
    )
    kinds = "a table", "images"
    trained_on, given = kinds[not folder.data["features"]], kinds[dataset.table is None]
    require(trained_on == given, f"{folder.path} was trained on {trained_on}, and {data} is {given}.")
    return dataset


def counts_of(dataset: Dataset) -> dict[str, int]:
    return {split: len(dataset.rows(split)) for split in SPLITS}


def scores_of(
    model: Model, dataset: Dataset, rows: np.ndarray, answers: Answers, split: str, by: Sequence[str] = ()
) -> dict[str, Any]:
    return {
        "model": model.settings.model,
        "recipe": model.settings.recipe_name,
        "classes": list(model.classes),
        "split": split,
        "synthetic": dataset.synthetic,
        **score(dataset, rows, answers.probabilities, by),
        "unfamiliar": float(answers.unfamiliar.mean()),
        "counts": counts_of(dataset),
        "notes": list(dataset.notes),
        "skipped": dict(dataset.skipped),
        **model.description(),
    }


def _write_predictions(out: PathLike, dataset: Dataset, rows: np.ndarray, answers: Answers) -> None:
    classes = dataset.classes
    header = ["path", "label", "predicted", "patient", "unfamiliar", *(f"probability {name}" for name in classes)]
    lines = (
        [
            str(dataset.names[row]),
            classes[dataset.labels[row]],
            classes[shares.argmax()],
            str(dataset.patients[row]),
            bool(odd),
            *shares.tolist(),
        ]
        for row, shares, odd in zip(rows, *answers, strict=True)
    )
    write_csv(Path(out), header, lines)
