"""The kernels of several tasks as one call, to be timed against the task that does all their work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from torch_autosched.lowering.codegen.lowered import Lowered
from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.runtime.launcher import Call, Launcher

# For each input of a piece, a value and an offset into it. Values are the whole's inputs, then each piece's results.
Wiring = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Pieces:
    """It stands in the place of a task's library call. Only its time counts, as each kernel has passed its check."""

    inputs: tuple[Buffer, ...]
    kernels: Sequence[Lowered]
    wirings: Sequence[Wiring]

    def prepared(self, inputs: list[Tensor]) -> list[Tensor]:
        """What it is to be called with: the inputs, and then the results of all its preparations."""
        results = (prepare(*(inputs[value] for value in values)) for prepare, values in self._preparations)
        return inputs + [tensor for tensors in results for tensor in tensors]

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        return self._launcher(*tensors)

    @cached_property
    def _preparations(self) -> list[tuple[Launcher, list[int]]]:
        pairs = ((kernel.preparation, wiring) for kernel, wiring in zip(self.kernels, self.wirings))
        return [(Launcher.of_part(early), [n for n, _ in early.select(wiring)]) for early, wiring in pairs if early]

    @cached_property
    def _launcher(self) -> Launcher:
        early = [kernel.preparation.outputs if kernel.preparation else () for kernel in self.kernels]
        arguments, calls = list(self.inputs), []
        count, prepared = len(arguments), sum(map(len, early))
        for kernel, wiring, buffers in zip(self.kernels, self.wirings, early):
            values = [(value if value < count else value + prepared, offset) for value, offset in wiring]
            values += [(len(arguments) + n, 0) for n in range(len(buffers))]
            arguments += buffers
            calls.append(Call(kernel, kernel.select(values), {}))
        end = len(arguments) + sum(len(kernel.outputs) for kernel in self.kernels)
        results = range(end - len(self.kernels[-1].outputs), end)
        return Launcher([(buffer, {}) for buffer in arguments], calls, results)
