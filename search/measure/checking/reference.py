"""Any part of a program's results in float64, with error bounds, in a limited amount of memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from torch_autosched.lowering.ir.approximation import may_approximate
from torch_autosched.lowering.ir.contraction import summed_factors, written_factors
from torch_autosched.lowering.ir.expr import Buffer, Const, Expr, Gather, IndexValue, Load, Op, nodes, operands
from torch_autosched.lowering.ir.index import Div, Index, Scaled, Var
from torch_autosched.lowering.ir.program import Compute, Program
from torch_autosched.lowering.runtime.launcher import torch_dtype
from torch_autosched.search.measure.checking.bounded import (
    Bounded,
    PartialSum,
    apply,
    cast,
    exact,
    roundings_per_term,
    widened,
)
from torch_autosched.search.measure.checking.slicing import (
    BOUNDED_BYTES,
    Box,
    Piece,
    Region,
    Slicer,
    box_of,
    box_read,
    contains,
    place_in,
    region_of,
    values_of,
    volume,
    whole,
)

_LEAST_SHARE = 8  # a nested piece always gets this fraction of the room, and so do the results that are kept


class _Block(NamedTuple):
    """A part of a buffer. `error` is None where it is exact; an input's `value` has its own type."""

    buffer: Buffer
    box: Box
    value: Tensor
    error: Tensor | None


class Reference:
    """Intermediate results are computed only where they are read, and dropped with the piece that read them."""

    def __init__(self, program: Program, inputs: Sequence[Tensor], room: int) -> None:
        self._precision, self._room, self.device = program.precision, room, inputs[0].device
        self._inputs = {b: _Block(b, whole(b.shape), tensor, None) for b, tensor in zip(program.inputs, inputs)}
        self._approximates = may_approximate(program)
        self._held: list[_Block] = []  # for the pieces under way
        self._kept: list[_Block] = []  # small results of much work, such as a total that every piece divides by
        self._slicer = Slicer(program, lambda buffer, box: self._find(buffer, box) is not None)

    def slices(self, buffer: Buffer, box: Box) -> Iterator[Box]:
        """Boxes that make up this one, each small enough to ask the `values` of."""
        compute = self._slicer.producers[buffer]
        pieces = self._slicer.pieces(compute, region_of(compute, box), self._room, compute.axes)
        return (box_of(compute, piece.region) for piece in pieces)

    def values(self, buffer: Buffer, box: Box) -> Bounded:
        with self._dropping_blocks():
            return self._computed(self._slicer.producers[buffer], box, fits=False)[0]

    def _find(self, buffer: Buffer, box: Box) -> _Block | None:
        if buffer in self._inputs:
            return self._inputs[buffer]
        blocks = (*self._held, *self._kept)
        return next((block for block in blocks if block.buffer == buffer and contains(block.box, box)), None)

    def _computed(self, compute: Compute, box: Box, fits: bool) -> tuple[Bounded, bool]:
        """The result there, and whether it took several pieces."""
        region = region_of(compute, box)
        room = max(self._room - _bytes(self._held), self._room // _LEAST_SHARE)
        pieces = [Piece(region, True)] if fits else list(self._slicer.pieces(compute, region, room, compute.all_axes))
        if len(pieces) == 1:
            return self._finished(compute, box, self._terms(compute, pieces[0])), False

        total = _Total(compute, box)
        for piece in pieces:
            with self._dropping_blocks():
                total.add(box_of(compute, piece.region), self._terms(compute, piece))
        return self._finished(compute, box, total.result()), True

    @contextmanager
    def _dropping_blocks(self) -> Iterator[None]:
        count = len(self._held)
        try:
            yield
        finally:
            del self._held[count:]

    def _terms(self, compute: Compute, piece: Piece) -> Bounded | PartialSum:
        for buffer, box in self._slicer.demands(compute, piece.region):
            if (block := self._find(buffer, box)) is None:
                (value, error), took_long = self._computed(self._slicer.producers[buffer], box, piece.fits)
                block = _Block(buffer, box, value, error if error.any() else None)
                if took_long:
                    self._keep(block)
            if not any(block is other for other in self._held):  # one that is only kept may be dropped at any time
                self._held.append(block)
        return _Evaluator(compute, piece.region, self._find, self.device, self._approximates).terms()

    def _keep(self, block: _Block) -> None:
        if _bytes([block]) <= self._room // _LEAST_SHARE:
            self._kept.append(block)
            while _bytes(self._kept) > self._room // _LEAST_SHARE:
                del self._kept[0]

    def _finished(self, compute: Compute, box: Box, result: Bounded | PartialSum) -> Bounded:
        if isinstance(result, PartialSum):
            length = prod(axis.extent for axis in compute.reduce_axes)
            precision = self._precision if written_factors(compute.body) else "ieee"
            result = result.bounded(length, roundings_per_term(compute, self._precision), compute.body.dtype, precision)
        result = cast(result, compute.body.dtype, compute.output.dtype)
        return Bounded(*(part.expand([len(side) for side in box]) for part in result))


def _bytes(blocks: Sequence[_Block]) -> int:
    return sum(volume(block.box) for block in blocks) * BOUNDED_BYTES


class _Total:
    """Puts a computation's result together from pieces, which may each have only some of a reduction's terms."""

    def __init__(self, compute: Compute, box: Box) -> None:
        self._compute, self._box = compute, box
        self._tensors: list[Tensor] = []
        self._is_of_small_integers = True

    def add(self, box: Box, terms: Bounded | PartialSum) -> None:
        tensors = [part for part in terms if isinstance(part, Tensor)]
        if not self._tensors:
            self._tensors = [self._neutral(tensor, is_value=not n) for n, tensor in enumerate(tensors)]
        for position, (total, tensor) in enumerate(zip(self._tensors, tensors)):
            place = total[place_in(self._box, box)]
            place.copy_(self._joiner(is_value=not position)(place, tensor))
        self._is_of_small_integers &= isinstance(terms, PartialSum) and terms.is_of_small_integers

    def result(self) -> Bounded | PartialSum:
        if len(self._tensors) == len(Bounded._fields):
            return Bounded(*self._tensors)
        total, magnitude, inherited = self._tensors
        return PartialSum(total, magnitude, inherited, self._is_of_small_integers)

    def _neutral(self, like: Tensor, is_value: bool) -> Tensor:
        low, high = self._compute.body.dtype.limits
        start = {"max": low, "maxnum": low, "min": high}.get(self._compute.reducer or "", 0) if is_value else 0
        return like.new_full([len(side) for side in self._box], start)

    def _joiner(self, is_value: bool) -> Callable[[Tensor, Tensor], Tensor]:
        if self._compute.reducer is None:
            return lambda _, new: new
        if self._compute.reducer == "add":
            return torch.add
        return torch.minimum if is_value and self._compute.reducer == "min" else torch.maximum


class _Evaluator:
    """One piece. Tensors have one dimension for each axis of the computation, of size 1 where they do not vary."""

    def __init__(
        self,
        compute: Compute,
        region: Region,
        find: Callable[[Buffer, Box], _Block | None],
        device: torch.device,
        approximates: bool,
    ) -> None:
        self._approximates = approximates
        self._compute, self._region, self._find, self._device = compute, region, find, device
        self._spatial_rank, self._rank = len(compute.axes), len(compute.all_axes)
        self._term_counts = [len(region[axis]) for axis in compute.reduce_axes]

    def terms(self) -> Bounded | PartialSum:
        compute = self._compute
        if compute.reducer == "add" and compute.body.dtype.is_float:
            one = exact(torch.ones([1] * self._rank, dtype=torch.float64, device=self._device))
            a, b = (
                map(self._value, pair) if (pair := written_factors(compute.body)) else (self._value(compute.body), one)
            )
            return PartialSum.of(a, b, self._contract)
        if pair := summed_factors(compute):
            a, b = (Bounded(value.double(), error) for value, error in map(self._value, pair))
            return PartialSum.of(a, b, self._contract)
        value, error = self._value(compute.body)
        if compute.reducer is None:
            return Bounded(value, error)
        if compute.reducer == "add":
            return Bounded(self._fold(torch.sum, value).to(value.dtype), self._fold(torch.sum, error))
        extremum = torch.amin if compute.reducer == "min" else torch.amax
        return Bounded(self._fold(extremum, value), self._fold(torch.amax, error))

    def _over_terms(self, tensor: Tensor) -> Tensor:
        return tensor.expand([*tensor.shape[: self._spatial_rank], *self._term_counts])

    def _fold(self, function: Callable[..., Tensor], terms: Tensor) -> Tensor:
        dims = list(range(self._spatial_rank, self._rank))
        return function(self._over_terms(terms), dim=dims) if dims else terms

    def _contract(self, a: Tensor, b: Tensor) -> Tensor:
        """The sum of `a * b` over the reduce axes, without forming the product."""
        labels = list(range(self._rank))
        return torch.einsum(self._over_terms(a), labels, self._over_terms(b), labels, labels[: self._spatial_rank])

    def _value(self, expr: Expr) -> Bounded:
        values: dict[Expr, Bounded] = {}
        uses = Counter(arg for node in nodes(expr) for arg in operands(node))
        for node in nodes(expr):
            values[node] = self._node(node, [values[arg] for arg in operands(node)])
            uses.subtract(operands(node))
            for arg in {arg for arg in operands(node) if not uses[arg]}:
                del values[arg]
        return values[expr]

    def _node(self, node: Expr, arguments: Sequence[Bounded]) -> Bounded:
        if isinstance(node, Gather):
            return self._loaded(node.table, {dim: at.value.long() for dim, at in zip(node.dims, arguments)})
        if isinstance(node, Load):
            return self._loaded(node, {})
        if isinstance(node, IndexValue):
            return exact(self._index(node.index).to(torch_dtype(node.dtype)))
        if isinstance(node, Const):
            constant = torch.full([1] * self._rank, node.value, dtype=torch_dtype(node.dtype), device=self._device)
            return exact(widened(constant))
        assert isinstance(node, Op)
        return apply(node, arguments, self._approximates)

    def _index(self, index: Index) -> Tensor:
        return index_values(index, {axis: self._region[axis] for axis in self._compute.all_axes}, self._device)

    def _loaded(self, load: Load, positions: dict[int, Tensor]) -> Bounded:
        """`positions` take the place of the load's own indices along their dimensions."""
        box = box_read(load, self._region)
        block = self._find(load.buffer, box)
        assert block is not None
        is_inside = all(side == values_of(index, self._region) for side, index in zip(box, load.indices))
        is_affine = all(isinstance(atom, Var) for index in load.indices for atom, _ in index.terms)
        ascends = all(step > 0 for index in load.indices for _, step in index.terms)

        def read(tensor: Tensor) -> Tensor:
            if is_inside and is_affine and ascends and not positions:
                return self._viewed(tensor, block.box, load)
            return self._gathered(tensor, block.box, load, box, positions)

        value = widened(read(block.value))
        return exact(value) if block.error is None else Bounded(value, read(block.error))

    def _viewed(self, tensor: Tensor, held: Box, load: Load) -> Tensor:
        axes, region = self._compute.all_axes, self._region
        start, strides = int(tensor.storage_offset()), [0] * self._rank
        for index, side, stride in zip(load.indices, held, tensor.stride()):
            start += side.index(values_of(index, region)[0]) * stride
            for n, axis in enumerate(axes):
                strides[n] += (index.stride(axis) or 0) * region[axis].step // side.step * stride
        return tensor.as_strided([len(region[axis]) if axis in load.vars else 1 for axis in axes], strides, start)

    def _gathered(self, tensor: Tensor, held: Box, load: Load, box: Box, positions: dict[int, Tensor]) -> Tensor:
        """Through one tensor of offsets, as indexing with one for each dimension would expand them all."""
        offset = torch.zeros([1] * self._rank, dtype=torch.int64, device=self._device)
        for dim, (index, side, stride) in enumerate(zip(load.indices, held, tensor.stride())):
            if dim in positions:
                position = positions[dim] % len(side)  # a negative one counts from the end
            else:
                position = (self._index(index).clamp(box[dim][0], box[dim][-1]) - side.start) // side.step
            offset = offset + position * stride
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        return tensor.as_strided([span], [1]).index_select(0, offset.flatten()).view(offset.shape)


def index_values(index: Index, region: Region, device: torch.device) -> Tensor:
    """With one dimension for each axis of the region, in its order."""
    total = torch.full([1] * len(region), index.constant, device=device)
    for atom, coefficient in index.terms:
        if isinstance(atom, Var):
            values = region[atom]
            shape = [len(values) if axis is atom else 1 for axis in region]
            term = torch.arange(values.start, values.stop, values.step, device=device).view(shape)
        else:
            assert not isinstance(atom, Scaled)
            operand = index_values(atom.operand, region, device)
            term = operand // atom.divisor if isinstance(atom, Div) else operand % atom.divisor
        total = total + term * coefficient
    return total
