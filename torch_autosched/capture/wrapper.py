"""What `optimize` returns."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from torch_autosched.capture.dynamo import ACTIVE_SESSION, shared_backend
from torch_autosched.capture.entry import entry_for
from torch_autosched.capture.skeleton import Skeleton
from torch_autosched.capture.tracing import Tracing
from torch_autosched.capture.twin import routed
from torch_autosched.comparing.example import Example
from torch_autosched.exports.standalone import write_export
from torch_autosched.lowering.collector import collector_paused, give_back_free_memory
from torch_autosched.lowering.files import AnyPath
from torch_autosched.session.flows import capture_example, tune_captured
from torch_autosched.session.session import Session
from torch_autosched.torch_internals import recompile_limits_multiplied

_wrappers_by_kind: Counter[str] = Counter()


class Wrapper:
    """Compiles calls of one model, or of copies of it, for one session."""

    def __init__(self, model: Any, session: Session) -> None:
        self.session = session
        self.keeps_original = False
        self.calls: list[Skeleton] = []  # between them they reach each graph that was tuned
        self._kind = getattr(model, "__qualname__", type(model).__qualname__)
        _wrappers_by_kind[self._kind] += 1
        backend = shared_backend(Tracing.of(session.options))
        self._compiled = torch.compile(entry_for(model), backend=backend, dynamic=session.options.dynamic)

    def routes(self, path: str) -> bool:
        """Whether calls of that submodule, or of one inside it, are compiled when they are made from outside."""
        return False

    @torch.compiler.disable
    def run(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], path: str = "") -> Any:
        token, sharers = ACTIVE_SESSION.set(self.session), _wrappers_by_kind[self._kind]
        try:
            if sharers == 1:
                return self._compiled(model, args, kwargs)
            # Code after a graph break belongs to the class, so its wrappers pool their recompile limits.
            with recompile_limits_multiplied(sharers):
                return self._compiled(model, args, kwargs)
        finally:
            ACTIVE_SESSION.reset(token)

    def wrap(self, model: Any, path: str = "") -> Any:
        """A callable like `model`. For a module, a second face on the very same state."""
        return routed(model, self, path) if isinstance(model, torch.nn.Module) else TunedFunction(model, self)

    def export(self, path: AnyPath, sources: AnyPath | None = None) -> None:
        """Write the model's choices to one JSON file, and if `sources` names a folder, its kernels' source there."""
        self.session.background.wait()
        with self.session.lock:
            write_export(self.session.choices.export(), path, sources)

    @collector_paused()
    def capture(self, example: Example) -> None:
        capture_example(self.session, example, self.wrap)

    def tune(self, example: Example) -> None:
        self.keeps_original = tune_captured(self.session, example, self.wrap)
        give_back_free_memory()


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
