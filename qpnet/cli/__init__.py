"""Flags in, text or JSON out."""

import json
import os
import sys
from collections.abc import Sequence

import qpnet
from qpnet.errors import UserError
from qpnet.progress import note


def main(arguments: Sequence[str] | None = None) -> int:
    from qpnet.cli.commands import COMMANDS
    from qpnet.cli.parsing import overview, parse

    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(f"qpnet {qpnet.__version__}" if name == "--version" else overview(COMMANDS))
        return 0
    try:
        command = parse(COMMANDS, name, rest)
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
