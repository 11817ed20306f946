"""The devices that share the work. Weights are replicated on them, and batches are split between them."""

import functools
import pickle
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from qpnet.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Devices:
    members: tuple[Any, ...]
    precision: str  # Of the backbone.

    @classmethod
    def find(cls, precision: str = "auto", *, local: bool = False) -> "Devices":
        members = tuple(jax.local_devices() if local else jax.devices())
        native = "float32" if members[0].platform == "cpu" else "bfloat16"
        return cls(members, native if precision == "auto" else precision)

    @property
    def on_cpu(self) -> bool:
        return self.members[0].platform == "cpu"

    @property
    def single_cpu(self) -> bool:
        """Host arrays then need no placing, and several threads may launch work."""
        return self.on_cpu and len(self.members) == 1

    @property
    def hosts(self) -> int:
        return len({device.process_index for device in self.members})

    @property
    def batch(self) -> int:
        """Images in one inference call. It never varies, so an image's result does not depend on its company."""
        return len(self.members) * (32 if self.on_cpu else 128)

    @functools.cached_property
    def whole(self) -> NamedSharding:
        return NamedSharding(Mesh(np.array(self.members), ("batch",)), PartitionSpec())

    @functools.cached_property
    def split(self) -> NamedSharding:
        return NamedSharding(self.whole.mesh, PartitionSpec("batch"))

    def replicate(self, tree: Any) -> Any:
        def put(leaf: Any) -> jax.Array:
            if isinstance(leaf, jax.Array) and leaf.sharding == self.whole:
                return leaf
            leaf = np.asarray(leaf)
            return jax.make_array_from_callback(leaf.shape, self.whole, lambda _: leaf)

        return jax.tree.map(put, tree)

    def share(self, array: Any, rows: np.ndarray | None = None) -> jax.Array:
        """Splits `array[rows]` between the devices. Each host reads only what its own devices take."""
        if len(self.members) == 1:
            return jax.device_put(array if rows is None else array[rows], self.split)
        index = np.arange(len(array)) if rows is None else rows
        shape = (len(index), *array.shape[1:])
        return jax.make_array_from_callback(shape, self.split, lambda part: array[index[part[0]]])  # type: ignore[index]

    def has_room(self, size: int) -> bool:
        """Whether to keep an array on each device. A quarter of its memory leaves enough for the step."""
        return not self.on_cpu and size < (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0) / 4

    def anyone(self, flag: bool) -> bool:
        """Whether the flag is set on any host. All hosts have to ask together."""
        if self.hosts == 1:
            return flag
        from jax.experimental import multihost_utils

        return bool(multihost_utils.process_allgather(np.array(flag)).any())

    def on_first_host(self, action: Callable[[], T]) -> T:
        """Does something on the first host alone, and gives every host its result or its UserError."""
        if self.hosts == 1:
            return action()
        from jax.experimental.multihost_utils import broadcast_one_to_all as broadcast

        outcome: Any = None
        try:
            outcome = action() if jax.process_index() == 0 else None
        except UserError as error:
            outcome = error
        message = np.frombuffer(pickle.dumps(outcome), np.uint8)
        message = np.resize(message, int(broadcast(np.int32(len(message)))))
        outcome = pickle.loads(np.asarray(broadcast(message), np.uint8).tobytes())
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def describe(self, *, backbone: bool = True) -> str:
        hosts = f" on {self.hosts} hosts" if self.hosts > 1 else ""
        text = f"{len(self.members)} × {self.members[0].device_kind}{hosts}"
        text += f", backbone in {self.precision}" if backbone else ""
        if self.on_cpu and _gpu_present():
            text += (
                '. An NVIDIA GPU is present but JAX cannot use it: install the extra with pip install ".[cuda]", '
                "and check JAX_PLATFORMS and CUDA_VISIBLE_DEVICES"
            )
        return text


def _gpu_present() -> bool:
    return Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi") is not None


def gathered(function: Callable[..., Any], devices: Devices, static: int = 1) -> Callable[..., Any]:
    """Compiles a function whose first arguments are static so that every host can read its whole result."""
    return _gathered(function, devices.whole, static)


@functools.cache
def _gathered(function: Callable[..., Any], whole: NamedSharding, static: int) -> Callable[..., Any]:
    return jax.jit(function, static_argnums=range(static), out_shardings=whole)


def join_hosts(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Without a coordinator, JAX asks the cluster manager. With one it must not, or it would still probe for one."""
    if jax.distributed.is_initialized():
        return
    given: dict[str, Any] = {}
    if coordinator:
        given = {"cluster_detection_method": "deactivate", "coordinator_bind_address": coordinator}
    try:
        jax.distributed.initialize(coordinator, processes, process_id, **given)
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"The hosts could not be joined: {error} Check --coordinator, --processes and --process-id."
        ) from error
