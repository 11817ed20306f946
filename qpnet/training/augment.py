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


def draw_changes(rng: np.random.Generator, count: int, unmoved: float = UNMOVED) -> np.ndarray:
    """Zeros leave an image as it is. There is no mirroring: left and right differ in anatomy."""
    changes = rng.uniform(-1, 1, (count, DRAWS)).astype(np.float32)
    changes[rng.random(count) < unmoved, :5] = 0
    return changes


def _warp(image: Array, change: Array) -> Array:
    """Moves [S, S, C], bilinearly, with black outside. `map_coordinates` gives the same, in several times as long."""
    size = len(image)
    angle, zoom, shift = change[0] * ROTATION, jnp.exp(change[1:3] * ZOOM), change[3:5] * SHIFT * size
    middle = (size - 1) / 2
    y, x = jnp.meshgrid(*[jnp.arange(size) - middle] * 2, indexing="ij")
    rows = (jnp.cos(angle) * y - jnp.sin(angle) * x) * zoom[0] + middle + shift[0]
    columns = (jnp.sin(angle) * y + jnp.cos(angle) * x) * zoom[1] + middle + shift[1]

    framed, width = jnp.pad(image, ((1, 2), (1, 2), (0, 0))).reshape(-1, image.shape[2]), size + 3
    rows, columns = (jnp.clip(each + 1, 0, size + 1) for each in (rows, columns))
    corner = rows.astype(jnp.int32) * width + columns.astype(jnp.int32)
    down, right = ((each - jnp.floor(each))[..., None] for each in (rows, columns))
    a, b, c, d = (framed.at[corner + step].get(mode="promise_in_bounds") for step in (0, 1, width, width + 1))
    return (1 - down) * ((1 - right) * a + right * b) + down * ((1 - right) * c + right * d)


def _change_one(pixels: Array, mask: Array | None, change: Array) -> tuple[Array, Array | None]:
    curve = (jnp.arange(256) / 255) ** jnp.exp(change[5] * GAMMA)
    curve = jnp.clip((curve - 0.5) * (1 + change[6] * CONTRAST) + 0.5 + change[7] * BRIGHTNESS, 0, 1)
    curve = jax.lax.optimization_barrier(curve * 255)  # Or the power is taken again for each pixel.
    x = _warp(curve.at[pixels].get(mode="promise_in_bounds"), change)
    if mask is None:
        return x, None
    moved = _warp(mask[..., None].astype(jnp.float32), change) >= 0.5
    return x * moved, moved[..., 0]


@jax.jit
def augment(pixels: Array, masks: Array | None, changes: Array) -> tuple[Array, Array | None]:
    """[B, S, S, 1 or 3] in uint8 to floats on the same scale. Masks move with their images."""
    return jax.vmap(_change_one)(pixels, masks, changes)
