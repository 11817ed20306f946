"""Trees of arrays as Orbax checkpoints. They are saved from the host, so they open on any number of devices."""

import errno
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from qpnet.errors import UserError


def _checkpointer() -> ocp.Checkpointer:
    # One host writes by itself; Orbax would otherwise wait for all the others.
    alone = ocp.options.MultiprocessingOptions(primary_host=jax.process_index(), active_processes={jax.process_index()})
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def save_arrays(path: Path, tree: Any) -> None:
    try:
        _checkpointer().save(path.absolute(), jax.tree.map(np.asarray, tree))
    except ValueError as error:  # TensorStore reports the system's errors as text.
        if "RESOURCE_EXHAUSTED" in str(error):
            raise OSError(errno.ENOSPC, "No space left on device", str(path)) from error
        raise


def load_arrays(path: Path) -> Any:
    try:
        return _checkpointer().restore(path.absolute())
    except Exception as error:  # Orbax wraps whatever went wrong in a plain Exception.
        raise UserError(f"The checkpoint {path} is missing or damaged. Copy the run folder again, whole.") from error
