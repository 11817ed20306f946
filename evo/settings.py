"""The settings of a rule search. Where Table 3 of the rule paper has a value, that is the default."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, get_args

from qpnet.errors import require

Recipe = Literal["list", "paper"]
Fitness = Literal["mcc", "accuracy", "f1", "balanced-accuracy"]
Strategy = Literal[
    "best/1/exp",
    "rand/1/exp",
    "rand-to-best/1/exp",
    "best/2/exp",
    "rand/2/exp",
    "best/1/bin",
    "rand/1/bin",
    "rand-to-best/1/bin",
    "best/2/bin",
    "rand/2/bin",
]

# rand/2 draws five donors besides the parent, hence a population of six.
_COUNTS = {
    "max_conditions": (1, 200),
    "runs": (1, 1_000),
    "population": (6, 2_000),
    "generations": (1, 1_000_000),
    "max_rules": (1, 200),
}
_FRACTIONS = {"crossover": 1, "mutation": 2, "rule_threshold": 1, "literal_threshold": 1}


@dataclass(frozen=True, kw_only=True)
class RuleSettings:
    max_conditions: int | None = None
    """Rules: the most conditions in the whole rule set. By default validation data picks a list's size."""
    runs: int | None = None
    """Rules: independent searches, of which the best on training data is kept. By default 4, or 25 under `paper`."""
    fitness: Fitness = "mcc"
    """Rules: the score that the search raises. `f1` is the mean over the classes."""
    population: int = 50
    """Rules: the rule sets that evolve together (Pop_Size)."""
    generations: int = 500
    """Rules: the generations of differential evolution (Max_Gens)."""
    crossover: float = 0.3
    """Rules: the chance that a gene comes from the mutant (Cr_Ratio)."""
    mutation: float = 0.7
    """Rules: the weight of a difference between two genomes (Mut_F)."""
    strategy: Strategy = "rand-to-best/1/bin"
    """Rules: the variant of differential evolution (DE_Algo)."""
    max_rules: int | None = None
    """Rules: the most IF lines (N_Max_Rules). By default as many as help a list, or one a class under `paper`."""
    rule_threshold: float = 0.0
    """Rules, `paper` recipe: a rule is on when its gene reaches this, so higher means fewer rules (Rule_Thr)."""
    literal_threshold: float = 0.95
    """Rules, `paper` recipe: a condition is on when its gene reaches this, so higher means shorter rules (Lit_Thr)."""

    def __post_init__(self) -> None:
        def check(name: str, holds: bool, wanted: str) -> None:
            require(holds, f"--{name.replace('_', '-')} must be {wanted}, not {getattr(self, name)!r}.")

        for name, (least, most) in _COUNTS.items():
            value = getattr(self, name)
            if value is not None or getattr(RuleSettings, name) is not None:
                check(name, _within(value, Integral, least, most), f"a whole number from {least} to {most:,}")
        for name, most in _FRACTIONS.items():
            check(name, _within(getattr(self, name), Real, 0, most), f"a number from 0 to {most}")
        for name, choices in (("fitness", get_args(Fitness)), ("strategy", get_args(Strategy))):
            check(name, getattr(self, name) in choices, f"one of {', '.join(choices)}")


def _within(value: float, kind: type, least: int, most: int) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and least <= value <= most
