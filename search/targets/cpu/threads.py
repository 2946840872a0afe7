"""When work is worth sharing among threads."""

from __future__ import annotations

# Below this many operations, waking a second thread costs more than it saves.
THREADED_WORK = 1 << 15
_DOUBT = 8  # the factor by which that may be off


def threading_choices(work: int) -> list[bool]:
    """Whether to go parallel. Near the threshold both are worth trying, the likelier first."""
    if work >= _DOUBT * THREADED_WORK:
        return [True]
    if work < THREADED_WORK // _DOUBT:
        return [False]
    return [True, False] if work >= THREADED_WORK else [False, True]
