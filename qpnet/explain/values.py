"""Explanations as plain values. Imports no JAX."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from qpnet.data.images import Box, ImageRef, decode

if TYPE_CHECKING:
    from qpnet.evo.rules import LineTrace

PICTURE_SIDE = 448


@dataclass(frozen=True, eq=False)
class View:
    """A picture with a region of it."""

    picture: np.ndarray = field(repr=False)  # uint8 [H, W] or [H, W, 3]
    box: tuple[float, ...]  # x0, y0, x1, y1 as shares of the picture.
    name: str
    overlay: np.ndarray | None = field(default=None, repr=False)  # A map from 0 to 1 over the whole picture.


@dataclass(frozen=True)
class Prediction:
    path: str
    label: str
    probabilities: dict[str, float]
    unfamiliar: bool

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("path", "label", "probabilities", "unfamiliar")}


@dataclass(frozen=True)
class Evidence:
    """What one prototype gives to one class."""

    prototype: int
    label: str  # The class that gets the points.
    prototype_label: str
    similarity: float
    weight: float
    contrast: float  # The points beyond what this prototype gives on average to images of other classes.
    box: Box  # In the original image's pixels.
    region: str  # The kind of box.
    views: tuple[View, View] | None = None  # The match and the prototype, for the rows that a page shows.

    @property
    def points(self) -> float:
        return self.similarity * self.weight

    def to_json(self) -> dict[str, Any]:
        numbers = {name: getattr(self, name) for name in ("similarity", "weight", "points", "contrast", "region")}
        names = {"prototype": self.prototype, "class": self.label, "prototype_class": self.prototype_label}
        return names | numbers | {"box": list(self.box)}


@dataclass(frozen=True)
class Explanation(Prediction):
    """A network gives `logits` and `evidence`, most telling first. A rule set gives `lines`."""

    logits: dict[str, float] = field(default_factory=dict)
    evidence: tuple[Evidence, ...] = ()
    lines: "tuple[LineTrace, ...]" = ()
    pairs: dict[str, tuple[View, View]] = field(
        default_factory=dict, repr=False
    )  # Of rules over prototypes, by column.
    picture: np.ndarray | None = field(default=None, repr=False, compare=False)
    anonymous: bool = False
    synthetic: bool = False  # Whether the model was trained on the synthetic demo.

    def to_json(self) -> dict[str, Any]:
        reasons = {"logits": self.logits, "evidence": [row.to_json() for row in self.evidence]}
        return super().to_json() | reasons | ({"lines": list(map(asdict, self.lines))} if self.lines else {})

    def _repr_html_(self) -> str:
        from qpnet.report.pages import explanation_page, framed  # A notebook asks the value itself.

        return framed(explanation_page([self]))


def picture_of(ref: ImageRef, window: str | None) -> np.ndarray:
    """The image in its own proportions, small enough for a page."""
    image = Image.fromarray(shown(decode(ref, window)))
    image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    return np.asarray(image)


def shown(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
