"""A network's answers for many images: the one inference path of validation, testing, predicting and explaining."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from qpnet.network.architecture import Architecture
from qpnet.network.distance import similarity
from qpnet.network.head import match
from qpnet.network.weights import Weights
from qpnet.training.inputs import Batch, Inputs


class Survey(NamedTuple):
    logits: Any  # [N, C]
    similarities: Any  # [N, P]
    distances: Any  # [N, P], squared
    positions: Any  # [N, P]
    pooled: Any  # [N, channels]: the backbone's maps, averaged.


def head_of(weights: Weights) -> Weights:
    return {name: part for name, part in weights.items() if name != "backbone"}


def survey_batch(architecture: Architecture, weights: Weights, batch: Batch) -> Survey:
    logits, distances, positions = match(architecture, weights, batch["maps"], batch.get("masks"))
    return Survey(logits, similarity(distances), distances, positions, batch["maps"].mean((1, 2), dtype=jnp.float32))


def survey(architecture: Architecture, weights: Weights, inputs: Inputs, rows: np.ndarray) -> Survey:
    return inputs.sweep(survey_batch, (architecture,), rows, head_of(weights))
