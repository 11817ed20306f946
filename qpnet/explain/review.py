"""What the report says about a network's prototypes. It draws on training and validation images, never on test ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from qpnet.data.dataset import Dataset
from qpnet.explain.anatomy import evidence_places
from qpnet.explain.evidence import contrasts, prototype_view, view
from qpnet.explain.faithfulness import deletion_test
from qpnet.explain.values import View, shown
from qpnet.training.inputs import Inputs
from qpnet.training.sampling import sample
from qpnet.training.survey import Survey
from qpnet.training.trained import Network

SEARCHED_IMAGES = 20_000
VALIDATION_IMAGES = 2_000
DELETION_IMAGES = 24
PURITY_NEIGHBOURS, PURE_FROM = 6, 3  # ProtoPNet's pruning test.
NEIGHBOURS = 3
PROTOTYPES_WITH_NEIGHBOURS = 100


@dataclass(frozen=True)
class Card:
    """One prototype in the gallery."""

    id: int
    label: str
    source: View
    purity: int  # How many of its nearest training images are of its class.
    impure: bool
    contribution: float  # Its share of the contrast that its class's validation images get.
    neighbours: dict[str, list[tuple[View, str, float]]]  # By split: the patch, its image's class, the similarity.


@dataclass(frozen=True)
class Review:
    cards: list[Card]
    places: list[dict[str, Any]]
    faithfulness: list[dict[str, Any]]
    region: str


def purity(network: Network, labels: np.ndarray, seen: Survey) -> tuple[np.ndarray, np.ndarray]:
    """For each prototype, how many of its nearest training images are of its class, and whether that is too few."""
    owners = network.architecture.owners
    own = (labels[np.argsort(seen.distances, 0)[:PURITY_NEIGHBOURS]] == owners).sum(0)
    return own, own < np.minimum(PURE_FROM, np.bincount(labels)[owners])


def searched_rows(dataset: Dataset) -> np.ndarray:
    return sample(dataset.rows("train"), dataset.labels, SEARCHED_IMAGES)


def review(network: Network, dataset: Dataset, inputs: Inputs) -> Review:
    assert dataset.pixels is not None
    pixels, labels, owners = dataset.pixels, dataset.labels, network.architecture.owners
    rows = {
        "train": searched_rows(dataset),
        "validation": sample(dataset.rows("validation"), labels, VALIDATION_IMAGES),
    }
    seen = {split: network.survey(inputs, chosen) for split, chosen in rows.items()}
    own, impure = purity(network, labels[rows["train"]], seen["train"])
    given = (
        np.maximum(contrasts(network, seen["validation"].similarities), 0)
        * (labels[rows["validation"], None] == owners)
    ).sum(0)
    shares = given / np.maximum(np.bincount(owners, given)[owners], 1e-12)

    def neighbours(index: int, split: str) -> list[tuple[View, str, float]]:
        found = []
        order = np.argsort(seen[split].distances[:, index])
        for item in order[rows[split][order] != network.prototypes[index].row][:NEIGHBOURS]:
            row, box = rows[split][item], network.architecture.boxes(seen[split].positions[item, index])
            patch = view(network, shown(pixels[row]), box, str(dataset.names[row]))
            found.append((patch, network.classes[labels[row]], float(seen[split].similarities[item, index])))
        return found

    cards = [
        Card(
            prototype.id,
            network.classes[prototype.label],
            prototype_view(network, index),
            int(own[index]),
            bool(impure[index]),
            float(shares[index]),
            {split: neighbours(index, split) for split in rows if index < PROTOTYPES_WITH_NEIGHBOURS},
        )
        for index, prototype in enumerate(network.prototypes)
    ]
    tested = np.random.default_rng(0).permutation(sample(rows["validation"], labels, DELETION_IMAGES))[:DELETION_IMAGES]
    faithfulness, region = deletion_test(
        network, pixels[tested], None if dataset.masks is None else dataset.masks[tested]
    )
    return Review(
        cards, evidence_places(network, dataset, rows["validation"], seen["validation"]), faithfulness, region
    )
