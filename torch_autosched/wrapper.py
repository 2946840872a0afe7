"""What `optimize` returns, and the example call that captures its graphs."""

from __future__ import annotations

import copy
import functools
import itertools
import operator
import random
import types
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from torch_autosched.dynamo import ACTIVE_SESSION, shared_backend
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.session import Session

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
        self._kind = getattr(model, "__qualname__", type(model).__qualname__)
        _wrappers_by_kind[self._kind] += 1
        # Dynamo caches, and counts recompiles, by code object: this gives each wrapper its own.
        template = _call_forward if isinstance(model, torch.nn.Module) else _call
        code = template.__code__.replace(co_name=f"autosched_{next(_serial_numbers)}")
        entry = types.FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__})
        self._compiled = torch.compile(entry, backend=shared_backend, dynamic=session.options.dynamic)

    @torch.compiler.disable
    def run(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token = ACTIVE_SESSION.set(self.session)
        try:
            if (sharers := _wrappers_by_kind[self._kind]) == 1:
                return self._compiled(model, args, kwargs)
            # Code after a graph break belongs to the class, so its wrappers pool their recompile limits.
            config = torch._dynamo.config
            limits = {
                name: getattr(config, name) * sharers for name in ("recompile_limit", "accumulated_recompile_limit")
            }
            with config.patch(limits):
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

        members = {
            "forward": property(lambda _: forward),
            "report": property(lambda _: self.session.report),
            "__deepcopy__": lambda _, memo: self.wrap(copy.deepcopy(model, memo)),
            "__reduce_ex__": lambda _, protocol: (copy.copy, (model,)),  # pickles as the plain model
            "__module__": type(model).__module__,
            "_autosched_original": property(lambda _: model),
        }
        subclass = types.new_class(type(model).__name__, (type(model),))
        for name, member in members.items():  # only now, or an __init_subclass__ would take them for methods to wrap
            setattr(subclass, name, member)
        twin: Any = object.__new__(subclass)
        object.__setattr__(twin, "__dict__", model.__dict__)
        return twin

    def capture(self, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Call a copy of the model on copies of the inputs, so that the session sees its graphs."""
        is_training = isinstance(model, torch.nn.Module) and model.training
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        memo: dict[int, Any] = {
            id(tensor.fake_mode): tensor.fake_mode for tensor in tensors if isinstance(tensor, FakeTensor)
        }
        wants_grad = torch.is_grad_enabled() and (is_training or any(t.requires_grad for t in tensors))
        try:
            with _CopyAnyTensor():
                model = _with_own_closure(model, memo)
                model, args, kwargs = copy.deepcopy((model, args, dict(kwargs)), memo)
        except Exception as error:
            raise AutoschedError(
                f"tuning runs on copies, and the model or an input cannot be copied: {error}"
            ) from error
        self.session.is_capturing, earlier_breaks = True, Counter(counters["unimplemented"] + counters["graph_break"])
        try:
            with _random_state_kept(), torch.set_grad_enabled(wants_grad):
                self.wrap(model)(*args, **kwargs)
        finally:
            self.session.is_capturing = False
        for message in counters["unimplemented"] + counters["graph_break"] - earlier_breaks:
            self.session.note_fallback("Python code", f"Dynamo cannot trace it: {message.strip().splitlines()[0]}")


class TunedFunction:
    def __init__(self, function: Callable[..., Any], wrapper: Wrapper) -> None:
        functools.update_wrapper(self, function, updated=())
        self._autosched_original = function
        self._wrapper = wrapper
        self.report = wrapper.session.report

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper.run(self._autosched_original, args, kwargs)


def _with_own_closure(function: Any, memo: dict[int, Any]) -> Any:
    """`deepcopy` leaves a function alone, and with it the modules and tensors that it closes over."""
    if not isinstance(function, types.FunctionType) or not function.__closure__ or id(function) in memo:
        return memo.get(id(function), function)
    memo[id(function)] = function  # for one that refers to itself

    def copied(cell: types.CellType) -> types.CellType:
        with suppress(ValueError):  # an empty cell
            if any(isinstance(leaf, (torch.nn.Module, torch.Tensor)) for leaf in tree_leaves(cell.cell_contents)):
                return types.CellType(copy.deepcopy(cell.cell_contents, memo))
            if (inner := _with_own_closure(cell.cell_contents, memo)) is not cell.cell_contents:
                return types.CellType(inner)
        return cell

    closure = tuple(map(copied, function.__closure__))
    if all(map(operator.is_, closure, function.__closure__)):
        return function
    twin = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    memo[id(function)] = twin
    return twin


class _CopyAnyTensor(TorchFunctionMode):
    """PyTorch refuses to deep-copy a tensor that autograd computed."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            with torch.enable_grad():
                return args[0].detach().requires_grad_().clone()
        return func(*args, **(kwargs or {}))


@contextmanager
def _random_state_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
