"""One call of a `forward`, taken apart into the numbers that may vary and an outline of all the rest."""

from __future__ import annotations

import copy
import types
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from torch_autosched.capture.entry import dimension_order
from torch_autosched.capture.modes import Modes
from torch_autosched.comparing.sharing import is_plain
from torch_autosched.torch_internals import carry_static_address, without_modes

_DEEPEST = 10  # of containers and objects, one inside another


class Leaf(NamedTuple):
    """A value among a call's arguments, which is `holder[path[-1]]`."""

    path: tuple[Hashable, ...]
    holder: Any
    value: Any


class Place(NamedTuple):
    """Of a number in a call: a dimension of the tensor at `path`, or with no `dim` an integer there."""

    path: tuple[Hashable, ...]
    dim: int | None


@dataclass(frozen=True, eq=False)
class Call:
    module: str  # its path in the model
    args: list[Any]
    kwargs: dict[str, Any]
    modes: Modes

    @cached_property
    def leaves(self) -> list[Leaf]:
        return list(_leaves({"args": self.args, "kwargs": self.kwargs}, (), set()))

    @cached_property
    def numbers(self) -> dict[Place, int]:
        found: dict[Place, int] = {}
        for leaf in self.leaves:
            if is_plain(leaf.value):
                found |= {Place(leaf.path, dim): size for dim, size in enumerate(leaf.value.shape)}
            elif _is_changeable_integer(leaf):
                found[Place(leaf.path, None)] = leaf.value
        return found

    @cached_property
    def outline(self) -> Hashable:
        """Equal for calls that differ only in their numbers, their values, or their use of inference mode."""
        first_paths: dict[int, Hashable] = {}  # they tell which of the tensors are one and the same

        def described(leaf: Leaf) -> Any:
            value = leaf.value
            if is_plain(value):
                empty_dims = tuple(size == 0 for size in value.shape)
                same_as = first_paths.setdefault(id(value), leaf.path)
                return value.dtype, value.device, value.requires_grad, empty_dims, same_as
            is_a_choice = isinstance(value, int | torch.dtype) or (isinstance(value, str) and value.isidentifier())
            return value if is_a_choice and not _is_changeable_integer(leaf) else type(value)

        modes = replace(self.modes, is_inference_mode=False)
        return self.module, modes, tuple((leaf.path, described(leaf)) for leaf in self.leaves)

    def copied(self) -> Call:
        return self.resized(self.numbers)

    def resized(self, numbers: dict[Place, int], has_values: bool = True) -> Call:
        """A copy with other numbers. Its tensors are dense, and repeat these ones' values where they are larger."""
        copies: dict[int, Any] = {}
        with without_modes(), torch.inference_mode(False), torch.no_grad():
            for path, _, value in self.leaves:
                if is_plain(value) and id(value) not in copies:
                    shape = [numbers[Place(path, dim)] for dim in range(value.dim())]
                    copies[id(value)] = _resized(value, shape, has_values)
                elif isinstance(value, torch.nn.Module):
                    copies[id(value)] = value
            args, kwargs = copy.deepcopy((self.args, self.kwargs), copies)
        for leaf in filter(_is_changeable_integer, _leaves({"args": args, "kwargs": kwargs}, (), set())):
            if leaf.value != (number := numbers.get(Place(leaf.path, None), leaf.value)):
                leaf.holder[leaf.path[-1]] = number
        return Call(self.module, args, kwargs, self.modes)


def _leaves(value: Any, path: tuple[Hashable, ...], seen: set[int]) -> Iterator[Leaf]:
    """Objects, such as a cache and its layers, are entered through their attributes."""
    seen.add(id(value))
    holder = value if isinstance(value, dict | list | tuple) else vars(value)
    for key, inner in holder.items() if isinstance(holder, dict) else enumerate(holder):
        is_code = callable(inner) or isinstance(inner, torch.Tensor | types.ModuleType)
        is_container = isinstance(inner, dict | list | tuple) or (hasattr(inner, "__dict__") and not is_code)
        if is_container and id(inner) not in seen and len(path) < _DEEPEST:
            yield from _leaves(inner, (*path, key), seen)
        else:
            yield Leaf((*path, key), holder, inner)


def _is_changeable_integer(leaf: Leaf) -> bool:
    return type(leaf.value) is int and not isinstance(leaf.holder, tuple)


def _resized(tensor: torch.Tensor, shape: Sequence[int], has_values: bool) -> torch.Tensor:
    result = torch.empty_permuted(shape, dimension_order(tensor), dtype=tensor.dtype, device=tensor.device)
    if has_values:
        values = tensor
        for dim, (size, wanted) in enumerate(zip(tensor.shape, shape)):
            if wanted > size:
                values = values.index_select(dim, torch.arange(wanted, device=tensor.device) % size)
            values = values.narrow(dim, 0, wanted)
        result.copy_(values)
    if isinstance(tensor, torch.nn.Parameter):
        result = torch.nn.Parameter(result, tensor.requires_grad)
    carry_static_address(tensor, result)
    return result.requires_grad_(tensor.requires_grad)
