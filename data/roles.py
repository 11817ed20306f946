"""Which column of a sheet is the label, the path, the split and so on, and whether the sheet lists images at all."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qpnet.data.dataset import Listing
from qpnet.data.files import EXTENSIONS
from qpnet.data.frames import Layout, Sheet, read_cells, read_layout
from qpnet.data.settings import DataSettings
from qpnet.data.words import listed, split_named
from qpnet.errors import UserError, require

# Each role's usual names, the best first, without case, spaces or punctuation.
NAMES = {
    "label": ("label", "labels", "class", "classname", "target", "diagnosis", "outcome"),
    "path": ("path", "filepath", "imagepath"),
    "split": ("split",),
    "patient": ("patient", "patientid", "subject", "subjectid", "participant", "participantid", "mrn"),
    "source": ("source",),
    "mask": ("mask", "maskpath"),
}
OPTIONS = {role: "--label" if role == "label" else f"--{role}-column" for role in NAMES}
# With this many columns of fractions beside its paths, a file is a table of features such as `qpnet features` writes.
FEATURE_COLUMNS = 16


@dataclass(frozen=True)
class Roles:
    label: str | None
    path: str | None
    split: str | None
    patient: str | None
    source: str | None
    mask: str | None
    rest: tuple[str, ...]
    is_manifest: bool
    notes: tuple[str, ...]


def open_sheet(
    path: str,
    settings: DataSettings,
    *,
    features: Sequence[str] = (),
    categorical: Collection[str] = (),
    labelled: bool = True,
    trained: bool = False,
) -> tuple[Sheet, Roles]:
    """With `trained`, the settings come from a run that read `features`, and may name columns that this file lacks."""
    require(not path.lower().endswith(".xls"), f"{path} is in Excel's old format. Save it as xlsx or as CSV UTF-8.")
    flags = _flags(settings)
    expected = [name for name in flags.values() if name and not name.isdigit()]
    layout = read_layout(path, settings.no_header, [*expected, *features, *(names[0] for names in NAMES.values())])
    if not labelled and not layout.has_header and len(layout.sample) == len(features):
        layout = replace(layout, sample=dict(zip(features, layout.sample.values(), strict=True)))
    ignored = {name for flag in settings.ignore_columns if (name := column(layout, flag, "--ignore-columns", trained))}
    roles = _assign(layout, flags, ignored, features, labelled=labelled, trained=trained)
    as_text = {column(layout, flag, "--categorical", trained) for flag in (*settings.categorical, *categorical)}
    numeric = [name for name in roles.rest if name not in as_text and (layout.numeric(name) or not layout.sample[name])]
    return read_cells(layout, () if roles.is_manifest else set(numeric)), roles


def described(sheet: Sheet, roles: Roles) -> Listing:
    """The parts of a listing that manifests and tables share."""
    return Listing(
        labels=sheet.text(roles.label),
        splits=_splits(sheet, roles.split),
        patients=sheet.text(roles.patient),
        columns={"source": sheet.text(roles.source)} if roles.source else {},
        notes=sheet.layout.notes + roles.notes,
    )


def column(layout: Layout, flag: str, option: str, optional: bool) -> str | None:
    """The column that an option names, by name or 1-based position."""
    names = list(layout.sample)
    matches = [name for name in names if name == flag] or [name for name in names if bare(name) == bare(flag)]
    if matches:
        return matches[0]
    if re.fullmatch("-?[0-9]+", flag) and 0 < abs(int(flag)) <= len(names):
        return names[int(flag) - (int(flag) > 0)]
    require(optional, f"{option} {flag}: {layout.path} has no such column. Its columns are {listed(names, 40)}.")
    return None


def bare(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name.casefold())


def _flags(settings: DataSettings) -> dict[str, str | None]:
    flags = {role: getattr(settings, "label" if role == "label" else f"{role}_column") for role in NAMES}
    return {role: None if flag is None else str(flag) for role, flag in flags.items()}


def _assign(
    layout: Layout,
    flags: dict[str, str | None],
    ignored: set[str],
    features: Sequence[str],
    *,
    labelled: bool,
    trained: bool,
) -> Roles:
    """Each role goes to the column that its flag names, else to one with a usual name, else to one with such values."""
    found = {role: flag and column(layout, flag, OPTIONS[role], trained) for role, flag in flags.items()}
    if not labelled:  # A label's position may now be another column's.
        found["label"] = None

    def free() -> dict[str, list[str]]:
        taken = {*found.values(), *ignored, *features}
        return {name: cells for name, cells in layout.sample.items() if name not in taken}

    for role, names in NAMES.items():
        found[role] = found[role] or next((name for usual in names for name in free() if bare(name) == usual), None)
    found["path"] = found["path"] or _first(free(), _holds_images)
    found["split"] = found["split"] or _first(free(), lambda _, cells: all(map(split_named, cells)))
    if not found["split"]:  # Ids that start again in each split would look like a leak.
        found["patient"] = found["patient"] or _first(free(), _is_repeated_id)
    if labelled and not found["label"]:
        found["label"] = _last_column(layout, free())
    notes = [
        f"Took the column {name!r} as the {role}; {OPTIONS[role]} names another."
        for role, name in found.items()
        if name and not flags[role] and bare(name) != role
    ]
    fractions = sum(layout.numeric(name) and not all(map(str.isdigit, cells)) for name, cells in free().items())
    is_manifest = bool(found["path"] and not features and (flags["path"] or trained or fractions < FEATURE_COLUMNS))
    if found["path"] and not is_manifest and not trained:
        notes.append(f"Read as a table of features; --path-column {found['path']!r} reads the images instead.")
    rest = tuple(name for name in layout.sample if name not in ignored and name not in found.values())
    return Roles(**found, rest=rest, is_manifest=is_manifest, notes=tuple(notes))


def _first(columns: dict[str, list[str]], test: Callable[[str, list[str]], bool]) -> str | None:
    return next((name for name, cells in columns.items() if cells and test(name, cells)), None)


def _holds_images(name: str, cells: list[str]) -> bool:
    return "mask" not in name.lower() and 2 * sum(cell.lower().endswith(EXTENSIONS) for cell in cells) > len(cells)


def _is_repeated_id(name: str, cells: list[str]) -> bool:
    return bare(name) == "id" and len(set(cells)) < len(cells)


def _last_column(layout: Layout, free: dict[str, list[str]]) -> str:
    names = list(layout.sample)
    require(
        len(names) > 1,
        f"{layout.path} has only one column. Separate its columns with commas, semicolons or tabs.",
    )
    filled = [name for name, cells in free.items() if cells]
    if layout.has_header or not filled:
        raise UserError(f"{layout.path} has no column called label. Name one with --label: {listed(names, 40)}.")
    return filled[-1]


def _splits(sheet: Sheet, name: str | None) -> np.ndarray:
    cells = sheet.text(name)
    if name is None:
        return cells
    known = {cell: split_named(cell) for cell in set(cells)}
    splits = np.array([known[cell] for cell in cells], object)
    # Marking only the held-out rows is clear enough. A blank beside "train" could mean anything.
    unclear = (splits == "") & ((cells != "") | ("train" in known.values()))
    if unclear.any():
        row = int(unclear.argmax())
        raise UserError(
            f"{sheet.where(row, name)}: {cells[row]!r} is not train, validation or test. "
            f"Correct it, or have a split made with --ignore-columns {name!r}."
        )
    return splits
