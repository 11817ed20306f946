"""Pictures inside a page. Each is embedded once, however many boxes and enlargements show it."""

import base64
import io
from typing import NamedTuple

import numpy as np
from PIL import Image

OVERLAY_COLOUR = 255, 176, 0
OVERLAY_SIDE = 112


class Embedded(NamedTuple):
    id: str
    width: int
    height: int
    uri: str


def _uri(image: Image.Image, kind: str) -> str:
    file = io.BytesIO()
    image.save(file, kind, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


class Pictures:
    def __init__(self) -> None:
        self.embedded: dict[tuple[tuple[int, ...], int], Embedded] = {}

    def __call__(self, pixels: np.ndarray) -> Embedded:
        key = pixels.shape, hash(pixels.tobytes())
        if key not in self.embedded:
            image = Image.fromarray(pixels)
            self.embedded[key] = Embedded(f"picture{len(self.embedded)}", *image.size, _uri(image, "jpeg"))
        return self.embedded[key]


def overlay_uri(strength: np.ndarray) -> str:
    """One colour, more opaque where the map is stronger."""
    image = Image.new("RGB", (OVERLAY_SIDE, OVERLAY_SIDE), OVERLAY_COLOUR)
    image.putalpha(Image.fromarray((np.square(strength) * 170).astype(np.uint8)).resize(image.size))
    return _uri(image, "png")
