import json

import numpy as np
import pandas as pd
import pytest

from qpnet.data import cache, phantom
from qpnet.data.record import outline, record, restore
from qpnet.data.settings import DataSettings
from qpnet.errors import UserError


def stored(dataset):
    return json.loads(json.dumps(record(dataset), allow_nan=False))


def assert_restores(dataset, **options):
    restored = restore(stored(dataset), DataSettings(**options), size=8)
    for copy in restored, outline(stored(dataset)):
        for name in "classes", "labels", "splits", "patients", "digests", "groups", "notes":
            assert np.array_equal(getattr(copy, name), getattr(dataset, name)), name
    assert restored.key == dataset.key
    return restored


def test_a_folder_restores_from_anywhere_without_the_files_added_since(two_classes, put, read, monkeypatch):
    (put("a/0_mask.png") / "b/bad.png").write_text("x")
    monkeypatch.chdir(two_classes)
    dataset = read(".", seed=3, skip_unreadable=True, patient_pattern=r"\d")
    monkeypatch.chdir(put("a/new.png", "c/1.png").parent)
    restored = assert_restores(dataset)
    assert (restored.refs, restored.skipped) == (dataset.refs, dataset.skipped)


def test_changed_or_missing_images_are_named(two_classes, put, read):
    saved = stored(read(two_classes))
    put("a/3.png")
    with pytest.raises(UserError, match=r"1 image .* changed since the run: .*a/3.png"):
        restore(saved, DataSettings(), size=8)
    (two_classes / "b/4.png").unlink()
    with pytest.raises(UserError, match=r"gone .*b/4.png"):
        restore(saved, DataSettings(), size=8)


def test_a_table_restores_and_a_changed_row_is_named(tmp_path, read):
    text = "id,x,kind,label\n" + "".join(f"{n},{n}.5,{'uvw'[n % 3]},{'abc'[n % 5 % 3]}\n" for n in range(40))
    (tmp_path / "t.csv").write_text(text)
    dataset = read(tmp_path / "t.csv", classes=("a", "c"))
    pd.testing.assert_frame_equal(assert_restores(dataset).table, dataset.table)
    (tmp_path / "t.csv").write_text(text.replace(",5.5,", ",5.6,"))
    with pytest.raises(UserError, match="changed since the run: row 7"):
        restore(stored(dataset), DataSettings(), size=8)


def test_an_archive_restores(tmp_path, read):
    np.savez(tmp_path / "a.npz", x=np.random.default_rng(0).random((20, 8, 8)), y=np.arange(20) % 2)
    dataset = read(tmp_path / "a.npz")
    cache.clear(None)
    assert np.array_equal(assert_restores(dataset).pixels, dataset.pixels)


def test_the_demo_restores_into_another_empty_cache(tmp_path, read, monkeypatch):
    monkeypatch.setattr(phantom, "DEMO_PER_CLASS", 5)
    restored = assert_restores(read("demo"), cache_dir=str(tmp_path))
    assert restored.synthetic
    assert restored.names[0].startswith(str(tmp_path))
