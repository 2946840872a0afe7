"""Schedules, their traces, and the primitives that transform a loop nest."""

# Importing a family of primitives registers it.
from torch_autosched.lowering.schedule import (  # noqa: F401
    annotations,
    caches,
    deviations,
    inlining,
    launches,
    loops,
    merging,
    placement,
    queries,
    reductions,
    rolling,
    sampling,
    signs,
    streaming,
    tensorizing,
    winograd,
)
