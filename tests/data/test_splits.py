import shutil

import numpy as np
import pytest
from PIL import Image

from qpnet.data.dataset import SPLIT_TYPE, Dataset
from qpnet.data.loading import folds, load_for_scoring
from qpnet.data.settings import DataSettings
from qpnet.data.splits import link, split
from qpnet.errors import UserError


def items(labels, patients=None, splits=""):
    count = len(labels)
    patients = np.full(count, "") if patients is None else np.asarray(patients).astype(str)
    names = np.arange(count).astype(str)
    return Dataset(
        origin="data",
        classes=tuple(map(str, range(max(labels) + 1))),
        names=names,
        labels=np.asarray(labels, np.int32),
        splits=np.broadcast_to(splits, count).astype(SPLIT_TYPE),
        patients=patients,
        digests=names,
        groups=link(patients),
        key="",
    )


def counts(dataset, name):
    return np.bincount(dataset.labels[dataset.rows(name)], minlength=len(dataset.classes)).tolist()


def test_groups_are_the_connected_components():
    rng = np.random.default_rng(0)
    keys = [np.where(rng.random(60) < 0.4, "", rng.integers(0, 30, 60).astype(str)) for _ in range(2)]
    joined = np.eye(60, dtype=bool) | np.any([(key == key[:, None]) & (key != "") for key in keys], axis=0)
    groups = link(*keys)
    assert np.array_equal(groups == groups[:, None], np.linalg.matrix_power(joined, 60))


def test_made_splits_are_stratified_and_seeded():
    data = items([0] * 1000 + [1] * 50 + [2] * 3 + [3])
    first, again, other = (split(data, DataSettings(), seed, validation=True) for seed in (0, 0, 1))
    assert (counts(first, "test"), counts(first, "validation")) == ([200, 10, 1, 0], [120, 6, 1, 0])
    assert np.array_equal(first.splits, again.splits)
    assert not np.array_equal(first.splits, other.splits)


@pytest.mark.parametrize("seed", range(20))
def test_no_patient_straddles_a_split_and_every_class_trains(seed):
    rng = np.random.default_rng(seed)
    patients = rng.zipf(1.3, 400) % 60
    labels = np.where(rng.random(400) < 0.1, rng.integers(0, 3, 400), patients % 3)
    given = np.where((patients == 7) & (seed % 2 == 1), "validation", "")
    data = items(np.append(labels, 3), np.append(patients, 2), np.append(given, ""))
    made, plain = (split(data, DataSettings(), seed, validation=validation) for validation in (True, False))
    assert all(len(set(made.splits[made.patients == patient])) == 1 for patient in made.patients)
    assert min(counts(made, "train")) > 0
    assert 0.1 < len(made.rows("test")) / len(made) < 0.3
    assert np.array_equal(made.rows("test"), plain.rows("test"))
    assert set(plain.splits) == {"train", "test"}


def test_a_uselessly_small_validation_split_is_topped_up():
    made = split(
        items([0, 1] * 600, splits=["validation"] * 16 + ["train"] * 984 + ["test"] * 200),
        DataSettings(),
        0,
        validation=True,
    )
    assert counts(made, "validation") == [75, 75]
    assert set(made.splits[:16]) == {"validation"}
    assert "16 given" in made.notes[-1]


def test_each_item_is_tested_in_exactly_one_fold():
    parts = folds(items([0] * 200 + [1] * 40, np.arange(240) // 4), 5, seed=0)
    assert sorted(np.concatenate([part.rows("test") for part in parts])) == list(range(240))
    for part in parts:
        assert (counts(part, "test"), counts(part, "validation")) == ([40, 8], [24, 4])
        assert (part.splits.reshape(-1, 4) == part.splits[::4, None]).all()


def test_copies_stay_on_one_side_whatever_their_format(two_classes, read):
    for number in range(10):
        Image.open(two_classes / f"a/{number}.png").convert("RGB").save(two_classes / f"a/copy{number}.bmp")
    dataset = read(two_classes)
    assert np.array_equal(dataset.splits[:10], dataset.splits[10:20])
    assert dataset.key == read(two_classes, seed=1).key


def test_a_leaking_split_keeps_its_test_set_and_says_what_left_training(put, read):
    root = put(*(f"train/{c}/{c}{n}_1.png" for c in "ab" for n in range(8)), "test/a/a0_2.png", "test/b/b9_1.png")
    shutil.copy(root / "test/b/b9_1.png", root / "train/b/copy.png")
    dataset = read(root, patient_pattern=r"([ab]\d)_\d")
    assert dataset.names[dataset.rows("dropped")].tolist() == [f"{root}/train/a/a0_1.png", f"{root}/train/b/copy.png"]
    assert len(dataset.rows("test")) == 2
    assert any(note.startswith("Dropped 2 images") for note in dataset.notes)


def test_a_test_set_that_is_the_training_set_is_refused(put, read):
    root = put(*(f"train/{label}/{n}.png" for label in "ab" for n in range(5)))
    shutil.copytree(root / "train", root / "test")
    with pytest.raises(UserError, match="leaks: every training image of 'a', 'b'"):
        read(root)


@pytest.mark.parametrize(
    ("pattern", "patient"),
    [
        (r"person\d+_(bacteria|virus)", "person0_virus"),
        (r"person(\d+)_(bacteria|virus)", "0_virus"),
        (r"(person\d+)_\w+", "person0"),
        (r"(?P<patient>\d+)_(\w+)", "0"),
        (r"/(ward\d)/", "ward0"),
    ],
)
def test_a_patient_pattern_takes_what_its_author_meant(put, read, pattern, patient):
    root = put(*(f"{label}/ward{n}/person{n}_virus_{label}.png" for label in "ab" for n in range(6)))
    assert read(root, patient_pattern=pattern).patients[0] == patient
    with pytest.raises(UserError, match="matches no image"):
        read(root, patient_pattern="nobody")


@pytest.mark.parametrize(("name", "groups"), [("P{}", 6), ("Anonymous", 24), ("same", 24)])
def test_dicom_patient_ids_group_images_unless_they_say_nothing(tmp_path, save_dicom, read, name, groups):
    rng = np.random.default_rng(0)
    for n in range(24):
        pixels = rng.integers(0, 4096, (8, 8), np.uint16)
        save_dicom(tmp_path / "ab"[n % 2] / f"1.2.{n}", pixels, PatientID=name.format(n // 4))
    assert len(set(read(tmp_path).groups)) == groups


def test_empty_slices_do_not_make_all_patients_one(put, read):
    root = put(*(f"{label}/{label}{n}_1.png" for label in "ab" for n in range(5)))
    for file in list(root.glob("*/*.png")):
        Image.new("L", (8, 8)).save(str(file).replace("_1.png", "_2.png"))
    assert len(set(read(root, patient_pattern=r"[ab]\d").groups)) == 10


def scored(spec, trained, **options):
    seen = np.isin(trained.splits, ("train", "validation"))
    arguments = {"split": None, "include_seen": False, "classes": trained.classes} | options
    return load_for_scoring(
        str(spec),
        DataSettings(),
        size=8,
        seen_digests=trained.digests[seen],
        seen_patients=trained.patients[seen],
        **arguments,
    )


def test_scoring_leaves_out_seen_images_and_matches_classes_by_name(two_classes, put, read):
    trained = read(two_classes)
    assert np.array_equal(scored(two_classes, trained).rows("test"), trained.rows("test"))
    assert len(scored(two_classes, trained, include_seen=True).rows("test")) == 20
    put("new/train/a/1.png", "new/test/B/1.png", "new/test/B/2.png", "other/c/1.png")
    assert scored(two_classes / "new", trained).labels.tolist() == [1, 1]
    assert scored(two_classes / "new", trained, split="train").labels.tolist() == [0]
    with pytest.raises(UserError, match="does not know: 'c'"):
        scored(two_classes / "other", trained)


@pytest.mark.parametrize(("prefix", "left"), [("", 10), ("MRN-", 2)])
def test_scoring_leaves_out_known_patients_but_not_mere_numbers(two_classes, read, prefix, left):
    for name, numbers in ("old.csv", range(5)), ("new.csv", range(5, 10)):
        rows = "".join(f"{label}/{n}.png,{label},{prefix}{n % 5}\n" for label in "ab" for n in numbers)
        (two_classes / name).write_text("path,label,patient\n" + rows)
    assert len(scored(two_classes / "new.csv", read(two_classes / "old.csv")).rows("test")) == left


def test_equal_rows_are_no_leak_but_the_training_table_is_recognised(tmp_path, read):
    for name, count in ("old.csv", 60), ("new.csv", 30):
        (tmp_path / name).write_text("x,label\n" + "".join(f"{n % 3},{n % 2}\n" for n in range(count)))
    trained = read(tmp_path / "old.csv")
    assert (len(set(trained.groups)), len(trained.rows("dropped"))) == (60, 0)
    assert np.array_equal(scored(tmp_path / "old.csv", trained, features=["x"]).rows("test"), trained.rows("test"))
    assert len(scored(tmp_path / "new.csv", trained, features=["x"]).rows("test")) == 30
