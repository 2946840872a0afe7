"""What `autotune` takes beyond Triton's arguments."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.options import Options

_OPTIONS = ("trials", "budget_s", "seed", "database", "kernels", "strict", "start_from", "verbose")
_POSITIVE = (lambda value: type(value) in (int, float) and value > 0, "a positive number")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "reference": (lambda value: callable(value), "a function"),
    "unchecked": (lambda value: isinstance(value, list | tuple | set), "a list of the kernel's parameters"),
    "tolerance": _POSITIVE,
    "timeout_s": _POSITIVE,
    "in_process": (lambda value: isinstance(value, bool), "True or False"),
}


class AutotuneWarning(UserWarning):
    """A hand-written kernel's config was rejected, or the kernel is tuned with less care than usual."""


@dataclass(frozen=True)
class Settings:
    options: Options
    reference: Callable[..., Any] | None = None
    unchecked: Sequence[str] = ()
    tolerance: float | None = None
    timeout_s: float | None = None
    in_process: bool | None = None

    @staticmethod
    def parse(given: Mapping[str, Any]) -> Settings:
        own = {name: value for name, value in given.items() if name in _RULES and value is not None}
        for name, value in own.items():
            accepts, expected = _RULES[name]
            if not accepts(value):
                raise AutoschedError(f"option {name} must be {expected}, not {value!r}")
        shared = {name: value for name, value in given.items() if name not in _RULES}
        others = [option.name for option in fields(Options) if option.name not in _OPTIONS]
        return Settings(Options.parse({"verbose": False} | shared, without=others, also=_RULES), **own)


def warn(message: str) -> None:
    warnings.warn(message, AutotuneWarning, stacklevel=1)
