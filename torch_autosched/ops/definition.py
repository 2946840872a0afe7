"""What an operator's definition is given and what it may do, and the registry of definitions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer, Expr, Gather, Load, Number, contiguous_strides
from torch_autosched.lowering.ir.index import ZERO, Extent, Index, as_index, largest, weighted_sum, within
from torch_autosched.lowering.ir.program import Compute, define
from torch_autosched.lowering.ir.scan import Scan
from torch_autosched.lowering.ir.write import Write
from torch_autosched.lowering.names import Names
from torch_autosched.ops.conditions import guarded
from torch_autosched.ops.float8 import before_e4m3
from torch_autosched.torch_internals import OpOverload, OpOverloadPacket, unwrapped_operator

Definition = TypeVar("Definition", bound=Callable[..., None])
DEFINITIONS: dict[Any, Callable[..., None]] = {}


def define_op(*operators: Any) -> Callable[[Definition], Definition]:
    """Register `definition(op, *args, **kwargs)` for ATen or `torch.library` operators.

    It gets an `OpBuilder`, then the operator's arguments with an `Operand` for each tensor, and calls
    `op.result` once for each result. Raising `DefinitionError` leaves that call to PyTorch, with the reason.
    """
    overloads = []
    for operator in operators:
        operator = unwrapped_operator(operator)
        if isinstance(operator, OpOverloadPacket):
            operator = getattr(operator, "default", operator)
        if not isinstance(operator, OpOverload):
            raise DefinitionError(f"expected an operator such as torch.ops.aten.add.Tensor, not {operator!r}")
        overloads.append(operator)

    def register(definition: Definition) -> Definition:
        DEFINITIONS.update(dict.fromkeys(overloads, definition))
        return definition

    return register


def _dimension_order(shape: Sequence[Extent], strides: Sequence[int]) -> list[int]:
    return sorted(range(len(shape)), key=lambda dim: (shape[dim] != 1, -strides[dim]))


@dataclass(frozen=True)
class Operand:
    """A tensor that a definition reads: `x[i, j]` is an expression.

    If it is a view of a dense `buffer`, `view` holds its strides and offset, which fold into the indices.
    """

    buffer: Buffer
    shape: tuple[Any, ...]  # ints, or run-time sizes, which allow no arithmetic
    view: tuple[tuple[int, ...], int] | None = None

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def dimension_order(self) -> list[int]:
        """From the outermost in memory to the innermost."""
        return _dimension_order(self.shape, self.view[0] if self.view else self.buffer.strides)

    def __getitem__(self, indices: Index | int | Sequence[Index | int]) -> Load:
        indices = tuple(indices) if isinstance(indices, Sequence) else (indices,)
        if any(isinstance(index, Expr) for index in indices):
            raise DefinitionError(f"to read {self.buffer.name} at another tensor's element, use .gather([...])")
        for index, size in zip(indices, self.shape):
            if isinstance(size, int) and within(as_index(index), size):
                raise DefinitionError(f"{self.buffer.name} is read at {index}, which is not within 0..{size - 1}")
        return self.anywhere(indices)

    def padded(self, indices: Sequence[Index | int], fill: Expr | Number) -> Expr:
        """The element at `indices`, or `fill` where they are out of bounds."""
        bounds = (guard for index, size in zip(indices, self.shape) for guard in within(as_index(index), size))
        return guarded(bounds, self.anywhere(indices), fill)

    def gather(self, indices: Sequence[Index | int | Expr], wraps: bool = False) -> Expr:
        """The element at `indices`, of which some are values: elements of other inputs, or worked out from indices.

        If it `wraps`, they may be negative.
        """
        positions = {dim: index for dim, index in enumerate(indices) if isinstance(index, Expr)}
        table = self[[ZERO if isinstance(index, Expr) else index for index in indices]]
        return Gather(table, tuple(positions), tuple(positions.values()), wraps) if positions else table

    def anywhere(self, indices: Sequence[Index | int]) -> Load:
        """The element at `indices`, or an arbitrary value where they are out of bounds."""
        if self.view is None:
            return self.buffer[tuple(indices)]
        if len(indices) != len(self.shape):
            raise DefinitionError(f"{self.buffer.name} has {len(self.shape)} dimensions, not {len(indices)}")
        strides, start = self.view
        steps = zip(indices, strides, self.shape)
        offset = weighted_sum(tuple((as_index(index), step) for index, step, size in steps if size != 1)) + start
        dims = zip(self.buffer.shape, self.buffer.strides)
        return self.buffer[tuple(offset // stride % size if size > 1 else ZERO for size, stride in dims)]

    def broadcast(self, indices: Sequence[Index]) -> Expr:
        """The element that broadcasting pairs with `indices` of a larger tensor."""
        trailing = indices[len(indices) - len(self.shape) :]
        return self[[index if size != 1 else ZERO for index, size in zip(trailing, self.shape)]]


class OpBuilder:
    """Collects the computations of one operator call. `layouts` give a buffer like each result."""

    def __init__(self, name: str, layouts: Sequence[Callable[[], Buffer]], device: torch.device, names: Names) -> None:
        self.name = names.fresh(name)
        self.computes: list[Compute] = []
        self.results: list[Buffer] = []
        self.writes: list[Write] = []
        self.scans: list[Scan] = []
        self.in_memory: set[Buffer] = set()
        self.trusted_positions: dict[str, int] = {}
        self.device = device
        self.unread_results: Collection[int] = ()  # by position. They must be defined all the same.
        self._layouts = layouts
        self._names = names

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of the next result."""
        return self._next.extents

    @property
    def dtype(self) -> DType:
        """The type of the next result."""
        return self._next.dtype

    @property
    def dimension_order(self) -> list[int]:
        """The next result's dimensions, from the outermost in memory."""
        return _dimension_order(self.shape, self._next.strides)

    @property
    def _next(self) -> Buffer:
        if len(self.results) == len(self._layouts):
            raise DefinitionError(f"{self.name} has only {len(self._layouts)} results")
        return self._layouts[len(self.results)]()

    def stage(
        self,
        suffix: str,
        shape: Sequence[Extent],
        body: Callable[..., Expr],
        *,
        over: Sequence[Extent] = (),
        reducer: str | None = None,
        order: Sequence[int] | None = None,
        dtype: DType | None = None,
    ) -> Operand:
        """An intermediate tensor, in a block named after the operator and `suffix`.

        `body` takes an index for each size in `shape`, then for each in `over`, which it is reduced over
        with "add" (the default), "max" or "min". `order` lists its dimensions, from the outermost in memory.
        """
        order = order or range(len(shape))
        steps = dict(zip(order, contiguous_strides(tuple(largest(shape[dim]) for dim in order))))
        name, strides = self._block_name(suffix), [steps[dim] for dim in range(len(shape))]
        self.computes.append(define(name, shape, body, over=over, reducer=reducer, dtype=dtype, strides=strides))
        return Operand(self.computes[-1].output, tuple(shape))

    def result(
        self, body: Callable[..., Expr], *, over: Sequence[Extent] = (), reducer: str | None = None, suffix: str = ""
    ) -> Operand:
        """The operator's next result, converted to its type and laid out as PyTorch would."""
        shape, name = self.shape, self._block_name(suffix)
        compute = define(name, shape, body, over=over, reducer=reducer, dtype=self.dtype, strides=self._next.steps)
        if self.dtype is DType.float8_e4m3fn and compute.body.dtype is not self.dtype and not compute.reducer:
            compute = replace(compute, body=before_e4m3(compute.body))
        self.computes.append(compute)
        self.results.append(compute.output)
        return Operand(compute.output, shape)

    def write(
        self,
        shape: Sequence[Extent],
        value: Callable[..., Expr],
        place: Callable[..., Expr],
        order: Sequence[int],
        reducer: str | None = None,
        in_order: bool = False,
    ) -> None:
        """Over `shape`, each `value` goes to a `place`, which is an element of an input or of an earlier result.

        With a `reducer` ("add", "mul", "max" or "min") it is combined with what is there. Values that have one place
        arrive there in any order, unless they go `in_order`.
        """
        dtype = place(*[ZERO] * len(shape)).dtype
        steps = dict(zip(order, contiguous_strides(tuple(largest(shape[dim]) for dim in order))))
        strides = [steps[dim] for dim in range(len(shape))]
        copy = define(self._block_name(""), shape, value, dtype=dtype, strides=strides)
        element = place(*copy.store.indices)
        if not isinstance(element, Load | Gather):
            raise DefinitionError(f"{self.name} must write to elements of an input")
        write = Write(copy.output, copy.axes, element, reducer)
        self.computes.append(copy)
        if write.destination not in self.results:
            self.results.append(copy.output)
        self.writes.append(replace(write, in_order=in_order and bool(reducer or write.colliding_dims)))

    def scan(self, body: Callable[..., Expr], dim: int, combiner: str = "add") -> None:
        """The next result, as the running totals of `body` along `dim`, by "add", "mul" or "logaddexp"."""
        result = self.result(body)
        self.scans.append(Scan(result.buffer, dim % len(result.shape), combiner))

    def needs_in_memory(self, x: Operand) -> None:
        """The operator that gives `x` is then not fused into this one."""
        self.in_memory.add(x.buffer)

    def _block_name(self, suffix: str) -> str:
        if suffix or any(compute.name == self.name for compute in self.computes):
            return self._names.fresh(f"{self.name}_{suffix}".rstrip("_"))
        return self.name
