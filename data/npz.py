"""Images in a NumPy archive, as MedMNIST has them: `train_images`, `train_labels`, `val_images` and so on."""

import re
import shutil
import zipfile
import zlib
from pathlib import Path

import numpy as np

from qpnet.data import cache
from qpnet.data.dataset import Listing, blanks, texts
from qpnet.data.decoded import stamp
from qpnet.data.images import ImageRef
from qpnet.data.settings import DataSettings
from qpnet.data.words import listed, split_named
from qpnet.errors import UserError, require

_IMAGES = re.compile(r"(?<![a-z])(images|x)(?![a-z])", re.IGNORECASE)
_LABELS = re.compile(r"(?<![a-z])(labels|y)(?![a-z])", re.IGNORECASE)


def read_npz(path: str, settings: DataSettings) -> Listing:
    try:
        arrays = _mapped(path, settings)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(f"{path} is not an archive of plain NumPy arrays ({error}).") from error
    labels_of = {_LABELS.sub("", name): name for name in arrays if _LABELS.search(name)}
    refs, labels, splits = [], [], []
    for name in filter(_IMAGES.search, arrays):
        part = _IMAGES.sub("", name)
        require(part in labels_of, f"{path} has no labels for {name}. It holds {listed(arrays)}.")
        images = _images(f"{path}: {name}", arrays[name])
        refs += [ImageRef(f"{path}:{name}[{index}]", content=image) for index, image in enumerate(images)]
        labels += _labels(f"{path}: {labels_of[part]}", arrays[labels_of[part]], len(images))
        splits += [split_named(part.strip("_"))] * len(images)
    require(refs, f"{path} should hold train_images and train_labels, or images and labels, each with some items.")
    return Listing(
        refs=refs, labels=texts(labels), splits=texts(splits), patients=blanks(len(refs)), identity=stamp(path)
    )


def _mapped(path: str, settings: DataSettings) -> dict[str, np.ndarray]:
    """Unpacks into the cache, since a compressed array cannot be mapped and may be larger than memory."""
    with zipfile.ZipFile(path) as archive:
        members = [m for m in archive.infolist() if _IMAGES.search(m.filename) or _LABELS.search(m.filename)]

        def unpack(place: Path) -> None:
            for number, member in enumerate(members):
                with archive.open(member) as source, open(place / f"{number}.npy", "wb") as target:
                    shutil.copyfileobj(source, target)

        with cache.entry("archive", stamp(path), sum(m.file_size for m in members), unpack, settings) as place:
            return {
                member.filename.removesuffix(".npy"): np.asarray(np.load(place / f"{number}.npy", mmap_mode="r"))
                for number, member in enumerate(members)
            }


def _images(name: str, array: np.ndarray) -> np.ndarray:
    if array.ndim == 4 and array.shape[3] > 4 and array.shape[1] in (1, 3):  # Channels first, as PyTorch has them.
        array = array.transpose(0, 2, 3, 1)
    require(
        array.dtype.kind in "buif" and (array.ndim == 3 or (array.ndim == 4 and array.shape[3] in (1, 3, 4))),
        f"{name} has shape {array.shape}. Images are numbers of shape [N, H, W] or [N, H, W, 3]; volumes are not read.",
    )
    return array


def _labels(name: str, array: np.ndarray, count: int) -> list[str]:
    require(array.shape[:1] == (count,), f"{name} has shape {array.shape}, but there are {count:,} images.")
    if array.size != count:
        one_hot = array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()
        require(one_hot, f"{name} gives an image several labels or none. Each image needs exactly one class.")
        array = array.argmax(1)
    return ["" if label == "nan" else label for label in array.ravel().astype(str).tolist()]
