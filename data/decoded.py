"""Decoding a list of images once, in parallel, into the cache."""

import hashlib
import json
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from qpnet.data import cache
from qpnet.data.images import DECODER_VERSION, Facts, ImageRef, Prepared, examine
from qpnet.data.settings import DataSettings
from qpnet.errors import UserError
from qpnet.progress import progress

# Pillow, zlib and hashlib release the interpreter lock, and threads need neither a fork, which is unsafe once JAX has
# started, nor a __main__ guard in the user's script.
MAX_THREADS = 8
PIXELS_AT_ONCE = 100_000_000
CHUNK = 16

Examined = tuple[Prepared, Facts, str] | UserError


class Decoded(NamedTuple):
    """The readable images, in order."""

    pixels: np.ndarray
    masks: np.ndarray | None
    facts: dict[str, np.ndarray]  # The fields of Facts, and digest, blank and has_mask.
    key: str
    unreadable: dict[int, str]  # By position among all the images: the file and the cause.


def decode_all(refs: Sequence[ImageRef], identity: str, settings: DataSettings, size: int) -> Decoded:
    masked = any(ref.mask for ref in refs)
    needed = len(refs) * size * size * (1 + masked)
    key = f"{DECODER_VERSION} {settings.window} {size} {identity} {_fingerprint(refs)}"
    with cache.entry("images", key, needed, lambda place: _fill(place, refs, settings, size), settings) as place:
        summary = json.loads((place / "summary.json").read_text())
        with np.load(place / "facts.npz") as stored:
            facts = dict(stored)
        shape = len(facts["digest"]), size, size
        pixels = np.memmap(place / "pixels", np.uint8, "r", shape=(*shape, summary["channels"]))
        masks = np.memmap(place / "masks", bool, "r", shape=shape) if masked else None
    unreadable = dict(summary["unreadable"])
    # A file can become readable without changing, when a decoder is installed or a network drive comes back.
    if mended := [row for row in unreadable if not isinstance(_attempt(refs[row], settings.window, size), UserError)]:
        return decode_all(refs, f"{identity} {mended}", settings, size)
    return Decoded(pixels, masks, facts, summary["key"], unreadable)


def unreadable_error(causes: Sequence[str], advice: str) -> UserError:
    lines = "".join(f"\n  {cause}" for cause in causes)
    return UserError(f"{len(causes):,} of the images cannot be read:{lines}\n{advice}")


def stamp(path: str) -> str:
    """Changes whenever the file does. The change time catches a copy that keeps the old size and date."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return path
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _fingerprint(refs: Sequence[ImageRef]) -> str:
    digest = hashlib.sha256()
    for ref in refs:
        file = stamp(ref.path) if ref.content is None else ref.path
        digest.update(f"{file} {ref.box} {ref.mask and stamp(ref.mask)}\n".encode(errors="surrogatepass"))
    return digest.hexdigest()


def _fill(place: Path, refs: Sequence[ImageRef], settings: DataSettings, size: int) -> None:
    """Appends to plain files: how many images can be read, and whether any has colour, is known only at the end."""
    masked = any(ref.mask for ref in refs)
    channels, rows, unreadable = 1, [], []
    content = hashlib.sha256(f"{DECODER_VERSION} {size}".encode())
    with open(place / "pixels", "wb+") as pixels, open(place / "masks", "wb") as masks:
        for position, result in enumerate(_examine_all(refs, settings.window, size)):
            if isinstance(result, UserError):
                unreadable.append((position, str(result)))
                continue
            (image, mask, _), facts, digest = result
            if image.shape[2] > channels:
                channels = 3
                cache.make_room(len(refs) * size * size * (3 + masked), settings)
                _widen(pixels, size * size)
            pixels.write((image if image.shape[2] == channels else image.repeat(3, axis=2)).tobytes())
            content.update(digest.encode())
            if masked:
                inside = (np.ones((size, size), bool) if mask is None else mask).tobytes()
                masks.write(inside)
                content.update(inside)
            rows.append((*facts, digest, image.min() == image.max(), mask is not None))
    if not rows:
        raise unreadable_error([cause for _, cause in unreadable], "That is all of them.")
    names = *Facts._fields, "digest", "blank", "has_mask"
    np.savez(place / "facts.npz", allow_pickle=False, **dict(zip(names, zip(*rows, strict=True), strict=True)))
    summary = {"channels": channels, "key": content.hexdigest()[:32], "unreadable": unreadable}
    (place / "summary.json").write_text(json.dumps(summary))


def _widen(file: BinaryIO, image_bytes: int) -> None:
    """Turns the gray images written so far into colour ones, last first so that none is overwritten unread."""
    end = file.tell()
    for start in reversed(range(0, end, image_bytes)):
        file.seek(start)
        gray = np.frombuffer(file.read(image_bytes), np.uint8)
        file.seek(3 * start)
        file.write(gray.repeat(3).tobytes())
    file.seek(3 * end)


def _examine_all(refs: Sequence[ImageRef], window: str | None, size: int) -> Iterator[Examined]:
    """In order, and only a few chunks ahead of the consumer, so that memory does not grow with the data."""
    attempt = partial(_attempt, window=window, size=size)
    threads = _threads(attempt(refs[0]))
    pending: deque[Future[list[Examined]]] = deque()
    with ThreadPoolExecutor(threads) as pool, progress("Reading", len(refs)) as advance:
        for start in range(0, len(refs), CHUNK):
            pending.append(pool.submit(list, map(attempt, refs[start : start + CHUNK])))
            while pending and (len(pending) > 2 * threads or start + CHUNK >= len(refs)):
                results = pending.popleft().result()
                advance(len(results))
                yield from results


def _threads(typical: Examined) -> int:
    """Each thread holds one full-size image, so large images get fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pixels = 1 if isinstance(typical, UserError) else typical[1].width * typical[1].height
    return min(cores, MAX_THREADS, max(PIXELS_AT_ONCE // pixels, 1))


def _attempt(ref: ImageRef, window: str | None, size: int) -> Examined:
    try:
        return examine(ref, window, size)
    except UserError as error:
        return UserError(str(error))  # The original's traceback would keep its pixels alive.
