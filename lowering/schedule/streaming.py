"""Stream-K: the tiles that would leave a last wave of programs half empty are shared out by their steps.

After Osama et al., "Stream-K" (2023). No program waits for another or adds atomically, so every run gives the same
bits: one kernel leaves partial tiles in memory, and the next adds them up before its epilogue.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch_autosched.lowering.ir.expr import Buffer, Load, substitute
from torch_autosched.lowering.ir.index import ZERO, Guard, Index, Var, ceil_div, less_than, substitute_guards
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.ir.region import as_digit, invert
from torch_autosched.lowering.ir.tree import Block, Busy, Loop, attach, blocks_under, chain, loops_around, place_of
from torch_autosched.lowering.schedule.instruction import Refusal, primitive
from torch_autosched.lowering.schedule.placement import clone_loops, cloned_guards, require_whole


@dataclass(frozen=True)
class _Stream:
    """The steps of the first `tiles` tiles, end to end. Each program takes `share` of them, so two tiles at most."""

    tiles: int
    steps: int  # of one tile
    share: int

    @property
    def programs(self) -> int:
        return ceil_div(self.tiles * self.steps, self.share)

    def first_tile_of(self, program: Index) -> Index:
        return program * self.share // self.steps

    def first_program_of(self, tile: Index) -> Index:
        return tile * self.steps // self.share


@primitive(inputs={"block": Block, "programs": int})
def stream_k(nest: Nest, block: Block, programs: int) -> list[Block]:
    """Share out the steps of the tiles that do not fill a wave of `programs`, evenly, in a kernel before this one.

    The sum's outermost loop must run over its tiles, and the next over its steps. Returns the block that multiplies
    in the new kernel, and the one that does so for the other tiles.

    for t in 5:                         ->   parallel p in 4: pieces[p] = steps 2 * p and 2 * p + 1 of tile 0
        for k in 8: c[t] += a * b            for t in 5: c[t] = the sum of its pieces if t < 1, or else of its steps
    """
    tiles, steps, *inner = _loops_of_a_tiled_sum(nest, block)
    if not isinstance(programs, int) or programs < 2 or tiles.extent % programs == 0:
        raise Refusal(f"give a number of programs that does not divide the {tiles.extent} tiles", tiles)
    lanes = [loop for loop in inner if loop.var in block.spatial_vars]
    coordinates = _coordinates(block, [tiles.var, *(loop.var for loop in lanes)])
    left_over = tiles.extent % programs
    stream = _Stream(left_over, steps.extent, ceil_div(left_over * steps.extent, programs))

    pieces = _add_pieces(nest, block, stream)
    gathered = _sum_of_pieces(nest, block.compute, pieces.output, stream, coordinates)
    whole = _sum_of_whole_tiles(nest, block.compute, stream, coordinates[0])

    def in_each_tile(
        compute: Compute, reducing: Sequence[Loop]
    ) -> tuple[list[Loop], dict[Var, Index], tuple[Guard, ...]]:
        loops, renamed = clone_loops(nest, lanes)
        bindings = {axis: block.bindings[axis].substitute(renamed) for axis in compute.axes}
        bindings |= {axis: loop.var.index for axis, loop in zip(compute.reduce_axes, reducing)}
        return [*reducing, *loops], bindings, cloned_guards(block, [steps, *inner], renamed)

    multiplying = replace(
        block, compute=whole, scope=None, alignment=(), busy=Busy(tiles.extent - left_over, steps.extent)
    )
    parent, slot = place_of(block)
    del parent.children[slot]
    attach(parent, slot, multiplying)

    (contribution,) = gathered.reduce_axes
    loops, bindings, guards = in_each_tile(gathered, [nest.new_loop(contribution.name, contribution.extent)])
    attach(tiles, 0, chain(loops, [Block(gathered, bindings, guards, busy=Busy(left_over, contribution.extent))]))

    block.compute = Compute(block.name, block.output, whole.axes, gathered.store + whole.store)
    loops, block.bindings, block.guards = in_each_tile(block.compute, [])
    block.annotations, block.intrinsic, block.factored = {}, None, None
    attach(tiles, len(tiles.children), chain(loops, [block]))
    return [pieces, multiplying]


def _loops_of_a_tiled_sum(nest: Nest, block: Block) -> list[Loop]:
    if not nest.target.backend.has_grid:
        raise Refusal(f"{nest.target.kind} has no waves of programs; leave this step out", block)
    require_whole(block)
    loops = loops_around(block)
    if block.compute.reducer != "add":
        raise Refusal(f"{block} is no sum; choose one", block)
    if len(loops) < 2 or loops[0].var not in block.spatial_vars or loops[1].var not in block.reduce_vars:
        raise Refusal(f"first fuse the tiles of {block} into its outermost loop, and put its steps next", block)
    if len(blocks_under(loops[0])) > 1 or block.launched_with:
        raise Refusal(f"{block} shares its kernel or its launch; do this before fusing or joining", block)
    return loops


def _coordinates(block: Block, variables: Sequence[Var]) -> list[Index]:
    """An element's tile and its place in that, which are the values of these variables, from its axes."""
    compute, store = block.compute, block.compute.store
    dims: list[tuple[Index, Index]] = []  # each over the loops and over the axes
    over_loops = over_axes = ZERO
    for axis in sorted(compute.axes, key=lambda axis: -(store.offset.stride(axis) or 0)):
        over_loops, over_axes = over_loops * axis.extent + block.bindings[axis], over_axes * axis.extent + axis.index
        if all(as_digit(atom) for atom, _ in over_loops.terms):  # until then, these axes were fused and split
            dims.append((over_loops, over_axes))
            over_loops = over_axes = ZERO
    padded = Buffer.dense(block.name, tuple(index.hi + 1 for index, _ in dims), block.output.dtype)
    inverse = invert(Load(padded, tuple(index for index, _ in dims)), tuple(index for _, index in dims)) or {}
    coordinates = [inverse.get(var, ZERO) for var in variables]
    if any(var.hi and index.substitute(block.bindings) is not var.index for var, index in zip(variables, coordinates)):
        raise Refusal(f"the elements of {block} do not tell their tiles; split each axis once, and then fuse", block)
    return coordinates


def _add_pieces(nest: Nest, block: Block, stream: _Stream) -> Block:
    """The new kernel. Its block has a partial tile for each turn of each program."""
    tiles, *templates = loops_around(block)
    program, turn = nest.new_loop("program", stream.programs, "parallel"), nest.new_loop("turn", 2)
    copies, renamed = clone_loops(nest, templates)
    tile, start = stream.first_tile_of(program.var.index) + turn.var.index, program.var.index * stream.share
    renamed[tiles.var] = tile
    position = tile * stream.steps + copies[0].var.index
    is_its_step = less_than(start - position, 1) + less_than(position - start, stream.share)
    has_a_step = less_than(tile * stream.steps - start, stream.share) + less_than(tile, stream.tiles)

    bindings = {axis: index.substitute(renamed) for axis, index in block.bindings.items()}
    domain = substitute_guards(block.compute.domain, bindings) + substitute_guards(block.reduce_guards, renamed)
    guards = substitute_guards(block.spatial_guards, renamed)
    lanes = [copy.var for copy, loop in zip(copies, templates) if loop.var in block.spatial_vars]
    reducing = [copy.var for copy, loop in zip(copies, templates) if loop.var in block.reduce_vars]
    unused = dict.fromkeys((copy.var for copy in copies if copy.var not in (*lanes, *reducing)), ZERO)
    axes, name = (program.var, turn.var, *lanes), nest.names.fresh(f"{block.name}_pieces")
    output = Buffer.dense(name, tuple(axis.extent for axis in axes), block.compute.body.dtype)
    body = substitute(block.compute.body, bindings)
    compute = Compute(name, output, axes, body, tuple(reducing), "add", substitute_guards(domain + is_its_step, unused))
    pieces = Block(compute, {axis: axis.index for axis in compute.all_axes}, guards + has_a_step)
    pieces.annotations, pieces.intrinsic = dict(block.annotations), block.intrinsic
    pieces.busy = Busy(stream.programs, stream.share)
    attach(*place_of(tiles), chain([program, turn, *copies], [pieces]))
    return pieces


def _sum_of_pieces(
    nest: Nest, compute: Compute, pieces: Buffer, stream: _Stream, coordinates: Sequence[Index]
) -> Compute:
    """It is 0 in the tiles that were not shared out."""
    tile, *lanes = coordinates
    contribution = Var(nest.names.fresh("piece"), ceil_div(stream.steps - 1, stream.share) + 1)
    program = stream.first_program_of(tile) + contribution.index
    piece = Load(pieces, (program, tile - stream.first_tile_of(program), *lanes))
    # Left unsimplified until the loops' variables are put in, when they no longer depend on the lanes.
    domain = Guard(tile, stream.tiles), Guard(program * stream.share - tile * stream.steps, stream.steps)
    output = _like_the_accumulator(nest, compute, "streamed")
    return Compute(output.name, output, compute.axes, piece, (contribution,), "add", domain)


def _sum_of_whole_tiles(nest: Nest, compute: Compute, stream: _Stream, tile: Index) -> Compute:
    """It is 0 in the tiles that were shared out."""
    output = _like_the_accumulator(nest, compute, "whole")
    return replace(
        compute, name=output.name, output=output, domain=(*compute.domain, Guard(tile * -1, 1 - stream.tiles))
    )


def _like_the_accumulator(nest: Nest, compute: Compute, suffix: str) -> Buffer:
    return Buffer.dense(nest.names.fresh(f"{compute.name}_{suffix}"), compute.output.extents, compute.body.dtype)
