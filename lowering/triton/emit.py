"""A scheduled nest as Triton source: one jitted function for each kernel."""

from __future__ import annotations

import keyword
from collections.abc import Sequence
from math import prod

from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer, Const, Expr, Load, Op, contiguous_strides, factors, gathers, loads
from torch_autosched.lowering.ir.index import Size, Var, variables
from torch_autosched.lowering.ir.nest import Nest, stem
from torch_autosched.lowering.ir.program import identity
from torch_autosched.lowering.lowered import Launch, Lowered
from torch_autosched.lowering.plan import For, KernelPlan, Statement, Step, statements_in
from torch_autosched.lowering.stages import Stage
from torch_autosched.lowering.triton.tiles import (
    Tile,
    TileWriter,
    convert,
    literal,
    needs_wide_offsets,
    operation,
    shape_of,
    type_name,
)
from torch_autosched.lowering.triton.verify import launch_option, match_tile, outer_loops, pad_tiles, split_grid
from torch_autosched.lowering.writer import Writer, bare

HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
MIN_DOT_DEPTH = 16
_RESERVED = (*keyword.kwlist, "triton", "tl", "libdevice", "range", "float", "interpreter_semantic")


def lower(nest: Nest, stage: Stage) -> Lowered:
    emitters = [KernelEmitter(kernel, nest.program.precision) for kernel in stage.kernels]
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


class KernelEmitter:
    def __init__(self, kernel: KernelPlan, precision: str) -> None:
        self._kernel = kernel
        self._precision = precision
        self._out = Writer(_RESERVED)
        self._results: dict[Buffer, Tile] = {}
        self._accumulators: dict[Statement, Tile] = {}
        self._unfenced: set[Buffer] = set()
        for statement in kernel.statements:
            pad_tiles(statement)
        accesses = [access for s in kernel.statements for access in (s.store, *loads(s.value))]
        accesses += [gather.table for s in kernel.statements for gather in gathers(s.value)]
        self._accessed = {access.buffer for access in accesses}
        self._matches: dict[tuple[Statement, Load], dict[Var, Var]] = {}
        self.stored = [s.store.buffer for s in kernel.statements if s.block.is_producer and self._needs_store(s)]
        self._accessed -= set(kernel.private) - set(self.stored)
        self._wide = needs_wide_offsets(self._accessed, (a.offset for a in accesses if a.buffer in self._accessed))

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
        out.line("@triton.jit")
        with out.indented(f"def {name}({', '.join(parameters)}):"):
            for axis, loops in enumerate(axes):
                self._program_ids(axis, loops)
            self._tile_ranges()
            self._steps(body)
        x, y, z = (prod(loop.var.extent for loop in loops) for loops in axes)
        warps, stages = launch_option(self._kernel, "num_warps", 4), launch_option(self._kernel, "num_stages", 3)
        return Launch(name, out.text(), arguments, (x, y, z), warps, stages)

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
                widen = ".to(tl.int64)" if self._wide else ""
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
            if statement.block.role == "whole":
                self._open_accumulator(statement)
        header = f"range({loop.var.extent})"
        if loop.kind == "unrolled":
            header = f"tl.static_range({loop.var.extent})"
        elif "num_stages" in loop.annotations:
            header = f"tl.range({loop.var.extent}, num_stages={loop.annotations['num_stages']})"
        with self._out.indented(f"for {self._out.name(loop.var, loop.var.name)} in {header}:"):
            self._steps(loop.body)
        for statement in opened:
            self._finish(statement, self._accumulators[statement])

    def _tiles(self, statement: Statement) -> TileWriter:
        held = {}
        for load in loads(statement.value):
            if (match := self._matches.get((statement, load))) is not None:
                result = self._results[load.buffer]
                held[load] = Tile(result.text, tuple(match[dim] for dim in result.dims))
            elif load.buffer in self._unfenced:
                self._out.line("tl.debug_barrier()  # other threads stored what is loaded next")
                self._unfenced.clear()
        eviction = statement.block.annotations.get("eviction_policy")
        if eviction and all(load in held for load in loads(statement.value)):
            raise LoweringError(f"{statement.block} loads nothing from memory; unannotate its eviction_policy")
        return TileWriter(self._out, statement.tile, held, self._wide, eviction)

    def _initialise(self, init: Statement) -> None:
        update = self._kernel.writers(init.store.buffer)[-1]
        if update is init or init.loops != outer_loops(update):
            raise LoweringError(
                f"{init.block} must set the accumulator as one tile; vectorize the loops inside it, "
                "or decompose the reduction at an inner loop"
            )
        self._open_accumulator(update)

    def _open_accumulator(self, statement: Statement) -> None:
        dims, dtype = _result_dims(statement), statement.value.dtype
        name = self._out.names.fresh(f"{statement.block.name}_acc")
        self._out.line(f"{name} = tl.full({shape_of(dims)}, {_identity(statement)}, {type_name(dtype)})")
        self._accumulators[statement] = self._results[statement.store.buffer] = Tile(name, dims)

    def _rescale(self, statement: Statement) -> None:
        accumulator, match = self._results[statement.store.buffer], self._matches[statement, statement.store]
        value = self._tiles(statement).value(statement.value, [match[dim] for dim in accumulator.dims])
        self._out.line(f"{accumulator.text} = {bare(value)}")

    def _reduce(self, statement: Statement) -> None:
        assert statement.reducer
        tiles, accumulator = self._tiles(statement), self._accumulators.get(statement)
        if operands := self._dot_operands(statement, tiles):
            carried = f", {accumulator.text}" if accumulator else ""
            precision = f', input_precision="{self._precision}"' if operands[2] is DType.float32 else ""
            total = Tile(f"tl.dot({operands[0]}, {operands[1]}{carried}{precision})", _result_dims(statement))
        else:
            total = _fold_tile(statement, tiles)
            if accumulator:
                partial = total.within(accumulator.dims)
                text = operation(statement.reducer, statement.value.dtype, accumulator.text, partial)
                total = Tile(text, accumulator.dims)
        if accumulator:
            self._out.line(f"{accumulator.text} = {bare(total.text)}")
        if len(outer_loops(statement)) == len(statement.loops):
            self._finish(statement, accumulator or total)

    def _dot_operands(self, statement: Statement, tiles: TileWriter) -> tuple[str, str, DType] | None:
        """Load the factors, if the statement sums an (M, K) tile times a (K, N) tile."""
        pair, spatial = factors(statement.value), _result_dims(statement)
        depth = [var for var in statement.tile if var in statement.reduce_vars]
        is_float32_sum = statement.reducer == "add" and statement.value.dtype is DType.float32
        if not (pair and is_float32_sum and len(spatial) == 2 and len(depth) == 1):
            return None
        (m, n), k = spatial, depth[0]
        left, right = pair if m in tiles.dims(pair[0]) else pair[::-1]
        guarded = tiles.frame(variables(guard.index for guard in statement.term_guards))
        shapes_fit = set(tiles.dims(left)) == {m, k} and set(tiles.dims(right)) == {k, n}
        if not shapes_fit or k.extent < MIN_DOT_DEPTH or guarded not in ((), (k,)):
            return None
        if _before_widening(left).dtype is _before_widening(right).dtype:
            left, right = _before_widening(left), _before_widening(right)

        def operand(factor: Expr, frame: tuple[Var, Var]) -> str:
            # Zero both factors past the end of K: garbage times zero may be NaN.
            text, source = tiles.value(factor, frame), _before_widening(factor)
            zeroed = source.bounds if isinstance(source, Load) and (statement, source) not in self._matches else ()
            guards = [guard for guard in statement.term_guards if guard not in zeroed]
            if guards:
                text = tiles.assign("t", f"tl.where({tiles.mask(guards, frame)}, {text}, tl.zeros_like({text}))")
            return text

        return operand(left, (m, k)), operand(right, (k, n)), left.dtype

    def _finish(self, statement: Statement, value: Tile) -> None:
        buffer = statement.store.buffer
        tiles = TileWriter(self._out, statement.tile, {}, self._wide, None)
        text = convert(value.text, statement.value.dtype, buffer.dtype)
        is_settled = text.isidentifier() and statement.block.role != "running"  # an accumulator changes later
        result = Tile(text if is_settled else tiles.assign(statement.block.name, text), value.dims)
        self._results[buffer] = result
        if buffer in self.stored:
            guards = statement.guards
            frame = tiles.frame({*statement.store.offset.vars, *value.dims, *variables(g.index for g in guards)})
            mask = f", mask={tiles.mask(guards, frame)}" if guards else ""
            address = tiles.address(statement.store, guards, frame, full=True)
            self._out.line(f"tl.store({address}, {result.within(frame)}{mask})")
            self._unfenced.add(buffer)


def _result_dims(statement: Statement) -> tuple[Var, ...]:
    return tuple(var for var in statement.tile if var in statement.store.vars)


def _identity(statement: Statement) -> str:
    assert statement.reducer
    constant = identity(statement.reducer, statement.value.dtype)
    assert isinstance(constant, Const)
    return literal(constant)


def _before_widening(expr: Expr) -> Expr:
    is_widening = isinstance(expr, Op) and expr.name == "cast" and expr.args[0].dtype.is_half
    return expr.args[0] if isinstance(expr, Op) and is_widening else expr


def _fold_tile(statement: Statement, tiles: TileWriter) -> Tile:
    """Reduce the statement's terms along the reducing dimensions of its tile."""
    dtype, guards = statement.value.dtype, statement.term_guards
    present = {*tiles.dims(statement.value), *variables(guard.index for guard in guards)}
    dims = tiles.frame(present | statement.reduce_vars)
    text = tiles.value(statement.value, dims)
    if guards:
        neutral = f"tl.full((), {_identity(statement)}, {type_name(dtype)})"
        text = f"tl.where({tiles.mask(guards, dims)}, {bare(text)}, {neutral})"
    if not present.issuperset(dims):
        text = f"({text} + tl.zeros({shape_of(dims)}, {type_name(dtype)}))"

    for var in [var for var in reversed(dims) if var in statement.reduce_vars]:
        axis, function = dims.index(var), {"add": "sum", "maxnum": "max"}.get(statement.reducer or "")
        if function is None and dtype.is_float:  # tl.max and tl.min skip NaN, and PyTorch keeps it
            terms = text if text.isidentifier() else tiles.assign("terms", text)
            nans = tiles.assign("nans", f"tl.sum(({terms} != {terms}).to(tl.int32), {axis})")
            text = f'tl.where({nans} > 0, float("nan"), tl.{statement.reducer}({terms}, {axis}))'
        else:
            text = f"tl.{function or statement.reducer}({bare(text)}, {axis})"
        if dtype.bits < 32:  # Triton widens what it reduces
            text += f".to({type_name(dtype)})"
        dims = dims[:axis] + dims[axis + 1 :]
    return Tile(text, dims)
