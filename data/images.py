"""The one path from an image file to pixels, for training, predicting and explaining alike."""

import hashlib
import io
from dataclasses import dataclass, field
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from qpnet.data.files import HEAD_BYTES, is_dicom
from qpnet.data.levels import level, to_bytes
from qpnet.data.limits import MAX_PIXELS, check_pixels
from qpnet.data.settings import parse_window
from qpnet.errors import UserError, require

DECODER_VERSION = 1  # Part of every cache key: raise it when any file would decode differently.
FORMATS = "PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000"
TIFF_PHOTOMETRIC, TIFF_WHITE_IS_ZERO = 262, 0
OTHER_BYTE_ORDER = {
    f"{mode};16{order}": f"{mode};16{other}" for mode in ("RGB", "RGBA") for order, other in ("BL", "LB", "NB")
}

Box = tuple[int, int, int, int]  # x0, y0, x1, y1, the maxima exclusive.
Window = tuple[float, float] | None


@dataclass(frozen=True, slots=True)
class ImageRef:
    path: str
    box: Box | None = None
    mask: str | None = None
    # For an image inside an archive, which `path` only names: its pixels, or its file's bytes as a 1-D array.
    content: np.ndarray | None = field(default=None, compare=False, repr=False)


class Prepared(NamedTuple):
    pixels: np.ndarray  # uint8 [S, S, 1 or 3]
    mask: np.ndarray | None  # bool [S, S]
    box: Box  # What the pixels cover of the original, upright image.


class Facts(NamedTuple):
    """How an image was stored."""

    width: int
    height: int
    format: str
    mode: str
    patient: str = ""


def decode(ref: ImageRef, window: str | None) -> np.ndarray:
    """The cropped image at its own size, as uint8 [H, W, 1 or 3]."""
    return np.atleast_3d(np.asarray(_cropped(ref, window)[0]))


def prepare(ref: ImageRef, window: str | None, size: int) -> Prepared:
    """The image as a network reads it."""
    return examine(ref, window, size)[0]


def examine(ref: ImageRef, window: str | None, size: int) -> tuple[Prepared, Facts, str]:
    """`prepare`, with how the image was stored and a digest of its full-size content."""
    image, facts, box = _cropped(ref, window)
    if window is None:
        image = level(image)
    digest = hashlib.sha256(f"{image.size}".encode() + image.tobytes()).hexdigest()[:16]
    pixels = np.atleast_3d(np.asarray(image.resize((size, size), Image.Resampling.BILINEAR)))
    mask = _mask(ref.mask, np.divide(box, [facts.width, facts.height] * 2), size) if ref.mask else None
    return Prepared(pixels, mask, box), facts, digest


def _cropped(ref: ImageRef, window: str | None) -> tuple[Image.Image, Facts, Box]:
    image, facts = _read(ref, parse_window(window) if window else None)
    box = 0, 0, image.width, image.height
    if ref.box:
        x0, y0, x1, y1 = ref.box
        box = max(x0, 0), max(y0, 0), min(x1, image.width), min(y1, image.height)
        require(
            box[0] < box[2] and box[1] < box[3],
            f"{ref.path}: the crop box {list(ref.box)} holds nothing of its {image.width} × {image.height} pixels",
        )
        image = image.crop(box)
    if image.mode == "RGB":
        red, green, blue = image.split()
        if red.tobytes() == green.tobytes() == blue.tobytes():
            image = red
    return image, facts, box


def _mask(path: str, shares: np.ndarray, size: int) -> np.ndarray:
    """A mask may have another size than its image, so it is cropped by shares of its own."""
    image, _ = _read(ImageRef(path), None)
    values = np.maximum.reduce([np.asarray(band) for band in image.split()])
    # In a black and white mask, faint values are JPEG noise; in a mask of small numbers they are labels.
    inside = Image.fromarray(values > (31 if values.max() > 127 else 0))
    box = tuple(shares * (image.size * 2))
    return np.asarray(inside.resize((size, size), Image.Resampling.NEAREST, box).convert("L")) > 0


def _read(ref: ImageRef, window: Window) -> tuple[Image.Image, Facts]:
    """The whole upright image, in mode L or RGB."""
    try:
        if ref.content is not None and ref.content.ndim > 1:
            return _from_array(ref.content, window)
        with open(ref.path, "rb") if ref.content is None else io.BytesIO(ref.content.tobytes()) as file:
            head = file.read(HEAD_BYTES)
            require(head, "the file is empty")
            file.seek(0)
            return _from_dicom(file, window) if is_dicom(head) else _from_picture(file, window)
    except Exception as error:  # Decoders raise nearly any type on a damaged file.
        raise UserError(f"{ref.path}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, UnidentifiedImageError):
        return "not a PNG, JPEG, TIFF, BMP, WebP or DICOM image that can be read"
    if isinstance(error, Image.DecompressionBombError):
        return f"more than the limit of {MAX_PIXELS:,} pixels; shrink it or cut it into tiles"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return f"the image is damaged ({' '.join(str(error).split())})"


def _from_array(values: np.ndarray, window: Window) -> tuple[Image.Image, Facts]:
    check_pixels(values.shape[1], values.shape[0])
    pixels = values if values.dtype == np.uint8 else to_bytes(values, window)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    return _gray_or_rgb(image), Facts(*image.size, "array", str(values.dtype))


def _from_dicom(file: IO[bytes], window: Window) -> tuple[Image.Image, Facts]:
    from qpnet.data.dicom import read_dicom

    pixels, mode, patient = read_dicom(file, window)
    image = Image.fromarray(pixels)
    return image, Facts(*image.size, "DICOM", mode, patient)


def _from_picture(file: IO[bytes], window: Window) -> tuple[Image.Image, Facts]:
    image = Image.open(file, formats=FORMATS)
    check_pixels(*image.size)
    # A camera's MPO file is a JPEG with previews attached.
    frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    require(frames == 1, f"a multi-frame {image.format} file ({frames} frames); export each frame as a file of its own")
    low_bytes = _low_bytes(image, file)
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    facts = Facts(*image.size, str(image.format), image.mode)
    if image.mode[0] not in "IF" and low_bytes is None:
        return _gray_or_rgb(image), facts
    values = np.asarray(image)
    if low_bytes is not None:
        values = (values.astype(np.uint16) << 8 | low_bytes)[..., :3]
    require(
        window is None or window[0] >= 0 or values.dtype.kind != "u",
        "--window has a negative centre, but this file stores no negative values, so it is not in Hounsfield units; "
        "give the centre in the file's own values",
    )
    pixels = to_bytes(values, window)
    # Pillow inverts only the 8-bit TIFFs that store white as zero.
    inverted = getattr(image, "tag_v2", {}).get(TIFF_PHOTOMETRIC) == TIFF_WHITE_IS_ZERO
    return Image.fromarray(255 - pixels if inverted else pixels), facts


def _low_bytes(image: ImageFile.ImageFile, file: IO[bytes]) -> np.ndarray | None:
    """Pillow keeps only the high byte of 16-bit colour. Decoding again in the other byte order gives the low one."""
    layouts = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in image.tile]
    if not layouts or layouts[0][0] not in OTHER_BYTE_ORDER:
        return None
    twin = Image.open(file, formats=FORMATS)
    twin.tile = [
        tile._replace(args=(OTHER_BYTE_ORDER[mode], *rest) if rest else OTHER_BYTE_ORDER[mode])
        for tile, (mode, *rest) in zip(twin.tile, layouts, strict=True)
    ]
    twin.load()
    return np.asarray(ImageOps.exif_transpose(twin))


def _gray_or_rgb(image: Image.Image) -> Image.Image:
    image.info.pop("transparency", None)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return image if image.mode == mode else image.convert(mode)
