"""Send a kernel to another process by value, since a script or a notebook cannot be imported there."""

from __future__ import annotations

import io
import linecache
import sys
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import triton

from torch_autosched.autotuning.identity import is_tritons_own, jitted_in, outer_values
from torch_autosched.lowering.backends.triton import internals


def pickled(value: Any) -> bytes:
    """For `pickle.loads`."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, triton.runtime.Autotuner | triton.runtime.Heuristics):  # a kernel's module may hold any
            return _same, (jitted_in(value),)
        if not isinstance(value, internals.JITTED):
            return super().reducer_override(value)
        function = value.fn
        if is_tritons_own(value):
            return getattr, (sys.modules[function.__module__], function.__name__)
        lines = linecache.getlines(function.__code__.co_filename, function.__globals__)
        source = getattr(value, "src", None)
        return _jitted, (type(value), function, internals.options_of(value), outer_values(value), lines, source)


def _same(value: Any) -> Any:
    return value


def _jitted(
    kind: Any,
    function: Callable[..., Any],
    options: Mapping[str, Any],
    outer: Mapping[str, Any],
    lines: list[str],
    source: str | None,
) -> Any:
    """`outer` also has the names that only annotations use, which the function's code does not list."""
    file = function.__code__.co_filename
    linecache.cache[file] = sum(map(len, lines)), None, lines, file
    function.__globals__.update({name: outer[name] for name in outer.keys() - function.__code__.co_freevars})
    jitted = kind(function, **options)
    if source is not None:
        internals.set_source(jitted, source)
    return jitted
