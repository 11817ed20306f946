"""The rule paper's descriptor beside the same formulas in NumPy, with a thread for each core."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

import numpy as np

from benchmarks.rules import row
from qpnet.api.throughput import timed
from qpnet.evo.descriptor import BINS, SHORTEST, bin_table
from qpnet.evo.features import describe

W = 2**0.5
TABLE = bin_table().astype(np.uint8)
MASKS = np.float32(
    [
        [-1, 1, -1, 1, 0, 1, -1, 1, -1],
        [-1, 0, 1, -W, 0, W, -1, 0, 1],
        [-1, -W, -1, 0, 0, 0, 1, W, 1],
        [0, -W, 0, W, 0, W, 0, -W, 0],
        [W, 0, -W, 0, 0, 0, -W, 0, W],
        [1, 0, -1, -W, 0, W, 1, 0, -1],
        [-1, W, -1, 0, 0, 0, 1, -W, 1],
    ]
)


def _window(plane: np.ndarray) -> np.ndarray:
    height, width = plane.shape
    return np.stack([plane[y : height - 2 + y, x : width - 2 + x] for y, x in product(range(3), repeat=2)]).reshape(
        9, -1
    )


def in_numpy(gray: np.ndarray) -> np.ndarray:
    """For one gray image [H, W]."""
    bins = _window(TABLE[::0x111][gray >> 4])
    alike = (bins == bins[4]).sum(0, dtype=np.uint8) - 1
    clumping = np.bincount(bins[4], alike, BINS) / np.maximum(np.bincount(bins[4], minlength=BINS), 1)
    sizes = np.abs(MASKS @ _window(gray).astype(np.float32))
    blocks = clumping, np.r_[sizes.mean(1), sizes.std(1)], np.repeat([gray.mean(), gray.std()], 3)
    return np.concatenate([block / max(np.linalg.norm(block), SHORTEST) for block in blocks])


def comparisons() -> Iterator[dict[str, Any]]:
    images = np.random.default_rng(0).integers(0, 256, (512, 224, 224, 1), np.uint8)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        calls = lambda: describe(list(images), np.asarray), lambda: list(pool.map(in_numpy, images[..., 0]))
        error = np.abs(np.subtract(*(np.array(call()) for call in calls))).max()
        if not error < 1e-4:
            raise AssertionError(f"The descriptors differ by {error:.1e}, so the timings would mean nothing.")
        ours, theirs = len(images) / np.median([[timed(call, 0.3, 1)[1] for call in calls] for _ in range(3)], 0)
    yield row("descriptor, gray images", ours, "NumPy", theirs, "images/s", f"values agree to {error:.0e}")
