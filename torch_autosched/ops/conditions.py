"""Conditions on indices, as values."""

from collections.abc import Iterable
from functools import reduce

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Expr, IndexValue, Number
from torch_autosched.lowering.ir.index import Guard, Index
from torch_autosched.ops.functions import named, where


def narrow_position(index: Index) -> Expr:
    """An index along one dimension of an image, as a value."""
    if max(-index.lo, index.hi) >= 1 << 31:
        raise DefinitionError("a dimension has more than a billion elements")
    return IndexValue(index, DType.int32)


def below(index: Index, bound: int) -> Expr:
    """`index < bound`, in the narrowest type that will do."""
    return IndexValue(index, DType.int32 if max(-index.lo, index.hi, abs(bound)) < 1 << 30 else DType.int64) < bound


def guarded(guards: Iterable[Guard], value: Expr, otherwise: Expr | Number) -> Expr:
    tests = [below(guard.index, guard.bound) for guard in guards]
    return where(reduce(named("and"), tests), value, otherwise) if tests else value
