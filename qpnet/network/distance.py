"""The generalised patch distance, Eq. 1 and 2 of the network paper.

Axes: B images, H×W cells, D depth, L patch positions (row by row), P prototypes of h×w cells.
"""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

EPSILON = 1e-4


def similarity(distance: Array) -> Array:
    """Eq. 2: large when the squared distance is small. EPSILON caps the score of a patch that equals its prototype."""
    return jnp.log1p((1 - EPSILON) / (distance + EPSILON))


def unfold(x: Array, shape: tuple[int, ...]) -> list[Array]:
    """For each cell of an h×w patch, row by row, that cell of every patch: h·w slices [B, H−h+1, W−w+1, ...]."""
    rows, columns = x.shape[1] - shape[0] + 1, x.shape[2] - shape[1] + 1
    return [x[:, i : i + rows, j : j + columns] for i, j in np.ndindex(*shape)]


def distance_maps(latent: Array, prototypes: Array) -> Array:
    """Eq. 1 at every position, [B, H−h+1, W−w+1, P], as |x|² − 2x·p + |p|².

    Every cell meets every prototype cell in one matrix product, which is then unfolded and summed, so the deep latent
    map is never copied. The terms cancel near zero: the result ranks patches, and `nearest` gives the exact distance.
    """
    chex.assert_rank([latent, prototypes], 4)
    chex.assert_equal_shape_suffix([latent, prototypes], 1)
    count, *shape, depth = prototypes.shape
    centre = prototypes.mean((0, 1, 2), keepdims=True)  # Distances ignore a shift, and smaller terms cancel less.
    latent, prototypes = latent - centre, prototypes - centre
    cells = prototypes.reshape(count, -1, depth).transpose(2, 1, 0).reshape(depth, -1)
    products = jnp.matmul(latent, cells, precision="highest").reshape(*latent.shape[:3], -1, count)
    cross = sum(part[..., cell, :] for cell, part in enumerate(unfold(products, tuple(shape))))
    squares = sum(unfold(jnp.square(latent).sum(-1, keepdims=True), tuple(shape)))
    return squares - 2 * cross + jnp.square(prototypes).sum((1, 2, 3)).reshape(1, 1, 1, count)


def patches_at(maps: Array, positions: Array, shape: tuple[int, ...]) -> Array:
    """The h×w patches [B, P, h, w, D] at positions [B, P]."""
    batch, height, width, depth = maps.shape
    row, column = jnp.divmod(positions, width - shape[1] + 1)
    offsets = (np.arange(shape[0])[:, None] * width + np.arange(shape[1])).reshape(1, 1, *shape)
    cells = (row * width + column)[..., None, None] + offsets
    take = jax.vmap(lambda image, index: image.at[index].get(mode="promise_in_bounds"))
    return take(maps.reshape(batch, height * width, depth), cells)


def _for_each(function: Callable[..., Any], *batches: Any, together: int | None = None) -> Any:
    """`vmap`, except that a CPU takes a few images at a time, which keeps the large intermediates in its cache."""
    return jax.lax.platform_dependent(
        batches,
        cpu=lambda batches: jax.lax.map(lambda one: function(*one), batches, batch_size=together),
        default=lambda batches: jax.vmap(function)(*batches),
    )


def _differences(latent: Array, prototypes: Array, positions: Array) -> Array:
    """For one image, each prototype's chosen patch less that prototype."""
    return patches_at(latent[None], positions[None], prototypes.shape[1:3])[0] - prototypes


@jax.custom_vjp
def _distances_at(latent: Array, prototypes: Array, positions: Array) -> Array:
    return _for_each(lambda x, at: jnp.square(_differences(x, prototypes, at)).sum((1, 2, 3)), latent, positions)


def _gradients(saved: tuple[Array, Array, Array], upstream: Array) -> tuple[Array, Array, None]:
    """Takes the differences again. Keeping them would cost B·P·h·w·D numbers."""
    latent, prototypes, positions = saved

    def add_image(total: Array, image: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        x, at, weights = image
        differences, pull_back = jax.vjp(lambda x: _differences(x, prototypes, at), x)
        pull = 2 * weights[:, None, None, None] * differences
        return total - pull, pull_back(pull)[0]

    def all_at_once(zeros: Array, images: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        on_prototypes, on_latent = jax.vmap(add_image, (None, 0))(zeros, images)
        return on_prototypes.sum(0), on_latent

    in_turn = functools.partial(jax.lax.scan, add_image)
    both = jnp.zeros_like(prototypes), (latent, positions, upstream)
    on_prototypes, on_latent = jax.lax.platform_dependent(*both, cpu=in_turn, default=all_at_once)
    return on_latent, on_prototypes, None


_distances_at.defvjp(lambda *saved: (_distances_at(*saved), saved), _gradients)


@jax.jit
def nearest(latent: Array, prototypes: Array, allowed: Array | None = None) -> tuple[Array, Array]:
    """Each prototype's squared distance to its nearest patch, and that patch's position: both [B, P].

    `allowed` [B, L] confines the search. Only the chosen patch is subtracted, and only it carries a gradient.
    """
    fixed_latent, fixed_prototypes = jax.lax.stop_gradient((latent, prototypes))

    def search(x: Array, allowed: Array | None) -> Array:
        rough = distance_maps(x[None], fixed_prototypes).reshape(-1, len(prototypes))
        return (rough if allowed is None else jnp.where(allowed[:, None], rough, jnp.inf)).argmin(0)

    positions = _for_each(search, fixed_latent, allowed, together=min(4, len(latent)))
    return _distances_at(latent, prototypes, positions), positions
