"""`train`: data in, a run folder out."""

import itertools
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from qpnet.api.evaluation import scores_of
from qpnet.api.models import Answers, Model, PathLike, load
from qpnet.api.session import explained_failures, keep_compilations
from qpnet.assess.audit import audit
from qpnet.data import loading
from qpnet.data.dataset import Dataset
from qpnet.data.record import record
from qpnet.errors import require
from qpnet.progress import note
from qpnet.runs.files import remove, write_json
from qpnet.runs.folder import RunFolder
from qpnet.settings import DESCRIPTORS, Settings
from qpnet.training.devices import Devices, join_hosts


@dataclass(frozen=True)
class Run:
    """A finished run. Its scores can also be read as attributes or keys: `run.accuracy`, `run["mcc"]`."""

    path: Path
    scores: dict[str, Any]

    @property
    def report(self) -> Path:
        return RunFolder(self.path).report

    def load(self) -> Model:
        return load(self.path)

    def __getitem__(self, name: str) -> Any:
        return self.scores[name]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("scores", {}):
            raise AttributeError(name)
        return self.scores[name]

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<run {self.path}: accuracy {self.accuracy:.1%}, MCC {self.mcc:.3f} on {self.n:,} test items>"


class Fitted(NamedTuple):
    """What fitting hands over to be scored and reported."""

    model: Model
    test: Answers
    validation: Answers | None  # None where there is no validation split.
    details: dict[str, Any]  # Joins the scores.
    review: Callable[[], Any] = lambda: None  # Looks at a network's prototypes, for the report.


class Fitter(NamedTuple):
    origin: dict[str, Any]  # What the run starts from beside its data and settings.
    fit: Callable[[RunFolder], Fitted]


def train(data: PathLike, out: PathLike | None = None, *, config: PathLike | None = None, **options: Any) -> Run:
    """Trains on `data`, scores the test split, and writes the run folder `out`; an unfinished one is resumed.

    The options are the fields of `Settings`, over those of the TOML file `config`.
    """
    settings = Settings.of(options, config)
    settings.require_relevant()
    devices = start_devices(settings)
    if out is not None:
        devices.on_first_host(RunFolder(out).require_writable)
    require_outside(out or "runs", data)
    if settings.model == "rules" and settings.features not in DESCRIPTORS:
        from qpnet.api.rule_training import inherit

        dataset, settings = inherit(str(data), settings)
    else:
        # Rules are fitted on all the rows that are not for testing, and hold some out only to pick a list's size.
        validation = settings.model != "rules" or (settings.recipe_name == "list" and settings.max_conditions is None)
        dataset = loading.load(str(data), settings, size=settings.image_size, seed=settings.seed, validation=validation)
    announce(dataset)
    return run_job(dataset, settings, devices, fitter_for(dataset, settings, devices), out)


def start_devices(settings: Settings) -> Devices:
    if settings.distributed or settings.coordinator:
        require(settings.model != "rules", "Rules are searched on one host. Leave out --distributed and --coordinator.")
        join_hosts(settings.coordinator, settings.processes, settings.process_id)
    keep_compilations(settings.cache_dir)
    devices = Devices.find(settings.precision)
    note(f"Devices: {devices.describe(backbone=settings.model != 'rules')}.")
    return devices


def require_outside(out: PathLike, data: PathLike) -> None:
    """A run holds pictures, which a later reading of the folder would take for data."""
    inside = str(data) != "demo" and Path(out).expanduser().resolve().is_relative_to(Path(data).expanduser().resolve())
    require(not inside, f"{out} lies inside the data {data}, where nothing is written. Give an --out elsewhere.")


def announce(dataset: Dataset) -> None:
    counts = ", ".join(f"{len(dataset.rows(split)):,} {split}" for split in ("train", "validation", "test"))
    note(f"Data: {len(dataset.classes)} classes; {counts}{' (synthetic)' if dataset.synthetic else ''}.")
    for line in dataset.notes:
        note(line)


def fitter_for(dataset: Dataset, settings: Settings, devices: Devices) -> Fitter:
    if settings.model == "rules":
        from qpnet.api.rule_training import rule_fitter

        return rule_fitter(dataset, settings)
    from qpnet.api.network_training import network_fitter

    return network_fitter(dataset, settings, devices)


def _default_folder(dataset: Dataset, settings: Settings, data: dict[str, Any], origin: dict[str, Any]) -> RunFolder:
    """The first of runs/DATA-MODEL, runs/DATA-MODEL-2, … that is free, or that this command has left unfinished."""
    name = re.sub(r"\W+", "-", f"{Path(dataset.origin).stem}-{settings.model}")
    folders = (RunFolder(Path("runs", f"{name}-{number}".removesuffix("-1"))) for number in itertools.count(1))
    return next(
        folder
        for folder in folders
        if not folder.path.exists()
        or (folder.started and not folder.finished and not folder.difference(settings, data, origin))
    )


def run_job(
    dataset: Dataset, settings: Settings, devices: Devices, fitter: Fitter, out: PathLike | None, *, report: bool = True
) -> Run:
    """Every host fits; the first alone touches the run folder."""
    with ExitStack() as stack, explained_failures():

        def begin() -> Path:
            data = record(dataset)
            folder = RunFolder(out) if out else _default_folder(dataset, settings, data, fitter.origin)
            stack.enter_context(folder.writing(settings, data, fitter.origin))
            return folder.path

        folder = RunFolder(devices.on_first_host(begin))
        fitted = fitter.fit(folder)
        scores = scores_of(fitted.model, dataset, dataset.rows("test"), fitted.test, "test") | fitted.details
        if jax.process_index() == 0:
            scores = _publish(folder, dataset, fitted, scores, report)
    return Run(folder.path, scores)


def _publish(
    folder: RunFolder, dataset: Dataset, fitted: Fitted, scores: dict[str, Any], report: bool
) -> dict[str, Any]:
    if report:
        from qpnet.api.reporting import write_report

        scores["findings"] = [asdict(finding) for finding in audit(dataset, quick=True)]
        scores = write_report(folder.report, dataset, fitted, scores)
    fitted.model.save(folder.model)
    write_json(folder.path / "answers.json", {"test": fitted.test.probabilities.argmax(1).astype(np.int64).tolist()})
    write_json(folder.scores_file, scores)
    remove(folder.path / "resume")
    return scores
