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
    """Numbers that may change without another compilation. They travel as one array."""

    rate: Any
    backbone_rate: Any
    cluster: Any
    separation: Any
    decay: Any


@dataclass(frozen=True)
class Program:
    """What a compiled step depends on."""

    architecture: Architecture
    prototypes: str  # "none", "free" or "anchored"
    backbone: Backbone | None  # None when the batch holds maps.
    optimizer: str
    parts: int = 1
    centred: bool = False  # See `_centred`.
    joined: bool = False  # Images and sources share one backbone call. That needs one part, and suits one device.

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


def _shared(program: Program, weights: Weights, anchors: dict[str, Array], batch: Batch) -> tuple[Batch, Any]:
    """What is computed once for all parts of the batch, and the backbone's maps under each prototype's source patch.

    Sources are costly while the backbone moves, so each step recomputes those in "refreshed" and reuses the others.
    """
    if program.prototypes != "anchored":
        return {"prototypes": weights.get("prototypes")}, anchors.get("windows")
    shared, windows = {}, anchors["windows"]
    if program.backbone:
        count = len(batch["sources"])
        pixels = jnp.concatenate([batch["sources"], batch["images"]]) if program.joined else batch["sources"]
        maps = _encode(program, weights, pixels)
        shared = {"maps": maps[count:]} if program.joined else {}
        positions = anchors["positions"][batch["refreshed"]][:, None]
        fresh = patches_at(maps[:count], positions, program.architecture.window)
        windows = windows.at[batch["refreshed"]].set(fresh[:, 0].astype(windows.dtype))
    return shared | {"prototypes": latent(program.architecture, weights, windows)}, windows


def _augmented(batch: Batch) -> Batch:
    if "changes" not in batch:
        return batch
    images, masks = augment(batch["images"], batch.get("masks"), batch["changes"])
    return batch | {"images": images, "masks": masks}


def _loss(
    program: Program, state: State, knobs: Knobs, trained: Weights, shared: Batch, batch: Batch
) -> tuple[Array, Array]:
    architecture, weights, labels = program.architecture, state.weights | trained, batch["labels"]
    batch = batch | shared
    maps = batch["maps"] if "maps" in batch else _encode(program, weights, batch["images"])
    x = latent(architecture, weights, maps, batch.get("dropout"))
    allowed = allowed_positions(architecture, batch.get("masks"))
    if program.prototypes == "none":
        logits = pooled_logits(architecture, weights, x, allowed)
        losses = cross_entropy(logits, labels)
    else:
        distances, _ = nearest(x, batch["prototypes"], allowed)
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


def _centred(direction: Array) -> Array:
    """Keeps the sum of each filter's weights. Its inputs are positive, so a common move of all of them would shift its
    output far, and batch norm with fixed statistics would not take that back."""
    return direction - direction.mean((0, 1, 2), keepdims=True) if direction.ndim == 4 else direction


def train_step(program: Program, state: State, batch: Batch, numbers: Array) -> State:
    knobs = Knobs(*numbers)
    trained, batch = program.trained(state.weights), _augmented(batch)
    shared, pull_back, windows = jax.vjp(
        lambda trained: _shared(program, state.weights | trained, state.anchors, batch), trained, has_aux=True
    )
    gradient = jax.grad(functools.partial(_loss, program, state, knobs), (0, 1), has_aux=True)
    images = {name: column for name, column in batch.items() if name not in ("sources", "refreshed")}
    (direct, on_shared), totals = _in_parts(functools.partial(gradient, trained, shared), images, program.parts)
    gradients = jax.tree.map(lambda a, b: (a + b) / totals[2], direct, *pull_back(on_shared))
    for name, layer in trained.get("added", {}).items():
        gradients["added"][name]["kernel"] += knobs.decay * layer["kernel"]

    directions, moments = program.transform.update(gradients, state.moments)
    if "backbone" in directions and program.centred:
        directions["backbone"] = jax.tree.map(_centred, directions["backbone"])
    rates = {name: knobs.backbone_rate if name == "backbone" else knobs.rate for name in trained}
    if "prototypes" in rates:
        rates["prototypes"] *= program.architecture.latent_scale  # They live in the scaled space.
    moved = {name: optax.tree_utils.tree_add_scale(trained[name], -rates[name], directions[name]) for name in trained}
    anchors = state.anchors and state.anchors | {"windows": windows}
    return State(state.weights | moved, moments, anchors, state.totals + totals)


@functools.cache
def compiled_step(whole: jax.sharding.Sharding) -> Any:
    return jax.jit(train_step, static_argnums=0, donate_argnums=1, out_shardings=whole)
