"""A sheet that lists image files, with their labels and whatever else is known of them."""

import math
import os
import unicodedata
from dataclasses import replace

from qpnet.data.cells import number
from qpnet.data.dataset import Listing
from qpnet.data.frames import Sheet, is_unnamed
from qpnet.data.images import Box, ImageRef
from qpnet.data.roles import Roles, bare, described
from qpnet.data.words import listed
from qpnet.errors import UserError, require

CORNERS = ("xmin", "ymin", "xmax", "ymax"), ("x0", "y0", "x1", "y1"), ("left", "top", "right", "bottom")


def read_manifest(sheet: Sheet, roles: Roles) -> Listing:
    listing, corners = described(sheet, roles), _corner_columns(roles)
    others = {name: sheet.text(name) for name in roles.rest if name not in corners}
    columns = {name: cells for name, cells in others.items() if not is_unnamed(name) or any(cells)}
    notes = [f"Each image is cropped to its box ({', '.join(corners)})."] if corners else []
    return replace(listing, refs=image_refs(sheet, roles), columns=columns | listing.columns).noting(*notes)


def image_refs(sheet: Sheet, roles: Roles) -> list[ImageRef]:
    path = sheet.layout.path
    if roles.path is None:
        raise UserError(f"{path} lists no images. Name their column with --path-column: {listed(sheet.cells, 40)}.")
    cells, folder = sheet.text(roles.path), os.path.dirname(path)
    if not all(cells):
        raise UserError(f"{sheet.where(list(cells).index(''), roles.path)}: no file is named. Fill or delete the row.")
    files = [_locate(folder, cell) for cell in cells]
    require(
        any(map(os.path.exists, files)),
        f"None of the files that {path} lists exists, such as {files[0]}. Paths are relative to the manifest. "
        f"If it is a table of features, add --ignore-columns {roles.path!r}.",
    )
    masks = [_locate(folder, cell) if cell else None for cell in sheet.text(roles.mask)]
    return [ImageRef(*item) for item in zip(files, _boxes(sheet, _corner_columns(roles)), masks, strict=True)]


def _locate(folder: str, cell: str) -> str:
    path = os.path.normpath(os.path.join(folder, os.path.expanduser(cell.replace("\\", "/"))))
    if cell.isascii():
        return path
    # macOS writes an accented letter in a file's name as two characters, and a spreadsheet as one.
    return next(filter(os.path.exists, (path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD")))), path)


def _corner_columns(roles: Roles) -> list[str]:
    names = {bare(name).removeprefix("crop"): name for name in roles.rest}
    return next(([names[corner] for corner in corners] for corners in CORNERS if set(corners) <= set(names)), [])


def _boxes(sheet: Sheet, corners: list[str]) -> list[Box | None]:
    if not corners:
        return [None] * len(sheet.cells)
    boxes: list[Box | None] = []
    for row, cells in enumerate(zip(*map(sheet.text, corners), strict=True)):
        values = [number(cell, "," if "," in cell else ".") for cell in cells]
        x0, y0, x1, y1 = (math.nan if value is None else value for value in values)
        if any(cells) and not (math.isfinite(x0 + y0 + x1 + y1) and x1 - x0 > 1 and y1 - y0 > 1):
            raise UserError(
                f"{sheet.where(row, corners[0])}: ({', '.join(cells)}) is no crop box. "
                f"Give {', '.join(corners)} in pixels, or leave all four empty."
            )
        boxes.append((round(x0), round(y0), round(x1), round(y1)) if any(cells) else None)
    return boxes
