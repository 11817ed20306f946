"""The run folder: what it holds, who may write it, and whether a command may continue it. See docs/run-folder.md."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import qpnet
from qpnet.errors import UserError, require
from qpnet.runs.files import PARTIAL, read_json, remove, write_json
from qpnet.settings import INCIDENTAL, Settings, flag

FORMAT = 1
LOCK = ".lock"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.model, self.report, self.scores_file = (
            self.path / name for name in ("model", "report.html", "scores.json")
        )

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "RunFolder":
        folder = cls(path)
        require(folder.started, f"{path} is not a run folder: it has no run.json. Give the --out of a training.")
        _ = folder.header
        return folder

    @property
    def started(self) -> bool:
        return (self.path / "run.json").is_file()

    @property
    def finished(self) -> bool:
        """The scores are written last."""
        return self.scores_file.exists()

    @functools.cached_property
    def header(self) -> dict[str, Any]:
        header = read_json(self.path / "run.json")
        require(isinstance(header, dict) and isinstance(header.get("format"), int), f"{self.path} is not a qpnet run.")
        require(
            header["format"] <= FORMAT,
            f"{self.path} has format {header['format']}, written by a newer qpnet; this one reads up to format "
            f"{FORMAT}. Upgrade qpnet.",
        )
        return header

    @functools.cached_property
    def settings(self) -> Settings:
        """The cache is this machine's, not that of the one that trained the run."""
        local = "cache_dir", "cache_gb"
        return Settings.of({name: value for name, value in self.header["settings"].items() if name not in local})

    @functools.cached_property
    def data(self) -> dict[str, Any]:
        return read_json(self.path / "data.json")

    def read(self, name: str) -> Any:
        require(self.finished, f"{self.path} is not finished. Run its train command again to resume it.")
        return read_json(self.path / name)

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def _kept_epochs(self) -> list[int]:
        return sorted(int(path.name.removeprefix("epoch-")) for path in self.checkpoints.glob("epoch-*"))

    def _best_epoch(self) -> int | None:
        return read_json(path) if (path := self.checkpoints / "best.json").exists() else None

    def checkpoint(self, name: str) -> Path:
        """A kept model, by its epoch, its folder's name, "best" or "last"."""
        epochs = self._kept_epochs()
        require(epochs, f"{self.path} keeps no checkpoint{'s' if self.finished else ' yet'}.")
        named = {"best": self._best_epoch() or epochs[-1], "last": epochs[-1], "latest": epochs[-1]}
        epoch = (named | {str(epoch): epoch for epoch in epochs}).get(Path(name.lower()).name.removeprefix("epoch-"))
        require(epoch in epochs, f"--checkpoint {name} is not kept. Choose best, last, {', '.join(map(str, epochs))}.")
        return self.checkpoints / f"epoch-{epoch}"

    def prune_checkpoints(self, latest: int) -> None:
        for epoch in set(self._kept_epochs()[:-latest]) - {self._best_epoch()}:
            remove(self.checkpoints / f"epoch-{epoch}")

    def require_writable(self) -> None:
        require(not self.finished, f"{self.path} holds a finished run, which is left as it is. Choose another --out.")
        require(not self.path.is_file(), f"--out {self.path} is a file. Name a new folder.")
        foreign = self.path.is_dir() and not self.started and self._foreign_files()
        require(not foreign, f"--out {self.path} is not empty and is not a run. Name a new or an empty folder.")

    def _foreign_files(self) -> bool:
        names = {entry.name for entry in self.path.iterdir() if not entry.name.endswith(PARTIAL)}
        return bool(names - {LOCK, "data.json"} if LOCK in names else names - {".DS_Store"})

    def difference(self, settings: Settings, data: dict[str, Any], origin: dict[str, Any]) -> str | None:
        """What keeps this command from continuing the run. `origin` identifies what else it starts from."""
        before, now = asdict(self.settings), asdict(settings)
        before["recipe"], now["recipe"] = self.settings.recipe_name, settings.recipe_name
        changed = [
            f"{flag(k)} was {before[k]} and is now {now[k]}" for k in now if now[k] != before[k] and k not in INCIDENTAL
        ]
        if changed:
            return "; ".join(changed)
        if len(data["labels"]) != len(self.data["labels"]):
            return f"the data had {len(self.data['labels']):,} items and now has {len(data['labels']):,}"
        parts = {
            "classes": "classes",
            "digests": "contents",
            "labels": "labels",
            "patients": "patients",
            "splits": "split",
        }
        for key, word in parts.items():
            if data.get(key) != self.data.get(key):
                return f"the data's {word} changed"
        return next((f"its {key} changed" for key in origin if origin[key] != self.header["origin"].get(key)), None)

    @contextmanager
    def writing(self, settings: Settings, data: dict[str, Any], origin: dict[str, Any]) -> Iterator[None]:
        """Starts or continues the run, and keeps every other process out of it meanwhile."""
        from filelock import FileLock, Timeout

        self.require_writable()
        lock = FileLock(self.path / LOCK)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another process is writing {self.path}. Wait for it, or choose another --out.") from None
        except OSError as error:
            raise UserError(f"--out {self.path} cannot be written: {error.strerror}.") from error
        try:
            self.require_writable()
            if self.started and (difference := self.difference(settings, data, origin)):
                raise UserError(
                    f"{self.path} holds an unfinished run, but {difference}. Repeat its command to resume it, "
                    "or choose another --out."
                )
            header = {"format": FORMAT, "qpnet": qpnet.__version__, "settings": asdict(settings), "origin": origin}
            header["synthetic"] = data["origin"] == "demo"
            write_json(self.path / "data.json", data)
            write_json(self.path / "run.json", header)
            yield
        finally:
            lock.release()
