"""Mingjing Li's 64-number colour and texture descriptor, as the rule paper's filter library computes it.

An image is read as one stream of pixels and cut into pieces of a fixed length, each with the stretch above it and the
stretch below. Pieces of any images share a batch, so one compiled kernel serves every size. B is the number of
pieces, K of channels and L of pixels in a piece.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise, product

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.stride_tricks import as_strided

BINS = 44
LENGTH = 1024
BATCH = 128
SHORTEST = float(np.float32(1e-4))  # Blocks shorter than this are not stretched to unit length.
GRAY_STARTS = (48, 80, 96, 128, 144, 176, 192, 224)

_GRAYS = [f"gray levels {low}–{high - 1}" for low, high in pairwise(GRAY_STARTS)]
_HUES = "red", "orange", "yellow", "green", "cyan", "blue", "purple"
_SHADES = "dark dull", "dark vivid", "pale", "bright", "vivid"
_COLOURS = ["black", *_GRAYS, "white", *(f"{shade} {hue}" for hue, shade in product(_HUES, _SHADES))]
_TEXTURES = (
    "checker pattern",
    "vertical edges",
    "horizontal edges",
    "upright lines",
    "diagonal lines",
    "vertical ripples",
    "horizontal ripples",
)
NAMES = (
    *(f"clumping of {colour}" for colour in _COLOURS),
    *(f"{moment} of {texture}" for moment, texture in product(("mean", "spread"), _TEXTURES)),
    *(f"{moment} of {channel}" for moment, channel in product(("mean", "spread"), ("red", "green", "blue"))),
)
COLOUR_ONLY = NAMES[len(GRAY_STARTS) + 1 : BINS]


def bin_table() -> np.ndarray:
    """The colour bin for the top four bits of each channel, at index 256 r + 16 g + b."""
    r, g, b = rgb = np.indices((16, 16, 16)).reshape(3, -1)
    top, bottom = rgb.max(0), rgb.min(0)
    value, saturation = 10 * top // 15, 10 * (top - bottom) // np.maximum(top, 1)
    start = np.select([r == bottom, g == bottom], [180, 300], 60)
    turn = np.select([r == bottom, g == bottom], [b - g, r - b], g - r)
    sector = np.digitize(start + 60 * turn // np.maximum(top - bottom, 1), [22, 45, 70, 155, 186, 278, 330]) % 7
    shade = np.where(value <= 6, saturation > 6, 2 + np.digitize(saturation, [5, 8]))
    return np.select([value <= 1, saturation <= 1], [0, np.minimum(value - 1, 8)], 9 + 5 * sector + shade)


def _bins(pixels: Array) -> Array:
    if pixels.shape[1] == 1:
        return sum(((pixels[:, 0] >= start).astype(jnp.uint8) for start in GRAY_STARTS), jnp.uint8(0))
    r, g, b = jnp.unstack(pixels.astype(jnp.int32) >> 4, axis=1)
    return jnp.asarray(bin_table(), jnp.uint8).at[256 * r + 16 * g + b].get(mode="promise_in_bounds")


def _window(stretches: Array) -> list[Array]:
    """The 3×3 neighbourhood of each pixel, row by row, from [B, 3, L + 2]."""
    return [stretches[:, row, shift : shift + LENGTH] for row, shift in product(range(3), repeat=2)]


def _clumping(bins: Array, interior: Array) -> Array:
    """Per bin: the interior pixels in the high 16 bits, and their neighbours of the same bin in the low 16."""
    window = _window(bins)
    centre = window.pop(4)
    alike = sum((neighbour == centre).astype(jnp.uint8) for neighbour in window)
    tally = jnp.where(interior, (1 << 16) + jnp.int32(alike), 0)
    cells = BINS * jnp.arange(len(bins))[:, None] + centre
    return jnp.zeros(len(bins) * BINS, jnp.int32).at[cells].add(tally, wrap_negative_indices=False).reshape(-1, BINS)


def _textures(gray: Array, interior: Array) -> tuple[Array, Array]:
    """The sums of the seven magnitudes, and of their squared distances from the piece's own mean."""
    # Integer differences keep a flat image at exactly zero.
    a, b, c, d, _, f, g, h, i = _window(gray)
    across, down, w = (c + i) - (a + g), (g + i) - (a + c), np.float32(2**0.5)
    masks = [
        (b + d + f + h) - (a + c + g + i),
        across + w * (f - d),
        down + w * (h - b),
        w * ((d + f) - (b + h)),
        w * ((a + i) - (c + g)),
        w * (f - d) - across,
        down + w * (b - h),
    ]
    sizes = [jnp.where(interior, jnp.abs(mask), 0).astype(jnp.float32) for mask in masks]
    inside = interior.astype(jnp.float32)
    pixel_count = jnp.maximum(inside.sum(-1, keepdims=True), 1)
    sums = [size.sum(-1, keepdims=True) for size in sizes]
    centred = [size - inside * (total / pixel_count) for size, total in zip(sizes, sums, strict=True)]
    scatter = [jnp.einsum("bl,bl->b", each, each, precision="highest") for each in centred]
    return jnp.concatenate(sums, axis=1), jnp.stack(scatter, axis=1)


@jax.jit
def _pixel_sums(pixels: Array) -> tuple[Array, ...]:
    chex.assert_shape(pixels, (BATCH, {1, 3}, 3, LENGTH + 2))
    gray = sum(jnp.unstack(pixels.astype(jnp.int16), axis=1), jnp.int16(0))
    own = pixels[:, :, 1, 1:-1].astype(jnp.int32)
    return _bins(pixels), gray, own.sum(-1), (own * own).sum(-1)


@jax.jit
def _window_sums(bins: Array, gray: Array, interior: Array) -> tuple[Array, ...]:
    return _clumping(bins, interior), *_textures(gray, interior)


def piece_sums(pixels: np.ndarray, interior: np.ndarray) -> tuple[np.ndarray, ...]:
    # Compiled as one, XLA would work out each pixel's bin again for all nine windows that hold it.
    bins, gray, *colour = _pixel_sums(pixels)
    return jax.device_get((*_window_sums(bins, gray, interior), *colour))


def _pieces(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A view [B, K, 3, L + 2] of the zero-padded stream, and which pixels have all eight neighbours, [B, L]."""
    height, width, channels = image.shape
    size, count = height * width, -(-height * width // LENGTH)
    stream = np.zeros((channels, count * LENGTH + 2 * width + 2), np.uint8)
    stream[:, width + 1 :][:, :size] = image.reshape(size, channels).T
    interior = np.zeros(count * LENGTH, bool)
    interior[:size].reshape(height, width)[1:-1, 1:-1] = True
    view = as_strided(stream, (count, channels, 3, LENGTH + 2), (LENGTH, stream.strides[0], width, 1))
    return view, interior.reshape(count, LENGTH)


def _batches(images: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    filled = BATCH
    for image in images:
        pieces, inside = _pieces(image)
        while len(pieces):
            if filled == BATCH:
                pixels, interior = np.zeros((BATCH, *pieces.shape[1:]), np.uint8), np.zeros((BATCH, LENGTH), bool)
                filled = 0
            taken = min(BATCH - filled, len(pieces))
            pixels[filled : filled + taken], interior[filled : filled + taken] = pieces[:taken], inside[:taken]
            pieces, inside, filled = pieces[taken:], inside[taken:], filled + taken
            if filled == BATCH:
                yield pixels, interior
    if filled < BATCH:
        yield pixels, interior


def _unit(block: np.ndarray) -> np.ndarray:
    return block / np.maximum(np.linalg.norm(block, axis=1, keepdims=True), SHORTEST)


def _describe_alike(images: list[np.ndarray]) -> np.ndarray:
    """For images with the same number of channels. The pieces' sums are joined on the host, in double precision."""
    sizes = np.array([image.shape[0] * image.shape[1] for image in images])[:, None]
    counts = -(-sizes[:, 0] // LENGTH)
    batches = [piece_sums(*batch) for batch in _batches(images)]
    tally, sums, scatter, colour, squares = (
        np.concatenate(part)[: counts.sum()] for part in zip(*batches, strict=True)
    )

    def total(per_piece: np.ndarray) -> np.ndarray:
        return np.add.reduceat(per_piece, np.cumsum(counts) - counts, dtype=np.float64)

    clumping = total(tally & 0xFFFF) / np.maximum(total(tally >> 16), 1)
    inside = (tally >> 16).sum(1, keepdims=True)
    mean = total(sums) / total(inside)
    between = inside * (sums / np.maximum(inside, 1) - np.repeat(mean, counts, axis=0)) ** 2
    texture = np.hstack([mean, np.sqrt(total(scatter + between) / total(inside))]) / colour.shape[1]
    level = total(colour) / sizes
    moments = np.hstack([level, np.sqrt(np.abs(total(squares) / sizes - level**2))])
    return np.hstack([_unit(clumping), _unit(texture), _unit(np.repeat(moments, 3 // colour.shape[1], axis=1))])


def color64(images: list[np.ndarray]) -> np.ndarray:
    """One row of `NAMES` for each uint8 image [H, W, 1 or 3] of at least 3×3 pixels."""
    rows = np.empty((len(images), len(NAMES)))
    for channels in (1, 3):
        if alike := [index for index, image in enumerate(images) if image.shape[2] == channels]:
            rows[alike] = _describe_alike([images[index] for index in alike])
    return rows
