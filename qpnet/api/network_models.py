"""The `Model` of a network."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from qpnet.api.models import Answers, Items, Model
from qpnet.api.session import keep_compilations
from qpnet.data.dataset import Dataset
from qpnet.explain import evidence
from qpnet.explain.values import Explanation
from qpnet.progress import progress
from qpnet.runs.networks import load_network, save_network
from qpnet.settings import Settings
from qpnet.training.survey import Survey
from qpnet.training.trained import READ_AT_ONCE, Network


@dataclass(eq=False, repr=False)
class NetworkModel(Model):
    network: Network
    settings: Settings
    synthetic: bool

    def __post_init__(self) -> None:
        self.classes = self.network.classes

    def __repr__(self) -> str:
        return f"<{self.network.model} on {self.network.architecture.backbone}, classes {list(self.classes)}>"

    @classmethod
    def open(cls, path: Path, settings: Settings, synthetic: bool) -> Self:
        keep_compilations(settings.cache_dir)
        return cls(load_network(path), settings, synthetic)

    def save(self, path: Path) -> None:
        save_network(path, self.network)

    def survey(self, items: Items) -> Survey:
        assert isinstance(items, list)
        return _joined(map(self.network.survey, self.network.read(items)), len(items))

    def survey_rows(self, dataset: Dataset, rows: np.ndarray) -> Survey:
        inputs, starts = self.network.inputs_from(dataset, self.settings), range(0, len(rows), READ_AT_ONCE)
        return _joined((self.network.survey(inputs, rows[start : start + READ_AT_ONCE]) for start in starts), len(rows))

    def answers(self, seen: Survey) -> Answers:
        return Answers(self.network.probabilities(seen.logits), self.network.unfamiliar(seen.pooled))

    def answer(self, items: Items) -> Answers:
        return self.answers(self.survey(items))

    def answer_rows(self, dataset: Dataset, rows: np.ndarray) -> Answers:
        return self.answers(self.survey_rows(dataset, rows))

    def _explain(self, items: Items, region: str | None) -> list[Explanation]:
        return [evidence.explain(self.network, ref, region) for ref in items]

    def description(self) -> dict[str, Any]:
        network = self.network
        prototypes = [{"id": p.id, "class": self.classes[p.label], "source": p.source} for p in network.prototypes]
        shape = {"prototype_shape": list(network.architecture.shape)} if prototypes else {}
        return {"backbone": network.architecture.backbone, "prototypes": prototypes, **shape}


def _joined(surveys: Iterable[Survey], images: int) -> Survey:
    parts = []
    with progress("Predicting", images) as advance:
        for part in surveys:
            parts.append(part)
            advance(len(part.logits))
    return Survey(*map(np.concatenate, zip(*parts, strict=True)))
