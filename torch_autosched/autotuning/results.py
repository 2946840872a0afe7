"""What one run of a config left in memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from torch_autosched.autotuning.closeness import are_close, closeness, scale_of
from torch_autosched.autotuning.copies import Contents, as_numbers
from torch_autosched.lowering.ir.target import HOST

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_UNTOUCHED, _MOVED = 0, 2  # and 1 for an element that was written, but is close to what it was


@dataclass
class Result:
    """The dicts are by a storage's number, and have only those that changed.

    `marks` come from a second run, on other values. A new output often has the memory of an earlier one, and so holds
    the right answer already. Only that second run then shows what a config leaves unwritten.
    """

    contents: dict[int, Tensor] = field(default_factory=dict)
    scales: dict[int, float] = field(default_factory=dict)
    marks: dict[int, Tensor] = field(default_factory=dict)
    overrun: str | None = None

    def add_content(self, number: int, before: Tensor, after: Tensor, dtype: torch.dtype) -> None:
        self.contents[number] = after.clone()
        bits = _BITS[dtype.itemsize]
        written = as_numbers(after, bits)[as_numbers(after, bits) != as_numbers(before, bits)]
        self.scales[number] = scale_of(written.view(dtype))

    def add_marks(self, number: int, before: Tensor, after: Tensor, dtype: torch.dtype, tolerance: float) -> None:
        is_written = as_numbers(after, _BITS[dtype.itemsize]) != as_numbers(before, _BITS[dtype.itemsize])
        values = as_numbers(after, dtype), as_numbers(before, dtype)
        is_close = torch.cat(list(closeness(*values, self.scales.get(number, 0.0), tolerance)))
        self.marks[number] = is_written.to(torch.int8) + (is_written & ~is_close)

    @property
    def written(self) -> int:
        return sum(int(marks.count_nonzero()) for marks in self.marks.values())

    def difference(self, other: Result, originals: Contents, tolerance: float) -> str | None:
        """An argument in which the two differ."""
        for number in sorted({*self.contents, *other.contents, *self.marks, *other.marks}):
            storage, before = originals.storages[number], originals.contents[number]
            ours, theirs = (as_numbers(one.contents.get(number, before), storage.dtype) for one in (self, other))
            scale = min((one.scales[number] for one in (self, other) if number in one.scales), default=0.0)
            nothing = torch.tensor(_UNTOUCHED, dtype=torch.int8)
            a, b = (one.marks.get(number, nothing).to(storage.device) for one in (self, other))
            if not are_close(ours.to(storage.device), theirs, scale, tolerance) or ((a - b).abs() == _MOVED).any():
                return storage.name
        return None if self.overrun == other.overrun else self.overrun or other.overrun

    def save(self, path: Path) -> None:
        torch.save(vars(self), path)

    @staticmethod
    def load(path: Path) -> Result:
        """Into the host's memory, as it is needed."""
        return Result(**torch.load(path, map_location=HOST, mmap=True, weights_only=True))
