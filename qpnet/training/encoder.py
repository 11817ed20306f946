"""Runs a fixed backbone. Cached and live maps both come from here, so they are rounded alike."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qpnet.network.backbones import Backbone
from qpnet.network.catalogue import BACKBONES
from qpnet.network.weights import Weights, fingerprint
from qpnet.training.devices import Devices

MAPS_VERSION = 2  # Part of the cache key: raise it when the same weights would give other maps.
MAP_TYPE = np.float16
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def backbone_for(name: str, stride: int, devices: Devices, *, fixed_stem: bool = False) -> Backbone:
    for_cpu = devices.on_cpu and devices.precision == "float32"
    return Backbone(name, stride, jnp.dtype(devices.precision), for_cpu, fixed_stem)


@functools.partial(jax.jit, static_argnums=0)
def _fold(backbone: Backbone, weights: Weights) -> Any:
    return backbone.apply({"params": weights}, jnp.zeros((1, 32, 32, 3)), mutable="folded")[1]


@functools.partial(jax.jit, static_argnums=0)
def _encode(backbone: Backbone, variables: Any, pixels: Array) -> Array:
    maps = jnp.asarray(backbone.apply(variables, pixels)).astype(jnp.float32)
    return jnp.minimum(maps, float(np.finfo(MAP_TYPE).max)).astype(MAP_TYPE)


@functools.cache
def _streams() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CORES, thread_name_prefix="backbone")


def padded(array: np.ndarray, multiple: int) -> np.ndarray:
    """Repeats the last item up to a whole number of batches."""
    return array[np.minimum(np.arange(-(-len(array) // multiple) * multiple), len(array) - 1)]


class Encoder:
    def __init__(self, name: str, stride: int, weights: Weights, devices: Devices) -> None:
        self.devices = devices
        self.backbone = backbone_for(name, stride, devices)
        self._weights = weights
        weights = devices.replicate(weights)
        self.variables = {"params": weights, **_fold(self.backbone, weights)}

    def __call__(self, pixels: Any) -> Any:
        """A batch of uint8 images [B, S, S, 1 or 3] to maps. A single CPU takes any number, on the host."""
        if not self.devices.single_cpu:
            return _encode(self.backbone, self.variables, pixels)
        # XLA spreads one small product over a CPU's cores poorly. A stream of single images for each core keeps all
        # busy, and each image's activations in that core's cache.
        images = np.broadcast_to(pixels, (*pixels.shape[:3], 3))[:, None]
        maps = _streams().map(lambda image: np.asarray(_encode(self.backbone, self.variables, image)), images)
        return np.concatenate(list(maps))

    @property
    def key(self) -> str:
        """Everything beside the pixels that the maps depend on."""
        backbone, device = self.backbone, self.devices.members[0].device_kind
        return str((MAPS_VERSION, fingerprint(self._weights), backbone.stride, self.devices.precision, device))

    def map_shape(self, image_size: int) -> tuple[int, int, int]:
        spec, stride = BACKBONES[self.backbone.architecture], self.backbone.stride
        return spec.cells(image_size, stride), spec.cells(image_size, stride), spec.channels(stride)
