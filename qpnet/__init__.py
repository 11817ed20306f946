"""Image classifiers whose reasons a clinician can check.

The public names load on first use, so that `qpnet --help` and `qpnet.data` do not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "Run": "qpnet.api.training",
    "Settings": "qpnet.settings",
    "UserError": "qpnet.errors",
    "audit": "qpnet.api.datasets",
    "benchmark": "qpnet.api.throughput",
    "compare": "qpnet.api.comparison",
    "evaluate": "qpnet.api.evaluation",
    "features": "qpnet.api.datasets",
    "load": "qpnet.api.models",
    "predict": "qpnet.api.models",
    "revise": "qpnet.api.revision",
    "study": "qpnet.api.studies",
    "train": "qpnet.api.training",
}
__all__ = [
    "Run",
    "Settings",
    "UserError",
    "audit",
    "benchmark",
    "compare",
    "evaluate",
    "features",
    "load",
    "predict",
    "revise",
    "study",
    "train",
]

if TYPE_CHECKING:
    from qpnet.api.comparison import compare
    from qpnet.api.datasets import audit, features
    from qpnet.api.evaluation import evaluate
    from qpnet.api.models import load, predict
    from qpnet.api.revision import revise
    from qpnet.api.studies import study
    from qpnet.api.throughput import benchmark
    from qpnet.api.training import Run, train
    from qpnet.errors import UserError
    from qpnet.settings import Settings


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'qpnet' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
