"""The cache folder. Each entry is a folder that appears whole or not at all, and that only its owner can read."""

import errno
import hashlib
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock, Timeout
from numpy.typing import DTypeLike

from qpnet.data.settings import DataSettings
from qpnet.errors import UserError
from qpnet.progress import note

COMPILED = "compiled"
SYNTHETIC = "synthetic"
# Jobs open these by name as they go. Other entries are mapped at once, and a mapped file outlives its removal.
_NEVER_EVICTED = COMPILED, SYNTHETIC
_OURS = re.compile(rf"(?P<name>{COMPILED}|(?P<kind>[\w-]+)-[0-9a-f]{{32}}\.qpnet)(?P<suffix>\.partial|\.lock)?")
_SPARE_BYTES = 100e6  # Left free for the run folder.
_REMEDY = "Choose another disk with --cache-dir, or make room."


class TooLarge(UserError):
    """An entry would not fit under the size limit or on the disk."""


def folder(cache_dir: str | None) -> Path:
    """The cache folder, which is made if need be."""
    root = Path(cache_dir or os.environ.get("QPNET_CACHE") or platformdirs.user_cache_dir("qpnet"))
    root = root.expanduser().absolute()
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"The cache folder {root} cannot be made: {error.strerror}. Set --cache-dir.") from error
    return root


def cached_array(
    kind: str,
    key: str,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    fill: Callable[[np.memmap], None],
    settings: DataSettings,
) -> np.ndarray:
    """The read-only array stored under `key`, which `fill` writes first if there is none."""
    size = math.prod(shape) * np.dtype(dtype).itemsize

    def build(place: Path) -> None:
        with open(place / "array", "wb") as file:
            if hasattr(os, "posix_fallocate"):  # A disk that fills up under a mapped file kills the process.
                os.posix_fallocate(file.fileno(), 0, size)
            file.truncate(size)
        array = np.memmap(place / "array", dtype, "r+", shape=shape)
        fill(array)
        array.flush()

    with entry(kind, _array_key(key, shape, dtype), size, build, settings) as place:
        return np.memmap(place / "array", dtype, "r", shape=shape)


def holds_array(kind: str, key: str, shape: tuple[int, ...], dtype: DTypeLike, settings: DataSettings) -> bool:
    """Whether `cached_array` would find the array without filling it."""
    return _place(kind, _array_key(key, shape, dtype), settings).exists()


@contextmanager
def entry(kind: str, key: str, size: int, build: Callable[[Path], None], settings: DataSettings) -> Iterator[Path]:
    """Yields the entry's folder, safe from eviction meanwhile. If it is new, `build` writes its `size` bytes."""
    place = _place(kind, key, settings)
    lock = _lock(place)
    try:
        lock.acquire(timeout=2)
    except Timeout:
        note(f"Waiting for another run to finish caching the same {kind}.")
        lock.acquire()
    except OSError as error:
        raise UserError(f"The cache {place.parent} cannot be written: {error.strerror}. Set --cache-dir.") from error
    try:
        if not place.exists():
            _build(place, size, build, settings)
        os.utime(place)
        yield place
    finally:
        lock.release()


def make_room(size: int, settings: DataSettings) -> None:
    """Evicts the entries used longest ago until `size` more bytes fit."""
    root, limit = folder(settings.cache_dir), settings.cache_gb * 1e9
    if size > limit:
        raise TooLarge(f"Caching needs {size / 1e9:.3g} GB, but --cache-gb is {settings.cache_gb:g}. Raise it.")
    stored = [
        item
        for item in entries(settings.cache_dir, without=_NEVER_EVICTED)
        if item["complete"] or not _remove(Path(item["path"]))  # Half an entry that nobody holds was left by a kill.
    ]
    used = sum(item["bytes"] for item in stored)

    def free() -> float:
        return max(shutil.disk_usage(root).free - _SPARE_BYTES, 0)

    if size <= free() + used:
        for item in reversed(stored):
            if (used + size > limit or size > free()) and _remove(Path(item["path"])):
                used -= item["bytes"]
    if size > free():
        raise TooLarge(f"Caching needs {size / 1e9:.3g} GB, but {root} has {free() / 1e9:.3g} GB free. {_REMEDY}")


def entries(cache_dir: str | None, without: tuple[str, ...] = ()) -> list[dict[str, Any]]:
    """What the cache holds, the last used first: `kind`, `path`, `bytes`, `used` and `complete`."""
    found = []
    for place in folder(cache_dir).iterdir():
        match = _OURS.fullmatch(place.name)
        if match and place.is_dir() and (kind := match["kind"] or COMPILED) not in without:
            with suppress(FileNotFoundError):  # Another run renamed or evicted it.
                size = sum(file.stat().st_size for file in place.rglob("*") if file.is_file())
                used = datetime.fromtimestamp(place.stat().st_mtime).astimezone().isoformat()
                complete = not match["suffix"]
                found.append({"kind": kind, "path": str(place), "bytes": size, "used": used, "complete": complete})
    return sorted(found, key=lambda item: datetime.fromisoformat(item["used"]), reverse=True)


def clear(cache_dir: str | None) -> int:
    """Removes every entry that is not being written, and no other file. Returns the bytes freed."""
    return sum(item["bytes"] for item in entries(cache_dir) if _remove(Path(item["path"])))


def _array_key(key: str, shape: tuple[int, ...], dtype: DTypeLike) -> str:
    return f"{key} {shape} {np.dtype(dtype)}"


def _place(kind: str, key: str, settings: DataSettings) -> Path:
    digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:32]
    return folder(settings.cache_dir) / f"{kind}-{digest}.qpnet"


def _lock(place: Path) -> FileLock:
    return FileLock(place.with_name(place.name.removesuffix(".partial") + ".lock"), mode=0o600)


def _build(place: Path, size: int, build: Callable[[Path], None], settings: DataSettings) -> None:
    partial = place.with_name(place.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    make_room(size, settings)
    try:
        partial.mkdir(mode=0o700)
        build(partial)
        for path in partial.rglob("*"):
            path.chmod(0o700 if path.is_dir() else 0o600)
        for path in filter(Path.is_file, partial.iterdir()):
            with open(path, "rb+") as file:  # After a power cut, a renamed file could otherwise hold zeros.
                os.fsync(file.fileno())
        partial.rename(place)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise TooLarge(f"The disk of the cache {place.parent} is full. {_REMEDY}") from error
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _remove(place: Path) -> bool:
    try:
        with _lock(place).acquire(blocking=False):
            doomed = place.with_name(place.name.removesuffix(".partial") + ".partial")
            if doomed != place:  # Renamed first, so that a kill cannot leave half an entry that looks whole.
                shutil.rmtree(doomed, ignore_errors=True)
                place.rename(doomed)
            shutil.rmtree(doomed)
    except OSError:  # Held by another run, or gone already.
        return False
    return True
