"""Theorem 3.1 of the network paper as a check: how far can a projection move the logits, and how far did it?

The paper states its conditions for the patch nearest a prototype *after* projection; its proof needs the one nearest
*before*, which is used here. Distances are unsquared, and the last layer has to be 1 and 0.
"""

from typing import Any

import numpy as np

from qpnet.network.distance import EPSILON


def admissible_deltas(distances: np.ndarray, moves: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest δ [N] for which an image meets the conditions; there is none where least > greatest.

    `distances` [N, P] are from each prototype before projection to the image, `moves` [P] how far projection took it,
    and `own` [N, P] marks the prototypes of the image's class.
    """
    ratio = (moves + np.sqrt(EPSILON) * ~own) / np.maximum(distances, 1e-12)
    least = (1 + ratio) ** 2 - 1
    greatest = np.where(own, 1 - distances**2, 2 - 1 / np.maximum(1 - ratio, 1e-6) ** 2)
    return np.maximum(least.max(1), 1e-9), np.minimum(greatest.min(1), 1 - 1e-9)


def logit_bound(delta: np.ndarray, per_class: int) -> np.ndarray:
    return per_class * np.log((1 + delta) * (2 - delta))


def check_theorem(
    squared: np.ndarray,
    moves: np.ndarray,
    owners: np.ndarray,
    labels: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
) -> dict[str, Any]:
    """`before` and `after` are logits [N, C]. A change counts when it lowers the true class or raises another."""
    least, greatest = admissible_deltas(np.sqrt(squared.astype(np.float64)), moves, labels[:, None] == owners)
    meets = (least <= greatest) & (before.argmax(1) == labels)
    change = np.where(labels[:, None] == np.arange(before.shape[1]), before - after, after - before).max(1)
    result = {"meeting": float(meets.mean()), "largest_change": float(change.max()), "bound": None, "change": None}
    if meets.any():
        # The bound is concave in δ, so it is tightest at one end. The image that comes closest to it is reported.
        bounds = np.minimum(*(logit_bound(end[meets], int((owners == 0).sum())) for end in (least, greatest)))
        closest = (change[meets] - bounds).argmax()
        result |= {"bound": float(bounds[closest]), "change": float(change[meets][closest])}
    return result
