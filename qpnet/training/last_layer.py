"""ProtoPNet's convex tuning of the last layer, on similarity scores that are computed once."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from qpnet.network.head import class_logits
from qpnet.training.losses import cross_entropy

L1 = 1e-4
STEPS = 300


@jax.jit
def tune_last_layer(last: Array, similarities: Array, labels: Array, owners: Array) -> Array:
    """Class-balanced cross-entropy, with an L1 penalty on the weights from a prototype to the other classes."""
    classes = last.shape[1]
    other = owners[:, None] != jnp.arange(classes)[None]
    share = 1 / (jnp.bincount(labels, length=classes)[labels] * classes)
    optimizer = optax.adam(optax.cosine_decay_schedule(2e-2, STEPS))

    def loss(last: Array) -> Array:
        return (share * cross_entropy(class_logits(similarities, last), labels)).sum() + L1 * jnp.abs(
            last * other
        ).sum()

    def step(_: int, carried: tuple[Array, optax.OptState]) -> tuple[Array, optax.OptState]:
        last, moments = carried
        update, moments = optimizer.update(jax.grad(loss)(last), moments)
        return last + update, moments

    return jax.lax.fori_loop(0, STEPS, step, (last, optimizer.init(last)))[0]
