"""The errors this package raises on purpose."""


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


class DivisorError(AutoschedError, RuntimeError):
    """A tensor of integer divisors holds a zero."""


class CompileError(AutoschedError):
    """A compiler is missing, or rejected generated source."""
