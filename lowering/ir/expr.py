"""Scalar expressions over the elements of buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from torch_autosched.lowering.collector import remembered
from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.index import (
    Extent,
    Guard,
    Index,
    Size,
    Var,
    as_index,
    largest,
    less_than,
    variables,
    weighted_sum,
    within,
)
from torch_autosched.lowering.ir.interning import Symbolic

ALIGNMENT = 16  # bytes

Number = bool | int | float

TRANSCENDENTAL = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "erf", "sin", "cos", "pow")
COMPARISONS = ("eq", "ne", "lt", "le")
BITWISE = ("and", "or", "xor", "not")
TO_WHOLE_NUMBERS = ("floor", "ceil", "rint")
_FLOAT_ONLY = (*TRANSCENDENTAL, *TO_WHOLE_NUMBERS, "div", "sqrt", "fmod")
_INTEGER_ONLY = (*BITWISE, "quotient", "shl", "shr")
_BINARY = (
    *(*COMPARISONS, "add", "sub", "mul", "div", "pow", "max", "min", "maxnum"),
    *("quotient", "fmod", "and", "or", "xor", "shl", "shr"),
)
ARITY = dict.fromkeys((*_FLOAT_ONLY, "neg", "abs", "not"), 1) | dict.fromkeys(_BINARY, 2) | {"where": 3}


@remembered(1 << 12)
def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(frozen=True)
class Buffer:
    """A strided array. `aligned` promises that it starts at a multiple of `ALIGNMENT`.

    Where `extents` or `steps` hold a run-time size, `shape` and `strides` hold its largest value.
    """

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    aligned: bool = True
    run_time: tuple[tuple[Extent, ...], tuple[Extent, ...]] | None = None

    @staticmethod
    def of(
        name: str, shape: Sequence[Extent], strides: Sequence[Extent] | None, dtype: DType, aligned: bool = True
    ) -> Buffer:
        """Without `strides` it is contiguous at its largest shape."""
        most = tuple(map(largest, shape))
        steps = contiguous_strides(most) if strides is None else tuple(strides)
        run_time = (tuple(shape), steps) if any(isinstance(n, Size) for n in (*shape, *steps)) else None
        return Buffer(name, most, tuple(map(largest, steps)), dtype, aligned, run_time)

    @property
    def extents(self) -> tuple[Extent, ...]:
        return self.run_time[0] if self.run_time else self.shape

    @property
    def steps(self) -> tuple[Extent, ...]:
        return self.run_time[1] if self.run_time else self.strides

    def at(self, values: Mapping[Size, int]) -> Buffer:
        """The fixed buffer that it is at these sizes."""
        if self.run_time is None:
            return self
        shape, strides = (tuple(n if isinstance(n, int) else values[n] for n in group) for group in self.run_time)
        return Buffer(self.name, shape, strides, self.dtype, self.aligned)

    @staticmethod
    def dense(name: str, shape: Sequence[Extent], dtype: DType) -> Buffer:
        return Buffer.of(name, shape, None, dtype)

    @cached_property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))

    def __getitem__(self, indices: Index | int | tuple[Index | int, ...]) -> Load:
        indices = indices if isinstance(indices, tuple) else (indices,)
        if len(indices) != len(self.shape):
            raise DefinitionError(f"{self.name} has {len(self.shape)} dimensions, not {len(indices)}")
        return Load(self, tuple(map(as_index, indices)))


class Expr(Symbolic):
    """A typed scalar value. Arithmetic operators build new expressions from same-typed ones and numbers."""

    dtype: DType

    def __add__(self, other: Expr | Number) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Number) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Expr | Number) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Number) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Expr | Number) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: Number) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Expr | Number) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __pow__(self, other: Expr | Number) -> Expr:
        return apply("pow", self, other)

    def __and__(self, other: Expr | Number) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Expr) -> Expr:
        return apply("or", self, other)

    def __xor__(self, other: Expr | Number) -> Expr:
        return apply("xor", self, other)

    def __rshift__(self, other: Expr | Number) -> Expr:
        return apply("shr", self, other)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __lt__(self, other: Expr | Number) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Expr | Number) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Expr | Number) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Expr | Number) -> Expr:
        return apply("le", other, self)

    def to(self, dtype: object) -> Expr:
        """Convert to a `DType`, or to the torch type of the same name."""
        target = DType.of(dtype)
        return self if self.dtype is target else Op("cast", (self,), target)


@dataclass(eq=False)
class Const(Expr):
    literal: str  # text, because as keys 0.0 equals -0.0 and NaN does not equal itself
    dtype: DType

    @property
    def value(self) -> Number:
        return float(self.literal) if self.dtype.is_float else int(self.literal)

    @property
    def text(self) -> str:
        """The shortest decimal that rounds to the value in its own type."""
        return str(np.float32(self.value)) if self.dtype is DType.float32 else self.literal


@dataclass(eq=False)
class IndexValue(Expr):
    index: Index
    dtype: DType


@dataclass(eq=False)
class Load(Expr):
    """An element of a buffer. Outside the buffer it touches no memory, and its value is arbitrary."""

    buffer: Buffer
    indices: tuple[Index, ...]

    def __post_init__(self) -> None:
        self.dtype = self.buffer.dtype

    @cached_property
    def offset(self) -> Index:
        pairs = zip(self.indices, self.buffer.steps)
        return weighted_sum(tuple((i * step, 1) if isinstance(step, Size) else (i, step) for i, step in pairs))

    @cached_property
    def vars(self) -> frozenset[Var]:
        return variables(self.indices)

    @cached_property
    def bounds(self) -> tuple[Guard, ...]:
        """What must hold for the access to stay inside its buffer."""
        dims = zip(self.indices, self.buffer.extents, self.buffer.strides)
        return tuple(guard for index, size, stride in dims if stride for guard in within(index, size))

    @cached_property
    def run_time_bounds(self) -> tuple[Guard, ...]:
        """The bounds that no loop's extent can promise."""
        dims = zip(self.indices, self.buffer.extents)
        return tuple(g for index, size in dims if isinstance(size, Size) for g in less_than(index - size.index, 0))

    def substitute(self, values: Mapping[Var, Index]) -> Load:
        return Load(self.buffer, tuple([index.substitute(values) for index in self.indices]))


@dataclass(eq=False)
class Op(Expr):
    name: str
    args: tuple[Expr, ...]
    dtype: DType


@dataclass(eq=False)
class Gather(Expr):
    """`table`, with the indices of `dims` taken from the values `args`, which are called positions.

    A negative position counts from the end, and is legal only if it `wraps`. A kernel fails on an illegal one, and
    never leaves the table.
    """

    table: Load
    dims: tuple[int, ...]
    args: tuple[Expr, ...]
    wraps: bool

    def __post_init__(self) -> None:
        self.dtype = self.table.dtype

    @property
    def lookups(self) -> list[tuple[Expr, Extent, Extent]]:
        """Each position, with the size and the stride of its dimension."""
        buffer = self.table.buffer
        return [(arg, buffer.extents[dim], buffer.steps[dim]) for arg, dim in zip(self.args, self.dims)]


def operands(expr: Expr) -> tuple[Expr, ...]:
    return expr.args if isinstance(expr, (Op, Gather)) else ()


def const(value: Number, dtype: DType) -> Expr:
    """`value`, rounded or wrapped as a store to `dtype` would."""
    if dtype.only_stores:
        return const(value, DType.float32).to(dtype)
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return Const(repr(float(np.dtype(dtype.name).type(value))), dtype)
    if dtype is DType.bool:
        return Const(str(int(bool(value))), dtype)
    low, high = map(int, dtype.limits)
    return Const(str((int(value) - low) % (high - low + 1) + low), dtype)


def apply(name: str, *args: Expr | Number) -> Expr:
    """The operation `name`. Operands must share a type; narrow floats are widened, and numbers follow.

    `max` and `min` return NaN if either operand is NaN. `maxnum` may return either operand then. The `quotient`
    of integers rounds toward zero, and its divisor must be neither 0 nor -1. `fmod` is what such a quotient of floats
    leaves. `rint` rounds ties to even. `shl` and `shr` shift by less than the type's width, and `shr` keeps the sign.
    """
    if ARITY.get(name) != len(args):
        raise DefinitionError(f"there is no operation {name!r} of {len(args)} operands")
    condition, values = (args[:1], args[1:]) if name == "where" else ((), args)
    tests = [test for test in condition if isinstance(test, Expr) and test.dtype is DType.bool]
    if len(tests) < len(condition):
        raise DefinitionError("the condition of where must be a bool expression")
    types = {value.dtype.arithmetic for value in values if isinstance(value, Expr)}
    if len(types) != 1:
        found = ", ".join(sorted(map(str, types))) or "only numbers"
        raise DefinitionError(f"{name} needs operands of one type, but got {found}; convert with .to(dtype)")
    dtype = types.pop()
    if name in (_INTEGER_ONLY if dtype.is_float else _FLOAT_ONLY):
        raise DefinitionError(f"{name} is not defined on {dtype}; convert with .to(dtype)")
    if not dtype.is_float and any(isinstance(value, float) for value in values):
        raise DefinitionError(f"{name} mixes {dtype} with a float; convert with .to(dtype)")
    typed = tuple(v.to(dtype) if isinstance(v, Expr) else const(v, dtype) for v in values)
    if dtype is DType.bool and name not in (*BITWISE, "where"):
        # One-bit arithmetic wraps on a GPU, where True + True must stay True.
        return apply(name, *(operand.to(DType.int32) for operand in typed)).to(DType.bool)
    return Op(name, (*tests, *typed), DType.bool if name in COMPARISONS else dtype)


@remembered(1 << 12)
def nodes(expr: Expr) -> tuple[Expr, ...]:
    """Each distinct subexpression, operands before their users."""
    seen: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in seen:
            for arg in operands(node):
                visit(arg)
            seen[node] = None

    visit(expr)
    return tuple(seen)


def loads(expr: Expr) -> Iterator[Load]:
    return (node for node in nodes(expr) if isinstance(node, Load))


def gathers(expr: Expr) -> Iterator[Gather]:
    return (node for node in nodes(expr) if isinstance(node, Gather))


def accessed(place: Load | Gather) -> Load:
    """The load that names its buffer, and has those of its indices that are no positions."""
    return place.table if isinstance(place, Gather) else place


def bounds_in(expr: Expr) -> list[Guard]:
    """What must hold for all of its accesses to stay inside their buffers."""
    accesses = (*loads(expr), *map(accessed, gathers(expr)))
    return list(dict.fromkeys(guard for access in accesses for guard in access.bounds))


def bounds_of_position(position: Expr) -> list[Guard]:
    """Where one of these fails it is no real position, whichever way its choices go, and so is not checked."""
    match position:
        case Op("where", (test, chosen, otherwise)):
            of_the_other = bounds_of_position(otherwise)
            return bounds_of_position(test) + [guard for guard in bounds_of_position(chosen) if guard in of_the_other]
        case Op():
            return [guard for operand in position.args for guard in bounds_of_position(operand)]
    return bounds_in(position)


def free_vars(expr: Expr) -> frozenset[Var]:
    used = [node.index for node in nodes(expr) if isinstance(node, IndexValue)]
    accesses = [*loads(expr), *(gather.table for gather in gathers(expr))]
    return variables(used + [index for access in accesses for index in access.indices])


def rewrite(expr: Expr, leaf: Callable[[Expr], Expr]) -> Expr:
    """`expr` with each constant, index value, load and gather replaced by `leaf` of it."""
    new: dict[Expr, Expr] = {}
    for node in nodes(expr):
        if isinstance(node, Op):
            new[node] = Op(node.name, tuple(new[arg] for arg in node.args), node.dtype)
        elif isinstance(node, Gather):
            new[node] = leaf(Gather(node.table, node.dims, tuple(new[arg] for arg in node.args), node.wraps))
        else:
            new[node] = leaf(node)
    return new[expr]


def substitute(expr: Expr, values: Mapping[Var, Index]) -> Expr:
    def leaf(node: Expr) -> Expr:
        if isinstance(node, IndexValue):
            return IndexValue(node.index.substitute(values), node.dtype)
        if isinstance(node, Gather):
            return Gather(node.table.substitute(values), node.dims, node.args, node.wraps)
        return node.substitute(values) if isinstance(node, Load) else node

    return rewrite(expr, leaf)
