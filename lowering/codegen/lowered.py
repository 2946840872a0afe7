"""Generated source, with all that a process needs to compile and launch it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.index import Size
from torch_autosched.lowering.ir.target import Target

# Each of a kernel's buffers and then sizes, as the position of a number in a list, and what to add to it.
Places = Sequence[tuple[int, int]]
# Runs kernels on a list of addresses and sizes. The addresses are on the given torch device.
Entry = Callable[[Sequence[int], Any], None]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Descriptor:
    """For the tensor memory accelerator: a view of a buffer, and the shape of the boxes that are moved."""

    view: Buffer
    block: tuple[int, ...]


@dataclass(frozen=True)
class Resources:
    """What one compiled Triton kernel takes: for each thread, and for shared memory, each program."""

    registers: int
    spill_bytes: int
    shared_bytes: int
    tensor_cores: str | None  # the instruction that its dots became
    asynchronous_copies: bool
    warnings: tuple[str, ...] = ()  # of the assembler, about the kernel's speed


@dataclass(frozen=True)
class Launch:
    """One Triton kernel. `arguments` are positions in `Lowered.buffers` followed by `Lowered.sizes`.

    After those it takes `descriptors`, each of the buffer at its position.
    """

    name: str
    source: str
    arguments: tuple[int, ...]
    grid: tuple[int, int, int]
    num_warps: int
    num_stages: int
    descriptors: tuple[tuple[int, Descriptor], ...] = ()
    needs_tensor_cores: bool = False  # it has a dot that should run on them
    has_assertions: bool = False
    fuses_multiplications: bool = False  # with the additions that follow them
    flushes_denormals: bool = False  # in exponentials that are weights under their maximum


@dataclass(frozen=True)
class Lowered:
    """Two schedules that lower to equal values of this class are the same kernel.

    A `preparation` computes some of the inputs from frozen ones, so its results may be kept between calls.
    """

    target: Target
    source: str
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    workspaces: tuple[Buffer, ...]
    sizes: tuple[Size, ...]
    launches: tuple[Launch, ...] = ()  # C source has one entry point instead
    preparation: Lowered | None = None
    positions: tuple[int, ...] = ()  # of the inputs, among the program's and then the preparation's outputs
    written: tuple[Buffer, ...] = ()  # those of the inputs that it changes
    # Its compiled code, as a back end's `native_code` gave it, where that is not to come from the cache.
    native: Mapping[str, bytes] | None = field(default=None, compare=False, repr=False)

    @property
    def parts(self) -> tuple[Lowered, ...]:
        return (self.preparation, self) if self.preparation else (self,)

    @property
    def whole_source(self) -> str:
        return "\n".join(part.source for part in self.parts)

    def select(self, values: Sequence[Value]) -> list[Value]:
        """Its inputs, from a value for each input of the program and then each output of the preparation."""
        return [values[position] for position in self.positions]

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.inputs + self.outputs + self.workspaces
