"""Images in class folders, with or without train, validation and test folders."""

import os

import numpy as np

from qpnet.data.dataset import Listing, blanks, texts
from qpnet.data.files import IMAGE_FOLDER, Contents, scan
from qpnet.data.images import ImageRef
from qpnet.data.words import counted, listed, split_named
from qpnet.errors import require


def read_folders(root: str) -> Listing:
    contents = scan(root)
    require(
        contents.images,
        f"{root} holds no images{f', only {listed(contents.others, 3)}' if contents.others else ''}. "
        "It should hold one folder of PNG, JPEG, TIFF, BMP, WebP or DICOM files for each class.",
    )
    folders = [image.rpartition("/")[0] for image in contents.images]
    places = _places(list(dict.fromkeys(folders)))
    if not any(label for label, _ in places.values()):  # Scoring one class's folder is fine; training will refuse.
        places = {folder: (os.path.basename(root), split) for folder, (_, split) in places.items()}
    listing = Listing(
        refs=[
            ImageRef(os.path.join(root, image), mask=mask and os.path.join(root, mask))
            for image, mask in zip(contents.images, contents.mask_of_each(), strict=True)
        ],
        labels=texts([places[folder][0] for folder in folders]),
        splits=texts([places[folder][1] for folder in folders]),
        patients=blanks(len(folders)),
    )
    placed = listing.labels != ""
    return listing.only(placed).noting(*_notes(contents, placed))


def _places(folders: list[str]) -> dict[str, tuple[str, str]]:
    """Each folder's class and split. The class is "" where the folder lies outside the layout."""
    parts = {folder: [p for p in folder.split("/") if p and not IMAGE_FOLDER.fullmatch(p)] for folder in folders}
    split_at = {folder: next((i for i, p in enumerate(path) if split_named(p)), None) for folder, path in parts.items()}
    # Downloads often hold a second copy of themselves further down, so only the highest split folders count.
    depth = min((at for at in split_at.values() if at is not None), default=None)
    splits = dict.fromkeys(folders, "")
    if depth is not None:
        parts = {folder: path for folder, path in parts.items() if split_at[folder] == depth}
        splits |= {folder: split_named(path.pop(depth)) for folder, path in parts.items()}
    # An unzipped download wraps its class folders in one more.
    while len({path[0] for path in parts.values() if path}) == 1 and all(len(path) != 1 for path in parts.values()):
        parts = {folder: path[1:] for folder, path in parts.items()}
    return {folder: (next(iter(parts.get(folder, ())), ""), splits[folder]) for folder in folders}


def _notes(contents: Contents, placed: np.ndarray) -> list[str]:
    loose = [contents.images[row] for row in np.flatnonzero(~placed)]
    kinds = (
        (loose, "Left out {} outside the class folders: {}.", "image"),
        (contents.masks, "Took {} for masks, not for images: {}.", "file"),
        (contents.others, "Passed over {} of other kinds than images: {}.", "file"),
    )
    return [note.format(counted(len(files), noun), listed(files, 2)) for files, note, noun in kinds if files]
