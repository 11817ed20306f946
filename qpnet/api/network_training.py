"""Fits a network, saving as it goes so that a killed run can resume."""

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from qpnet.api.network_models import NetworkModel
from qpnet.api.session import Stopped, deferred_signals
from qpnet.api.training import Fitted, Fitter
from qpnet.data.dataset import Dataset
from qpnet.errors import require
from qpnet.explain.review import review
from qpnet.explain.values import picture_of
from qpnet.network.catalogue import VARIANTS
from qpnet.network.weights import fingerprint, load_backbone
from qpnet.progress import note
from qpnet.runs import networks
from qpnet.runs.files import read_json, write_json
from qpnet.runs.folder import RunFolder
from qpnet.runs.history import write_history
from qpnet.settings import Settings
from qpnet.training import loop
from qpnet.training.devices import Devices
from qpnet.training.job import Job, design, fewest_images, open_inputs
from qpnet.training.recipes import plan, resolve
from qpnet.training.shapes import try_shapes
from qpnet.training.trained import Network, prototypes_at, with_statistics
from qpnet.training.views import open_views

SAVE_SECONDS = 60.0  # Between saves within an epoch.
HOST_POLL_STEPS = 25  # Hosts agree on whether to save or stop this often, since agreeing makes them wait.


def network_fitter(dataset: Dataset, settings: Settings, devices: Devices) -> Fitter:
    """Checks all that can be checked before the run folder is made."""
    require(dataset.table is None, f"{dataset.origin} is a table, and a network needs images. Add --model rules.")
    classes, fewest = len(dataset.classes), fewest_images(dataset)
    recipe, variant = resolve(settings.recipe_name, settings, fewest), VARIANTS[settings.model]
    architecture = design(settings, recipe, variant, classes=classes, fewest=fewest, masked=settings.masks)
    if 0 < architecture.per_class < settings.prototypes:
        note(f"The smallest class has {fewest} training images, so each class gets {fewest} prototypes.")
    backbone = load_backbone(settings.backbone, recipe.stride, recipe.weights)

    def fit(folder: RunFolder) -> Fitted:
        searching = settings.prototype_shape == "auto" and variant.shape
        inputs = open_inputs(
            dataset, architecture, backbone, devices, settings if recipe.frozen_epochs or searching else None
        )
        epochs = plan(recipe, variant, len(dataset.rows("train")), settings.batch_size)
        job = Job(
            dataset,
            inputs,
            architecture,
            backbone,
            recipe,
            variant,
            epochs,
            settings.batch_size,
            settings.accumulate,
            settings.seed,
        )
        job = replace(job, views=open_views(job, settings))
        details = {"shapes": _shapes(job, folder)} if searching else {}
        if searching:
            job = replace(job, architecture=replace(architecture, shape=tuple(details["shapes"][0]["shape"])))
        fitted = fit_network(job, settings, folder, loop.start)
        return fitted._replace(details=fitted.details | details)

    # A stride-32 run that began without the coarse recipe has other shapes, so it must not resume under it.
    return Fitter({"weights": fingerprint(backbone)} | ({} if recipe.warm else {"recipe": "coarse"}), fit)


def _shapes(job: Job, folder: RunFolder) -> list[dict[str, Any]]:
    path = folder.path / "shapes.json"
    lines = job.devices.on_first_host(lambda: read_json(path) if path.exists() else None) or try_shapes(job)
    job.devices.on_first_host(lambda: write_json(path, lines))
    return lines


def fit_network(
    job: Job, settings: Settings, folder: RunFolder, start: Callable[[Job], loop.Progress], **fields: Any
) -> Fitted:
    """Trains to the end, and completes the model that did best on validation data. `fields` are set on it."""
    progress = job.devices.on_first_host(lambda: networks.load_progress(folder.path))
    if progress:
        note(f"Resuming {folder.path} at step {progress.step:,} of epoch {loop.epoch_number(job, progress.epoch)}.")
    history = _train(job, settings, folder, progress or start(job))
    chosen, dataset = loop.best(history), job.dataset
    network = job.devices.on_first_host(lambda: networks.load_network(folder.checkpoint(str(chosen["epoch"]))))
    inputs = job.inputs_under(network.weights) if chosen["stage"] == "backbone" else job.inputs
    pictures = [picture_of((dataset.refs or [])[p.row], settings.window) for p in network.prototypes]
    network = with_statistics(replace(network, pictures=pictures, **fields), dataset, inputs)
    model = NetworkModel(network, settings, dataset.synthetic)
    test, validation = (model.answers(network.survey(inputs, dataset.rows(split))) for split in ("test", "validation"))

    def look_over() -> Any:
        if not network.prototypes:
            return None
        found = review(network, dataset, inputs if job.devices.hosts == 1 else network.inputs_from(dataset, settings))
        model.network = replace(network, region=found.region)
        return found

    details = {"history": history, "chosen_epoch": chosen["epoch"], "devices": job.devices.describe()}
    return Fitted(model, test, validation, details, look_over)


def _train(job: Job, settings: Settings, folder: RunFolder, progress: loop.Progress) -> list[loop.Record]:
    devices, saved = job.devices, time.monotonic()
    with deferred_signals() as signals:
        for progress in loop.train(job, progress):  # noqa: B020
            if progress.step % (HOST_POLL_STEPS if devices.hosts > 1 else 1):
                continue
            stop = devices.anyone(bool(signals))
            if stop or progress.step == 0 or devices.anyone(time.monotonic() - saved > SAVE_SECONDS):
                state = jax.device_get(progress.state)
                loop.check_finite(state)
                devices.on_first_host(functools.partial(_save, job, settings, folder, progress._replace(state=state)))
                saved = time.monotonic()
            if stop:
                raise Stopped(signals[0] if signals else 0)
    devices.on_first_host(lambda: write_history(folder.path, progress.history))
    return progress.history


def _save(job: Job, settings: Settings, folder: RunFolder, progress: loop.Progress) -> None:
    """A model is kept before the state that counts on it, and older ones go only after, so a kill anywhere is safe."""
    ended = progress.history[-1] if progress.step == 0 else None
    if ended and ended["model"]:
        weights = {"backbone": job.backbone} | progress.state.weights
        prototypes = prototypes_at(job.dataset, progress.state.anchors)
        network = Network(
            settings.model,
            job.architecture,
            job.dataset.classes,
            weights,
            prototypes,
            ended["temperature"],
            settings.window,
            settings.precision,
        )
        networks.save_network(folder.checkpoints / f"epoch-{ended['epoch']}", network)
        write_json(folder.checkpoints / "best.json", loop.best(progress.history)["epoch"])
    networks.save_progress(folder.path, progress)
    if ended:
        folder.prune_checkpoints(settings.keep)
        write_history(folder.path, progress.history)
        note(_epoch_line(ended, loop.epoch_number(job, len(job.epochs) - 1)))


def _epoch_line(record: loop.Record, last: int) -> str:
    title = "Warm start" if record["stage"] == "warm" else f"Epoch {record['epoch']}/{last}"
    line = f"{title}: loss {record['train_loss']:.3f}"
    if "validation_accuracy" in record:
        line += f", validation accuracy {record['validation_accuracy']:.1%}"
    if projection := record.get("projection"):
        line += f" ({projection['accuracy_before']:.1%} before projection)"
    return line
