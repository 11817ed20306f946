"""The training loop. It yields its state after every step, and the caller decides what to save."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from qpnet import scores
from qpnet.errors import require
from qpnet.network.head import initial_head
from qpnet.network.weights import Weights, balanced
from qpnet.progress import progress
from qpnet.training.augment import draw_changes
from qpnet.training.bound import check_theorem
from qpnet.training.calibration import fit_temperature, log_loss
from qpnet.training.encoder import backbone_for, padded
from qpnet.training.inputs import Batch, Inputs, batches
from qpnet.training.job import Job
from qpnet.training.last_layer import tune_last_layer
from qpnet.training.projection import choose, most_telling, nearest_own, patches_of
from qpnet.training.recipes import Epoch
from qpnet.training.sampling import Sampler, by_class, sample
from qpnet.training.step import Program, State, compiled_step
from qpnet.training.survey import head_of, survey

REFRESHED_SOURCES = 8  # In each step that trains the backbone.
START_IMAGES = 1024  # Searched for the prototypes' first places.
TUNING_IMAGES = 4096
HEAD_RATE_WITH_BACKBONE = 0.1  # The added layers are already trained when fine-tuning starts.
Record = dict[str, Any]  # One epoch's line of the history.


class Progress(NamedTuple):
    """All that a resumed run needs. The arrays are valid only until the loop is asked for the next one."""

    state: State
    epoch: int  # An index into the job's epochs; their number when training is over.
    step: int  # 0 between epochs.
    history: list[Record]


def best(history: list[Record]) -> Record:
    """The epoch whose model has the least validation loss. Accuracy on a few dozen images is too coarse for that."""
    models = [record for record in history if record["model"]]
    return min(models, key=lambda record: record["validation_loss"])


def start(job: Job) -> Progress:
    maps = job.inputs.maps_at(sample(job.train, job.dataset.labels, 64, job.seed))
    weights = initial_head(job.architecture, maps, job.variant.other_weight, job.seed)
    return Progress(State(weights, None, {}, np.zeros(3, np.float32)), 0, 0, [])


def program_of(job: Job, epoch: Epoch) -> Program:
    architecture, backbone = job.architecture, None
    if epoch.stage == "backbone":
        backbone = backbone_for(
            architecture.backbone, architecture.stride, job.devices, fixed_stem=not job.recipe.literal
        )
    parts = job.parts(epoch)
    joined = parts == len(job.devices.members) == 1
    return Program(
        architecture, epoch.prototypes, backbone, job.recipe.optimizer, parts, not job.recipe.literal, joined
    )


def train(job: Job, resumed: Progress) -> Iterator[Progress]:
    state, number, first_step, history = resumed
    while number < len(job.epochs):
        epoch = job.epochs[number]
        state = ready(job, epoch, state, fresh=epoch.index == first_step == 0)
        for step, state in enumerate(steps(job, number, state, first_step), first_step + 1):  # noqa: B020
            if step < epoch.steps:
                yield Progress(state, number, step, history)
        state, record = _finish_epoch(job, number, jax.device_get(state))
        history, first_step = [*history, record], 0
        number += epoch.count - epoch.index if exhausted(history, job.recipe.patience) else 1
        yield Progress(state, number, 0, history)


def exhausted(history: list[Record], patience: int) -> bool:
    """Whether this stage has gone on too long without a better model of its own."""
    models = [record for record in history if record["model"] and record["stage"] == history[-1]["stage"]]
    return len(models) > patience and best(models)["epoch"] < models[-patience]["epoch"]


def ready(job: Job, epoch: Epoch, state: State, *, fresh: bool) -> State:
    """Puts the state on the devices. A stage starts its optimiser afresh; a checkpoint holds only its leaves."""
    program, weights = program_of(job, epoch), state.weights
    if program.backbone:
        weights = {"backbone": balanced(job.backbone)} | weights
    shapes, structure = jax.tree.flatten(jax.eval_shape(program.transform.init, program.trained(weights)))
    leaves = [np.zeros(leaf.shape, leaf.dtype) for leaf in shapes] if fresh else jax.tree.leaves(state.moments)
    # Copied, since the step overwrites its state in place and a CPU device may share memory with the host's arrays.
    state = jax.tree.map(np.array, state._replace(weights=weights, moments=jax.tree.unflatten(structure, leaves)))
    return job.devices.replicate(state)


def _requests(job: Job, number: int, first_step: int, sources: np.ndarray | None) -> Iterator[Batch]:
    """Each step's rows and random numbers. These are drawn on the host, so they do not depend on the devices."""
    epoch, labels, size, recipe = job.epochs[number], job.dataset.labels, job.batch_size, job.recipe
    sampler = Sampler([job.train] if recipe.literal else by_class(job.train, labels), job.seed)
    earlier = sum(before.steps for before in job.epochs[:number])
    channels = job.inputs.encoder.map_shape(job.architecture.image_size)[2]
    devices = len(job.devices.members)
    for step in range(earlier + first_step, earlier + epoch.steps):
        rng, rows = np.random.default_rng([job.seed, step]), sampler.rows(step, size)
        fed = ["images" if epoch.stage == "backbone" else "maps", *job.inputs.masks]
        request = dict.fromkeys(fed, job.step_rows(epoch, rows, rng)) | {"labels": labels[rows], "kin": job.kin[rows]}
        if recipe.dropout:
            request["dropout"] = (rng.random((size, channels), np.float32) >= recipe.dropout) / np.float32(
                1 - recipe.dropout
            )
        if epoch.stage == "backbone" and not recipe.literal:
            request["changes"] = draw_changes(rng, size)
        request = {name: padded(column, devices * job.parts(epoch)) for name, column in request.items()}
        request["real"] = np.float32(np.arange(len(request["labels"])) < size)
        if sources is not None:
            count = min(REFRESHED_SOURCES, len(sources))
            refreshed = padded(np.arange(step * count, (step + 1) * count, dtype=np.int32) % len(sources), devices)
            request |= {"refreshed": refreshed, "sources": sources[refreshed]}
        yield request


def steps(job: Job, number: int, state: State, first_step: int = 0) -> Iterator[State]:
    """The state after each step of one epoch."""
    epoch, recipe, inputs = job.epochs[number], job.recipe, job.step_inputs(job.epochs[number])
    program, step_once = program_of(job, epoch), compiled_step(job.devices.whole)
    feeds = inputs.masks | (
        dict.fromkeys(("images", "sources"), inputs.images) if program.backbone else {"maps": inputs.maps}
    )
    sources = np.array(state.anchors["rows"]) if program.backbone and epoch.prototypes == "anchored" else None
    head_rate = recipe.learning_rate * (HEAD_RATE_WITH_BACKBONE if program.backbone and recipe.frozen_epochs else 1)
    costs = job.variant.cluster, job.variant.separation, recipe.decay
    title = "Warm start" if epoch.stage == "warm" else f"Epoch {epoch_number(job, number)}"
    with progress(title, (epoch.steps - first_step) * job.batch_size) as advance:
        for step, batch in enumerate(
            batches(feeds, _requests(job, number, first_step, sources), job.devices), first_step
        ):
            rates = head_rate * epoch.rate(step), recipe.backbone_learning_rate * epoch.rate(step)
            state = step_once(program, state, batch, np.array([*rates, *costs], np.float32))
            if step + 1 == epoch.steps or (program.backbone and job.devices.on_cpu):
                jax.block_until_ready(state)  # Slow steps would queue up, and the bar and Ctrl-C would run far ahead.
            advance(job.batch_size)
            yield state


def epoch_number(job: Job, index: int) -> int:
    """As users see it: the warm start is epoch 0."""
    return index + (job.epochs[0].stage != "warm")


def check_finite(state: State) -> None:
    require(
        all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((state.totals, state.weights))),
        "The loss became NaN, so training stopped; the last good checkpoint is untouched. Train into a new --out "
        "with a lower --learning-rate or --backbone-learning-rate, or with --precision float32.",
    )


def anchored(job: Job, state: State, inputs: Inputs, rows: np.ndarray, positions: np.ndarray) -> State:
    """Makes the prototypes exactly the patches at these places."""
    vectors, windows = patches_of(job.architecture, state.weights, inputs, rows, positions)
    anchors = {"rows": rows, "positions": positions, "kin": job.kin[rows], "windows": windows}
    return state._replace(weights=state.weights | {"prototypes": vectors}, anchors=anchors)


def project(job: Job, state: State, inputs: Inputs, *, first: bool = False, rows: np.ndarray | None = None) -> State:
    """Moves each prototype onto its nearest training patch or, at `first`, one that the warm start finds telling."""
    labels, rows = job.dataset.labels, job.train if rows is None else rows
    if first:  # One image of each kin is enough to start on, and it leaves every class as many kin as prototypes.
        rows = rows[np.unique(job.kin[rows], return_index=True)[1]]
        rows = sample(rows, labels, START_IMAGES, job.seed, least=job.architecture.per_class)
    search = most_telling if first else nearest_own
    candidates = inputs.sweep(search, (job.architecture,), rows, head_of(state.weights), labels=labels[rows])
    return anchored(job, state, inputs, *choose(candidates, rows, labels, None if job.recipe.literal else job.kin))


def _tuned(job: Job, weights: Weights, inputs: Inputs) -> Weights:
    rows = sample(job.train, job.dataset.labels, TUNING_IMAGES, job.seed)
    similarities = survey(job.architecture, weights, inputs, rows).similarities
    last = tune_last_layer(weights["last"], similarities, job.dataset.labels[rows], job.architecture.owners)
    return weights | {"last": np.asarray(last)}


def validation_scores(logits: np.ndarray, labels: np.ndarray) -> Record:
    confusion, temperature = (
        scores.confusion_matrix(labels, logits.argmax(1), logits.shape[1]),
        fit_temperature(logits, labels),
    )
    return {
        "validation_loss": float(
            np.average(log_loss(logits / temperature, labels), weights=1 / np.bincount(labels)[labels])
        ),
        "validation_accuracy": float(scores.accuracy(confusion)),
        "validation_balanced_accuracy": float(scores.balanced_accuracy(confusion)),
        "validation_mcc": float(scores.mcc(confusion)),
        "temperature": temperature,
    }


def _finish_epoch(job: Job, number: int, state: State) -> tuple[State, Record]:
    """Moves the prototypes onto real patches where the plan says so, and scores the result on validation data."""
    check_finite(state)
    epoch, architecture, inputs = job.epochs[number], job.architecture, job.inputs_under(state.weights)
    rows = job.dataset.rows("validation")
    labels, (loss, right, seen) = job.dataset.labels[rows], state.totals.tolist()
    record: Record = {"epoch": epoch_number(job, number), "stage": epoch.stage, "prototypes": epoch.prototypes}
    record |= {"model": epoch.yields_model, "train_loss": loss / seen, "train_accuracy": right / seen}
    state = state._replace(totals=np.zeros(3, np.float32))
    if epoch.stage == "warm":
        return project(job, state, inputs, first=True), record
    if epoch.prototypes == "anchored":
        state = anchored(job, state, inputs, state.anchors["rows"], state.anchors["positions"])
    if epoch.projects:
        before, unprojected = survey(architecture, state.weights, inputs, rows), state.weights["prototypes"]
        state = project(job, state, inputs)
        after = survey(architecture, state.weights, inputs, rows).logits
        record["projection"] = {
            "accuracy_before": float(np.mean(before.logits.argmax(1) == labels)),
            "accuracy_after": float(np.mean(after.argmax(1) == labels)),
            "distinct": len(set(zip(state.anchors["rows"], state.anchors["positions"], strict=True))),
        }
        if not job.variant.other_weight:
            moves = np.sqrt(np.square(state.weights["prototypes"] - unprojected).sum((1, 2, 3)))
            record["projection"] |= check_theorem(
                before.distances, moves, architecture.owners, labels, before.logits, after
            )
    if epoch.yields_model and job.variant.tuned:
        state = state._replace(weights=_tuned(job, state.weights, inputs))
    logits = (
        after if epoch.projects and not job.variant.tuned else survey(architecture, state.weights, inputs, rows).logits
    )
    return state, record | validation_scores(logits, labels)
