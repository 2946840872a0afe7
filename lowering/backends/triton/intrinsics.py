"""`tl.dot`, by the type of its operands. Triton picks the tensor cores' instruction for the GPU."""

from __future__ import annotations

from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.intrinsic import Intrinsic
from torch_autosched.lowering.ir.program import FLOAT8_PRECISIONS

LEAST_DOT_DEPTH = 16


def _float8_dot(name: str, operand: DType, other: DType | None = None) -> Intrinsic:
    return Intrinsic(
        name,
        operand,
        DType.float32,
        depth=32,
        multiplies_matrices=True,
        is_implied=False,
        other_operand=other,
        precisions=FLOAT8_PRECISIONS,
    )


DOTS = (
    _float8_dot("dot_float8_e4m3", DType.float8_e4m3fn),
    _float8_dot("dot_float8_e5m2", DType.float8_e5m2),
    _float8_dot("dot_float8_mixed", DType.float8_e4m3fn, DType.float8_e5m2),
    Intrinsic("dot_int8", DType.int8, DType.int32, depth=32, multiplies_matrices=True, is_implied=False),
    Intrinsic(
        "dot_bfloat16", DType.bfloat16, DType.float32, LEAST_DOT_DEPTH, multiplies_matrices=True, is_implied=True
    ),
    Intrinsic("dot_float16", DType.float16, DType.float32, LEAST_DOT_DEPTH, multiplies_matrices=True, is_implied=True),
    Intrinsic("dot_float32", DType.float32, DType.float32, LEAST_DOT_DEPTH, multiplies_matrices=True, is_implied=True),
)


def runs_on_tensor_cores(dot: Intrinsic, precision: str) -> bool:
    """They take float32 only as TF32, which is the user's to allow."""
    return dot.operand is not DType.float32 or precision == "tf32"
