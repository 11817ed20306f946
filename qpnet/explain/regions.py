"""Three ways to say where in an image a prototype's similarity comes from. Boxes are in the network's pixels.

cells     the matched cells, enlarged to the image: the paper's box
heat      the similarity at every position, and the box around its top 7%
gradient  each pixel's first-order effect on the similarity, and the box of the cells' size that holds most of it.
          A deep cell sees nearly the whole image, so this need not lie on the matched cells.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qpnet.network.architecture import Architecture
from qpnet.network.backbones import Backbone
from qpnet.network.distance import distance_maps, patches_at, similarity
from qpnet.network.head import allowed_positions, latent
from qpnet.network.weights import Weights
from qpnet.training.inputs import Batch, Inputs
from qpnet.training.survey import head_of
from qpnet.training.trained import Network

KINDS = "cells", "heat", "gradient"
HEAT_PERCENTILE = 93


class Region(NamedTuple):
    box: np.ndarray
    map: np.ndarray | None = None  # [S, S], from 0 to 1.


def find_regions(
    kind: str, network: Network, inputs: Inputs, rows: np.ndarray, prototypes: np.ndarray, positions: np.ndarray
) -> list[Region]:
    """For each of the rows, the region of one prototype, whose nearest patch is at the given position."""
    architecture = network.architecture
    if kind == "cells":
        return [Region(box) for box in architecture.boxes(positions)]
    if kind == "heat":
        grids = inputs.sweep(_similarity_grids, (architecture,), rows, head_of(network.weights), prototypes=prototypes)
        return [heat_region(architecture, grid) for grid in grids]
    weights, regions = jax.device_put(network.weights), []
    for row, prototype, position in zip(rows, prototypes, positions, strict=True):
        pixels = np.broadcast_to(inputs.pixels[row], (*inputs.pixels.shape[1:3], 3))
        effect = np.asarray(_pixel_effects(architecture, weights, pixels, np.int32(prototype), np.int32(position)))
        regions.append(gradient_region(architecture, effect))
    return regions


def _similarity_grids(architecture: Architecture, weights: Weights, batch: Batch) -> Array:
    one = jax.vmap(lambda x, prototype: distance_maps(x[None], prototype[None])[0, ..., 0])
    distances = one(latent(architecture, weights, batch["maps"]), weights["prototypes"][batch["prototypes"]])
    grids, allowed = similarity(jnp.maximum(distances, 0)), allowed_positions(architecture, batch.get("masks"))
    return grids if allowed is None else grids * allowed.reshape(grids.shape)


def heat_region(architecture: Architecture, grid: np.ndarray) -> Region:
    """Each value belongs at the centre of its patch, and fades out over the half patch beyond the outermost centres.
    Stretching the grid over the whole image instead would shift the values of an h×w prototype outwards."""
    pixels, spread = np.arange(architecture.image_size) + 0.5, []
    for axis in 0, 1:
        centres, reach = architecture.centres(axis), architecture.window[axis] * architecture.stride / 2
        knots = [centres[0] - reach, *centres, centres[-1] + reach]
        spread.append(np.array([np.interp(pixels, knots, [0, *unit, 0]) for unit in np.eye(len(centres))]))
    heat = spread[0].T @ (grid - grid.min()) @ spread[1]
    ys, xs = np.nonzero(heat >= np.percentile(heat, HEAT_PERCENTILE))
    return Region(np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]), heat / max(heat.max(), 1e-12))


@functools.partial(jax.jit, static_argnums=0)
def _pixel_effects(
    architecture: Architecture, weights: Weights, pixels: Array, prototype: Array, position: Array
) -> Array:
    def score(image: Array) -> Array:
        maps = Backbone(architecture.backbone, architecture.stride).apply({"params": weights["backbone"]}, image[None])
        patch = patches_at(latent(architecture, weights, jnp.asarray(maps)), position.reshape(1, 1), architecture.shape)
        return similarity(jnp.square(patch[0, 0] - weights["prototypes"][prototype]).sum())

    return jnp.abs(jax.grad(score)(pixels.astype(jnp.float32)).sum(-1))


def _window_sums(values: np.ndarray, height: int, width: int) -> np.ndarray:
    table = np.pad(values.astype(np.float64).cumsum(0).cumsum(1), ((1, 0), (1, 0)))
    return table[height:, width:] - table[:-height, width:] - table[height:, :-width] + table[:-height, :-width]


def gradient_region(architecture: Architecture, effect: np.ndarray) -> Region:
    height, width = (min(cells * architecture.stride, len(effect)) for cells in architecture.window)
    sums = _window_sums(effect, height, width)
    y, x = np.unravel_index(sums.argmax(), sums.shape)
    smooth = _window_sums(np.pad(effect, 4), 9, 9)
    return Region(np.array([x, y, x + width, y + height]), smooth / max(smooth.max(), 1e-30))
