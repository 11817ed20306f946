import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from qpnet.data.images import decode, prepare
from qpnet.data.inputs import inputs
from qpnet.data.phantom import CLASSES, draw, write_phantoms
from qpnet.errors import UserError


def files(*folders, count=6):
    return [f"{folder}/{number}.png" for folder in folders for number in range(count)]


def test_the_radiography_download_reads_as_it_comes(put, read):
    classes = "COVID", "Normal", "Viral Pneumonia"
    root = put(*files(*(f"Dataset/{name}/{kind}" for name in classes for kind in ("images", "masks"))))
    put("Dataset/COVID/images/._0.png", "__MACOSX/Dataset/COVID/images/1.png", "Dataset/.hidden/1.png")
    for stray in "Dataset/COVID.metadata.xlsx", "Dataset/README.md.txt", "Dataset/COVID/images/.DS_Store":
        (root / stray).write_text("BMI and other words")
    for place in root, root / "Dataset":
        dataset = read(place)
        assert (dataset.classes, len(dataset)) == (classes, 18)
        assert [ref.mask for ref in dataset.refs] == [name.replace("/images/", "/masks/") for name in dataset.names]
    picked = read(root, classes=("normal,covid",))
    assert (picked.classes, picked.masks.shape) == (("Normal", "COVID"), (12, 8, 8))
    with pytest.raises(UserError, match="no class 'Flu'"):
        read(root, classes=("COVID", "Flu"))


@pytest.mark.parametrize("layout", ["{split}/{label}", "{label}/{split}", "all/{split}/images/{label}/series 1"])
def test_split_folders_are_found_in_any_case_and_order(put, read, layout):
    splits = {"Train": "train", "VALID": "validation", "test_set": "test"}
    dataset = read(put(*files(*(layout.format(split=split, label=label) for split in splits for label in "ab"))))
    assert dataset.classes == ("a", "b")
    for folder, split in splits.items():
        assert [f"/{folder}/" in name for name in dataset.names[dataset.rows(split)]] == [True] * 12


def test_a_nested_second_copy_and_a_run_folder_are_not_data(put, read):
    root = put(*files("train/a", "train/b", "test/b", "copy/train/a", "train/runs/one"), "test/A/1.png")
    (root / "train/runs/one/run.json").write_text("{}")
    dataset = read(root)
    assert (dataset.classes, len(dataset)) == (("a", "b"), 19)


def test_names_may_hold_anything(put, read):
    names = ["100% sure.PNG", "a b.png", "снимок.jpeg", "胸部", "=1+1.png"]
    dataset = read(put(*(f"{label}/{name}" for label in ("=1+1", "<b>x") for name in names)))
    assert (dataset.classes, len(dataset)) == (("<b>x", "=1+1"), 10)


def test_cached_pixels_are_what_prepare_gives_when_colour_comes_late(two_classes, put, read):
    assert read(two_classes).pixels.shape == (20, 8, 8, 1)
    dataset = read(put("b/5.png", shape=(9, 9, 3)))
    assert not dataset.pixels.flags.writeable
    for ref, pixels in zip(dataset.refs, dataset.pixels, strict=True):
        assert np.array_equal(pixels, np.broadcast_to(prepare(ref, None, 8).pixels, (8, 8, 3)))


def test_one_pass_lists_every_unreadable_file(two_classes, read):
    bad = [two_classes / "a/3.png", two_classes / "b/7.png"]
    for file in bad:
        file.write_bytes(file.read_bytes()[:60])
    with pytest.raises(UserError, match=r"(?s)a/3.png.*b/7.png.*--skip-unreadable"):
        read(two_classes)
    dataset = read(two_classes, skip_unreadable=True)
    assert list(dataset.skipped) == list(map(str, bad))
    assert np.array_equal(dataset.pixels[17], prepare(dataset.refs[17], None, 8).pixels)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "holds no images"),
        (files("a"), "only one class"),
        (files("."), "only one class"),
        (["a/1.png", "b/1.png"], "too small"),
    ],
)
def test_a_folder_that_cannot_be_trained_on_says_why(put, read, names, cause):
    with pytest.raises(UserError, match=cause):
        read(put(*names))


def test_masks_are_required_only_when_asked_for(two_classes, put, read):
    dataset = read(put("a/0_mask.png"))
    assert (len(dataset), dataset.facts["has_mask"].sum()) == (20, 1)
    with pytest.raises(UserError, match="19 of 20 have none"):
        read(two_classes, masks=True)


def test_inputs_keep_their_order_and_spelling_and_find_their_masks(put, monkeypatch):
    monkeypatch.chdir(put("z.png", "z_mask.png", "d/images/10.png", "d/images/2.png", "d/masks/2.bmp", "m/10.png"))
    refs = inputs(["z.png", "d"])
    assert [ref.path for ref in refs] == ["z.png", "d/images/2.png", "d/images/10.png"]
    assert [ref.mask and os.path.relpath(ref.mask) for ref in refs] == ["z_mask.png", "d/masks/2.bmp", None]
    assert [ref.mask for ref in inputs(["d"], masks="m")] == [None, "m/10.png"]
    assert inputs(["z.png"], masks="m/10.png")[0].mask == "m/10.png"
    with pytest.raises(UserError, match=r"y\.png does not exist"):
        inputs(["y.png"])


def test_covidx_label_files_give_classes_boxes_and_patients(put, read):
    stems = {"train": ["NCP_1_7_{}", "NCP_12_7_{}", "CP_3-{}"], "test": ["x_patient9_SR_{}", "NCP_1_8_{}", "CP_4-{}"]}
    for split, names in stems.items():
        images = [(f"{stem.format(n)}.png", n % 3) for stem in names for n in range(6)]
        root = put(*(f"2A_images/{name}" for name, _ in images))
        (root / f"{split}_COVIDx_CT-2A.txt").write_text("".join(f"{name} {c} 2 1 10 12\r\n" for name, c in images))
    (root / "metadata.csv").write_text("patient id,source\nNCP_1,A\nNCP_12,A\nCP_3,B\nCP_4,B\npatient9,C\n")
    dataset = read(root)
    assert dataset.classes == ("Normal", "Pneumonia", "COVID-19")
    assert set(dataset.patients[dataset.rows("test")]) == {"patient9", "NCP_1", "CP_4"}
    assert set(dataset.patients[dataset.rows("dropped")]) == {"NCP_1"}
    assert np.array_equal(decode(dataset.refs[0], None)[..., 0], np.asarray(Image.open(dataset.names[0]))[1:12, 2:10])
    assert read(root / "train_COVIDx_CT-2A.txt").key == dataset.key


def medmnist(path, shape=(8, 8), labels=(1,)):
    rng = np.random.default_rng(0)
    arrays = {f"{split}_images": rng.integers(0, 256, (12, *shape), np.uint8) for split in ("train", "val", "test")}
    arrays |= {f"{split}_labels": rng.integers(0, 2, (12, *labels)) for split in ("train", "val", "test")}
    np.savez_compressed(path, **arrays)
    return arrays


@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 3)])
def test_a_medmnist_archive_keeps_its_pixels_labels_and_splits(tmp_path, read, shape):
    arrays = medmnist(tmp_path / "a.npz", shape)
    dataset = read(tmp_path / "a.npz")
    rows = dataset.rows("validation")
    assert np.array_equal([decode(dataset.refs[row], None).squeeze() for row in rows], arrays["val_images"])
    assert np.array_equal(dataset.labels[rows], arrays["val_labels"][:, 0])


@pytest.mark.parametrize(("form", "cause"), [({"shape": (8, 8, 8)}, "volumes"), ({"labels": (14,)}, "several labels")])
def test_other_medmnist_tasks_are_refused_by_cause(tmp_path, read, form, cause):
    medmnist(tmp_path / "a.npz", **form)
    with pytest.raises(UserError, match=cause):
        read(tmp_path / "a.npz")


def test_only_the_lesion_tells_the_phantoms_apart():
    for seed in range(12):
        (clear, none, lungs), *diseased = (draw(label, np.random.default_rng(seed), 96) for label in CLASSES)
        assert not none.any()
        for pixels, lesion, same_lungs in diseased:
            assert 0.005 < lesion.mean() < 0.1
            assert np.array_equal(lungs, same_lungs)
            assert np.abs(pixels.astype(int) - clear)[lesion].mean() > 40
            assert (pixels != clear)[~lesion].mean() < 0.03


def test_phantom_masks_are_the_lungs(tmp_path, read):
    dataset = read(write_phantoms(tmp_path, 4, 32, 0, masks=True), size=32, masks=True)
    assert dataset.classes == CLASSES
    assert dataset.masks.mean((1, 2)).min() > 0.1
    assert all("synthetic" in Path(name).name for name in dataset.names)
