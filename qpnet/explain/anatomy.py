"""Where a network's evidence lies: on the image's border, on blank padding, or inside the masks."""

from typing import Any

import numpy as np

from qpnet.data.dataset import Dataset
from qpnet.explain.evidence import contrasts
from qpnet.training.sampling import sample
from qpnet.training.survey import Survey
from qpnet.training.trained import Network

FLAT = 8  # Gray levels within which a whole row or column counts as blank.
FRAME = 1 / 8  # Of the side, all round.
SWAPPED_IMAGES = 48
SUSPECT_SHARE, SUSPECT_FRAME = 0.5, 0.25


def _off_the_body(network: Network, pixels: np.ndarray) -> np.ndarray:
    """[L]: the outermost ring of patches, and those centred on rows or columns that hold nothing."""
    sides = []
    for axis in 0, 1:
        filled = np.flatnonzero(np.ptp(pixels, axis=(1 - axis, 2)) > FLAT)
        centres = network.architecture.centres(axis)
        outside = (centres < filled.min(initial=len(pixels))) | (centres > filled.max(initial=0) + 1)
        outside[[0, -1]] = True
        sides.append(outside)
    return (sides[0][:, None] | sides[1]).ravel()


def _frame_shares(network: Network, dataset: Dataset, rows: np.ndarray, verdicts: np.ndarray) -> dict[int, float]:
    """The share of each verdict's lead that is lost when its images get the outer frame of another class's image.

    A cell sees far beyond itself, so a mark can decide a match that does not lie on it. The lead is measured against
    frames from the same class, which leave the same seam.
    """
    assert dataset.pixels is not None
    rng, edge = np.random.default_rng(0), round(network.architecture.image_size * FRAME)
    tested = rng.permutation(sample(np.arange(len(rows)), verdicts, SWAPPED_IMAGES))[:SWAPPED_IMAGES]
    if len(set(verdicts)) < 2:
        return {}
    leads, called = [], verdicts[tested]
    for same in True, False:
        pixels = np.array(dataset.pixels[[rng.choice(rows[(verdicts == label) == same]) for label in called]])
        pixels[:, edge:-edge, edge:-edge] = dataset.pixels[rows[tested]][:, edge:-edge, edge:-edge]
        masks = None if dataset.masks is None else dataset.masks[rows[tested]]
        logits = network.survey(network.inputs(pixels, masks)).logits
        leads.append(np.bincount(called, logits[np.arange(len(called)), called] - logits.mean(1)))
    lost = np.clip(1 - leads[1] / np.maximum(leads[0], 1e-12), 0, 1) * (leads[0] > 0)
    return {label: float(lost[label]) for label in called}


def evidence_places(network: Network, dataset: Dataset, rows: np.ndarray, seen: Survey) -> list[dict[str, Any]]:
    """For each verdict, the share of its evidence (by contrast) in each place, and the share of all patches there."""
    assert dataset.pixels is not None
    places = {"border": np.array([_off_the_body(network, dataset.pixels[row]) for row in rows])}
    if dataset.masks is not None and dataset.facts["has_mask"][rows].all():
        ys, xs = (network.architecture.centres(axis).astype(int) for axis in (0, 1))
        places["inside_masks"] = np.array([dataset.masks[row][np.ix_(ys, xs)].ravel() for row in rows])
    verdicts, lines = seen.logits.argmax(1), []
    evidence = np.maximum(contrasts(network, seen.similarities), 0) * (network.architecture.owners == verdicts[:, None])
    frames = _frame_shares(network, dataset, rows, verdicts)
    for label, name in enumerate(network.classes):
        if total := evidence[own := verdicts == label].sum():
            line: dict[str, Any] = {"class": name, "frame": frames.get(label)}
            for place, marked in places.items():
                line[place] = float((evidence * np.take_along_axis(marked, seen.positions, 1))[own].sum() / total)
                line[f"{place}_by_chance"] = float(marked[own].mean())
            on_border = line["border"] > max(SUSPECT_SHARE, 1.25 * line["border_by_chance"])
            lines.append(line | {"suspect": on_border or frames.get(label, 0) > SUSPECT_FRAME})
    return lines
