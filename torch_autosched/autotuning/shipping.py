"""Send a kernel to another process by value, since a script or a notebook cannot be imported there."""

from __future__ import annotations

import io
import linecache
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cloudpickle
import triton
import triton.language as tl

from torch_autosched.autotuning.identity import is_built_in, jitted_in, outer_values
from torch_autosched.lowering.backends.triton import internals


def pickled(value: Any) -> bytes:
    """For `pickle.loads`."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Text(NamedTuple):
    file: str
    lines: list[str]
    source: str | None  # what Triton compiles, if the file has been edited or the source replaced


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, triton.runtime.Autotuner | triton.runtime.Heuristics):  # a kernel's module may hold any
            return _same, (jitted_in(value),)
        if not isinstance(value, internals.JITTED):
            return super().reducer_override(value)
        function = value.fn
        if is_built_in(value):
            return getattr, (sys.modules[function.__module__], function.__name__)
        file, source = function.__code__.co_filename, getattr(value, "src", None)
        text = _Text(file, linecache.getlines(file, function.__globals__), source)
        # The interpreter wants to find the language among the globals of every function.
        language = {name: one for name, one in function.__globals__.items() if one is tl or one is tl.core}
        return _jitted, (type(value), function, internals.options_of(value), language | outer_values(value), text)


def _same(value: Any) -> Any:
    return value


def _jitted(
    kind: Any, function: Callable[..., Any], options: Mapping[str, Any], outer: Mapping[str, Any], text: _Text
) -> Any:
    """`outer` also has the names that only annotations use, which the function's code does not list."""
    function.__code__ = function.__code__.replace(co_filename=text.file)  # cloudpickle may have dropped it
    linecache.cache[text.file] = sum(map(len, text.lines)), None, text.lines, text.file
    function.__globals__.update({name: outer[name] for name in outer.keys() - function.__code__.co_freevars})
    jitted = kind(function, **options)
    if text.source is not None:
        internals.set_source(jitted, text.source)
    return jitted
