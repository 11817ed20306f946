"""Synthetic chest slices. Anatomy and noise are drawn without regard to the class, so only the lesion tells it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from qpnet.data import cache
from qpnet.data.settings import DataSettings

CLASSES = "clear", "dense-lobe", "patchy-haze"
DEMO_PER_CLASS, DEMO_SIZE, DEMO_SEED = 200, 224, 0
PHANTOM_VERSION = 1  # Part of the demo's cache key.


def draw(label: int | str, rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One slice of a class in CLASSES: uint8 pixels, the lesion's mask and the lungs' mask, each [size, size]."""
    name = label if isinstance(label, str) else CLASSES[label]
    x, y = _frame(rng, size)
    lungs = [_ellipse(x, y, side * 0.38, -0.02, *rng.uniform((0.27, 0.42), (0.31, 0.50))) for side in (-1, 1)]
    heart = _ellipse(x, y, rng.uniform(0.02, 0.12), -0.16, *rng.uniform((0.17, 0.17), (0.23, 0.24)))
    air = _inside(np.minimum(*lungs)) * (1 - _inside(heart))
    spine = _inside(_ellipse(x, y, 0, 0.47, 0.1, 0.1))
    chest = _ellipse(x, y, 0, 0, *rng.uniform((0.84, 0.66), (0.92, 0.76)))
    ribs = _inside(np.abs(chest - 0.89) / 0.03) * (np.sin(np.arctan2(y, x) * 12 + rng.uniform(0, 6.3)) > 0.2)
    # Bone reaches white, or a bright lesion would set the range that the whole image is levelled to.
    body = rng.uniform(0.5, 0.6) + 0.02 * _texture(rng, size, 12) + 0.5 * np.maximum(spine, ribs)
    vessels = np.clip(_texture(rng, size, 56) - 1.7, 0, 0.6)
    lung = rng.uniform(0.08, 0.14) + 0.01 * _texture(rng, size, 20) + 0.35 * vessels
    noise = rng.uniform(0.008, 0.025) * rng.standard_normal((size, size), np.float32)

    opacity = np.zeros_like(lung)
    if name != "clear":
        opacity, shade = _lesion(name, rng, x, y)
        lung += opacity * (shade - lung)
    image = 0.02 + _inside(chest) * (body + air * (lung - body)) + noise
    return (np.clip(image, 0, 1) * 255).astype(np.uint8), (opacity > 0.3) & (air > 0.5), air > 0.5


def write_phantoms(folder: str | Path, per_class: int, size: int, seed: int, *, masks: bool = False) -> Path:
    """Writes one folder of PNG files for each class, and with `masks` the lungs' masks in `CLASS/masks`."""

    def write(label: int) -> None:
        place = Path(folder, CLASSES[label])
        (place / "masks" if masks else place).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            pixels, _, lungs = drawn(label, number, size, seed)
            name = f"synthetic-{CLASSES[label]}-{number}.png"
            Image.fromarray(pixels).save(place / name, compress_level=1)
            if masks:
                Image.fromarray(lungs).save(place / "masks" / name)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(len(CLASSES))))
    return Path(folder)


def drawn(
    label: int, number: int, size: int = DEMO_SIZE, seed: int = DEMO_SEED
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`draw` for the file `synthetic-CLASS-NUMBER.png`, which gives its lesion's mask."""
    return draw(label, np.random.default_rng([seed, label, number]), size)


def demo_folder(settings: DataSettings) -> Path:
    def build(place: Path) -> None:
        write_phantoms(place, DEMO_PER_CLASS, DEMO_SIZE, DEMO_SEED, masks=True)

    size = len(CLASSES) * DEMO_PER_CLASS * DEMO_SIZE**2
    with cache.entry(cache.SYNTHETIC, str(PHANTOM_VERSION), size, build, settings) as place:
        return place


def _lesion(name: str, rng: np.random.Generator, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How much of the lung the lesion hides at each pixel, and its own brightness there."""
    size, side = len(x), rng.choice((-1, 1))
    outline = 0.07 * _texture(rng, size, 14)
    if name == "dense-lobe":
        centre_x, centre_y = side * rng.uniform(0.40, 0.48), rng.uniform(-0.2, 0.24)
        lobe = _ellipse(x, y, centre_x, centre_y, *rng.uniform((0.15, 0.16), (0.19, 0.22)))
        return _inside(lobe + outline, 12), rng.uniform(0.82, 0.92) + 0.015 * _texture(rng, size, 30)
    angle = rng.uniform(-0.7, 0.7)
    centre_x, centre_y = side * (0.38 + 0.16 * np.cos(angle)), 0.32 * np.sin(angle)
    haze = _ellipse(x, y, centre_x, centre_y, *rng.uniform((0.17, 0.22), (0.21, 0.28)))
    return _inside(haze + outline, 5), rng.uniform(0.38, 0.44) + 0.2 * np.tanh(1.5 * _texture(rng, size, 48))


def _frame(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's place on a body that is shifted, turned, scaled and a little bent; about -1 to 1."""
    axis = np.linspace(-1, 1, size, dtype=np.float32) * rng.uniform(0.98, 1.1)
    x, y = axis[None] + rng.uniform(-0.04, 0.04), axis[:, None] + rng.uniform(-0.07, 0.07)
    turn = rng.uniform(-0.12, 0.12)
    return x + turn * y + 0.012 * _texture(rng, size, 5), y - turn * x + 0.012 * _texture(rng, size, 5)


def _ellipse(x: np.ndarray, y: np.ndarray, cx: float, cy: float, rx: float, ry: float) -> np.ndarray:
    """The distance from the centre, 1 on the outline."""
    return np.sqrt(((x - float(cx)) / float(rx)) ** 2 + ((y - float(cy)) / float(ry)) ** 2)


def _inside(distance: np.ndarray, sharpness: float = 30) -> np.ndarray:
    return np.clip((1 - distance) * sharpness + 0.5, 0, 1)


def _texture(rng: np.random.Generator, size: int, cells: int) -> np.ndarray:
    """Smooth noise of about unit spread, with `cells` bumps across the image."""
    coarse = Image.fromarray(rng.standard_normal((cells, cells), np.float32))
    return np.asarray(coarse.resize((size, size), Image.Resampling.BICUBIC))
