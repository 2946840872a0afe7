"""Where kernels run, and what shared code may ask about that."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch_autosched.lowering.ir.intrinsic import Intrinsic

HOST = "cpu"  # torch's name for the device whose tensors are in the process's own memory
NO_DEVICE = "no device"  # the hardware of a target that can be compiled for, but is not in this machine
SIMULATED = "Simulated "  # starts the name of a GPU whose times are invented, such as the one in the tests


@dataclass(frozen=True)
class AnnotationKey:
    values: Collection[Any]
    on: tuple[type, ...]  # `Block`, `Loop` or both
    needs_a_loop: bool = False  # it goes to the compiler, which can do nothing with it in a kernel that has none


@dataclass(frozen=True)
class Abilities:
    """What a back end can do, as plain facts. Shared code asks these, and never which back end it is.

    `Backend` adds the steps that make and run code. They take nests, so they are defined above the IR.
    """

    name: ClassVar[str]  # as the option `target` takes it
    language: ClassVar[str]  # of its source, as `Kernel.stage` takes it
    device: ClassVar[str] = HOST  # the type of torch device that holds its tensors
    annotation_keys: ClassVar[Mapping[str, AnnotationKey]] = {}
    intrinsics: ClassVar[Sequence[Intrinsic]] = ()  # the fastest first
    has_grid: ClassVar[bool] = False  # its kernels are launched as programs that share no registers
    lays_out_tiles: ClassVar[bool] = False  # its compiler, and not the schedule, decides how local values are stored
    has_tf32: ClassVar[bool] = False
    emulator: ClassVar[str | None] = None  # what runs its kernels, if that says nothing of their real speed

    def key(self, target: Target) -> str:
        """It starts with the name and a slash. Later parts should matter less to which schedule is best."""
        return f"{self.name}/{target.hardware}"


@dataclass(frozen=True)
class Target:
    """A back end on one piece of hardware.

    `hardware` names what times are measured on. `limits` describes it, in a form that only that back end's own code
    reads. `compiler` is a version, where another would make other code of the same source.
    """

    backend: Abilities
    hardware: str
    limits: Hashable = None
    device_index: int = 0
    compiler: str = ""

    @property
    def kind(self) -> str:
        return self.backend.name

    @property
    def device(self) -> str:
        return self.backend.device

    @property
    def intrinsics(self) -> tuple[str, ...]:
        """The names that `tensorize` takes."""
        return tuple(intrinsic.name for intrinsic in self.backend.intrinsics)

    @property
    def is_on_host(self) -> bool:
        """Otherwise it has memory of its own, and can time one kernel while the host compiles the next."""
        return self.device == HOST

    @property
    def is_emulated(self) -> bool:
        return self.backend.emulator is not None

    @property
    def key(self) -> str:
        """Times are comparable only between targets with the same key."""
        return self.backend.key(self)

    def likeness(self, key: str) -> int:
        """How well what was tuned for that key should suit this target. Its earlier parts count for more."""
        parts = zip(self.key.split("/", 3), key.split("/", 3))
        return sum(8 >> position for position, (ours, theirs) in enumerate(parts) if ours == theirs)

    # For users' own rules, which are written for hardware that they know.
    is_triton = property(lambda self: self.backend.language == "triton")
    gpu = cpu = property(lambda self: self.limits)
    triton = property(lambda self: self.compiler)


def kind_of(key: str) -> str:
    return key.partition("/")[0]


def is_simulated(key: str) -> bool:
    return f"/{SIMULATED}" in key
