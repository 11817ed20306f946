"""`benchmark`: the throughput of each stage on this hardware."""

import contextlib
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qpnet.api.models import PathLike, load
from qpnet.api.session import explained_failures
from qpnet.api.stages import NetworkStages, Stage
from qpnet.api.training import start_devices
from qpnet.data.inputs import inputs
from qpnet.data.phantom import write_phantoms
from qpnet.errors import require
from qpnet.evo.stages import rule_stages
from qpnet.progress import note
from qpnet.settings import Settings
from qpnet.training.devices import Devices

RUN_IMAGES, RUN_ROWS = 32, 100_000  # For each class of phantom; for a model of a table.


def timed(call: Callable[[], Any], seconds: float, least: int = 3) -> tuple[float, float]:
    """The first call's time, which includes compiling, and the median of the later ones."""
    times: list[float] = []
    while len(times) <= least or sum(times[1:]) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times[0], statistics.median(times[1:])


def peak_flops(devices: Devices, seconds: float) -> float:
    """The rate of a large matrix product in the backbone's number type, over all the devices."""
    side = 1536 if devices.on_cpu else 8192
    matrix = np.random.default_rng(0).standard_normal((side, side), np.float32).astype(jnp.dtype(devices.precision))
    left, right = devices.share(np.tile(matrix, (len(devices.members), 1))), devices.replicate(matrix)
    product = jax.jit(jnp.matmul)
    return 2.0 * len(left) * side**2 / timed(lambda: product(left, right).block_until_ready(), seconds / 2)[1]


def benchmark(
    run: PathLike | None = None,
    *,
    stages: Sequence[str] = (),
    seconds: float = 1.0,
    trace: PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Times every stage on generated data and untrained weights or, given a `run`, that run's own model.

    `stages` keeps those whose names hold one of its words. The options are those of `Settings`.
    """
    settings = Settings.of(options)
    devices = start_devices(settings)
    with tempfile.TemporaryDirectory() as scratch, explained_failures():
        if run is None:
            makers = NetworkStages(settings, devices, Path(scratch)).all()
            makers |= {name: functools.partial(Stage, *stage, _unit(name)) for name, stage in rule_stages().items()}
        else:
            makers = _run_stages(run, Path(scratch))
        chosen = {name: make for name, make in makers.items() if not stages or any(word in name for word in stages)}
        require(chosen, f"--stages matches none of: {'; '.join(makers)}.")
        peak, lines, calls = peak_flops(devices, seconds), [], []
        for name, make in chosen.items():
            note(f"Timing: {name}")
            stage = make()
            first, median = timed(stage.call, seconds)
            share = stage.flops and stage.flops * stage.items / median / peak
            lines.append(
                {
                    "name": name,
                    "per_second": stage.items / median,
                    "unit": stage.unit,
                    "first_call_seconds": first,
                    "share_of_peak": share,
                }
            )
            calls.append(stage.call)
        if trace:
            with jax.profiler.trace(str(trace), create_perfetto_trace=True):
                for line, call in zip(lines, calls, strict=True):
                    with jax.profiler.TraceAnnotation(str(line["name"])):
                        call()
    rates: dict[Any, Any] = {line["name"]: line["per_second"] for line in lines}
    limit = None
    with contextlib.suppress(KeyError):
        limit = "input" if rates["input pipeline"] < rates["training step, finetune"] * 1.1 else "compute"
    return {"device": devices.describe(), "peak_gflops": peak / 1e9, "limit": limit, "stages": lines}


def _unit(stage: str) -> str:
    return "searches" if "search" in stage else "images"


def _run_stages(run: PathLike, scratch: Path) -> dict[str, Callable[[], Stage]]:
    model: Any = load(run)
    if model.settings.model == "rules" and model.measurer.kind == "table":
        import pandas as pd

        rng = np.random.default_rng(0)
        columns = {name: rng.uniform(low, high, RUN_ROWS) for name, (low, high) in model.ranges["numbers"].items()}
        columns |= {name: rng.choice(values or [""], RUN_ROWS) for name, values in model.ranges["categories"].items()}
        items: Any = pd.DataFrame(columns)
    else:
        items = inputs([write_phantoms(scratch, RUN_IMAGES, model.settings.image_size, 0, masks=True)])
    unit = "images" if isinstance(items, list) else "rows"
    stages = {"prediction": lambda: Stage(lambda: model.answer(items), len(items), unit)}
    if model.settings.model != "blackbox":
        stages["explanation"] = lambda: Stage(lambda: model.explain(items[:1]), 1, unit)
    return stages
