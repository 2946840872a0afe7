"""The errors this package raises on purpose."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class AutoschedError(Exception):
    """The base of every error that torch-autosched raises on purpose."""


class DefinitionError(AutoschedError):
    """A computation is malformed, or an operator cannot be written as one."""


class ScheduleError(AutoschedError):
    """A primitive was refused, or a trace does not apply. The schedule is unchanged."""


class LoweringError(AutoschedError):
    """The target cannot run this loop nest."""


class PositionError(AutoschedError, IndexError):
    """A tensor of indices points outside the tensor that it indexes."""

    @staticmethod
    def of(position: int, size: int) -> "PositionError":
        return PositionError(f"index out of range: found {position}, for a dimension of size {size}")


class DivisorError(AutoschedError, RuntimeError):
    """A tensor of integer divisors holds a zero."""


class InexactWeightError(AutoschedError):
    """A weight was to be stored in a narrower type, which does not hold its values."""


class CompileError(AutoschedError):
    """A compiler is missing, or rejected generated source."""


class MachineError(AutoschedError):
    """The machine or the cluster cannot do the work, which is no fault of any kernel."""


class CacheError(CompileError, MachineError):
    """The cache folder is full, read-only or otherwise unusable."""


class MissingCompilerError(CompileError, MachineError):
    """There is no compiler that works, or it lacks something that any kernel needs."""


@contextmanager
def surviving(consequence: str) -> Iterator[None]:
    """A full disk or a lost cluster is no reason to end the user's job."""
    try:
        yield
    except MachineError as error:
        warnings.warn(f"{consequence}: {error}", stacklevel=1)
