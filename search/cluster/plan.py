"""What each node of a cluster can do, and so which builders and runners it gets."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module, metadata
from pathlib import Path

from torch_autosched.lowering.backends.host import processor
from torch_autosched.lowering.backends.interface import backend_of
from torch_autosched.lowering.ir.target import NO_DEVICE, Target

Cores = tuple[int, ...]
_BUILDERS_FOR_EACH_RUNNER = 16


@dataclass(frozen=True)
class Machine:
    boot: str  # shared by nodes on one machine
    cores: tuple[Cores, ...]  # the hardware threads of each
    processor: str
    instructions: tuple[str, ...]
    software: Mapping[str, str]

    @staticmethod
    def here(targets: Sequence[Target]) -> Machine:
        """As far as these targets depend on it."""
        ours, instructions = import_module(__name__.partition(".")[0]).__version__, list[str]()
        software = {"torch-autosched": ours} | {name: metadata.version(name) for name in ("torch", "triton")}
        for target in targets:
            toolchain = backend_of(target).toolchain(target)
            software |= toolchain.software
            instructions += toolchain.instructions
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return Machine(boot, _cores(), processor().name, tuple(instructions), software)

    def difference(self, driver: Machine) -> str | None:
        """The driver compiles the winners again, so what was checked must have been made by the same software."""
        found = ((name, self.software[name], wanted) for name, wanted in driver.software.items())
        return ", ".join(f"its {name} is {own}, not {wanted}" for name, own, wanted in found if own != wanted) or None


def _cores() -> tuple[Cores, ...]:
    siblings: dict[str, Cores] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        listing = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        core = listing.read_text() if listing.exists() else str(cpu)
        siblings[core] = (*siblings.get(core, ()), cpu)
    return tuple(siblings.values())


@dataclass(frozen=True)
class Seat:
    """One actor's reservation. It has a builder for each of its CPUs, since building and timing alternate."""

    cpus: int
    runs: Target | None = None  # on the processor
    cores: Cores = ()
    gpu_kind: str | None = None  # of the target that its GPU is, if it has one

    @property
    def has_gpu(self) -> bool:
        return self.gpu_kind is not None


class Planner:
    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets, self._driver = targets, Machine.here(targets)
        self._cores_given: Counter[str] = Counter()  # on each machine
        self._runners = self._builders = 0

    def obstacle(self, machine: Machine) -> str | None:
        return machine.difference(self._driver)

    def seats(self, machine: Machine, cpus: int, gpus: int) -> list[Seat]:
        """The runners come first. Builders get the CPUs that are left, as far as there is work for them."""
        kind = next((target.kind for target in self._targets if not target.is_on_host), None)
        seats = [Seat(int(gpu < cpus), gpu_kind=kind) for gpu in range(gpus)] if kind else []
        seats += self._on_the_processor(machine, cpus - sum(seat.cpus for seat in seats))
        self._runners += len(seats)
        wanted = _BUILDERS_FOR_EACH_RUNNER * max(1, self._runners) - self._builders
        builders = max(0, min(wanted, cpus - sum(seat.cpus for seat in seats)))
        self._builders += builders
        return seats + [Seat(1)] * builders

    def _on_the_processor(self, machine: Machine, cpus: int) -> Iterator[Seat]:
        """Each runner gets whole cores. The targets take turns to get one."""
        is_alike = (machine.processor, machine.instructions) == (self._driver.processor, self._driver.instructions)
        waiting, free = [t for t in self._targets if t.is_on_host and is_alike], len(machine.cores)
        while waiting:
            target = waiting.pop(0)
            threads = backend_of(target).host_threads(target)
            count = min(threads, len(machine.cores))
            if threads <= min(cpus, sum(map(len, machine.cores))) and count <= free:
                first = self._cores_given[machine.boot]
                cores = (machine.cores[n % len(machine.cores)] for n in range(first, first + count))
                yield Seat(threads, target, tuple(cpu for core in cores for cpu in core))
                self._cores_given[machine.boot] += count
                waiting, cpus, free = [*waiting, target], cpus - threads, free - count


def suits(offered: Target, wanted: Target) -> bool:
    """A driver without a GPU asks for any of an architecture."""
    if wanted.hardware == NO_DEVICE:
        return offered.hardware != NO_DEVICE and replace(offered, hardware=NO_DEVICE).key == wanted.key
    return offered.key == wanted.key
