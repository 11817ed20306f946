"""Files and folders that appear whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qpnet.errors import UserError, require

PARTIAL = ".partial"


def remove(path: Path) -> None:
    """A folder is renamed first, so that a kill cannot leave half of it under its own name."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
    elif path.name.endswith(PARTIAL):
        shutil.rmtree(path)
    else:
        doomed = path.with_name(f".{path.name}.old{PARTIAL}")
        remove(doomed)
        remove(path.rename(doomed))


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a place to write a file or a folder, which then takes the name `path`."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(partial)
    try:
        yield partial
        for written in filter(Path.is_file, [partial, *partial.glob("*.json")]):
            with open(written, "rb+") as file:  # After a power cut, a renamed file could otherwise be empty.
                os.fsync(file.fileno())
        if partial.is_dir():
            remove(path)
        os.replace(partial, path)
    finally:
        remove(partial)


def require_new_or_ours(path: str | os.PathLike[str], opening: str) -> None:
    """An output may replace an earlier one of its kind, known by how it opens, but never a file of the user's."""
    if os.path.exists(path):
        require(os.path.isfile(path), f"--out {path} is a folder. Name a file.")
        with open(path, "rb") as file:
            start = file.read(len(opening.encode()))
        require(
            start in (b"", opening.encode()),
            f"--out {path} is a file that this command did not write. Choose another name.",
        )


def write_text(path: Path, text: str) -> None:
    try:
        with staged(path) as partial:
            partial.write_text(text, "utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}. Make room or choose another place.") from error


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, allow_nan=False, separators=(",", ":")))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Copy the run folder again, whole.") from error
