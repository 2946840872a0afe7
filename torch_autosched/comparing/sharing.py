"""Copies of tensors that share the originals' memory until something writes to them."""

from __future__ import annotations

import copy
import inspect
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from torch_autosched.torch_internals import (
    FakeTensor,
    OpOverload,
    TorchDispatchMode,
    has_storage,
    schema_of,
    storage_id,
    tree_leaves,
    without_modes,
)

aten = torch.ops.aten
# Small state, such as a counter or a bias, is the likeliest to be written in some way that the mode cannot see.
_ALWAYS_COPIED_BYTES, _ALWAYS_COPIED_PARAMETER_BYTES = 1 << 20, 64 << 10
_FRAMES_TO_THE_CALLER = 8  # past those that PyTorch puts around a mode
_WRITTEN_WITHOUT_SAYING = ("running_mean", "running_var")  # by batch norm, whose schema does not mark them


class _Loan(NamedTuple):
    lender: int  # the `storage_id` of the originals
    storage: UntypedStorage  # another object for the same memory, so that only twins have it
    twins: list[Tensor]


class CopyOnWrite(TorchDispatchMode):
    """Makes twins under `copying`. While it is entered, a twin moves to memory of its own just before a write.

    The storages whose ids are in `written` are copied at once. Their twins are safe to write without this mode.
    """

    supports_higher_order_operators = True  # they are functional, and pass through

    def __init__(self, written: Collection[int], copies_all: bool = False) -> None:
        super().__init__()
        self.written, self._copies_all = set(written), copies_all
        self._is_copying = False
        self._loans: dict[int, _Loan] = {}  # by the id of the twins' storage
        self._storages: dict[int, UntypedStorage] = {}  # for new twins, by the id of the originals'

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Dynamo then compiles as if the mode were absent, and the mode sees what the compiled code runs."""
        return True

    @contextmanager
    def copying(self) -> Iterator[None]:
        """For `copy.deepcopy`. Parameters and tensor subclasses copy themselves by `clone`; others by their storage."""
        self._is_copying = True
        try:
            with self, _CopyingTensors(self):
                yield
        finally:
            self._is_copying = False

    def shares(self, tensor: Tensor, above_bytes: int) -> bool:
        return not self._copies_all and can_share(tensor) and tensor.untyped_storage().nbytes() > above_bytes

    def twin(self, tensor: Tensor) -> Tensor:
        lender, source = storage_id(tensor), tensor.untyped_storage()
        with without_modes():
            if lender not in self._storages:
                self._storages[lender] = source.clone() if lender in self.written else source[0 : source.nbytes()]
            twin = _moved(torch.empty(0, dtype=tensor.dtype, device=tensor.device), self._storages[lender], tensor)
        if lender not in self.written:
            self._loans.setdefault(storage_id(twin), _Loan(lender, self._storages[lender], [])).twins.append(twin)
        return twin

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(is_wrapper(kind) and kind is not FakeTensor for kind in types):
            return NotImplemented  # it comes back as operators on the tensors inside
        if self._is_copying and func is aten.clone.default and self.shares(args[0], _ALWAYS_COPIED_PARAMETER_BYTES):
            return self.twin(args[0])
        for tensor in filter(is_plain, written_by(func, args, kwargs)):
            if (loan := self._loans.get(storage_id(tensor))) and loan.lender not in self.written:
                self.written.add(loan.lender)
                self._storages[loan.lender] = loan.storage.clone()
                for twin in loan.twins:
                    self._follow(twin)
        if self.written:  # a view that the call took before the write moves when it is next used
            for tensor in filter(is_plain, tree_leaves((args, kwargs))):
                self._follow(tensor)
        return func(*args, **kwargs)

    def _follow(self, tensor: Tensor) -> None:
        if (loan := self._loans.get(storage_id(tensor))) and loan.lender in self.written:
            _moved(tensor, self._storages[loan.lender], tensor)


class _CopyingTensors(TorchFunctionMode):
    def __init__(self, sharing: CopyOnWrite) -> None:
        super().__init__()
        self._sharing = sharing

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        tensor, memo = args
        if not tensor.is_leaf:  # PyTorch refuses to deep-copy a tensor that autograd computed
            with torch.enable_grad():
                return tensor.detach().requires_grad_().clone()
        if is_wrapper(type(tensor)) and not isinstance(tensor, FakeTensor):
            with self:  # so that it finds twins of the tensors inside it, where it would copy them
                copy.deepcopy([part for part in vars(tensor).values() if isinstance(part, Tensor)], memo)
        if type(tensor) is not Tensor or not self._sharing.shares(tensor, _ALWAYS_COPIED_BYTES):
            return func(*args)
        memo[id(tensor)] = twin = self._sharing.twin(tensor).requires_grad_(tensor.requires_grad)
        with self:
            twin.grad, twin.__dict__ = copy.deepcopy((tensor.grad, tensor.__dict__), memo)
        return twin


def is_wrapper(kind: type) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def is_plain(value: object) -> bool:
    """Whether it is a tensor with one storage of its own."""
    if not isinstance(value, Tensor) or is_wrapper(type(value)):
        return False
    return value.layout == torch.strided and not value.is_nested and has_storage(value)


def can_share(tensor: Tensor) -> bool:
    if not is_plain(tensor) or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return False
    return (tensor.is_cpu or tensor.is_cuda) and tensor.numel() > 0


def _moved(tensor: Tensor, storage: UntypedStorage, like: Tensor) -> Tensor:
    return tensor.set_(storage, like.storage_offset(), like.shape, like.stride())  # type: ignore[call-overload]


def written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    if operator is aten.detach.default:  # all that can be seen of `Tensor.numpy`, whose array may then be written
        callers = islice(traceback.walk_stack(inspect.currentframe()), _FRAMES_TO_THE_CALLER)
        return [args[0]] if args[0].is_cpu and any("numpy" in frame.f_code.co_names for frame, _ in callers) else []
    written = _written_arguments(operator) if isinstance(operator, OpOverload) else ()
    return tree_leaves([args[position] if position < len(args) else kwargs.get(name) for position, name in written])


@cache
def _written_arguments(operator: OpOverload) -> list[tuple[int, str]]:
    is_in_place_collective = operator.namespace == "c10d" and operator.overloadpacket.__name__.endswith("_")
    return [
        (position, argument.name)
        for position, argument in enumerate(schema_of(operator).arguments)
        if (argument.alias_info and argument.alias_info.is_write)
        or argument.name in _WRITTEN_WITHOUT_SAYING
        or is_in_place_collective  # their schemas mark nothing either
    ]
