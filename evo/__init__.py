"""Evolved IF-THEN rules. The names load on first use, so that reading a rule set imports neither JAX nor sklearn."""

from importlib import import_module
from typing import Any

_HOMES = {
    "RuleClassifier": "estimator",
    "RuleSet": "rules",
    "RuleSettings": "settings",
    "describe": "features",
    "fit_rules": "fitting",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
