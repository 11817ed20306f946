"""Each stage of a network's job as a call that can be timed. They run the product's own code on phantoms."""

import functools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from qpnet.data.loading import load
from qpnet.data.phantom import write_phantoms
from qpnet.explain.evidence import explain
from qpnet.explain.values import picture_of
from qpnet.network.architecture import Architecture
from qpnet.network.backbones import Backbone
from qpnet.network.catalogue import VARIANTS
from qpnet.network.distance import nearest
from qpnet.network.weights import Weights, random_backbone
from qpnet.settings import Settings
from qpnet.training import loop
from qpnet.training.devices import Devices
from qpnet.training.inputs import batches
from qpnet.training.job import Job, design, fewest_images, open_inputs
from qpnet.training.recipes import Epoch, resolve
from qpnet.training.trained import Network, prototypes_at, with_statistics


class Stage(NamedTuple):
    call: Callable[[], Any]  # Returns when the work is done.
    items: int
    unit: str = "images"
    flops: float | None = None  # For each item, as plain convolutions and matrix products would need them.


def backbone_flops(architecture: Architecture, weights: Weights) -> float:
    image = jax.ShapeDtypeStruct((1, architecture.image_size, architecture.image_size, 3), np.float32)
    program = jax.make_jaxpr(Backbone(architecture.backbone, architecture.stride).apply)({"params": weights}, image)
    convolutions = [each for each in program.eqns if each.primitive.name == "custom_vjp_call"]  # Each wraps one.
    return sum(2.0 * each.outvars[0].aval.size * math.prod(each.invars[1].aval.shape[:3]) for each in convolutions)  # type: ignore[attr-defined]


def distance_stage(devices: Devices, batch: int, prototypes: int = 30, depth: int = 512) -> Stage:
    rng = np.random.default_rng(0)
    latent = devices.share(rng.random((batch * len(devices.members), 14, 14, depth), np.float32))
    patches = devices.replicate(rng.random((prototypes, 3, 3, depth), np.float32))
    gradient = jax.jit(jax.grad(lambda *both: nearest(*both)[0].sum(), (0, 1)))
    flops = 2.0 * 12 * 12 * patches.size
    return Stage(lambda: jax.block_until_ready(gradient(latent, patches)), len(latent), flops=flops)


class NetworkStages:
    """Stages are made on demand, since each costs a compilation."""

    def __init__(self, settings: Settings, devices: Devices, scratch: Path, weights: Weights | None = None) -> None:
        self.weights = weights
        self.settings, self.devices = replace(settings, cache_dir=str(scratch / "cache")), devices
        self.images = write_phantoms(
            scratch / "images", devices.batch * (1 if devices.on_cpu else 3), settings.image_size, 0
        )

    @functools.cached_property
    def job(self) -> Job:
        settings, variant = self.settings, VARIANTS["quasi"]
        dataset = load(str(self.images), settings, size=settings.image_size, seed=0)
        recipe = resolve("finetune", settings, fewest := fewest_images(dataset))
        architecture = design(settings, recipe, variant, classes=len(dataset.classes), fewest=fewest, masked=False)
        backbone = self.weights or random_backbone(settings.backbone, recipe.stride)
        inputs = open_inputs(dataset, architecture, backbone, self.devices, settings)
        return Job(
            dataset, inputs, architecture, backbone, recipe, variant, [], settings.batch_size, settings.accumulate, 0
        )

    @functools.cached_property
    def state(self) -> loop.State:
        return loop.project(self.job, loop.start(self.job).state, self.job.inputs, first=True)

    @functools.cached_property
    def network(self) -> Network:
        job, prototypes = self.job, prototypes_at(self.job.dataset, self.state.anchors)
        pictures = [picture_of((job.dataset.refs or [])[prototype.row], None) for prototype in prototypes]
        weights = self.state.weights | {"backbone": job.backbone}
        network = Network(
            "quasi",
            job.architecture,
            job.dataset.classes,
            weights,
            prototypes,
            1.0,
            None,
            self.settings.precision,
            pictures=pictures,
        )
        return with_statistics(network, job.dataset, job.inputs)

    @functools.cached_property
    def flops(self) -> tuple[float, float, float]:
        """Of one image's way through the backbone, the added layers and the distance layer."""
        job, architecture = self.job, self.job.architecture
        added = sum(layer["kernel"].size for layer in self.state.weights["added"].values())
        cells = (architecture.cells - architecture.kernel + 1) ** 2
        distance = 2.0 * math.prod(architecture.grid) * self.state.weights["prototypes"].size
        return backbone_flops(architecture, job.backbone), 2.0 * cells * added, distance

    @property
    def rows(self) -> np.ndarray:
        """Whole batches, so that no padding is timed."""
        return np.resize(np.arange(len(self.job.dataset)), self.devices.batch * (1 if self.devices.on_cpu else 32))

    def all(self) -> dict[str, Callable[[], Stage]]:
        return {
            "reading files": self.reading,
            "input pipeline": self.pipeline,
            "backbone": self.backbone,
            "training step, frozen": lambda: self.training("frozen"),
            "training step, finetune": lambda: self.training("backbone"),
            "distance layer with gradient": lambda: distance_stage(self.devices, self.settings.batch_size),
            "projection": self.projection,
            "evaluation": self.evaluation,
            "explanation": lambda: Stage(lambda: explain(self.network, (self.job.dataset.refs or [])[0]), 1),
        }

    def reading(self) -> Stage:
        refs, network = self.job.dataset.refs or [], self.network
        return Stage(lambda: deque(network.read(refs), 0), len(refs))

    def pipeline(self) -> Stage:
        requests = [{"images": rows} for rows in self.rows.reshape(-1, self.devices.batch)] * 8
        feeds = {"images": self.job.inputs.images}
        return Stage(lambda: jax.block_until_ready(list(batches(feeds, requests, self.devices))), 8 * len(self.rows))

    def backbone(self) -> Stage:
        feeds = {"maps": self.job.inputs.through(self.job.inputs.encoder).maps}
        requests = [{"maps": rows} for rows in self.rows.reshape(-1, self.devices.batch)]
        return Stage(
            lambda: jax.block_until_ready(list(batches(feeds, requests, self.devices))),
            len(self.rows),
            flops=self.flops[0],
        )

    def training(self, stage: Any) -> Stage:
        steps = (20 if stage == "frozen" else 1) if self.devices.on_cpu else 50
        job = replace(self.job, epochs=[Epoch(stage, "anchored", steps, 0, 1)])
        state = loop.ready(job, job.epochs[0], self.state, fresh=True)

        def call() -> None:
            nonlocal state
            state = jax.block_until_ready(deque(loop.steps(job, 0, state), 1)[0])

        backbone, added, distance = self.flops
        flops = 2 * added + distance if stage == "frozen" else 3 * (backbone + added) + distance
        return Stage(call, steps * job.batch_size, flops=flops)

    def projection(self) -> Stage:
        job, rows = self.job, np.resize(self.job.train, 8 * len(self.rows))
        return Stage(
            lambda: loop.project(job, self.state, job.inputs, rows=rows),
            len(rows),
            flops=self.flops[1] + self.flops[2] / 3,
        )

    def evaluation(self) -> Stage:
        live, rows = self.job.inputs.through(self.job.inputs.encoder), self.rows
        return Stage(lambda: self.network.survey(live, rows), len(rows), flops=sum(self.flops))
