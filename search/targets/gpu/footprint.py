"""What one launch asks of a GPU, and how long that should take, from rooflines, waves and occupancy.

The constants were fitted to published times of Triton kernels on an A100 and an H100; see `docs/benchmarks.md`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch_autosched.lowering.backends.triton.gpus import Gpu
from torch_autosched.lowering.ir.index import ceil_div

MOST_REGISTERS = 255
BASE_REGISTERS = 28
LATENCY = 720  # cycles, of a load from memory
L2_BYTES_PER_CYCLE = 64  # into one multiprocessor
_L2_SPEEDUP = 3.0  # over memory, for the whole GPU
_MEMORY_SHARE = 0.82  # of the data sheet's bandwidth, which the best kernels reach
_LAUNCH_US = 4.0  # with the wait for its first loads and its last stores
_MOST_RESIDENT = 32  # programs on one multiprocessor
_TOLERATED_SPILL, _SPILL_COST = 1.1, 12  # past this excess of registers, the factor on the time grows by so much


@dataclass
class Footprint:
    """Cycles and `moved_bytes` are those of one program. The `least` figures are sure, and the others are guesses."""

    programs: int
    threads: int
    registers: float = BASE_REGISTERS
    shared_bytes: int = 0
    least_registers: float = 0
    least_shared_bytes: int = 0
    tensor_cycles: float = 0
    other_cycles: float = 0
    waiting_cycles: float = LATENCY
    moved_bytes: float = 0
    distinct_bytes: float = 0
    stalls: float = 0  # how many more warps each scheduler needs, to have work while one waits for its own results
    is_groups_chain: bool = False  # warp groups take turns at multiplying and at the work between their dots

    def resident(self, gpu: Gpu) -> int:
        """How many programs share a multiprocessor."""
        by_registers = gpu.registers // (self.threads * min(self.registers, MOST_REGISTERS))
        by_memory = gpu.shared_bytes // max(1, self.shared_bytes)
        return int(max(1, min(_MOST_RESIDENT, gpu.threads // self.threads, by_registers, by_memory)))

    def most_registers(self, gpu: Gpu) -> int:
        return min(MOST_REGISTERS, gpu.registers // self.threads)

    def microseconds(self, gpu: Gpu) -> float:
        turns = ceil_div(self.programs, gpu.multiprocessors)
        waves = ceil_div(turns, self.resident(gpu))
        memory_rate, loading = gpu.memory_bytes_per_s / gpu.clock_hz, self.moved_bytes / L2_BYTES_PER_CYCLE
        # A program's own steps follow each other; those of its neighbours on the multiprocessor overlap them.
        issue = max(1, gpu.lanes / self.threads)
        alone = max(self.tensor_cycles + self.other_cycles * issue, loading) + self.waiting_cycles
        warps_per_scheduler = min(turns, self.resident(gpu)) * self.threads / (4 * gpu.warp_size)
        shared = max(max(self.tensor_cycles, self.other_cycles) * (1 + self.stalls / warps_per_scheduler), loading)
        if self.is_groups_chain:
            in_turns = max(self.tensor_cycles, self.other_cycles) + min(self.tensor_cycles, self.other_cycles) / 2
            shared = max(in_turns, loading)
            alone = shared + self.waiting_cycles if self.threads > gpu.lanes else alone
        through_l2 = self.programs * self.moved_bytes / (_L2_SPEEDUP * memory_rate)
        limits = [waves * alone, turns * shared, through_l2, self.distinct_bytes / (_MEMORY_SHARE * memory_rate)]
        cycles = max(limits) + 0.05 * (sum(limits) - max(limits))
        excess = max(0, self.registers / self.most_registers(gpu) - _TOLERATED_SPILL)
        return _LAUNCH_US + cycles * (1 + _SPILL_COST * excess) / gpu.clock_hz * 1e6

    def launched_with(self, other: Footprint) -> Footprint:
        """The programs of both, as so many average ones that each need the resources of the larger."""
        programs = self.programs + other.programs
        largest = {
            name: max(getattr(self, name), getattr(other, name))
            for name in ("threads", "registers", "shared_bytes", "least_registers", "least_shared_bytes")
        }
        averages = {
            name: (getattr(self, name) * self.programs + getattr(other, name) * other.programs) / programs
            for name in ("tensor_cycles", "other_cycles", "waiting_cycles", "moved_bytes")
        }
        distinct_bytes = self.distinct_bytes + other.distinct_bytes
        return replace(self, programs=programs, distinct_bytes=distinct_bytes, **largest, **averages)
