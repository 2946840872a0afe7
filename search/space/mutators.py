"""Mutators: small changes to a trace's decisions."""

from __future__ import annotations

import random
from typing import Protocol

from torch_autosched.lowering.schedule.sampling import divisors
from torch_autosched.lowering.schedule.trace import Trace


class Mutator(Protocol):
    def mutate(self, trace: Trace, rng: random.Random) -> Trace | None:
        """A trace near `trace`, or None if this mutator finds nothing in it to change."""


def default_mutators() -> list[Mutator]:
    return [MutateCategorical(), MutatePerfectTile()]


class MutateCategorical:
    """Take another candidate, usually an adjacent one: rules list sizes in order."""

    def mutate(self, trace: Trace, rng: random.Random) -> Trace | None:
        choices = []
        for position, step in enumerate(trace):
            if step.kind.name == "sample_categorical":
                probs = step.attrs.get("probs") or [1] * len(step.attrs["candidates"])
                if others := [n for n, weight in enumerate(probs) if weight and n != step.decision]:
                    choices.append((position, others, [probs[n] / (n - step.decision) ** 2 for n in others]))
        if not choices:
            return None
        position, others, weights = rng.choice(choices)
        return trace.with_decision(position, rng.choices(others, weights)[0])


class MutatePerfectTile:
    """Move a divisor from one factor of a tiling to another."""

    def mutate(self, trace: Trace, rng: random.Random) -> Trace | None:
        tilings = [
            (position, list(step.decision))
            for position, step in enumerate(trace)
            if step.kind.name == "sample_perfect_tile" and len(step.decision) > 1 and max(step.decision) > 1
        ]
        if not tilings:
            return None
        position, factors = rng.choice(tilings)
        giver = rng.choice([n for n, factor in enumerate(factors) if factor > 1])
        taker = rng.choice([n for n in range(len(factors)) if n != giver])
        moved = rng.choice(divisors(factors[giver])[1:])
        factors[giver] //= moved
        factors[taker] *= moved
        later = {n: None for n, _ in tilings if n > position and rng.random() < 0.25}  # may tile what just changed
        return trace.with_decisions({position: factors, **later})
