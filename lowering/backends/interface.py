"""What a back end must do, and what it may. `docs/contributing.md` says how to add one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from torch_autosched.lowering.backends.host import processor
from torch_autosched.lowering.codegen.lowered import Entry, Lowered, Places, Resources
from torch_autosched.lowering.codegen.stages import Stage
from torch_autosched.lowering.codegen.writer import PythonWriter
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.target import Abilities, Target

if TYPE_CHECKING:
    from torch import Tensor


class Binary(NamedTuple):
    """A file in the cache. `content` compiles it unless it is there."""

    path: Path
    content: Callable[[], bytes]


class Toolchain(NamedTuple):
    """What two machines must have in common for one to build kernels for the other, or to time them."""

    software: Mapping[str, str]
    instructions: tuple[str, ...]


class Backend(Abilities, ABC):
    """One way to turn a nest into running code. It holds no state, and is pickled with each of its targets.

    A `part` is a kernel without its preparation, or a preparation. Compiling happens in processes that never import
    torch, so methods import it where they need it.
    """

    has_compiler: ClassVar[bool] = False  # whether `compile` does anything
    alignment: ClassVar[int] = 1  # in bytes, of the inputs that are marked as aligned
    architectures: ClassVar[Collection[str]] = ()  # that it can compile for without the hardware

    # Targets

    def target(self, arch: str | None, device_index: int) -> Target:
        """On this machine."""
        return Target(self, processor().name)

    def target_of_key(self, key: str) -> Target | None:
        """For a key that starts with this back end's name. None if the rest is malformed."""
        return Target(self, key.partition("/")[2])

    def host_threads(self, target: Target) -> int:
        """How many of the host's threads its kernels use."""
        return 1

    def conditions(self, key: str) -> list[str]:
        """What a report should say about a time, beside the name of the hardware."""
        return []

    # From a nest to something callable

    @abstractmethod
    def emit(self, nest: Nest, stage: Stage) -> Lowered:
        """The source of one stage. Raises LoweringError if the target cannot run it."""

    def compile(self, part: Lowered) -> list[Resources]:
        """Do the slow part of `load`, into the cache. Returns what each launch takes, if the compiler says."""
        return []

    def bundles(self, parts: Sequence[Lowered], builders: int) -> list[list[Lowered]]:
        """Groups of them that are quicker to compile together, and that keep so many builders busy."""
        return []

    def compile_bundle(self, parts: Sequence[Lowered]) -> None:
        """One of the `bundles`, after which `compile` finds each of its parts in the cache."""
        raise NotImplementedError(f"{type(self).__name__} makes bundles, so it must compile them")

    @abstractmethod
    def load(self, calls: Sequence[tuple[Lowered, Places]]) -> Entry:
        """A function that runs these parts in order."""

    def require_runnable(self) -> None:
        """Raise, with the remedy, if this machine cannot run its kernels."""
        return

    def make_ready(self, part: Lowered) -> None:
        """Do what the first call would, so that a machine that cannot launch it shows that now."""
        return

    # Memory for a call

    def scratch(self, size: int, device: Any) -> Tensor:
        """At least so many bytes, for the intermediates of one call."""
        import torch

        return torch.empty(size, dtype=torch.uint8, device=device)

    def prepare_results(self, results: Sequence[Tensor]) -> None:
        """Called with new tensors, just before kernels write all of them."""
        return

    # Looking inside

    def compiled_stages(self, target: Target) -> tuple[str, ...]:
        """The forms that the compiler takes a kernel through."""
        return ()

    def compiled_text(self, lowered: Lowered, stage: str) -> str:
        """At one of the `compiled_stages`."""
        raise NotImplementedError(f"{type(self).__name__} lists the stage {stage!r}, so it must give its text")

    def resources(self, lowered: Lowered) -> list[Resources]:
        raise AutoschedError(f"a {self.name} kernel reports no resources; it has only its source")

    def standalone(self, name: str, lowered: Lowered) -> Standalone:
        raise AutoschedError(f"a {self.name} kernel has no source that runs without this package")

    # Telling one compiler from another, and compiling on other machines

    def versions(self, target: Target) -> dict[str, str]:
        """Of its own software, to be stored with each time."""
        return {}

    def compiler_commands(self) -> tuple[str, ...]:
        """When one of these programs changes, a kernel that has failed is tried again."""
        return ()

    def toolchain(self, target: Target) -> Toolchain:
        return Toolchain({}, ())

    def binaries(self, part: Lowered) -> list[Binary]:
        """All that `compile` puts into the cache."""
        return []

    def for_any_builder(self, target: Target) -> Target:
        """The target, spelt out so that another machine compiles for it and not for itself."""
        return target

    # Running where there is no compiler

    def native_code(self, part: Lowered) -> dict[str, bytes]:
        """By name, all that `load` would have to compile. It needs no compiler for a part with this as its `native`."""
        return {}

    def needs(self, target: Target) -> dict[str, list[str]]:
        """What a machine must have to run the target's `native_code`: for each topic, some facts."""
        return {}


class Standalone(ABC):
    """A back end's share of a Python module that runs one kernel with nothing but PyTorch."""

    def __init__(self, name: str, lowered: Lowered) -> None:
        self.name, self.lowered = name, lowered

    @abstractmethod
    def heading(self) -> str:
        """Imports and constants. The rest of the module needs `torch` and `Sequence`."""

    def kernels(self) -> dict[str, str]:
        """The source of each function that the module defines before its launchers, by name."""
        return {}

    def helpers(self) -> list[Callable[..., Any]]:
        """Functions whose source the module holds a copy of."""
        return []

    def other_files(self) -> dict[str, str]:
        return {}

    @abstractmethod
    def device(self, first_input: str) -> str:
        """The code that gives the torch device to run on."""

    @abstractmethod
    def launch(self, part: Lowered, out: PythonWriter) -> None:
        """Write the call. Each of the part's buffers and sizes is in a variable already."""


def backend_of(target: Target) -> Backend:
    assert isinstance(target.backend, Backend)
    return target.backend
