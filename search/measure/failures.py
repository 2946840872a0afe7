"""Whose fault an exception in a trial is, and whether the runner's process can go on after it."""

from __future__ import annotations

import re
from contextlib import suppress

import torch

from torch_autosched.lowering.errors import AutoschedError, MachineError
from torch_autosched.lowering.ir.target import Target
from torch_autosched.search.measure.results import NO_ROOM

CONTEXT_LOST = "the GPU's context was lost"
# Beside torch's allocator, the driver may lack room for a kernel, and cuBLAS or cuDNN for their handles.
_OUT_OF_MEMORY = re.compile("out of memory|ALLOC_FAILED|ALLOCATION_FAILED")
_FAILED_CAPTURE = re.compile("is capturing|during capture")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def no_room(error: Exception) -> str:
    """torch's message goes on with figures for each pool, and advice."""
    return f"{NO_ROOM}: {'. '.join(str(error).split('. ')[:2])}"


def as_outcome(error: Exception, target: Target) -> str:
    """What to report for the kernel that raised it. It is raised again if it is the machine's, or ends the process."""
    if isinstance(error, (MachineError, OSError)):
        raise error
    if is_out_of_memory(error):
        return no_room(error)
    require_sound_context(error, target)
    return f"run failed: {error if isinstance(error, AutoschedError) else f'{type(error).__name__}: {error}'}"


def require_sound_context(error: Exception, target: Target) -> None:
    """After an illegal access or a failed assertion, every later call of CUDA in the process fails as well.

    A capture that failed leaves torch's allocator and current stream as they were during it.
    """
    message = str(error)
    if target.is_on_host or not torch.cuda.is_initialized() or CONTEXT_LOST in message:
        return
    with suppress(RuntimeError):
        torch.cuda.synchronize()
        if not _FAILED_CAPTURE.search(message):
            return
    first_line = message.partition("\n")[0]
    raise AutoschedError(f"{CONTEXT_LOST}: {first_line}") from error
