"""Reductions along a tile's dimensions: as a `tl.dot`, or else as a fold."""

from __future__ import annotations

from torch_autosched.lowering.backends.triton.intrinsics import DOTS
from torch_autosched.lowering.backends.triton.limits import outer_loops, require_tensor
from torch_autosched.lowering.backends.triton.tiles import Tile, TileWriter, literal, operation, shape_of, type_name
from torch_autosched.lowering.codegen.plan import Statement, statements_in
from torch_autosched.lowering.codegen.sums import Blocks, blocks_for, longest_chain
from torch_autosched.lowering.codegen.writer import bare
from torch_autosched.lowering.ir.contraction import narrowest, written_factors
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Const, Expr, Load
from torch_autosched.lowering.ir.index import Var, variables
from torch_autosched.lowering.ir.intrinsic import Intrinsic
from torch_autosched.lowering.ir.program import identity

# A dot's total would take as many registers again. cuBLAS too adds all of such a depth in a row.
_LONGEST_DOT, _LONGEST_HALF_DOT = 1 << 14, 1 << 16
_MOST_IMPRECISE_TERMS = 128  # of float8, that tensor cores add up before float32 arithmetic takes over
COMBINERS = {
    f"{name}_or_nan": f"@triton.jit\ndef {name}_or_nan(a, b):\n    return {operation(name, DType.float32, 'a', 'b')}\n"
    for name in ("max", "min")
}


def result_dims(statement: Statement) -> tuple[Var, ...]:
    return tuple(var for var in statement.tile if var in statement.store.vars)


def neutral(statement: Statement) -> str:
    assert statement.reducer
    constant = identity(statement.reducer, statement.value.dtype)
    assert isinstance(constant, Const)
    return literal(constant)


def sums_products_into_a_matrix(statement: Statement) -> bool:
    """Such a sum has no registers to spare, dot or not: it keeps one accumulator for each result, and no more."""
    depth = [var for var in statement.tile if var in statement.reduce_vars]
    is_product = statement.reducer == "add" and written_factors(statement.value) is not None
    is_plain = is_product and statement.value.dtype is DType.float32
    return (is_plain or bool(statement.block.intrinsic)) and len(result_dims(statement)) == 2 and len(depth) == 1


def blocks_of_sum(statement: Statement, precision: str) -> Blocks | None:
    """Where to cut a long sum. One in the same loop as a dot, such as attention's divisor, is cut no sooner."""
    loops, longest = statement.loops[len(outer_loops(statement)) :], longest_chain(statement)
    if not loops or longest is None:
        return None
    in_the_same_loop = (other for other in statements_in(loops[0].body) if loops[0].var in other.reduce_vars)
    if dots := list(filter(sums_products_into_a_matrix, in_the_same_loop)):
        longest = max(_most_dots_in_a_row(dot, precision) for dot in dots)
    return blocks_for(loops, longest)


def _most_dots_in_a_row(statement: Statement, precision: str) -> int:
    (depth,) = (var.extent for var in statement.tile if var in statement.reduce_vars)
    is_narrow = all(narrowest(factor).dtype.only_stores for factor in written_factors(statement.value) or ())
    return max(1, (_LONGEST_HALF_DOT if is_narrow or precision == "tf32" else _LONGEST_DOT) // depth)


def dot_of(statement: Statement, tiles: TileWriter) -> Intrinsic | None:
    dot = statement.instruction(DOTS)
    if dot and not statement.block.intrinsic:
        # A factor in registers may be the same along a dimension. Unasked, that is not worth a dot.
        return dot if all(len(tiles.dims(factor)) == 2 for factor in statement.summed_tile.left_and_right()) else None
    return dot


def dot_product(
    statement: Statement, dot: Intrinsic, tiles: TileWriter, accumulator: Tile | None, precision: str
) -> Tile:
    tile = statement.summed_tile
    (m, n), (k,), (left, right) = tile.results, tile.depths, map(dot.as_operand, tile.left_and_right())

    def operand(factor: Expr, frame: tuple[Var, Var]) -> str:
        require_tensor(statement, frame)
        text, source = tiles.value(factor, frame), narrowest(factor)
        if tiles.dims(factor) != tiles.frame(frame):
            text = f"tl.broadcast_to({bare(text)}, {shape_of(frame)})"
        # Zero both factors past the end of K: garbage times zero may be NaN.
        zeroed = source.bounds if isinstance(source, Load) and source not in tiles.held else ()
        if guards := [guard for guard in statement.term_guards if guard not in zeroed]:
            text = tiles.assign("t", f"tl.where({tiles.mask(guards, frame)}, {text}, tl.zeros_like({text}))")
        return text

    arguments = [operand(left, (m, k)), operand(right, (k, n))]
    if accumulator:
        arguments.append(accumulator.text)
    if dot.operand is DType.float32:
        arguments.append(f'input_precision="{"tf32" if precision == "tf32" else "ieee"}"')
    if dot.operand.is_float8 and precision != "fast_float8":
        arguments.append(f"max_num_imprecise_acc={min(k.extent, _MOST_IMPRECISE_TERMS)}")
    if dot.accumulator is not DType.float32:
        arguments.append(f"out_dtype={type_name(dot.accumulator)}")
    return Tile(f"tl.dot({', '.join(arguments)})", (m, n))


def terms(statement: Statement, tiles: TileWriter) -> Tile:
    """The statement's terms, with the reducer's identity where there is none."""
    dtype, guards = statement.value.dtype, statement.term_guards
    present = {*tiles.dims(statement.value), *variables(guard.index for guard in guards)}
    dims = tiles.frame(present | statement.reduce_vars)
    require_tensor(statement, statement.tile)
    text = tiles.value(statement.value, dims)
    if guards:
        text = (
            f"tl.where({tiles.mask(guards, dims)}, {bare(text)}, tl.full((), {neutral(statement)}, {type_name(dtype)}))"
        )
    if not present.issuperset(dims):
        text = f"({text} + tl.zeros({shape_of(dims)}, {type_name(dtype)}))"
    return Tile(text, dims)


def folded(statement: Statement, tile: Tile, tiles: TileWriter) -> Tile:
    """`tile`, reduced along the statement's reducing dimensions."""
    dtype, text, dims = statement.value.dtype, tile.text, tile.dims
    for var in [var for var in reversed(dims) if var in statement.reduce_vars]:
        axis, function = dims.index(var), {"add": "sum", "maxnum": "max"}.get(statement.reducer or "")
        if function is None and dtype.is_float:  # tl.max and tl.min skip NaN, and PyTorch keeps it
            text = f"tl.reduce({bare(text)}, {axis}, {statement.reducer}_or_nan)"
        else:
            text = f"tl.{function or statement.reducer}({bare(text)}, {axis})"
        if dtype.bits < 32:  # Triton widens what it reduces
            text += f".to({type_name(dtype)})"
        dims = dims[:axis] + dims[axis + 1 :]
    return Tile(text, dims)
