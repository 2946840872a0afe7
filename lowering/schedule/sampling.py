"""Primitives that take a decision. A search varies these and replays the rest."""

import random
from collections.abc import Sequence
from math import isqrt, prod
from typing import Any

from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Loop
from torch_autosched.lowering.schedule.instruction import Refusal, primitive


@primitive(pure=True)
def sample_categorical(
    nest: Nest,
    candidates: Sequence[Any],
    probs: Sequence[float] | None = None,
    decision: int | None = None,
    *,
    rng: random.Random,
) -> tuple[Any, int]:
    """One of `candidates`, uniformly or by the weights `probs`. The decision is its position."""
    if not isinstance(candidates, list) or not candidates:
        raise Refusal("give a list of at least one candidate")
    if not all(isinstance(candidate, (int, float, str)) for candidate in candidates):
        raise Refusal("candidates must be numbers or strings")
    if probs is not None and not (
        isinstance(probs, list)
        and len(probs) == len(candidates)
        and all(isinstance(weight, (int, float)) and weight >= 0 for weight in probs)
        and sum(probs) > 0
    ):
        raise Refusal(f"give {len(candidates)} probs, none negative and not all zero")
    if decision is None:
        decision = rng.choices(range(len(candidates)), probs)[0]
    if not isinstance(decision, int) or not 0 <= decision < len(candidates):
        raise Refusal(f"the decision must be a position in 0..{len(candidates) - 1}, not {decision!r}")
    return candidates[decision], decision


@primitive(inputs={"loop": Loop}, pure=True)
def sample_perfect_tile(
    nest: Nest,
    loop: Loop,
    n: int,
    max_innermost_factor: int = 16,
    decision: list[int] | None = None,
    *,
    rng: random.Random,
) -> tuple[list[int], list[int]]:
    """`n` factors whose product is the loop's extent. The decision is the list of them."""
    if not isinstance(n, int) or n < 1 or not isinstance(max_innermost_factor, int):
        raise Refusal("n and max_innermost_factor must be integers, and n at least 1")
    limit = max_innermost_factor if max_innermost_factor > 0 and n > 1 else loop.extent
    if decision is None:
        decision, left = [], loop.extent
        for _ in range(n - 1):
            decision.insert(0, rng.choice([d for d in divisors(left) if decision or d <= limit]))
            left //= decision[0]
        decision.insert(0, left)
    valid = isinstance(decision, list) and all(isinstance(factor, int) and factor > 0 for factor in decision)
    if not valid or len(decision) != n or prod(decision) != loop.extent or decision[-1] > limit:
        raise Refusal(
            f"the decision must be {n} factors of {loop.extent}, the last at most {limit}, not {decision!r}", loop
        )
    return decision, decision


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})
