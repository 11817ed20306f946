"""Random changes of geometry and brightness. The host draws a few numbers an image, and the device does the rest."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

ROTATION = np.radians(6)
ZOOM = 0.1  # As a logarithm, on each axis.
SHIFT = 0.04  # As a share of the side.
GAMMA = 0.2  # As a logarithm.
CONTRAST = 0.15
BRIGHTNESS = 0.05
UNMOVED = 0.4  # This share of the images keeps its geometry: moving one blurs it, and the network has to know both.
DRAWS = 8


def draw_changes(rng: np.random.Generator, count: int) -> np.ndarray:
    """Zeros leave an image as it is. There is no mirroring: left and right differ in anatomy."""
    changes = rng.uniform(-1, 1, (count, DRAWS)).astype(np.float32)
    changes[rng.random(count) < UNMOVED, :5] = 0
    return changes


def _warp(image: Array, change: Array, order: int) -> Array:
    size = len(image)
    angle, zoom, shift = change[0] * ROTATION, jnp.exp(change[1:3] * ZOOM), change[3:5] * SHIFT * size
    middle = (size - 1) / 2
    y, x = jnp.meshgrid(*[jnp.arange(size) - middle] * 2, indexing="ij")
    rows = (jnp.cos(angle) * y - jnp.sin(angle) * x) * zoom[0] + middle + shift[0]
    columns = (jnp.sin(angle) * y + jnp.cos(angle) * x) * zoom[1] + middle + shift[1]
    return jax.scipy.ndimage.map_coordinates(image, [rows, columns], order, mode="constant")


def _change_one(pixels: Array, mask: Array | None, change: Array) -> tuple[Array, Array | None]:
    x = (pixels / 255) ** jnp.exp(change[5] * GAMMA)
    x = jnp.clip((x - 0.5) * (1 + change[6] * CONTRAST) + 0.5 + change[7] * BRIGHTNESS, 0, 1)
    x = jax.lax.optimization_barrier(x * 255)  # Or the power is taken again for each of a pixel's four neighbours.
    x = jax.vmap(lambda channel: _warp(channel, change, 1), 2, 2)(x)
    if mask is None:
        return x, None
    moved = _warp(mask.astype(jnp.float32), change, 0) > 0
    return x * moved[..., None], moved


def augment(pixels: Array, masks: Array | None, changes: Array) -> tuple[Array, Array | None]:
    """[B, S, S, 1 or 3] in uint8 to floats on the same scale. Masks move with their images."""
    return jax.vmap(_change_one)(pixels, masks, changes)
