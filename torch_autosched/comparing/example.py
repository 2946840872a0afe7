"""The example call of `optimize`. It is only ever made on copies, which share the memory that it only reads."""

from __future__ import annotations

import copy
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from torch_autosched.comparing.race import random_state_kept, seconds_of
from torch_autosched.comparing.sharing import CopyOnWrite, can_share, is_plain
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.torch_internals import FakeTensor, storage_id, tree_leaves

Wrap = Callable[[Any], Callable[..., Any]]  # from a copy of the model to what is called in its place

Seed = Callable[[torch.Tensor], torch.Tensor]  # from a result to the gradient that the backward pass starts from
Call = Callable[[], tuple[Any, Sequence[Any]]]  # gives what the model returns, and the gradients

_WITH_STATE = (torch.nn.Module, torch.Tensor, torch.optim.Optimizer)


class Example:
    def __init__(
        self, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], wants_grad: bool | None = None
    ) -> None:
        self._call = model, args, dict(kwargs)
        tensors = _tensors_in((args, kwargs))
        self._wants_grad = is_for_training(model, args, kwargs) if wants_grad is None else wants_grad
        self._fake_modes: dict[int, Any] = {id(t.fake_mode): t.fake_mode for t in tensors if isinstance(t, FakeTensor)}
        self.has_values = not self._fake_modes and not any(tensor.is_meta for tensor in tensors)
        self._written: set[int] = set()  # the ids of the storages that a call has been seen to write
        self._copies_all = False
        self._unchanged: dict[int, torch.Tensor] | None = None  # by the originals' ids, once it is rehearsed

    def run(self, wrap: Wrap) -> None:
        self._watched(wrap, dict(self._fake_modes), seed=None)()

    def results(self, wrap: Wrap) -> list[torch.Tensor]:
        """The tensors that one call returns, and then its gradients. Each such call draws the same random numbers."""
        return _tensors_in(self._watched(wrap, dict(self._fake_modes))())

    def effects(self, wrap: Wrap, mode: AbstractContextManager[Any] | None = None) -> dict[str, torch.Tensor]:
        """By name, the tensors that one call returns, its gradients, and what it leaves in the tensors that it writes.

        The call runs inside `mode`. Each such call draws the same random numbers.
        """
        memo = dict(self._fake_modes)
        returned, gradients = self._watched(wrap, memo, mode=mode, seed=_uneven_like)()
        effects = {f"result {n}": tensor for n, tensor in enumerate(_tensors_within(returned))}
        effects |= {f"gradient {n}": tensor for n, tensor in enumerate(gradients)}
        for n, source in enumerate(_copied_tensors(memo)):
            # A small tensor is compared in any case, as a write may leave it the same in only one of two calls.
            is_shared = (
                can_share(source) and is_plain(twin := memo[id(source)]) and twin.data_ptr() == source.data_ptr()
            )
            if not is_shared and is_plain(source):
                effects[f"input or state {n}"] = memo[id(source)]
        return {
            name: tensor.detach() for name, tensor in effects.items() if is_plain(tensor) and not tensor.is_quantized
        }

    def rehearse(self, wrap: Wrap = lambda model: model) -> float:
        """The seconds that the original takes. Later calls share the copied tensors that this one leaves unchanged."""
        memo = dict(self._fake_modes)
        seconds = seconds_of(self._watched(wrap, memo))
        sources = _copied_tensors(memo)
        self._unchanged = {id(t): memo[id(t)] for t in sources if t.is_leaf and self._is_unchanged(t, memo[id(t)])}
        return seconds

    def prepared(self, wrap: Wrap) -> Callable[[], object]:
        """One call to time. Nothing watches it, so it goes by what the rehearsal wrote."""
        if self._unchanged is None:
            self.rehearse()
        sharing, memo = CopyOnWrite(self._written, self._copies_all), dict(self._fake_modes) | (self._unchanged or {})
        call = self._on_copies(wrap, sharing, torch.ones_like, memo)
        return lambda: call()[0]

    def _watched(
        self,
        wrap: Wrap,
        memo: dict[int, Any],
        seed: Seed | None = torch.ones_like,
        mode: AbstractContextManager[Any] | None = None,
    ) -> Call:
        sharing = CopyOnWrite(self._written, self._copies_all)
        call = self._on_copies(wrap, sharing, seed, memo)

        def watched() -> tuple[Any, Sequence[Any]]:
            try:
                with random_state_kept(), mode or nullcontext(), sharing:
                    results = call()
            except RuntimeError as error:
                if self._copies_all or "storage that is not resizable" not in str(error):
                    raise
                self._copies_all = True  # it frees and allocates its weights' memory itself, as offloading does
                memo.clear()
                return self._watched(wrap, memo, seed, mode)()
            self._written |= sharing.written
            return results

        return watched

    def _is_unchanged(self, original: torch.Tensor, twin: torch.Tensor) -> bool:
        if can_share(original) and storage_id(original) in self._written:
            return False
        is_shared = can_share(original) and can_share(twin) and twin.data_ptr() == original.data_ptr()
        return is_shared or torch.equal(original, twin)

    def _on_copies(self, wrap: Wrap, sharing: CopyOnWrite, seed: Seed | None, copies: dict[int, Any]) -> Call:
        """One call on fresh copies, so that each finds the same state, such as a cache's length."""
        model, args, kwargs = self._call
        try:
            with sharing.copying():
                model, args, kwargs = copy.deepcopy((_with_own_closure(model, copies), args, kwargs), copies)
                _copy_gradients_to_step_with(copies)
        except Exception as error:
            raise AutoschedError(
                f"tuning runs on copies, and the model or an input cannot be copied: {error}"
            ) from error
        _restore_classes(copies)
        function, trained = wrap(model), [t for t in copies.values() if isinstance(t, torch.Tensor) and t.requires_grad]

        def call() -> tuple[Any, Sequence[Any]]:
            with torch.set_grad_enabled(self._wants_grad):
                results = function(*args, **kwargs)
            if seed and trained and (ends := [t for t in _tensors_in(results) if t.requires_grad]):
                return results, torch.autograd.grad(ends, trained, list(map(seed, ends)), materialize_grads=True)
            return results, ()

        return call


def _restore_classes(copies: dict[int, Any]) -> None:
    """Each copy of an fx module gets a class of its own, and Dynamo's traces of it would not serve the original."""
    for original in copies.get(id(copies), ()):
        if isinstance(original, torch.fx.GraphModule):
            copies[id(original)].__class__ = type(original)


def _copy_gradients_to_step_with(copies: dict[int, Any]) -> None:
    """A parameter's copy has no gradient, and an optimizer would skip it."""
    optimizers = [source for source in copies.get(id(copies), ()) if isinstance(source, torch.optim.Optimizer)]
    for parameter in (one for optimizer in optimizers for group in optimizer.param_groups for one in group["params"]):
        copies[id(parameter)].grad = copy.deepcopy(parameter.grad, copies)


def is_for_training(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    is_training = isinstance(model, torch.nn.Module) and model.training
    return torch.is_grad_enabled() and (is_training or any(t.requires_grad for t in _tensors_in((args, kwargs))))


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _tensors_within(value: Any, depth: int = 3) -> Iterator[torch.Tensor]:
    """Also those in the attributes of objects, such as a dataclass or a cache's layers."""
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif depth and not callable(leaf) and not isinstance(leaf, types.ModuleType):
            yield from _tensors_within(list(getattr(leaf, "__dict__", {}).values()), depth - 1)


def _copied_tensors(memo: dict[int, Any]) -> list[torch.Tensor]:
    """The originals, which `deepcopy` keeps alive in its memo."""
    return [source for source in memo.get(id(memo), ()) if isinstance(source, torch.Tensor)]


def _uneven_like(result: torch.Tensor) -> torch.Tensor:
    """With ones, the gradients before a softmax or a norm would be zero, and show no fault."""
    if result.is_nested or result.layout != torch.strided or not result.dim():
        return torch.ones_like(result)
    wave = torch.arange(result.shape[-1], device=result.device).cos() + 0.5
    return torch.ones_like(result) * wave.to(result.dtype)


def _with_own_closure(function: Any, memo: dict[int, Any]) -> Any:
    """`deepcopy` leaves a function alone, and with it the modules, tensors and optimizers that it closes over."""
    if not isinstance(function, types.FunctionType) or not function.__closure__ or id(function) in memo:
        return memo.get(id(function), function)
    memo[id(function)] = function  # for one that refers to itself

    def copied(cell: types.CellType) -> types.CellType:
        with suppress(ValueError):  # an empty cell
            if any(isinstance(leaf, _WITH_STATE) for leaf in tree_leaves(cell.cell_contents)):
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
