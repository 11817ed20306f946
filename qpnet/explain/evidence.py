"""Why a network gave an image its class: the points of every prototype, and where each one matched."""

import numpy as np

from qpnet.data.images import Box, ImageRef
from qpnet.explain.regions import find_regions
from qpnet.explain.values import Evidence, Explanation, View, picture_of
from qpnet.training.trained import Network

SHOWN_ROWS = 3  # Of each class; the rest are summed.
SHOWN_CLASSES = 5


def contrasts(network: Network, similarities: np.ndarray) -> np.ndarray:
    """A similarity less that prototype's mean on other classes' images: a prototype that fires on everything is 0."""
    return similarities - network.statistics["elsewhere"]


def in_original(box: np.ndarray, size: int, frame: Box) -> Box:
    """From the network's pixels back through the resize and the crop."""
    x0, y0, x1, y1 = np.asarray(box) / size * ([frame[2] - frame[0], frame[3] - frame[1]] * 2) + frame[:2] * 2
    return int(np.floor(x0)), int(np.floor(y0)), int(np.ceil(x1)), int(np.ceil(y1))


def view(network: Network, picture: np.ndarray, box: np.ndarray, name: str, overlay: np.ndarray | None = None) -> View:
    return View(picture, tuple((box / network.architecture.image_size).tolist()), name, overlay)


def prototype_view(network: Network, index: int) -> View:
    prototype = network.prototypes[index]
    return view(
        network, network.pictures[index], network.architecture.boxes(np.array(prototype.position)), prototype.source
    )


def explain(network: Network, ref: ImageRef, region: str | None = None, show: list[int] | None = None) -> Explanation:
    """`show` names the prototypes to picture; by default the most telling ones of the likeliest classes."""
    network.require_prototypes("to explain its answers with")
    prepared, picture, region = network.prepare(ref), picture_of(ref, network.window), region or network.region
    inputs = network.inputs_of([prepared])
    seen = network.survey(inputs)
    logits, similarities, positions, last = (
        seen.logits[0],
        seen.similarities[0],
        seen.positions[0],
        network.weights["last"],
    )
    telling = contrasts(network, similarities)[:, None] * last
    ranked = [
        (int(index), int(label), rank < SHOWN_CLASSES and place < SHOWN_ROWS if show is None else index in show)
        for rank, label in enumerate(np.argsort(-logits, kind="stable"))
        for place, index in enumerate(
            index for index in np.argsort(-telling[:, label], kind="stable") if last[index, label]
        )
    ]
    # The other kinds of region cost a pass through the network each, so only pictured rows get them.
    pictured = np.unique([index for index, _, is_shown in ranked if is_shown]).astype(np.int32)
    found = find_regions(region, network, inputs, np.zeros_like(pictured), pictured, positions[pictured])
    regions, boxes = dict(zip(pictured.tolist(), found, strict=True)), network.architecture.boxes(positions)

    def evidence(index: int, label: int, is_shown: bool) -> Evidence:
        box, overlay = regions.get(index, (boxes[index], None))
        return Evidence(
            prototype=network.prototypes[index].id,
            label=network.classes[label],
            prototype_label=network.classes[network.prototypes[index].label],
            similarity=float(similarities[index]),
            weight=float(last[index, label]),
            contrast=float(telling[index, label]),
            box=in_original(box, network.architecture.image_size, prepared.box),
            region=region if index in regions else "cells",
            views=(view(network, picture, box, ref.path, overlay), prototype_view(network, index))
            if is_shown
            else None,
        )

    return Explanation(
        path=ref.path,
        label=network.classes[logits.argmax()],
        probabilities=dict(zip(network.classes, network.probabilities(logits).tolist(), strict=True)),
        unfamiliar=bool(network.unfamiliar(seen.pooled)[0]),
        logits=dict(zip(network.classes, logits.tolist(), strict=True)),
        evidence=tuple(evidence(*row) for row in ranked),
        picture=picture,
    )
