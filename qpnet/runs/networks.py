"""A network on disk, and the checkpoints of one in training."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from PIL import Image

from qpnet.network.architecture import Architecture
from qpnet.runs.arrays import load_arrays, save_arrays
from qpnet.runs.files import read_json, remove, staged, write_json
from qpnet.training.trained import Network, Prototype

if TYPE_CHECKING:
    from qpnet.training.loop import Progress

PLAIN_FIELDS = "model", "temperature", "window", "precision", "region"


def save_network(path: Path, network: Network) -> None:
    description = {
        "kind": "network",
        **{name: getattr(network, name) for name in (*PLAIN_FIELDS, "classes", "rejected")},
    }
    description |= {"architecture": asdict(network.architecture), "prototypes": list(map(asdict, network.prototypes))}
    with staged(path) as place:
        write_json(place / "model.json", description)
        save_arrays(place / "weights", {"weights": network.weights, "statistics": network.statistics})
        for number, picture in enumerate(network.pictures, 1):
            (place / "sources").mkdir(exist_ok=True)
            Image.fromarray(picture).save(place / "sources" / f"{number}.png", compress_level=1)


def load_network(path: Path) -> Network:
    description, arrays = read_json(path / "model.json"), load_arrays(path / "weights")
    sources = sorted((path / "sources").glob("[0-9]*.png"), key=lambda file: int(file.stem))
    return Network(
        **{name: description[name] for name in PLAIN_FIELDS},
        architecture=Architecture(
            **description["architecture"] | {"shape": tuple(description["architecture"]["shape"])}
        ),
        classes=tuple(description["classes"]),
        weights=arrays["weights"],
        statistics=arrays["statistics"],
        prototypes=tuple(Prototype(**prototype) for prototype in description["prototypes"]),
        pictures=[np.asarray(Image.open(file)) for file in sources],
        rejected=tuple(map(tuple, description["rejected"])),
    )


def _resume_points(run: Path) -> list[Path]:
    return sorted(run.glob("resume/at-*"))


def save_progress(run: Path, progress: "Progress") -> None:
    """The older state goes only once the newer one is whole."""
    state, older = progress.state, _resume_points(run)
    moments = {f"{number:05}": leaf for number, leaf in enumerate(jax.tree.leaves(state.moments))}
    path = run / "resume" / f"at-{progress.epoch:05}-{progress.step:09}"
    with staged(path) as place:
        write_json(
            place / "progress.json", {"epoch": progress.epoch, "step": progress.step, "history": progress.history}
        )
        save_arrays(place / "state", state._asdict() | {"moments": moments})
    for point in set(older) - {path}:
        remove(point)


def load_progress(run: Path) -> "Progress | None":
    from qpnet.training.loop import Progress, State

    if not (points := _resume_points(run)):
        return None
    state: dict[str, Any] = load_arrays(points[-1] / "state")
    return Progress(State(**state), **read_json(points[-1] / "progress.json"))
