"""COVIDx CT: label files of `name class xmin ymin xmax ymax` beside one flat folder of images."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from qpnet.data.dataset import Listing, blanks, texts
from qpnet.data.images import Box, ImageRef
from qpnet.data.words import listed, split_named
from qpnet.errors import UserError, require

CLASSES = "Normal", "Pneumonia", "COVID-19"
LABEL_FILE = re.compile(r"(?P<split>train|val|test)_COVIDx[_-]CT(-(?P<variant>\w+))?\.txt", re.IGNORECASE)
_LINE = re.compile(r"(.+?)\s+([012])(?:\s+(-?\d+)\s+(-?\d+)\s+(\d+)\s+(\d+))?")


def label_files(path: str) -> list[Path]:
    """The label files in a folder, or those of the same variant as a given one. Empty for any other data."""
    given = LABEL_FILE.fullmatch(os.path.basename(path))
    folder = Path(path).parent if given else Path(path)
    names = sorted(os.listdir(folder)) if folder.is_dir() and os.access(folder, os.R_OK) else []
    matches = [m for m in map(LABEL_FILE.fullmatch, names) if m and (not given or m["variant"] == given["variant"])]
    require(
        len({match["variant"] for match in matches}) < 2,
        f"{path} holds several variants of COVIDx CT. Name one label file instead: {listed(m[0] for m in matches)}.",
    )
    return [folder / match[0] for match in matches]


def read_covidx(files: list[Path]) -> Listing:
    items = [(*item, split_named(file.name.partition("_")[0])) for file in files for item in _lines(file)]
    require(items, f"{files[0]} is empty.")
    names, labels, boxes, splits = zip(*items, strict=True)
    folder, sources = _image_folder(files[0], names), _sources(files[0].parent / "metadata.csv")
    patients = [patient_of(name, sources) for name in names]
    return Listing(
        refs=[ImageRef(f"{folder}{os.sep}{name}", box) for name, box in zip(names, boxes, strict=True)],
        labels=texts(labels),
        splits=texts(splits),
        patients=texts(patients) if sources else blanks(len(names)),
        columns={"source": texts([sources.get(patient, "") for patient in patients])} if sources else {},
        classes=CLASSES,
        notes=() if sources else ("There is no metadata.csv beside the label files, so patients are not known.",),
    )


def patient_of(name: str, known: Collection[str]) -> str:
    if match := re.search(r"_(patient\d+)_SR_", name):
        return match[1]
    prefixes = (name[: mark.start()] for mark in reversed(list(re.finditer("[_-]", name))))
    return next((prefix for prefix in prefixes if prefix in known), "")


def _lines(file: Path) -> list[tuple[str, str, Box | None]]:
    items = []
    for row, line in enumerate(file.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        if match := _LINE.fullmatch(line.strip()):
            box = (int(match[3]), int(match[4]), int(match[5]), int(match[6])) if match[3] else None
            items.append((match[1], CLASSES[int(match[2])], box))
        elif line.strip():
            raise UserError(f"{file}, line {row}: expected `name class xmin ymin xmax ymax` with class 0, 1 or 2.")
    return items


def _image_folder(file: Path, names: tuple[str, ...]) -> Path:
    variant = file.stem.rpartition("-")[2].lower()
    below = sorted(
        filter(Path.is_dir, file.parent.iterdir()), key=lambda path: (variant not in path.name.lower(), path)
    )
    for folder in file.parent, *below:
        if any((folder / name).exists() for name in names[:: len(names) // 50 + 1]):
            return folder
    raise UserError(f"The images that {file} lists, such as {names[0]}, are neither beside it nor in a folder there.")


def _sources(metadata: Path) -> dict[str, str]:
    """Each patient's source."""
    if not metadata.exists():
        return {}
    from qpnet.data.frames import read_cells, read_layout
    from qpnet.data.roles import column

    sheet = read_cells(read_layout(str(metadata), False, ["patient id"]), ())
    patients, sources = column(sheet.layout, "patient id", "Column", False), column(sheet.layout, "source", "", True)
    return dict(zip(sheet.text(patients), sheet.text(sources), strict=True))
