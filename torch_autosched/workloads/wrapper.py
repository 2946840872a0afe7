"""What `optimize` returns for a workload or for declared ranges. Once it is prepared, no call of it is traced."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import Any

import torch

from torch_autosched.capture.dynamo import ACTIVE_SESSION
from torch_autosched.capture.entry import UNTRACED, WholeCalls
from torch_autosched.capture.modes import Modes
from torch_autosched.capture.tracing import Tracing
from torch_autosched.capture.wrapper import Wrapper
from torch_autosched.exports.serving import MissingKernelError, MissingKernelWarning
from torch_autosched.session.session import Session
from torch_autosched.torch_internals import recompile_limits_multiplied
from torch_autosched.workloads.calls import Call
from torch_autosched.workloads.kinds import CallKind

LIMITS_FACTOR = 16  # on Dynamo's recompile limits, since each corner of a range may take a trace
_SHOWN_ARGUMENTS = 4


class PreparedWrapper(Wrapper):
    """Calls with graph breaks are the exception: they go through Dynamo as any wrapper's do."""

    def __init__(self, model: Any, session: Session, kinds: Sequence[CallKind]) -> None:
        super().__init__(model, session)
        self._kinds = {kind.samples[0].outline: kind for kind in kinds}
        paths = {kind.samples[0].module for kind in kinds}
        tracing = Tracing.of(session.options)
        self.whole_calls = {path: WholeCalls(model, session.options.dynamic, tracing) for path in paths}
        self._routed = {ancestor for path in paths for ancestor in accumulate(path.split("."), "{}.{}".format)}
        self._with_breaks: set[str] = set()  # the paths of those modules
        self._has_warned: set[str] = set()

    def routes(self, path: str) -> bool:
        return path in self._routed

    def forget_samples(self) -> None:
        self._kinds = {}

    @torch.compiler.disable
    def run(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], path: str = "") -> Any:
        result = self.call_if_traced(model, args, kwargs, path)
        if result is not UNTRACED:
            return result
        call = Call(path, list(args), kwargs, Modes.now(model))
        if self.session.survey is not None and path in self.whole_calls and path not in self._with_breaks:
            result = self.trace_and_call(model, call)
        if result is UNTRACED and (self.session.survey is not None or path in self._with_breaks):
            with self._as_dynamic(call), recompile_limits_multiplied(LIMITS_FACTOR):
                result = super().run(model, args, kwargs)
            self._with_breaks.add(path)
        if result is UNTRACED:
            self._note_untraced(model, call)
            return (model.forward if isinstance(model, torch.nn.Module) else model)(*args, **kwargs)
        return result

    def call_if_traced(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], path: str) -> Any:
        whole = self.whole_calls.get(path)
        return self._in_session(whole.call, model, args, kwargs) if whole and whole.frames else UNTRACED

    def trace_and_call(self, model: Any, call: Call) -> Any:
        with self._as_dynamic(call), recompile_limits_multiplied(LIMITS_FACTOR):
            return self._in_session(self.whole_calls[call.module].trace_and_call, model, tuple(call.args), call.kwargs)

    def _in_session(self, function: Callable[..., Any], *arguments: Any) -> Any:
        token = ACTIVE_SESSION.set(self.session)
        try:
            return function(*arguments)
        finally:
            ACTIVE_SESSION.reset(token)

    def _as_dynamic(self, call: Call) -> AbstractContextManager[None]:
        kind = self._kinds.get(call.outline) if self._kinds else None
        return kind.as_dynamic(call) if kind else nullcontext()

    def _note_untraced(self, model: Any, call: Call) -> None:
        name = call.module or getattr(model, "__name__", type(model).__name__)
        is_strict = self.session.options.strict and self.session.kernels.server
        if name in self._has_warned and not is_strict:
            return
        tensors = [leaf for leaf in call.leaves if isinstance(leaf.value, torch.Tensor)][:_SHOWN_ARGUMENTS]
        shapes = ", ".join(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for *_, tensor in tensors)
        message = f"{name} was not prepared for a call with {shapes or 'no tensors'}"
        remedy = "add such a call to the workload, or its sizes to dynamic_shapes"
        if call.modes.has_grad:
            remedy = f"it records gradients, so call under torch.no_grad(), or {remedy}"
        if is_strict:
            raise MissingKernelError(f"{message}; {remedy}")
        self._has_warned.add(name)
        self.session.choices.note_fallback(f"some calls of {name}", "nothing was prepared for them")
        warnings.warn(f"{message}, so PyTorch runs it; {remedy}", MissingKernelWarning, stacklevel=1)
