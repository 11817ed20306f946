"""The three recipes, and the list of epochs that each one comes to."""

import math
from dataclasses import dataclass, fields, replace
from typing import Literal

from qpnet.network.catalogue import BACKBONES, Variant
from qpnet.training.settings import NetworkSettings, parse_shape

# In an epoch: a small data set is gone through several times, or the schedule would be too short.
LEAST_STEPS = {"frozen": 100, "backbone": 50}
RAMP = {"warm": 0.04, "frozen": 0.04, "backbone": 0.15}  # The share of a stage over which its rate rises.
WARM_STEPS = 100, 400  # The warm start takes one epoch, within these bounds.
LARGEST_SIDE = 4  # Of a prototype, unless the user sets its shape.
FEW_IMAGES, FEW_IMAGES_DROPOUT = 100, 0.3  # A class with fewer is learned by heart unless more channels drop out.
MANY_IMAGES, DECAY = 200, 2e-3  # Until each class has this many, the added layers' weights are pulled toward zero.


@dataclass(frozen=True)
class Recipe:
    frozen_epochs: int  # On cached maps.
    backbone_epochs: int  # With the backbone trained too.
    stride: int = 16
    depth: int = 128
    kernel: int = 1
    optimizer: str = "adam"
    learning_rate: float = 6e-3
    backbone_learning_rate: float = 1.5e-4
    dropout: float = 0.1  # Of the backbone's channels.
    decay: float = 0.0  # This share of each of the added layers' kernels is added to its gradient.
    patience: int = 8
    projection_interval: int = 3  # In epochs, where prototypes are not anchored.
    anchor: bool = True
    warm: bool = True  # Without a warm start, the prototypes begin on arbitrary real patches.
    weights: str | None = None  # The backbone's usual ones.
    literal: bool = False  # As printed: an unscaled space, random prototypes, plain argmin, no class balance.


FROZEN = Recipe(frozen_epochs=6, backbone_epochs=0)
RECIPES = {
    "frozen": FROZEN,
    "finetune": replace(FROZEN, backbone_epochs=15),
    "paper": Recipe(
        frozen_epochs=0,
        backbone_epochs=50,
        stride=32,
        depth=512,
        kernel=2,
        optimizer="sgd",
        learning_rate=5e-3,
        backbone_learning_rate=5e-3,
        dropout=0.0,
        patience=4,
        projection_interval=5,
        anchor=False,
        literal=True,
    ),
}
REFIT = replace(FROZEN, frozen_epochs=2, learning_rate=FROZEN.learning_rate / 3)  # After prototypes are replaced.


def coarse(recipe: Recipe, settings: NetworkSettings) -> Recipe:
    """At stride 32 a cell is too large to point at a lesion, so the recipe serves accuracy alone."""
    if recipe.literal or settings.stride != 32:
        return recipe
    spec, shape = BACKBONES[settings.backbone], settings.prototype_shape
    widest = LARGEST_SIDE if shape in (None, "auto") else max(parse_shape(str(shape)))
    kernel = 2 if widest < spec.cells(settings.image_size, 32) else 1
    return replace(recipe, kernel=kernel, learning_rate=1e-3, warm=False, weights=spec.coarse_weights)


def guarded(recipe: Recipe, fewest: int) -> Recipe:
    """The recipe, with more against overfitting if the smallest class has only `fewest` images."""
    if recipe.literal or fewest >= MANY_IMAGES:
        return recipe
    return replace(recipe, decay=DECAY, dropout=FEW_IMAGES_DROPOUT if fewest < FEW_IMAGES else recipe.dropout)


def resolve(name: str, settings: NetworkSettings, fewest: int) -> Recipe:
    """The named recipe for data whose smallest class has `fewest` images, with whatever the user has set.

    `--epochs` counts the recipe's last stage.
    """
    recipe = guarded(coarse(RECIPES[name], settings), fewest)
    given = {field.name: getattr(settings, field.name, None) for field in fields(recipe)}
    given["anchor"] = recipe.anchor and settings.anchor
    if settings.epochs and recipe.backbone_epochs:
        given |= {"backbone_epochs": settings.epochs, "frozen_epochs": min(settings.epochs, recipe.frozen_epochs)}
    else:
        given["frozen_epochs"] = settings.epochs
    return replace(recipe, **{name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True)
class Epoch:
    stage: Literal["warm", "frozen", "backbone"]  # Each stage has its own optimiser and schedule.
    prototypes: Literal["none", "free", "anchored"]
    steps: int
    index: int  # Within the stage,
    count: int  # which has this many epochs.
    projects: bool = False  # At its end.
    yields_model: bool = False  # Whether it ends on a model that may be chosen: its prototypes are real patches.

    def rate(self, step: int) -> float:
        """The share of the peak learning rate: a short ramp, then a cosine over the stage."""
        done = (self.index * self.steps + step + 0.5) / (self.count * self.steps)
        return min(done / RAMP[self.stage], 1.0) * (1 + math.cos(math.pi * done)) / 2


def plan(recipe: Recipe, variant: Variant, images: int, batch_size: int) -> list[Epoch]:
    batches = -(-images // batch_size)
    epochs = []
    free = recipe.frozen_epochs // 3  # Epochs before anchoring.
    if variant.shape and not recipe.literal:
        warm = min(max(batches, WARM_STEPS[0]), WARM_STEPS[1]) if recipe.warm else 1  # Its end places the prototypes.
        epochs.append(Epoch("warm", "none", warm, 0, 1))
    stages: dict[Literal["frozen", "backbone"], int] = {
        "frozen": recipe.frozen_epochs,
        "backbone": recipe.backbone_epochs,
    }
    for stage, count in stages.items():
        steps = max(batches, LEAST_STEPS[stage])
        for index in range(count):
            epoch, last = Epoch(stage, "none", steps, index, count, yields_model=True), index == count - 1
            if variant.shape and recipe.anchor and (stage == "backbone" or index >= free):
                epoch = replace(epoch, prototypes="anchored", yields_model=last or not variant.tuned)
            elif variant.shape:
                projects = last or (index + 1) % (free if recipe.anchor else recipe.projection_interval) == 0
                epoch = replace(epoch, prototypes="free", projects=projects, yields_model=projects)
            epochs.append(epoch)
    return epochs


def refit_plan(images: int, batch_size: int) -> list[Epoch]:
    steps = min(max(-(-images // batch_size), LEAST_STEPS["frozen"]), WARM_STEPS[1])
    return [
        Epoch("frozen", "anchored", steps, index, REFIT.frozen_epochs, yields_model=True)
        for index in range(REFIT.frozen_epochs)
    ]
