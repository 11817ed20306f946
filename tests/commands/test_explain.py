import csv
import os
import re
import shutil
import subprocess
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import qpnet
from qpnet.data.images import ImageRef
from qpnet.data.phantom import write_phantoms
from qpnet.explain.regions import gradient_region, heat_region
from qpnet.network.architecture import Architecture


@pytest.fixture(scope="module")
def image(phantoms):
    return phantoms / "dense-lobe" / "synthetic-dense-lobe-7.png"


def test_explain_predict_and_evaluate_agree_and_the_points_add_up(run, cli, tmp_path):
    cli("evaluate", run.path, "--out", tmp_path / "each.csv")
    evaluated = list(csv.DictReader((tmp_path / "each.csv").read_text().splitlines()))
    paths = [line["path"] for line in evaluated]
    predicted, explained = (
        cli("predict", run.path, *paths)["predictions"],
        cli("explain", run.path, *paths)["explanations"],
    )
    for line, prediction, explanation in zip(evaluated, predicted, explained, strict=True):
        assert line["predicted"] == prediction["label"] == explanation["label"] == explanation["evidence"][0]["class"]
        points = Counter()
        for row in explanation["evidence"]:
            points[row["class"]] += row["similarity"] * row["weight"]
        assert points == pytest.approx(explanation["logits"], abs=1e-4)
        stored = {name: float(line[f"probability {name}"]) for name in run.classes}
        assert stored == pytest.approx(prediction["probabilities"], abs=1e-5) == explanation["probabilities"]


def test_boxes_are_in_the_original_pixels_through_a_resize_and_a_crop(run, image, tmp_path):
    canvas = Image.new("L", (400, 300))
    canvas.paste(Image.open(image).resize((288, 192), Image.Resampling.BICUBIC), (100, 50))
    canvas.save(tmp_path / "wide.png")
    model = qpnet.load(run)
    plain, cropped = (
        model.explain([each], region="cells").evidence[0]
        for each in (image, ImageRef(str(tmp_path / "wide.png"), (100, 50, 388, 242)))
    )
    np.testing.assert_allclose(cropped.box, np.multiply(plain.box, [3, 2, 3, 2]) + [100, 50] * 2, atol=3)


@pytest.mark.parametrize("shape", [(1, 1), (4, 2)])
def test_the_heat_map_and_the_gradient_box_centre_on_the_matched_cells(shape):
    architecture = Architecture("vgg16", 16, 224, 2, 1, shape, 8, 2, True, False)
    grid = np.zeros(architecture.grid)
    grid[1, 8] = 1
    x0, y0, x1, y1 = box = architecture.boxes(np.array(grid.argmax()))
    assert box.tolist() == [128, 16, 128 + 16 * (shape[1] + 1), 16 + 16 * (shape[0] + 1)]
    heat = heat_region(architecture, grid).map
    np.testing.assert_allclose(np.unravel_index(heat.argmax(), heat.shape), [(y0 + y1) / 2, (x0 + x1) / 2], atol=1)
    effect = np.zeros((224, 224))
    effect[y0:y1, x0:x1] = 1
    np.testing.assert_array_equal(gradient_region(architecture, effect).box, box)


def test_deleting_a_region_beats_deleting_a_random_one(run):
    assert [line["kind"] for line in run.faithfulness] == ["cells", "heat", "gradient"]
    used = next(line for line in run.faithfulness if line["kind"] == run.region)
    assert used["drop"] > 2 * used["random_drop"]


def test_noise_and_a_blank_image_are_unfamiliar(run, image, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(tmp_path / "noise.png")
    Image.new("L", (64, 64), 255).save(tmp_path / "blank.png")
    predictions = qpnet.load(run).predict([tmp_path / "noise.png", image, tmp_path / "blank.png"])
    assert [each.unfamiliar for each in predictions] == [True, False, True]


def test_an_image_in_a_deeper_file_gets_the_same_probabilities(run, image, tmp_path):
    Image.fromarray(np.asarray(Image.open(image)).astype(np.uint16) * 257).save(tmp_path / "deep.tiff")
    plain, deep = qpnet.load(run).predict([image, tmp_path / "deep.tiff"])
    assert deep.probabilities == pytest.approx(plain.probabilities, abs=1e-6)


def test_an_output_never_replaces_a_users_file(run, image, cli, tmp_path):
    for command, name in ("predict", "out.csv"), ("explain", "out.html"):
        for _ in range(2):
            assert name in cli.text(command, run.path, image, "--out", tmp_path / name)
        assert "did not write" in cli.refuses(command, run.path, image, "--out", image)


def test_a_corner_mark_is_flagged_and_masks_keep_the_model_off_it(small, phantoms, cli, tmp_path):
    data = write_phantoms(tmp_path / "data", 50, 96, 5, masks=True)
    for path in data.glob("clear/*.png"):
        pixels = np.array(Image.open(path))
        pixels[:20, :20] = 255 * (np.indices((20, 20)) // 3 % 2).prod(0)
        Image.fromarray(pixels).save(path)
    fooled = qpnet.train(data, tmp_path / "plain", **small)
    assert "clear" in [each["details"]["class"] for each in fooled.findings if each["kind"] == "border-evidence"]
    masked = qpnet.train(data, tmp_path / "masked", masks=True, **small)
    assert all(line["inside_masks"] == 1 for line in masked.evidence_places)
    unmarked = write_phantoms(tmp_path / "unmarked", 50, 96, 5, masks=True)
    for trained, unmoved in (masked, True), (fooled, False):
        before, after = (
            [each.label for each in trained.load().predict(folder / "clear")] for folder in (data, unmarked)
        )
        assert (before == after) == unmoved
    bare = shutil.copy(phantoms / "clear" / "synthetic-clear-0.png", tmp_path)
    assert "--masks" in cli.refuses("predict", masked.path, bare)
    assert cli("predict", masked.path, bare, "--masks", phantoms / "clear" / "masks")["predictions"][0]["path"] == bare


def test_revising_replaces_only_the_rejected_prototypes(run, cli, tmp_path):
    revised = cli("revise", run.path, "--reject", "2,7", "--out", tmp_path / "revised")
    changed = [old["id"] for old, new in zip(run.prototypes, revised["prototypes"], strict=True) if old != new]
    assert changed == revised["revision"]["rejected"] == [2, 7]
    assert [each["class"] for each in revised["prototypes"]] == [each["class"] for each in run.prototypes]
    assert revised["revision"]["before"]["accuracy"] == cli("evaluate", run.path, "--split", "validation")["accuracy"]
    assert (
        revised["revision"]["after"]["accuracy"]
        == cli("evaluate", tmp_path / "revised", "--split", "validation")["accuracy"]
    )
    assert "from 1 to 9" in cli.refuses("revise", run.path, "--reject", "10", "--out", tmp_path / "other")


def test_a_prototype_is_impure_when_most_of_its_neighbours_are_of_other_classes(run):
    from qpnet.explain.review import purity
    from qpnet.training.survey import Survey

    labels = np.arange(30) % 3
    distances = np.where(labels[:, None] == np.repeat([0, 1, 2], 3), 0.1, 1.0)
    distances[[1, 4, 7, 10], 0] = 0
    own, impure = purity(qpnet.load(run).network, labels, Survey(None, None, distances, None, None))
    assert (own.tolist(), np.flatnonzero(impure).tolist()) == ([2] + [6] * 8, [0])


@pytest.fixture(scope="module")
def awkward(phantoms, small, tmp_path_factory):
    """A run whose class and file names are markup and formulas."""
    folder = tmp_path_factory.mktemp("awkward")
    for old, new in ("clear", "=1+1"), ("dense-lobe", "<b>x"), ("patchy-haze", "$肺$ 5%"):
        (folder / "data" / new).mkdir(parents=True)
        for number, path in enumerate(sorted((phantoms / old).glob("*.png"))):
            shutil.copy(path, folder / "data" / new / f"<i>secret{number}.png")
    return qpnet.train(folder / "data", folder / "run", anonymous=True, **small), next((folder / "data").glob("=*/*"))


def test_names_stay_text_and_anonymous_pages_hold_no_file_name(awkward, run, cli, tmp_path):
    trained, image = awkward
    cli("explain", trained.path, image, "--out", tmp_path / "anonymous.html")
    for page in trained.report.read_text(), (tmp_path / "anonymous.html").read_text():
        assert "&lt;b&gt;x" in page
        assert not re.search("<b>x|secret|awkward", page)
    cli("explain", run.path, image, "--out", tmp_path / "named.html")
    assert "&lt;i&gt;secret" in (tmp_path / "named.html").read_text()
    cli("predict", trained.path, image.parent, "--out", tmp_path / "out.csv")
    cells = [cell for line in csv.reader((tmp_path / "out.csv").read_text().splitlines()) for cell in line]
    assert "'=1+1" in cells
    assert not any(cell.startswith("=") for cell in cells)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize("page", ["report", "explanation"])
def test_a_page_shows_its_boxes_in_a_browser_and_asks_for_nothing(run, image, cli, tmp_path, page):
    path = run.report
    if page == "explanation":
        cli("explain", run.path, image, "--region", "heat", "--out", path := tmp_path / "page.html")
    links = re.findall(r"""(?:href|src)=["']([^"']*)|url\(([^)]*)""", path.read_text())
    assert all("".join(link).startswith(("#", "data:")) for link in links)
    options = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    options += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    shot = [
        f"--user-data-dir={tmp_path / 'profile'}",
        "--window-size=900,4000",
        f"--screenshot={tmp_path / 'page.png'}",
    ]
    subprocess.run(["chromium", *options, *shot, path.as_uri()], check=True, capture_output=True, timeout=120)
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"), int)
    assert (np.abs(pixels - [255, 176, 0]).sum(2) < 30).sum() > 1000  # The boxes,
    assert (
        (np.ptp(pixels, axis=2) < 3) & (np.abs(pixels[..., 0] - 140) < 30)
    ).sum() > 20_000  # and the phantoms' gray.
