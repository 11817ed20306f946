"""Differential evolution (Storn and Price) on genes in [0, 1]. P is the population, G the genes of a genome."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from qpnet.evo.settings import RuleSettings

DONORS = 5  # What rand/2 needs.


class Evolution(NamedTuple):
    """The settings that are compiled into a search."""

    population: int
    generations: int
    crossover: float
    mutation: float
    strategy: str

    @classmethod
    def of(cls, settings: RuleSettings) -> "Evolution":
        return cls(*(getattr(settings, name) for name in cls._fields))


class Population(NamedTuple):
    genes: Array  # [P, G]
    fitness: Array  # [P]


def pick(chance: Array, choices: Array | int) -> Array:
    """Turns a number in [0, 1] into one of 0 .. choices − 1."""
    return jnp.minimum((chance * choices).astype(jnp.int32), choices - 1)


def donors(chances: Array) -> list[Array]:
    """For each parent, `DONORS` other members, all distinct."""
    size = len(chances)
    places = pick(chances, size - 1 - jnp.arange(DONORS)[None])
    offsets = []
    for donor in range(DONORS):
        # Each place counts only the members not yet taken: decoding a Lehmer code steps over the others.
        offset = places[:, donor]
        for earlier in reversed(range(donor)):
            offset += offset >= places[:, earlier]
        offsets.append(offset)
    return [(jnp.arange(size) + 1 + offset) % size for offset in offsets]


def mutants(parents: Population, chances: Array, scheme: str, weight: float) -> Array:
    own, best = parents.genes, parents.genes[parents.fitness.argmax()][None]
    a, b, c, d, e = (own[donor] for donor in donors(chances))
    return {
        "best/1": best + weight * (a - b),
        "rand/1": c + weight * (a - b),
        "rand-to-best/1": own + weight * (best - own + a - b),
        "best/2": best + weight * (a - b + c - d),
        "rand/2": e + weight * (a - b + c - d),
    }[scheme]


def crossing(chances: Array, start: Array, kind: str, rate: float) -> Array:
    """Which genes come from the mutant: each by its own chance (bin), or one unbroken stretch (exp). Never none."""
    genes = chances.shape[1]
    after_start = (jnp.arange(genes)[None] - pick(start, genes)[:, None]) % genes
    if kind == "bin":
        return (chances < rate) | (after_start == 0)
    return chances[:, :1] < rate**after_start


def select(parents: Population, trials: Population) -> Population:
    wins = trials.fitness >= parents.fitness  # Winning ties lets genes that are switched off drift.
    return Population(
        jnp.where(wins[:, None], trials.genes, parents.genes), jnp.where(wins, trials.fitness, parents.fitness)
    )


def evolve(key: Array, fitness: Callable[[Array], Array], genes: int, how: Evolution) -> Array:
    """The fittest genome found. `fitness` scores one genome."""
    scheme, kind = how.strategy.rsplit("/", 1)

    def generation(parents: Population, number: Array) -> tuple[Population, None]:
        # One draw serves the whole generation: every use of the generator costs compilation time.
        chances = jax.random.uniform(jax.random.fold_in(key, number), (how.population, genes + 1 + DONORS))
        cross, start, donor = jnp.split(chances, [genes, genes + 1], axis=1)
        fresh = jnp.modf(cross * 256)[0]  # The low bits, which have next to no say in crossover.
        crossed = crossing(cross, start[:, 0], kind, how.crossover)
        trials = jnp.where(crossed, mutants(parents, donor, scheme, how.mutation), parents.genes)
        # Clipping would pile genes up at 1, which switches conditions on. Generation 0 is all fresh.
        trials = jnp.where((trials < 0) | (trials > 1) | (number == 0), fresh, trials)
        scores = jax.vmap(fitness)(trials)
        chex.assert_shape(scores, (how.population,))
        return select(parents, Population(trials, scores)), None

    unborn = Population(jnp.zeros((how.population, genes)), jnp.full(how.population, -jnp.inf, jnp.float32))
    last, _ = jax.lax.scan(generation, unborn, jnp.arange(how.generations + 1))
    return last.genes[last.fitness.argmax()]
