"""The loops and statements of one kernel, as Triton source."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from math import prod

from torch_autosched.lowering.backends.triton.descriptors import Box, as_box
from torch_autosched.lowering.backends.triton.gpus import Gpu
from torch_autosched.lowering.backends.triton.intrinsics import runs_on_tensor_cores
from torch_autosched.lowering.backends.triton.limits import (
    outer_loops,
    pad_tiles,
    split_grid,
)
from torch_autosched.lowering.backends.triton.masks import assuming, needed_guards, opening_guards, passing_guards
from torch_autosched.lowering.backends.triton.reductions import (
    blocks_of_sum,
    dot_of,
    dot_product,
    folded,
    neutral,
    result_dims,
    sums_products_into_a_matrix,
    terms,
)
from torch_autosched.lowering.backends.triton.registers import Match, match_tile
from torch_autosched.lowering.backends.triton.scans import RunningTotals
from torch_autosched.lowering.backends.triton.tiles import (
    Scope,
    Tile,
    TileWriter,
    convert,
    needs_wide_indices,
    operation,
    shape_of,
    type_name,
)
from torch_autosched.lowering.backends.triton.writes import store_colliding, with_winning_nans
from torch_autosched.lowering.codegen.bounds import ends, first_failure, opens
from torch_autosched.lowering.codegen.masked_steps import unmasked_guards, unmasked_range
from torch_autosched.lowering.codegen.plan import For, KernelPlan, Statement, Step, statements_in
from torch_autosched.lowering.codegen.writer import bare
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.contraction import is_product
from torch_autosched.lowering.ir.expr import (
    Buffer,
    Gather,
    IndexValue,
    Load,
    bounds_in,
    contiguous_strides,
    free_vars,
    gathers,
    loads,
    nodes,
)
from torch_autosched.lowering.ir.index import ZERO, Guard, Index, Var
from torch_autosched.lowering.ir.program import Program
from torch_autosched.lowering.ir.tree import stem

_MASKED_FIRST = 2  # as the value of `peel`


def _eviction_policies(statement: Statement, held: Collection[Load]) -> dict[Load, str]:
    """A block's policy is for the loads that the fewest programs share, and so not for a norm's weights."""
    if (policy := statement.block.annotations.get("eviction_policy", "default")) == "default":
        return {}
    grid = {loop.var for loop in statement.loops if loop.kind == "parallel"}
    spread = {load: len(load.vars & grid) for load in loads(statement.value) if load not in held}
    if not spread:
        raise LoweringError(f"{statement.block} loads nothing from memory; unannotate its eviction_policy")
    return {load: policy for load in spread if spread[load] == max(spread.values())}


def _other_indices(kernel: KernelPlan) -> Iterator[Index]:
    """Beside offsets: those that masks, early returns and the ends of loops come from, and those used as values."""
    for statement in kernel.statements:
        bounds = (guard for value in statement.read_values for guard in bounds_in(value))
        yield from (guard.index for guard in (*statement.guards, *statement.term_guards, *bounds))
        yield from (node.index for node in nodes(statement.value) if isinstance(node, IndexValue))


class KernelEmitter:
    """`stored` are the buffers that it writes to memory, and `accessed` all that it needs there."""

    def __init__(self, kernel: KernelPlan, gpu: Gpu, program: Program, scope: Scope) -> None:
        self._gpu = gpu
        self._kernel = kernel
        self._precision = precision = program.precision
        self._later_writes = {write.destination: write for write in program.writes}
        self._contested = program.contested_inputs
        self._scope, self._out = scope, scope.out
        self._results: dict[Buffer, Tile] = {}
        self._accumulators: dict[Statement, Tile] = {}
        self._unfenced: set[Buffer] = set()
        self.needs_tensor_cores = False
        self.has_loops = any(loop.kind != "parallel" for loop in kernel.loops)
        for statement in kernel.statements:
            pad_tiles(statement)
        self._long_sums = {s: blocks for s in kernel.statements if (blocks := blocks_of_sum(s, precision))}
        self._scans = {s: RunningTotals(s, self._out) for s in kernel.statements if s.scan}
        self._totals: dict[Buffer, Tile] = {}  # of the long sums' finished blocks
        self._matches: dict[tuple[Statement, Load], Match] = {}
        self.stored = [s.destination for s in kernel.statements if s.block.is_producer and self._needs_store(s)]
        accesses = [access for statement in kernel.statements for access in statement.accesses]
        self.accessed = {access.buffer for access in accesses} - (set(kernel.private) - set(self.stored))
        offsets = (access.offset for access in accesses if access.buffer in self.accessed)
        scope.wide = needs_wide_indices(self.accessed, [*offsets, *_other_indices(kernel)])

    def _needs_store(self, writer: Statement) -> bool:
        """Find the reads that can take the writer's tile from registers. Any other needs it in memory."""
        buffer = writer.store.buffer
        needed = buffer not in self._kernel.private
        for reader, load in self._kernel.reads(buffer):
            is_unfinished = writer.block.role == "update" and reader.block.role in ("running", "rescale")
            if writer.block.scope == "global" and not is_unfinished:
                continue
            if (match := match_tile(writer, reader, load)) and not (match.half and is_unfinished):
                self._matches[reader, load] = match
            elif is_unfinished:
                raise LoweringError(f"{reader.block} must read {buffer.name} as one whole tile; vectorize both alike")
            elif writer.block.scope == "local":
                raise LoweringError(
                    f"{reader.block} must read local {buffer.name} as one whole tile; vectorize both alike, "
                    "place them under the same loop, or set_scope it to 'global'"
                )
            else:
                needed = True
        return needed

    def emit(self, first_program: int = 0) -> None:
        axes, body = split_grid(self._kernel)
        grid = [loop for loop in self._kernel.loops if loop.kind == "parallel"]
        for axis, loops in enumerate(axes):
            self._program_ids(axis, loops, first_program)
        needed = needed_guards(self._kernel, grid[-1]) if grid else []
        for guard in needed:
            with self._out.indented(f"if {self._scalar(guard.index)} >= {guard.bound}:"):
                self._out.line("return")
        self._tile_ranges()
        with self._knowing(needed, body):
            self._steps(body)

    def _scalar(self, index: Index) -> str:
        return TileWriter(self._scope, ()).index(index, ())

    @contextmanager
    def _knowing(self, guards: Iterable[Guard], steps: Sequence[Step]) -> Iterator[None]:
        before, written = self._scope.known, {statement.store.buffer for statement in self._kernel.statements}
        self._scope.known = before.union(guards)
        with assuming(list(statements_in(steps)), self._scope.known, written):
            yield
        self._scope.known = before

    def _program_ids(self, axis: int, loops: Sequence[For], first_program: int) -> None:
        number = f"(tl.program_id({axis}) - {first_program})" if first_program else f"tl.program_id({axis})"
        extents = tuple(loop.var.extent for loop in loops)
        program = Var("program", prod(extents)).index
        for loop, weight in zip(loops, contiguous_strides(extents)):
            position = (program // weight % loop.var.extent).format(lambda _: number)
            self._out.line(f"{self._out.name(loop.var, loop.var.name)} = {position}")

    def _tile_ranges(self) -> None:
        """Tile loops of one axis and one length share a range."""
        first: dict[tuple[str, int], Var] = {}
        for var in (var for s in self._kernel.statements if s.block.role != "init" for var in s.tile):
            if (like := (stem(var.name), var.extent)) not in first:
                first[like] = var
                widen = ".to(tl.int64)" if self._scope.wide else ""
                self._out.line(f"{self._out.name(var, var.name)} = tl.arange(0, {var.extent}){widen}")
            self._out.alias(var, first[like])

    def _steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, For):
                self._loop(step)
            elif step.block.role == "init":
                self._initialise(step)
            elif step.block.role == "rescale":
                self._rescale(step)
            elif step.reducer:
                self._reduce(step)
            else:
                tiles = self._tiles(step)
                dims = tiles.dims(step.value)
                self._finish(step, Tile(tiles.value(step.value, dims), dims))

    def _loop(self, loop: For) -> None:
        opened = [s for s in statements_in(loop.body) if s.loops[len(outer_loops(s)) :][:1] == (loop,)]
        for statement in opened:
            if statement.block.role == "whole":  # lanes keep their own results, to be folded once after the loop
                kept = (
                    statement.store.vars
                    if sums_products_into_a_matrix(statement)
                    else statement.store.vars | statement.reduce_vars
                )
                self._open_accumulator(statement, tuple(var for var in statement.tile if var in kept))
        for totals in (totals for totals in self._scans.values() if totals.loops[:1] == [loop]):
            totals.open()
        for statement in statements_in(loop.body):  # once, and not in each iteration
            self._fence_before(statement)
        outer_shifts, self._scope.shifts = self._scope.shifts, self._scope.shifts | self._fixed_shifts(loop)
        if loop.kind == "unrolled":
            self._iterations(loop, f"tl.static_range({loop.var.extent})", ())
        else:
            self._serial(loop)
        self._scope.shifts = outer_shifts
        for statement in opened:
            result = self._totals.get(statement.store.buffer, self._accumulators[statement])
            self._finish(statement, folded(statement, result, TileWriter(self._scope, ())))

    def _fixed_shifts(self, loop: For) -> dict[Gather, Tile]:
        """Look up the positions that a product has in all of the loop's steps. Checks in there would stall its dots."""
        shifts: dict[Gather, Tile] = {}
        for statement in (step for step in loop.body if isinstance(step, Statement) and is_product(step.block.compute)):
            if any(loop.var in guard.index.vars for guard in statement.guards):
                continue
            for gather in (gather for gather in gathers(statement.value) if gather not in shifts):
                is_fixed = all(loop.var not in free_vars(position) for position in gather.args)
                are_inputs = not any(self._kernel.writers(load.buffer) for load in loads(gather))
                if is_fixed and are_inputs and loop.var in gather.table.vars:
                    shifts[gather] = TileWriter(self._scope, statement.tile, active=statement.guards).shift_of(gather)
        return shifts

    def _serial(self, loop: For) -> None:
        options = [f"num_stages={loop.annotations['num_stages']}"] if "num_stages" in loop.annotations else []
        options += [f"{key}=True" for key in ("flatten", "warp_specialize") if loop.annotations.get(key)]

        def header(*bounds: int | str) -> str:
            return f"{'tl.range' if options else 'range'}({', '.join([*map(str, bounds), *options])})"

        limits = [guard for guard in needed_guards(self._kernel, loop) if ends(guard, loop.var)]
        unmasked = unmasked_guards(self._kernel, loop)
        limits += [guard for guard in unmasked if ends(guard, loop.var)]
        end = self._end(loop.var, limits, loop.var.extent, "end")
        opening = [guard for guard in opening_guards(self._kernel, loop) if guard not in self._scope.known]
        opening += [guard for guard in unmasked if opens(guard, loop.var)]
        first = self._start(loop.var, opening)
        if keys := unmasked_range(self._kernel, loop):
            scalars, origin = TileWriter(self._scope, ()), f"({self._scalar(keys.first)})"
            start, stop = (f"tl.maximum({scalars.value(bound, ())} - {origin}, 0)" for bound in (keys.start, keys.stop))
            first = scalars.assign(f"{loop.var.name}_start", f"tl.maximum({start} // {keys.step}, {first})")
            end = scalars.assign(f"{loop.var.name}_end", f"tl.minimum(tl.cdiv({stop}, {keys.step}), {end})")
        limits += opening
        passing = passing_guards(loop) if loop.annotations.get("peel") else {}
        passing = {guard: marks for guard, marks in passing.items() if guard not in (*limits, *self._scope.known)}
        middle = self._end(loop.var, [mark for marks in passing.values() for mark in marks], end, "unmasked")
        stretches: list[tuple[tuple[int | str, ...], list[Guard]]] = []
        if middle != 0:
            stretches.append(((first, middle) if first else (middle,), [*limits, *passing]))
        if middle != end or middle == 0:
            rest = middle if isinstance(middle, int) and not first else f"tl.maximum({middle}, {first})"
            stretches.append(((rest, end), limits))
        if loop.annotations.get("peel") == _MASKED_FIRST:
            stretches.reverse()
        for bounds, known in stretches:
            self._stretch(loop, header, bounds, known)

    def _stretch(
        self, loop: For, header: Callable[..., str], bounds: tuple[int | str, ...], known: Iterable[Guard]
    ) -> None:
        """Some of a serial loop's iterations, in blocks if long sums ask for that."""
        sums = {statement: blocks for statement, blocks in self._long_sums.items() if blocks.loop is loop}
        if not sums:
            self._iterations(loop, header(*bounds), known)
            return
        start, end = (0, *bounds)[-2:]
        step, first = min(blocks.iterations for blocks in sums.values()), self._out.names.fresh("block_start")
        with self._out.indented(f"for {first} in range({start}, {end}, {step}):"):
            self._iterations(loop, header(first, f"tl.minimum({first} + {step}, {end})"), known)
            for statement in sums:
                self._add_block(self._accumulators[statement].text, self._totals[statement.store.buffer].text)

    def _add_block(self, block: str, total: str) -> None:
        """The next block starts from what this addition rounds off. An infinity loses nothing."""
        tiles = TileWriter(self._scope, ())
        grown = tiles.assign("grown", f"{total} + {block}")
        lost = tiles.assign("lost", f"{block} - ({grown} - {total})")
        self._out.line(f"{block} = tl.where({lost} - {lost} == 0, {lost}, 0)")
        self._out.line(f"{total} = {grown}")

    def _start(self, var: Var, guards: Sequence[Guard]) -> int | str:
        """The first value of `var` that passes all the guards. It is past the end if none does."""
        bounds = []
        for guard in guards:
            if step := -(guard.index.stride(var) or 0):
                room = guard.index.substitute({var: ZERO}) - guard.bound + step
                bounds.append(f"tl.maximum({self._scalar(room)}, 0)" + (f" // {step}" if step > 1 else ""))
            else:
                bounds.append(f"tl.where({self._scalar(guard.index)} < {guard.bound}, 0, {var.extent})")
        latest = reduce("tl.maximum({}, {})".format, bounds) if bounds else None
        return TileWriter(self._scope, ()).assign(f"{var.name}_start", latest) if latest else 0

    def _end(self, var: Var, guards: Sequence[Guard], end: int | str, suffix: str) -> int | str:
        """The first value of `var` that fails one of the guards, if that comes before `end`. It may be negative."""
        bounds = [end]
        for room, step in dict.fromkeys(first_failure(guard, var) for guard in guards):
            divided = self._scalar(room) if step == 1 else f"({self._scalar(room)}) // {step}"
            bounds.append(divided if room.terms else max(0, room.constant // step))
        fixed = sorted(bound for bound in bounds if isinstance(bound, int))[:1]
        varying = [bound for bound in bounds if isinstance(bound, str)]
        if len(fixed + varying) == 1:
            return (fixed or varying)[0]
        least = reduce("tl.minimum({}, {})".format, [*map(str, fixed), *varying])
        return TileWriter(self._scope, ()).assign(f"{var.name}_{suffix}", least)

    def _iterations(self, loop: For, header: str, known: Iterable[Guard]) -> None:
        name, unfenced = self._out.name(loop.var, loop.var.name), set(self._unfenced)
        with self._out.indented(f"for {name} in {header}:"), self._knowing(known, loop.body):
            self._steps(loop.body)
        self._unfenced |= unfenced  # the loop may not run at all, and with it any barrier inside

    def _fence_before(self, statement: Statement) -> None:
        from_memory = (load for load in loads(statement.value) if (statement, load) not in self._matches)
        if any(load.buffer in self._unfenced for load in from_memory):
            self._out.line("tl.debug_barrier()  # other threads stored what is loaded next")
            self._unfenced.clear()

    def _tiles(self, statement: Statement) -> TileWriter:
        self._fence_before(statement)
        held = {}
        for load in loads(statement.value):
            if (match := self._matches.get((statement, load))) is not None:
                held[load] = match.seen(self._results[load.buffer], TileWriter(self._scope, ()))
        block, boxes = statement.block, {}
        eviction = _eviction_policies(statement, held)
        if block.annotations.get("tma_loads"):
            outside = (load for load in loads(statement.value) if not self._kernel.writers(load.buffer))
            boxes = self._boxes(statement, outside, "tma_loads")
        active = statement.guards + statement.term_guards
        return TileWriter(self._scope, statement.tile, held, boxes, eviction, active, is_product(block.compute))

    def _boxes(self, statement: Statement, accesses: Iterable[Load], key: str) -> dict[Load, Box]:
        if not self._gpu.has_tma:
            raise LoweringError(f"{self._gpu.arch} has no tensor memory accelerator; unannotate {key}")
        boxes = {access: box for access in accesses if (box := as_box(access, statement.tile))}
        if key == "tma_store" and not all(set(statement.guards) <= set(box.bounds) for box in boxes.values()):
            boxes = {}
        if not boxes:
            raise LoweringError(
                f"{key} of {statement.block} needs a tile that is a box, with rows that are contiguous and 16-byte "
                "aligned, in a buffer that this kernel does not both write and load; unannotate it"
            )
        return boxes

    def _initialise(self, init: Statement) -> None:
        update = self._kernel.writers(init.store.buffer)[-1]
        if update is init or init.loops != outer_loops(update):
            raise LoweringError(
                f"{init.block} must set the accumulator as one tile; vectorize the loops inside it, "
                "or decompose the reduction at an inner loop"
            )
        self._open_accumulator(update, result_dims(update))

    def _open_accumulator(self, statement: Statement, dims: tuple[Var, ...]) -> None:
        def opened(suffix: str) -> Tile:
            name = self._out.names.fresh(f"{statement.block.name}_{suffix}")
            dtype = type_name(statement.value.dtype)
            self._out.line(f"{name} = tl.full({shape_of(dims)}, {neutral(statement)}, {dtype})")
            return Tile(name, dims)

        self._accumulators[statement] = self._results[statement.store.buffer] = opened("acc")
        if statement in self._long_sums:
            self._totals[statement.store.buffer] = opened("total")

    def _rescale(self, statement: Statement) -> None:
        buffer, match = statement.store.buffer, self._matches[statement, statement.store]
        for part in filter(None, (self._totals.get(buffer), self._results[buffer])):
            self._results[buffer] = part
            value = self._tiles(statement).value(statement.value, [match.dims[dim] for dim in part.dims])
            self._out.line(f"{part.text} = {bare(value)}")

    def _reduce(self, statement: Statement) -> None:
        assert statement.reducer
        tiles, accumulator = self._tiles(statement), self._accumulators.get(statement)
        if dot := dot_of(statement, tiles):
            total = dot_product(statement, dot, tiles, accumulator, self._precision)
            self.needs_tensor_cores |= runs_on_tensor_cores(dot, self._precision)
        else:
            total = terms(statement, tiles)
            if not accumulator or accumulator.dims == result_dims(statement):
                total = folded(statement, total, tiles)
            if accumulator:
                partial = total.within(accumulator.dims)
                text = operation(statement.reducer, statement.value.dtype, accumulator.text, partial)
                total = Tile(text, accumulator.dims)
            elif statement.reducer == "add" and statement.value.dtype.is_float:
                total = Tile(f"({total.text} + 0.0)", total.dims)  # as in PyTorch, a sum of negative zeros is positive
        if accumulator:
            self._out.line(f"{accumulator.text} = {bare(total.text)}")
        if len(outer_loops(statement)) == len(statement.loops):
            self._finish(statement, accumulator or total)

    def _finish(self, statement: Statement, value: Tile) -> None:
        buffer, boxes, plain = statement.store.buffer, {}, statement.plain_store
        if statement.block.annotations.get("tma_store"):
            is_reloaded = any(use not in self._matches for use in self._kernel.reads(buffer))
            stores = [plain] if plain and plain.buffer in self.stored and not is_reloaded else []
            boxes = self._boxes(statement, stores, "tma_store")
        tiles = TileWriter(self._scope, statement.tile, boxes=boxes, active=statement.guards)
        text = convert(value.text, statement.value.dtype, buffer.dtype)
        if totals := self._scans.get(statement):
            value = totals.of(Tile(convert(text, buffer.dtype, totals.dtype), value.dims), tiles)
            text = convert(value.text, totals.dtype, buffer.dtype)
        if (later := self._later_writes.get(buffer)) and later.reducer:
            text = with_winning_nans(text, buffer.dtype, later.reducer)
        is_settled = text.isidentifier() and statement.block.role != "running"  # an accumulator changes later
        result = Tile(text if is_settled else tiles.assign(statement.block.name, text), value.dims)
        self._results[buffer] = result
        if statement.write and (statement.write.reducer or statement.write.in_order):
            store_colliding(statement, result, tiles, self._out)
        elif statement.place:
            if statement.destination in self._contested:
                self._out.line("tl.debug_barrier()  # other threads may still have to read the old values")
            tiles.store(statement.place, result, statement.guards)
        elif buffer in self.stored:
            tiles.store(statement.store, result, statement.guards)
            self._unfenced.add(buffer)
