"""Read back what a kernel has written in place."""

from collections.abc import Mapping

import torch
from torch import Tensor

from torch_autosched.lowering.ir.expr import Buffer, Gather, Load, accessed
from torch_autosched.lowering.ir.write import Write
from torch_autosched.search.measure.checking.reference import index_values
from torch_autosched.search.measure.checking.slicing import Box, whole


def offsets_written(write: Write, box: Box, inputs: Mapping[Buffer, Tensor]) -> Tensor:
    """Where in its destination each element of this part of the source goes."""
    region, device = dict(zip(write.axes, box)), next(iter(inputs.values())).device

    def offsets_of(place: Load | Gather) -> Tensor:
        offsets = index_values(accessed(place).offset, region, device)
        for position, size, step in place.lookups if isinstance(place, Gather) else ():
            assert isinstance(position, Load) and isinstance(size, int) and isinstance(step, int)
            offsets = offsets + _flat(position.buffer, inputs)[offsets_of(position)].long() % size * step
        return offsets

    return offsets_of(write.place).expand([len(side) for side in box])


def _flat(buffer: Buffer, inputs: Mapping[Buffer, Tensor]) -> Tensor:
    return inputs[buffer].as_strided([buffer.span], [1])


class WrittenElements:
    """The elements that one write goes to, with the values that they have before it."""

    def __init__(self, write: Write, inputs: Mapping[Buffer, Tensor]) -> None:
        self._write, self._memory = write, _flat(write.destination, inputs)
        self._offsets = offsets_written(write, whole(write.source.shape), inputs)
        self._before = self._memory[self._offsets].clone()  # an index with no dimensions gives a view

    @property
    def contested(self) -> Tensor | None:
        """The source's elements that share their place with another, so that either may be found there."""
        if not isinstance(self._write.place, Gather) or self._write.reducer or self._write.in_order:
            return None
        ordered, order = self._offsets.flatten().sort()
        repeats = torch.nn.functional.pad(ordered[1:] == ordered[:-1], (1, 1))
        shared = torch.empty_like(repeats[1:]).scatter_(0, order, repeats[1:] | repeats[:-1])
        return shared.view(self._offsets.shape)

    def move_to(self, output: Tensor) -> None:
        """The destination gets its old values back, so any change that remains in it was a stray write."""
        output.copy_(self._memory[self._offsets])
        self._memory[self._offsets] = self._before
