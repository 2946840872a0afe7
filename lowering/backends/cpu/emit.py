"""A scheduled nest as one C function, with a loop nest for each kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from torch_autosched.lowering.backends.cpu import thread_memory
from torch_autosched.lowering.backends.cpu.accumulators import RegisterTile, carry_of, register_tile
from torch_autosched.lowering.backends.cpu.hardware import Cpu, cpu_of
from torch_autosched.lowering.backends.cpu.lanes import SCALAR, assign_lanes
from torch_autosched.lowering.backends.cpu.panels import allocate_panels
from torch_autosched.lowering.backends.cpu.prefetch import prefetches
from torch_autosched.lowering.backends.cpu.scans import RunningTotals
from torch_autosched.lowering.backends.cpu.values import (
    VectorWriter,
    format_first_failure,
    format_guards,
    format_index,
    identifier,
    pointer,
)
from torch_autosched.lowering.backends.cpu.vectors import C_TYPES, Library
from torch_autosched.lowering.backends.cpu.words import Words, is_dot, join_words
from torch_autosched.lowering.codegen.bounds import common_guards, ends, opens
from torch_autosched.lowering.codegen.lowered import Lowered
from torch_autosched.lowering.codegen.masked_steps import unmasked_guards, unmasked_range
from torch_autosched.lowering.codegen.order import loops_in_sequence, may_race
from torch_autosched.lowering.codegen.plan import For, KernelPlan, Statement, Step, statements_in
from torch_autosched.lowering.codegen.stages import Stage
from torch_autosched.lowering.codegen.writer import Writer, bare
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.contraction import written_factors
from torch_autosched.lowering.ir.expr import Buffer, Load, Op, gathers
from torch_autosched.lowering.ir.index import Guard, Size, Var
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import identity
from torch_autosched.lowering.ir.tree import Loop, walk

ENTRY_POINT = "entry"
KERNEL_OPENING = "static void kernel("  # only types and helpers come before it
_RESERVED = f"""{ENTRY_POINT} kernel threads fault at_most at_least inside INLINE SHUFFLE alignas alignof asm auto
    bool break case char const constexpr continue default do double else enum extern false float for goto if inline
    int long nullptr register restrict return short signed sizeof static static_assert struct switch thread_local true
    typedef typeof union unsigned void volatile while {thread_memory.FUNCTION}""".split()
_ANNOTATED_KINDS = {"thread_schedule": "parallel", "unroll_factor": "serial", "prefetch": "serial"}


def lower(nest: Nest, stage: Stage) -> Lowered:
    _check_annotations(nest)
    kernels = stage.kernels
    stored = (s.destination for kernel in kernels for s in kernel.statements if s.store.buffer not in kernel.private)
    scratch = stage.workspaces(stored)
    out, library = Writer(_RESERVED), Library()
    emitters = [KernelEmitter(kernel, cpu_of(nest.target), out, library) for kernel in kernels]
    scratch += tuple(carry for emitter in emitters for carry in emitter.carries_in_memory)
    parameters = [
        ("const " if buffer in stage.inputs and buffer not in stage.written_inputs else "")
        + f"{C_TYPES[buffer.dtype]} *restrict {out.name(buffer, f'{buffer.name}_ptr')}"
        for buffer in stage.inputs + stage.outputs + scratch
    ]
    arguments = [f"buffers[{position}]" for position in range(len(parameters))]
    arguments += [f"(long)buffers[{position}]" for position, _ in enumerate(stage.sizes, len(parameters))]
    parameters += [f"long {identifier(out, size)}" for size in stage.sizes]
    shared = {"threads": "int threads"}
    if any(any(gathers(value)) for k in kernels for s in k.statements for value in filter(None, (s.value, s.place))):
        shared["fault"] = "long *fault"
    out.line(f"// {stage.name}")
    with out.indented(f"{KERNEL_OPENING}{', '.join([*parameters, *shared.values()])}) {{", "}"):
        for emitter in emitters:
            emitter.emit()
    call = f"kernel({', '.join([*arguments, *shared])});"
    out.line(f"\nvoid {ENTRY_POINT}(void *const *buffers, {', '.join(shared.values())}) {{ {call} }}")
    sections = [library.text(), out.text()]
    if any(emitter.panel_offsets for emitter in emitters):
        sections.insert(1, thread_memory.SOURCE)
    return Lowered(nest.target, "\n".join(sections), stage.inputs, stage.outputs, scratch, stage.sizes)


def _check_annotations(nest: Nest) -> None:
    for loop in (node for node in walk(nest.root) if isinstance(node, Loop)):
        for key in loop.annotations:
            if loop.kind != _ANNOTATED_KINDS[key]:
                raise LoweringError(f"{key} is for a {_ANNOTATED_KINDS[key]} loop, and {loop} is {loop.kind}")


def _has_a_size(guard: Guard) -> bool:
    return any(isinstance(var, Size) for var in guard.index.vars)


class KernelEmitter:
    def __init__(self, kernel: KernelPlan, cpu: Cpu, out: Writer, library: Library) -> None:
        self._kernel = kernel
        self._out = out
        self._library = library
        self._unmasked = {loop: unmasked_guards(kernel, loop) for loop in kernel.loops}
        self._key_ranges = {loop: unmasked_range(kernel, loop) for loop in kernel.loops}
        self._panels = {panel.buffer: panel for panel in allocate_panels(kernel)}
        join_words(kernel)
        self._lanes = assign_lanes(kernel.body, cpu)
        self._tiles = {
            statement: register_tile(statement, self._lanes[statement], self._panels.get(statement.store.buffer))
            for statement in kernel.statements
            if statement.reducer
        }
        self._carries = {s.store.buffer: tile.carry.buffer for s, tile in self._tiles.items() if tile.carry}
        self.carries_in_memory = [carry for buffer, carry in self._carries.items() if buffer not in self._panels]
        for buffer in [buffer for buffer in self._carries if buffer in self._panels]:
            self._panels[self._carries[buffer]] = replace(self._panels[buffer], buffer=self._carries[buffer])
        self.panel_offsets = thread_memory.offsets_in_thread_memory(self._panels)
        self._prefetches = prefetches(kernel, self._tiles)
        self._known: tuple[Guard, ...] = ()
        self._transposed: dict[Load, str] = {}
        self._is_threaded = False
        self._scans = {s: RunningTotals(s, self._lanes[s].var, out, self._writer) for s in kernel.statements if s.scan}
        for statement in kernel.statements:
            if statement.write and statement.write.in_order:
                loops_in_sequence(statement, statement.write.colliding_dims, [self._lanes[statement].var])

    def emit(self) -> None:
        self._body(None, self._kernel.body)

    def _body(self, scope: For | None, steps: Sequence[Step]) -> None:
        for buffer in (buffer for buffer, panel in self._panels.items() if panel.scope is scope):
            self._declare_panel(buffer)
        for buffer, offset, guards in self._prefetches.get(scope, ()):
            with self._if(format_guards(self._out, guards)):
                address = f"{pointer(self._out, buffer)} + ({format_index(self._out, offset)})"
                self._out.line(f"__builtin_prefetch({address}, 0, 2);")
        for step in steps:
            starting = [s for s in statements_in([step]) if s.reducer and (*self._tiles[s].loops, s)[0] is step]
            for statement in starting:
                self._open_accumulators(statement)
            for totals in (totals for totals in self._scans.values() if totals.start is step):
                totals.open()
            if isinstance(step, For):
                self._loop(step)
            elif step.reducer:
                self._accumulate(step)
            else:
                self._assign(step)
            for statement in starting:
                self._store_accumulators(statement)

    def _declare_panel(self, buffer: Buffer) -> None:
        name, element = self._out.name(buffer, f"{buffer.name}_panel"), C_TYPES[buffer.dtype]
        if buffer in self.panel_offsets:
            address = f"{thread_memory.FUNCTION}() + {self.panel_offsets[buffer]}"
            self._out.line(f"{element} *restrict {name} = ({element} *)({address});  // as {name}[{buffer.span}]")
        else:
            self._out.line(f"{element} {name}[{buffer.span}] __attribute__((aligned(64)));")

    def _loop(self, loop: For) -> None:
        if loop.kind == "parallel":
            self._parallel(loop)
            return
        statements = list(statements_in(loop.body))
        if self._lanes[statements[0]].rows is loop:
            self._transpose(statements[0], loop.var)
        limits = self._limits(loop, statements) if loop.kind == "serial" else []
        end = self._end(loop.var, limits)
        unroll = loop.var.extent if loop.kind == "unrolled" else loop.annotations.get("unroll_factor")
        with (
            self._in_blocks(loop, end) as (start, end),
            self._for(loop.var, unroll, end, start),
            self._knowing(limits),
            self._if(self._is_unmasked(loop) if loop.kind == "serial" else ""),
        ):
            self._body(loop, loop.body)

    def _is_unmasked(self, loop: For) -> str:
        """A condition, if a mask may leave nothing of an iteration that comes before the loop's end."""
        out = self._out
        if keys := self._key_ranges.get(loop):
            start, stop = (f"{pointer(out, b.buffer)}[{format_index(out, b.offset)}]" for b in (keys.start, keys.stop))
            first = keys.first + loop.var.index * keys.step
            return f"{format_index(out, first + keys.step)} > {start} && {format_index(out, first)} < {stop}"
        return format_guards(out, [guard for guard in self._unmasked.get(loop, []) if opens(guard, loop.var)])

    def _end(self, var: Var, limits: Sequence[Guard]) -> str:
        end = str(var.extent)
        for guard in limits:
            end = f"at_most({format_first_failure(self._out, guard, var)}, {end})"
        return end

    @contextmanager
    def _in_blocks(self, loop: For, end: str) -> Iterator[tuple[str, str]]:
        """Cuts the loop where long sums ask for it, and yields where one block starts and ends."""
        sums = {s: tile.blocks for s, tile in self._tiles.items() if tile.blocks and tile.blocks.loop is loop}
        if not sums:
            yield "0", end
            return
        step, start = min(blocks.iterations for blocks in sums.values()), self._out.names.fresh("block_start")
        with self._out.indented(f"for (long {start} = 0; {start} < {end}; {start} += {step}) {{", "}"):
            yield start, f"at_most({start} + {step}, {end})"
            for statement in sums:
                self._add_block(statement, loop)

    def _add_block(self, statement: Statement, loop: For) -> None:
        tile, writer = self._tiles[statement], self._writer(self._lanes[statement].var)
        inside = tile.loops[tile.loops.index(loop) :]
        inner = [other.var for other in inside if other.var in tile.spatial + tile.partial]
        block, total = self._accumulator(statement), self._accumulator(statement, kind="total")
        with self._unrolled(inner):
            self._out.line(f"{block} = {writer.call('add_block', statement.value.dtype, f'&{total}', block)};")

    def _parallel(self, outer: For) -> None:
        if self._is_threaded:
            raise LoweringError(f"parallel loop {outer.var.name} is inside another; make them adjacent")
        loops = [outer]
        while len(body := loops[-1].body) == 1 and isinstance(body[0], For) and body[0].kind == "parallel":
            loops.append(body[0])
        schedule = next((s for loop in loops if (s := loop.annotations.get("thread_schedule"))), "static")
        collapse = f" collapse({len(loops)})" if len(loops) > 1 else ""
        # The threads share only the iterations that this call's sizes need, or a short call would fall to the first.
        needed = [g for g in self._needed(loops[-1], list(statements_in(loops[-1].body))) if _has_a_size(g)]
        variables = {loop.var for loop in loops}
        limits = {var: [g for g in needed if g.index.vars & variables == {var} and ends(g, var)] for var in variables}
        bounds = [self._named_end(loop.var, self._end(loop.var, limits[loop.var])) for loop in loops]
        others = [guard for guard in needed if not any(guard in own for own in limits.values())]
        schedule = "static, 1" if others and schedule == "static" else schedule
        self._out.line(f"#pragma omp parallel for{collapse} schedule({schedule}) num_threads(threads)")
        self._is_threaded = True
        with ExitStack() as nesting:
            for loop, bound in zip(loops, bounds):
                nesting.enter_context(self._for(loop.var, end=bound))
            with self._if(format_guards(self._out, others)), self._knowing(needed):
                self._body(loops[-1], loops[-1].body)
        self._is_threaded = False

    def _limits(self, loop: For, statements: Sequence[Statement]) -> list[Guard]:
        """Guards past whose first failure the loop does nothing that matters."""
        return [g for g in self._needed(loop, statements) + self._unmasked.get(loop, []) if ends(g, loop.var)]

    def _needed(self, loop: For, statements: Sequence[Statement]) -> list[Guard]:
        """Guards without which an iteration does nothing that matters."""

        def matters(statement: Statement) -> bool:
            """Not if only the other statements see its result."""
            buffer = statement.store.buffer
            panel = self._panels.get(buffer.narrow if isinstance(buffer, Words) else buffer)
            return not (panel and panel.scope in statement.loops[statement.loops.index(loop) :])

        def guards_of(statement: Statement) -> tuple[Guard, ...]:
            # A copy fills its own ragged tile, or its reader would compute on slow denormal garbage.
            # Past a run-time size it would have far more than one tile to fill.
            fills_its_tile = not (statement.reducer or statements[1:])
            guards = statement.guards + tuple(g for g in statement.skippable if _has_a_size(g) or not fills_its_tile)
            return guards + (
                statement.term_guards if statement.reducer and loop in self._tiles[statement].loops else ()
            )

        return common_guards(loop, filter(matters, statements), guards_of)

    def _transpose(self, statement: Statement, row: Var) -> None:
        lanes = self._lanes[statement]
        columns = self._writer(row)
        for load in lanes.transposed:
            name = self._out.names.fresh(f"{load.buffer.name}_square")
            self._out.line(f"{columns.type(load.dtype)} {name}[{row.extent}];")
            with self._for(lanes.var, lanes.var.extent):
                self._out.line(f"{name}[{identifier(self._out, lanes.var)}] = {columns.load(load)};")
            self._out.line(columns.call("transpose", load.dtype, name) + ";")
            self._transposed[load] = f"{name}[{identifier(self._out, row)}]"

    def _assign(self, statement: Statement) -> None:
        lanes = self._lanes[statement]
        with self._guarded(statement.guards, lanes.var) as (writer, lane_guards):
            writer.active = statement.guards + statement.skippable
            (value,) = writer.values([statement.value], {load: self._transposed[load] for load in lanes.transposed})
            reducer, totals = statement.write and statement.write.reducer, self._scans.get(statement)
            value = writer.convert(value, statement.value.dtype, statement.store.dtype, not (reducer or totals))
            value = totals.of(value, lane_guards) if totals else value
            if statement.place and reducer:
                writer.combine(statement.place, value, lane_guards, reducer, is_atomic=may_race(statement))
            else:
                writer.store(statement.place or statement.store, value, lane_guards)
            if statement.block.role == "rescale" and statement.store.buffer in self._carries:
                carry = carry_of(statement.store)
                alike = replace(statement)
                alike.redirect({statement.store: carry})
                writer.store(carry, writer.values([alike.value])[0], lane_guards)

    def _accumulator(self, statement: Statement, indices: Sequence[str] | None = None, kind: str = "acc") -> str:
        tile = self._tiles[statement]
        if indices is None:
            indices = [identifier(self._out, var) for var in tile.spatial + tile.partial]
        return self._out.name((statement, kind), f"{statement.block.name}_{kind}") + "".join(f"[{i}]" for i in indices)

    def _open_accumulators(self, statement: Statement) -> None:
        assert statement.reducer
        tile, writer = self._tiles[statement], self._writer(self._lanes[statement].var)
        dims, dtype = tile.spatial + tile.partial, statement.value.dtype
        for kind in ["acc", "total"] if tile.blocks else ["acc"]:
            self._out.line(f"{writer.type(dtype)} {self._accumulator(statement, [str(d.extent) for d in dims], kind)};")
            with self._unrolled(dims):
                (start,) = writer.values([identity(statement.reducer, dtype)])
                self._out.line(f"{self._accumulator(statement, kind=kind)} = {start};")

    def _accumulate(self, statement: Statement) -> None:
        assert statement.reducer
        accumulator, dtype = self._accumulator(statement), statement.value.dtype
        with self._guarded(statement.term_guards, self._lanes[statement].var) as (writer, lane_guards):
            writer.active = statement.guards + statement.term_guards + statement.skippable
            if isinstance(statement.value, Op) and is_dot(statement.value):
                total = writer.call(statement.value.name, dtype, *writer.values(statement.value.args), accumulator)
            elif statement.reducer == "add" and (pair := written_factors(statement.value)):
                total = writer.call("fma", dtype, *writer.values(pair), accumulator)
            else:
                total = writer.operation(statement.reducer, dtype, accumulator, *writer.values([statement.value]))
            if lane_guards:
                total = writer.call("select", dtype, writer.lane_mask(lane_guards), total, accumulator)
            self._out.line(f"{accumulator} = {bare(total)};")

    def _store_accumulators(self, statement: Statement) -> None:
        assert statement.reducer
        tile, lane, dtype = self._tiles[statement], self._lanes[statement].var, statement.value.dtype
        stored_lane = SCALAR.var if lane in statement.reduce_vars else lane
        with self._unrolled(tile.spatial), self._guarded(statement.guards, stored_lane) as (writer, lane_guards):
            total = self._fold(statement, tile)
            if stored_lane is not lane:
                folded = self._writer(lane).call(f"fold_{statement.reducer}", dtype, total)
                total = writer.call("splat", dtype, folded)
            # With no loop outside, memory holds only the identity, which a narrower integer would have wrapped.
            keeps_identity = dtype.is_float or dtype is statement.store.dtype
            if tile.outside or (statement.block.role == "update" and keeps_identity):
                total = self._with_earlier_result(statement, writer, writer.assign("total", dtype, total), lane_guards)
            total = writer.convert(total, dtype, statement.store.dtype, then_stored=True)
            writer.store(statement.store, total, lane_guards)

    def _with_earlier_result(
        self, statement: Statement, writer: VectorWriter, total: str, lane_guards: Sequence[Guard]
    ) -> str:
        """Combines the variable `total` with the partial result in memory."""
        assert statement.reducer
        out, tile, dtype = self._out, self._tiles[statement], statement.value.dtype
        later = " || ".join(identifier(out, var) for var in tile.outside)
        if tile.carry:
            carry = writer.assign("carry", dtype, writer.call("splat", dtype, "0"))
            with self._if(later):
                out.line(f"{carry} = {writer.load(tile.carry)};")
        with self._if(later if statement.block.role == "whole" else ""):
            earlier = writer.convert(writer.load(statement.store), statement.store.dtype, dtype)
            if tile.carry:
                block = writer.assign("block", dtype, f"{total} + {carry}")
                out.line(f"{total} = {earlier};")
                out.line(f"{carry} = {writer.call('add_block', dtype, f'&{total}', block)};")
            else:
                out.line(f"{total} = {bare(writer.operation(statement.reducer, dtype, earlier, total))};")
        if tile.carry:
            writer.store(tile.carry, carry, lane_guards)
        return total

    def _fold(self, statement: Statement, tile: RegisterTile) -> str:
        """One element's accumulators, combined pairwise."""
        assert statement.reducer
        writer, element = self._writer(self._lanes[statement].var), [identifier(self._out, v) for v in tile.spatial]
        kind = "total" if tile.blocks else "acc"
        every = [[*element, str(n)] for var in tile.partial for n in range(var.extent)] or [element]
        parts = [self._accumulator(statement, indices, kind) for indices in every]
        while len(parts) > 1:
            parts = [*parts[2:], writer.operation(statement.reducer, statement.value.dtype, *parts[:2])]
        return parts[0]

    def _writer(self, lane: Var) -> VectorWriter:
        return VectorWriter(self._out, self._library, lane, self._known)

    @contextmanager
    def _guarded(self, guards: Sequence[Guard], lane: Var) -> Iterator[tuple[VectorWriter, list[Guard]]]:
        """Branch on the guards that all lanes share, and yield the others."""
        shared = [guard for guard in guards if lane not in guard.index.vars and guard not in self._known]
        with self._if(format_guards(self._out, shared)), self._knowing(shared):
            yield self._writer(lane), [guard for guard in guards if lane in guard.index.vars]

    @contextmanager
    def _knowing(self, guards: Sequence[Guard]) -> Iterator[None]:
        before, self._known = self._known, (*self._known, *guards)
        yield
        self._known = before

    @contextmanager
    def _if(self, condition: str) -> Iterator[None]:
        with ExitStack() as nesting:
            if condition:
                nesting.enter_context(self._out.indented(f"if ({condition}) {{", "}"))
            yield

    @contextmanager
    def _for(self, var: Var, unroll: int | None = None, end: str | None = None, start: str = "0") -> Iterator[None]:
        name = identifier(self._out, var)
        end = end and self._named_end(var, end)  # the unroll pragma is dropped before a compound condition
        if unroll:
            self._out.line(f"#pragma GCC unroll {unroll}")
        with self._out.indented(f"for (long {name} = {start}; {name} < {end or var.extent}; {name}++) {{", "}"):
            yield

    def _named_end(self, var: Var, end: str) -> str:
        if end.isdigit() or end.isidentifier():
            return end
        name = self._out.names.fresh(f"{identifier(self._out, var)}_end")
        self._out.line(f"const long {name} = {end};")
        return name

    @contextmanager
    def _unrolled(self, dims: Sequence[Var]) -> Iterator[None]:
        with ExitStack() as nesting:
            for var in dims:
                nesting.enter_context(self._for(var, var.extent))
            yield
