"""`audit` and `features`: looking at data without a model."""

import functools
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from qpnet.api.models import PathLike, Source, image_items
from qpnet.api.session import keep_compilations
from qpnet.data.images import decode
from qpnet.data.sheets import write_csv
from qpnet.runs.files import require_new_or_ours
from qpnet.settings import Settings

if TYPE_CHECKING:
    import pandas as pd


def audit(data: PathLike, **options: Any) -> dict[str, Any]:
    """Looks for leaks and shortcuts in the data as it is given. The options are those of `DataSettings`."""
    from qpnet.assess.audit import audit as find
    from qpnet.data.loading import load_unsplit

    settings = Settings.of(options)
    dataset = load_unsplit(str(data), settings, size=settings.image_size)
    about = {
        "n": len(dataset),
        "classes": list(dataset.classes),
        "synthetic": dataset.synthetic,
        "notes": list(dataset.notes),
    }
    return about | {"findings": [asdict(finding) for finding in find(dataset)]}


def features(source: Source, out: PathLike | None = None, *, kind: str = "color64", **options: Any) -> "pd.DataFrame":
    """A row for each image: its path, then the descriptor (or the regions' features). `out` gets it as CSV."""
    from qpnet.evo.features import KINDS, describe

    settings = Settings.of(options)
    refs = image_items(source, None, settings)
    if out is not None and kind in KINDS:
        require_new_or_ours(out, f"path,{KINDS[kind][0][0]},")
    keep_compilations(settings.cache_dir)
    table = describe(refs, functools.partial(decode, window=settings.window), kind)  # type: ignore[arg-type]
    table.insert(0, "path", [ref.path for ref in refs])
    if out is not None:
        write_csv(str(out), list(table.columns), table.itertuples(index=False))
    return table
