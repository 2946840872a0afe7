"""What the user's `reference` says that a launch should give."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor

from torch_autosched.autotuning.bench import Setup
from torch_autosched.autotuning.closeness import are_close, scale_of
from torch_autosched.autotuning.copies import Contents, Copies, Slot, slots_in, tensors_in
from torch_autosched.autotuning.results import Result, bits_of
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.torch_internals import version_of


class Expectation:
    """The reference may write its arguments as the kernel does, or return the results, with their names or without."""

    def __init__(self, reference: Callable[..., Any], arguments: dict[str, Any], copies: Copies, setup: Setup) -> None:
        self._setup, self._outputs = setup, set[int]()
        self._originals: Contents = copies.originals
        self._slots = {name: slots_in(value) for name, value in self._originals.with_slots(arguments).items()}
        given = copies.with_tensors(self._originals.with_slots(arguments))
        versions = list(map(version_of, copies.contents))
        returned = _call(reference, given)
        touched = {number for number, content in enumerate(copies.contents) if version_of(content) != versions[number]}
        checked = [(name, slot) for name, slots in self._slots.items() for slot in slots if self._parts_of(name, slot)]
        changed = [(name, slot) for name, slot in checked if not _is_same(slot, copies)]
        # It may have written what was there already.
        touched -= {slot.storage for _, slot in changed}
        self._expected: list[tuple[str | None, Tensor]] = [
            (name, slot.view_of(copies.contents[slot.storage]).clone())
            for name, slot in checked
            if (name, slot) in changed or slot.storage in touched
        ]
        if isinstance(returned, Mapping) and (unknown := returned.keys() - arguments.keys()):
            raise AutoschedError(f"the reference returns {unknown.pop()!r}, which is no argument of the kernel")
        for name, value in returned.items() if isinstance(returned, Mapping) else [(None, returned)]:
            self._expected += [(name, tensor.clone()) for tensor in tensors_in(value)]
        if not self._expected:
            raise AutoschedError("the reference neither returns a tensor nor writes one of its arguments")
        for name, tensor in self._expected:
            if not self._places(name, tensor):
                raise AutoschedError(
                    f"the reference gives a tensor of shape {list(tensor.shape)}, which fits no argument"
                )

    def is_met_by(self, result: Result) -> bool:
        """One without a name must be in an argument that the kernel writes, as an input may well be close to it."""
        self._outputs |= {*result.scales, *result.marks}

        def holds(name: str, slot: Slot, expected: Tensor, is_named: bool) -> bool:
            parts = self._parts_of(name, slot)
            if not is_named and not parts & self._outputs:
                return False
            got = slot.view_of(result.contents.get(slot.storage, self._originals.contents[slot.storage]))
            least = max((result.least_scales.get(part, 0.0) for part in parts), default=0.0)
            return are_close(got, expected, max(scale_of(expected), least), self._setup.tolerance)

        return all(
            any(holds(*place, tensor, bool(name)) for place in self._places(name, tensor))
            for name, tensor in self._expected
        )

    def _parts_of(self, name: str, slot: Slot) -> set[int]:
        parts = enumerate(self._setup.parts)
        return {number for number, part in parts if part.storage == slot.storage and name in part.names}

    def _places(self, name: str | None, expected: Tensor) -> list[tuple[str, Slot]]:
        places = ((one, slot) for one in ([name] if name else self._slots) for slot in self._slots[one])
        return [(one, slot) for one, slot in places if prod(slot.shape) == expected.numel()]


def _is_same(slot: Slot, copies: Copies) -> bool:
    ours, original = (slot.view_of(one.contents[slot.storage]) for one in (copies, copies.originals))
    return torch.equal(bits_of(ours), bits_of(original))


def _call(reference: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """By name if it uses the kernel's names. Otherwise it gets as many as it needs, in the kernel's order."""
    try:
        parameters = inspect.signature(reference).parameters.values()
    except ValueError:
        raise AutoschedError(f"the reference {reference!r} has no signature; wrap it in a lambda") from None
    kinds = {parameter.kind for parameter in parameters}
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    needed = [p.name for p in named if p.default is p.empty]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return reference(*arguments.values())
    if not arguments.keys() >= set(needed):
        return reference(*list(arguments.values())[: len(needed)])
    if inspect.Parameter.VAR_KEYWORD in kinds:
        return reference(**arguments)
    return reference(**{p.name: arguments[p.name] for p in named if p.name in arguments})
