"""The generalised patch distance, Eq. 1 and 2 of the network paper.

Axes: B images, H×W cells, D depth, L patch positions (row by row), P prototypes of h×w cells.
"""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qpnet.network.convolution import input_transform, kernel_transform, output_transform

EPSILON = 1e-4
GROUP_BYTES = 3_000_000  # Of the largest intermediate on a CPU.
WINOGRAD_PROTOTYPES = 16  # With fewer, transforming the map costs more than the products save.


def similarity(distance: Array) -> Array:
    """Eq. 2: large when the squared distance is small. EPSILON caps the score of a patch that equals its prototype."""
    return jnp.log1p((1 - EPSILON) / (distance + EPSILON))


def unfold(x: Array, shape: tuple[int, ...]) -> list[Array]:
    """For each cell of an h×w patch, row by row, that cell of every patch: h·w slices [B, H−h+1, W−w+1, ...]."""
    rows, columns = x.shape[1] - shape[0] + 1, x.shape[2] - shape[1] + 1
    return [x[:, i : i + rows, j : j + columns] for i, j in np.ndindex(*shape)]


def _correlate(latent: Array, prototypes: Array) -> Array:
    """x·p at every position. Every cell meets every prototype cell in one matrix product, which is then unfolded and
    summed, so the deep latent map is never copied."""
    count, *shape, depth = prototypes.shape
    cells = prototypes.reshape(count, -1, depth).swapaxes(0, 1).reshape(-1, depth)
    products = jnp.einsum("bhwd,cd->bhwc", latent, cells, precision="highest").reshape(*latent.shape[:3], -1, count)
    return jnp.asarray(sum(part[..., cell, :] for cell, part in enumerate(unfold(products, tuple(shape)))))


def _correlate_on_cpu(latent: Array, prototypes: Array) -> Array:
    """Prototypes of three rows give two rows of positions from four rows of products, by Winograd's F(2, 3)."""
    if prototypes.shape[1] != 3 or len(prototypes) < WINOGRAD_PROTOTYPES:
        return _correlate(latent, prototypes)
    batch, height, width, depth = latent.shape
    pairs = jnp.pad(latent, ((0, 0), (0, height % 2), (0, 0), (0, 0))).reshape(batch, -1, 2, width, depth)
    tiles = input_transform(pairs[:, :-1, 0], pairs[:, :-1, 1], pairs[:, 1:, 0], pairs[:, 1:, 1])
    products = map(_correlate, tiles, kernel_transform(*jnp.split(prototypes, 3, 1)))
    rows = jnp.stack(output_transform(*products), 2)
    return rows.reshape(batch, -1, *rows.shape[3:])[:, : height - 2]


def distance_maps(latent: Array, prototypes: Array) -> Array:
    """Eq. 1 at every position, [B, H−h+1, W−w+1, P], as |x|² − 2x·p + |p|².

    The terms cancel near zero: the result ranks patches, and `nearest` gives the exact distance.
    """
    chex.assert_rank([latent, prototypes], 4)
    chex.assert_equal_shape_suffix([latent, prototypes], 1)
    centre = prototypes.mean((0, 1, 2), keepdims=True)  # Distances ignore a shift, and smaller terms cancel less.
    latent, prototypes = latent - centre, prototypes - centre
    cross = jax.lax.platform_dependent(latent, prototypes, cpu=_correlate_on_cpu, default=_correlate)
    squares = sum(unfold(jnp.square(latent).sum(-1, keepdims=True), prototypes.shape[1:3]))
    return squares - 2 * cross + jnp.square(prototypes).sum((1, 2, 3)).reshape(1, 1, 1, -1)


def _cells(maps: Array, positions: Array, shape: tuple[int, ...]) -> Array:
    """The cells [B, P, h, w], numbered row by row, of the patches at positions [B, P]."""
    width = maps.shape[2]
    row, column = jnp.divmod(positions, width - shape[1] + 1)
    offsets = (np.arange(shape[0])[:, None] * width + np.arange(shape[1])).reshape(1, 1, *shape)
    return (row * width + column)[..., None, None] + offsets


def patches_at(maps: Array, positions: Array, shape: tuple[int, ...]) -> Array:
    """The h×w patches [B, P, h, w, D] at positions [B, P]."""
    take = jax.vmap(lambda image, index: image.at[index].get(mode="promise_in_bounds"))
    return take(maps.reshape(len(maps), -1, maps.shape[3]), _cells(maps, positions, shape))


def _in_groups(step: Callable[..., Any], total: Any, items: Any, item_bytes: int, least: int = 1) -> Any:
    """`step(total, items) → (total, results)`. A CPU takes the items a group at a time, to stay in its cache."""
    count = len(jax.tree.leaves(items)[0])
    size = max(n for n in range(1, max(GROUP_BYTES // item_bytes, least) + 1) if count % n == 0)

    def in_turn(total: Any, items: Any) -> Any:
        groups = jax.tree.map(lambda array: array.reshape(-1, size, *array.shape[1:]), items)
        total, results = jax.lax.scan(step, total, groups)
        return total, jax.tree.map(lambda array: array.reshape(count, *array.shape[2:]), results)

    return step(total, items) if size == count else jax.lax.platform_dependent(total, items, cpu=in_turn, default=step)


def _differences(latent: Array, prototypes: Array, positions: Array) -> Array:
    """Each chosen patch less its prototype, [B, P, h, w, D]. Here and below, positions and distances are [P, B]."""
    return patches_at(latent, positions.T, prototypes.shape[1:3]) - prototypes[None]


@jax.custom_vjp
def _distances_at(latent: Array, prototypes: Array, positions: Array) -> Array:
    def measure(_: None, group: tuple[Array, Array]) -> tuple[None, Array]:
        return None, jnp.square(_differences(latent, *group)).sum((2, 3, 4)).T

    return _in_groups(measure, None, (prototypes, positions), len(latent) * prototypes[0].nbytes)[1]


def _pulls(latent: Array, prototypes: Array, positions: Array, upstream: Array) -> Array:
    """The gradient on each chosen patch."""
    return 2 * upstream.T[..., None, None, None] * _differences(latent, prototypes, positions)


def _total_pull_on_cpu(latent: Array, prototypes: Array, positions: Array, upstream: Array) -> Array:
    """`_pulls` summed over the images. Unrolled, the sum becomes one pass that stores no patch."""
    if jax.device_count() > 1:  # Devices would pass the images around one by one, and on CPUs that can deadlock.
        return _pulls(latent, prototypes, positions, upstream).sum(0)

    def add(total: Array, image: tuple[Array, Array, Array]) -> tuple[Array, None]:
        x, at, weights = image
        return total + _pulls(x[None], prototypes, at[:, None], weights[:, None])[0], None

    return jax.lax.scan(add, jnp.zeros_like(prototypes), (latent, positions.T, upstream.T), unroll=16)[0]


def _gradients(saved: tuple[Array, Array, Array], upstream: Array) -> tuple[Array, Array, None]:
    """Takes the differences again. Keeping them would cost B·P·h·w·D numbers."""
    latent, prototypes, positions = saved

    def add(on_latent: Array, group: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        put = jax.vmap(lambda image, cells, values: image.at[cells].add(values, mode="promise_in_bounds"))
        total = jax.lax.platform_dependent(
            cpu=lambda: _total_pull_on_cpu(latent, *group), default=lambda: _pulls(latent, *group).sum(0)
        )
        return put(on_latent, _cells(latent, group[1].T, prototypes.shape[1:3]), _pulls(latent, *group)), -total

    zeros, size = jnp.zeros_like(latent).reshape(len(latent), -1, latent.shape[3]), len(latent) * prototypes[0].nbytes
    on_latent, on_prototypes = _in_groups(add, zeros, (prototypes, positions, upstream), size)
    return on_latent.reshape(latent.shape), on_prototypes, None


_distances_at.defvjp(lambda *saved: (_distances_at(*saved), saved), _gradients)


@jax.jit
def nearest(latent: Array, prototypes: Array, allowed: Array | None = None) -> tuple[Array, Array]:
    """Each prototype's squared distance to its nearest patch, and that patch's position: both [B, P].

    `allowed` [B, L] confines the search. Only the chosen patch is subtracted, and only it carries a gradient.
    """
    fixed_latent, fixed_prototypes = jax.lax.stop_gradient((latent, prototypes))

    def search(_: None, images: tuple[Array, Array | None]) -> tuple[None, Array]:
        x, allowed = images
        rough = distance_maps(x, fixed_prototypes).reshape(len(x), -1, len(prototypes))
        return None, (rough if allowed is None else jnp.where(allowed[..., None], rough, jnp.inf)).argmin(1)

    products = latent[0, ..., 0].nbytes * prototypes[..., 0].size
    positions = _in_groups(search, None, (fixed_latent, allowed), products, least=4)[1]
    return _distances_at(latent, prototypes, positions.T).T, positions
