"""From what the user typed as DATA to a listing, by the reader that suits it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from qpnet.data.covidx import label_files, read_covidx
from qpnet.data.dataset import Listing
from qpnet.data.files import EXTENSIONS
from qpnet.data.folders import read_folders
from qpnet.data.npz import read_npz
from qpnet.data.phantom import demo_folder
from qpnet.data.settings import DataSettings
from qpnet.errors import require

_KINDS = "a folder of class folders, a CSV or xlsx manifest or table, a .npz, tfds:NAME, or demo"
_ARCHIVES = ".zip", ".gz", ".tar", ".tgz", ".7z", ".rar"


class Trained(NamedTuple):
    """What a trained model reads: a table's columns, or images if it has none."""

    features: Sequence[str] = ()
    categories: Mapping[str, Sequence[str]] | None = None


def origin_of(spec: str | os.PathLike[str]) -> str:
    """DATA in a form that holds in any working directory."""
    if isinstance(spec, str) and (spec == "demo" or spec.startswith("tfds:")):
        return spec
    return os.path.abspath(os.path.expanduser(spec))


def read(origin: str, settings: DataSettings, trained: Trained | None = None) -> Listing:
    if origin == "demo":
        listing = read_folders(str(demo_folder(settings)))
        return replace(listing, notes=("The demo images are synthetic: generated phantoms, not patients.",))
    if origin.startswith("tfds:"):
        from qpnet.data.tfds import read_tfds

        return read_tfds(origin, settings)
    require(os.path.exists(origin), f"{origin} does not exist. DATA is {_KINDS}.")
    require(os.access(origin, os.R_OK), f"{origin} cannot be read: permission denied.")
    if files := label_files(origin):
        return read_covidx(files)
    if os.path.isdir(origin):
        return read_folders(origin)
    if origin.lower().endswith(".npz"):
        return read_npz(origin, settings)
    require(not origin.lower().endswith(_ARCHIVES), f"{origin} is an archive. Unpack it first.")
    require(not origin.lower().endswith(EXTENSIONS), f"{origin} is a single image. DATA is {_KINDS}.")
    return _read_sheet(origin, settings, trained)


def _read_sheet(path: str, settings: DataSettings, trained: Trained | None) -> Listing:
    # Imported here, as pandas is slow to load and a folder does not need it.
    from qpnet.data.manifests import read_manifest
    from qpnet.data.roles import described, open_sheet
    from qpnet.data.tables import known_features, read_table

    features, categories = trained or Trained()
    sheet, roles = open_sheet(path, settings, features=features, categorical=categories or (), trained=bool(trained))
    if features:
        return replace(described(sheet, roles), table=known_features(sheet, features, categories))
    return read_manifest(sheet, roles) if roles.is_manifest else read_table(sheet, roles)
