"""Everything that one training needs, worked out from the settings and the data."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from qpnet.data.dataset import Dataset
from qpnet.data.settings import DataSettings
from qpnet.network.architecture import Architecture
from qpnet.network.catalogue import BACKBONES, Variant
from qpnet.network.weights import Weights
from qpnet.training.devices import Devices
from qpnet.training.encoder import Encoder
from qpnet.training.inputs import Inputs
from qpnet.training.projection import kinship
from qpnet.training.recipes import Epoch, Recipe
from qpnet.training.settings import NetworkSettings, parse_shape

PART_BYTES = 4e6  # Of maps, in one part of a batch on a CPU.
PART_PIXELS = 4 * 224 * 224  # Or of images, while the backbone is trained.


@dataclass(frozen=True, eq=False)
class Job:
    dataset: Dataset
    inputs: Inputs
    architecture: Architecture
    backbone: Weights
    recipe: Recipe
    variant: Variant
    epochs: list[Epoch]
    batch_size: int
    accumulate: int
    seed: int
    views: Inputs | None = None  # What steps on cached maps see in place of the training images: see `open_views`.

    @property
    def devices(self) -> Devices:
        return self.inputs.devices

    @functools.cached_property
    def train(self) -> np.ndarray:
        return self.dataset.rows("train")

    @functools.cached_property
    def kin(self) -> np.ndarray:
        return kinship(self.dataset, self.architecture.per_class)

    def parts(self, epoch: Epoch) -> int:
        """How many parts a step's batch is taken in. A CPU takes a few images at a time, to stay in its cache."""
        if not self.devices.single_cpu:
            return self.accumulate
        side = self.architecture.image_size
        map_bytes = 4 * math.prod(self.inputs.encoder.map_shape(side))
        room = PART_PIXELS / side**2 if epoch.stage == "backbone" else PART_BYTES / map_bytes
        return max(-(-self.batch_size // 2 ** max(int(math.log2(room)), 0)), self.accumulate)

    def step_inputs(self, epoch: Epoch) -> Inputs:
        return self.views if self.views and epoch.stage != "backbone" else self.inputs

    def step_rows(self, epoch: Epoch, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Where `step_inputs` holds these training images, or a random view of each."""
        if self.step_inputs(epoch) is self.inputs:
            return rows
        views = rng.integers(self.step_inputs(epoch).pixels.shape[0] // len(self.train), size=len(rows))
        return views * len(self.train) + np.searchsorted(self.train, rows)

    def inputs_under(self, weights: Weights) -> Inputs:
        """The images through these weights' own backbone, if they have trained one."""
        if "backbone" not in weights:
            return self.inputs
        architecture = self.architecture
        return self.inputs.through(
            Encoder(architecture.backbone, architecture.stride, weights["backbone"], self.devices)
        )


def design(
    settings: NetworkSettings, recipe: Recipe, variant: Variant, *, classes: int, fewest: int, masked: bool
) -> Architecture:
    """`fewest` is the number of distinct training images of the smallest class."""
    plain = not variant.shape and recipe.literal  # The paper's "base only": no added layers.
    kernel = 1 if plain else recipe.kernel
    side = BACKBONES[settings.backbone].cells(settings.image_size, recipe.stride) - kernel + 1
    if variant.shape and settings.prototype_shape not in (None, "auto"):
        shape = parse_shape(str(settings.prototype_shape))
    else:
        shape = (max(min((variant.shape or (1, 1))[0], side - 1), 1),) * 2
    per_class = min(settings.prototypes, fewest) if variant.shape else 0
    return Architecture(
        settings.backbone,
        recipe.stride,
        settings.image_size,
        classes,
        per_class,
        shape,
        depth=0 if plain else recipe.depth,
        kernel=kernel,
        scaled=not recipe.literal,
        masked=masked,
    )


def fewest_images(dataset: Dataset) -> int:
    train = dataset.rows("train")
    return min(len(set(dataset.digests[train[dataset.labels[train] == c]])) for c in range(len(dataset.classes)))


def open_inputs(
    dataset: Dataset, architecture: Architecture, backbone: Weights, devices: Devices, cache: DataSettings | None
) -> Inputs:
    """With `cache`, the maps are computed once and kept."""
    assert dataset.pixels is not None
    encoder = Encoder(architecture.backbone, architecture.stride, backbone, devices)
    inputs = Inputs(dataset.pixels, dataset.masks if architecture.masked else None, encoder)
    return inputs if cache is None else inputs.cached(dataset.key, cache)
