"""From image files to a table of named features."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

import numpy as np
import pandas as pd

from qpnet.errors import require
from qpnet.evo import descriptor, regions
from qpnet.progress import progress

T = TypeVar("T")

KINDS = {"color64": (descriptor.NAMES, descriptor.color64), "regions": (regions.NAMES, regions.regions)}
GROUP = 64  # The images in one task of a thread,
MOST_BYTES = 8 << 20  # of which it holds only about this much at a time.
MOST_THREADS = 16


def describe(
    images: Sequence[T], read: Callable[[T], np.ndarray], kind: Literal["color64", "regions"] = "color64"
) -> pd.DataFrame:
    """A row for each image. `read` gives its uint8 pixels, [H, W, 1 or 3], and is called from several threads."""
    require(kind in KINDS, f"--features must be {' or '.join(KINDS)}, not {kind!r}.")
    names, measure = KINDS[kind]
    table = np.empty((len(images), len(names)))

    def fill(start: int) -> int:
        end, held = min(start + GROUP, len(images)), []
        for index in range(start, end):
            held.append(_checked(read(images[index]), images[index]))
            if index + 1 == end or sum(pixels.nbytes for pixels in held) > MOST_BYTES:
                table[index + 1 - len(held) : index + 1], held = measure(held), []
        return end - start

    threads = min(os.cpu_count() or 1, MOST_THREADS)
    with progress("Describing", len(images)) as advance, ThreadPoolExecutor(threads) as pool:
        for done in pool.map(fill, range(0, len(images), GROUP)):
            advance(done)
    return pd.DataFrame(table, columns=list(names))


def _checked(pixels: np.ndarray, image: object) -> np.ndarray:
    height, width, _ = pixels.shape
    name = getattr(image, "path", image)
    require(min(height, width) >= 3, f"{name} has {width}×{height} pixels, and features need 3×3. Leave it out.")
    return pixels


def informative(frame: pd.DataFrame) -> pd.DataFrame:
    """Without the 35 colour bins if no image has any colour, which leaves the paper's 29 variables."""
    colours = frame.columns.intersection(descriptor.COLOUR_ONLY)
    return frame if frame[colours].to_numpy().any() else frame.drop(columns=colours)
