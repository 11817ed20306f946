"""The deletion test: painting over an honest region lowers its prototype's similarity more than a random one does."""

from typing import Any

import numpy as np

from qpnet.explain.evidence import contrasts
from qpnet.explain.regions import KINDS, find_regions
from qpnet.training.trained import Network

CONTROLS = 2  # Random regions for each real one.
LARGEST_USEFUL_AREA = 0.25


def _painted(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    painted = image.copy()
    painted[box[1] : box[3], box[0] : box[2]] = image.mean((0, 1))
    return painted


def _elsewhere(box: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    extent = box[2:] - box[:2]
    corner = rng.integers(size - extent + 1)
    return np.append(corner, corner + extent)


def deletion_test(network: Network, pixels: np.ndarray, masks: np.ndarray | None) -> tuple[list[dict[str, Any]], str]:
    """A line for each kind of region, measured on each image's most telling prototype, and the kind to use."""
    inputs, rows, size = network.inputs(pixels, masks), np.arange(len(pixels)), network.architecture.image_size
    seen, rng = network.survey(inputs), np.random.default_rng(0)
    for_verdict = network.architecture.owners == seen.logits.argmax(1)[:, None]
    first = np.where(for_verdict, contrasts(network, seen.similarities), -np.inf).argmax(1).astype(np.int32)
    again, lines, gains = np.repeat(rows, CONTROLS + 1), [], []
    for kind in KINDS:
        boxes = [region.box for region in find_regions(kind, network, inputs, rows, first, seen.positions[rows, first])]
        deleted = [each for box in boxes for each in (box, *(_elsewhere(box, size, rng) for _ in range(CONTROLS)))]
        painted = np.stack([_painted(pixels[row], box) for row, box in zip(again, deleted, strict=True)])
        after = network.survey(network.inputs(painted, None if masks is None else masks[again])).similarities
        drops = (seen.similarities[again] - after)[np.arange(len(again)), first[again]].reshape(len(rows), -1)
        own, control = drops[:, 0], drops[:, 1:].mean(1)
        areas = [np.prod(box[2:] - box[:2]) / size**2 for box in boxes]
        gains.append(own - control)
        lines.append(
            {
                "kind": kind,
                "drop": float(own.mean()),
                "random_drop": float(control.mean()),
                "ratio": float(own.mean() / control.mean()) if control.mean() > 0 else None,
                "area": float(np.mean(areas)),
                "largest_area": float(max(areas)),
                "images": len(rows),
            }
        )
    return lines, _best(lines, np.array(gains))


def _best(lines: list[dict[str, Any]], gains: np.ndarray) -> str:
    """The kind that gains most over chance. The paper's box stays unless another beats it by two standard errors,
    with boxes that are still small enough to point at something."""
    lead = gains - gains[0]
    sure = lead.mean(1) - 2 * lead.std(1) / np.sqrt(max(gains.shape[1] - 1, 1))
    small = [line["largest_area"] <= LARGEST_USEFUL_AREA for line in lines]
    return KINDS[np.where((sure > 0) & small, lead.mean(1), 0).argmax()]
