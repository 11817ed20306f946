"""Unlabelled images and rows, for predicting, explaining and describing."""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from qpnet.data.files import mask_key, masks_beside, masks_in, scan
from qpnet.data.images import ImageRef
from qpnet.data.settings import DataSettings
from qpnet.errors import require

if TYPE_CHECKING:
    import pandas as pd

SHEET_EXTENSIONS = ".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".data", ".dat"


def inputs(paths: Sequence[str | Path], masks: str | None = None) -> list[ImageRef]:
    """The given files and the images under the given folders, in order, each with its mask if it has one."""
    images = [image for path in paths for image in _images_at(str(path))]
    found = _masks_by_layout(images) if masks is None else _masks_from(masks, images)
    return [ImageRef(image, mask=mask) for image, mask in zip(images, found, strict=True)]


def read_unlabelled(
    path: str | Path,
    settings: DataSettings,
    columns: Sequence[str],
    categories: Mapping[str, Sequence[str]] | None = None,
) -> "pd.DataFrame | list[ImageRef]":
    """A table's `columns`, indexed by row number; or, for a model of images, which has none, a manifest's images.

    `categories` gives the training table's categorical columns and their values, so that both are read alike.
    """
    from qpnet.data.manifests import image_refs
    from qpnet.data.roles import open_sheet
    from qpnet.data.tables import known_features

    sheet, roles = open_sheet(
        str(path), settings, features=columns, categorical=categories or (), labelled=False, trained=True
    )
    return known_features(sheet, columns, categories) if columns else image_refs(sheet, roles)


def _images_at(path: str) -> list[str]:
    require(os.path.exists(path), f"{path} does not exist.")
    if not os.path.isdir(path):
        return [path]
    images = scan(path).images
    require(images, f"{path} holds no images.")
    return [os.path.join(path, image) for image in images]


def _masks_by_layout(images: list[str]) -> list[str | None]:
    @cache
    def available(folder: str) -> dict[str, str]:
        own, *others = masks_beside(os.path.join(folder, "image"))
        found = [masks_in(own, by_suffix=True), *(masks_in(other, by_suffix=False) for other in others)]
        return {key: mask for masks in reversed(found) for key, mask in masks.items()}

    found = [available(os.path.dirname(image)).get(mask_key(os.path.basename(image))[-1]) for image in images]
    return [None if mask == os.path.abspath(image) else mask for image, mask in zip(images, found, strict=True)]


def _masks_from(place: str, images: list[str]) -> list[str | None]:
    """Matches by name; where names repeat, by as many of the folders above as it takes."""
    require(os.path.exists(place), f"--masks {place} does not exist.")
    if not os.path.isdir(place):
        require(len(images) == 1, f"--masks {place} is one mask for {len(images):,} images. Give a folder of masks.")
        return [place]
    contents = scan(place)
    masks = {mask_key(mask): os.path.join(place, mask) for mask in contents.images + contents.masks}
    keys = (mask_key(Path(image).absolute().as_posix()) for image in images)
    return [next((masks[key[start:]] for start in range(len(key)) if key[start:] in masks), None) for key in keys]
