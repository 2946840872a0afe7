"""Which results to compare with the reference. It is all of them, unless that would take more than a few seconds."""

from __future__ import annotations

from itertools import product
from math import prod
from typing import NamedTuple

from torch_autosched.lowering.ir.contraction import summed_factors
from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.program import Program
from torch_autosched.lowering.ir.target import HOST
from torch_autosched.search.measure.checking.slicing import Box, Slicer, region_of, whole


class _Allowance(NamedTuple):
    points: int  # of elementwise work
    products_for_a_point: int  # so many multiply-adds cost as much as one


_ON_THE_HOST, _ON_A_GPU = _Allowance(1 << 24, 1 << 11), _Allowance(1 << 26, 1 << 14)
_LEAST_REUSE = 4  # points for each element of the largest tensor; with fewer, a program may own a single row
_STEPS = (3, 5, 7, 11, 15)  # odd, so that every lane of a tile is met, and shorter than any tile of 16
_FEWEST_SAMPLES = 128  # along an axis
_EDGE = 16


def boxes_to_check(program: Program, output: Buffer, device_type: str) -> list[Box]:
    """A thinned axis keeps both of its ends whole, for borders and ragged tiles, and every few indices between."""
    slicer, largest = Slicer(program), max(buffer.span for buffer in program.inputs + program.outputs)
    compute, allowance = slicer.producers[output], _ON_THE_HOST if device_type == HOST else _ON_A_GPU

    def cost(steps: list[int]) -> float:
        box = tuple(range(0, size, step) for size, step in zip(output.shape, steps))
        total = 0.0
        for step, region in slicer.work(compute, region_of(compute, box)):
            if step.points > _LEAST_REUSE * largest:
                is_contracted = summed_factors(step)
                total += prod(map(len, region.values())) / (allowance.products_for_a_point if is_contracted else 1)
        return total

    steps = [1] * len(output.shape)
    for dim, size in enumerate(output.shape):
        before = cost(steps)
        for step in (step for step in _STEPS if size // step >= _FEWEST_SAMPLES):
            thinner = [*steps[:dim], step, *steps[dim + 1 :]]
            if cost(steps) > allowance.points and cost(thinner) < before / 2:
                steps = thinner
    sides = (_thinned(side, step) for side, step in zip(whole(output.shape), steps))
    return list(product(*sides))


def _thinned(side: range, step: int) -> list[range]:
    return [side] if step == 1 else [side[:_EDGE], side[_EDGE:-_EDGE:step], side[-_EDGE:]]
