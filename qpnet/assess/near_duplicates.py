"""Held-out images that are a training image resized, recompressed or brightened, or the next slice of its scan."""

import numpy as np
from PIL import Image

from qpnet.data.dataset import Dataset

COARSE, FINE = 16, 64
CANDIDATES = 3
BLOCK_CELLS = 20_000_000
# Any two chests correlate well in outline, so the verdict rests on the correlation of their fine detail.
MIN_OUTLINE = 0.95
MIN_DETAIL = {32: 0.95, 64: 0.6}  # By the image's own size: a small one has little detail to differ in.


def near_duplicates(dataset: Dataset) -> list[list[int]]:
    """Pairs of a held-out item and a training item, the most alike first. Exact copies are not among them."""
    pixels, train = dataset.pixels, dataset.rows("train")
    held = np.flatnonzero(np.isin(dataset.splits, ("validation", "test")))
    if pixels is None or not len(train):
        return []
    outlines = np.empty((len(dataset), COARSE**2), np.float32)
    for row, image in enumerate(pixels):
        outlines[row] = _unit(np.asarray(_shrunk(image, COARSE)))
    known, scored = outlines[train].T, []
    for block in np.array_split(held, len(held) * len(train) // BLOCK_CELLS + 1):
        for row, alike in zip(block.tolist(), outlines[block] @ known, strict=True):
            close = np.flatnonzero(alike > MIN_OUTLINE)
            others = train[close[np.argsort(-alike[close])[:CANDIDATES]]].tolist()
            if others := [other for other in others if dataset.digests[other] != dataset.digests[row]]:
                detail = _detail(pixels[row])
                scored.append(max((float(detail @ _detail(pixels[other])), row, other) for other in others))
    sizes = np.minimum(np.minimum(dataset.facts["width"], dataset.facts["height"]), pixels.shape[1])
    needed = np.interp(sizes, list(MIN_DETAIL), list(MIN_DETAIL.values()))
    return [[row, other] for score, row, other in sorted(scored, reverse=True) if score > needed[row]]


def _shrunk(image: np.ndarray, size: int) -> Image.Image:
    gray = Image.fromarray(np.ascontiguousarray(image[..., image.shape[2] // 2]))
    return gray.resize((size, size), Image.Resampling.BOX)


def _detail(image: np.ndarray) -> np.ndarray:
    """Each pixel less its four neighbours' mean, flattened so that one strong edge cannot outweigh all the texture."""
    fine = np.asarray(_shrunk(image, min(FINE, len(image))), np.float32)
    around = (fine[:-2, 1:-1] + fine[2:, 1:-1] + fine[1:-1, :-2] + fine[1:-1, 2:]) / 4
    return _unit(np.tanh((fine[1:-1, 1:-1] - around) / 4))


def _unit(values: np.ndarray) -> np.ndarray:
    centred = values.ravel() - values.mean(dtype=np.float32)
    return centred / (np.linalg.norm(centred) + 1e-6)
