"""Reductions along a tile's dimensions: `tl.dot` where the statement has that shape, else a fold."""

from __future__ import annotations

from torch_autosched.lowering.backends.triton.limits import outer_loops, require_tensor
from torch_autosched.lowering.backends.triton.tiles import Tile, TileWriter, literal, shape_of, type_name
from torch_autosched.lowering.codegen.plan import Statement, statements_in
from torch_autosched.lowering.codegen.sums import Blocks, blocks_for, longest_chain
from torch_autosched.lowering.codegen.writer import bare
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Const, Expr, Load, Op, factors
from torch_autosched.lowering.ir.index import Var, variables
from torch_autosched.lowering.ir.program import identity

MIN_DOT_DEPTH = 16
# A dot's total would take as many registers again. cuBLAS too adds all of such a depth in a row.
_LONGEST_DOT, _LONGEST_HALF_DOT = 1 << 14, 1 << 16


def result_dims(statement: Statement) -> tuple[Var, ...]:
    return tuple(var for var in statement.tile if var in statement.store.vars)


def neutral(statement: Statement) -> str:
    assert statement.reducer
    constant = identity(statement.reducer, statement.value.dtype)
    assert isinstance(constant, Const)
    return literal(constant)


def may_be_dot(statement: Statement) -> bool:
    depth = [var for var in statement.tile if var in statement.reduce_vars]
    is_product = statement.reducer == "add" and factors(statement.value) and statement.value.dtype is DType.float32
    return bool(is_product) and len(result_dims(statement)) == 2 and len(depth) == 1


def blocks_of_sum(statement: Statement, precision: str) -> Blocks | None:
    """Where to cut a long sum. One in the same loop as a dot, such as attention's divisor, is cut no sooner."""
    loops, longest = statement.loops[len(outer_loops(statement)) :], longest_chain(statement)
    if not loops or longest is None:
        return None
    in_the_same_loop = (other for other in statements_in(loops[0].body) if loops[0].var in other.reduce_vars)
    if dots := list(filter(may_be_dot, in_the_same_loop)):
        longest = max(_most_dots_in_a_row(dot, precision) for dot in dots)
    return blocks_for(loops, longest)


def _most_dots_in_a_row(statement: Statement, precision: str) -> int:
    (depth,) = (var.extent for var in statement.tile if var in statement.reduce_vars)
    is_half = all(_before_widening(factor).dtype.is_half for factor in factors(statement.value) or ())
    return max(1, (_LONGEST_HALF_DOT if is_half or precision == "tf32" else _LONGEST_DOT) // depth)


def dot_operands(statement: Statement, tiles: TileWriter) -> tuple[str, str, DType] | None:
    """Load the factors, if the statement sums an (M, K) tile times a (K, N) tile."""
    if not (pair := factors(statement.value)) or not may_be_dot(statement):
        return None
    (m, n), (k,) = result_dims(statement), (var for var in statement.tile if var in statement.reduce_vars)
    left, right = pair if m in tiles.dims(pair[0]) else pair[::-1]
    guarded = tiles.frame(variables(guard.index for guard in statement.term_guards))
    shapes_fit = set(tiles.dims(left)) == {m, k} and set(tiles.dims(right)) == {k, n}
    if not shapes_fit or k.extent < MIN_DOT_DEPTH or guarded not in ((), (k,)):
        return None
    if _before_widening(left).dtype is _before_widening(right).dtype:
        left, right = _before_widening(left), _before_widening(right)

    def operand(factor: Expr, frame: tuple[Var, Var]) -> str:
        # Zero both factors past the end of K: garbage times zero may be NaN.
        require_tensor(statement, frame)
        text, source = tiles.value(factor, frame), _before_widening(factor)
        zeroed = source.bounds if isinstance(source, Load) and source not in tiles.held else ()
        if guards := [guard for guard in statement.term_guards if guard not in zeroed]:
            text = tiles.assign("t", f"tl.where({tiles.mask(guards, frame)}, {text}, tl.zeros_like({text}))")
        return text

    return operand(left, (m, k)), operand(right, (k, n)), left.dtype


def _before_widening(expr: Expr) -> Expr:
    is_widening = isinstance(expr, Op) and expr.name == "cast" and expr.args[0].dtype.is_half
    return expr.args[0] if isinstance(expr, Op) and is_widening else expr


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
            named = text if text.isidentifier() else tiles.assign("terms", text)
            nans = tiles.assign("nans", f"tl.sum(({named} != {named}).to(tl.int32), {axis})")
            text = f'tl.where({nans} > 0, float("nan"), tl.{statement.reducer}({named}, {axis}))'
        else:
            text = f"tl.{function or statement.reducer}({bare(text)}, {axis})"
        if dtype.bits < 32:  # Triton widens what it reduces
            text += f".to({type_name(dtype)})"
        dims = dims[:axis] + dims[axis + 1 :]
    return Tile(text, dims)
