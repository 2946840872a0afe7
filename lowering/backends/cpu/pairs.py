"""Two neighbouring bfloat16 values as one 32-bit lane, which is how dot instructions take them.

A statement whose innermost vector loop runs over such a pair loses that loop, if it only copies pairs or sums their
products.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch_autosched.lowering.codegen.plan import KernelPlan, Statement
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.contraction import operands_of_product
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer, Expr, Load, Op
from torch_autosched.lowering.ir.index import ZERO, Size, Var
from torch_autosched.lowering.ir.intrinsic import Intrinsic

PAIR_PRODUCTS = "pair_products"
# AVX-512's vdpbf16ps. On other processors the same C takes two multiply-adds, so that a trace runs anywhere.
BFLOAT16_PAIRS = Intrinsic(
    "bfloat16_pairs", DType.bfloat16, DType.float32, depth=2, multiplies_matrices=False, is_implied=True
)


@dataclass(frozen=True, kw_only=True)
class Pairs(Buffer):
    """The memory of `halves`, as integers."""

    halves: Buffer


def join_pairs(kernel: KernelPlan) -> None:
    for statement in kernel.statements:
        if statement.instruction([BFLOAT16_PAIRS]):
            if not _join_products(statement) and statement.block.intrinsic:
                raise LoweringError(
                    f"{BFLOAT16_PAIRS.name} needs both factors of {statement.block} as whole pairs that lie side by "
                    "side in memory; pack_layout or cache_read them so"
                )
        elif not statement.reducer and len(statement.tile) > 1 and statement.tile[-1].extent == 2:
            _join_copy(statement)


def _join_products(statement: Statement) -> bool:
    factors = map(BFLOAT16_PAIRS.as_operand, operands_of_product(statement.value) or ())
    joined = _as_pairs(statement, list(factors))
    if joined:
        statement.value, statement.tile = Op(PAIR_PRODUCTS, tuple(joined), DType.float32), statement.tile[:-1]
    return bool(joined)


def _join_copy(statement: Statement) -> None:
    if statement.write or statement.scan:  # these do more with each element than put it in `store`
        return
    if joined := _as_pairs(statement, [statement.value, statement.store]):
        (statement.value, statement.store), statement.tile = joined, statement.tile[:-1]


def _as_pairs(statement: Statement, accesses: Sequence[Expr]) -> list[Load]:
    """All of them, or none."""
    pair = statement.tile[-1]
    if any(pair in guard.index.vars for guard in statement.guards + statement.term_guards + statement.skippable):
        return []
    joined = [found for access in accesses if isinstance(access, Load) and (found := _as_pair(access, pair))]
    return joined if len(joined) == len(accesses) else []


def _as_pair(load: Load, pair: Var) -> Load | None:
    """None unless the two values are neighbours, at an even offset."""
    buffer, dims = load.buffer, [dim for dim, index in enumerate(load.indices) if pair in index.vars]
    if load.dtype is not DType.bfloat16 or len(dims) != 1 or load.offset.stride(pair) != 1:
        return None
    (dim,), first = dims, load.substitute({pair: ZERO})
    numbers = [buffer.extents[dim], *(step for n, step in enumerate(buffer.steps) if n != dim)]
    if any(isinstance(number, Size) or number % 2 for number in numbers) or first.indices[dim] % 2 is not ZERO:
        return None
    shape = [buffer.shape[dim] // 2 if n == dim else size for n, size in enumerate(buffer.extents)]
    strides = [1 if n == dim else stride // 2 for n, stride in enumerate(buffer.strides)]
    joined = Pairs(**vars(Buffer.of(buffer.name, shape, strides, DType.int32)), halves=buffer)
    return Load(joined, tuple(index // 2 if n == dim else index for n, index in enumerate(first.indices)))
