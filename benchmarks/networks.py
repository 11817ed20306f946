"""qpnet's networks beside the PyTorch peer: the same weights, the same work, and a check that the answers agree."""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from PIL import Image

from benchmarks import peer
from benchmarks.peer import DEVICE, Form
from qpnet.api.stages import NetworkStages, Stage
from qpnet.api.throughput import timed
from qpnet.explain.evidence import explain
from qpnet.network.distance import nearest
from qpnet.network.weights import from_timm
from qpnet.settings import Settings
from qpnet.training import loop
from qpnet.training.devices import Devices
from qpnet.training.projection import nearest_own

Row = dict[str, Any]
Theirs = Callable[[Form], tuple[Callable[[], Any], int]]  # A form's call, and how many images it goes through.
ON_GPU = DEVICE.type == "cuda"
PEER_BATCH = 128 if ON_GPU else 8  # The fastest for the peer of 4 to 32 on a CPU; on a GPU, the same as ours.
REPEATS = 32 if ON_GPU else 2
SECONDS, ROUNDS = 0.3, 3


def race(work: str, ours: Stage, theirs: Theirs, note: str, *, compiled: bool) -> Iterator[Row]:
    """The contenders take turns, so that a change in the machine's speed reaches them all. Tuned is the peer's best."""
    contenders = {"ours": (ours.call, ours.items)} | {form.name: theirs(form) for form in peer.forms(compiled)}
    rounds = [{name: timed(call, SECONDS, 1) for name, (call, _) in contenders.items()} for _ in range(ROUNDS)]
    rates = {name: count / np.median([each[name][1] for each in rounds]) for name, (_, count) in contenders.items()}
    tuned = max(set(rates) - {"ours"}, key=rates.__getitem__)
    for title, name in ("plain", "plain"), (f"tuned ({tuned})", tuned):
        firsts = f"first call {rounds[0]['ours'][0]:.1f} s, theirs {rounds[0][name][0]:.1f} s"
        row = {"work": work, "ours": rates["ours"], "peer": title, "theirs": rates[name], "unit": "images/s"}
        yield row | {"ratio": rates["ours"] / rates[name], "note": f"{note}; {firsts}"}


def agreement(what: str, ours: Any, theirs: torch.Tensor, tolerance: float) -> str:
    reference = theirs.detach().float().cpu().numpy()
    error = np.linalg.norm(np.asarray(ours, np.float32) - reference) / np.linalg.norm(reference)
    if not error < tolerance:
        raise AssertionError(f"The {what} differ from the peer's by {error:.1e}, so the timings would mean nothing.")
    return f"{what} agree to {error:.0e}"


def repeated(
    function: Callable[[], Any], images: int, times: int = REPEATS, *, gradients: bool = False
) -> tuple[Callable[[], None], int]:
    def call() -> None:
        with torch.set_grad_enabled(gradients):
            for _ in range(times):
                torch.compiler.cudagraph_mark_step_begin()
                function()
        peer.wait()

    return call, images * times


class Match:
    """Both sides for one backbone."""

    def __init__(self, backbone: str, batch_size: int, scratch: Path, compiled: bool) -> None:
        self.name, self.devices, self.compiled = backbone, Devices.find(), compiled
        self.tolerance = 2e-3 if self.devices.precision == "float32" else 1e-1  # Maps are rounded to 16 bits.
        model = peer.seeded_model(backbone)
        tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
        weights = from_timm(backbone, 16, set(tensors), tensors.__getitem__)
        self.ours = NetworkStages(Settings(backbone=backbone, batch_size=batch_size), self.devices, scratch, weights)
        self.job, self.backbone = self.ours.job, peer.Backbone(model, 16).to(DEVICE)
        self.rows = np.resize(np.arange(0, len(self.job.dataset), 3), PEER_BATCH)
        self.pixels = peer.channels_first(self.job.dataset.pixels[self.rows])

    @functools.cached_property
    def theirs(self) -> peer.Network:
        return peer.Network(self.backbone, self.job.architecture, self.ours.state.weights).to(DEVICE)

    def forward(self) -> Iterator[Row]:
        def theirs(form: Form) -> Any:
            function = form.function(form.module(self.backbone))
            return repeated(lambda: function(self.pixels, form), PEER_BATCH)

        maps = self.backbone(self.pixels[:8], Form("plain")).permute(0, 2, 3, 1)
        note = agreement("maps", self.job.inputs.maps_at(self.rows[:8]), maps, self.tolerance)
        yield from race(f"backbone forward, {self.name}", self.ours.backbone(), theirs, note, compiled=self.compiled)

    def evaluation(self) -> Iterator[Row]:
        def theirs(form: Form) -> Any:
            function = form.function(form.module(self.theirs))
            return repeated(lambda: function(self.pixels, form)[0].to("cpu", non_blocking=True), PEER_BATCH)

        yield from race(
            f"evaluation, {self.name}", self.ours.evaluation(), theirs, self._same_distances(), compiled=self.compiled
        )

    def _same_distances(self) -> str:
        ours = self.ours.network.survey(self.job.inputs, self.rows).distances
        return agreement("distances", ours, self.theirs(self.pixels, Form("plain"))[1], self.tolerance)

    def fine_tuning(self) -> Iterator[Row]:
        """Both augment on the device, recompute 8 prototypes' sources, clip the gradient and train all but the stem."""
        job, anchors, size = self.job, self.ours.state.anchors, self.job.batch_size
        rows, count = np.resize(job.train, size), loop.REFRESHED_SOURCES
        pixels, sources = (peer.channels_first(job.dataset.pixels[each]) for each in (rows, anchors["rows"][:count]))
        labels, windows = (
            torch.tensor(job.dataset.labels[rows]).long().to(DEVICE),
            peer.channels_first(anchors["windows"]),
        )
        (height, width), corners = (
            job.architecture.window,
            [divmod(int(p), job.architecture.grid[1]) for p in anchors["positions"][:count]],
        )

        def theirs(form: Form) -> Any:
            network = form.module(self.theirs)
            trained = [weight for weight in network.parameters() if weight.requires_grad]
            optimizer = torch.optim.Adam(trained, 1e-5, fused=form.channels_last or None)

            @functools.partial(form.function, inference=False)
            def loss() -> torch.Tensor:
                maps = network.backbone(torch.cat([sources.float(), peer.augmented(pixels)]), form)
                fresh = torch.stack([maps[n, :, y : y + height, x : x + width] for n, (y, x) in enumerate(corners)])
                return network.loss(
                    maps[count:], labels, torch.cat([fresh.float(), windows[count:]]), job.recipe.dropout
                )

            def step() -> None:
                optimizer.zero_grad()
                loss().backward()
                torch.nn.utils.clip_grad_norm_(trained, 5.0)
                optimizer.step()

            return repeated(step, size, 50 if ON_GPU else 1, gradients=True)

        work = f"fine-tuning step, {self.name}, batch {size}"
        yield from race(work, self.ours.training("backbone"), theirs, self._same_distances(), compiled=self.compiled)

    def projection(self, classes: int) -> Iterator[Row]:
        """Each prototype's nearest patch among its own class's images, from maps that are already computed."""
        job, rng, size = self.job, np.random.default_rng(0), max(PEER_BATCH, 32)
        architecture, rows = (
            replace(job.architecture, classes=classes),
            np.resize(np.arange(len(job.dataset)), size * 4 * (REPEATS if classes == 3 else REPEATS // 2)),
        )
        weights, labels = dict(self.ours.state.weights), rng.integers(classes, size=len(rows), dtype=np.int32)
        weights["prototypes"] = weights["prototypes"][np.arange(len(architecture.owners)) % len(weights["prototypes"])]
        maps = peer.channels_first(job.inputs.maps_at(rows[:size]))
        own = torch.tensor(labels[:size, None] == architecture.owners).to(DEVICE)

        def ours() -> Any:
            return job.inputs.sweep(nearest_own, (architecture,), rows, weights, labels=labels)

        def best_of_batch(network: peer.Network) -> Any:
            return peer.min_distances(network.latent(maps), network.prototypes)[0].masked_fill(~own, torch.inf).min(0)

        def theirs(form: Form) -> Any:
            network = form.module(peer.Network(self.backbone, architecture, weights))
            return repeated(
                form.function(functools.partial(best_of_batch, network)),
                size,
                4 * REPEATS if classes == 3 else REPEATS // 2,
            )

        found = best_of_batch(peer.Network(self.backbone, architecture, weights).to(DEVICE))[0]
        costs = ours().costs[:size]
        best = np.concatenate([costs[labels[:size] == label].min(0) for label in np.unique(labels[:size])])
        note = agreement("distances", best, found[found.isfinite()], 5e-2)
        yield from race(
            f"projection, {classes} classes",
            Stage(ours, len(rows)),
            theirs,
            note,
            compiled=self.compiled and classes == 3,
        )

    def explanation(self) -> Iterator[Row]:
        """One file to its logits and every prototype's box."""
        ref, network = self.job.dataset.refs[0], self.ours.network

        def theirs(form: Form) -> Any:
            model = form.module(self.theirs)

            def one() -> Any:
                logits, distances, positions = model(read_plainly(ref.path)[None].to(DEVICE), form)
                return (
                    logits.tolist(),
                    peer.similarity(distances).tolist(),
                    network.architecture.boxes(positions.cpu().numpy()),
                )

            return repeated(one, 1, 1)

        stage = Stage(lambda: explain(network, ref), 1)
        yield from race("explanation of one image", stage, theirs, self._same_distances(), compiled=False)

    def reading(self) -> Iterator[Row]:
        """The peer is a DataLoader with a worker for each core, started beforehand."""
        paths = [ref.path for ref in self.job.dataset.refs]
        loader = torch.utils.data.DataLoader(
            paths,
            16,
            num_workers=len(os.sched_getaffinity(0)),
            collate_fn=_read_batch,
            persistent_workers=True,
            multiprocessing_context="spawn",
        )
        ours = next(self.ours.network.read(self.job.dataset.refs[:1])).pixels[0, ..., 0]
        note = agreement("pixels", ours, read_plainly(paths[0])[0], 0.1)
        yield next(
            race(
                "reading PNG files",
                self.ours.reading(),
                lambda _: (lambda: list(loader), len(paths)),
                note,
                compiled=False,
            )
        )


def read_plainly(path: str) -> torch.Tensor:
    return torch.tensor(
        np.array(Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR))
    ).permute(2, 0, 1)


def _read_batch(paths: list[str]) -> torch.Tensor:
    return torch.stack([read_plainly(path) for path in paths])


def distance_layer(classes: int, compiled: bool) -> Iterator[Row]:
    """3×3 prototypes of depth 512 on 14×14 maps, 10 for each class, with the gradient for both."""
    rng, batch = np.random.default_rng(0), 128 if ON_GPU else 16
    arrays = rng.random((batch, 14, 14, 512), np.float32), rng.random((10 * classes, 3, 3, 512), np.float32)
    gradient = jax.jit(jax.value_and_grad(lambda *both: nearest(*both)[0].sum(), (0, 1)))
    placed, times = jax.device_put(arrays), REPEATS if classes == 3 else REPEATS // 2

    def theirs(form: Form) -> Any:
        layout = torch.channels_last if form.channels_last else torch.contiguous_format
        both = [peer.channels_first(array).contiguous(memory_format=layout).requires_grad_() for array in arrays]
        total = form.function(lambda: peer.min_distances(*both)[0].sum(), inference=False)
        return repeated(lambda: torch.autograd.grad(total(), both), batch, times, gradients=True)

    note = agreement("distances", nearest(*placed)[0], peer.min_distances(*map(peer.channels_first, arrays))[0], 1e-2)
    stage = Stage(lambda: jax.block_until_ready([gradient(*placed)[0] for _ in range(times)]), batch * times)
    yield from race(
        f"distance layer with gradient, {classes} classes", stage, theirs, note, compiled=compiled and classes == 3
    )


def works(batch_size: int, compiled: bool, scratch: Path) -> dict[str, Callable[[], Iterator[Row]]]:
    match = functools.cache(lambda name: Match(name, batch_size, scratch / name, compiled))
    return {
        "reading": lambda: match("resnet18").reading(),
        **{f"forward-{name}": lambda name=name: match(name).forward() for name in ("resnet18", "densenet121", "vgg16")},
        "finetune": lambda: match("resnet18").fine_tuning(),
        "evaluation": lambda: match("resnet18").evaluation(),
        "explanation": lambda: match("resnet18").explanation(),
        **{f"distance-{n}": functools.partial(distance_layer, n, compiled) for n in (3, 200)},
        **{f"projection-{n}": lambda n=n: match("resnet18").projection(n) for n in (3, 200)},
    }
