"""`--prototype-shape auto`: a short trial of each h×w on validation data, all from one warm start."""

import itertools
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np

from qpnet.progress import note
from qpnet.training import loop
from qpnet.training.job import Job
from qpnet.training.recipes import FROZEN, LARGEST_SIDE, Epoch, plan

SIDES = range(1, LARGEST_SIDE + 1)
TRIAL_STEPS = 100


def try_shapes(job: Job) -> list[dict[str, Any]]:
    """A line for each shape, the best first. As in the paper, neither 1×1 nor the whole map is a candidate."""
    side = job.architecture.cells - job.architecture.kernel + 1
    shapes = [s for s in itertools.product(SIDES, SIDES) if max(s) <= side and s not in ((1, 1), (side, side))]
    warm_epoch = plan(FROZEN, job.variant, len(job.train), job.batch_size)[0]
    job = replace(job, architecture=replace(job.architecture, scaled=True), recipe=FROZEN, epochs=[warm_epoch])
    warm = deque(loop.train(job, loop.start(job)), 1)[0].state
    lines = []
    for shape in shapes or [job.architecture.shape]:
        epoch = Epoch("frozen", "anchored", TRIAL_STEPS, 0, 1, yields_model=True)
        trial = replace(job, architecture=replace(job.architecture, shape=shape), epochs=[epoch])
        state = loop.project(trial, warm, trial.inputs, first=True)
        (record,) = deque(loop.train(trial, loop.Progress(state, 0, 0, [])), 1)[0].history
        lines.append({"shape": list(shape)} | {key: record[key] for key in ("validation_accuracy", "validation_loss")})
        note(f"Shape {shape[0]}x{shape[1]}: validation accuracy {record['validation_accuracy']:.1%}")
    # The loss separates close shapes with far less noise than accuracy does. Ties go to the smaller patch.
    return sorted(lines, key=lambda line: (round(line["validation_loss"], 3), np.prod(line["shape"])))
