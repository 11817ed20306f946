"""A same-padded convolution, and the faster form of it that a CPU uses.

On a CPU a 3×3 convolution is bound by arithmetic. Winograd's F(2×2, 3×3) computes each 2×2 block of outputs from a
4×4 tile of inputs with 16 products instead of 36, as 16 matrix products. Accelerators' own libraries do better.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

Tile = list[Array]  # The entries of a small square matrix, row by row; each entry is a whole array.


def suits_winograd(kernel_shape: Sequence[int], stride: int) -> bool:
    """With few channels, moving data in and out of tiles costs more than the saved products."""
    return tuple(kernel_shape[:2]) == (3, 3) and stride == 1 and min(kernel_shape[2:]) >= 64


def convolve(x: Array, kernel: Array | Tile, stride: int = 1) -> Array:
    """[B, H, W, I] with a [k, k, I, O] kernel, or with the `winograd_kernel` of one."""
    if not isinstance(kernel, Array):
        return _winograd(x, kernel)
    padding = [(kernel.shape[0] // 2,) * 2] * 2
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _both_ways(transform: Callable[..., Tile], tile: Tile) -> Tile:
    """Applies a one-dimensional transform to the tile's columns, then to its rows."""
    size = round(len(tile) ** 0.5)
    columns = [transform(*tile[j::size]) for j in range(size)]
    return [entry for row in zip(*columns, strict=True) for entry in transform(*row)]


@jax.jit
def winograd_kernel(kernel: Array) -> Tile:
    taps = [kernel[i, j] for i in range(3) for j in range(3)]
    return _both_ways(lambda a, b, c: [a, (a + b + c) / 2, (a - b + c) / 2, c], taps)


def _tiles(x: Array, size: int) -> Tile:
    """The size×size tile centred on each 2×2 block of x, with zeros outside."""
    height, width = x.shape[1:3]
    edge = size // 2 - 1
    x = jnp.pad(x, ((0, 0), (edge, edge + height % 2), (edge, edge + width % 2), (0, 0)))
    limits = [(i, j, i + height - 1 + height % 2, j + width - 1 + width % 2) for i in range(size) for j in range(size)]
    return [
        lax.slice(x, (0, top, left, 0), (len(x), bottom, right, x.shape[3]), (1, 2, 2, 1))
        for top, left, bottom, right in limits
    ]


def _input_tiles(x: Array) -> Tile:
    return _both_ways(lambda a, b, c, d: [a - c, b + c, c - b, b - d], _tiles(x, 4))


@jax.jit
def _multiply(x: Array, kernel: Tile) -> Array:
    products = [tile @ weights for tile, weights in zip(_input_tiles(x), kernel, strict=True)]
    block = _both_ways(lambda a, b, c, d: [a + b + c, b - c - d], products)
    y = jnp.stack([jnp.stack(block[:2], 3), jnp.stack(block[2:], 3)], 2)
    return y.reshape(len(x), 2 * y.shape[1], 2 * y.shape[3], -1)[:, : x.shape[1], : x.shape[2]]


@jax.jit
def _gradients(saved: tuple[Array, Tile], dy: Array) -> tuple[Array, Tile]:
    """Automatic differentiation would scatter through every strided slice; both gradients are Winograd products."""
    x, kernel = saved
    mirror = (3, 1, 2, 0)  # Turning a kernel by 180° swaps the outer entries of its tile.
    turned = [kernel[4 * i + j].T for i in mirror for j in mirror]
    outputs = _both_ways(lambda a, b: [a, a + b, a - b, -b], _tiles(dy, 2))
    pairs = zip(_input_tiles(x), outputs, strict=True)
    return _multiply(dy, turned), [jnp.einsum("bhwi,bhwo->io", tile, output) for tile, output in pairs]


@jax.custom_vjp
def _winograd(x: Array, kernel: Tile) -> Array:
    return _multiply(x, kernel)


_winograd.defvjp(lambda x, kernel: (_multiply(x, kernel), (x, kernel)), _gradients)
