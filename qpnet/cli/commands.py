"""Each command is a dataclass: its fields are its flags, `run` gives its JSON result, and `text` puts that in words."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import FlagCreatePairsOff, Positional, Suppress, arg

import qpnet
from qpnet.cli import text
from qpnet.cli.parsing import split_commas
from qpnet.data.settings import DataSettings
from qpnet.errors import require
from qpnet.settings import Settings

Result = dict[str, Any]
Data = Annotated[
    Positional[str], arg(metavar="DATA", help="A folder, a CSV or xlsx manifest or table, an .npz, tfds:NAME, or demo.")
]
RunPath = Annotated[Positional[str], arg(metavar="RUN", help="A run folder.")]
Paths = Annotated[Positional[list[str]], arg(metavar="PATH...", help="Image files, folders, or a manifest or table.")]
Masks = Annotated[str | None, arg(help="For a model trained with --masks: a folder of masks, or one image's mask.")]
Config = Annotated[str | None, arg(help="A TOML file of the same options. Flags win.")]


@dataclass(kw_only=True)
class Command:
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object instead of text."""
    given: Suppress[set[str]] = field(default_factory=set)

    def typed(self, options: Any) -> dict[str, Any]:
        """Only what was typed, so that a TOML file or a run's own settings supply the rest."""
        typed = {name: value for name, value in asdict(options).items() if name in self.given}
        return {name: split_commas(value) if isinstance(value, tuple) else value for name, value in typed.items()}


def _of_run(run: Any) -> Result:
    return run.scores | {"run": str(run.path), "report": str(run.report)}


# The options are checked once they have been merged with the TOML file's, not as tyro builds them.
@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    def __post_init__(self) -> None:
        pass


@dataclass(kw_only=True)
class Train(Command):
    """Train a model, score it on the test split and write its report. An unfinished run is resumed."""

    data: Data
    out: str | None = None
    """The run folder. Default: a new one under runs/."""
    config: Config = None
    options: Options

    @property
    def silent(self) -> bool:
        import jax

        return jax.process_index() > 0

    def run(self) -> Result:
        Settings.of(self.typed(self.options), self.config)  # A mistake is refused before the slow imports.
        return _of_run(qpnet.train(self.data, self.out, config=self.config, **self.typed(self.options)))

    text = staticmethod(text.scores)


@dataclass(kw_only=True)
class Evaluate(Command):
    """Score a run on its own test split, or on other data."""

    folder: RunPath
    data: Annotated[
        Positional[str | None], arg(metavar="DATA", help="Other data: its test split if it names one, else all.")
    ] = None
    split: str | None = None
    """train, validation, test or all."""
    checkpoint: str | None = None
    """A kept model: best, last or an epoch. It is scored on validation data unless --split says otherwise."""
    by: tuple[str, ...] = ()
    """Also score each value of these manifest columns. Default: source, if there is one."""
    include_seen: FlagCreatePairsOff[bool] = False
    """Count the images and patients of DATA that the model was trained on."""
    out: Annotated[str | None, arg(aliases=["--predictions"])] = None
    """Write each item's prediction to this CSV file."""
    options: DataSettings

    def run(self) -> Result:
        own = {name: getattr(self, name) for name in ("split", "checkpoint", "by", "include_seen", "out")}
        return qpnet.evaluate(self.folder, self.data, **own, **self.typed(self.options))

    text = staticmethod(text.scores)


@dataclass(kw_only=True)
class Predict(Command):
    """Give the class and probabilities of images, or of a table's rows."""

    folder: RunPath
    paths: Paths
    out: str | None = None
    """Write the predictions to this CSV file."""
    masks: Masks = None

    def run(self) -> Result:
        predictions = qpnet.predict(self.folder, self.paths, masks=self.masks, out=self.out)
        return {"predictions": [each.to_json() for each in predictions], "out": self.out}

    text = staticmethod(text.predictions)


@dataclass(kw_only=True)
class Explain(Command):
    """Show why each image, or each row of a table, got its class."""

    folder: RunPath
    paths: Paths
    out: str | None = None
    """The page to write. Default: explanation.html, or none with --json."""
    region: Literal["cells", "heat", "gradient"] | None = None
    """The kind of box. Default: the one that did best in the run's deletion test."""
    masks: Masks = None
    anonymous: FlagCreatePairsOff[bool] = False
    """Leave file names out of the page."""

    def run(self) -> Result:
        from qpnet.api.models import explain

        out = self.out or (None if self.json else "explanation.html")
        found = explain(self.folder, self.paths, out, masks=self.masks, region=self.region, anonymous=self.anonymous)
        return {"explanations": [each.to_json() for each in found], "out": out}

    text = staticmethod(text.explanations)


@dataclass(kw_only=True)
class Revise(Command):
    """Replace the prototypes that an expert rejects, in a new run."""

    folder: RunPath
    reject: tuple[str, ...]
    """Prototype numbers from the report, such as 3,7; or impure."""
    out: str
    """The new run folder."""
    cache_dir: str | None = None
    """The cache folder, if it is not the default one."""

    def run(self) -> Result:
        return _of_run(qpnet.revise(self.folder, self.reject, self.out, cache_dir=self.cache_dir))

    text = staticmethod(text.scores)


@dataclass(kw_only=True)
class Study(Command):
    """Train a grid of models, backbones and seeds on one split, and compare them."""

    data: Data
    out: str
    """The study's folder. Run again, the study keeps its finished cells."""
    models: tuple[str, ...] = ("quasi", "blackbox")
    """Any of quasi, protopnet, np, gen, ps, blackbox, rules."""
    backbones: tuple[str, ...] = ()
    """Default: the one of --backbone."""
    seeds: tuple[str, ...] = ("1",)
    """How many seeds, or a list of them such as 0,1,2. The split follows --seed alone."""
    folds: int | None = None
    """Cross-validate on this many patient-grouped folds of all the data."""
    config: Config = None
    options: Options

    def run(self) -> Result:
        require(self.seeds and all(map(str.isdecimal, self.seeds)), "--seeds takes a count, or a list such as 0,1,2.")
        seeds = [int(seed) for seed in self.seeds]
        grid: Result = {
            "models": self.models,
            "backbones": self.backbones,
            "seeds": seeds if seeds[1:] or not seeds[0] else seeds[0],
        }
        return qpnet.study(
            self.data, self.out, folds=self.folds, config=self.config, **grid, **self.typed(self.options)
        )

    text = staticmethod(text.study)


@dataclass(kw_only=True)
class Compare(Command):
    """Set runs side by side, with significance tests. They must share their test items."""

    folders: Annotated[Positional[list[str]], arg(metavar="RUN...", help="Two or more run folders.")]

    def run(self) -> Result:
        return qpnet.compare(self.folders)

    text = staticmethod(text.comparison)


@dataclass(kw_only=True)
class Audit(Command):
    """Look for leaks and shortcuts in a data set."""

    data: Data
    options: DataSettings

    def run(self) -> Result:
        return qpnet.audit(self.data, **self.typed(self.options))

    text = staticmethod(text.audit)


@dataclass(kw_only=True)
class Features(Command):
    """Write the 64-number descriptor of each image."""

    paths: Paths
    out: str
    """The CSV file to write."""
    features: Literal["color64", "regions"] = "color64"
    """The rule paper's descriptor, or the brightness, contrast and texture of named regions."""
    window: str | None = None
    """The window for DICOM and deep images, as in train."""

    def run(self) -> Result:
        table = qpnet.features(self.paths, self.out, kind=self.features, window=self.window)
        return {"n": len(table), "columns": list(table.columns), "out": self.out}

    text = staticmethod(lambda result: f"Wrote the features of {result['n']:,} images to {result['out']}")


@dataclass(kw_only=True)
class Benchmark(Command):
    """Measure the throughput of each stage on this hardware. Needs no data and no download."""

    folder: Annotated[Positional[str | None], arg(metavar="RUN", help="Time this run's own model instead.")] = None
    backbone: str = Settings.backbone
    image_size: int = Settings.image_size
    batch_size: int = Settings.batch_size
    stride: Literal[8, 16, 32] | None = None
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    stages: tuple[str, ...] = ()
    """Only the stages whose names hold one of these words."""
    seconds: float = 1.0
    """How long to time each stage, after its first call."""
    trace: Path | None = None
    """Write a profiler trace to this folder, for TensorBoard or Perfetto."""

    def run(self) -> Result:
        names = "backbone", "image_size", "batch_size", "stride", "precision", "stages", "seconds", "trace"
        return qpnet.benchmark(self.folder, **{name: getattr(self, name) for name in names})

    text = staticmethod(text.benchmark)


@dataclass(kw_only=True)
class Cache(Command):
    """List or clear the cache of decoded images, backbone maps and compiled programs."""

    action: Positional[Literal["list", "clear"]] = "list"
    cache_dir: str | None = None
    """The cache folder, if it is not the default one."""

    def run(self) -> Result:
        from qpnet.data import cache

        freed = cache.clear(self.cache_dir) if self.action == "clear" else None
        return {"folder": str(cache.folder(self.cache_dir)), "entries": cache.entries(self.cache_dir), "freed": freed}

    text = staticmethod(text.cache)


COMMANDS: dict[str, type] = {
    command.__name__.lower(): command
    for command in (Train, Evaluate, Predict, Explain, Revise, Study, Compare, Audit, Features, Benchmark, Cache)
}
