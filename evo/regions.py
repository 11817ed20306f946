"""Brightness, contrast and texture of the nine parts of an image, in gray levels from 0 to 255."""

from itertools import product

import numpy as np

_PARTS = (
    *("upper left", "upper middle", "upper right"),
    *("middle left", "centre", "middle right"),
    *("lower left", "lower middle", "lower right"),
)
NAMES = tuple(f"{measure} of {part}" for measure, part in product(("brightness", "contrast", "texture"), _PARTS))


def _measures(part: np.ndarray) -> tuple[float, float, float]:
    """The mean, the standard deviation, and the mean step between neighbouring pixels."""
    down, across = np.abs(np.diff(part, axis=0)), np.abs(np.diff(part, axis=1))
    return part.mean(), part.std(), (down.sum() + across.sum()) / max(down.size + across.size, 1)


def _regions(image: np.ndarray) -> np.ndarray:
    gray = image.sum(2, dtype=np.int16)
    parts = [part for band in np.array_split(gray, 3) for part in np.array_split(band, 3, axis=1)]
    return np.array([_measures(part) for part in parts]).T.ravel() / image.shape[2]


def regions(images: list[np.ndarray]) -> np.ndarray:
    """One row of `NAMES` for each image. Left and right are the viewer's."""
    return np.array([_regions(image) for image in images])
