"""Flags in, text or JSON out."""

import atexit
import gc
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import qpnet
from qpnet.errors import UserError
from qpnet.progress import note


@contextmanager
def _reserved_output() -> Iterator[None]:
    """Standard output is for the result alone. Some libraries print to it from C, so that goes to standard error."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def main(arguments: Sequence[str] | None = None) -> int:
    from qpnet.cli.commands import COMMANDS
    from qpnet.cli.parsing import overview, parse

    # Importing and tracing make many objects that stay. Searching them for cycles would slow every short command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(f"qpnet {qpnet.__version__}" if name == "--version" else overview(COMMANDS))
        return 0
    try:
        command = parse(COMMANDS, name, rest)
        with _reserved_output():
            result = command.run()
        if not getattr(command, "silent", False):
            print(json.dumps(result, allow_nan=False) if command.json else command.text(result), flush=True)
    except UserError as error:
        note(f"qpnet: {error}")
        return 2
    except KeyboardInterrupt as stop:
        note(str(stop) or "Stopped.")
        return getattr(stop, "status", 130)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
