"""What `optimize` returns."""

from __future__ import annotations

import functools
import itertools
import types
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from torch_autosched.capture.dynamo import ACTIVE_SESSION, shared_backend
from torch_autosched.capture.twin import twin_of
from torch_autosched.comparing.example import Example
from torch_autosched.exports.standalone import write_export
from torch_autosched.lowering.collector import collector_paused
from torch_autosched.lowering.files import AnyPath
from torch_autosched.session.flows import capture_example, tune_captured
from torch_autosched.session.session import Session
from torch_autosched.torch_internals import recompile_limits_multiplied

_serial_numbers = itertools.count()
_wrappers_by_kind: Counter[str] = Counter()


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _call_forward(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module.forward(*args, **kwargs)


class Wrapper:
    """Compiles calls of one model, or of copies of it, for one session."""

    def __init__(self, model: Any, session: Session) -> None:
        self.session = session
        self.keeps_original = False
        self._kind = getattr(model, "__qualname__", type(model).__qualname__)
        _wrappers_by_kind[self._kind] += 1
        # Dynamo caches, and counts recompiles, by code object: this gives each wrapper its own.
        template = _call_forward if isinstance(model, torch.nn.Module) else _call
        code = template.__code__.replace(co_name=f"autosched_{next(_serial_numbers)}")
        entry = types.FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__})
        self._compiled = torch.compile(entry, backend=shared_backend, dynamic=session.options.dynamic)

    @torch.compiler.disable
    def run(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token, sharers = ACTIVE_SESSION.set(self.session), _wrappers_by_kind[self._kind]
        try:
            if sharers == 1:
                return self._compiled(model, args, kwargs)
            # Code after a graph break belongs to the class, so its wrappers pool their recompile limits.
            with recompile_limits_multiplied(sharers):
                return self._compiled(model, args, kwargs)
        finally:
            ACTIVE_SESSION.reset(token)

    def wrap(self, model: Any) -> Any:
        """A callable like `model`. For a module, a second face on the very same state."""
        if not isinstance(model, torch.nn.Module):
            return TunedFunction(model, self)

        @functools.wraps(model.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return self.run(model, args, kwargs)

        return twin_of(model, self, forward)

    def export(self, path: AnyPath, sources: AnyPath | None = None) -> None:
        """Write the model's choices to one JSON file, and if `sources` names a folder, its kernels' source there."""
        with self.session.lock:
            write_export(self.session.choices.export(), path, sources)

    @collector_paused()
    def capture(self, example: Example) -> None:
        capture_example(self.session, example, self.wrap)

    def tune(self, example: Example) -> None:
        self.keeps_original = tune_captured(self.session, example, self.wrap)


class TunedFunction:
    def __init__(self, function: Callable[..., Any], wrapper: Wrapper) -> None:
        functools.update_wrapper(self, function, updated=())
        self._autosched_original = function
        self._autosched_wrapper = wrapper
        self.report, self.export = wrapper.session.report, wrapper.export

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._autosched_wrapper.keeps_original:
            return self._autosched_original(*args, **kwargs)
        return self._autosched_wrapper.run(self._autosched_original, args, kwargs)


def wrapper_of(tuned: Any) -> Wrapper:
    """Of what `optimize` returned."""
    return tuned._autosched_wrapper
