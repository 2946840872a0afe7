"""What to compute, with no word on how: a program is a list of computations over buffers."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf, prod
from typing import NamedTuple

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import (
    Buffer,
    Expr,
    Gather,
    Load,
    Op,
    const,
    free_vars,
    gathers,
    loads,
    nodes,
)
from torch_autosched.lowering.ir.index import Extent, Guard, Size, Var, largest, variables, within
from torch_autosched.lowering.ir.interning import DEFINING
from torch_autosched.lowering.ir.scan import SCAN_IDENTITIES, Scan
from torch_autosched.lowering.ir.write import WRITE_REDUCERS, Write, has_atomic

REDUCERS = ("add", "max", "min", "maxnum")
# Tensor cores add float8 products with some 13 bits. The first lets them do so for a few terms at a time, and the
# second for all.
FLOAT8_PRECISIONS = ("float8", "fast_float8")
PRECISIONS = ("ieee", "tf32", *FLOAT8_PRECISIONS)
is_usable_name = re.compile(r"[A-Za-z][A-Za-z0-9_]*").fullmatch  # as it is, in C and in Python


class Allowed(NamedTuple):
    """The integers in `range(start, stop)`, with or without zero."""

    start: int
    stop: int
    zero: bool


def identity(reducer: str, dtype: DType) -> Expr:
    low, high = dtype.limits
    return const({"add": 0, "max": low, "maxnum": low, "min": high}[reducer], dtype)


@dataclass(frozen=True, eq=False)
class Compute:
    """`output[axes] = body`, or with a reducer, its fold over the `reduce_axes` where `domain` holds.

    A reduction accumulates in the body's type. The result is converted to the output's type when stored.
    """

    name: str
    output: Buffer
    axes: tuple[Var, ...]
    body: Expr
    reduce_axes: tuple[Var, ...] = ()
    reducer: str | None = None
    domain: tuple[Guard, ...] = ()

    @cached_property
    def all_axes(self) -> tuple[Var, ...]:
        return self.axes + self.reduce_axes

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        return tuple(loads(self.body))

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        accesses = (*self.loads, *(gather.table for gather in gathers(self.body)))
        return tuple(dict.fromkeys(access.buffer for access in accesses))

    @cached_property
    def store(self) -> Load:
        return Load(self.output, tuple(axis.index for axis in self.axes))

    @cached_property
    def operations(self) -> tuple[str, ...]:
        """The arithmetic done at each point of the iteration space."""
        names = [node.name for node in nodes(self.body) if isinstance(node, Op) and node.name != "cast"]
        return (*names, self.reducer) if self.reducer else tuple(names)

    @cached_property
    def points(self) -> int:
        return prod(axis.extent for axis in self.all_axes)


def define(
    name: str,
    shape: Sequence[Extent],
    body: Callable[..., Expr],
    *,
    over: Sequence[Extent] = (),
    reducer: str | None = None,
    dtype: DType | None = None,
    strides: Sequence[Extent] | None = None,
) -> Compute:
    """A computation from a function of one index for each size in `shape`, then each in `over`."""
    batch = "b" if len(shape) == 3 else [*"abcdefgh", *(f"b{dim}" for dim in range(8, len(shape)))]
    spatial = [*batch[: max(0, len(shape) - 2)], "i", "j"]
    axes = tuple(Var(axis, largest(size)) for axis, size in zip(spatial, shape))
    over = [over] if isinstance(over, (int, Size)) else over
    reduce_axes = tuple(Var("k" if len(over) == 1 else f"k{dim}", largest(size)) for dim, size in enumerate(over))
    token = DEFINING.set(True)
    try:
        value = body(*(axis.index for axis in axes + reduce_axes))
    except TypeError as error:
        raise DefinitionError(
            f"the body of {name} is given {len(axes + reduce_axes)} indices, which become values through "
            f"tas.fn.position, and it failed: {error}"
        ) from error
    finally:
        DEFINING.reset(token)
    if not isinstance(value, Expr):
        raise DefinitionError(f"the body of {name} must be an expression, not {type(value).__name__}")
    if over or reducer:
        reducer = reducer or "add"
        value = value.to(DType.int64 if value.dtype is DType.bool else value.dtype.arithmetic)
    output = Buffer.of(name, shape, strides, dtype or value.dtype)
    domain = tuple(guard for axis, size in zip(reduce_axes, over) for guard in within(axis.index, size))
    return Compute(name, output, axes, value, reduce_axes, reducer, domain)


@dataclass(frozen=True, eq=False)
class Program:
    """Computations in an order where each reads only inputs and earlier results.

    `precision` says what tensor cores may round: float32 factors to TF32, or sums of float8. `trusted_positions`
    names the inputs that the library would use unchecked as indices, each with the size that it indexes.
    `frozen` names the inputs that are the same at every call. `writes` send some of the outputs into inputs or
    into other outputs, and `scans` make running totals of some.
    """

    name: str
    inputs: tuple[Buffer, ...]
    computes: tuple[Compute, ...]
    outputs: tuple[Buffer, ...]
    precision: str = "ieee"
    trusted_positions: Mapping[str, int] = field(default_factory=dict)
    frozen: frozenset[str] = frozenset()
    writes: tuple[Write, ...] = ()
    scans: tuple[Scan, ...] = ()

    def __post_init__(self) -> None:
        buffers = [*self.inputs, *(compute.output for compute in self.computes)]
        names = [self.name, *(buffer.name for buffer in buffers)]
        names += [name for c in self.computes for name in (c.name, *(axis.name for axis in c.all_axes))]
        for name in (*names, *(size.name for size in self.sizes)):
            if not is_usable_name(name):
                raise DefinitionError(f"{name!r} is not a usable name: use letters, digits and underscores")
        if len({buffer.name for buffer in buffers}) < len(buffers):
            raise DefinitionError(f"two buffers of {self.name} have the same name")
        if not self.inputs:
            raise DefinitionError(f"{self.name} reads no tensor")
        if self.precision not in PRECISIONS:
            raise DefinitionError(f"precision must be one of {PRECISIONS}, not {self.precision!r}")
        for buffer in buffers:
            if min(buffer.shape, default=1) < 1 or min(buffer.strides, default=0) < 0:
                raise DefinitionError(f"{buffer.name} is empty or has a negative stride")
        for position, compute in enumerate(self.computes):
            _check(compute, buffers[: len(self.inputs) + position])
        if not self.outputs or not set(self.outputs) <= set(buffers[len(self.inputs) :]):
            raise DefinitionError(f"the outputs of {self.name} must be results of its computations")
        tables = (gather.table.buffer for compute in self.computes for gather in gathers(compute.body))
        positions = (position for gather in self._lookups for position in gather.args)
        if not set(tables) <= set(self.inputs) or None in map(self._sources_of_position, positions):
            raise DefinitionError(f"{self.name} may gather only from inputs, at positions read from inputs")
        for write in self.writes:
            self._check_write(write)
        for scan in self.scans:
            self._require_only_stored(scan.output, "is scanned")
            if scan.combiner not in SCAN_IDENTITIES or scan.output.dtype is DType.bool or self.write_of(scan.output):
                raise DefinitionError(f"a scan gives a result of numbers, by one of {tuple(SCAN_IDENTITIES)}")

    def _require_only_stored(self, output: Buffer, because: str) -> None:
        is_read = any(output in compute.reads for compute in self.computes)
        if output not in self.outputs or is_read or self._producers[output].reducer:
            raise DefinitionError(f"{output.name} {because}, so it must be a plain copy that nothing reads")

    def _check_write(self, write: Write) -> None:
        self._require_only_stored(write.source, "goes into another tensor")
        if write.destination not in self.inputs:
            self._require_only_stored(write.destination, "is written into")
        positions = write.place.args if isinstance(write.place, Gather) else ()
        if not all(isinstance(position, Load) and position.buffer in self.inputs for position in positions):
            raise DefinitionError(f"{self.name} may write only at positions that are inputs")
        if write.reducer not in (*WRITE_REDUCERS, None):
            raise DefinitionError(f"the reducer of a write must be one of {WRITE_REDUCERS}")
        if write.reducer and not write.in_order and not has_atomic(write.reducer, write.source.dtype):
            raise DefinitionError(f"no processor has an atomic {write.reducer} of {write.source.dtype}; write in order")

    @cached_property
    def _producers(self) -> dict[Buffer, Compute]:
        return {compute.output: compute for compute in self.computes}

    @cached_property
    def results(self) -> tuple[Buffer, ...]:
        """The outputs that are new tensors."""
        return tuple(buffer for buffer in self.outputs if not self.write_of(buffer))

    @cached_property
    def returned(self) -> tuple[Buffer, ...]:
        """The outputs that a caller sees: new tensors, and what is written into inputs."""
        return tuple(b for b in self.outputs if not (write := self.write_of(b)) or write.destination in self.inputs)

    @cached_property
    def contested_inputs(self) -> frozenset[Buffer]:
        """Those that one output overwrites, and whose old values another needs. Only some schedules suit them."""
        if not self.writes:
            return frozenset()
        needs: dict[Buffer, set[Buffer]] = {}
        for compute in self.computes:
            needs[compute.output] = set().union(*(needs.get(buffer, {buffer}) for buffer in compute.reads))
        pairs = ((write, output) for write in self.writes for output in self.outputs if output != write.source)
        return frozenset(write.destination for write, output in pairs if write.destination in needs[output])

    def is_apart(self, output: Buffer) -> bool:
        """Whether it wants a kernel of its own: it is scanned, its elements may collide, or it goes into a result."""
        if write := self.write_of(output):
            return bool(write.reducer) or write.in_order or write.destination not in self.inputs
        return self.scan_of(output) is not None

    def scan_of(self, output: Buffer) -> Scan | None:
        return next((scan for scan in self.scans if scan.output == output), None)

    def write_into(self, destination: Buffer) -> Write | None:
        return next((write for write in self.writes if write.destination == destination), None)

    def write_of(self, output: Buffer) -> Write | None:
        return next((write for write in self.writes if write.source == output), None)

    @cached_property
    def sizes(self) -> tuple[Size, ...]:
        """The run-time sizes, in the order in which a kernel takes them."""
        found: set[Var | int] = set()
        for buffer in (*self.inputs, *(compute.output for compute in self.computes)):
            found.update(buffer.extents, buffer.steps)
        for compute in self.computes:
            found.update(free_vars(compute.body), variables(guard.index for guard in compute.domain))
        return tuple(sorted((size for size in found if isinstance(size, Size)), key=lambda size: size.name))

    @cached_property
    def _lookups(self) -> list[Gather]:
        """Each access at positions, to read or to write."""
        values = (*(compute.body for compute in self.computes), *(write.place for write in self.writes))
        return [gather for value in values for gather in gathers(value)]

    def _sources_of_position(self, position: Expr) -> list[Buffer] | None:
        """The inputs that it is picked from. None if it is worked out, as a check could then not draw legal ones.

        One that follows from indices alone is picked from none.
        """
        if not any(isinstance(node, Load | Gather) for node in nodes(position)):
            return []
        match position:
            case Load(buffer) if buffer in self._producers:
                producer = self._producers[buffer]
                return None if producer.reducer else self._sources_of_position(producer.body)
            case Load(buffer) | Gather(Load(buffer)):
                return None if buffer.dtype.is_float else [buffer]
            case Op("cast", (narrower,), dtype) if narrower.dtype.bits < dtype.bits:
                return self._sources_of_position(narrower)
            case Op("where", (_, chosen, otherwise)):
                either = self._sources_of_position(chosen), self._sources_of_position(otherwise)
                return None if either[0] is None or either[1] is None else either[0] + either[1]
        return None

    @cached_property
    def divisors(self) -> tuple[Buffer, ...]:
        """The inputs that integers are divided by. Callers must check that they hold no zero."""
        every = (node for compute in self.computes for node in nodes(compute.body))
        quotients = (node for node in every if isinstance(node, Op) and node.name == "quotient")
        return tuple(dict.fromkeys(load.buffer for node in quotients for load in loads(node.args[1])))

    def allowed_values(self) -> dict[Buffer, Allowed]:
        """For each input that holds positions, or integer divisors, values that it may hold at the largest sizes."""
        found: dict[Buffer, Allowed] = {}

        def limit(buffer: Buffer, start: float = -inf, stop: float = inf, zero: bool = True) -> None:
            low, high = map(int, buffer.dtype.limits)
            known = found.get(buffer, Allowed(low, high + 1, True))
            found[buffer] = Allowed(int(max(known.start, start)), int(min(known.stop, stop)), known.zero and zero)

        for gather in self._lookups:
            for position, extent, _ in gather.lookups:
                for buffer in self._sources_of_position(position) or ():
                    limit(buffer, -largest(extent) if gather.wraps else 0, largest(extent))
        for buffer in self.divisors:
            limit(buffer, zero=False)
        return found

    @cached_property
    def flops(self) -> int:
        return sum(compute.points * len(compute.operations) for compute in self.computes)

    @cached_property
    def bytes_moved(self) -> int:
        read = {buffer for compute in self.computes for buffer in compute.reads}
        read |= {load.buffer for write in self.writes for load in loads(write.place)}
        moved = (*(buffer for buffer in self.inputs if buffer in read), *self.outputs)
        return sum(min(prod(b.shape), b.span) * b.dtype.bytes for b in moved)


def _check(compute: Compute, available: Sequence[Buffer]) -> None:
    if compute.reducer not in (*REDUCERS, None):
        raise DefinitionError(f"the reducer of {compute.name} must be one of {REDUCERS}")
    if min((axis.extent for axis in compute.reduce_axes), default=1) < 1:
        raise DefinitionError(f"{compute.name} reduces over nothing")
    if not all(isinstance(var, Size) or var in compute.all_axes for var in free_vars(compute.body)):
        raise DefinitionError(f"{compute.name} uses an index that is not one of its axes")
    for buffer in compute.reads:
        if buffer not in available:
            raise DefinitionError(f"{compute.name} reads {buffer.name}, which nothing has produced")
