"""A fault of ours never fails the model: the step that raised is left out, and the user is told."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torch_autosched.log import LOGGER
from torch_autosched.lowering.errors import (
    AutoschedError,
    CompileError,
    DefinitionError,
    LoweringError,
    MachineError,
    ScheduleError,
)
from torch_autosched.torch_internals import dynamos_signals


class FallbackWarning(UserWarning):
    """A part of the compiler raised or gave a wrong result, so the model runs without it."""


class Faults:
    """Warns of each fault once, and adds it to `notes`."""

    def __init__(self, notes: list[str] | None = None) -> None:
        self._notes = [] if notes is None else notes

    def add(self, what_happened: str, remedy: str) -> None:
        if (note := f"torch-autosched works around a fault: {what_happened}; {remedy}") not in self._notes:
            self._notes.append(note)
            LOGGER.info(note)
            warnings.warn(note, FallbackWarning, stacklevel=1)

    @contextmanager
    def contained(self, step: str, remedy: str) -> Iterator[None]:
        """If the block raises, the code after it goes on, and must do what `remedy` says."""
        try:
            yield
        except Exception as error:
            if not is_our_fault(error):
                raise
            self.add(f"{step} raised {brief(error)}", remedy)


def is_our_fault(error: Exception) -> bool:
    """Errors about the user's files, options or machine are the user's to see."""
    if isinstance(error, (Warning, MachineError, MemoryError, torch.OutOfMemoryError, *dynamos_signals())):
        return False
    is_the_compilers = isinstance(error, (DefinitionError, ScheduleError, LoweringError, CompileError))
    return is_the_compilers or not isinstance(error, AutoschedError)


def brief(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__} ({first_line[:300]})"
