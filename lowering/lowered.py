"""Generated source, with all that a process needs to compile and launch it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.index import Size
from torch_autosched.lowering.target import Target

# Each of a kernel's buffers and then sizes, as the position of a number in a list, and what to add to it.
Places = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Launch:
    """One Triton kernel. `arguments` are positions in `Lowered.buffers` followed by `Lowered.sizes`."""

    name: str
    source: str
    arguments: tuple[int, ...]
    grid: tuple[int, int, int]
    num_warps: int
    num_stages: int


@dataclass(frozen=True)
class Lowered:
    """Two schedules that lower to equal values of this class are the same kernel."""

    target: Target
    source: str
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    workspaces: tuple[Buffer, ...]
    sizes: tuple[Size, ...]
    launches: tuple[Launch, ...] = ()  # C source has one entry point instead

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.inputs + self.outputs + self.workspaces
