"""Eq. 3 and 4 of the network paper, for each image. The caller takes the mean."""

import jax.numpy as jnp
import optax
from jax import Array

from qpnet.network.distance import similarity
from qpnet.network.head import class_logits

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def nearest_among(distances: Array, chosen: Array) -> Array:
    """Eq. 4 when `chosen` [B, P] marks each image's own prototypes; ProtoPNet's separation when it marks the others."""
    return jnp.where(chosen.any(1), jnp.where(chosen, distances, jnp.inf).min(1), 0.0)


def prototype_loss(
    distances: Array, labels: Array, owners: Array, last: Array, cluster: Array, separation: Array, related: Array
) -> tuple[Array, Array]:
    """The loss [B] and the logits [B, C].

    `related` [B, P] marks prototypes taken from the image itself or its patient. Matching those would be remembering,
    so they score what the other prototypes of their class do on average.
    """
    own = labels[:, None] == owners[None]
    scores = similarity(distances)
    fair = own & ~related
    typical = (scores * fair).sum(1, keepdims=True) / jnp.maximum(fair.sum(1, keepdims=True), 1)
    logits = class_logits(jnp.where(related, typical, scores), last)
    costs = cluster * nearest_among(distances, fair) - separation * nearest_among(distances, ~own)
    return cross_entropy(logits, labels) + costs, logits
