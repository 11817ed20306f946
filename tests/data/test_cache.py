import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from qpnet.data import cache, decoded, images
from qpnet.data.settings import DataSettings

SMALL = DataSettings(cache_gb=2500e-9)


def array(key, fill=lambda out: out.fill(7), settings=SMALL, length=1000):
    return cache.cached_array("maps", key, (length,), np.uint8, fill, settings)


def never(*_):
    pytest.fail("It should have come from the cache.")


def test_images_are_decoded_once(two_classes, read, monkeypatch):
    first = read(two_classes)
    monkeypatch.setattr(decoded, "examine", never)
    assert np.array_equal(read(two_classes, seed=1).pixels, first.pixels)


def test_a_changed_file_is_noticed_even_with_its_old_size_and_date(two_classes, read):
    file = two_classes / "a/0.bmp"
    Image.new("L", (8, 8), 0).save(file)
    before, status = read(two_classes), file.stat()
    Image.new("L", (8, 8), 255).save(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = read(two_classes)
    assert (before.pixels[0].max(), after.pixels[0].min()) == (0, 255)
    assert before.key != after.key


def test_only_the_owner_can_read_the_cache(two_classes, read, tmp_path_factory):
    root = tmp_path_factory.mktemp("home") / "cache"
    read(two_classes, cache_dir=str(root))
    assert {path.stat().st_mode & 0o077 for path in [root, *root.rglob("*")]} == {0}


def test_the_entry_used_longest_ago_is_evicted_and_its_reader_goes_on():
    array("a")
    held = array("b")
    for entry in cache.entries(None):
        os.utime(entry["path"], (1e9, 1e9))
    array("a", never)
    array("c")
    assert [cache.holds_array("maps", key, (1000,), np.uint8, SMALL) for key in "abc"] == [True, False, True]
    assert array("a", never).sum() == held.sum() == 7000


def test_what_cannot_fit_is_refused_before_any_work_or_eviction(monkeypatch):
    array("a")
    with pytest.raises(cache.TooLarge, match="--cache-gb"):
        array("b", never, length=3000)
    usage = shutil.disk_usage(".")._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(cache.TooLarge, match="free"):
        array("b", never, length=2000)
    array("a", never)


def test_a_killed_writer_leaves_nothing_that_is_trusted():
    script = (
        "import os; from qpnet.data import cache, settings\n"
        "for key in 'ab': os.waitpid(os.fork() or cache.cached_array("
        "'maps', key, (1000,), 'uint8', lambda out: os.kill(os.getpid(), 9), settings.DataSettings()), 0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert [entry["complete"] for entry in cache.entries(None)] == [False]
    assert array("b").sum() == 7000
    assert [entry["complete"] for entry in cache.entries(None)] == [True]


def test_two_runs_at_once_fill_an_entry_once_and_clearing_spares_it():
    filling, go_on = threading.Event(), threading.Event()

    def slow(out):
        filling.set()
        go_on.wait(10)
        out.fill(7)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(array, "a", slow)
        filling.wait(10)
        second = pool.submit(array, "a", never)
        assert cache.clear(None) == 0
        go_on.set()
    assert first.result().sum() == second.result().sum() == 7000


def test_clearing_removes_only_what_is_ours(own_cache):
    array("a")
    for name in "compiled/x", "thesis/x", "maps-notes/x":
        (own_cache / name).parent.mkdir()
        (own_cache / name).write_text("x")
    assert cache.clear(None) == 1001
    assert sorted(path.name for path in own_cache.iterdir() if path.is_dir()) == ["maps-notes", "thesis"]


def test_a_file_that_lacked_a_decoder_is_tried_again(two_classes, read, monkeypatch):
    Image.new("L", (8, 8)).save(two_classes / "a/0.bmp")
    with monkeypatch.context() as patch:
        patch.setattr(images, "FORMATS", ("PNG",))
        assert len(read(two_classes, skip_unreadable=True)) == 20
    assert len(read(two_classes)) == 21
