"""What an operator's definition is given and what it may do, and the registry of definitions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer, Expr
from torch_autosched.lowering.ir.index import ZERO, Index, as_index, weighted_sum
from torch_autosched.lowering.ir.program import Compute, define
from torch_autosched.lowering.names import Names

Definition = TypeVar("Definition", bound=Callable[..., None])
DEFINITIONS: dict[Any, Callable[..., None]] = {}


def define_op(*operators: Any) -> Callable[[Definition], Definition]:
    """Register `definition(op, *args, **kwargs)` for ATen or `torch.library` operators.

    It gets an `OpBuilder`, then the operator's arguments with an `Operand` for each tensor, and calls
    `op.result` once for each result. Raising `DefinitionError` leaves that call to PyTorch, with the reason.
    """
    overloads = []
    for operator in operators:
        operator = getattr(operator, "_opoverload", operator)  # what torch.library.custom_op returns
        if isinstance(operator, torch._ops.OpOverloadPacket):
            operator = getattr(operator, "default", operator)
        if not isinstance(operator, torch._ops.OpOverload):
            raise DefinitionError(f"expected an operator such as torch.ops.aten.add.Tensor, not {operator!r}")
        overloads.append(operator)

    def register(definition: Definition) -> Definition:
        DEFINITIONS.update(dict.fromkeys(overloads, definition))
        return definition

    return register


@dataclass(frozen=True)
class Operand:
    """A tensor that a definition reads: `x[i, j]` is an expression.

    If it is a view of a dense `buffer`, `view` holds its strides and offset, which fold into the indices.
    """

    buffer: Buffer
    shape: tuple[int, ...]
    view: tuple[tuple[int, ...], int] | None = None

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def __getitem__(self, indices: Index | int | Sequence[Index | int]) -> Expr:
        indices = tuple(indices) if isinstance(indices, Sequence) else (indices,)
        if self.view is None:
            return self.buffer[indices]
        if len(indices) != len(self.shape):
            raise DefinitionError(f"{self.buffer.name} has {len(self.shape)} dimensions, not {len(indices)}")
        strides, start = self.view
        steps = zip(indices, strides, self.shape)
        offset = weighted_sum(tuple((as_index(index), step) for index, step, size in steps if size > 1)) + start
        dims = zip(self.buffer.shape, self.buffer.strides)
        return self.buffer[tuple(offset // stride % size if size > 1 else ZERO for size, stride in dims)]

    def broadcast(self, indices: Sequence[Index]) -> Expr:
        """The element that broadcasting pairs with `indices` of a larger tensor."""
        trailing = indices[len(indices) - len(self.shape) :]
        return self[[index if size > 1 else ZERO for index, size in zip(trailing, self.shape)]]


class OpBuilder:
    """Collects the computations of one operator call. `examples` are tensors like its results."""

    def __init__(self, name: str, examples: Sequence[torch.Tensor], names: Names) -> None:
        self.name = names.fresh(name)
        self.computes: list[Compute] = []
        self.results: list[Buffer] = []
        self._examples = examples
        self._names = names

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the next result."""
        return tuple(self._next.shape)

    @property
    def dtype(self) -> DType:
        """The type of the next result."""
        return DType.of(self._next.dtype)

    @property
    def _next(self) -> torch.Tensor:
        if len(self.results) == len(self._examples):
            raise DefinitionError(f"{self.name} has only {len(self._examples)} results")
        return self._examples[len(self.results)]

    def stage(
        self,
        suffix: str,
        shape: Sequence[int],
        body: Callable[..., Expr],
        *,
        over: Sequence[int] = (),
        reducer: str | None = None,
    ) -> Operand:
        """An intermediate tensor, in a block named after the operator and `suffix`.

        `body` takes an index for each size in `shape`, then for each in `over`, which it is reduced over
        with "add" (the default), "max" or "min".
        """
        self.computes.append(define(self._block_name(suffix), shape, body, over=over, reducer=reducer))
        return Operand(self.computes[-1].output, tuple(shape))

    def result(
        self, body: Callable[..., Expr], *, over: Sequence[int] = (), reducer: str | None = None, suffix: str = ""
    ) -> Operand:
        """The operator's next result, converted to its type and laid out as PyTorch would."""
        shape, name = self.shape, self._block_name(suffix)
        compute = define(name, shape, body, over=over, reducer=reducer, dtype=self.dtype, strides=self._next.stride())
        self.computes.append(compute)
        self.results.append(compute.output)
        return Operand(compute.output, shape)

    def _block_name(self, suffix: str) -> str:
        if suffix or any(compute.name == self.name for compute in self.computes):
            return self._names.fresh(f"{self.name}_{suffix}".rstrip("_"))
        return self.name
