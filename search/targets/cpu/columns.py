"""Sums down the columns of a large matrix, as a channels-last norm has them.

A thread takes a band of rows that fits its cache, and makes every pass over that band before it goes on. Whole
columns would be read from memory a few lines at a time, once for each statistic.
"""

from __future__ import annotations

from contextlib import suppress

from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.contraction import is_product
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.columns import (
    add_deviations,
    deviations,
    large_readers,
    rows_as_one_loop,
    sums_beside,
    sums_down_columns,
)
from torch_autosched.search.rules.rows import row_count, row_length
from torch_autosched.search.rules.steps import choose, extent, parallelize, powers_of_two
from torch_autosched.search.rules.unpacking import reads_packed
from torch_autosched.search.targets.cpu.elementwise import tile_elementwise

_LARGE = 1 << 18  # elements; fewer stay in the cache from pass to pass anyway
_BAND = 1 << 15  # elements
_FEWEST_ROWS = 32  # of a band. With fewer, the bands' totals would be a notable share of the bytes.
_VECTORS = 4
_SHARES = 4  # for each thread. Within one, the next band is fetched while this one is summed.


def in_bands(sch: Schedule, block: BlockRV) -> list[Schedule]:
    """None unless a second pass would gain from it."""
    node, compute = sch.get(block), sch.get(block).compute
    if not sums_down_columns(compute) or compute.points < _LARGE or row_length(compute) < 4 * _FEWEST_ROWS:
        return []
    if reads_packed(compute) and is_product(compute):  # weights lie in strips, which bands would cut across
        return []
    if sums_beside(sch.state, node) or deviations(sch.state, compute):
        with suppress(ScheduleError):
            return [_build(sch.copy(), block)]
    return []


def _build(sch: Schedule, block: BlockRV) -> Schedule:
    compute, lanes = sch.get(block).compute, cpu_of(sch.state.target).lanes
    others = sums_beside(sch.state, sch.get(block))
    most = row_length(compute) // 4
    height = choose(sch, powers_of_two(_FEWEST_ROWS // 2, 1024, most), max(_FEWEST_ROWS, _BAND // row_count(compute)))
    width = choose(sch, [min(row_count(compute), lanes * count) for count in (2, 4, 8)], _VECTORS * lanes)
    partial, band = _partial_sums(sch, block, height, width)
    for other in others:
        sch.merge(_partial_sums(sch, sch.get_block(other.name), height, width)[1], band)
    add_deviations(sch, partial, compute, band)
    share, band = sch.split(band, [min(extent(sch, band), _SHARES * cpu_of(sch.state.target).threads), None])
    parallelize(sch, [share])
    sch.annotate(band, "prefetch", choose(sch, [0, 1], 1))
    _tile_readers(sch, [compute, *(other.compute for other in others)], compute.points)
    return sch


def _partial_sums(sch: Schedule, block: BlockRV, height: object, width: object) -> tuple[BlockRV, LoopRV]:
    """Their block, and its loop over bands."""
    spatial, rows = rows_as_one_loop(sch, block)
    band, row = sch.split(rows, [None, height])
    partial = sch.rfactor(band, 0)
    tiles, lanes = sch.split(spatial[-1], [None, width])
    sch.reorder(band, *spatial[:-1], tiles, row, lanes)
    sch.vectorize(lanes)
    return partial, band


def _tile_readers(sch: Schedule, sums: list[Compute], points: int) -> None:
    for total in sums:
        for reader in large_readers(sch, total.name, points):
            tile_elementwise(sch, reader, is_threaded=True, is_searched=False)
