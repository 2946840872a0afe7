"""The example call of `optimize`. It is only ever made on copies."""

from __future__ import annotations

import copy
import operator
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.race import random_state_kept, seconds_of

Wrap = Callable[[Any], Callable[..., Any]]  # from a copy of the model to what is called in its place


class Example:
    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._call = model, args, dict(kwargs)
        tensors = _tensors_in((args, kwargs))
        is_training = isinstance(model, torch.nn.Module) and model.training
        self._wants_grad = torch.is_grad_enabled() and (is_training or any(t.requires_grad for t in tensors))
        self._shared: dict[int, Any] = {id(t.fake_mode): t.fake_mode for t in tensors if isinstance(t, FakeTensor)}

    def run(self, wrap: Wrap) -> None:
        with random_state_kept():
            self.prepared(wrap, with_backward=False)()

    def results(self, wrap: Wrap) -> list[torch.Tensor]:
        """The tensors that one call returns, and then its gradients. Each such call draws the same random numbers."""
        with random_state_kept():
            return _tensors_in(self.prepared(wrap)())

    def rehearse(self) -> float:
        """The seconds that the original takes. Later calls share the copied tensors that this one leaves unchanged."""
        memo = dict(self._shared)
        with random_state_kept():
            seconds = seconds_of(self.prepared(lambda model: model, memo=memo))
        sources = (source for source in memo.get(id(memo), ()) if isinstance(source, torch.Tensor))
        self._shared |= {id(t): memo[id(t)] for t in sources if t.is_leaf and torch.equal(t, memo[id(t)])}
        return seconds

    def prepared(
        self, wrap: Wrap, with_backward: bool = True, memo: dict[int, Any] | None = None
    ) -> Callable[[], object]:
        """One call on fresh copies, so that each finds the same state, such as a cache's length."""
        copies, (model, args, kwargs) = dict(self._shared) if memo is None else memo, self._call
        try:
            with _CopyAnyTensor():
                model, args, kwargs = copy.deepcopy((_with_own_closure(model, copies), args, kwargs), copies)
        except Exception as error:
            raise AutoschedError(
                f"tuning runs on copies, and the model or an input cannot be copied: {error}"
            ) from error
        function, trained = wrap(model), [t for t in copies.values() if isinstance(t, torch.Tensor) and t.requires_grad]

        def call() -> object:
            with torch.set_grad_enabled(self._wants_grad):
                results = function(*args, **kwargs)
            if with_backward and trained and (ends := [t for t in _tensors_in(results) if t.requires_grad]):
                return results, torch.autograd.grad(ends, trained, list(map(torch.ones_like, ends)), allow_unused=True)
            return results

        return call


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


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
