"""The functions that a definition may apply to elements, besides Python's operators. Public as `tas.fn`."""

from collections.abc import Callable

from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Expr, IndexValue, Number, apply
from torch_autosched.lowering.ir.index import Index, as_index


def named(name: str) -> Callable[..., Expr]:
    return lambda *operands: apply(name, *operands)


exp, expm1, log, log1p, sqrt, pow = map(named, ("exp", "expm1", "log", "log1p", "sqrt", "pow"))
exp2 = named("exp2")
tanh, erf, sin, cos, floor, ceil, abs = map(named, ("tanh", "erf", "sin", "cos", "floor", "ceil", "abs"))
maximum, minimum, equal, not_equal = map(named, ("max", "min", "eq", "ne"))


def where(test: Expr, a: Expr | Number, b: Expr | Number) -> Expr:
    return apply("where", test, a, b)


def position(index: Index | int) -> Expr:
    """An index as an int64 value."""
    return IndexValue(as_index(index), DType.int64)
