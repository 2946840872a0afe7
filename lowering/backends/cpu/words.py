"""Neighbouring narrow values as one 32-bit lane, a *word*, which is how dot instructions take them.

A statement whose innermost vector loop runs over such a word loses that loop, if it only copies words or sums their
products. Where a processor lacks an instruction, the same C takes a few others, so that a trace runs anywhere.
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

# AVX-512's vdpbf16ps.
BFLOAT16_PAIRS = Intrinsic(
    "bfloat16_pairs", DType.bfloat16, DType.float32, depth=2, multiplies_matrices=False, is_implied=True
)
# Arm's sdot.
INT8_QUADS = Intrinsic("int8_quads", DType.int8, DType.int32, depth=4, multiplies_matrices=False, is_implied=False)
# VNNI's vpdpbusd.
UINT8_INT8_QUADS = Intrinsic(
    "uint8_int8_quads",
    DType.uint8,
    DType.int32,
    depth=4,
    multiplies_matrices=False,
    is_implied=False,
    other_operand=DType.int8,
)
DOTS = (BFLOAT16_PAIRS, INT8_QUADS, UINT8_INT8_QUADS)  # each has a C helper of its name


@dataclass(frozen=True, kw_only=True)
class Words(Buffer):
    """The memory of `narrow`, as integers."""

    narrow: Buffer


def fills_a_word(dtype: DType, count: int) -> bool:
    return any(dtype in dot.operand_types and count == dot.depth for dot in DOTS)


def is_dot(value: Expr) -> bool:
    return isinstance(value, Op) and any(value.name == dot.name for dot in DOTS)


def join_words(kernel: KernelPlan) -> None:
    for statement in kernel.statements:
        if dot := statement.instruction(DOTS):
            if not _join_products(statement, dot) and statement.block.intrinsic:
                raise LoweringError(
                    f"{dot.name} needs both factors of {statement.block} in runs of {dot.depth} that lie side by "
                    "side in memory; pack_layout or cache_read them so"
                )
        elif not statement.reducer and len(statement.tile) > 1:
            _join_copy(statement)


def _join_products(statement: Statement, dot: Intrinsic) -> bool:
    factors = map(dot.as_operand, operands_of_product(statement.value) or ())
    joined = _as_words(statement, sorted(factors, key=lambda factor: factor.dtype is not dot.operand))
    if joined:
        statement.value, statement.tile = Op(dot.name, tuple(joined), dot.accumulator), statement.tile[:-1]
    return bool(joined)


def _join_copy(statement: Statement) -> None:
    if statement.write or statement.scan:  # these do more with each element than put it in `store`
        return
    is_a_copy = statement.value.dtype is statement.store.dtype
    if is_a_copy and (joined := _as_words(statement, [statement.value, statement.store])):
        (statement.value, statement.store), statement.tile = joined, statement.tile[:-1]


def _as_words(statement: Statement, accesses: Sequence[Expr]) -> list[Load]:
    """All of them, or none."""
    part = statement.tile[-1]
    if any(part in guard.index.vars for guard in statement.guards + statement.term_guards + statement.skippable):
        return []
    joined = [found for access in accesses if isinstance(access, Load) and (found := _as_word(access, part))]
    return joined if len(joined) == len(accesses) else []


def _as_word(load: Load, part: Var) -> Load | None:
    """None unless the values along `part` are neighbours that fill a word, at an offset of whole words."""
    buffer, dims, count = (
        load.buffer,
        [dim for dim, index in enumerate(load.indices) if part in index.vars],
        part.extent,
    )
    if not fills_a_word(load.dtype, count):
        return None
    if len(dims) != 1 or load.offset.stride(part) != 1:
        return None
    (dim,), first = dims, load.substitute({part: ZERO})
    numbers = [buffer.extents[dim], *(step for n, step in enumerate(buffer.steps) if n != dim)]
    if any(isinstance(n, Size) or n % count for n in numbers) or first.indices[dim] % count is not ZERO:
        return None
    shape = [buffer.shape[dim] // count if n == dim else size for n, size in enumerate(buffer.extents)]
    strides = [1 if n == dim else stride // count for n, stride in enumerate(buffer.strides)]
    joined = Words(**vars(Buffer.of(buffer.name, shape, strides, DType.int32)), narrow=buffer)
    return Load(joined, tuple(index // count if n == dim else index for n, index in enumerate(first.indices)))
