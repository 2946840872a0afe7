"""The reference for outputs that are more than their computation: scans, and what writes have changed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_autosched.lowering.ir.expr import Buffer, Load, contiguous_strides
from torch_autosched.lowering.ir.index import Var, weighted_sum
from torch_autosched.lowering.ir.program import Program
from torch_autosched.lowering.ir.scan import Scan
from torch_autosched.lowering.ir.write import Write
from torch_autosched.search.measure.checking.bounded import Bounded, after_roundings, cast, exact, widened
from torch_autosched.search.measure.checking.places import offsets_written
from torch_autosched.search.measure.checking.reference import Reference, index_values
from torch_autosched.search.measure.checking.slicing import Box, place_in, whole

_ROUNDINGS_OF_LOGADDEXP = 8
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


class FinalValues(Reference):
    def __init__(self, program: Program, inputs: Sequence[Tensor], room: int) -> None:
        super().__init__(program, inputs, room)
        self._program, self._tensors = program, dict(zip(program.inputs, inputs))

    def values(self, buffer: Buffer, box: Box) -> Bounded:
        if scan := self._program.scan_of(buffer):
            return self._scanned(scan, box)
        if write := self._program.write_into(buffer):
            axes = [Var(f"#{dim}", size) for dim, size in enumerate(buffer.shape)]
            offset = Load(buffer, tuple(axis.index for axis in axes)).offset
            places = index_values(offset, dict(zip(axes, box)), self.device).expand([len(side) for side in box])
            return self._after(write, places, super().values(buffer, box))
        if (write := self._program.write_of(buffer)) and (write.reducer or write.in_order):
            places = offsets_written(write, box, self._tensors)
            held = self._tensors[write.destination].as_strided([write.destination.span], [1])[places]
            return self._after(write, places, exact(widened(held)))
        return super().values(buffer, box)

    def _parts(self, buffer: Buffer, box: Box) -> Iterator[tuple[Box, Bounded]]:
        for part in self.slices(buffer, box):
            yield part, super().values(buffer, part)

    def _scanned(self, scan: Scan, box: Box) -> Bounded:
        dim, dtype = scan.dim, scan.output.dtype
        from_the_start = (*box[:dim], range(box[dim][-1] + 1), *box[dim + 1 :])
        terms = None
        for part, found in self._parts(scan.output, from_the_start):
            terms = terms or Bounded(*(tensor.new_empty([len(side) for side in from_the_start]) for tensor in found))
            for whole_tensor, tensor in zip(terms, found):
                whole_tensor[place_in(from_the_start, part)] = tensor
        assert terms
        value, error = terms
        count = torch.ones_like(error).cumsum(dim) - 1
        if scan.combiner == "add":
            total, magnitude = value.cumsum(dim, dtype=value.dtype), value.abs().cumsum(dim)
            inherited = error.cumsum(dim)
        elif scan.combiner == "mul":
            total, magnitude = value.cumprod(dim, dtype=value.dtype), value.abs().cumprod(dim)
            inherited = (value.abs() + error).cumprod(dim) - magnitude if error.any() else error
            # A product of some neighbours may leave the type's range, although that of all the terms does not.
            logs = value.abs().double().log2().nan_to_num(0, 0, 0).cumsum(dim)
            spread = logs.cummax(dim)[0].clamp(min=0) - logs.cummin(dim)[0].clamp(max=0)
            inherited = inherited.masked_fill((spread > 120) & dtype.is_float, torch.inf)
        else:
            total, inherited, count = value.logcumsumexp(dim), error.cummax(dim)[0], count * _ROUNDINGS_OF_LOGADDEXP
            magnitude = value.abs().nan_to_num(0, 0).cummax(dim)[0] + count.log1p() + 1
        result = after_roundings(total, inherited, magnitude, count, dtype.arithmetic)
        return Bounded(*(part[place_in(from_the_start, box)] for part in cast(result, dtype.arithmetic, dtype)))

    def _after(self, write: Write, places: Tensor, before: Bounded) -> Bounded:
        """What these offsets of its destination hold, once all of the source has arrived."""
        distinct, which = places.flatten().unique(return_inverse=True)
        before = Bounded(*(part.expand(places.shape).flatten() for part in before))
        arrivals = _Arrivals(write, Bounded(*(p.new_empty(len(distinct)).scatter_(0, which, p) for p in before)))
        weights = contiguous_strides(write.source.shape)
        rank = weighted_sum(tuple((axis.index, weight) for axis, weight in zip(write.axes, weights)))
        for box, terms in self._parts(write.source, whole(write.source.shape)):
            offsets = offsets_written(write, box, self._tensors).contiguous()
            at = torch.searchsorted(distinct, offsets).clamp(max=len(distinct) - 1)
            is_wanted = distinct[at] == offsets
            ranks = index_values(rank, dict(zip(write.axes, box)), self.device).expand(offsets.shape)
            arrivals.add(at[is_wanted], Bounded(*(part[is_wanted] for part in terms)), ranks[is_wanted])
        return Bounded(*(part[which].view(places.shape) for part in arrivals.result()))


class _Arrivals:
    """Some places of a write's destination, while the source's elements arrive there in any order."""

    def __init__(self, write: Write, before: Bounded) -> None:
        self._write, (self._value, self._error) = write, before
        self._count = torch.zeros_like(self._error)
        self._magnitude = self._value.double().abs()
        self._widest = self._magnitude + self._error  # of a product whose factors are all at their largest
        self._last_rank = torch.full_like(self._count, -1, dtype=torch.int64)

    def add(self, at: Tensor, terms: Bounded, ranks: Tensor) -> None:
        reducer, (value, error) = self._write.reducer, terms
        self._count.index_add_(0, at, torch.ones_like(error))
        if reducer is None:
            is_last = self._last_rank.scatter_reduce_(0, at, ranks, "amax")[at] == ranks
            self._value[at[is_last]], self._error[at[is_last]] = value[is_last], error[is_last]
            return
        self._value.scatter_reduce_(0, at, value, _REDUCTIONS[reducer])
        if reducer in ("add", "mul"):
            self._magnitude.scatter_reduce_(0, at, value.double().abs(), _REDUCTIONS[reducer])
            self._widest.scatter_reduce_(0, at, value.double().abs() + error, _REDUCTIONS[reducer])
        else:
            self._error.scatter_reduce_(0, at, error, "amax")

    def result(self) -> Bounded:
        write = self._write
        if write.reducer in ("add", "mul"):
            inherited = (self._widest - self._magnitude).nan_to_num(0, torch.inf)
            return after_roundings(self._value, inherited, self._magnitude, self._count, write.source.dtype)
        is_open = (self._count > 1) & (write.reducer is None and not write.in_order)  # any of them may be left there
        return Bounded(self._value, self._error.masked_fill(is_open, torch.inf))
