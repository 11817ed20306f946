import json
import shutil
from dataclasses import asdict, replace

import numpy as np
import pytest
from PIL import Image

from qpnet.assess.audit import audit
from qpnet.assess.shortcuts import by_category, frame_cells
from qpnet.data.loading import load, load_unsplit
from qpnet.data.phantom import CLASSES, write_phantoms
from qpnet.data.settings import DataSettings

SIZE = 64


@pytest.fixture(scope="module")
def phantoms(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("phantoms"), 40, SIZE, 0)


@pytest.fixture
def folder(phantoms, tmp_path):
    return shutil.copytree(phantoms, tmp_path / "data")


def read(spec):
    return load(str(spec), DataSettings(), size=SIZE, seed=0)


def found(dataset, quick=False):
    findings = audit(dataset, quick=quick)
    json.dumps([asdict(finding) for finding in findings])
    return {finding.details.get("cue", finding.kind): finding for finding in findings}


def manifest(folder, **columns):
    """Lists the images with a column for each function of (class, number)."""
    rows = [
        [f"{label}/synthetic-{label}-{n}.png", label, *(str(cell(label, n)) for cell in columns.values())]
        for label in CLASSES
        for n in range(40)
    ]
    (folder / "list.csv").write_text("\n".join(map(",".join, [["path", "label", *columns], *rows])))
    return folder / "list.csv"


def held_out(label, number):
    return "test" if number < 8 else "train"


def test_clean_phantoms_have_no_findings(phantoms):
    assert found(read(phantoms)) == {}


def marked(image):
    image.paste(255, (0, 0, 5, 5))
    return image


@pytest.mark.parametrize(
    ("cue", "change", "kind"),
    [
        ("frame", marked, "PNG"),
        ("mode", lambda image: image.convert("RGBA"), "PNG"),
        ("format", lambda image: image, "BMP"),
        ("size", lambda image: image.resize((65, 64), Image.Resampling.NEAREST), "PNG"),
    ],
)
def test_a_cue_in_one_class_is_found_by_the_quick_audit(folder, cue, change, kind):
    for file in (folder / "clear").iterdir():
        change(Image.open(file).copy()).save(file, kind)
    findings = found(read(folder), quick=True)
    assert {name: finding.kind for name, finding in findings.items()} == {cue: "shortcut"}


@pytest.mark.parametrize(("source", "expected"), [(lambda c, n: c == "clear", {"source"}), (lambda c, n: n % 3, set())])
def test_a_source_is_a_shortcut_only_if_it_follows_the_class(folder, source, expected):
    assert set(found(read(manifest(folder, source=source)))) == expected


def test_leaks_that_loading_removed_are_still_findings(folder):
    shutil.copy(folder / "clear/synthetic-clear-0.png", folder / "dense-lobe/synthetic-dense-lobe-20.png")
    listing = manifest(folder, split=held_out, patient=lambda label, n: f"{label}{n % 39}")
    for dataset in read(listing), load_unsplit(str(listing), DataSettings(), size=SIZE):
        counts = {name: finding.details["count"] for name, finding in found(dataset).items()}
        assert counts == {"duplicates": 1, "conflicting-labels": 1, "patient-leak": 3}


def test_a_resized_and_recompressed_copy_is_a_near_duplicate(folder):
    original, copy = (folder / f"clear/synthetic-clear-{number}.png" for number in (0, 20))
    Image.open(original).resize((100, 100)).point(lambda value: value * 0.9).save(copy, "JPEG", quality=85)
    dataset = load_unsplit(str(manifest(folder, split=held_out)), DataSettings(), size=SIZE)
    assert found(dataset)["near-duplicates"].details["examples"] == [[str(original), str(copy)]]


def test_a_column_that_gives_the_label_away_is_found(tmp_path):
    rng = np.random.default_rng(0)
    rows = "".join(f"{n % 2 + rng.normal():.3f},{n % 2 * 9 + rng.random():.3f},{n % 2}\n" for n in range(200))
    (tmp_path / "t.csv").write_text("marker,days treated,label\n1,1,0\n1,1,1\n" + rows)
    assert set(found(read(tmp_path / "t.csv"))) == {"days treated", "conflicting-labels"}


def test_many_slices_of_a_few_patients_do_not_make_chance_a_shortcut(phantoms):
    dataset, rng = read(phantoms), np.random.default_rng(0)
    dataset = replace(dataset, groups=np.arange(120) // 10)
    assert not any(by_category(dataset, rng.integers(0, 3, 12).repeat(10)).beats_chance for _ in range(100))


def test_frame_cells_are_the_means_of_the_border_blocks(phantoms):
    dataset = read(phantoms)
    blocks = dataset.pixels[5].reshape(16, 4, 16, 4).mean((1, 3))
    expected = np.concatenate([blocks[0], blocks[-1], blocks[1:-1, 0], blocks[1:-1, -1]])
    np.testing.assert_allclose(frame_cells(dataset, np.array([5]))[0], expected, rtol=1e-6)
