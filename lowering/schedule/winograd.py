"""Winograd's minimal filtering: 2×2 results of a 3×3 window take 16 multiplications, not 36.

Along one dimension, with inputs d0..d3 and taps g0..g2:

    m0 = (d0 - d2) * g0                      m2 = (d1 - d2) * (g1 - g0 - g2) / 2
    m1 = (d1 + d2) * (g0 + g1 + g2) / 2      m3 = (d1 - d3) * -g2
    y0 = m0 + m1 + m2                        y1 = m3 + m1 - m2

Larger tiles would save more, but they round worse, and let an input reach results outside its own windows.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

from torch_autosched.lowering.collector import remembered
from torch_autosched.lowering.ir.contraction import written_factors
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer, Expr, IndexValue, apply, contiguous_strides, free_vars, substitute
from torch_autosched.lowering.ir.index import ZERO, Index, Var, as_index, ceil_div, weighted_sum
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.ir.tree import Block, blocks_under, detach, kernel_of, place_of
from torch_autosched.lowering.names import Names
from torch_autosched.lowering.schedule.instruction import Refusal, primitive
from torch_autosched.lowering.schedule.placement import require_whole

_TAPS, _RESULTS, _POINTS = 3, 2, 4  # along one dimension

Window = tuple[Var, Var]  # an axis of the result, and the reducing axis that slides along it
Line = Callable[[Index], Expr]


@primitive(inputs={"block": Block})
def winograd(nest: Nest, block: Block) -> list[Block]:
    """Compute a sum over 3×3 windows, a step apart, as 16 products of transformed 4×4 tiles.

    Returns the blocks of the transformed filter, the transformed tiles and their products. `block` gets new
    loops, and puts the results together. An infinity among the inputs may become a NaN among the results.
    """
    require_whole(block)
    if blocks_under(kernel_of(block)) != [block]:
        raise Refusal(f"{block} shares its kernel; transform it before placing it", block)
    if not sliding_windows(block.compute):
        raise Refusal(f"{block} must sum products over 3×3 windows that are one step apart, at fixed sizes", block)
    names = tuple(nest.names.fresh(f"{block.name}_{part}") for part in ("filter", "tiles", "products"))
    *stages, block.compute = _transformed(block.compute, names)
    position = place_of(kernel_of(block))[1]
    detach(block)
    block.guards, block.annotations = (), {}
    nest.add_kernel(position, block)
    return [nest.add_kernel(position + n, stage) for n, stage in enumerate(stages)]


@remembered(1 << 10)
def sliding_windows(compute: Compute) -> tuple[Expr, Expr, tuple[Window, ...]] | None:
    """The image, the filter and the two windows of a computation that `winograd` can take."""
    pair, is_fixed = (
        written_factors(compute.body),
        not any(buffer.run_time for buffer in (compute.output, *compute.reads)),
    )
    if not pair or compute.reducer != "add" or compute.domain or not is_fixed:
        return None
    # A transposed convolution goes through its taps backwards, and the order of a sum's terms does not matter.
    backwards = {tap: _TAPS - 1 - tap.index for tap in compute.reduce_axes if tap.extent == _TAPS}
    mirrored = [substitute(factor, backwards) for factor in pair]
    for image, kernel in (pair, pair[::-1], mirrored, mirrored[::-1]):
        windows = tuple(
            (axis, tap)
            for axis in compute.axes
            if axis.extent > 1 and axis in free_vars(image) - free_vars(kernel)
            for tap in compute.reduce_axes
            if tap.extent == _TAPS and substitute(image, {axis: axis.index + tap.index, tap: ZERO}) is image
        )
        if len(windows) == 2 and len({*windows[0], *windows[1]}) == 4:
            return image, kernel, windows
    return None


def _transformed_input(d: Line, point: Index, dtype: DType) -> Expr:
    is_second = (point + 2) // 3 - point // 2
    return d((point + 2) // 3) + d(point // 3 + 2) * _number(is_second * 2 - 1, dtype)


def _transformed_filter(g: Line, point: Index, dtype: DType) -> Expr:
    g0, g1, g2 = (g(as_index(tap)) for tap in range(_TAPS))
    value, position = -g2, IndexValue(point, DType.int32)
    for n, earlier in reversed(list(enumerate([g0, (g1 + (g0 + g2)) * 0.5, (g1 - (g0 + g2)) * 0.5]))):
        value = apply("where", position < n + 1, earlier, value)
    return value


def _result(m: Line, offset: Index, dtype: DType) -> Expr:
    return m(offset * 3) + (m(as_index(1)) + m(as_index(2)) * _number(1 - offset * 2, dtype))


def _number(index: Index, dtype: DType) -> Expr:
    return IndexValue(index, DType.int32).to(dtype)


@remembered(1 << 10)
def _transformed(compute: Compute, names: tuple[str, ...]) -> tuple[Compute, ...]:
    found, dtype = sliding_windows(compute), compute.body.dtype
    assert found
    units = {axis: ZERO for axis in compute.all_axes if axis.extent == 1}
    image, kernel = (substitute(factor, units) for factor in found[:2])
    (rows, row_tap), (columns, column_tap) = found[2]
    filters = [axis for axis in compute.axes if axis in free_vars(kernel)]
    depth = [axis for axis in compute.reduce_axes if axis not in (row_tap, column_tap, *units)]

    # Tiles are numbered along one axis, whatever image they are from.
    counts = {axis: axis.extent for axis in compute.axes if axis not in (*filters, rows, columns, *units)}
    counts |= {axis: ceil_div(axis.extent, _RESULTS) for axis in (rows, columns)}
    steps = dict(zip(counts, contiguous_strides(tuple(counts.values()))))
    fresh = Names(axis.name for axis in compute.all_axes).fresh
    point, tile = Var(fresh("p"), _POINTS**2), Var(fresh("t"), prod(counts.values()))
    corner = {axis: tile.index // steps[axis] % count for axis, count in counts.items()}
    own_tile = weighted_sum(tuple((a.index // _RESULTS if a in (rows, columns) else a.index, steps[a]) for a in counts))

    def twice(transform: Callable[..., Expr], at: Sequence[Index], element: Callable[[Index, Index], Expr]) -> Expr:
        return transform(lambda i: transform(lambda j: element(i, j), at[1], dtype), at[0], dtype)

    def pixel(i: Index, j: Index) -> Expr:
        shifted = {rows: corner[rows] * _RESULTS + i, columns: corner[columns] * _RESULTS + j}
        return substitute(image, corner | shifted | {row_tap: ZERO, column_tap: ZERO})

    def stage(name: str, axes: Sequence[Var], body: Expr) -> Compute:
        return Compute(name, Buffer.dense(name, [axis.extent for axis in axes], dtype), tuple(axes), body)

    points = point.index // _POINTS, point.index % _POINTS
    taps = twice(_transformed_filter, points, lambda i, j: substitute(kernel, {row_tap: i, column_tap: j}))
    weights = stage(names[0], [point, *filters, *depth], taps)
    shared = [axis for axis in filters if axis in free_vars(image)]
    tiles = stage(names[1], [point, *shared, tile, *depth], twice(_transformed_input, points, pixel))
    products = stage(names[2], [point, tile, *filters], tiles.store * weights.store)
    products = replace(products, reduce_axes=tuple(depth), reducer="add")

    def product(i: Index, j: Index) -> Expr:
        return products.store.substitute({point: i * _POINTS + j, tile: own_tile})

    results = twice(_result, [rows.index % _RESULTS, columns.index % _RESULTS], product)
    return weights, tiles, products, Compute(compute.name, compute.output, compute.axes, results)
