"""A scheduled nest as Triton source: one jitted function for each kernel."""

from __future__ import annotations

import keyword
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from math import prod

from torch_autosched.lowering.backends.triton.descriptors import Box, as_box
from torch_autosched.lowering.backends.triton.gpus import Gpu, gpu_of
from torch_autosched.lowering.backends.triton.intrinsics import runs_on_tensor_cores
from torch_autosched.lowering.backends.triton.limits import (
    check_annotations,
    launch_option,
    match_tile,
    outer_loops,
    pad_tiles,
    split_grid,
)
from torch_autosched.lowering.backends.triton.masks import assuming, needed_guards, passing_guards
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
from torch_autosched.lowering.codegen.bounds import ends, first_failure, unmasked_guards
from torch_autosched.lowering.codegen.lowered import Launch, Lowered
from torch_autosched.lowering.codegen.plan import For, KernelPlan, Statement, Step, statements_in
from torch_autosched.lowering.codegen.stages import Stage
from torch_autosched.lowering.codegen.writer import Writer, bare
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.expr import Buffer, IndexValue, Load, contiguous_strides, gathers, loads, nodes
from torch_autosched.lowering.ir.index import Guard, Index, Size, Var
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import stem

HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
_RESERVED = (*keyword.kwlist, "triton", "tl", "libdevice", "range", "float", "interpreter_semantic")


def lower(nest: Nest, stage: Stage) -> Lowered:
    check_annotations(nest)
    emitters = [KernelEmitter(kernel, gpu_of(nest.target), nest.program.precision) for kernel in stage.kernels]
    scratch = stage.workspaces(buffer for emitter in emitters for buffer in emitter.stored)
    buffers = stage.inputs + stage.outputs + scratch
    suffixes = [""] if len(emitters) == 1 else [f"_{number}" for number in range(len(emitters))]
    launches = [emitter.emit(f"{stage.name}_kernel{s}", buffers, stage.sizes) for emitter, s in zip(emitters, suffixes)]
    sections = [
        f"\n\n# grid={launch.grid}, num_warps={launch.num_warps}, num_stages={launch.num_stages}\n{launch.source}"
        for launch in launches
    ]
    return Lowered(
        nest.target, HEADER + "".join(sections), stage.inputs, stage.outputs, scratch, stage.sizes, (*launches,)
    )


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
        bounds = (guard for load in loads(statement.value) for guard in load.bounds)
        yield from (guard.index for guard in (*statement.guards, *statement.term_guards, *bounds))
        yield from (node.index for node in nodes(statement.value) if isinstance(node, IndexValue))


class KernelEmitter:
    def __init__(self, kernel: KernelPlan, gpu: Gpu, precision: str) -> None:
        self._gpu = gpu
        self._kernel = kernel
        self._precision = precision
        self._out = Writer(_RESERVED)
        self._results: dict[Buffer, Tile] = {}
        self._accumulators: dict[Statement, Tile] = {}
        self._unfenced: set[Buffer] = set()
        self._needs_tensor_cores = False
        for statement in kernel.statements:
            pad_tiles(statement)
        self._long_sums = {s: blocks for s in kernel.statements if (blocks := blocks_of_sum(s, precision))}
        self._totals: dict[Buffer, Tile] = {}  # of the long sums' finished blocks
        accesses = [access for s in kernel.statements for access in (s.store, *loads(s.value))]
        accesses += [gather.table for s in kernel.statements for gather in gathers(s.value)]
        self._accessed = {access.buffer for access in accesses}
        self._matches: dict[tuple[Statement, Load], dict[Var, Var]] = {}
        self.stored = [s.store.buffer for s in kernel.statements if s.block.is_producer and self._needs_store(s)]
        self._accessed -= set(kernel.private) - set(self.stored)
        offsets = (access.offset for access in accesses if access.buffer in self._accessed)
        self._scope = Scope(self._out, needs_wide_indices(self._accessed, [*offsets, *_other_indices(kernel)]))

    def _needs_store(self, writer: Statement) -> bool:
        """Find the reads that can take the writer's tile from registers. Any other needs it in memory."""
        buffer = writer.store.buffer
        needed = buffer not in self._kernel.private
        for reader, load in self._kernel.reads(buffer):
            is_unfinished = writer.block.role == "update" and reader.block.role in ("running", "rescale")
            if writer.block.scope == "global" and not is_unfinished:
                continue
            if (match := match_tile(writer, reader, load)) is not None:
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

    def emit(self, name: str, buffers: Sequence[Buffer], sizes: Sequence[Size]) -> Launch:
        out = self._out
        arguments = tuple(position for position, buffer in enumerate(buffers) if buffer in self._accessed)
        parameters = [out.name(buffers[position], f"{buffers[position].name}_ptr") for position in arguments]
        parameters += [out.name(size, size.name) for size in sizes]
        arguments += tuple(range(len(buffers), len(buffers) + len(sizes)))
        axes, body = split_grid(self._kernel)
        grid = [loop for loop in self._kernel.loops if loop.kind == "parallel"]
        with out.indented():
            for axis, loops in enumerate(axes):
                self._program_ids(axis, loops)
            needed = needed_guards(self._kernel, grid[-1]) if grid else []
            for guard in needed:
                with out.indented(f"if {self._scalar(guard.index)} >= {guard.bound}:"):
                    out.line("return")
            self._tile_ranges()
            with self._knowing(needed, body):
                self._steps(body)
        described = self._scope.descriptors
        source = f"@triton.jit\ndef {name}({', '.join([*parameters, *described.values()])}):\n{out.text()}"
        x, y, z = (prod(loop.var.extent for loop in loops) for loops in axes)
        warps, stages = launch_option(self._kernel, "num_warps", 4), launch_option(self._kernel, "num_stages", 3)
        descriptors = tuple((buffers.index(buffer), descriptor) for buffer, descriptor in described)
        return Launch(name, source, arguments, (x, y, z), warps, stages, descriptors, self._needs_tensor_cores)

    def _scalar(self, index: Index) -> str:
        return TileWriter(self._scope, ()).index(index, ())

    @contextmanager
    def _knowing(self, guards: Iterable[Guard], steps: Sequence[Step]) -> Iterator[None]:
        before, written = self._scope.known, {statement.store.buffer for statement in self._kernel.statements}
        self._scope.known = before.union(guards)
        with assuming(list(statements_in(steps)), self._scope.known, written):
            yield
        self._scope.known = before

    def _program_ids(self, axis: int, loops: Sequence[For]) -> None:
        extents = tuple(loop.var.extent for loop in loops)
        program = Var("program", prod(extents)).index
        for loop, weight in zip(loops, contiguous_strides(extents)):
            position = (program // weight % loop.var.extent).format(lambda _: f"tl.program_id({axis})")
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
        for statement in statements_in(loop.body):  # once, and not in each iteration
            self._fence_before(statement)
        if loop.kind == "unrolled":
            self._iterations(loop, f"tl.static_range({loop.var.extent})", ())
        else:
            self._serial(loop)
        for statement in opened:
            result = self._totals.get(statement.store.buffer, self._accumulators[statement])
            self._finish(statement, folded(statement, result, TileWriter(self._scope, ())))

    def _serial(self, loop: For) -> None:
        options = [f"num_stages={loop.annotations['num_stages']}"] if "num_stages" in loop.annotations else []
        if loop.annotations.get("flatten"):
            options.append("flatten=True")

        def header(*bounds: int | str) -> str:
            return f"{'tl.range' if options else 'range'}({', '.join([*map(str, bounds), *options])})"

        limits = [guard for guard in needed_guards(self._kernel, loop) if ends(guard, loop.var)]
        limits += unmasked_guards(self._kernel, loop)
        end = self._end(loop.var, limits, loop.var.extent, "end")
        passing = passing_guards(loop) if loop.annotations.get("peel") else {}
        passing = {guard: marks for guard, marks in passing.items() if guard not in (*limits, *self._scope.known)}
        middle = self._end(loop.var, [mark for marks in passing.values() for mark in marks], end, "unmasked")
        if middle != 0:
            self._stretch(loop, header, (middle,), [*limits, *passing])
        if middle != end or middle == 0:
            start = middle if isinstance(middle, int) else f"tl.maximum({middle}, 0)"
            self._stretch(loop, header, (start, end), limits)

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
                result = self._results[load.buffer]
                held[load] = Tile(result.text, tuple(match[dim] for dim in result.dims))
        block, boxes = statement.block, {}
        eviction = _eviction_policies(statement, held)
        if block.annotations.get("tma_loads"):
            outside = (load for load in loads(statement.value) if not self._kernel.writers(load.buffer))
            boxes = self._boxes(statement, outside, "tma_loads")
        return TileWriter(self._scope, statement.tile, held, boxes, eviction)

    def _boxes(self, statement: Statement, accesses: Iterable[Load], key: str) -> dict[Load, Box]:
        if not self._gpu.has_tma:
            raise LoweringError(f"{self._gpu.arch} has no tensor memory accelerator; unannotate {key}")
        boxes = {access: box for access in accesses if (box := as_box(access, statement.tile))}
        if statement.store in boxes and not set(statement.guards) <= set(boxes[statement.store].bounds):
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
            value = self._tiles(statement).value(statement.value, [match[dim] for dim in part.dims])
            self._out.line(f"{part.text} = {bare(value)}")

    def _reduce(self, statement: Statement) -> None:
        assert statement.reducer
        tiles, accumulator = self._tiles(statement), self._accumulators.get(statement)
        if dot := dot_of(statement, tiles):
            total = dot_product(statement, dot, tiles, accumulator, self._precision)
            self._needs_tensor_cores |= runs_on_tensor_cores(dot, self._precision)
        else:
            total = terms(statement, tiles)
            if not accumulator or accumulator.dims == result_dims(statement):
                total = folded(statement, total, tiles)
            if accumulator:
                partial = total.within(accumulator.dims)
                text = operation(statement.reducer, statement.value.dtype, accumulator.text, partial)
                total = Tile(text, accumulator.dims)
        if accumulator:
            self._out.line(f"{accumulator.text} = {bare(total.text)}")
        if len(outer_loops(statement)) == len(statement.loops):
            self._finish(statement, accumulator or total)

    def _finish(self, statement: Statement, value: Tile) -> None:
        buffer, boxes = statement.store.buffer, {}
        if statement.block.annotations.get("tma_store"):
            is_reloaded = any(use not in self._matches for use in self._kernel.reads(buffer))
            stores = [statement.store] if buffer in self.stored and not is_reloaded else []
            boxes = self._boxes(statement, stores, "tma_store")
        tiles = TileWriter(self._scope, statement.tile, boxes=boxes)
        text = convert(value.text, statement.value.dtype, buffer.dtype)
        is_settled = text.isidentifier() and statement.block.role != "running"  # an accumulator changes later
        result = Tile(text if is_settled else tiles.assign(statement.block.name, text), value.dims)
        self._results[buffer] = result
        if buffer in self.stored:
            tiles.store(statement.store, result, statement.guards)
            self._unfenced.add(buffer)
