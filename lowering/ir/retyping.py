"""A program that computes the same from inputs that are stored in other types."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer, Expr, Load, rewrite
from torch_autosched.lowering.ir.program import Program


def with_inputs_stored_as(program: Program, types: Mapping[Buffer, DType]) -> Program:
    """Each element is converted back as it is loaded. The blocks and loops stay, and so traces still apply.

    The inputs must only be loaded: not gathered from, and not written to.
    """
    stored = {buffer: replace(buffer, dtype=dtype) for buffer, dtype in types.items()}

    def leaf(node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer in stored:
            return Load(stored[node.buffer], node.indices).to(node.dtype)
        return node

    computes = tuple(replace(compute, body=rewrite(compute.body, leaf)) for compute in program.computes)
    return replace(program, inputs=tuple(stored.get(buffer, buffer) for buffer in program.inputs), computes=computes)
