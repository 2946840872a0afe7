"""Expressions as Triton tensors. A value carries only the tile dimensions that it depends on."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch_autosched.lowering.backends.triton.descriptors import Box
from torch_autosched.lowering.backends.triton.repeats import Repeats, as_repeats
from torch_autosched.lowering.codegen.bounds import as_guards
from torch_autosched.lowering.codegen.lowered import Descriptor
from torch_autosched.lowering.codegen.writer import Writer, bare
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import (
    Buffer,
    Const,
    Expr,
    Gather,
    IndexValue,
    Load,
    Op,
    accessed,
    bounds_of_position,
    nodes,
    operands,
)
from torch_autosched.lowering.ir.index import Guard, Index, Var, as_index, variables

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "//", "and": "&", "or": "|", "xor": "^",
    "shl": "<<", "shr": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<=",
}  # fmt: skip
_CALLS = {
    "max": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "min": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "maxnum": "tl.maximum({}, {})",
    "where": "tl.where({}, {}, {})",
    "not": "(~{})",
    "neg": "({} * -1)",  # Triton's minus is 0 - x, which loses the sign of zero
    "pow": "libdevice.pow({}, {})",
    "fmod": "libdevice.fmod({}, {})",  # Triton's own is inexact
    **{
        name: f"tl.{name}({{}})" for name in ("abs", "exp", "exp2", "log", "erf", "sin", "cos", "sqrt", "floor", "ceil")
    },
    **{name: f"libdevice.{name}({{}})" for name in ("tanh", "expm1", "log1p", "log2", "log10", "rint")},
}
# Triton's defaults for these are approximate in float32.
_FLOAT32_CALLS = {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}
_FAST_CALLS = {"div": "({} / {})", "sqrt": "tl.sqrt({})"}
_TRAP = "{ .reg .pred out_of_range; setp.eq.u32 out_of_range, $1, 0; @out_of_range trap; }"  # if its operand is 0
_LONGEST_INLINE = 60
TYPE_NAMES = {DType.bool: "int1", DType.float8_e4m3fn: "float8e4nv", DType.float8_e5m2: "float8e5"}  # that differ
TO_E5M2 = """\
@triton.jit
def to_e5m2(x):
    # A GPU's own conversion stops at the largest finite value, and PyTorch's overflows.
    bits = x.to(tl.float8e5).to(tl.uint8, bitcast=True)
    return tl.where(tl.abs(x) >= 61440.0, bits & 0x80 | 0x7C, bits).to(tl.uint8).to(tl.float8e5, bitcast=True)
"""


@dataclass(frozen=True)
class Tile:
    """A Triton value with exactly one dimension for each of `dims`, in that order."""

    text: str
    dims: tuple[Var, ...]

    def within(self, frame: Sequence[Var]) -> str:
        """The value with the rank and order of `frame`, of size 1 along what it does not depend on."""
        order = tuple(self.dims.index(dim) for dim in frame if dim in self.dims)
        text = self.text if order == tuple(sorted(order)) else f"tl.permute({self.text}, {order})"
        if 0 < len(self.dims) < len(frame):
            text += f"[{', '.join(':' if dim in self.dims else 'None' for dim in frame)}]"
        return text


def type_name(dtype: DType) -> str:
    return f"tl.{TYPE_NAMES.get(dtype, dtype)}"


def shape_of(dims: Sequence[Var]) -> tuple[int, ...]:
    return tuple(dim.extent for dim in dims)


def literal(constant: Const) -> str:
    return constant.text if math.isfinite(constant.value) else f'float("{constant.literal}")'


def operation(name: str, dtype: DType, *operands: str) -> str:
    """`name` applied to operands of `dtype`, as text that is safe to use as an operand itself."""
    if dtype is DType.float32 and name in _FLOAT32_CALLS:
        return _FLOAT32_CALLS[name].format(*map(bare, operands))
    if name in _INFIX:
        return f"({operands[0]} {_INFIX[name]} {operands[1]})"
    if not dtype.is_float and name in ("max", "min", "neg"):
        return f"(-{operands[0]})" if name == "neg" else f"tl.{name}imum({operands[0]}, {operands[1]})"
    template = _CALLS[name]
    return template.format(*(operands if template.startswith("(") else map(bare, operands)))


def convert(text: str, source: DType, target: DType) -> str:
    if source is target:
        return text
    if (source.only_stores or target.only_stores) and DType.float32 not in (source, target):
        return convert(convert(text, source, DType.float32), DType.float32, target)
    if target is DType.float8_e5m2:
        return f"to_e5m2({bare(text)})"
    if target is DType.bool:
        return f"({text} != 0)"
    if source.is_float and not target.is_float and target.bits < 32:
        text += ".to(tl.int32)"  # PyTorch wraps where a direct conversion would saturate
    return f"{text}.to({type_name(target)})"


@dataclass
class Scope:
    """What the statements of one kernel share."""

    out: Writer
    descriptors: dict[tuple[Buffer, Descriptor], str]
    is_fast: bool  # divisions and roots may be approximate
    may_call: bool  # a failed assertion calls a function, and ptxas serialises every wgmma in a kernel that does
    wide: bool = False  # indices take 64 bits
    known: frozenset[Guard] = frozenset()  # hold wherever the next line will run
    shifts: dict[Gather, Tile] = field(default_factory=dict)  # of addresses, that were worked out before this loop


class TileWriter:
    """Writes the loads and arithmetic of one statement, whose tile dimensions are `tile`."""

    def __init__(
        self,
        scope: Scope,
        tile: Sequence[Var],
        held: Mapping[Load, Tile] | None = None,
        boxes: Mapping[Load, Box] | None = None,
        eviction: Mapping[Load, str] | None = None,
        active: Sequence[Guard] = (),
        is_a_product: bool = False,
    ) -> None:
        """`held` loads are in registers already, and those in `boxes` go through a descriptor.

        Where the `active` guards fail, lanes hold anything, and so their positions go unchecked.
        """
        self._active, self._is_a_product = active, is_a_product
        self._scope, self._out, self._wide = scope, scope.out, scope.wide
        self._tile = tile
        self.held = held or {}
        self._boxes = boxes or {}
        self._eviction = eviction or {}

    def _bounds(self, load: Load) -> list[Guard]:
        return [guard for guard in load.bounds if guard not in self._scope.known]

    def frame(self, used: Iterable[Var]) -> tuple[Var, ...]:
        used = set(used)
        return tuple(dim for dim in self._tile if dim in used)

    def dims(self, expr: Expr) -> tuple[Var, ...]:
        used: set[Var] = set()
        for node in nodes(expr):
            if isinstance(node, Load):
                used.update(self.held[node].dims if node in self.held else _address_vars(node, self._bounds(node)))
            elif isinstance(node, IndexValue):
                used.update(node.index.vars)
            elif isinstance(node, Gather):
                used.update(_address_vars(node.table, self._bounds(node.table)))
        return self.frame(used)

    def index(self, index: Index, frame: Sequence[Var]) -> str:
        def name(var: Var) -> str:
            identifier = self._out.name(var, var.name)
            if var in self._tile:
                return Tile(identifier, (var,)).within(frame)
            return f"tl.cast({identifier}, tl.int64)" if self._wide else identifier

        return index.format(name)

    def mask(self, guards: Sequence[Guard], frame: Sequence[Var]) -> str:
        tests = [self._test(guard, frame) for guard in guards]
        return tests[0] if len(tests) == 1 else " & ".join(f"({test})" for test in tests)

    def _test(self, guard: Guard, frame: Sequence[Var]) -> str:
        """Triton sees that neighbouring lanes agree in `j >= 64`, and so loads them together, but not in `-j < -63`."""
        steps = [step for atom, step in guard.index.terms if not atom.vars.isdisjoint(self._tile)]
        if steps and max(steps) < 0:
            return f"{self.index(guard.index * -1, frame)} >= {1 - guard.bound}"
        return f"{self.index(guard.index, frame)} < {guard.bound}"

    def address(self, access: Load, guards: Sequence[Guard], frame: Sequence[Var], full: bool = False) -> str:
        pointer = self._out.name(access.buffer, f"{access.buffer.name}_ptr")
        offset = self.index(access.offset, frame)
        text = pointer if offset == "0" else f"{pointer} + {offset if offset.isidentifier() else f'({offset})'}"
        needed = frame if full else self.frame(_address_vars(access, guards))
        if any(dim not in access.offset.vars for dim in needed):
            text += f" + tl.zeros({tuple(dim.extent if dim in needed else 1 for dim in frame)}, tl.int32)"
        return text

    def assign(self, hint: str, text: str) -> str:
        name = self._out.names.fresh(hint)
        self._out.line(f"{name} = {bare(text)}")
        return name

    def value(self, expr: Expr, frame: Sequence[Var]) -> str:
        """`expr` as a scalar, or as a tensor with the rank of `frame`."""
        uses = Counter(arg for node in nodes(expr) if isinstance(node, Op) for arg in node.args)
        texts: dict[Expr, str] = {}
        filled = {node: found for node in nodes(expr) if (found := self._as_filled_load(node))}
        for node in filter(_needed_without(expr, {*filled, *self._scope.shifts}).__contains__, nodes(expr)):
            if isinstance(node, Gather) and (shift := self._scope.shifts.get(node)):
                texts[node] = self._load(node.table, frame, f" + {shift.within(frame)}")
            elif node in filled:
                load, fill = filled[node]
                texts[node] = convert(self._load(load, frame, fill=literal(fill)), load.dtype, node.dtype)
            elif isinstance(node, Load):
                texts[node] = self.held[node].within(frame) if node in self.held else self._load(node, frame)
            elif isinstance(node, IndexValue):
                texts[node] = f"tl.cast({self.index(node.index, frame)}, {type_name(node.dtype)})"
            elif isinstance(node, Gather):
                texts[node] = self._load(node.table, frame, self._looked_up(node, texts, frame)[0])
            elif isinstance(node, Const):
                texts[node] = _typed_constant(node)
            else:
                assert isinstance(node, Op)
                text = _operation(node, texts, self._scope.is_fast)
                needs_name = uses[node] > 1 or (uses[node] and len(text) > _LONGEST_INLINE)
                texts[node] = self.assign("t", text) if needs_name else text
        return texts[expr]

    def _as_filled_load(self, node: Expr) -> tuple[Load, Const] | None:
        """If it pads a tensor with an infinity, as pooling does. The load's own mask can then supply that."""
        match node:
            case Op(
                "where",
                (test, Load() as load, Const() as fill) | (test, Op("cast", (Load() as load,)), Const() as fill),
            ):
                is_plain = (
                    load.dtype.is_float
                    and not load.dtype.is_float8
                    and load not in self.held
                    and load not in self._boxes
                )
                is_its_mask = set(as_guards(test) or [None]) <= set(self._bounds(load))
                return (load, fill) if is_plain and is_its_mask and math.isinf(fill.value) else None
        return None

    def shift_of(self, gather: Gather) -> Tile:
        """Check its positions, and name their offset."""
        frame = self.frame(dim for position in gather.args for dim in self.dims(position))
        shift, _ = self._looked_up(gather, {position: self.value(position, frame) for position in gather.args}, frame)
        return Tile(self.assign(f"{gather.table.buffer.name}_start", shift.removeprefix(" + ")), frame)

    def _looked_up(self, gather: Gather, texts: Mapping[Expr, str], frame: Sequence[Var]) -> tuple[str, list[str]]:
        """Check its positions. Returns their offset, which stays inside the table, and the tests that they pass."""
        shift, tests = "", []
        for at, extent, stride in gather.lookups:
            size, last, step = (self.index(n, ()) for n in (as_index(extent), as_index(extent) - 1, as_index(stride)))
            position = convert(texts[at], at.dtype, DType.int64)
            if gather.wraps:
                position = self.assign("position", f"tl.where({position} < 0, {position} + {size}, {position})")
            tests.append(self.assign("is_legal", f"({position} >= 0) & ({position} < {size})"))
            self._assert(
                Tile(tests[-1], tuple(frame) if self.dims(at) else ()), [*self._active, *bounds_of_position(at)]
            )
            shift += f" + tl.minimum(tl.maximum({position}, 0), {last}) * {step}"
        return shift, tests

    def _assert(self, is_legal: Tile, guards: Sequence[Guard]) -> None:
        guards = [guard for guard in dict.fromkeys(guards) if guard not in self._scope.known]
        frame = self.frame({*is_legal.dims, *variables(guard.index for guard in guards)})
        failures = (f" | ({self.index(guard.index, frame)} >= {guard.bound})" for guard in guards)
        test = is_legal.within(frame) + "".join(failures)
        if self._scope.may_call:
            self._out.line(f'tl.device_assert({test}, "index out of range")')
        else:
            self._out.line(f'tl.inline_asm_elementwise("{_TRAP}", "=r,r", [({test}).to(tl.int32)], tl.int32, False, 1)')

    def _load(self, load: Load, frame: Sequence[Var], shift: str = "", fill: str = "0") -> str:
        if not shift and (box := self._boxes.get(load)):
            text = self._through(box, load.buffer, "load")
            if len(box.dims) < len(box.corner):
                text += f".reshape{shape_of(box.dims)}"
            return Tile(self.assign(load.buffer.name, text), box.dims).within(frame)
        bounds = self._bounds(load)
        fill = "0.0" if load.dtype.is_float8 else fill  # Triton converts no integer to these
        dims = self.frame(_address_vars(load, bounds))
        if self._is_a_product and not shift and (repeats := as_repeats(load.offset, bounds, dims)):
            distinct = self._load_distinct(load, repeats, fill)
            spread = repeats.spread(distinct, shape_of(dims), is_for_a_dot=len(self._tile) > len(frame))
            return Tile(self.assign(load.buffer.name, spread), dims).within(frame)
        options = f", mask={self.mask(bounds, frame)}, other={fill}" if bounds else ""
        if load in self._eviction:
            options += f', eviction_policy="{self._eviction[load]}"'
        return self.assign(load.buffer.name, f"tl.load({self.address(load, bounds, frame)}{shift}{options})")

    def _load_distinct(self, load: Load, repeats: Repeats, fill: str) -> str:
        for dim in repeats.dims:
            widen = ".to(tl.int64)" if self._wide else ""
            self._out.line(f"{self._out.name(dim, dim.name)} = tl.arange(0, {dim.extent}){widen}")
        distinct, pointer = (
            TileWriter(self._scope, repeats.dims),
            self._out.name(load.buffer, f"{load.buffer.name}_ptr"),
        )
        address = f"{pointer} + ({distinct.index(repeats.offset, repeats.dims)})"
        if not repeats.offset.vars.issuperset(repeats.dims):
            address += f" + tl.zeros({shape_of(repeats.dims)}, tl.int32)"
        options = f", mask={distinct.mask(repeats.guards, repeats.dims)}, other={fill}" if repeats.guards else ""
        return self.assign(f"{load.buffer.name}_distinct", f"tl.load({address}{options})")

    def store(self, place: Load | Gather, value: Tile, guards: Sequence[Guard]) -> None:
        access = accessed(place)
        if box := self._boxes.get(access):
            text = value.within(box.dims)
            text = text if len(value.dims) == len(box.dims) else f"tl.broadcast_to({text}, {shape_of(box.dims)})"
            text += f".reshape{box.descriptor.block}" if len(box.dims) < len(box.corner) else ""
            self._out.line(self._through(box, access.buffer, "store", text))
            return
        frame = self.frame({*self.dims(place), *value.dims, *variables(guard.index for guard in guards)})
        address, mask = self.destination(place, guards, frame)
        self._out.line(f"tl.store({address}, {value.within(frame)}{mask})")

    def destination(self, place: Load | Gather, guards: Sequence[Guard], frame: Sequence[Var]) -> tuple[str, str]:
        """An address for each element of `frame`, and the argument that masks them, with its comma."""
        shift, tests = "", [self.mask(guards, frame)] if guards else []
        if isinstance(place, Gather):  # an illegal position must leave the destination as it was
            shift, legal = self._looked_up(place, {at: self.value(at, frame) for at in place.args}, frame)
            tests = [f"({test})" for test in tests] + legal
        mask = f", mask={' & '.join(tests)}" if tests else ""
        return self.address(accessed(place), guards, frame, full=True) + shift, mask

    def _through(self, box: Box, buffer: Buffer, method: str, *rest: str) -> str:
        key = buffer, box.descriptor
        name = self._scope.descriptors.setdefault(key, self._out.name(key, f"{buffer.name}_desc"))
        corner = [self.index(index, ()) for index in box.corner]
        corner = [f"tl.cast({text}, tl.int32)" for text in corner] if self._wide else corner  # TMA takes no other
        return f"{name}.{method}({', '.join(['[' + ', '.join(corner) + ']', *rest])})"


def needs_wide_indices(buffers: Iterable[Buffer], indices: Iterable[Index]) -> bool:
    return any(buffer.span >= 1 << 31 for buffer in buffers) or any(_reach(index) >= 1 << 31 for index in indices)


def _reach(index: Index) -> int:
    """A bound on every number on the way to it, and on one step past it, where a loop's end may lie."""
    total = abs(index.constant) + sum(abs(step) * max(atom.hi, -atom.lo) for atom, step in index.terms)
    total += max((abs(step) for _, step in index.terms), default=0)
    return max([total, *(_reach(atom.operand) for atom, _ in index.terms if not isinstance(atom, Var))])


def _needed_without(expr: Expr, leaves: Collection[Expr]) -> set[Expr]:
    """Its subexpressions, without what only those `leaves` use."""
    needed = {expr}
    for node in reversed(nodes(expr)):
        if node in needed and node not in leaves:
            needed.update(operands(node))
    return needed


def _address_vars(access: Load, guards: Sequence[Guard]) -> frozenset[Var]:
    return access.offset.vars | variables(guard.index for guard in guards)


def _typed_constant(constant: Const) -> str:
    if constant.literal == "-0.0":  # Triton folds every zero to +0
        return f"(tl.full((), 0.0, {type_name(constant.dtype)}) * -1)"
    return f"tl.full((), {literal(constant)}, {type_name(constant.dtype)})"


def _operation(node: Op, texts: Mapping[Expr, str], is_fast: bool) -> str:
    if node.name == "cast":
        return convert(texts[node.args[0]], node.args[0].dtype, node.dtype)
    values = node.args[1:] if node.name == "where" else node.args
    has_tensor = node.name not in ("pow", "fmod") and any(not isinstance(value, Const) for value in values)

    def operand(arg: Expr) -> str:
        # Beside a tensor a plain number reads better, where Triton gives it the right type.
        if isinstance(arg, Const) and arg.dtype is DType.int32 and has_tensor:
            return literal(arg)
        is_plain = isinstance(arg, Const) and arg.dtype is DType.float32 and has_tensor
        if isinstance(arg, Const) and is_plain and (arg.literal == "0.0" or 2.0**-126 <= abs(arg.value) < 2.0**127):
            return literal(arg)
        return texts[arg]

    if is_fast and node.dtype is DType.float32 and node.name in _FAST_CALLS:
        return _FAST_CALLS[node.name].format(*map(operand, node.args))
    return operation(node.name, values[0].dtype, *map(operand, node.args))
