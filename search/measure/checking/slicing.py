"""Cut a program's work into pieces whose float64 reference fits a given amount of memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from torch_autosched.lowering.ir.contraction import summed_factors
from torch_autosched.lowering.ir.expr import Buffer, Expr, Load, free_vars, nodes, operands
from torch_autosched.lowering.ir.index import Div, Index, Mod, Var
from torch_autosched.lowering.ir.program import Compute, Program

Box = tuple[range, ...]  # the elements of a buffer at these indices along each dimension
Region = Mapping[Var, range]  # the points of a computation at these values of each axis

BOUNDED_BYTES = 16  # a float64 value and its error
_TEMPORARIES = 6  # as many values again, for working out one operation's error
_WORTHWHILE = 0.8  # a cut that leaves more of the memory would mostly repeat work
_TERMS_IN_A_PIECE = 1024
_SPATIAL_FIRST = 1.05  # since partial sums must be added up, a cut across the terms has to gain a little more


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def volume(box: Box) -> int:
    return prod(map(len, box))


def as_slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(side.start, side[-1] + 1, side.step) for side in box)


def place_in(outer: Box, inner: Box) -> tuple[slice, ...]:
    """Where the elements of `inner` are in a tensor that holds those of `outer`."""
    steps = (max(1, part.step // side.step) for side, part in zip(outer, inner))
    return tuple(slice(side.index(p[0]), side.index(p[-1]) + 1, step) for side, p, step in zip(outer, inner, steps))


def contains(outer: Box, inner: Box) -> bool:
    return all(position in side for side, part in zip(outer, inner) for position in (*part[:2], part[-1]))


def chunks(shape: Sequence[int], most_elements: int) -> Iterator[tuple[slice, ...]]:
    """Slices that cover a tensor, in order."""
    lengths, room = list[int](), most_elements
    for size in reversed(shape):
        lengths.insert(0, max(1, min(size, room)))
        room //= size
    starts = product(*(range(0, size, length) for size, length in zip(shape, lengths)))
    return (tuple(slice(start, start + length) for start, length in zip(corner, lengths)) for corner in starts)


def region_of(compute: Compute, box: Box) -> Region:
    """All the points that this part of its result takes."""
    return dict(zip(compute.axes, box)) | {axis: range(axis.extent) for axis in compute.reduce_axes}


def box_of(compute: Compute, region: Region) -> Box:
    return tuple(region[axis] for axis in compute.axes)


def values_of(index: Index, region: Region) -> range:
    """A range that holds each value that the index takes there."""
    low = high = index.constant
    step = 0
    for atom, coefficient in index.terms:
        if isinstance(atom, Var):
            values = region[atom]
        else:
            assert isinstance(atom, (Div, Mod))
            values = _divided(atom, values_of(atom.operand, region))
        ends = values[0] * coefficient, values[-1] * coefficient
        low, high = low + min(ends), high + max(ends)
        step = gcd(step, values.step * coefficient) if len(values) > 1 else step
    return range(low, high + 1, step or 1)


def _divided(atom: Div | Mod, operand: range) -> range:
    (first, first_rest), (last, last_rest) = divmod(operand[0], atom.divisor), divmod(operand[-1], atom.divisor)
    if isinstance(atom, Div):
        return range(first, last + 1)
    return range(first_rest, last_rest + 1, operand.step) if first == last else range(atom.divisor)


def box_read(load: Load, region: Region) -> Box:
    """A box that holds all that the load reads there. Outside its buffer any value will do, so it takes the edge's."""
    sides = []
    for index, size in zip(load.indices, load.buffer.shape):
        values = values_of(index, region)
        first, last = (min(max(end, 0), size - 1) for end in (values[0], values[-1]))
        sides.append(values if (first, last) == (values[0], values[-1]) else range(first, last + 1))
    return tuple(sides)


class Piece(NamedTuple):
    """Unless it `fits` whole, some intermediate result that it reads has to be cut into pieces of its own."""

    region: Region
    fits: bool


class Slicer:
    """`is_known` says whether a part of an intermediate result is already at hand."""

    def __init__(self, program: Program, is_known: Callable[[Buffer, Box], bool] = lambda buffer, box: False) -> None:
        self.producers = {compute.output: compute for compute in program.computes}
        self._is_known = is_known

    def demands(self, compute: Compute, region: Region) -> Iterator[tuple[Buffer, Box]]:
        """The parts of intermediate results that these points read."""
        for buffer in (buffer for buffer in compute.reads if buffer in self.producers):
            boxes = list(dict.fromkeys(box_read(load, region) for load in compute.loads if load.buffer == buffer))
            hull = tuple(map(_hull, zip(*boxes)))
            for box in [hull] if volume(hull) <= sum(map(volume, boxes)) else boxes:
                yield buffer, box

    def work(self, compute: Compute, region: Region) -> list[tuple[Compute, Region]]:
        """These points, and those of every earlier computation that they need."""
        found, boxes = [(compute, region)], dict[Buffer, list[Box]]()
        for reader, points in found:  # the list grows
            for buffer, box in self.demands(reader, points):
                known = boxes.setdefault(buffer, [])
                if not any(contains(other, box) for other in known) and not self._is_known(buffer, box):
                    known.append(box)
                    found.append((self.producers[buffer], region_of(self.producers[buffer], box)))
        return found

    def pieces(self, compute: Compute, region: Region, room: int, axes: Sequence[Var]) -> Iterator[Piece]:
        """The region, halved along `axes` until each piece takes at most `room` bytes, or no cut would help."""

        def with_dependencies(part: Region, may_cut_products: bool = True) -> int:
            """A long product takes its terms in pieces, which is far cheaper than cutting its results small."""
            work = self.work(compute, part)
            results = sum(volume(box_of(*step)) for step in work) * BOUNDED_BYTES
            own = work[:1] if len(axes) == len(region) else []
            steps = own + [_shortened(*step) if may_cut_products else step for step in work[len(own) :]]
            return results + max(_working_bytes(*step) for step in steps)

        def alone(part: Region) -> int:
            read = sum(volume(box) for _, box in self.demands(compute, part)) * BOUNDED_BYTES
            return read + _working_bytes(compute, part)

        if (needed := with_dependencies(region)) <= room:
            yield Piece(region, fits=with_dependencies(region, may_cut_products=False) <= room)
            return
        left, halves = _best_cut(compute, region, axes, with_dependencies)
        if left > _WORTHWHILE * needed:
            left, halves = _best_cut(compute, region, axes, alone)
            # A sum's terms can always be cut later, so they are no reason to cut its results ever smaller.
            is_needed = alone(region) > room // 2 and (len(axes) == len(region) or left <= _WORTHWHILE * alone(region))
            halves = halves if is_needed else []
        if not halves:
            yield Piece(region, fits=False)
        for half in halves:
            yield from self.pieces(compute, half, room, axes)


def _best_cut(
    compute: Compute, region: Region, axes: Sequence[Var], bytes_of: Callable[[Region], int]
) -> tuple[float, list[Region]]:
    """The two halves that take the least, and how much that is for each on average."""
    cuts: list[tuple[float, list[Region]]] = []
    for axis in (axis for axis in axes if len(region[axis]) > 1):
        middle = (len(region[axis]) + 1) // 2
        halves: list[Region] = [{**region, axis: part} for part in (region[axis][:middle], region[axis][middle:])]
        cuts.append((sum(map(bytes_of, halves)) / 2 * (1 if axis in compute.axes else _SPATIAL_FIRST), halves))
    return min(cuts, key=lambda cut: cut[0], default=(float("inf"), []))


def _hull(sides: Sequence[range]) -> range:
    first, last = min(side[0] for side in sides), max(side[-1] for side in sides)
    step = gcd(*(position - first for side in sides for position in side[:2]))
    return range(first, last + 1, step or 1)


def _shortened(compute: Compute, region: Region) -> tuple[Compute, Region]:
    """Of a product, only as many terms as one piece should take."""
    if not summed_factors(compute):
        return compute, region
    shorter, room = dict(region), _TERMS_IN_A_PIECE
    for axis in reversed(compute.reduce_axes):
        shorter[axis] = region[axis][: max(1, room)]
        room //= len(region[axis])
    return compute, shorter


def _working_bytes(compute: Compute, region: Region) -> int:
    """What evaluating its body takes. A sum of products is contracted from its factors, and never formed."""
    pair = summed_factors(compute)
    spans = [(free_vars(factor) | set(compute.reduce_axes)) for factor in pair] if pair else [set(compute.all_axes)]
    sizes = [prod(len(region[axis]) for axis in span) for span in (*spans, compute.axes)]
    largest = sum(sizes) * 2 // 3 if pair else max(sizes)
    return largest * BOUNDED_BYTES * (_TEMPORARIES + _most_held(compute.body))


@lru_cache(maxsize=1 << 10)
def _most_held(body: Expr) -> int:
    """The most values that are alive at once, where each is dropped after its last use."""
    uses, held, most = Counter(arg for node in nodes(body) for arg in operands(node)), 0, 0
    for node in nodes(body):
        most = max(most, held)
        uses.subtract(operands(node))
        held += 1 - sum(not uses[arg] for arg in set(operands(node)))
    return most
