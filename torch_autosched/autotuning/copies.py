"""Copies of a launch's tensors. Whole storages are copied, since a kernel may reach all of one from any view of it."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

_GUARD_BYTES = 4096  # on either side, where a write shows that the kernel overruns
_GUARD = 1  # each byte of it, which is next to nothing as a float


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor among the arguments."""

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def span(self) -> tuple[int, int]:
        """In bytes."""
        reach = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        return self.offset * self.dtype.itemsize, (self.offset + reach * all(self.shape)) * self.dtype.itemsize

    def view_of(self, content: Tensor) -> Tensor:
        typed = as_numbers(content, self.dtype)
        return typed.as_strided(self.shape, self.strides, typed.storage_offset() + self.offset)


class Storage(NamedTuple):
    name: str  # of the first argument in it
    device: torch.device
    is_pinned: bool


class Part(NamedTuple):
    """Bytes of a storage that are compared as numbers of one type."""

    names: tuple[str, ...]  # of the arguments there
    storage: int
    dtype: torch.dtype
    start: int = 0
    end: int | None = None

    @property
    def label(self) -> str:
        return " or ".join(self.names)

    def numbers(self, content: Tensor) -> Tensor:
        return as_numbers(content[self.start : self.end], self.dtype)


def checked_parts(slots: Mapping[str, Sequence[Slot]], unchecked: Collection[str]) -> list[Part]:
    """A whole storage, unless the arguments that share it differ in their types or in being checked."""
    sharing = defaultdict(list)
    for name, own in slots.items():
        for slot in own:
            sharing[slot.storage].append((name, slot))
    parts = []
    for number, users in sharing.items():
        if len({(slot.dtype, name in unchecked) for name, slot in users}) == 1:
            names = tuple(dict.fromkeys(name for name, _ in users))
            parts += [] if users[0][0] in unchecked else [Part(names, number, users[0][1].dtype)]
        else:
            parts += [Part((name,), number, slot.dtype, *slot.span) for name, slot in users if name not in unchecked]
    return parts


def replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Also inside containers, and in Triton's descriptors and reinterpreted tensors, which have a `base`."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, dict):
        return {name: replaced(item, kind, replace) for name, item in value.items()}
    if isinstance(value, tuple | list):
        items = [replaced(item, kind, replace) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(getattr(value, "base", None), kind):
        vars(twin := copy.copy(value)).update(replaced(vars(value), kind, replace))
        return twin
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    replaced(value, Tensor, found.append)
    return [tensor for tensor in found if tensor.untyped_storage().nbytes()]


def slots_in(value: Any) -> list[Slot]:
    found: list[Slot] = []
    replaced(value, Slot, found.append)
    return found


def as_numbers(content: Tensor, dtype: torch.dtype) -> Tensor:
    return content[: len(content) - len(content) % dtype.itemsize].view(dtype)


class Contents:
    """The bytes of each storage."""

    def __init__(self, storages: Sequence[Storage], contents: Sequence[Tensor]) -> None:
        self.storages, self.contents = storages, contents

    @staticmethod
    def of(arguments: dict[str, Any]) -> Contents:
        """The caller's own memory."""
        found: dict[int, tuple[Storage, Tensor]] = {}
        for name, tensor in ((name, tensor) for name, value in arguments.items() for tensor in tensors_in(value)):
            content = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
            is_pinned = tensor.is_cpu and torch.cuda.is_initialized() and tensor.is_pinned()
            found.setdefault(_address(tensor), (Storage(name, tensor.device, is_pinned), content))
        return Contents([storage for storage, _ in found.values()], [content for _, content in found.values()])

    def with_slots(self, value: Any) -> Any:
        numbers = {_address(content): number for number, content in enumerate(self.contents)}

        def slot(tensor: Tensor) -> Slot | Tensor:
            if (number := numbers.get(_address(tensor))) is None:
                return tensor
            offset = int(tensor.storage_offset() - self.contents[number].storage_offset() // tensor.element_size())
            return Slot(number, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

        return replaced(value, Tensor, slot)

    def with_tensors(self, value: Any) -> Any:
        return replaced(value, Slot, lambda slot: slot.view_of(self.contents[slot.storage]))


class Copies(Contents):
    def __init__(self, originals: Contents) -> None:
        self.originals = originals
        self._guarded = [
            torch.empty(len(content) + 2 * _GUARD_BYTES, dtype=torch.uint8, device=s.device, pin_memory=s.is_pinned)
            for s, content in zip(originals.storages, originals.contents)
        ]
        super().__init__(originals.storages, [whole[_GUARD_BYTES:-_GUARD_BYTES] for whole in self._guarded])

    def restore(self) -> None:
        for whole, content, original in zip(self._guarded, self.contents, self.originals.contents):
            whole[:_GUARD_BYTES] = whole[-_GUARD_BYTES:] = _GUARD
            content.copy_(original)

    def changed(self) -> list[int]:
        pairs = enumerate(zip(self.contents, self.originals.contents))
        return [number for number, (content, original) in pairs if not torch.equal(content, original)]

    def overrun(self) -> str | None:
        """The argument beside which something was written."""
        for storage, whole in zip(self.storages, self._guarded):
            guards = torch.cat([whole[:_GUARD_BYTES], whole[-_GUARD_BYTES:]])
            if not torch.equal(guards, torch.full_like(guards, _GUARD)):
                return storage.name
        return None


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
