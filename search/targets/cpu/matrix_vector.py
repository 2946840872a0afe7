"""A large matrix times a vector on the CPU, which waits for memory.

A core fetches ahead within each page that it reads, and only so far. So it gets more from memory when it reads several
distant rows at once: a thread cuts its block of rows into streams, and takes one row of each at a time.
"""

from __future__ import annotations

from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.ir.contraction import as_contraction, is_product
from torch_autosched.lowering.ir.index import Var, ceil_div
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.rows import row_count, rows_outermost, runs_along_memory
from torch_autosched.search.rules.steps import attach_epilogue, choose, loops_below, merge_trailing
from torch_autosched.search.rules.traits import largest_load
from torch_autosched.search.rules.unpacking import group_length, reads_packed
from torch_autosched.search.targets.cpu.twins import with_twin

FEWEST_ELEMENTS = 1 << 17  # a smaller matrix is likely to be in a cache
_STREAMS = (4, 6, 8, 12)
_USUAL_STREAMS, _STREAMS_OF_BYTES = 8, 4
MOST_VECTORS = 12  # with more, it pays to transpose the matrix or the vectors
_UNROLLED_TERMS = 8  # between two prefetches
_WIDEST_STRIP = 8  # vectors
_MOST_BLOCK_ROWS = 4096  # whose results wait for the epilogue


def in_streams(sch: Schedule, block: BlockRV) -> list[Schedule]:
    """No schedule unless the block is such a product, with one vector or a few."""
    cpu, compute = cpu_of(sch.state.target), sch.get(block).compute
    if sch.state.program.sizes or not (matrix_axis := _axis_of_the_matrix(compute, cpu.threads, cpu.lanes)):
        return []
    sch, vectors = sch.copy(), row_count(compute) // matrix_axis.extent
    block, twin = with_twin(sch, block)
    parts = cpu.threads * ceil_div(row_count(compute), cpu.threads * _MOST_BLOCK_ROWS)
    if vectors > 1:
        *others, rows, _ = sch.get_loops(block)
        blocks, rows = sch.split(rows, [parts, None])
        sch.reorder(blocks, *others, rows)
    else:
        spatial, _ = rows_outermost(sch, block)
        blocks, _ = sch.split(sch.fuse(*spatial) if spatial[1:] else spatial[0], [parts, None])
    sch.parallel(blocks)
    if twin:
        sch.compute_with(twin, blocks)
    for epilogue in attach_epilogue(sch, block, blocks):
        sch.vectorize(merge_trailing(sch, epilogue, loops_below(sch, epilogue, blocks))[1])
    fitting = [count for count in _STREAMS if count * (vectors + 1) < cpu.vector_registers]
    counts = _STREAMS if vectors == 1 else [1, 2, *fitting]
    count = choose(sch, counts, _STREAMS_OF_BYTES if reads_packed(compute) else _USUAL_STREAMS)
    for product in filter(None, (block, twin)):
        *middle, along = loops_below(sch, product, blocks)
        streams, steps = sch.split(middle.pop(-1 if vectors > 1 else 0), [count, None])
        along, lanes = sch.split(along, [None, cpu.lanes])
        outer, unrolled = ([], [streams, *middle]) if vectors > 1 else (middle, [streams])
        sch.reorder(steps, *outer, along, *unrolled, lanes)
        for loop in unrolled:
            sch.unroll(loop)
        sch.vectorize(lanes)
    return [sch]


def _axis_of_the_matrix(compute: Compute, threads: int, lanes: int) -> Var | None:
    """That of its rows, if it is such a product."""
    if not is_product(compute) or compute.points < FEWEST_ELEMENTS or not runs_along_memory(compute):
        return None
    results, terms = ([axis for axis in axes if axis.extent > 1] for axes in (compute.axes, compute.reduce_axes))
    if not results or len(terms) != 1 or terms[0] is not compute.reduce_axes[-1]:
        return None
    *vectors, rows = results
    if vectors and (
        len(compute.axes) != 2
        or len(compute.reduce_axes) != 1
        or vectors[0].extent > MOST_VECTORS
        or not as_contraction(compute)
    ):
        return None
    is_a_matrix = largest_load(compute).vars >= {rows, *terms}
    return rows if is_a_matrix and rows.extent >= threads * max(_STREAMS) and terms[0].extent >= 2 * lanes else None


def strip_by_strip(sch: Schedule, block: BlockRV) -> list[Schedule]:
    """No schedule unless it is one row times 4-bit weights that lie in strips of columns, with scales for groups."""
    compute, cpu = sch.get(block).compute, cpu_of(sch.state.target)
    is_a_matmul = is_product(compute) and (len(compute.axes), len(compute.reduce_axes)) == (2, 1)
    if not is_a_matmul or compute.axes[0].extent > 1 or runs_along_memory(compute):
        return []
    strip, group = (group_length(compute, axis) for axis in compute.all_axes[1:])
    if not (strip and group and reads_packed(compute)) or group % _UNROLLED_TERMS or strip > _WIDEST_STRIP * cpu.lanes:
        return []
    sch = sch.copy()
    block, twin = with_twin(sch, block)
    row, columns, terms = sch.get_loops(block)
    strips, lanes = sch.split(columns, [None, strip])
    threads, strips = sch.split(strips, [cpu.threads, None])
    # Within a group, its scale stays loaded.
    groups, steps, unrolled = sch.split(terms, [None, group // _UNROLLED_TERMS, _UNROLLED_TERMS])
    sch.reorder(threads, strips, row, groups, steps, unrolled, lanes)
    sch.parallel(threads)
    sch.vectorize(lanes)
    if twin:
        sch.compute_with(twin, strips)
    for product in filter(None, (block, twin)):
        sch.unroll(sch.get_loops(product)[-2])
    attach_epilogue(sch, block, strips)
    sch.annotate(strips, "prefetch", choose(sch, [0, 1], 1))  # the groups' scales lie far apart
    return [sch]
