"""The `Model` of a rule set: over a table's columns, an image descriptor, or a network's similarity scores."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from qpnet.api.models import Answers, Items, Model, PathLike, Source, is_sheet, items_of, listed_paths, names_of
from qpnet.api.session import keep_compilations
from qpnet.data.dataset import Dataset
from qpnet.data.images import decode
from qpnet.data.inputs import read_unlabelled
from qpnet.errors import require
from qpnet.evo.rules import RuleSet
from qpnet.explain.values import Explanation, View, picture_of
from qpnet.runs.files import read_json, staged, write_json
from qpnet.settings import Settings

if TYPE_CHECKING:
    from qpnet.api.network_models import NetworkModel

RANGE_MARGIN = 0.25  # A value this share of the training range outside it is unfamiliar.


def prototype_column(number: int) -> str:
    return f"similarity to prototype {number}"


@dataclass(frozen=True)
class Measurer:
    """Turns items into the table that rules read."""

    kind: str  # "table", "network", or a descriptor's name.
    settings: Settings
    network: "NetworkModel | None" = None

    def measure(self, items: Items) -> tuple[pd.DataFrame, np.ndarray | None]:
        """The table and, where a network says so, which items are unfamiliar."""
        if not isinstance(items, list):
            return items, None
        if self.network:
            return self._similarities(self.network.survey(items))
        from qpnet.evo.features import describe

        keep_compilations(self.settings.cache_dir)
        return describe(items, functools.partial(decode, window=self.settings.window), self.kind), None  # type: ignore[arg-type]

    def measure_rows(self, dataset: Dataset, rows: np.ndarray) -> tuple[pd.DataFrame, np.ndarray | None]:
        if self.network:
            return self._similarities(self.network.survey_rows(dataset, rows))
        return self.measure(items_of(dataset, rows))

    def _similarities(self, seen: Any) -> tuple[pd.DataFrame, np.ndarray]:
        assert self.network
        names = [prototype_column(prototype.id) for prototype in self.network.network.prototypes]
        return pd.DataFrame(seen.similarities.astype(float), columns=names), self.network.answers(seen).unfamiliar


def column_ranges(table: pd.DataFrame) -> dict[str, dict[str, list[Any]]]:
    """What the training rows hold: each numeric column's least and greatest value, and each other one's categories."""
    numbers = table.select_dtypes("number")
    finite = {name: column[np.isfinite(column)] for name, column in numbers.items()}
    return {
        "numbers": {name: [float(c.min()), float(c.max())] if len(c) else [0.0, 0.0] for name, c in finite.items()},
        "categories": {name: table[name].dropna().unique().tolist() for name in table if name not in numbers},
    }


@dataclass(eq=False, repr=False)
class RuleModel(Model):
    rules: RuleSet
    measurer: Measurer
    columns: list[str]  # Of the training table.
    ranges: dict[str, dict[str, list[Any]]]
    synthetic: bool

    def __post_init__(self) -> None:
        self.classes, self.settings = self.rules.classes, self.measurer.settings

    def __repr__(self) -> str:
        return str(self.rules)

    @classmethod
    def open(cls, path: Path, settings: Settings, synthetic: bool) -> Self:
        saved, network = read_json(path / "model.json"), None
        if saved["features"] == "network":
            from qpnet.api.network_models import NetworkModel

            network = NetworkModel.open(path / "network", settings, synthetic)
        measurer = Measurer(saved["features"], settings, network)
        return cls(RuleSet.from_json(saved["rules"]), measurer, saved["columns"], saved["ranges"], synthetic)

    def save(self, path: Path) -> None:
        saved = {"kind": "rules", "features": self.measurer.kind, "columns": self.columns, "ranges": self.ranges}
        with staged(path) as place:
            write_json(place / "model.json", saved | {"rules": self.rules.to_json()})
            if self.measurer.network:
                self.measurer.network.save(place / "network")

    def items(self, source: Source, masks: PathLike | None) -> Items:
        if self.measurer.kind != "table":
            return super().items(source, masks)
        if isinstance(source, pd.DataFrame):
            return source
        paths = listed_paths(source)
        require(
            all(map(is_sheet, paths)), "This model was trained on a table. Give a CSV or xlsx file with its columns."
        )
        return pd.concat(
            read_unlabelled(path, self.settings, self.columns, self.ranges["categories"]) for path in paths
        )

    def answers(self, table: pd.DataFrame, unfamiliar: np.ndarray | None) -> Answers:
        return Answers(self.rules.probabilities(table), self._outside(table) if unfamiliar is None else unfamiliar)

    def answer(self, items: Items) -> Answers:
        return self.answers(*self.measurer.measure(items))

    def answer_rows(self, dataset: Dataset, rows: np.ndarray) -> Answers:
        return self.answers(*self.measurer.measure_rows(dataset, rows))

    def _outside(self, table: pd.DataFrame) -> np.ndarray:
        """Of a table only the columns that the rules read matter; of an image, everything that was measured."""
        outside, table = np.zeros(len(table), bool), table.rename(columns=str)
        for name in self.rules.columns if self.measurer.kind == "table" else self.columns:
            if name in self.ranges["categories"]:
                outside |= (
                    table[name].notna() & ~table[name].astype(str).isin(self.ranges["categories"][name])
                ).to_numpy()
            else:
                least, most = self.ranges["numbers"][name]
                values = pd.to_numeric(table[name].astype(object), errors="coerce").to_numpy(float)
                outside |= np.abs(values - (least + most) / 2) > (most - least) * (0.5 + RANGE_MARGIN) + 1e-9 * abs(
                    most
                )
        return outside

    def _explain(self, items: Items, region: str | None) -> list[Explanation]:
        table, unfamiliar = self.measurer.measure(items)
        explanations = []
        for number, (name, shares, odd) in enumerate(
            zip(names_of(items), *self.answers(table, unfamiliar), strict=True)
        ):
            probabilities = dict(zip(self.classes, shares.tolist(), strict=True))
            lines = tuple(self.rules.trace(table.iloc[[number]]))
            explanation = Explanation(name, self.classes[shares.argmax()], probabilities, bool(odd), lines=lines)
            if isinstance(items, list):
                ref = items[number]
                explanation = replace(
                    explanation, picture=picture_of(ref, self.settings.window), pairs=self._pairs(ref, region)
                )
            explanations.append(explanation)
        return explanations

    def _used_prototypes(self) -> list[int]:
        """As indices into the network's; none where the rules are not over a network."""
        return [self.columns.index(name) for name in self.rules.columns] if self.measurer.network else []

    def _pairs(self, ref: Any, region: str | None) -> dict[str, tuple[View, View]]:
        if not (used := self._used_prototypes()):
            return {}
        from qpnet.explain.evidence import explain

        assert self.measurer.network
        rows = explain(self.measurer.network.network, ref, region, used).evidence
        return {prototype_column(row.prototype): row.views for row in rows if row.views}

    def prototype_views(self) -> dict[str, View]:
        """The patch behind each column that the rules read."""
        if not self.measurer.network:
            return {}
        from qpnet.explain.evidence import prototype_view

        return {
            self.columns[index]: prototype_view(self.measurer.network.network, index)
            for index in self._used_prototypes()
        }

    def description(self) -> dict[str, Any]:
        described = {
            "rules": self.rules.lines(),
            "conditions": self.rules.conditions,
            "thresholds": self.rules.thresholds,
        }
        return described | (self.measurer.network.description() if self.measurer.network else {})
