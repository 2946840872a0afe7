"""A kind of call, such as a decoding step: one outline, whose numbers follow from a few variables."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.session.survey import MOST_VARIANTS, step_between_ranges
from torch_autosched.torch_internals import traced_as_dynamic
from torch_autosched.workloads.calls import Call, Place

Point = tuple[int, ...]  # a value for each variable
_MOST_CORNERS, _MOST_ON_EDGES = 256, 1024


class Formula(NamedTuple):
    """A number as `offset` plus a multiple of some of the variables, by their positions."""

    factors: Mapping[int, int]
    offset: int = 0

    def at(self, point: Point) -> int:
        return self.offset + sum(factor * point[variable] for variable, factor in self.factors.items())


@dataclass
class CallKind:
    """`samples` are real calls, the largest first. `counts` says how often each point was called."""

    samples: list[Call]
    variables: list[range]
    formulas: dict[Place, Formula]  # of the numbers that vary
    counts: Counter[Point] = field(default_factory=Counter)

    def call_at(self, point: Point, has_values: bool = True) -> Call:
        numbers = {place: formula.at(point) for place, formula in self.formulas.items()}
        return self.samples[0].resized(self.samples[0].numbers | numbers, has_values)

    def as_dynamic(self, call: Call) -> AbstractContextManager[None]:
        """Meanwhile Dynamo takes the numbers that vary for symbols, in this call of the kind."""
        values = {leaf.path: leaf.value for leaf in call.leaves}
        sizes = [(values[path], dim) for path, dim in self.formulas if dim is not None]
        keys = {path[-1] for path, dim in self.formulas if dim is None}
        return traced_as_dynamic(sizes, [key for key in keys if isinstance(key, str | int)])

    @property
    def work(self) -> int:
        """A rough measure of all its calls."""
        return sum(count * prod(point) for point, count in self.counts.items())

    def corners(self) -> list[Point]:
        """The largest first. Dynamo traces a size of 1 apart, so the next value stands for all that are small."""
        ends = (dict.fromkeys([values[-1], *values[1:2], values[0]]) for values in self.variables)
        return list(itertools.islice(itertools.product(*ends), _MOST_CORNERS))

    def smallest_first(self) -> list[Point]:
        """The corners, and between them a point in each range that may have kernels of its own."""
        tops = [values[-1] for values in self.variables]
        step = step_between_ranges(tops)
        inner = [
            tuple(
                min(end, max(values[0], top // step**level)) for end, top, values in zip(corner, tops, self.variables)
            )
            for corner in self.corners()
            for level in range(MOST_VARIANTS + 1)
        ]
        return sorted(set(inner), key=lambda point: (prod(point), point))

    def edges(self) -> Iterator[Point]:
        """The points on the lines between corners, where a test such as `s > 64` or `s % 8 == 0` shows."""
        lines = {(n, *corner[:n], *corner[n + 1 :]) for corner in self.corners() for n in range(len(corner))}
        for variable, *others in sorted(lines, reverse=True):
            values = self.variables[variable]
            step = ceil_div(len(values), max(8, _MOST_ON_EDGES // len(lines))) | 1  # odd, to meet each remainder
            near_powers = (2**power + nudge for power in range(values[-1].bit_length()) for nudge in (0, 1))
            for value in sorted({*values[::step], *(value for value in near_powers if value in values)}):
                yield (*others[:variable], value, *others[variable:])
