"""Primitives that reshape loops. They change loops, bindings and guards, and never an expression."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod

from torch_autosched.lowering.ir.expr import contiguous_strides
from torch_autosched.lowering.ir.index import ceil_div, less_than, weighted_sum
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import (
    Block,
    Loop,
    LoopKind,
    attach,
    blocks_under,
    chain,
    kernel_of,
    loops_around,
    place_of,
    stem,
)
from torch_autosched.lowering.schedule.instruction import Refusal, primitive

GRID_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
_MOST_PADDING, _MOST_LOOPS = 1 << 20, 128
_MOST_TOTAL_PADDING, _ALWAYS_ALLOWED_ITERATIONS = 1 << 14, 1 << 26


@primitive(inputs={"loop": Loop, "factors": list[int | None]})
def split(nest: Nest, loop: Loop, factors: Sequence[int | None]) -> list[Loop]:
    """Split `loop` into nested loops of these extents. One may be None, to cover what is left.

    for i in range(10): ...   ->   for i_1 in range(3):
                                       for i_2 in range(4):
                                           if i_1 * 4 + i_2 < 10: ...
    """
    _require_plain(loop)
    given = [factor for factor in factors if factor is not None]
    if not factors or len(factors) - len(given) > 1 or any(factor < 1 for factor in given):
        raise Refusal(f"give positive factors and at most one None, not {factors}", loop)
    extents = [ceil_div(loop.extent, prod(given)) if factor is None else factor for factor in factors]
    if prod(extents) < loop.extent:
        raise Refusal(f"{factors} cover only {prod(extents)} of {loop.extent}; make one factor None", loop)
    if prod(extents) > _MOST_PADDING * loop.extent or len(extents) + len(loops_around(loop)) > _MOST_LOOPS:
        raise Refusal(
            f"a split may cover at most {_MOST_PADDING:,} times its loop, and nest at most {_MOST_LOOPS} deep", loop
        )

    if prod(extents) > loop.extent:
        for block in blocks_under(loop):
            _limit_padding(nest, block, prod(extents) / loop.extent)
            if not block.uses(loop.var) and not block.on_demand:  # nothing would guard it in the added iterations
                raise Refusal(
                    f"{block} does not depend on {loop}; split it before placing blocks under it", loop, block
                )

    parts = [nest.new_loop(loop.name, extent, loop.kind) for extent in extents]
    weights = contiguous_strides(tuple(extents))
    index = weighted_sum(tuple((part.var.index, weight) for part, weight in zip(parts, weights)))
    for block in blocks_under(loop):
        if block.uses(loop.var):
            block.substitute({loop.var: index})
            block.guards = tuple(dict.fromkeys(block.guards + less_than(index, loop.extent)))
    _replace([loop], parts)
    return parts


def _limit_padding(nest: Nest, block: Block, growth: float) -> None:
    """Splits multiply, so a few that are each allowed could make a small kernel run for days."""
    iterations = growth * prod(loop.extent for loop in loops_around(block))
    most = max(_ALWAYS_ALLOWED_ITERATIONS, _MOST_TOTAL_PADDING * max(c.points for c in nest.program.computes))
    if iterations > most:
        raise Refusal(f"the splits together would run {block} more than {most:,} times; give smaller factors", block)


@primitive(inputs={"loops": list[Loop]})
def fuse(nest: Nest, *loops: Loop) -> Loop:
    """Merge directly nested loops, given outermost first, into one.

    for i in range(3):        ->   for ij in range(12): ... ij // 4 ... ij % 4 ...
        for j in range(4): ...
    """
    if not loops:
        raise Refusal("give at least one loop")
    for outer, inner in pairwise(loops):
        if outer.children != [inner]:
            raise Refusal(f"{inner} must be the only child of {outer}; reorder them, or fuse earlier", outer, inner)
        if outer.kind != inner.kind:
            raise Refusal(f"{outer} is {outer.kind} and {inner} is {inner.kind}; fuse before marking", outer, inner)
    for loop in loops:
        _require_plain(loop)
    blocks = blocks_under(loops[-1])
    for block in blocks:
        if len({loop.var in block.reduce_vars for loop in loops}) > 1:
            raise Refusal(f"only some of these loops reduce {block}; fuse each sort separately", *loops)

    extents = tuple(loop.extent for loop in loops)
    stems = [stem(loop.name) for loop in loops if loop.extent > 1] or [loops[0].name]
    fused = nest.new_loop("".join(dict.fromkeys(stems)), prod(extents), loops[0].kind)
    weights = contiguous_strides(extents)
    values = {loop.var: fused.var.index // weight % loop.extent for loop, weight in zip(loops, weights)}
    if fused.extent == 1:  # keep the variable in the bindings, which tell what the loop is for
        values = dict.fromkeys(values, fused.var.index)
    for block in blocks:
        block.substitute(values)
    _replace(loops, [fused])
    return fused


@primitive(inputs={"ordered_loops": list[Loop]})
def reorder(nest: Nest, *ordered_loops: Loop) -> None:
    """Put these loops of one perfect nest in this order. Loops between them stay where they are."""
    if not ordered_loops or len(set(ordered_loops)) < len(ordered_loops):
        raise Refusal("give at least one loop, and each only once", *ordered_loops)
    path = max(([*loops_around(loop), loop] for loop in ordered_loops), key=len)
    if not set(ordered_loops) <= set(path):
        raise Refusal("the loops are not nested in one another; take them from one get_loops", *ordered_loops)
    old = path[min(map(path.index, ordered_loops)) :]
    for loop in old[:-1]:
        if len(loop.children) > 1:
            raise Refusal(f"{loop} holds several statements; reorder before placing blocks under it", loop)
    incoming = iter(ordered_loops)
    _replace(old, [next(incoming) if loop in ordered_loops else loop for loop in old])


@primitive(inputs={"block": Block})
def add_unit_loop(nest: Nest, block: Block) -> Loop:
    """Put the kernel of `block` under a loop of one iteration, so that other blocks can be placed in that kernel."""
    kernel, loop = kernel_of(block), nest.new_loop("u", 1)
    root, position = place_of(kernel)
    del root.children[position]
    attach(root, position, chain([loop], [kernel]))
    return loop


@primitive(inputs={"loop": Loop})
def parallel(nest: Nest, loop: Loop) -> None:
    """Run the iterations on threads, or in Triton as programs of the grid."""
    _require_spatial(loop)
    _mark(loop, "parallel")


@primitive(inputs={"loop": Loop})
def bind(nest: Nest, loop: Loop, thread_axis: str) -> None:
    """Make `loop` one axis of a Triton grid: "blockIdx.x", "blockIdx.y" or "blockIdx.z"."""
    if not nest.target.backend.has_grid:
        raise Refusal(f"{nest.target.kind} has no grid; use parallel", loop)
    if str(thread_axis).startswith(("threadIdx", "vthread")):
        raise Refusal("Triton assigns threads itself; vectorize the loop and annotate num_warps", loop)
    if thread_axis not in GRID_AXES:
        raise Refusal(f"use one of {', '.join(GRID_AXES)}, not {thread_axis!r}", loop)
    _require_spatial(loop)
    _mark(loop, "parallel")
    loop.grid_axis = GRID_AXES.index(thread_axis)


@primitive(inputs={"loop": Loop})
def vectorize(nest: Nest, loop: Loop) -> None:
    """Run the iterations in lockstep: as SIMD lanes, or in Triton as one dimension of a tile."""
    for block in blocks_under(loop):
        if block.role == "running" and not block.uses(loop.var):
            raise Refusal(f"{block} needs the iterations of {loop} in order; vectorize the loops inside it", loop)
    _mark(loop, "vector")


@primitive(inputs={"loop": Loop})
def unroll(nest: Nest, loop: Loop) -> None:
    """Repeat the body at compile time. On the CPU, an unrolled reduction's sums stay in registers."""
    _mark(loop, "unrolled")


def _mark(loop: Loop, kind: LoopKind) -> None:
    loop.kind, loop.grid_axis = kind, None


def _require_spatial(loop: Loop) -> None:
    for block in blocks_under(loop):
        if loop.var in block.reduce_vars:
            raise Refusal(f"{loop} reduces {block}, so its iterations would race; rfactor it first", loop, block)


def _require_plain(loop: Loop) -> None:
    if loop.annotations or loop.grid_axis is not None:
        raise Refusal(f"{loop} is annotated or bound; reshape loops first, and annotate or bind last", loop)


def _replace(old: Sequence[Loop], new: Sequence[Loop]) -> None:
    (parent, position), body = place_of(old[0]), old[-1].children
    del parent.children[position]
    for loop in old:
        loop.parent = None
    attach(parent, position, chain(new, body))
