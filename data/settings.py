"""The options that say how data is read, split and cached."""

import math
import re
from dataclasses import dataclass

from qpnet.errors import UserError, require

# Centre and width in Hounsfield units.
WINDOWS = {
    "lung": (-600.0, 1500.0),
    "mediastinum": (50.0, 350.0),
    "abdomen": (40.0, 400.0),
    "liver": (60.0, 160.0),
    "brain": (40.0, 80.0),
    "bone": (400.0, 1800.0),
}


def parse_window(window: str) -> tuple[float, float]:
    """The centre and width of a named window, or of "CENTRE,WIDTH"."""
    if named := WINDOWS.get(window.strip().lower()):
        return named
    try:
        centre, width = map(float, re.split(r"[\s,;:/]+", window.strip()))
    except ValueError:
        centre = width = math.nan
    require(
        math.isfinite(centre + width) and width > 0,
        f"--window {window!r} is not a window. Use one of {', '.join(WINDOWS)}, "
        "or a centre and a positive width, as in --window=-600,1500.",
    )
    return centre, width


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    classes: tuple[str, ...] = ()
    """Use only these classes, in this order."""
    label: str | None = None
    """The label column, by name or 1-based position."""
    no_header: bool = False
    """The table has no row of column names."""
    path_column: str | None = None
    """The manifest's column of image files, if it is not called path."""
    split_column: str | None = None
    """The column that says train, validation or test, if it is not called split."""
    patient_column: str | None = None
    """The column of patient ids, if it is not called patient."""
    source_column: str | None = None
    """The column naming the hospital or scanner, if it is not called source."""
    mask_column: str | None = None
    """The manifest's column of mask files, if it is not called mask."""
    categorical: tuple[str, ...] = ()
    """Columns of a table to read as categories although they hold numbers."""
    ignore_columns: tuple[str, ...] = ()
    """Columns to leave out."""
    patient_pattern: str | None = None
    """A regular expression that finds the patient id in an image's name or folder."""
    window: str | None = None
    """The window for DICOM and deep images: lung, mediastinum, abdomen, liver, brain, bone, or CENTRE,WIDTH."""
    masks: bool = False
    """Blank each image outside its mask, and take evidence only from inside it."""
    skip_unreadable: bool = False
    """Go on without the images that cannot be read, and record which."""
    validation_share: float = 0.15
    """The share of the non-test items held out for validation when the data names none."""
    test_share: float = 0.2
    """The share of the items held out for testing when the data names none."""
    cache_dir: str | None = None
    """Where decoded images are kept. Default: $QPNET_CACHE, or the user's cache folder."""
    cache_gb: float = 50.0
    """The cache's size limit. What was used longest ago goes first."""

    def __post_init__(self) -> None:
        for option, share in ("--validation-share", self.validation_share), ("--test-share", self.test_share):
            require(0 < share < 1, f"{option} must lie between 0 and 1, such as 0.2; got {share}.")
        require(self.cache_gb > 0, f"--cache-gb must be positive; got {self.cache_gb}.")
        if self.window is not None:
            parse_window(self.window)
        try:
            re.compile(self.patient_pattern or "")
        except re.error as error:
            raise UserError(f"--patient-pattern {self.patient_pattern!r} is no regular expression: {error}.") from None
