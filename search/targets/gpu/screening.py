"""Reasons, found in a compiled GPU kernel, not to spend time on running it."""

from __future__ import annotations

from collections.abc import Sequence

from torch_autosched.lowering.codegen.lowered import Lowered, Resources

MOST_SPILL_BYTES = 128  # a few spilt registers, outside the main loop, do no harm


def flaw(lowered: Lowered, resources: Sequence[Resources]) -> str | None:
    for launch, used in zip(lowered.launches, resources):
        if used.spill_bytes > MOST_SPILL_BYTES:
            return f"rejected: each thread spills {used.spill_bytes} bytes of registers"
        if used.warnings:
            return f"rejected: ptxas says that {used.warnings[0]}"
        if launch.needs_tensor_cores and not used.tensor_cores:
            return "rejected: its dot does not run on tensor cores"
    return None
