"""Where a fast division or a fused multiply-add may stand in for exact float32 arithmetic."""

from functools import lru_cache
from math import inf

from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import COMPARISONS, TO_WHOLE_NUMBERS, Buffer, Const, Expr, Load, Op, nodes
from torch_autosched.lowering.ir.program import Program

APPROXIMATED = ("div", "sqrt")  # by at most two units in the last place


@lru_cache(maxsize=1 << 8)
def may_approximate(program: Program) -> bool:
    """Whether it has such operations, and each of their results is rounded to a half type before it can matter.

    It matters in an output, and wherever a value jumps: `floor(6 / 3)` must not become 1.
    """
    inexact_buffers: set[Buffer] = set()
    has_any = False
    for compute in program.computes:
        inexact: set[Expr] = set()
        for node in nodes(compute.body):
            if isinstance(node, Load) and node.buffer in inexact_buffers:
                inexact.add(node)
            elif isinstance(node, Op):
                is_derived = not inexact.isdisjoint(node.args)
                if node.dtype is DType.float64 or (is_derived and _jumps(node)):
                    return False
                is_source = node.dtype is DType.float32 and node.name in (*APPROXIMATED, "mul")
                has_any |= is_source
                if is_source or (is_derived and node.dtype is DType.float32):
                    inexact.add(node)
        if compute.body in inexact and not compute.output.dtype.is_half:
            inexact_buffers.add(compute.output)
        if compute.body in inexact and (compute.output.dtype.is_float8 or not compute.output.dtype.is_float):
            return False
    return has_any and inexact_buffers.isdisjoint(program.outputs)


def _jumps(operation: Op) -> bool:
    if operation.name in COMPARISONS:  # a small relative error changes no sign, and makes no infinity
        return not any(isinstance(arg, Const) and abs(arg.value) in (0, inf) for arg in operation.args)
    return operation.name in (*TO_WHOLE_NUMBERS, "fmod") or not operation.dtype.is_float or operation.dtype.is_float8
