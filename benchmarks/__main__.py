"""Times qpnet beside its peers on the same work in the same run, and prints a Markdown table of the ratios."""

import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import tyro

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch and the timed commands share the GPU.


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return str(value or "")


def main(
    only: tuple[str, ...] = (),
    data: str | None = None,
    features: str | None = None,
    batch_size: int = 32,
    compile: bool = True,
) -> None:
    """Times qpnet beside its peers. A ratio above 1 means that qpnet is faster.

    Args:
        only: The works whose names start with one of these: reading, forward, finetune, evaluation, explanation,
            distance, projection, descriptor, rules, commands.
        data: Images for the whole job, instead of generated ones.
        features: A CSV of features with label and split columns for the rules, instead of a generated table.
        batch_size: Of the fine-tuning step.
        compile: Let the tuned peer try torch.compile.
    """
    import jax
    import torch

    from benchmarks import commands, descriptor, networks, rules
    from qpnet.training.devices import Devices

    warnings.filterwarnings("ignore", module="torch")
    print(f"{Devices.find().describe()}; {os.cpu_count()} cores; JAX {jax.__version__}, PyTorch {torch.__version__}\n")
    columns = "work", "unit", "ours", "peer", "theirs", "ratio", "note"
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    with tempfile.TemporaryDirectory() as scratch:
        works = networks.works(batch_size, compile, Path(scratch))
        works |= {
            "descriptor": descriptor.comparisons,
            "rules": lambda: rules.comparisons(features),
            "commands": lambda: commands.comparisons(data, Path(scratch)),
        }
        for name, work in works.items():
            if not only or name.startswith(only):
                for row in work():
                    print(f"| {' | '.join(_cell(row.get(column)) for column in columns)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
