"""Reasons, found in a compiled GPU kernel, not to spend time on running it."""

from __future__ import annotations

from torch_autosched.lowering.codegen.lowered import Lowered
from torch_autosched.search.candidate import Candidate

_MOST_SPILL_BYTES = 128  # a few spilt registers, outside the main loop, do no harm


def flaw(candidate: Candidate) -> str | None:
    lowered = candidate.lowering
    for launch, used in zip(lowered.launches if isinstance(lowered, Lowered) else (), candidate.resources):
        if used.spill_bytes > _MOST_SPILL_BYTES:
            return f"rejected: each thread spills {used.spill_bytes} bytes of registers"
        if "tl.dot(" in launch.source and '"ieee"' not in launch.source and not used.tensor_cores:
            return "rejected: its dot does not run on tensor cores"
    return None
