"""Everything after the backbone: the added layers, the prototypes and the last layer.

The weights are a dictionary, whose keys are the checkpoint format:
    "input"       fixed mean and scale of the backbone's channels
    "added"       the two added convolutions
    "prototypes"  [P, h, w, D], and "last" [P, C]
    "linear"      the black box's classifier; a prototype model's warm start also uses it
    "backbone"    where the backbone travels with the rest
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qpnet.network.architecture import Architecture
from qpnet.network.distance import nearest, similarity, unfold
from qpnet.network.weights import Weights, he_normal


class AddedLayers(nn.Module):
    """A k×k convolution with ReLU, then a 1×1 with a sigmoid. Distances are sensitive, so these stay in float32."""

    depth: int
    kernel: int

    @nn.compact
    def __call__(self, maps: Array) -> Array:
        x = jnp.concatenate(unfold(maps, (self.kernel, self.kernel)), -1)
        x = nn.relu(nn.Dense(self.depth, precision="highest", name="first")(x))
        return nn.sigmoid(nn.Dense(self.depth, precision="highest", name="second")(x))


class Match(NamedTuple):
    logits: Array  # [B, C]
    distances: Array  # [B, P]
    positions: Array  # [B, P]


def last_layer(architecture: Architecture, other_weight: float) -> np.ndarray:
    own = architecture.owners[:, None] == np.arange(architecture.classes)
    return np.where(own, 1.0, other_weight).astype(np.float32)


def initial_head(architecture: Architecture, sample: np.ndarray, other_weight: float, seed: int) -> Weights:
    """`sample` holds some training images' maps. One scale for all channels keeps their relative strength."""
    rng = np.random.default_rng(seed)
    cells = sample.reshape(-1, sample.shape[-1]).astype(np.float32)
    depth = architecture.depth or cells.shape[1]

    def dense(inputs: int, outputs: int, gain: float = 1.0) -> Weights:
        return {"kernel": he_normal(rng, (inputs, outputs)) * np.float32(gain), "bias": np.zeros(outputs, np.float32)}

    # An unscaled space starts narrow. Were distances to start in the hundreds, the cluster cost would outweigh the
    # cross-entropy until it had pulled every patch to one point.
    spread = min(architecture.useful_spread / architecture.latent_scale, 1.0)
    weights: Weights = {
        "input": {"mean": cells.mean(0), "scale": np.array([(cells.var(0).mean() + 1e-12) ** -0.5], np.float32)},
        "linear": dense(depth, architecture.classes, 0.1),
    }
    if architecture.depth:
        weights["added"] = {
            "first": dense(architecture.kernel**2 * cells.shape[1], depth),
            "second": dense(depth, depth, spread),
        }
    if architecture.per_class:
        drawn = rng.random((len(architecture.owners), *architecture.shape, depth), np.float32)
        weights["prototypes"] = (0.5 + (drawn - 0.5) * spread) * np.float32(architecture.latent_scale)
        weights["last"] = last_layer(architecture, other_weight)
    return weights


def latent(architecture: Architecture, weights: Weights, maps: Array, dropout: Array | None = None) -> Array:
    """The space in which patches are compared. `dropout` [B, channels] multiplies the backbone's channels."""
    x = (maps.astype(jnp.float32) - weights["input"]["mean"].reshape(1, 1, 1, -1)) * weights["input"]["scale"][0]
    if dropout is not None:
        x = x * dropout[:, None, None]
    if not architecture.depth:
        return x
    x = AddedLayers(architecture.depth, architecture.kernel).apply({"params": weights["added"]}, x)
    return jnp.asarray(x) * architecture.latent_scale


def allowed_positions(architecture: Architecture, masks: Array | None) -> Array | None:
    """[B, L]: the patches centred inside the mask or, if the mask holds no centre, those that cover most of it."""
    if masks is None:
        return None
    pixel = np.arange(architecture.image_size)
    rows, columns = ((pixel >= span[:, :1]) & (pixel < span[:, 1:]) for span in map(architecture.spans, (0, 1)))
    covered = jnp.einsum("iy,byx,jx->bij", np.float32(rows), masks.astype(jnp.float32), np.float32(columns))
    centred = masks[:, architecture.centres(0).astype(int)][:, :, architecture.centres(1).astype(int)]
    score = jnp.where(centred, jnp.inf, covered).reshape(len(masks), -1)
    return score == score.max(1, keepdims=True)


def patch_logits(architecture: Architecture, weights: Weights, x: Array) -> Array:
    """The linear classifier's opinion of each patch, [B, L, C]."""
    centred = (x / architecture.latent_scale - 0.5) * 4 if architecture.depth else x  # Undoes the sigmoid's slope.
    cells = jnp.matmul(centred, weights["linear"]["kernel"], precision="highest")
    patches = jnp.stack(unfold(cells, architecture.shape)).mean(0)
    return patches.reshape(len(x), -1, architecture.classes) + weights["linear"]["bias"].reshape(1, 1, -1)


def pooled_logits(architecture: Architecture, weights: Weights, x: Array, allowed: Array | None) -> Array:
    """The black box averages. The warm start takes a soft maximum, so that single patches come to tell the class."""
    logits, where = patch_logits(architecture, weights, x), None if allowed is None else allowed[..., None]
    return jax.nn.logsumexp(logits, 1, where=where) if architecture.per_class else logits.mean(1, where=where)


def class_logits(similarities: Array, last: Array) -> Array:
    return jnp.matmul(similarities, last, precision="highest")


def match(architecture: Architecture, weights: Weights, maps: Array, masks: Array | None) -> Match:
    x, allowed = latent(architecture, weights, maps), allowed_positions(architecture, masks)
    if not architecture.per_class:
        none = jnp.zeros((len(maps), 0))
        return Match(pooled_logits(architecture, weights, x, allowed), none, none.astype(jnp.int32))
    distances, positions = nearest(x, weights["prototypes"], allowed)
    return Match(class_logits(similarity(distances), weights["last"]), distances, positions)
