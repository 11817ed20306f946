"""One DICOM frame as a viewer would show it."""

import re
import warnings
from typing import IO

import numpy as np
import pydicom
from pydicom import pixels, uid
from pydicom.multival import MultiValue

from qpnet.data.levels import to_bytes
from qpnet.data.limits import check_pixels
from qpnet.data.settings import WINDOWS
from qpnet.errors import UserError, require

PIXEL_ELEMENTS = "PixelData", "FloatPixelData", "DoubleFloatPixelData"
CHEST = re.compile("chest|lung|thora|bronch|body", re.IGNORECASE)
NARROWEST_CHEST_WINDOW = 250  # Brains and livers are viewed through narrower ones.
PLACEHOLDER_ID = re.compile(r"anon(ym[a-z]*)?|unknown|none|n/?a|removed|0*", re.IGNORECASE)

# pydicom warns of every departure from the standard that it copes with; what it cannot cope with raises.
warnings.filterwarnings("ignore", module=r"pydicom\.")


def read_dicom(file: IO[bytes], window: tuple[float, float] | None) -> tuple[np.ndarray, str, str]:
    """The pixels as uint8 [H, W] or [H, W, 3], a description of how they were stored, and the patient's id."""
    header = pydicom.dcmread(file, force=True, defer_size="1 MB")
    values = _stored_values(header)
    photometric = str(header.PhotometricInterpretation)
    if photometric == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, header)[..., :3]
    if values.ndim == 2:
        values = _gray(values, header, window)
    elif values.dtype != np.uint8:
        values = to_bytes(values, None)
    patient = str(header.get("PatientID") or "").strip()
    mode = f"{header.get('Modality') or 'OT'} {photometric} {header.get('BitsStored', header.BitsAllocated)}-bit"
    return 255 - values if photometric == "MONOCHROME1" else values, mode, _unless_placeholder(patient)


def _unless_placeholder(patient: str) -> str:
    return "" if PLACEHOLDER_ID.fullmatch(patient) else patient


def _stored_values(header: pydicom.Dataset) -> np.ndarray:
    require(any(name in header for name in PIXEL_ELEMENTS), "a DICOM file that holds no image, or is cut short")
    frames = int(header.get("NumberOfFrames") or 1)
    require(frames == 1, f"a multi-frame DICOM file ({frames} frames); export each frame as a file of its own")
    require("Rows" in header and "Columns" in header, "a DICOM file that does not give its image's size")
    check_pixels(header.Columns, header.Rows)
    if "TransferSyntaxUID" not in header.file_meta:
        implicit, little = header.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    syntax = header.file_meta.TransferSyntaxUID
    try:
        return pixels.pixel_array(header, index=0)
    except RuntimeError as error:
        raise UserError(
            f"no installed decoder reads its compression, {syntax.name}; "
            "try `pip install pylibjpeg pylibjpeg-libjpeg pylibjpeg-openjpeg`, or export it uncompressed"
        ) from error


def _gray(stored: np.ndarray, header: pydicom.Dataset, window: tuple[float, float] | None) -> np.ndarray:
    scale = _frame_group(header, "PixelValueTransformationSequence")
    display = _frame_group(header, "FrameVOILUTSequence")
    values = _rescaled(stored, scale)
    if window is None:
        window = _header_window(display)
        hounsfield = header.get("Modality") == "CT" and ((scale.get("RescaleIntercept") or 0) < 0 or values.min() < 0)
        if hounsfield and (window is None or _may_be_chest_slice(header, window[1])):
            # A chest's header window differs from series to series, and a soft-tissue one would black out the lungs.
            window = WINDOWS["lung"]
        elif display.get("VOILUTSequence"):
            return to_bytes(pixels.apply_voi(values.astype(np.int32), display), None)
    is_bytes = values.dtype == np.uint8 and header.get("BitsStored", 8) == 8
    return values if window is None and is_bytes else to_bytes(values, window)


def _rescaled(stored: np.ndarray, scale: pydicom.Dataset) -> np.ndarray:
    if scale.get("ModalityLUTSequence"):
        return pixels.apply_modality_lut(stored, scale)
    slope, intercept = float(scale.get("RescaleSlope") or 1), float(scale.get("RescaleIntercept") or 0)
    # pydicom would use float64, which doubles the memory that a large radiograph takes.
    return stored if (slope, intercept) == (1, 0) else stored.astype(np.float32) * slope + intercept


def _may_be_chest_slice(header: pydicom.Dataset, window_width: float) -> bool:
    if "LOCALIZER" in (header.get("ImageType") or ()):  # A scout view, whose values are not those of a slice.
        return False
    part = str(header.get("BodyPartExamined") or "")
    return bool(CHEST.search(part)) if part else window_width >= NARROWEST_CHEST_WINDOW


def _frame_group(header: pydicom.Dataset, name: str) -> pydicom.Dataset:
    """Enhanced files keep in a functional group what others keep at the top level."""
    for groups in header.get("PerFrameFunctionalGroupsSequence"), header.get("SharedFunctionalGroupsSequence"):
        if groups and groups[0].get(name):
            return groups[0].get(name)[0]
    return header


def _header_window(display: pydicom.Dataset) -> tuple[float, float] | None:
    given = display.get("WindowCenter"), display.get("WindowWidth")
    centre, width = (value[0] if isinstance(value, MultiValue) else value for value in given)
    if centre is None or not width or width < 0:
        return None
    # The standard's LINEAR function counts whole values: centre 128 and width 256 mean 0 to 255.
    whole = width > 1 and display.get("VOILUTFunction", "LINEAR") == "LINEAR"
    return centre - 0.5 * whole, width - 1.0 * whole
