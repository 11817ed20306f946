"""Augmented views of a small training set, whose maps are cached like any image's.

A frozen backbone sees each image once. A few dozen images would always show the same patches, and be learned by heart.
"""

import hashlib

import jax
import numpy as np

from qpnet.data.settings import DataSettings
from qpnet.training.augment import augment, draw_changes
from qpnet.training.encoder import padded
from qpnet.training.inputs import Inputs
from qpnet.training.job import Job, fewest_images
from qpnet.training.recipes import FEW_IMAGES

LEAST_VIEWS, MOST_VIEWS = 3, 12  # Of each image.
MOST_PIXELS = 1536 * 224 * 224  # Of all views together, which bounds their time and memory.
AT_ONCE = 32


def open_views(job: Job, settings: DataSettings) -> Inputs | None:
    """Row v·N + n is view v of the n-th of the N training images. Runs on one split share their views."""
    dataset = job.dataset
    count = min(MOST_PIXELS // (len(job.train) * job.architecture.image_size**2), MOST_VIEWS)
    if not job.recipe.frozen_epochs or count < LEAST_VIEWS or fewest_images(dataset) >= FEW_IMAGES:
        return None
    rows, masks = padded(np.tile(job.train, count), AT_ONCE), dataset.masks if job.architecture.masked else None
    changes = draw_changes(np.random.default_rng(0), len(rows), unmoved=0.0)

    def change(part: slice) -> tuple[np.ndarray, np.ndarray | None]:
        pixels, moved = augment(
            job.inputs.pixels[rows[part]], None if masks is None else masks[rows[part]], changes[part]
        )
        return np.rint(np.asarray(pixels)).astype(np.uint8), jax.device_get(moved)

    parts = [change(slice(start, start + AT_ONCE)) for start in range(0, len(rows), AT_ONCE)]
    pixels, moved = jax.tree.map(lambda *each: np.concatenate(each)[: count * len(job.train)], *parts)
    key = f"{dataset.key} views {hashlib.sha256(pixels).hexdigest()}"
    return Inputs(pixels, moved, job.inputs.encoder).cached(key, settings)
