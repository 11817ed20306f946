"""Every option of a training run. The flags, the TOML file, the Python call and the run folder all come from here."""

import difflib
import numbers
import os
import tomllib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin

from qpnet.data.settings import DataSettings
from qpnet.errors import UserError, require
from qpnet.evo.settings import RuleSettings
from qpnet.training.settings import NetworkSettings

Model = Literal["quasi", "protopnet", "np", "gen", "ps", "blackbox", "rules"]
DESCRIPTORS = "color64", "regions"
# These say how or where the work is done, not what comes of it, so they may change when a run is resumed.
INCIDENTAL = (
    "cache_dir",
    "cache_gb",
    "accumulate",
    "keep",
    "anonymous",
    "distributed",
    "coordinator",
    "processes",
    "process_id",
)


@dataclass(frozen=True, kw_only=True)
class GeneralSettings:
    model: Model = "quasi"
    """Quasi-ProtoPNet, one of its four relatives, a black box, or IF-THEN rules."""
    recipe: Literal["frozen", "finetune", "paper", "list"] | None = None
    """Networks: frozen (the default), finetune or paper. Rules: list (the default) or paper."""
    seed: int = 0
    """Decides the splits that are made, and every random choice in training."""
    features: str = "color64"
    """Rules on images: color64, regions, or the run folder of a network, for rules over its prototypes."""
    baselines: bool = False
    """Rules: also score eight standard classifiers on the same split."""
    anonymous: bool = False
    """Leave file names and patient ids out of the pages."""
    distributed: bool = False
    """Train on several hosts, which JAX finds by itself on a TPU pod or under Slurm."""
    coordinator: str | None = None
    """HOST:PORT of the first process, to train on several hosts without a cluster manager."""
    processes: int | None = None
    """With --coordinator: how many processes take part."""
    process_id: int | None = None
    """With --coordinator: which of them this is, from 0."""


@dataclass(frozen=True, kw_only=True)
class Settings(RuleSettings, DataSettings, NetworkSettings, GeneralSettings):
    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, _converted(field.name, getattr(self, field.name), field.type))
        for part in RuleSettings, DataSettings, NetworkSettings:
            part.__post_init__(self)
        recipes = ("list", "paper") if self.model == "rules" else ("frozen", "finetune", "paper")
        require(
            self.recipe in (None, *recipes),
            f"--model {self.model} has the recipes {', '.join(recipes)}; got --recipe {self.recipe}.",
        )
        require(0 <= self.seed < 2**31, f"--seed must be from 0 to {2**31 - 1}; got {self.seed}.")
        given = {value is not None for value in (self.coordinator, self.processes, self.process_id)}
        require(len(given) == 1, "--coordinator, --processes and --process-id go together: give all three.")

    @property
    def recipe_name(self) -> str:
        return self.recipe or ("list" if self.model == "rules" else "frozen")

    @classmethod
    def of(cls, options: dict[str, Any], config: str | os.PathLike[str] | None = None) -> Self:
        """From keyword options, over those of a TOML file."""
        merged = {name.replace("-", "_"): value for name, value in (_read_toml(config) | options).items()}
        known = [field.name for field in fields(cls)]
        for name in merged:
            close = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, known, 1))
            require(name in known, f"There is no option {name!r}.{close}")
        return cls(**merged)

    def changed(self, names: list[str]) -> list[str]:
        """Those of these options that are not at their defaults."""
        return [name for name in names if getattr(self, name) != getattr(Settings, name)]

    def require_relevant(self) -> None:
        """An option that the chosen model would ignore is a mistake, most likely a forgotten --model."""
        if self.model != "rules":
            unused = self.changed([*(field.name for field in fields(RuleSettings)), "features", "baselines"])
            require(not unused, f"{', '.join(map(flag, unused))}: only for rules. Add --model rules.")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _read_toml(path: str | os.PathLike[str] | None) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text("utf-8-sig")) if path else {}
    except (OSError, ValueError) as error:
        raise UserError(f"--config {path} cannot be read: {error}") from error


def _converted(name: str, value: Any, annotation: Any) -> Any:
    """The value in its field's type. A TOML file or a Python call can hold anything."""
    if get_origin(annotation) is tuple:
        items = value.split(",") if isinstance(value, str) else value
        require(isinstance(items, list | tuple), f"{flag(name)} must be a list; got {value!r}.")
        return tuple(str(item).strip() for item in items)
    kinds = (annotation,) if get_origin(annotation) in (None, Literal) else get_args(annotation)
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    if value in choices or type(value) in kinds:
        return value
    if not isinstance(value, bool):
        if int in kinds and isinstance(value, numbers.Integral):
            return int(value)
        if float in kinds and isinstance(value, numbers.Real):
            return float(value)
        if str in kinds and isinstance(value, os.PathLike | numbers.Integral):
            return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}.get(kinds[0])
    raise UserError(f"{flag(name)} must be {wanted or 'one of ' + ', '.join(map(str, choices))}; got {value!r}.")
