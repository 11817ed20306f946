import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image, TiffImagePlugin

from qpnet.data.images import ImageRef, decode, examine, prepare
from qpnet.data.phantom import drawn
from qpnet.data.settings import DataSettings
from qpnet.errors import UserError


def chest(low, high):
    pixels = drawn(2, 0, size=96)[0][8:88]
    return np.rint(low + pixels / 255 * (high - low)).astype(np.uint8)


def rotated(pixels, path, kind):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(pixels)).save(path, kind, exif=exif)


def deep_colour(values, path):
    """A 16-bit RGB TIFF, which Pillow cannot save."""
    strip = values.repeat(3).astype("<u2").tobytes()
    header = TiffImagePlugin.ImageFileDirectory_v2()
    height, width = values.shape
    header.update({256: width, 257: height, 258: (16, 16, 16), 262: 2, 273: 0, 277: 3, 278: height, 279: len(strip)})
    with open(path, "wb") as file:
        header.save(file)
        file.write(strip)


def forms(pixels, dicom):
    gray, wide = Image.fromarray(pixels), pixels.astype(np.uint16)
    return {
        "bmp": lambda path: gray.save(path, "BMP"),
        "webp": lambda path: gray.save(path, "WEBP", lossless=True),
        "rgb": lambda path: gray.convert("RGB").save(path, "PNG"),
        "alpha": lambda path: gray.convert("RGBA").save(path, "PNG"),
        "gray and alpha": lambda path: gray.convert("LA").save(path, "PNG"),
        "palette": lambda path: gray.convert("P").save(path, "PNG", transparency=bytes(range(256))),
        "cmyk": lambda path: gray.convert("CMYK").save(path, "TIFF"),
        "exif png": lambda path: rotated(pixels, path, "PNG"),
        "exif tiff": lambda path: rotated(pixels, path, "TIFF"),
        "16-bit": lambda path: Image.fromarray(wide * 257).save(path, "PNG"),
        "16-bit big-endian": lambda path: Image.fromarray((wide * 256).astype(">u2")).save(path, "TIFF"),
        "12 in 16": lambda path: Image.fromarray(wide * 16).save(path, "PNG"),
        "12 in 16, rounded": lambda path: Image.fromarray(np.rint(wide * (4095 / 255)).astype("u2")).save(path, "PNG"),
        "12 in 16, colour": lambda path: deep_colour(wide * 16, path),
        "32-bit": lambda path: Image.fromarray(wide.astype(np.int32) * 1000).save(path, "TIFF"),
        "float": lambda path: Image.fromarray(pixels / np.float32(255)).save(path, "TIFF"),
        "dicom": lambda path: dicom(path, pixels),
        "dicom 12-bit": lambda path: dicom(path, wide * 16, bits=12),
        "dicom inverted": lambda path: dicom(path, 4095 - wide * 16, "MONOCHROME1", bits=12),
        "dicom windowed": lambda path: dicom(path, wide + 900, WindowCenter=[1028, 5], WindowWidth=[256, 9]),
    }


@pytest.mark.parametrize("span", [(0, 255), (20, 230), (70, 170)])
def test_one_picture_gives_the_same_pixels_in_every_lossless_form(tmp_path, save_dicom, span):
    pixels = chest(*span)
    Image.fromarray(pixels).save(tmp_path / "plain.png")
    expected, _, digest = examine(ImageRef(str(tmp_path / "plain.png")), None, 32)
    for name, save in forms(pixels, save_dicom).items():
        ref = ImageRef(str(tmp_path / f"{name}.JPG"))
        save(Path(ref.path))
        assert np.array_equal(decode(ref, None)[..., 0], pixels), name
        assert np.array_equal(prepare(ref, None, 32).pixels, expected.pixels), name
        assert examine(ref, None, 16)[2] == digest, name


def test_a_truly_deep_image_reads_like_its_eight_bit_export(tmp_path):
    pixels = chest(20, 230)
    deep = 3000 + pixels.astype(np.uint16) * 40 + np.random.default_rng(0).integers(0, 40, pixels.shape, np.uint16)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    Image.fromarray(deep).save(tmp_path / "b.png")
    a, b = (prepare(ImageRef(str(tmp_path / name)), None, 32).pixels.astype(int) for name in ("a.png", "b.png"))
    assert np.abs(a - b).max() <= 2


def test_dark_and_bright_images_stay_dark_and_bright(tmp_path):
    for name, span in ("dark.png", (20, 110)), ("bright.png", (150, 240)):
        Image.fromarray(chest(*span)).save(tmp_path / name)
    dark, bright = (prepare(ImageRef(str(tmp_path / name)), None, 32).pixels for name in ("dark.png", "bright.png"))
    assert dark.max() < bright.min()


def test_an_ordinary_colour_file_decodes_to_pillows_own_values(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(60, 200, (20, 30, 3), np.uint8)).save(tmp_path / "a.jpg")
    for window in None, "lung":
        assert np.array_equal(decode(ImageRef(str(tmp_path / "a.jpg")), window), Image.open(tmp_path / "a.jpg"))


@pytest.mark.parametrize(
    ("window", "elements", "expected"),
    [
        (None, {}, [60, 128, 230, 236, 255]),
        (None, {"WindowCenter": 40, "WindowWidth": 400}, [60, 128, 230, 236, 255]),
        (None, {"WindowCenter": 40.5, "WindowWidth": 81}, [0, 0, 0, 128, 255]),
        (None, {"WindowCenter": 0.5, "WindowWidth": 401, "BodyPartExamined": "ABDOMEN"}, [0, 0, 128, 153, 255]),
        ("brain", {}, [0, 0, 0, 128, 255]),
        ("0, 2000", {}, [0, 51, 128, 133, 255]),
    ],
)
def test_ct_is_windowed_in_hounsfield_units(tmp_path, save_dicom, window, elements, expected):
    stored = (np.array([[-1000, -600, 0, 40, 1000]]) + 1024).astype(np.uint16)
    save_dicom(tmp_path / "ct", stored, Modality="CT", RescaleIntercept=-1024, RescaleSlope=1, **elements)
    assert decode(ImageRef(str(tmp_path / "ct")), window).ravel().tolist() == expected


def test_a_hounsfield_window_is_refused_for_a_file_without_negative_values(tmp_path):
    Image.fromarray(np.full((4, 4), 1024, np.uint16)).save(tmp_path / "a.png")
    with pytest.raises(UserError, match="not in Hounsfield units"):
        decode(ImageRef(str(tmp_path / "a.png")), "lung")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_file_that_ships_with_pydicom_is_read_or_refused_by_cause():
    read, causes = 0, []
    for file in Path(pydicom.__file__).parent.glob("data/*_files/**/*.dcm"):
        try:
            read += prepare(ImageRef(str(file)), None, 8).pixels.dtype == np.uint8
        except UserError as error:
            causes.append(str(error))
    assert read > 40
    for cause in "multi-frame DICOM file (15 frames)", "holds no image", "damaged":
        assert any(cause in message for message in causes)


def test_the_crop_box_is_clipped_and_the_mask_follows_it_at_any_size(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 40), np.uint8)
    mask = np.zeros((20, 20), np.uint8)
    mask[:, 15:] = 1
    Image.fromarray(pixels).save(tmp_path / "a.png")
    Image.fromarray(mask).save(tmp_path / "m.png")
    ref = ImageRef(str(tmp_path / "a.png"), (20, 10, 50, 30), str(tmp_path / "m.png"))
    assert np.array_equal(decode(ref, None)[..., 0], pixels[10:30, 20:])
    prepared = prepare(ref, None, 4)
    assert prepared.box == (20, 10, 40, 30)
    assert prepared.mask.tolist() == [[False, False, True, True]] * 4


def truncated(path):
    Image.fromarray(chest(0, 255)).save(path, "JPEG")
    path.write_bytes(path.read_bytes()[:900])


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_text("<html>"), "not a PNG"),
        (truncated, "damaged"),
        (lambda path: Image.new("1", (9000, 9000)).save(path, "PNG"), "limit of 80,000,000"),
        (lambda path: Image.new("1", (15000, 15000)).save(path, "PNG"), "limit of 80,000,000"),
        (
            lambda path: Image.new("L", (4, 4)).save(
                path, "TIFF", save_all=True, append_images=[Image.new("L", (4, 4))]
            ),
            "2 frames",
        ),
        (lambda path: Image.new("F", (4, 4), float("nan")).save(path, "TIFF"), "finite"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_cause(tmp_path, write, cause):
    write(tmp_path / "x.png")
    with pytest.raises(UserError, match=f"x.png: .*{cause}"):
        decode(ImageRef(str(tmp_path / "x.png")), None)


@pytest.mark.parametrize("bad", [{"window": "lungs"}, {"window": "4,0"}, {"test_share": 20}, {"patient_pattern": "("}])
def test_a_bad_setting_names_its_option(bad):
    with pytest.raises(UserError, match="--" + next(iter(bad)).replace("_", "-")):
        DataSettings(**bad)


def test_preparing_one_png_imports_nothing_heavy(put):
    script = (
        "import sys; from qpnet.data.inputs import inputs; from qpnet.data.images import prepare;"
        "import qpnet.data.sheets; prepare(inputs([sys.argv[1]])[0], None, 8);"
        "print([name for name in ('jax', 'pandas', 'pydicom', 'scipy', 'sklearn') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script, put("a.png") / "a.png"], text=True).strip() == "[]"
