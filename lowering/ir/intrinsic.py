"""Hardware instructions that sum products, and the one test of whether a tile is what one of them takes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from torch_autosched.lowering.ir.contraction import narrowest, operands_of_product
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Expr, IndexValue, gathers, loads, nodes, substitute
from torch_autosched.lowering.ir.index import Guard, Var, next_power_of_two, substitute_guards, variables
from torch_autosched.lowering.ir.program import PRECISIONS, Compute
from torch_autosched.lowering.ir.tree import Block, Loop


@dataclass(frozen=True)
class Intrinsic:
    """An instruction that adds products of two `operand` values to sums of the `accumulator`'s type.

    One that `multiplies_matrices` takes an M × K and a K × N tile, where K, padded to a power of two, is at least
    `depth`. Any other takes a vector of sums, and adds exactly `depth` neighbouring products to each.
    One that `is_implied` is also used, with no `tensorize`, wherever vectorized loops make a tile that it takes.
    Where it has an `other_operand`, one factor has each of the two types, in either order.
    """

    name: str
    operand: DType
    accumulator: DType
    depth: int
    multiplies_matrices: bool
    is_implied: bool
    other_operand: DType | None = None
    precisions: Collection[str] = PRECISIONS  # of the programs that may use it

    @property
    def operand_types(self) -> tuple[DType, DType]:
        return self.operand, self.other_operand or self.operand

    def takes(self, factors: Sequence[Expr]) -> bool:
        """Whether the values of these two are all of its operands' types."""
        return {self.as_operand(factor).dtype for factor in factors} == set(self.operand_types)

    def as_operand(self, factor: Expr) -> Expr:
        return factor if factor.dtype in self.operand_types else narrowest(factor)


class SummedTile(NamedTuple):
    """The `term` of a sum, over the vectorized loops `dims`. Where the `guards` fail there is no term."""

    term: Expr
    dims: tuple[Var, ...]
    reducing: Collection[Var]
    guards: tuple[Guard, ...]

    @staticmethod
    def of(block: Block, loops: Iterable[Loop]) -> SummedTile:
        """If these loops around the block are the vectorized ones."""
        dims = tuple(loop.var for loop in loops if loop.extent > 1 and block.uses(loop.var))
        guards = block.reduce_guards + substitute_guards(block.compute.domain, block.bindings)
        return SummedTile(substitute(block.compute.body, block.bindings), dims, block.reduce_vars, guards)

    @property
    def results(self) -> list[Var]:
        return [dim for dim in self.dims if dim not in self.reducing]

    @property
    def depths(self) -> list[Var]:
        return [dim for dim in self.dims if dim in self.reducing]

    def dims_of(self, factor: Expr) -> set[Var]:
        """Those that it varies along. A load does not along a dimension whose stride is 0."""
        accesses = [*loads(factor), *(gather.table for gather in gathers(factor))]
        indices = [access.offset for access in accesses]
        indices += [guard.index for access in accesses for guard in access.bounds]
        indices += [node.index for node in nodes(factor) if isinstance(node, IndexValue)]
        return set(self.dims) & variables(indices)

    def left_and_right(self) -> tuple[Expr, Expr]:
        """The factor along its rows comes first."""
        pair = operands_of_product(self.term)
        assert pair is not None
        return pair if self.results[0] in self.dims_of(pair[0]) else (pair[1], pair[0])


def instruction_for(block: Block, tile: SummedTile, intrinsics: Sequence[Intrinsic]) -> Intrinsic | None:
    """The one that the block was tensorized with, or else the first implied one; in either case, if the tile fits."""
    if block.compute.reducer != "add":
        return None
    wanted = (one for one in intrinsics if (one.name == block.intrinsic if block.intrinsic else one.is_implied))
    return next((intrinsic for intrinsic in wanted if mismatch(intrinsic, tile) is None), None)


def mismatch(intrinsic: Intrinsic, tile: SummedTile) -> str | None:
    """Why the instruction does not take the tile, with a remedy."""
    if (pair := operands_of_product(tile.term)) is None:
        return "its terms are not products; inline the block that multiplies"
    if tile.term.dtype is not intrinsic.accumulator or not intrinsic.takes(pair):
        found = " and ".join(str(narrowest(factor).dtype) for factor in pair)
        taken = " and ".join(map(str, dict.fromkeys(intrinsic.operand_types)))
        return (
            f"it multiplies {taken} into {intrinsic.accumulator}, not {found} into {tile.term.dtype}; "
            "choose another instruction, or regroup the block if a scale is among its factors"
        )
    if intrinsic.multiplies_matrices:
        return _mismatch_of_matrices(intrinsic, tile)
    if len(tile.dims) < 2 or tile.dims[-1] not in tile.reducing or tile.dims[-1].extent != intrinsic.depth:
        return f"it takes a loop of lanes around a reducing loop of {intrinsic.depth}; split and reorder them so"
    return None


def _mismatch_of_matrices(intrinsic: Intrinsic, tile: SummedTile) -> str | None:
    if len(tile.results) != 2 or len(tile.depths) != 1:
        return "it takes two loops over results and one over terms, each of several iterations; fuse or reorder them"
    (row, column), (depth,), (left, right) = tile.results, tile.depths, tile.left_and_right()
    if tile.dims_of(left) != {row, depth} or tile.dims_of(right) != {depth, column}:
        return "one factor must vary along rows and terms alone, and one along terms and columns; regroup the block"
    if next_power_of_two(depth.extent) < intrinsic.depth:
        return f"it takes at least {intrinsic.depth} terms at a time; split {depth.name} by a larger factor"
    if not variables(guard.index for guard in tile.guards).isdisjoint(tile.results):
        return "its results would have different numbers of terms; keep the loop that was factored outside the tile"
    return None


def can_sum_in(compute: Compute, intrinsic: Intrinsic) -> bool:
    """Whether the instruction's accumulator gives the same results as the sum's own type, on its operands."""
    own, accumulator, output = compute.body.dtype, intrinsic.accumulator, compute.output.dtype
    if own.is_float or accumulator.is_float or own is accumulator:
        return own is accumulator
    if own.bits < accumulator.bits:  # the result keeps only low bits, which more high ones do not change
        return not output.is_float and output is not DType.bool and output.bits <= own.bits
    largest_term = prod(max(map(abs, dtype.limits)) for dtype in intrinsic.operand_types)
    return prod(axis.extent for axis in compute.reduce_axes) * largest_term <= accumulator.limits[1]
