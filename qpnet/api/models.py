"""A trained model as users hold it. Networks and rule sets offer the same methods."""

import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from qpnet.data.dataset import Dataset
from qpnet.data.images import ImageRef
from qpnet.data.inputs import SHEET_EXTENSIONS, inputs, read_unlabelled
from qpnet.data.sheets import write_csv
from qpnet.errors import require
from qpnet.explain.values import Explanation, Prediction
from qpnet.runs.files import read_json, require_new_or_ours, write_text
from qpnet.runs.folder import RunFolder
from qpnet.settings import Settings

if TYPE_CHECKING:
    import pandas as pd

MOST_EXPLAINED = 5_000
PathLike: TypeAlias = str | os.PathLike[str]
Source: TypeAlias = "PathLike | Iterable[PathLike | ImageRef] | pd.DataFrame"
Items: TypeAlias = "list[ImageRef] | pd.DataFrame"


class Answers(NamedTuple):
    probabilities: np.ndarray  # [N, C]
    unfamiliar: np.ndarray  # [N]


class Model(ABC):
    classes: tuple[str, ...]
    settings: Settings
    synthetic: bool

    def predict(self, source: Source, *, masks: PathLike | None = None) -> list[Prediction]:
        """For image files, folders or a manifest; a model of a table takes a table's file or a DataFrame."""
        items = self.items(source, masks)
        answers = self.answer(items)
        return [
            Prediction(
                name, self.classes[shares.argmax()], dict(zip(self.classes, shares.tolist(), strict=True)), bool(odd)
            )
            for name, shares, odd in zip(names_of(items), *answers, strict=True)
        ]

    def explain(self, source: Source, *, masks: PathLike | None = None, region: str | None = None) -> Explanation:
        """Why one image, or one row, got its class."""
        items = self.items(source, masks)
        require(len(items) == 1, f"explain takes one item and got {len(items):,}. Use explain_all.")
        return self.explain_all(items, region=region)[0]

    def explain_all(
        self, source: Source, *, masks: PathLike | None = None, region: str | None = None
    ) -> list[Explanation]:
        require(
            region in (None, "cells", "heat", "gradient"), f"--region must be cells, heat or gradient; got {region!r}."
        )
        items = self.items(source, masks)
        require(
            len(items) <= MOST_EXPLAINED, f"At most {MOST_EXPLAINED:,} items are explained at once; got {len(items):,}."
        )
        explanations = self._explain(items, region)
        return [replace(each, anonymous=self.settings.anonymous, synthetic=self.synthetic) for each in explanations]

    def items(self, source: Source, masks: PathLike | None) -> Items:
        return image_items(source, masks, self.settings)

    @abstractmethod
    def answer(self, items: Items) -> Answers: ...

    @abstractmethod
    def answer_rows(self, dataset: Dataset, rows: np.ndarray) -> Answers: ...

    @abstractmethod
    def _explain(self, items: Items, region: str | None) -> list[Explanation]: ...

    @abstractmethod
    def description(self) -> dict[str, Any]:
        """The model itself as JSON values: its prototypes or its rules."""

    @abstractmethod
    def save(self, path: Path) -> None: ...


def listed_paths(source: Any) -> list[Any]:
    paths = [source] if isinstance(source, str | os.PathLike | ImageRef) else list(source)
    require(paths, "Give at least one file or folder.")
    return paths


def is_sheet(path: PathLike) -> bool:
    return str(path).lower().endswith(SHEET_EXTENSIONS) and not os.path.isdir(path)


def image_items(source: Source, masks: PathLike | None, settings: Settings) -> list[ImageRef]:
    """A manifest's images keep their crop boxes, and their masks unless others are given."""
    require(not hasattr(source, "columns"), "Images are needed here, not a table.")
    folder, refs = None if masks is None else str(masks), []
    for kind, group in itertools.groupby(
        listed_paths(source), lambda item: isinstance(item, ImageRef) or is_sheet(item)
    ):
        if not kind:
            refs += inputs(list(group), folder)
            continue
        for item in group:
            listed = [item] if isinstance(item, ImageRef) else read_unlabelled(item, settings, ())
            found = inputs([ref.path for ref in listed], folder) if folder else listed
            refs += [replace(ref, mask=other.mask) for ref, other in zip(listed, found, strict=True)]
    return refs


def names_of(items: Items) -> list[str]:
    return [ref.path for ref in items] if isinstance(items, list) else [f"row {row}" for row in items.index]


def items_of(dataset: Dataset, rows: np.ndarray) -> Items:
    if dataset.table is None:
        return [(dataset.refs or [])[row] for row in rows]
    return dataset.table.iloc[rows].set_axis(np.char.replace(dataset.names[rows], "row ", ""))


def load(run: PathLike, checkpoint: str | int | None = None) -> Model:
    """The model of a run folder. `checkpoint` picks a kept one instead: an epoch, "best" or "last"."""
    folder = RunFolder.open(run)
    if checkpoint is None:
        require(
            folder.finished,
            f"{run} is not finished. Resume it with its train command, or pick a kept model with --checkpoint best.",
        )
    path = folder.model if checkpoint is None else folder.checkpoint(str(checkpoint))
    return open_model(path, folder.settings, folder.header["synthetic"])


def open_model(path: Path, settings: Settings, synthetic: bool) -> Model:
    if read_json(path / "model.json")["kind"] == "rules":
        from qpnet.api.rule_models import RuleModel

        return RuleModel.open(path, settings, synthetic)
    from qpnet.api.network_models import NetworkModel

    return NetworkModel.open(path, settings, synthetic)


def predict(
    run: PathLike, source: Source, *, masks: PathLike | None = None, out: PathLike | None = None
) -> list[Prediction]:
    """`out` gets the predictions as CSV."""
    columns = ["path", "label", "unfamiliar"]
    if out is not None:
        require_new_or_ours(out, ",".join(columns))
    model = load(run)
    predictions = model.predict(source, masks=masks)
    if out is not None:
        lines = ([each.path, each.label, each.unfamiliar, *each.probabilities.values()] for each in predictions)
        write_csv(Path(out), [*columns, *(f"probability {name}" for name in model.classes)], lines)
    return predictions


def explain(
    run: PathLike, source: Source, out: PathLike | None, *, masks: PathLike | None, region: str | None, anonymous: bool
) -> list[Explanation]:
    """`out` gets the page."""
    from qpnet.report.pages import EXPLANATION_OPENING, explanation_page

    if out is not None:
        require_new_or_ours(out, EXPLANATION_OPENING)
    explanations = load(run).explain_all(source, masks=masks, region=region)
    if out is not None:
        write_text(Path(out), explanation_page(explanations, anonymous=anonymous))
    return explanations
