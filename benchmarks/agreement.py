"""Whether a run's fast paths give the classes that plain float32 convolutions give from the same checkpoint."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

import qpnet
from qpnet.data.loading import load
from qpnet.network.backbones import Backbone
from qpnet.network.head import match


def agreements(folder: Path, data: str, cache: Path) -> Iterator[dict[str, Any]]:
    """On the validation images, for this device's default and for bfloat16."""
    model = qpnet.load(folder)
    settings, network = replace(model.settings, cache_dir=str(cache)), model.network
    dataset, architecture = load(data, settings, size=settings.image_size, seed=settings.seed), network.architecture
    pixels = dataset.pixels[dataset.rows("validation")]

    @jax.jit
    def plainly(weights: Any, pixels: np.ndarray) -> jax.Array:
        maps = Backbone(architecture.backbone, architecture.stride).apply({"params": weights["backbone"]}, pixels)
        return match(architecture, weights, maps, None).logits.argmax(1)

    with jax.default_matmul_precision("highest"):
        plain = np.concatenate([plainly(network.weights, pixels[at : at + 16]) for at in range(0, len(pixels), 16)])
    for precision in dict.fromkeys([network.encoder.devices.precision, "bfloat16"]):
        tuned = replace(network, precision=precision)
        same = tuned.survey(tuned.inputs(pixels, None)).logits.argmax(1) == plain
        yield {
            "work": f"same class as plain float32, in {precision}",
            "unit": "%",
            "ours": f"{100 * same.mean():.2f}",
            "note": f"{same.sum():,} of {len(same):,} validation images",
        }
