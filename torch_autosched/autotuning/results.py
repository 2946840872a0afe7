"""What one run of a config left in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torch_autosched.autotuning.closeness import are_close, closeness, least_scale, sample_of_written, scale_of
from torch_autosched.autotuning.copies import Contents, Copies, Part
from torch_autosched.lowering.ir.target import HOST

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_UNTOUCHED, _MOVED = 0, 2  # and 1 for an element that was written, but is close to what it was


class Difference(NamedTuple):
    name: str  # of an argument
    is_in_values: bool  # and not only in what was written


@dataclass
class Result:
    """`contents` has each storage that changed, by its number. The other dicts are by the number of a part.

    Marks come from a second run, on other values. A new output often has the memory of an earlier one, and so holds
    the right answer already. Only that second run then shows what a config leaves unwritten.
    """

    contents: dict[int, Tensor] = field(default_factory=dict)
    scales: dict[int, float] = field(default_factory=dict)
    least_scales: dict[int, float] = field(default_factory=dict)
    marks: dict[int, Tensor] = field(default_factory=dict)
    overrun: str | None = None

    @staticmethod
    def of(copies: Copies, parts: Sequence[Part], tolerance: float) -> Result:
        changed = {part.storage for part in parts}.intersection(copies.changed())
        result = Result({number: copies.contents[number].clone() for number in changed}, overrun=copies.overrun())
        written, inputs = {}, []
        for number, part in enumerate(parts):
            before, after = (part.numbers(one.contents[part.storage]) for one in (copies.originals, copies))
            if part.storage in changed and (is_written := bits_of(before) != bits_of(after)).any():
                sample = sample_of_written(bits_of(after), is_written).view(part.dtype)
                written[number] = scale_of(sample), int(is_written.count_nonzero())
            else:
                inputs.append((scale_of(before), before.numel()))
        for number, part in enumerate(parts):
            scale, count = written.get(number, (0.0, len(part.numbers(copies.contents[part.storage]))))
            result.least_scales[number] = least_scale(part.dtype, count, inputs, tolerance)
            if number in written:
                result.scales[number] = max(scale, result.least_scales[number])
        return result

    def add_marks(self, number: int, before: Tensor, after: Tensor, tolerance: float) -> None:
        if (is_written := bits_of(after) != bits_of(before)).any():
            is_close = torch.cat(
                list(closeness(after, before, self.scales.get(number, self.least_scales[number]), tolerance))
            )
            self.marks[number] = is_written.to(torch.int8) + (is_written & ~is_close)

    @property
    def written(self) -> int:
        """Elements, as far as either run shows."""
        return max(len(self.scales), sum(int(marks.count_nonzero()) for marks in self.marks.values()))

    def difference(
        self, other: Result, originals: Contents, parts: Sequence[Part], tolerance: float
    ) -> Difference | None:
        for number in sorted({*self.scales, *other.scales}):
            part, scale = parts[number], min(one.scales[number] for one in (self, other) if number in one.scales)
            before = originals.contents[part.storage]
            ours, theirs = (part.numbers(one.contents.get(part.storage, before)) for one in (self, other))
            if not are_close(ours, theirs, scale, tolerance):
                return Difference(part.label, True)
        if self.overrun != other.overrun:
            return Difference(self.overrun or str(other.overrun), True)
        for number in sorted({*self.marks, *other.marks}):
            nothing, device = (
                torch.tensor(_UNTOUCHED, dtype=torch.int8),
                originals.storages[parts[number].storage].device,
            )
            ours, theirs = (one.marks.get(number, nothing).to(device) for one in (self, other))
            if not ((ours - theirs).abs() < _MOVED).all():
                return Difference(parts[number].label, False)
        return None

    def save(self, path: Path) -> None:
        torch.save(vars(self), path)

    @staticmethod
    def load(path: Path) -> Result:
        """Into the host's memory, as it is needed."""
        return Result(**torch.load(path, map_location=HOST, mmap=True, weights_only=True))


def bits_of(numbers: Tensor) -> Tensor:
    """A NaN then equals itself."""
    return numbers.view(_BITS[numbers.element_size()])
