"""The example call of `optimize`. It is only ever made on copies, which share the memory that it only reads."""

from __future__ import annotations

import copy
import operator
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.race import random_state_kept, seconds_of
from torch_autosched.sharing import CopyOnWrite, can_share, storage_id

Wrap = Callable[[Any], Callable[..., Any]]  # from a copy of the model to what is called in its place


class Example:
    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._call = model, args, dict(kwargs)
        tensors = _tensors_in((args, kwargs))
        is_training = isinstance(model, torch.nn.Module) and model.training
        self._wants_grad = torch.is_grad_enabled() and (is_training or any(t.requires_grad for t in tensors))
        self._fake_modes: dict[int, Any] = {id(t.fake_mode): t.fake_mode for t in tensors if isinstance(t, FakeTensor)}
        self._written: set[int] = set()  # the ids of the storages that a call has been seen to write
        self._copies_all = False
        self._unchanged: dict[int, torch.Tensor] | None = None  # by the originals' ids, once it is rehearsed

    def run(self, wrap: Wrap) -> None:
        self._watched(wrap, dict(self._fake_modes), with_backward=False)()

    def results(self, wrap: Wrap) -> list[torch.Tensor]:
        """The tensors that one call returns, and then its gradients. Each such call draws the same random numbers."""
        return _tensors_in(self._watched(wrap, dict(self._fake_modes))())

    def rehearse(self) -> float:
        """The seconds that the original takes. Later calls share the copied tensors that this one leaves unchanged."""
        memo = dict(self._fake_modes)
        seconds = seconds_of(self._watched(lambda model: model, memo))
        sources = (source for source in memo.get(id(memo), ()) if isinstance(source, torch.Tensor))
        self._unchanged = {id(t): memo[id(t)] for t in sources if t.is_leaf and self._is_unchanged(t, memo[id(t)])}
        return seconds

    def prepared(self, wrap: Wrap) -> Callable[[], object]:
        """One call to time. Nothing watches it, so it goes by what the rehearsal wrote."""
        if self._unchanged is None:
            self.rehearse()
        return self._on_copies(
            wrap, CopyOnWrite(self._written, self._copies_all), True, dict(self._fake_modes) | (self._unchanged or {})
        )

    def _watched(self, wrap: Wrap, memo: dict[int, Any], with_backward: bool = True) -> Callable[[], object]:
        sharing = CopyOnWrite(self._written, self._copies_all)
        call = self._on_copies(wrap, sharing, with_backward, memo)

        def watched() -> object:
            try:
                with random_state_kept(), sharing:
                    results = call()
            except RuntimeError as error:
                if self._copies_all or "storage that is not resizable" not in str(error):
                    raise
                self._copies_all = True  # it frees and allocates its weights' memory itself, as offloading does
                memo.clear()
                return self._watched(wrap, memo, with_backward)()
            self._written |= sharing.written
            return results

        return watched

    def _is_unchanged(self, original: torch.Tensor, twin: torch.Tensor) -> bool:
        if can_share(original) and storage_id(original) in self._written:
            return False
        is_shared = can_share(original) and can_share(twin) and twin.data_ptr() == original.data_ptr()
        return is_shared or torch.equal(original, twin)

    def _on_copies(
        self, wrap: Wrap, sharing: CopyOnWrite, with_backward: bool, copies: dict[int, Any]
    ) -> Callable[[], object]:
        """One call on fresh copies, so that each finds the same state, such as a cache's length."""
        model, args, kwargs = self._call
        try:
            with sharing.copying():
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
