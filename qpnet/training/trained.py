"""A trained network as a value: all that predicting and explaining need, with nothing of the training data."""

import functools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from qpnet.data.dataset import Dataset
from qpnet.data.images import ImageRef, Prepared, prepare
from qpnet.data.settings import DataSettings
from qpnet.errors import UserError, require
from qpnet.network.architecture import Architecture
from qpnet.network.weights import Weights
from qpnet.training.calibration import fit_familiarity, log_softmax, strangeness
from qpnet.training.devices import Devices
from qpnet.training.encoder import Encoder
from qpnet.training.inputs import Inputs
from qpnet.training.sampling import sample
from qpnet.training.survey import Survey, survey

STATISTICS_IMAGES = 4096
READ_AT_ONCE = 512


@dataclass(frozen=True)
class Prototype:
    id: int  # From 1.
    label: int
    source: str  # The training image,
    row: int  # its place in the run's data,
    position: int  # and the patch's place in its map.


@dataclass(frozen=True, eq=False)
class Network:
    model: str
    architecture: Architecture
    classes: tuple[str, ...]
    weights: Weights  # With the backbone.
    prototypes: tuple[Prototype, ...]
    temperature: float
    window: str | None
    precision: str
    statistics: Weights = field(default_factory=dict)  # Of the training images: "familiarity" and "elsewhere".
    pictures: Sequence[np.ndarray] = ()  # Each prototype's source image, for showing.
    region: str = "cells"  # The kind of box that explanations use.
    rejected: tuple[tuple[int, int], ...] = ()  # The row and position of each patch that an expert has turned down.

    @functools.cached_property
    def encoder(self) -> Encoder:
        devices = Devices.find(self.precision, local=True)
        return Encoder(self.architecture.backbone, self.architecture.stride, self.weights["backbone"], devices)

    def inputs(self, pixels: np.ndarray, masks: np.ndarray | None) -> Inputs:
        return Inputs(pixels, masks if self.architecture.masked else None, self.encoder)

    def inputs_from(self, dataset: Dataset, settings: DataSettings) -> Inputs:
        """A data set's images, with their maps if training has left those in the cache."""
        assert dataset.pixels is not None
        return self.inputs(dataset.pixels, dataset.masks).cached(dataset.key, settings, compute=False)

    def survey(self, inputs: Inputs, rows: np.ndarray | None = None) -> Survey:
        return survey(
            self.architecture, self.weights, inputs, np.arange(inputs.pixels.shape[0]) if rows is None else rows
        )

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(log_softmax(logits / self.temperature))

    def unfamiliar(self, pooled: np.ndarray) -> np.ndarray:
        if not self.statistics:  # A checkpoint from the middle of training.
            return np.zeros(len(pooled), bool)
        return strangeness(self.statistics["familiarity"], pooled) > 1

    def prepare(self, ref: ImageRef) -> Prepared:
        require(
            ref.mask or not self.architecture.masked,
            f"{ref.path}: this model was trained with --masks, so it needs this image's mask. Give --masks FOLDER.",
        )
        ref = ref if self.architecture.masked else replace(ref, mask=None)
        return prepare(ref, self.window, self.architecture.image_size)

    def inputs_of(self, images: Sequence[Prepared]) -> Inputs:
        pixels = np.stack(np.broadcast_arrays(*(image.pixels for image in images)))
        return self.inputs(pixels, np.array([image.mask for image in images]) if self.architecture.masked else None)

    def read(self, refs: Sequence[ImageRef]) -> Iterator[Inputs]:
        """Any number of files, a bounded group at a time."""
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for start in range(0, len(refs), READ_AT_ONCE):
                yield self.inputs_of(list(pool.map(self.prepare, refs[start : start + READ_AT_ONCE])))

    def require_prototypes(self, purpose: str) -> None:
        if not self.prototypes:
            raise UserError(f"A black box has no prototypes {purpose}. Train with --model quasi.")


def prototypes_at(dataset: Dataset, anchors: dict[str, np.ndarray]) -> tuple[Prototype, ...]:
    places = zip(anchors.get("rows", ()), anchors.get("positions", ()), strict=True)
    return tuple(
        Prototype(number, int(dataset.labels[row]), str(dataset.names[row]), int(row), int(position))
        for number, (row, position) in enumerate(places, 1)
    )


def with_statistics(network: Network, dataset: Dataset, inputs: Inputs) -> Network:
    """Adds what a training image is like, and how much each prototype scores on the classes that are not its own."""
    train, held_out = (
        sample(dataset.rows(split), dataset.labels, STATISTICS_IMAGES) for split in ("train", "validation")
    )
    seen = network.survey(inputs, train)
    statistics: Weights = {"familiarity": fit_familiarity(seen.pooled, network.survey(inputs, held_out).pooled)}
    if network.prototypes:
        other = dataset.labels[train][:, None] != network.architecture.owners
        statistics["elsewhere"] = seen.similarities.mean(0, where=other)
    return replace(network, statistics=statistics)
