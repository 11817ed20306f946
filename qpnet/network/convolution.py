"""A same-padded convolution, and the faster forms of it that a CPU uses. Accelerators' own libraries do better.

XLA's CPU back end runs matrix products near the processor's peak, and convolutions, above all their gradients, well
below it. So there a convolution is written as products. For 3×3 kernels, Winograd's F(2×2, 3×3) also needs fewer of
them: each 2×2 block of outputs comes from a 4×4 tile of inputs with 16 products instead of 36.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

Tile = list[Array]  # The entries of a small square matrix, row by row; each entry is a whole array.
GROUP_CELLS = 16_384  # Images are taken a few at a time, about this many cells, so that their tiles stay in the cache.


def cpu_kernel(kernel: Array, stride: int) -> Array | Tile:
    """A [k, k, I, O] kernel in the form that is fastest on a CPU: Winograd's tile, a [k·k·I, O] matrix, or as it is.

    With few channels, moving data in and out of tiles or rows costs more than the products save.
    """
    size, _, inputs, outputs = kernel.shape
    if size == 3 and stride == 1:
        return winograd_kernel(kernel) if inputs >= 64 and outputs >= 32 else kernel
    return kernel.reshape(-1, outputs) if inputs >= 64 else kernel


def convolve(x: Array, kernel: Array | Tile, stride: int = 1) -> Array:
    """[B, H, W, I] with a [k, k, I, O] kernel, or with the `cpu_kernel` of one."""
    if not isinstance(kernel, Array):
        return _winograd(x, kernel)
    if kernel.ndim == 2:
        product = functools.partial(_unfolded_product, matrix=kernel, stride=stride)
        # The gradient unfolds each group again, which is quicker than reading the rows back from memory.
        return product(x) if len(kernel) == x.shape[3] else by_groups(jax.checkpoint(product), x)
    return _direct(x, kernel, stride)


_conv = functools.partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _same(x: Array, kernel: Array, stride: int) -> Array:
    return _conv(x, kernel, (stride, stride), [(len(kernel) // 2,) * 2] * 2)


def _direct_gradients(stride: int, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    """Inside a loop, XLA's CPU back end is 10 to 30 times slower unless a convolution's axes are in the usual order,
    and those of automatic differentiation are not."""
    (x, kernel), edge = saved, len(saved[1]) // 2
    padding = [(edge, edge + (side - 1) % stride) for side in x.shape[1:3]]
    cropping = [(edge, edge - (side - 1) % stride) for side in x.shape[1:3]]

    def on_cpu() -> tuple[Array, Array]:
        dx = _conv(dy, kernel[::-1, ::-1].swapaxes(2, 3), (1, 1), padding, lhs_dilation=(stride, stride))
        dk = _conv(x.swapaxes(0, 3), dy.transpose(1, 2, 0, 3), (1, 1), cropping, rhs_dilation=(stride, stride))
        return dx, dk.transpose(1, 2, 0, 3)

    same = functools.partial(_same, stride=stride)
    return lax.platform_dependent(cpu=on_cpu, default=lambda: jax.vjp(same, x, kernel)[1](dy))


_direct = jax.custom_vjp(_same, nondiff_argnums=(2,))
_direct.defvjp(lambda x, kernel, stride: (_same(x, kernel, stride), (x, kernel)), _direct_gradients)


def _strided(x: Array, top: int, left: int, height: int, width: int, stride: int) -> Array:
    return lax.slice(x, (0, top, left, 0), (len(x), top + height, left + width, x.shape[3]), (1, stride, stride, 1))


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _unfolded_product(x: Array, matrix: Array, stride: int) -> Array:
    size = math.isqrt(len(matrix) // x.shape[3])
    padded = jnp.pad(x, ((0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)))
    taps = [_strided(padded, i, j, x.shape[1], x.shape[2], stride) for i in range(size) for j in range(size)]
    return (_rows(jnp.concatenate(taps, -1)) @ matrix).reshape(*taps[0].shape[:3], -1)


def input_transform(a: Array, b: Array, c: Array, d: Array) -> Tile:
    return [a - c, b + c, c - b, b - d]


def kernel_transform(a: Array, b: Array, c: Array) -> Tile:
    return [a, (a + b + c) / 2, (a - b + c) / 2, c]


def output_transform(a: Array, b: Array, c: Array, d: Array) -> Tile:
    """F(2, 3) in one dimension: the two outputs, from the four products of transformed inputs and kernel."""
    return [a + b + c, b - c - d]


def _both_ways(transform: Callable[..., Tile], tile: Tile) -> Tile:
    """Applies a one-dimensional transform to the tile's columns, then to its rows."""
    size = round(len(tile) ** 0.5)
    columns = [transform(*tile[j::size]) for j in range(size)]
    return [entry for row in zip(*columns, strict=True) for entry in transform(*row)]


@jax.jit
def winograd_kernel(kernel: Array) -> Tile:
    taps = [kernel[i, j] for i in range(3) for j in range(3)]
    return _both_ways(kernel_transform, taps)


def _tiles(x: Array, size: int) -> Tile:
    """The size×size tile centred on each 2×2 block of x, with zeros outside."""
    height, width = x.shape[1:3]
    edge = size // 2 - 1
    x = jnp.pad(x, ((0, 0), (edge, edge + height % 2), (edge, edge + width % 2), (0, 0)))
    spans = height - 1 + height % 2, width - 1 + width % 2
    return [_strided(x, i, j, *spans, 2) for i in range(size) for j in range(size)]


def _groups(x: Array) -> Array:
    most = max(GROUP_CELLS // (x.shape[1] * x.shape[2]), 1)
    return x.reshape(-1, math.gcd(len(x), 1 << min(most.bit_length() - 1, 3)), *x.shape[1:])


def by_groups(function: Callable[[Array], Array], x: Array) -> Array:
    """A function of each image, applied to a few at a time."""
    groups = _groups(x)
    return function(x) if len(groups) == 1 else lax.collapse(lax.map(function, groups), 0, 2)


def _input_tiles(x: Array) -> Tile:
    return _both_ways(input_transform, _tiles(x, 4))


@jax.jit
def _multiply(x: Array, kernel: Tile) -> Array:
    def one_group(x: Array) -> Array:
        products = [tile @ weights for tile, weights in zip(_input_tiles(x), kernel, strict=True)]
        block = _both_ways(output_transform, products)
        y = jnp.stack([jnp.stack(block[:2], 3), jnp.stack(block[2:], 3)], 2)
        return y.reshape(len(x), 2 * y.shape[1], 2 * y.shape[3], -1)[:, : x.shape[1], : x.shape[2]]

    return by_groups(one_group, x)


@jax.jit
def _gradients(saved: tuple[Array, Tile], dy: Array) -> tuple[Array, Tile]:
    """Automatic differentiation would scatter through every strided slice; both gradients are Winograd products."""
    x, kernel = saved

    def add_group(totals: Tile, group: tuple[Array, Array]) -> tuple[Tile, None]:
        outputs = _both_ways(lambda a, b: [a, a + b, a - b, -b], _tiles(group[1], 2))
        entries = zip(totals, _input_tiles(group[0]), outputs, strict=True)
        return [total + jnp.einsum("ni,no->io", _rows(tile), _rows(output)) for total, tile, output in entries], None

    mirror = (3, 1, 2, 0)  # Turning a kernel by 180° swaps the outer entries of its tile.
    turned = [kernel[4 * i + j].T for i in mirror for j in mirror]
    zeros = [jnp.zeros_like(entry) for entry in kernel]
    return _multiply(dy, turned), lax.scan(add_group, zeros, (_groups(x), _groups(dy)))[0]


@jax.custom_vjp
def _winograd(x: Array, kernel: Tile) -> Array:
    return _multiply(x, kernel)


_winograd.defvjp(lambda x, kernel: (_multiply(x, kernel), (x, kernel)), _gradients)
