"""Turns arguments into one of the command dataclasses."""

import difflib
from collections.abc import Mapping
from typing import Any

from qpnet.errors import require


def overview(commands: Mapping[str, type]) -> str:
    lines = [f"  {name:<10} {(command.__doc__ or '').splitlines()[0]}" for name, command in commands.items()]
    opening = "usage: qpnet COMMAND ...\n\nImage classifiers whose reasons a clinician can check.\n"
    return "\n".join(
        [opening, *lines, "\n`qpnet COMMAND --help` lists a command's options. Start with `qpnet train demo`."]
    )


def parse(commands: Mapping[str, type], name: str, arguments: list[str]) -> Any:
    """The command's dataclass, with `given` set to the names of the options that were typed."""
    close = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, commands, 1))
    require(name in commands, f"There is no command {name!r}.{close} `qpnet --help` lists them.")
    import tyro

    config = tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone
    command: Any = tyro.cli(commands[name], args=arguments, prog=f"qpnet {name}", config=config)
    typed = {word[2:].partition("=")[0].replace("-", "_") for word in arguments if word.startswith("--")}
    command.given = typed | {word.removeprefix("no_") for word in typed}
    for field, value in vars(command).items():  # A list option takes `A,B` as well as `A B`.
        if isinstance(value, tuple):
            setattr(command, field, split_commas(value))
    return command


def split_commas(words: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(part.strip() for word in words for part in word.split(",") if part.strip())
