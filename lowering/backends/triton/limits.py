"""What Triton can run: the grid, the launch options, and which values can stay in registers."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.backends.triton.specialising import check_specialised
from torch_autosched.lowering.codegen.plan import For, KernelPlan, Statement, Step
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.approximation import may_approximate
from torch_autosched.lowering.ir.expr import nodes
from torch_autosched.lowering.ir.index import Var, less_than, next_power_of_two
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Loop, walk

MAX_TILE_ELEMENTS = 1 << 20
MAX_GRID = ((1 << 31) - 1, 65_535, 65_535)
MAX_UNROLL = 256


def pad_tiles(statement: Statement) -> None:
    """Round each tile dimension up to a power of two, and guard the added lanes."""
    padded = {var: Var(var.name, next_power_of_two(var.extent)) for var in statement.tile}
    statement.substitute({var: new.index for var, new in padded.items() if new is not var})
    statement.reduce_vars = frozenset(padded.get(var, var) for var in statement.reduce_vars)
    statement.tile = tuple(padded.values())
    for var, new in padded.items():
        statement.restrict(new, less_than(new.index, var.extent))
    require_tensor(statement, [var for var in statement.tile if var not in statement.reduce_vars])
    if prod(loop.var.extent for loop in statement.loops if loop.kind == "unrolled") > MAX_UNROLL:
        raise LoweringError(f"{statement.block} is unrolled more than {MAX_UNROLL} times; split the loops first")


def require_tensor(statement: Statement, dims: Sequence[Var]) -> None:
    if prod(var.extent for var in dims) > MAX_TILE_ELEMENTS:
        raise LoweringError(f"the tile of {statement.block} exceeds {MAX_TILE_ELEMENTS} elements; split it")


def split_grid(kernel: KernelPlan) -> tuple[list[list[For]], list[Step]]:
    """The loops on each of the three grid axes, and the body of one program."""
    loops: list[For] = []
    body = kernel.body
    while len(body) == 1 and isinstance(body[0], For) and body[0].kind == "parallel":
        loops.append(body[0])
        body = body[0].body
    for loop in (loop for statement in kernel.statements for loop in statement.loops):
        if loop.kind == "parallel" and loop not in loops:
            raise LoweringError(f"parallel loop {loop.var.name} must be outermost in its kernel; reorder it")

    axes = [[loop for loop in loops if loop.grid_axis == axis] for axis in range(3)]
    if any(len(bound) > 1 for bound in axes):
        raise LoweringError("two loops are bound to one grid axis; fuse them first")
    if unbound := [loop for loop in loops if loop.grid_axis is None]:
        if all(axes):
            raise LoweringError(f"no grid axis is left for parallel loop {unbound[0].var.name}; fuse loops first")
        axes[axes.index([])] = unbound
    for name, on_axis, limit in zip("xyz", axes, MAX_GRID):
        if prod(loop.var.extent for loop in on_axis) > limit:
            raise LoweringError(f"grid axis {name} holds at most {limit} programs; put the long loop on x")
    return axes, body


def check_annotations(nest: Nest) -> None:
    for loop in (node for node in walk(nest.root) if isinstance(node, Loop) and node.kind != "serial"):
        for key in loop.annotations.keys() & {"peel", "flatten", "warp_specialize"}:
            raise LoweringError(f"{key} is for a serial loop, and {loop} is {loop.kind}")
    for loop in (
        node for node in walk(nest.root) if isinstance(node, Loop) and node.annotations.get("warp_specialize")
    ):
        check_specialised(nest.target, loop)
    if any(block.annotations.get("fast_math") for block in nest.blocks) and not may_approximate(nest.program):
        raise LoweringError("fast_math is for results that are rounded to a half type anyway; unannotate it")


def launch_option(kernels: Sequence[KernelPlan], key: str, default: int) -> int:
    """An annotation for a whole launch. On a serial loop, `num_stages` concerns that loop alone."""
    values = {
        node.annotations[key]
        for kernel in kernels
        for node in walk(kernel.source)
        if key in node.annotations
        and not (key == "num_stages" and isinstance(node, Loop) and node.kind == "serial" and node.extent > 1)
    }
    if len(values) > 1:
        raise LoweringError(f"one kernel is annotated with {key} = {sorted(values)}; unannotate all but one")
    return values.pop() if values else default


def outer_loops(statement: Statement) -> Sequence[For]:
    """The loops outside the statement's reduction: where its result exists as one tile."""
    reducing = [loop.var in statement.reduce_vars for loop in statement.loops]
    depth = reducing.index(True) if any(reducing) else len(reducing)
    if not all(reducing[depth:]):
        inside = statement.loops[reducing.index(False, depth)]
        raise LoweringError(
            f"the accumulator of {statement.block} must be one tile, but loop {inside.var.name} runs inside "
            "its reduction; vectorize that loop or reorder it outwards"
        )
    return statement.loops[:depth]


def check_types(nest: Nest) -> None:
    gpu, computes = gpu_of(nest.target), nest.program.computes
    values = (value for compute in computes for value in (compute.store, *nodes(compute.body)))
    if not gpu.has_float8 and any(value.dtype.is_float8 for value in values):
        raise LoweringError(f"{gpu.arch} has no instructions for PyTorch's float8 types")
