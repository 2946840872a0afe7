"""Loads, stores and arithmetic of one statement, on vectors along one variable.

A load never leaves its buffer, whatever the guards: a scalar index is clamped, and a vector is cut short.
So a ragged register tile computes all its elements without a branch, and guards only its stores.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import reduce

from torch_autosched.lowering.backends.cpu.vectors import C_TYPES, Library, Vector
from torch_autosched.lowering.backends.cpu.words import Words
from torch_autosched.lowering.codegen.bounds import as_guards, first_failure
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
    free_vars,
    nodes,
    operands,
)
from torch_autosched.lowering.ir.index import ZERO, Guard, Index, Var, as_index, substitute_guards, within

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "/",
    "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>",
}  # fmt: skip
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_ON_TRUTH_VALUES = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_RELAXED = "__ATOMIC_RELAXED"
_LONGEST_INLINE = 50
_FEWEST_SHUFFLED_LANES = 8  # fewer are as quickly fetched one by one


def identifier(out: Writer, var: Var) -> str:
    return out.name(var, var.name.replace("#", "_"))


def pointer(out: Writer, buffer: Buffer) -> str:
    if isinstance(buffer, Words):
        return f"(int *){pointer(out, buffer.narrow)}"
    return out.name(buffer, f"{buffer.name}_ptr")


def format_index(out: Writer, index: Index) -> str:
    return index.format(lambda var: identifier(out, var), divide="/")


def format_guards(out: Writer, guards: Sequence[Guard]) -> str:
    return " && ".join(f"{format_index(out, guard.index)} < {guard.bound}" for guard in guards)


def format_first_failure(out: Writer, guard: Guard, var: Var) -> str:
    room, step = first_failure(guard, var)
    return format_index(out, room) if step == 1 else f"({format_index(out, room)}) / {step}"


class VectorWriter:
    def __init__(self, out: Writer, library: Library, lane: Var, known: Collection[Guard]) -> None:
        """`known` are the guards that hold wherever the code will run."""
        self._out = out
        self._library = library
        self._lane = lane
        self._known = known
        self.active: Sequence[Guard] = ()  # where these fail, lanes hold anything, and so their positions go unchecked

    def vector(self, dtype: DType) -> Vector:
        return Vector(dtype, self._lane.extent)

    def type(self, dtype: DType) -> str:
        return self._library.type(self.vector(dtype))

    def call(self, helper: str, dtype: DType, *arguments: str) -> str:
        return self._library.call(helper, self.vector(dtype), *map(bare, arguments))

    def assign(self, hint: str, dtype: DType, text: str) -> str:
        name = self._out.names.fresh(hint)
        self._out.line(f"{self.type(dtype)} {name} = {bare(text)};")
        return name

    def values(self, roots: Sequence[Expr], ready: Mapping[Load, str] | None = None) -> list[str]:
        """The expressions as C, after any declarations that they need. `ready` loads are not repeated."""
        every = self._vector_nodes(roots)
        uses = Counter([*roots, *(arg for node in every if isinstance(node, Op) for arg in node.args)])
        texts: dict[Expr, str] = {}
        for node in every:
            if isinstance(node, Load):
                texts[node] = (ready or {}).get(node) or self.assign(node.buffer.name, node.dtype, self.load(node))
            elif isinstance(node, IndexValue):
                texts[node] = self._index_value(node)
            elif isinstance(node, Gather):
                texts[node] = self.assign(node.table.buffer.name, node.dtype, self._gather(node, texts))
            elif isinstance(node, Op):
                text = self._operation(node, texts)
                needs_name = uses[node] > 1 or (node not in roots and len(text) > _LONGEST_INLINE)
                texts[node] = self.assign("t", node.dtype, text) if needs_name else text
            else:
                assert isinstance(node, Const)
                texts[node] = _literal(node)
        return [self._as_vector(root, texts) for root in roots]

    def _vector_nodes(self, roots: Sequence[Expr]) -> list[Expr]:
        """The subexpressions, operands first, without the conditions that are tested as scalars."""
        every, needed = dict.fromkeys(node for root in roots for node in nodes(root)), set(roots)
        for node in reversed(every):
            if node in needed:
                needed.update(operands(node)[self._shared_condition(node) is not None :])
        return [node for node in every if node in needed]

    def _shared_condition(self, node: Expr) -> tuple[Guard, ...] | None:
        """For a `where` whose condition is on indices, and is the same in all lanes, its guards."""
        guards = as_guards(node.args[0]) if isinstance(node, Op) and node.name == "where" else None
        return None if guards is None or any(self._lane in guard.index.vars for guard in guards) else guards

    def _index_value(self, node: IndexValue) -> str:
        stride = node.index.stride(self._lane)
        if stride is None:
            return self._each_lane(node.dtype, format_index(self._out, node.index))
        first = self.call("splat", node.dtype, format_index(self._out, node.index.substitute({self._lane: ZERO})))
        return f"({first} + {self.call('lane_numbers', node.dtype)} * {stride})" if stride else first

    def _gather(self, node: Gather, texts: Mapping[Expr, str]) -> str:
        shift, varies, _ = self._looked_up(node, texts)
        return self.load(node.table, shift, varies)

    def _looked_up(self, node: Gather, texts: Mapping[Expr, str]) -> tuple[str, bool, str]:
        """Check its positions. Returns their offset, whether that differs between lanes, and whether they are legal."""
        varies = any(self._lane in free_vars(position) for position in node.args)
        lane = identifier(self._out, self._lane) if varies else "0"
        shift, legal = "", []
        for position, *extents in node.lookups:
            size, step = (format_index(self._out, as_index(extent)) for extent in extents)
            is_named = texts[position].isidentifier()
            vector = (
                texts[position] if is_named else self.assign("at", position.dtype, self._as_vector(position, texts))
            )
            at = f"{vector}[{lane}]"
            shift += f" + inside({at}, {size}) * {step}"
            legal.append(f"{at} >= {f'-{size}' if node.wraps else 0} && {at} < {size}")
            guards = [guard for guard in (*self.active, *bounds_of_position(position)) if guard not in self._known]
            guards = guards if varies else list(substitute_guards(guards, {self._lane: ZERO}))
            is_faulty = " && ".join(filter(None, [format_guards(self._out, guards), f"!({legal[-1]})"]))
            loop = f"for (long {lane} = 0; {lane} < {self._lane.extent}; {lane}++) " if varies else ""
            self._out.line(f"{loop}if ({is_faulty}) fault[0] = {size}, fault[1] = {at};")
        return shift, varies, " && ".join(legal)

    def _as_vector(self, node: Expr, texts: Mapping[Expr, str]) -> str:
        return self.call("splat", node.dtype, texts[node]) if isinstance(node, Const) else texts[node]

    def _operation(self, node: Op, texts: Mapping[Expr, str]) -> str:
        dtype = node.args[-1].dtype
        match node:
            case Op("add", (Op("exp", (power,)), Const("1.0")), DType.float32):
                return self.call("exp_plus_one", dtype, self._as_vector(power, texts))
        if node.name in _INFIX and dtype.is_float and not all(isinstance(arg, Const) for arg in node.args):
            return self.operation(node.name, dtype, *(texts[arg] for arg in node.args))
        if (guards := self._shared_condition(node)) is not None:
            chosen, otherwise = (self._as_vector(arg, texts) for arg in node.args[1:])
            return f"({format_guards(self._out, guards)} ? {chosen} : {otherwise})" if guards else chosen
        values = [self._as_vector(arg, texts) for arg in node.args]
        match node:
            case Op(
                "cast", (Op("sub", (Op("and", (bits, Const("15"))), Const() as middle), DType.int32),), DType.float32
            ):
                if abs(middle.value) <= 16:  # a 4-bit weight
                    return self.call("four_bits_less", node.dtype, self._as_vector(bits, texts), middle.literal)
        if node.name == "cast":
            return self.convert(values[0], dtype, node.dtype)
        if node.name in ("max", "min") and isinstance(limit := node.args[1], Const) and not math.isnan(limit.value):
            return self.call(f"{node.name}num", dtype, values[1], values[0])  # a NaN passes as the second operand
        return self.operation(node.name, dtype, *values)

    def operation(self, name: str, dtype: DType, *values: str) -> str:
        if name in _INFIX:
            return f"({values[0]} {_INFIX[name]} {values[1]})"
        if name in _COMPARISONS:
            test = f"{values[0]} {_COMPARISONS[name]} {values[1]}"
            return f"({test})" if dtype.bits == 32 else f"__builtin_convertvector({test}, {self.type(DType.bool)})"
        if name in ("neg", "not"):
            return f"({'-' if name == 'neg' else '~'}{values[0]})"
        return self.call("select" if name == "where" else name, dtype, *values)

    def convert(self, text: str, source: DType, target: DType, then_stored: bool = False) -> str:
        if source is target:
            return text
        if target.only_stores:
            wide = self.convert(text, source, DType.float32)
            return wide if then_stored else self.call("widen", target, self.call("narrow", target, wide))
        source = source.arithmetic
        if source is target:
            return text
        if target is DType.bool:
            return self.operation("ne", source, text, "0")
        if source is DType.bool:
            return self.convert(f"(-{text})", DType.int32, target)
        if source.is_float and not target.is_float and target.bits < 32:
            text = self.convert(text, source, DType.int32)  # PyTorch wraps
        # Bytes go by way of 32 bits, as compilers convert them to anything else one lane at a time.
        if source.is_quantised and target.bits >= 32:
            return self.convert(self.call("extend", source, text), DType.int32, target)
        if source is DType.int32 and target.is_quantised:
            return self.call("truncate", target, text)
        return f"__builtin_convertvector({bare(text)}, {self.type(target)})"

    def lane_count(self, guards: Sequence[Guard]) -> str:
        """How many of the first lanes pass the guards. It may be negative, or more than there are."""
        counts = [
            format_first_failure(self._out, guard, self._lane)
            if self._lane in guard.index.vars
            else f"({format_guards(self._out, [guard])} ? {self._lane.extent} : 0)"
            for guard in guards
        ]
        return reduce("at_most({}, {})".format, counts)

    def lane_end(self, guards: Sequence[Guard]) -> str:
        """Where a loop over the lanes that pass the guards ends."""
        return f"at_most({self.lane_count(guards)}, {self._lane.extent})" if guards else str(self._lane.extent)

    def lane_mask(self, guards: Sequence[Guard]) -> str:
        count = f"at_least(at_most({self.lane_count(guards)}, {self._lane.extent}), 0)"
        return f"({self.call('lane_numbers', DType.int32)} < (int){count})"

    def load(self, load: Load, shift: str = "", shift_varies: bool = False) -> str:
        """`shift` is added to the address."""
        dims = zip(load.indices, load.buffer.extents, load.buffer.strides)
        unsafe = {
            dim: guards
            for dim, (index, size, stride) in enumerate(dims)
            if stride and (guards := [guard for guard in within(index, size) if guard not in self._known])
        }
        along = [dim for dim in unsafe if self._lane in load.indices[dim].vars]
        cuts = [guard for dim in along for guard in unsafe[dim]]
        stride = None if shift_varies else load.offset.stride(self._lane)
        if stride == 0 and not along:
            return self.call("broadcast", load.dtype, self._address(load, unsafe) + shift)
        if stride == 1 and all(guard.index.stride(self._lane) in (-1, 0, 1) for guard in cuts):
            first = load.substitute({self._lane: ZERO})
            address = self._address(first, [dim for dim in unsafe if dim not in along]) + shift
            if starts := [guard for guard in cuts if guard.index.stride(self._lane) == -1]:
                skipped = (
                    format_index(self._out, g.index.substitute({self._lane: ZERO}) - g.bound + 1) for g in starts
                )
                ends = [guard for guard in cuts if guard not in starts]
                end = self.lane_count(ends) if ends else str(self._lane.extent)
                start = reduce("at_least({}, {})".format, skipped)
                return self.call("load_between", load.dtype, address, start, end)
            if cuts:
                return self.call("load_first", load.dtype, address, self.lane_count(cuts))
            return self.call("load", load.dtype, address)
        if not (unsafe or shift) and (picked := self._picked_from_nearby(load)):
            return picked
        gathered = self._each_lane(load.dtype, f"*({self._address(load, unsafe)}{shift})")
        return self.call("widen", load.dtype, gathered)

    def _picked_from_nearby(self, load: Load) -> str | None:
        """Where all lanes lie within two vectors, in a fixed pattern: every other element, or each one twice."""
        count, parts = self._lane.extent, load.offset.separate([self._lane])
        if parts is None or load.buffer.run_time or count < _FEWEST_SHUFFLED_LANES:
            return None
        places = [parts[1].substitute({self._lane: as_index(lane)}).constant for lane in range(count)]
        if max(places) - min(places) >= 2 * count:
            return None
        vectors = []
        for first in range(min(places), max(places) + 1, count):
            start = parts[0] + first
            address = f"{pointer(self._out, load.buffer)} + ({format_index(self._out, start)})"
            if start.hi + count <= load.buffer.span:
                text = self.call("load", load.dtype, address)
            else:
                text = self.call("load_first", load.dtype, address, format_index(self._out, load.buffer.span - start))
            vectors.append(self.assign("nearby", load.dtype, text))
        lanes = [place - min(places) for place in places]
        return self._library.shuffled(self.vector(load.dtype), vectors[0], vectors[-1], lanes)

    def store(self, place: Load | Gather, value: str, guards: Sequence[Guard]) -> None:
        """Store the lanes that pass `guards`. One whose position is illegal leaves the destination as it was."""
        store, shift, varies, condition = accessed(place), "", False, ""
        if isinstance(place, Gather):
            shift, varies, legal = self._looked_up(place, dict(zip(place.args, self.values(place.args))))
            condition = f"if ({legal}) "
        count = [self.lane_count(guards)] if guards else []
        if not varies and (store.offset.stride(self._lane) == 1 or self._lane.extent == 1):
            address = self._address(store.substitute({self._lane: ZERO}), ()) + shift
            helper = "store_first" if count else "store"
            self._out.line(f"{condition}{self.call(helper, store.dtype, address, value, *count)};")
            return
        name, lane = self._out.names.fresh("scattered"), identifier(self._out, self._lane)
        memory_type = self._library.memory_type(self.vector(store.dtype))
        end = self.lane_end(guards)
        self._out.line(f"{memory_type} {name} = {self.call('narrow', store.dtype, value)};")
        assignment = f"*({self._address(store, ())}{shift}) = {name}[{lane}];"
        self._out.line(f"for (long {lane} = 0; {lane} < {end}; {lane}++) {condition}{assignment}")

    def combine(self, place: Load | Gather, value: str, guards: Sequence[Guard], reducer: str, is_atomic: bool) -> None:
        """As `store`, but each lane is combined with what its place holds, after the lanes before it."""
        access, dtype, shift, varies, legal = accessed(place), place.dtype, "", False, "1"
        if isinstance(place, Gather):
            shift, varies, legal = self._looked_up(place, dict(zip(place.args, self.values(place.args))))
        out, terms, lane = self._out, self.assign("terms", dtype, value), identifier(self._out, self._lane)
        reducer = _ON_TRUTH_VALUES[reducer] if dtype is DType.bool else reducer
        if not (varies or is_atomic) and access.offset.stride(self._lane) == 1:
            with out.indented(f"if ({legal}) {{", "}"):
                address = self._address(access.substitute({self._lane: ZERO}), ()) + shift
                count, suffix = ([self.lane_count(guards)], "_first") if guards else ([], "")
                total = self.operation(reducer, dtype, self.call(f"load{suffix}", dtype, address, *count), terms)
                out.line(f"{self.call(f'store{suffix}', dtype, address, total, *count)};")
            return
        one = VectorWriter(out, self._library, Var("#one", 1), self._known)
        with out.indented(f"for (long {lane} = 0; {lane} < {self.lane_end(guards)}; {lane}++) if ({legal}) {{", "}"):
            at, held, total = map(out.names.fresh, ("place", "held", "total"))
            combined = one.operation(
                reducer, dtype, one.call("load", dtype, f"&{held}"), one.call("splat", dtype, f"{terms}[{lane}]")
            )
            out.line(f"{C_TYPES[dtype]} *{at} = {self._address(access, ())}{shift}, {held} = *{at}, {total};")
            if is_atomic:
                out.line(f"do {one.call('store', dtype, f'&{total}', combined)};")
                out.line(f"while (!__atomic_compare_exchange({at}, &{held}, &{total}, 1, {_RELAXED}, {_RELAXED}));")
            else:
                out.line(f"{one.call('store', dtype, at, combined)};")

    def _each_lane(self, dtype: DType, scalar: str) -> str:
        name, lane = self._out.names.fresh("gathered"), identifier(self._out, self._lane)
        self._out.line(f"{self._library.memory_type(self.vector(dtype))} {name};")
        self._out.line(f"#pragma GCC unroll {self._lane.extent}")
        self._out.line(f"for (long {lane} = 0; {lane} < {self._lane.extent}; {lane}++) {name}[{lane}] = {scalar};")
        return name

    def _address(self, access: Load, clamped: Collection[int]) -> str:
        buffer = access.buffer
        rest = Load(buffer, tuple(ZERO if dim in clamped else index for dim, index in enumerate(access.indices)))
        parts = [pointer(self._out, buffer)]
        for dim in clamped:
            index = format_index(self._out, access.indices[dim])
            index = f"at_least({index}, 0)" if access.indices[dim].lo < 0 else index
            last, step = as_index(buffer.extents[dim]) - 1, as_index(buffer.steps[dim])
            parts.append(f"at_most({index}, {format_index(self._out, last)}) * {format_index(self._out, step)}")
        if rest.offset is not ZERO:
            parts.append(f"({format_index(self._out, rest.offset)})")
        return " + ".join(parts)


def _literal(constant: Const) -> str:
    value, dtype = constant.value, constant.dtype
    if dtype is DType.bool:
        return "-1" if value else "0"
    if not dtype.is_float:
        return f"({value + 1}LL - 1)" if value == -(1 << 63) else str(value)
    suffix = "f" if dtype is DType.float32 else ""
    if math.isnan(value):
        return f'__builtin_nan{suffix}("")'
    if math.isinf(value):
        return f"{'-' if value < 0 else ''}__builtin_inf{suffix}()"
    return constant.text + suffix
