"""Finding the images in a folder, and telling them from their masks and from clutter."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from qpnet.data.words import natural
from qpnet.errors import UserError

HEAD_BYTES = 132
EXTENSIONS = tuple(f".{name}" for name in "png jpg jpeg jfif tif tiff bmp webp gif pgm ppm jp2 dcm dicom ima".split())  # noqa: SIM905
_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|II\*\0|MM\0\*|BM....\0\0\0\0|RIFF....WEBP|GIF8[79]a", re.DOTALL)
_CLUTTER = {"__macosx", "__pycache__", "dicomdir", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
_RUN_FILE = "run.json"  # A run folder holds pictures of its own.

IMAGE_FOLDER = re.compile(r"images?|imgs?", re.IGNORECASE)
_MASK_FOLDER = re.compile(r"(.*[ _-])?masks|((lung|manual)[ _-]?)?masks?|segmentations?", re.IGNORECASE)
_MASK_SUFFIX = re.compile(r"[ _.-](mask|seg|segmentation)(_\d+)?$", re.IGNORECASE)


def is_dicom(head: bytes) -> bool:
    # Old files have no preamble, and begin with an element of group 2 or 8.
    return head[128:132] == b"DICM" or head[:2] in (b"\2\0", b"\10\0", b"\0\10")


@dataclass
class Contents:
    """The files under a folder, in natural order, by their paths below it with / between the parts."""

    images: list[str] = field(default_factory=list)
    masks: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)

    def mask_of_each(self) -> list[str | None]:
        """For `A/images/x.png`: `A/masks/x.png` or `A/images/x_mask.png`, with any extension. Lung masks come first."""
        masks: dict[tuple[str, ...], str] = {}
        for mask in sorted(self.masks, key=lambda path: "lung" not in path.lower()):
            masks.setdefault(mask_key(mask), mask)
        return [masks.get(mask_key(image)) if masks else None for image in self.images]


def mask_key(path: str) -> tuple[str, ...]:
    """Equal for an image and its mask."""
    *folders, name = path.casefold().split("/")
    kept = (part for part in folders if not (IMAGE_FOLDER.fullmatch(part) or _MASK_FOLDER.fullmatch(part)))
    return *kept, _MASK_SUFFIX.sub("", _stem(name))


def scan(root: str) -> Contents:
    contents = Contents()
    for path, in_masks in _walk(root, "", False, frozenset()):
        if not _is_image(root, path):
            contents.others.append(path)
        elif in_masks or _MASK_SUFFIX.search(_stem(path)):
            contents.masks.append(path)
        else:
            contents.images.append(path)
    return contents


def masks_beside(image: str) -> list[str]:
    """The folders in which the layouts of `Contents.mask_of_each` would keep this image's mask, nearest first."""
    folder = os.path.dirname(os.path.abspath(image))
    parent, name = os.path.split(folder)
    above, parent_name = os.path.split(parent)
    places = [folder, *_mask_folders(folder)]
    if IMAGE_FOLDER.fullmatch(name):
        return places + _mask_folders(parent)
    roots = _mask_folders(above if IMAGE_FOLDER.fullmatch(parent_name) else parent)
    return places + [os.path.join(root, name) for root in roots]


def masks_in(folder: str, *, by_suffix: bool) -> dict[str, str]:
    """The masks directly in a folder, by the last part of `mask_key`."""
    names = [name for name in _names(folder) if not by_suffix or _MASK_SUFFIX.search(_stem(name))]
    return {mask_key(name)[-1]: os.path.join(folder, name) for name in reversed(names) if _is_image(folder, name)}


def _mask_folders(folder: str) -> list[str]:
    names = sorted(filter(_MASK_FOLDER.fullmatch, _names(folder)), key=lambda name: "lung" not in name.lower())
    return [os.path.join(folder, name) for name in names]


def _names(folder: str) -> list[str]:
    return sorted(os.listdir(folder)) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []


def _stem(name: str) -> str:
    # DICOM files are often named by a dotted number, whose last part is no extension.
    return name.rpartition(".")[0] if name.lower().endswith(EXTENSIONS) else name


def _walk(folder: str, prefix: str, in_masks: bool, above: frozenset[str]) -> Iterator[tuple[str, bool]]:
    real = os.path.realpath(folder)
    if real in above or (above and os.path.exists(os.path.join(folder, _RUN_FILE))):
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: natural(entry.name))
    except OSError as error:
        raise UserError(f"The folder {folder} cannot be read: {error.strerror}.") from error
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
            continue
        if entry.is_dir():
            masks = in_masks or bool(_MASK_FOLDER.fullmatch(entry.name))
            yield from _walk(entry.path, f"{prefix}{entry.name}/", masks, above | {real})
        else:
            yield prefix + entry.name, in_masks


def _is_image(root: str, path: str) -> bool:
    """By its extension, so that a damaged image is reported and not passed over; failing that, by its first bytes."""
    if path.lower().endswith(EXTENSIONS):
        return True
    path = os.path.join(root, path)
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        head = file.read(HEAD_BYTES)
    return is_dicom(head) or bool(_SIGNATURE.match(head))
