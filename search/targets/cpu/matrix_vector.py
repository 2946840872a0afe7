"""A large matrix times a vector on the CPU, which waits for memory.

A core fetches ahead within each page that it reads, and only so far. So it gets more from memory when it reads several
distant rows at once: a thread cuts its block of rows into streams, and takes one row of each at a time.
"""

from __future__ import annotations

from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.ir.contraction import is_product
from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.rows import row_count, rows_outermost, runs_along_memory
from torch_autosched.search.rules.steps import attach_epilogue, choose, loops_below, merge_trailing
from torch_autosched.search.rules.traits import largest_load
from torch_autosched.search.targets.cpu.twins import with_twin

FEWEST_ELEMENTS = 1 << 17  # a smaller matrix is likely to be in a cache
_STREAMS = (4, 6, 8, 12)
_USUAL_STREAMS = 8
_MOST_BLOCK_ROWS = 4096  # whose results wait for the epilogue


def in_streams(sch: Schedule, block: BlockRV) -> list[Schedule]:
    """No schedule unless the block is such a product."""
    cpu = cpu_of(sch.state.target)
    if sch.state.program.sizes or not _is_a_matrix_times_a_vector(sch.get(block).compute, cpu.threads, cpu.lanes):
        return []
    sch = sch.copy()
    block, twin = with_twin(sch, block)
    rows = row_count(sch.get(block).compute)
    spatial, _ = rows_outermost(sch, block)
    parts = cpu.threads * ceil_div(rows, cpu.threads * _MOST_BLOCK_ROWS)
    blocks, _ = sch.split(sch.fuse(*spatial) if spatial[1:] else spatial[0], [parts, None])
    sch.parallel(blocks)
    if twin:
        sch.compute_with(twin, blocks)
    for epilogue in attach_epilogue(sch, block, blocks):
        sch.vectorize(merge_trailing(sch, epilogue, loops_below(sch, epilogue, blocks))[1])
    count = choose(sch, _STREAMS, _USUAL_STREAMS)
    for product in filter(None, (block, twin)):
        its_rows, *_, along = loops = loops_below(sch, product, blocks)
        streams, steps = sch.split(its_rows, [count, None])
        along, lanes = sch.split(along, [None, cpu.lanes])
        sch.reorder(steps, *loops[1:-1], along, streams, lanes)
        sch.unroll(streams)
        sch.vectorize(lanes)
    return [sch]


def _is_a_matrix_times_a_vector(compute: Compute, threads: int, lanes: int) -> bool:
    if not is_product(compute) or compute.points < FEWEST_ELEMENTS or not runs_along_memory(compute):
        return False
    rows, terms = ([axis for axis in axes if axis.extent > 1] for axes in (compute.axes, compute.reduce_axes))
    if len(rows) != 1 or len(terms) != 1 or terms[0] is not compute.reduce_axes[-1]:
        return False
    is_a_matrix = largest_load(compute).vars >= {*rows, *terms}
    return is_a_matrix and rows[0].extent >= threads * max(_STREAMS) and terms[0].extent >= 2 * lanes
