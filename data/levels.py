"""From the values that a file stores to the 256 gray levels that models read."""

import numpy as np
from PIL import Image

# The most that `level` moves black or white. Radiographs lie within it; a dark or bright patch stays dark or bright.
LEVELLING = 40


def to_bytes(values: np.ndarray, window: tuple[float, float] | None) -> np.ndarray:
    """Deep values as uint8: through the window (centre, width) if there is one, otherwise through their own range."""
    low, high = (window[0] - window[1] / 2, window[0] + window[1] / 2) if window else _own_range(values)
    scaled = np.subtract(values, low, dtype=np.float32)
    scaled *= 255 / (high - low)
    scaled += 0.501  # Just over a half, so that a tie rounds the same way at any bit depth.
    return np.fmin(np.fmax(scaled, 0, out=scaled), 255, out=scaled).astype(np.uint8)  # fmax turns NaN black.


def _own_range(values: np.ndarray) -> tuple[float, float]:
    """The values to show as black and white.

    An 8-bit picture saved in a deeper file (times 257, times 16, over 255) still has at most 256 evenly spaced values.
    It gets its original levels back, so that it reads the same in either file.
    """
    finite = values.ravel() if np.isfinite(values).all() else values[np.isfinite(values)]
    if not finite.size:
        raise ValueError("none of its values is a finite number")
    low, high = float(finite.min()), float(finite.max())
    sample = np.unique(np.append(finite[:: finite.size // 50_000 + 1], [low, high]))
    if 16 < len(sample) <= 256 and low >= 0:
        gaps = np.diff(sample)
        step = (high - low) / np.rint(gaps / gaps.min()).sum()
        if high / step < 256:
            black = low - step * int(low / step + 0.05)
            return black, max(black + 255 * step, high)
    return low, high if high > low else low + 1


def level(image: Image.Image) -> Image.Image:
    """Moves an 8-bit image's darkest value to black and its brightest to white, as deep images' are, within limits."""
    values = np.asarray(image)
    low, high = min(int(values.min()), LEVELLING), max(int(values.max()), 255 - LEVELLING)
    if (low, high) == (0, 255):
        return image
    table = to_bytes(np.arange(256), ((low + high) / 2, high - low))
    return image.point(table.tolist() * len(image.getbands()))
