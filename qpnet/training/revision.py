"""Replaces prototypes that an expert has rejected with telling patches that are unlike them."""

import numpy as np

from qpnet.errors import require
from qpnet.training import loop
from qpnet.training.job import Job
from qpnet.training.projection import patches_of
from qpnet.training.sampling import sample
from qpnet.training.step import State
from qpnet.training.survey import head_of, survey
from qpnet.training.trained import Network

SURVEYED = 512  # Training images that supply the candidates and judge them.
CANDIDATES = 256  # For each class that loses a prototype.


def revised_start(job: Job, network: Network, rejected: list[int]) -> loop.Progress:
    """`rejected` indexes the prototypes. The network's own `rejected` already lists their patches."""
    rows, positions = np.array([(p.row, p.position) for p in network.prototypes], np.int32).T
    owners = job.architecture.owners
    for label in np.unique(owners[rejected]):
        slots = [index for index in rejected if owners[index] == label]
        kept = [index for index in np.flatnonzero(owners == label) if index not in slots]
        rows[slots], positions[slots] = _replacements(job, network, label, len(slots), set(job.kin[rows[kept]]))
    state = State(head_of(network.weights), None, {}, np.zeros(3, np.float32))
    return loop.Progress(loop.anchored(job, state, job.inputs, rows, positions), 0, 0, [])


def _replacements(job: Job, network: Network, label: int, count: int, taken: set[int]) -> tuple[list[int], list[int]]:
    labels, rng = job.dataset.labels, np.random.default_rng([job.seed, label])
    judges = sample(job.train, labels, SURVEYED, job.seed, least=2 * job.architecture.per_class)
    own = labels[judges] == label
    seen = network.survey(job.inputs, judges[own])
    # Half the candidates are patches that some prototype matches, and half lie anywhere (inside the mask, if any).
    images = rng.permutation(np.resize(rng.permutation(own.sum()), CANDIDATES))
    rows, positions = (
        judges[own][images],
        seen.positions[images, rng.integers(len(network.prototypes), size=CANDIDATES)],
    )
    if not job.architecture.masked:
        positions[::2] = rng.integers(np.prod(job.architecture.grid), size=CANDIDATES // 2)
    banned_rows, banned_positions = np.array(network.rejected, np.int32).T
    places = np.append(rows, banned_rows), np.append(positions, banned_positions)
    vectors, _ = patches_of(job.architecture, network.weights, job.inputs, *places)

    trial = {"prototypes": vectors, "last": np.zeros((len(vectors), 1), np.float32)}
    scored = survey(job.architecture, network.weights | trial, job.inputs, judges)
    similarities = scored.similarities[:, :CANDIDATES]
    fair = own[:, None] & (job.kin[judges][:, None] != job.kin[rows])
    merit = (similarities * fair).sum(0) / np.maximum(fair.sum(0), 1) - similarities[~own].mean(0)
    # Unlike a rejected patch means farther from it than its match in a typical image of the class.
    reach = np.median(scored.distances[own, CANDIDATES:], 0)
    gaps = np.stack([np.square(vectors[:CANDIDATES] - banned).sum((1, 2, 3)) for banned in vectors[CANDIDATES:]], 1)
    unlike, fresh = np.asarray((gaps > reach).all(1)), ~np.isin(rows, banned_rows)

    chosen: list[int] = []
    for candidate in np.lexsort((-merit, ~fresh)):
        if unlike[candidate] and job.kin[rows[candidate]] not in taken and len(chosen) < count:
            taken.add(job.kin[rows[candidate]])
            chosen.append(candidate)
    require(
        len(chosen) == count,
        f"Class {job.dataset.classes[label]!r} has too few patches that are unlike the rejected ones. Reject fewer.",
    )
    return rows[chosen], positions[chosen]
