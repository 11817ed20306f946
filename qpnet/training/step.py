"""One training step, for every model and recipe."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from qpnet.network.architecture import Architecture
from qpnet.network.backbones import Backbone
from qpnet.network.distance import nearest, patches_at
from qpnet.network.head import allowed_positions, latent, pooled_logits
from qpnet.network.weights import Weights
from qpnet.training.augment import augment
from qpnet.training.inputs import Batch
from qpnet.training.losses import cross_entropy, prototype_loss

CLIP_NORM = 5.0


class State(NamedTuple):
    weights: Weights  # Holds the backbone only while that is trained.
    moments: Any  # The optimiser's.
    anchors: dict[str, Any]  # Of each prototype, once it has a source: "rows", "positions", "kin" and "windows".
    totals: Any  # Sums over the epoch so far: loss, images called right, images.


class Knobs(NamedTuple):
    """Numbers that may change without another compilation."""

    rate: Any
    backbone_rates: Any  # One for each of the backbone's tensors.
    cluster: Any
    separation: Any


@dataclass(frozen=True)
class Program:
    """What a compiled step depends on."""

    architecture: Architecture
    prototypes: str  # "none", "free" or "anchored"
    backbone: Backbone | None  # None when the batch holds maps.
    optimizer: str
    parts: int = 1

    def trained(self, weights: Weights) -> Weights:
        """The last layer is never among them."""
        names = ["added", "backbone", "linear" if self.prototypes == "none" else "prototypes"]
        return {name: weights[name] for name in names if name in weights}

    @property
    def transform(self) -> optax.GradientTransformation:
        direction = optax.scale_by_adam() if self.optimizer == "adam" else optax.trace(0.9)
        return optax.chain(optax.clip_by_global_norm(CLIP_NORM), direction)


def _encode(program: Program, weights: Weights, pixels: Array) -> Array:
    assert program.backbone
    return jnp.asarray(program.backbone.apply({"params": weights["backbone"]}, pixels))


def _prototypes(program: Program, weights: Weights, anchors: dict[str, Array], batch: Batch) -> tuple[Any, Any]:
    """The prototypes of this step, and the backbone's maps under each one's source patch.

    Sources are costly while the backbone moves, so each step recomputes those in "refreshed" and reuses the others.
    """
    if program.prototypes != "anchored":
        return weights.get("prototypes"), anchors.get("windows")
    windows = anchors["windows"]
    if program.backbone:
        positions = anchors["positions"][batch["refreshed"]][:, None]
        fresh = patches_at(_encode(program, weights, batch["sources"]), positions, program.architecture.window)
        windows = windows.at[batch["refreshed"]].set(fresh[:, 0].astype(windows.dtype))
    return latent(program.architecture, weights, windows), windows


def _loss(
    program: Program, state: State, knobs: Knobs, trained: Weights, prototypes: Any, batch: Batch
) -> tuple[Array, Array]:
    architecture, weights, labels = program.architecture, state.weights | trained, batch["labels"]
    maps, masks = batch.get("maps"), batch.get("masks")
    if maps is None:
        pixels = batch["images"]
        if "changes" in batch:
            pixels, masks = augment(pixels, masks, batch["changes"])
        maps = _encode(program, weights, pixels)
    x, allowed = latent(architecture, weights, maps, batch.get("dropout")), allowed_positions(architecture, masks)
    if program.prototypes == "none":
        logits = pooled_logits(architecture, weights, x, allowed)
        losses = cross_entropy(logits, labels)
    else:
        distances, _ = nearest(x, prototypes, allowed)
        related = jnp.zeros(distances.shape, bool)
        if program.prototypes == "anchored":
            related = batch["kin"][:, None] == state.anchors["kin"][None]
        owners = jnp.asarray(architecture.owners)
        losses, logits = prototype_loss(
            distances, labels, owners, weights["last"], knobs.cluster, knobs.separation, related
        )
    real = batch["real"]  # 0 for the padding that makes a batch divide evenly.
    totals = jnp.stack([losses * real, (logits.argmax(1) == labels) * real, real]).sum(1)
    return totals[0], totals


def _in_parts(function: Any, batch: Batch, parts: int) -> Any:
    """The sum of a function over parts of the batch. A part takes every n-th image, so it spans all the devices."""
    if parts == 1:
        return function(batch)
    split = jax.tree.map(lambda column: column.reshape(-1, parts, *column.shape[1:]).swapaxes(0, 1), batch)
    shapes = jax.eval_shape(function, jax.tree.map(lambda column: column[0], split))
    zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
    return jax.lax.scan(lambda total, part: (jax.tree.map(jnp.add, total, function(part)), None), zeros, split)[0]


def train_step(program: Program, state: State, batch: Batch, knobs: Knobs) -> State:
    trained = program.trained(state.weights)
    prototypes, pull_back, windows = jax.vjp(
        lambda trained: _prototypes(program, state.weights | trained, state.anchors, batch), trained, has_aux=True
    )
    gradient = jax.grad(functools.partial(_loss, program, state, knobs), (0, 1), has_aux=True)
    images = {name: column for name, column in batch.items() if name not in ("sources", "refreshed")}
    (direct, on_prototypes), totals = _in_parts(functools.partial(gradient, trained, prototypes), images, program.parts)
    gradients = jax.tree.map(lambda a, b: (a + b) / totals[2], direct, *pull_back(on_prototypes))

    directions, moments = program.transform.update(gradients, state.moments)
    rates = jax.tree.map(lambda _: knobs.rate, trained)
    if "prototypes" in rates:
        rates["prototypes"] *= program.architecture.latent_scale  # They live in the scaled space.
    if "backbone" in rates:
        rates["backbone"] = jax.tree.unflatten(jax.tree.structure(trained["backbone"]), list(knobs.backbone_rates))
    moved = jax.tree.map(lambda weight, rate, direction: weight - rate * direction, trained, rates, directions)
    anchors = state.anchors and state.anchors | {"windows": windows}
    return State(state.weights | moved, moments, anchors, state.totals + totals)


@functools.cache
def compiled_step(whole: jax.sharding.Sharding) -> Any:
    return jax.jit(train_step, static_argnums=0, donate_argnums=1, out_shardings=whole)
