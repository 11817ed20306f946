"""Where a network's evidence lies: on the image's border, on blank padding, or inside the masks."""

from typing import Any

import numpy as np

from qpnet.data.dataset import Dataset
from qpnet.explain.evidence import contrasts
from qpnet.training.survey import Survey
from qpnet.training.trained import Network

FLAT = 8  # Gray levels within which a whole row or column counts as blank.
SUSPECT_SHARE = 0.5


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


def evidence_places(network: Network, dataset: Dataset, rows: np.ndarray, seen: Survey) -> list[dict[str, Any]]:
    """For each verdict, the share of its evidence (by contrast) in each place, beside the share of all patches there."""
    assert dataset.pixels is not None
    places = {"border": np.array([_off_the_body(network, dataset.pixels[row]) for row in rows])}
    if dataset.masks is not None and dataset.facts["has_mask"][rows].all():
        ys, xs = (network.architecture.centres(axis).astype(int) for axis in (0, 1))
        places["inside_masks"] = np.array([dataset.masks[row][np.ix_(ys, xs)].ravel() for row in rows])
    verdicts, lines = seen.logits.argmax(1), []
    evidence = np.maximum(contrasts(network, seen.similarities), 0) * (network.architecture.owners == verdicts[:, None])
    for label, name in enumerate(network.classes):
        if total := evidence[own := verdicts == label].sum():
            line: dict[str, Any] = {"class": name}
            for place, marked in places.items():
                line[place] = float((evidence * np.take_along_axis(marked, seen.positions, 1))[own].sum() / total)
                line[f"{place}_by_chance"] = float(marked[own].mean())
            lines.append(line | {"suspect": line["border"] > max(SUSPECT_SHARE, 1.25 * line["border_by_chance"])})
    return lines
