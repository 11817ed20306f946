"""Brings a data set's pixels, masks and maps to the devices, ahead of the step that needs them."""

import copy
import functools
import math
import operator
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qpnet.data import cache
from qpnet.data.settings import DataSettings
from qpnet.progress import note, progress
from qpnet.training.devices import Devices, gathered
from qpnet.training.encoder import CORES, MAP_TYPE, Encoder, padded

AHEAD = 3  # Batches read in advance.
MOST_STREAMS = 4  # Batches that a CPU works on at once.
CPU_GROUP = 4  # Images of a batch that a CPU takes at once: their latent maps stay in the core's cache.
Batch = dict[str, Any]


class Feed(NamedTuple):
    """Rows to a device array, in two halves. Only `read` runs in the background: devices and hosts have to launch
    their computations in one order, so `finish` stays on the caller's thread."""

    read: Callable[[np.ndarray], Any]
    finish: Callable[[Any], Array] = lambda array: array


_take = jax.jit(lambda array, rows: array[rows])


def _sent(array: np.ndarray, devices: Devices) -> Any:
    """A small array reaches a single device soonest as an argument of the call that needs it."""
    return array if len(devices.members) == 1 else devices.share(array)


def feed(array: Any, devices: Devices) -> Feed:
    """An array that fits stays on the devices, and only row numbers travel."""
    if devices.has_room(math.prod(array.shape) * array.dtype.itemsize):
        resident = devices.replicate(array[:])
        return Feed(lambda rows: _sent(rows.astype(np.int32), devices), lambda rows: _take(resident, rows))
    return Feed(array.__getitem__ if devices.single_cpu else lambda rows: devices.share(array, rows))


def prefetched(read: Callable[[Any], Any], items: Iterable[Any], threads: int = 1) -> Iterator[Any]:
    with ThreadPoolExecutor(threads, thread_name_prefix="prefetch") as pool:
        waiting: deque[Future[Any]] = deque()
        for item in items:
            waiting.append(pool.submit(read, item))
            if len(waiting) >= AHEAD + threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def batches(feeds: dict[str, Feed], requests: Iterable[Batch], devices: Devices) -> Iterator[Batch]:
    """In each request, a feed's name maps to the rows wanted from it. Any other array is sent as it is."""

    def read(request: Batch) -> Batch:
        return {name: feeds[name].read(v) if name in feeds else _sent(v, devices) for name, v in request.items()}

    for batch in prefetched(read, requests):
        yield {name: feeds[name].finish(value) if name in feeds else value for name, value in batch.items()}


@functools.cache
def _by_groups(function: Callable[..., Any], static: int) -> Callable[..., Any]:
    """The function, compiled for one CPU. It takes the number of real rows last, and skips the padding after them."""

    def run(*arguments: Any) -> Any:
        *fixed, batch, real = arguments
        groups = jax.tree.map(lambda column: column.reshape(-1, CPU_GROUP, *column.shape[1:]), batch)
        one = jax.jit(lambda index: function(*fixed, jax.tree.map(lambda column: column[index], groups)))

        def fill(index: Array, results: Any) -> Any:
            return jax.tree.map(lambda whole, part: whole.at[index].set(part), results, one(index))

        count = len(groups["maps"])
        empty = jax.tree.map(lambda part: jnp.zeros((count, *part.shape), part.dtype), jax.eval_shape(one, 0))
        results = jax.lax.fori_loop(0, -(-real // CPU_GROUP), fill, empty)
        return jax.tree.map(lambda whole: whole.reshape(count * CPU_GROUP, *whole.shape[2:]), results)

    return jax.jit(run, static_argnums=range(static))


class _Blanked:
    """Images with everything outside their masks set to black."""

    def __init__(self, pixels: np.ndarray, masks: np.ndarray) -> None:
        self.pixels, self.masks, self.shape, self.dtype = pixels, masks, pixels.shape, pixels.dtype

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.pixels[rows] * self.masks[rows][..., None]


class Inputs:
    """Images as a network reads them. Their maps are computed on demand, unless `cached` has stored them."""

    def __init__(self, pixels: np.ndarray, masks: np.ndarray | None, encoder: Encoder) -> None:
        self.devices, self.encoder = encoder.devices, encoder
        self.pixels: Any = pixels if masks is None else _Blanked(pixels, masks)
        self.masks = {} if masks is None else {"masks": feed(masks, self.devices)}
        self._pixel_feed: list[Feed] = []  # Shared by copies, and filled at first use: cached maps never need it.
        self._stored: Feed | None = None

    @property
    def images(self) -> Feed:
        if not self._pixel_feed:
            self._pixel_feed.append(feed(self.pixels, self.devices))
        return self._pixel_feed[0]

    @property
    def maps(self) -> Feed:
        if self._stored:
            return self._stored
        if self.devices.single_cpu:
            return Feed(lambda rows: rows, self._encode_distinct)
        images = self.images
        return Feed(images.read, lambda read: self.encoder(images.finish(read)))

    def _encode_distinct(self, rows: np.ndarray) -> Array:
        """Padding repeats a row, and on a CPU that would cost as much as another image."""
        distinct, places = np.unique(rows, return_inverse=True)
        return self.encoder(self.pixels[distinct])[places]

    def through(self, encoder: Encoder) -> "Inputs":
        """The same images under another backbone."""
        other = copy.copy(self)
        other.encoder, other._stored = encoder, None
        return other

    def cached(self, pixels_key: str, settings: DataSettings, *, compute: bool = True) -> "Inputs":
        """Runs the backbone once over all the images, unless an earlier job has. Without `compute`, only reuses."""
        key = f"{pixels_key} {bool(self.masks)} {self.encoder.key}"
        count = self.pixels.shape[0]
        shape = (count, *self.encoder.map_shape(self.pixels.shape[1]))

        if not compute and not cache.holds_array("maps", key, shape, MAP_TYPE, settings):
            return self

        def fill(maps: np.ndarray) -> None:
            done = 0
            with progress("Backbone maps", count) as advance:
                for part in self.stream(_maps_of, (), np.arange(count)):
                    maps[done : done + len(part)] = part
                    done += len(part)
                    advance(len(part))

        try:
            maps = self._store(key, shape, fill, settings)
        except cache.TooLarge as error:
            note(f"The backbone's maps will be recomputed in each epoch, which is slower. {error}")
            return self
        other = copy.copy(self)
        other._stored = feed(maps, self.devices)
        return other

    def _store(
        self, key: str, shape: tuple[int, ...], fill: Callable[[np.ndarray], None], settings: DataSettings
    ) -> np.ndarray:
        if self.devices.hosts == 1:
            return cache.cached_array("maps", key, shape, MAP_TYPE, fill, settings)
        # Hosts compute the maps together, so none may skip the work or wait for another's lock on a shared disk.
        try:
            cache.make_room(math.prod(shape) * np.dtype(MAP_TYPE).itemsize, settings)
            full = False
        except cache.TooLarge:
            full = True
        if self.devices.anyone(full):
            raise cache.TooLarge("A host has no room for them in its cache.")
        with tempfile.TemporaryFile(dir=cache.folder(settings.cache_dir)) as file:
            maps = np.memmap(file, MAP_TYPE, "w+", shape=shape)
        fill(maps)
        return maps

    def stream(
        self,
        function: Callable[..., Any],
        static: tuple[Any, ...],
        rows: np.ndarray,
        weights: Any = None,
        **columns: np.ndarray,
    ) -> Iterator[Any]:
        """Yields `function(*static, weights, batch)` on the host for each batch of rows, without the padding.

        A batch holds "maps", any "masks", and its part of `columns`, which have one entry for each of `rows`.
        """
        size, feeds = self.devices.batch, {"maps": self.maps, **self.masks}
        weights = self.devices.replicate(weights)
        whole = {name: padded(column, size) for name, column in (dict.fromkeys(feeds, rows) | columns).items()}
        starts = range(0, len(rows), size)
        requests = ({name: column[start : start + size] for name, column in whole.items()} for start in starts)
        if self.devices.single_cpu:

            def compute(item: tuple[int, Batch]) -> Any:
                start, request = item
                batch = {
                    name: feeds[name].finish(feeds[name].read(v)) if name in feeds else v for name, v in request.items()
                }
                return jax.device_get(grouped(*static, weights, batch, min(len(rows) - start, size)))

            grouped = _by_groups(function, len(static))
            results = prefetched(compute, zip(starts, requests, strict=True), min(CORES, MOST_STREAMS))
        else:
            compiled = gathered(function, self.devices, len(static))
            launched = (compiled(*static, weights, batch) for batch in batches(feeds, requests, self.devices))
            results = prefetched(jax.device_get, launched)
        for start, result in zip(starts, results, strict=True):
            yield jax.tree.map(operator.itemgetter(slice(len(rows) - start)), result)

    def sweep(
        self,
        function: Callable[..., Any],
        static: tuple[Any, ...],
        rows: np.ndarray,
        weights: Any = None,
        **columns: np.ndarray,
    ) -> Any:
        """All of `stream`, joined."""
        return jax.tree.map(
            lambda *parts: np.concatenate(parts), *self.stream(function, static, rows, weights, **columns)
        )

    def maps_at(self, rows: np.ndarray) -> np.ndarray:
        return self.sweep(_maps_of, (), rows)


def _maps_of(_: None, batch: Batch) -> Array:
    return batch["maps"]
