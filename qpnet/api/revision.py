"""`revise`: a new run in which the prototypes that an expert rejects are replaced."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qpnet.api.models import PathLike, load
from qpnet.api.network_models import NetworkModel
from qpnet.api.network_training import fit_network
from qpnet.api.training import Fitted, Fitter, Run, require_outside, run_job, start_devices
from qpnet.data.dataset import Dataset
from qpnet.data.record import restore
from qpnet.errors import require
from qpnet.explain.review import purity, searched_rows
from qpnet.network.catalogue import VARIANTS
from qpnet.network.weights import fingerprint
from qpnet.progress import note
from qpnet.runs.folder import RunFolder
from qpnet.scores import summary
from qpnet.training.job import Job, fewest_images, open_inputs
from qpnet.training.recipes import REFIT, guarded, refit_plan
from qpnet.training.revision import revised_start
from qpnet.training.trained import Network
from qpnet.training.views import open_views


def revise(run: PathLike, reject: str | Sequence[int | str], out: PathLike, *, cache_dir: str | None = None) -> Run:
    """`reject` lists prototypes by their numbers in the report; "impure" stands for all that fail ProtoPNet's test.

    The added layers are refitted briefly on the run's own split. The backbone stays as it is.
    """
    source, model = RunFolder.open(run), load(run)
    RunFolder(out).require_writable()
    require_outside(out, source.data["origin"])
    require(isinstance(model, NetworkModel), f"{run} holds rules, which have no prototypes to reject.")
    assert isinstance(model, NetworkModel)
    network = model.network
    network.require_prototypes("to reject")
    settings = replace(
        source.settings, cache_dir=cache_dir, distributed=False, coordinator=None, processes=None, process_id=None
    )
    words = [str(word).strip().lower() for word in (reject.split(",") if isinstance(reject, str) else reject)]
    numbers = {str(prototype.id): index for index, prototype in enumerate(network.prototypes)}
    unknown = [word for word in words if word not in (*numbers, "impure")]
    require(
        words and not unknown, f"--reject takes prototype numbers from 1 to {len(numbers)}, or impure; got {unknown}."
    )

    devices = start_devices(settings)
    dataset = restore(source.data, settings, size=settings.image_size)
    inputs = open_inputs(dataset, network.architecture, network.weights["backbone"], devices, settings)
    rejected = {numbers[word] for word in words if word != "impure"}
    if "impure" in words:
        rows = searched_rows(dataset)
        rejected |= set(np.flatnonzero(purity(network, dataset.labels[rows], network.survey(inputs, rows))[1]).tolist())
        require(rejected, f"No prototype of {run} is impure, so there is nothing to revise.")
    ids = [index + 1 for index in sorted(rejected)]
    note(f"Replacing prototypes {', '.join(map(str, ids))}.")
    banned = (
        *network.rejected,
        *((network.prototypes[i].row, network.prototypes[i].position) for i in sorted(rejected)),
    )
    epochs = refit_plan(len(dataset.rows("train")), settings.batch_size)
    job = Job(
        dataset,
        inputs,
        network.architecture,
        network.weights["backbone"],
        guarded(REFIT, fewest_images(dataset)),
        VARIANTS[network.model],
        epochs,
        settings.batch_size,
        1,
        settings.seed,
    )

    def fit(folder: RunFolder) -> Fitted:
        start = functools.partial(revised_start, network=replace(network, rejected=banned), rejected=sorted(rejected))
        fitted = fit_network(replace(job, views=open_views(job, settings)), settings, folder, start, rejected=banned)
        assert fitted.validation
        before = network.probabilities(network.survey(inputs, dataset.rows("validation")).logits)
        revision = {"rejected": ids, "before": _validation(dataset, network, before)}
        revision["after"] = _validation(dataset, network, fitted.validation.probabilities)
        return fitted._replace(details=fitted.details | {"revision": revision})

    return run_job(
        dataset, settings, devices, Fitter({"weights": fingerprint(network.weights), "rejected": ids}, fit), out
    )


def _validation(dataset: Dataset, network: Network, probabilities: np.ndarray) -> dict[str, Any]:
    scores = summary(
        dataset.labels[dataset.rows("validation")], probabilities.argmax(1), probabilities, network.classes
    )
    return {name: scores[name] for name in ("accuracy", "balanced_accuracy", "mcc")}
