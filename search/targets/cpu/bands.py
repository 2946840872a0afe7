"""A chain of layers on the CPU: a thread takes a band of rows through all of them, which then stays in its cache.

Windows need a few rows beyond the band, which both neighbours compute. Each layer has its own register tile.
"""

from __future__ import annotations

from contextlib import suppress
from enum import Enum, auto
from math import prod

from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.backends.cpu.panels import MAX_PANEL_BYTES
from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.ir.index import Var, ceil_div
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.layers import Layer, as_layers, layer_reductions
from torch_autosched.search.rules.steps import choose, extent, loops_below, loops_by_axis, parallelize, put_in_order
from torch_autosched.search.rules.traits import by_stride, is_frozen, largest_load
from torch_autosched.search.targets.cpu.elementwise import tile_elementwise
from torch_autosched.search.targets.cpu.register_tiles import register_tile

_USUAL_BYTES = MAX_PANEL_BYTES // 3  # of a band's panels, as the weights need room in the cache too
_BANDS_PER_THREAD = (1, 2, 3, 4, 6, 7, 8, 14, 16, 28, 32, 64, 128, 256)
_LONGEST_UNROLLED = 7


class _Form(Enum):
    STRIPS = auto()  # a band has only some of the channels, which windows never mix
    ROWS_OUTER = auto()
    LANES_OUTER = auto()  # a product keeps one strip of its weights in the cache for the whole band


class TakeBandsThrough:
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        if (reductions := layer_reductions(sch.state))[:1] != [sch.get(block)]:
            return [sch]
        mixes_channels, spaces = any(as_contraction(later.compute) for later in reductions[1:]), []
        for form in (form for form in _Form if form is not _Form.STRIPS or not mixes_channels):
            with suppress(ScheduleError):
                start = sch.copy()
                spaces.append(_build(start, as_layers(start, reductions), form))
        return spaces or [sch]


def _build(sch: Schedule, layers: list[Layer], form: _Form) -> Schedule:
    *earlier, last = layers
    result, loop_of = sch.get(last.tail).compute, loops_by_axis(sch, last.tail)
    axes = by_stride(result.axes, result.store)
    if (rank := sum(axis.extent > 1 for axis in axes)) < 2:
        raise ScheduleError("its result has no rows")
    put_in_order(sch, last.tail, loops := [loop_of[axis] for axis in axes])
    # An image is cut into bands of whole lines, and a matrix into bands of rows.
    place = len(axes) - min(rank, 3)
    grid, inside, strip = loops[:place], loops[place + 1 :], None
    if form is _Form.STRIPS:
        widths, _, width, _ = register_tile(sch, layers[0].reduction, axes[-1].extent, axes[-2].extent)
        strips, inside[-1] = sch.split(inside[-1], [None, strip := choose(sch, widths, width)])
        grid.append(strips)
    parts = prod(extent(sch, loop) for loop in grid)
    band, rows = sch.split(loops[place], [None, _band_height(sch, earlier, parts, axes[place].extent)])
    sch.reorder(*grid, band, rows, *inside)
    _tile(sch, last, band, form, strip)
    for layer in reversed(earlier):
        sch.compute_at(layer.tail, band, as_box=True)
        _tile(sch, layer, band, form, strip)
    parallelize(sch, [*grid, band])
    return sch


def _band_height(sch: Schedule, held: list[Layer], parts: int, rows: int) -> object:
    """The tallest that stays in the cache and keeps all threads busy. Other loops cut the work into so many `parts`."""
    whole = sum(buffer.span * buffer.dtype.bytes for buffer in (sch.get(layer.tail).output for layer in held))
    row_bytes, threads = whole / parts / rows, cpu_of(sch.state.target).threads
    heights = sorted({max(2, ceil_div(rows, count)) for count in (1, *(n * threads for n in _BANDS_PER_THREAD))})
    heights = [height for height in heights if height == heights[0] or height * row_bytes < 0.75 * MAX_PANEL_BYTES]
    fitting = [height for height in heights if height * row_bytes <= _USUAL_BYTES] or heights[:1]

    def busiest_threads_rows(height: int) -> int:
        return ceil_div(parts * ceil_div(rows, height), threads) * (height + 1)

    return choose(sch, heights, min(fitting, key=busiest_threads_rows))


def _tile(sch: Schedule, layer: Layer, band: LoopRV, form: _Form, strip: object) -> None:
    """The tail is cut into tiles, and the reduction is computed for one of those at a time."""
    tail, compute = sch.get(layer.tail), sch.get(layer.reduction).compute
    own = [loop for loop in loops_below(sch, layer.tail, band) if extent(sch, loop) > 1]
    own.sort(key=lambda loop: -(tail.store.offset.stride(sch.get(loop).var) or 0))
    if len(own) < 2:
        raise ScheduleError(f"{tail} has no rows")
    *outer, across, along = own
    put_in_order(sch, layer.tail, own)
    widths, heights, width, height = _register_tile(sch, layer.reduction, extent(sch, along), extent(sch, across))
    is_product = as_contraction(compute) is not None
    lane_count = (strip if is_product else widths[0]) if strip else choose(sch, widths, width)
    _pack_weights(sch, layer.reduction, lane_count)
    lane_tiles, lanes = sch.split(along, [None, lane_count])
    row_tiles, rows = sch.split(across, [None, choose(sch, heights, height)])
    lanes_outer = is_product and form is _Form.LANES_OUTER
    tiles = [lane_tiles, *outer, row_tiles] if lanes_outer else [*outer, row_tiles, lane_tiles]
    sch.reorder(*tiles, rows, lanes)
    sch.vectorize(lanes)
    sch.compute_at(layer.reduction, tiles[-1])

    node, loops = sch.get(layer.reduction), loops_below(sch, layer.reduction, tiles[-1])
    source = largest_load(compute).substitute(node.bindings)
    terms = [loop for loop in loops if sch.get(loop).var in node.reduce_vars]
    results = sorted((loop for loop in loops if loop not in terms), key=lambda loop: sch.get(loop).kind == "vector")
    is_a_tile = [sch.get(loop).kind for loop in results] == ["serial", "vector"]
    if not is_a_tile or (node.store if is_product else source).offset.stride(sch.get(results[1]).var) != 1:
        raise ScheduleError(f"a tile of {tail} is no tile of {node}")
    terms.sort(key=lambda loop: (extent(sch, loop) > 1, -(source.offset.stride(sch.get(loop).var) or 0)))
    sch.reorder(*terms, *results)
    sch.unroll(results[0])
    if is_product:
        sch.annotate(terms[-1], "unroll_factor", choose(sch, [1, 2], 2 if extent(sch, terms[-1]) > 8 else 1))
    elif extent(sch, terms[-1]) <= _LONGEST_UNROLLED:
        sch.unroll(terms[-1])


def _register_tile(sch: Schedule, block: BlockRV, length: int, height: int) -> tuple[list[int], list[int], int, int]:
    widths, heights, width, rows = register_tile(sch, block, length, height)
    if as_contraction(sch.get(block).compute):
        return widths, heights, width, rows
    # Windows share their loads only along a row.
    rows = min(heights, key=lambda rows: ceil_div(height, rows) * (rows + 2) * (1 + (rows > 8)))
    return widths[:2], heights, widths[0], rows


def _pack_weights(sch: Schedule, block: BlockRV, width: object) -> None:
    """In strips as wide as the register tile, in the order in which they are read."""
    nest, node = sch.state, sch.get(block)
    compute = node.compute
    along = by_stride(compute.axes, compute.store)[-1]
    for position, load in enumerate(compute.loads):
        if along not in load.vars or (load is largest_load(compute) and not as_contraction(compute)):
            continue
        producers = [producer for producer in nest.producers(node) if producer.output == load.buffer]
        if load.buffer.name not in nest.program.frozen and not any(is_frozen(nest, one) for one in producers):
            raise ScheduleError(f"{load.buffer.name} would be packed at each call")
        axes = [axis for axis in compute.all_axes if axis in load.vars]
        order = [along, *(axis for axis in _as_read(compute) if axis in axes and axis is not along)]
        copy = sch.cache_read(block, position, "global", [axes.index(axis) for axis in order])
        sch.pack_layout(copy, axes.index(along), width)
        tile_elementwise(sch, copy, is_threaded=False, is_searched=False)


def _as_read(compute: Compute) -> list[Var]:
    return [*compute.axes, *by_stride(compute.reduce_axes, largest_load(compute))]
