"""Finds the real training patch that each prototype becomes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qpnet.data.dataset import Dataset
from qpnet.network.architecture import Architecture
from qpnet.network.distance import nearest, patches_at
from qpnet.network.head import allowed_positions, latent, patch_logits
from qpnet.network.weights import Weights
from qpnet.training.inputs import Batch, Inputs
from qpnet.training.survey import head_of


class Candidates(NamedTuple):
    """For each image, its best patch for each of the m prototypes of its own class: both [N, m]."""

    costs: Any
    positions: Any


def kinship(dataset: Dataset, per_class: int) -> np.ndarray:
    """A number for each image, shared by those that must not supply two prototypes or be matched with each other.

    That is the patient; in a class with too few patients, the distinct image. Numbers differ between classes.
    """
    train, images = dataset.rows("train"), np.unique(dataset.digests, return_inverse=True)[1]
    kin = np.zeros(len(dataset), np.int64)
    for label in range(len(dataset.classes)):
        own = train[dataset.labels[train] == label]
        enough = len(np.unique(dataset.groups[own])) >= max(per_class, 2)
        kin[own] = (dataset.groups if enough else images)[own].astype(np.int64) * len(dataset.classes) + label
    return np.unique(kin, return_inverse=True)[1].astype(np.int32)


def nearest_own(architecture: Architecture, weights: Weights, batch: Batch) -> Candidates:
    """The projection's argmin within each image, over the prototypes of that image's class alone."""
    by_class = weights["prototypes"].reshape(
        architecture.classes, architecture.per_class, *weights["prototypes"].shape[1:]
    )

    def one_image(x: Array, label: Array, allowed: Array | None) -> Candidates:
        distances, positions = nearest(x[None], by_class[label], None if allowed is None else allowed[None])
        return Candidates(distances[0], positions[0])

    allowed = allowed_positions(architecture, batch.get("masks"))
    return jax.vmap(one_image)(latent(architecture, weights, batch["maps"]), batch["labels"], allowed)


def most_telling(architecture: Architecture, weights: Weights, batch: Batch) -> Candidates:
    """The patch that, to the warm start's classifier, speaks most for the image's class and against the others."""
    logits = patch_logits(architecture, weights, latent(architecture, weights, batch["maps"]))
    own = jnp.take_along_axis(logits, batch["labels"][:, None, None], 2)[..., 0]
    costs, allowed = logits.mean(2) - own, allowed_positions(architecture, batch.get("masks"))
    costs = costs if allowed is None else jnp.where(allowed, costs, jnp.inf)
    return Candidates(
        *(jnp.repeat(best[:, None], architecture.per_class, 1) for best in (costs.min(1), costs.argmin(1)))
    )


def one_to_one(costs: np.ndarray, kin: np.ndarray) -> np.ndarray:
    """For each column of costs [N, m] a row, each of another kin, at the least total cost."""
    from scipy.optimize import linear_sum_assignment

    count = costs.shape[1]
    # No best assignment takes a column's row from beyond its m cheapest kin, so only those are compared.
    orders = np.argsort(costs, 0, kind="stable").T
    shortlist = np.unique([order[np.sort(np.unique(kin[order], return_index=True)[1])[:count]] for order in orders])
    members = [shortlist[kin[shortlist] == one] for one in np.unique(kin[shortlist])]
    best = np.array([rows[costs[rows].argmin(0)] for rows in members])
    columns, chosen = linear_sum_assignment(costs[best, np.arange(count)].T)
    return best[chosen, columns]


def choose(
    candidates: Candidates, rows: np.ndarray, labels: np.ndarray, kin: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each prototype's source row and position. Without `kin` it is the paper's plain argmin, which may repeat."""
    sources, positions = [], []
    for label in np.unique(labels[rows]):
        own = np.flatnonzero(labels[rows] == label)
        costs = candidates.costs[own]
        picked = own[costs.argmin(0) if kin is None else one_to_one(costs, kin[rows[own]])]
        sources.append(rows[picked])
        positions.append(candidates.positions[picked, np.arange(len(picked))])
    return np.concatenate(sources).astype(np.int32), np.concatenate(positions)


def _cut(architecture: Architecture, weights: Weights, batch: Batch) -> tuple[Array, Array]:
    positions = batch["positions"][:, None]
    vectors = patches_at(latent(architecture, weights, batch["maps"]), positions, architecture.shape)
    return vectors[:, 0], patches_at(batch["maps"], positions, architecture.window)[:, 0].astype(jnp.float32)


def patches_of(
    architecture: Architecture, weights: Weights, inputs: Inputs, rows: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The latent patches at these places, by the inference path, and the backbone's maps under them."""
    return inputs.sweep(_cut, (architecture,), rows, head_of(weights), positions=positions)
