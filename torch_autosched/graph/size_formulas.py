"""A number that follows from run-time sizes, such as `size ** -0.5`, as an expression that a kernel works out."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import sympy

from torch_autosched.graph.sizes import Parameters
from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Expr, const
from torch_autosched.lowering.ir.index import as_index
from torch_autosched.ops import functions as fn
from torch_autosched.ops.elementwise import truncated

# By the names of SymPy's functions and of PyTorch's. float64 holds every size exactly, as Python's floats do.
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "Add": lambda *terms: reduce(operator.add, terms),
    "Mul": lambda *factors: reduce(operator.mul, factors),
    "Max": lambda *values: reduce(fn.maximum, values),
    "Min": lambda *values: reduce(fn.minimum, values),
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "FloorDiv": lambda a, b: fn.floor(a / b),
    "FloatPow": operator.pow,
    "ToFloat": lambda x: x,
    "TruncToInt": truncated,
    "FloorToInt": fn.floor,
    "CeilToInt": fn.ceil,
    "OpaqueUnaryFn_sqrt": fn.sqrt,
}


def formula(found: Any, parameters: Parameters) -> Expr:
    if found.is_Number:
        return const(float(found), DType.float64)
    if isinstance(found, sympy.Symbol):
        return fn.position(as_index(parameters.of_symbol(found))).to(DType.float64)
    if isinstance(found, sympy.Pow) and found.exp.is_Integer and found.exp > 0:
        return reduce(operator.mul, [formula(found.base, parameters)] * int(found.exp))
    if (function := _FUNCTIONS.get(type(found).__name__)) is None:
        raise DefinitionError(f"an argument is known only at run time, through {type(found).__name__}")
    return function(*(formula(argument, parameters) for argument in found.args))
