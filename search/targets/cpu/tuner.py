"""The search's view of a processor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.codegen.lowered import Lowered
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.inlining import InlineElementwise
from torch_autosched.search.rules.protocols import Phase, Rule
from torch_autosched.search.rules.unpacking import reads_packed
from torch_autosched.search.targets.cpu.bands import TakeBandsThrough
from torch_autosched.search.targets.cpu.chain import FuseChain
from torch_autosched.search.targets.cpu.contraction import TileContraction
from torch_autosched.search.targets.cpu.elementwise import TileElementwise
from torch_autosched.search.targets.cpu.estimate import block_cost, total_cycles
from torch_autosched.search.targets.cpu.features import cpu_features
from torch_autosched.search.targets.cpu.limits import FitsRegisters
from torch_autosched.search.targets.cpu.rows import FuseRows, SplitLongRows
from torch_autosched.search.targets.cpu.sequences import FollowSequences
from torch_autosched.search.targets.cpu.timer import CpuTimer
from torch_autosched.search.targets.cpu.windows import TileWindows
from torch_autosched.search.targets.cpu.winograd import TransformWindows
from torch_autosched.search.targets.features import Outline
from torch_autosched.search.targets.interface import TargetTuner
from torch_autosched.search.task import Task

_FEWEST_PREDICTED_FLOPS = 1 << 22  # less work is not worth the time that predicting takes
_SPILLING_PENALTY = 100


class CpuTuner(TargetTuner):
    rules: ClassVar[Mapping[Phase, Rule]] = {
        Phase.LAYERS: TakeBandsThrough(),
        Phase.CHAINS: FuseChain(),
        Phase.INLINING: InlineElementwise(),
        Phase.TRANSFORMS: TransformWindows(),
        Phase.CONTRACTIONS: TileContraction(),
        Phase.WINDOWS: TileWindows(),
        Phase.LONG_REDUCTIONS: SplitLongRows(),
        Phase.ROWS: FuseRows(),
        Phase.SEQUENCES: FollowSequences(),
        Phase.ELEMENTWISE: TileElementwise(),
    }
    postprocs = (FitsRegisters(),)
    # Two starts from Python: a kernel is timed with one that it would share, and the kernels after a call need another.
    interruption_us = 20
    timer = CpuTimer
    round_size = 6
    # A trial takes about as long as scoring fifty candidates, so a larger population would cost more than it finds.
    evolution: ClassVar[Mapping[str, Any]] = {"population_size": 24, "genetic_num_iters": 2}

    def features(self, nest: Nest) -> list[float]:
        return cpu_features(nest)

    def prior_name(self, target_key: str) -> str:
        """All processors share one. It is a better guide than a winner for other threads or vectors."""
        return "cpu"

    def is_worth_predicting(self, task: Task) -> bool:
        if task.program.sizes:  # the prior judges the top of the range alone, and was trained on fixed sizes
            return False
        return task.program.flops >= _FEWEST_PREDICTED_FLOPS

    def overflow_penalty(self, sch: Schedule) -> float:
        return 1 if FitsRegisters().apply(sch) else _SPILLING_PENALTY

    def rough_cost(self, nest: Nest) -> float:
        loops = Outline.of(nest).loops
        return total_cycles(nest, [block_cost(nest, block, around) for block, around in loops.items()])

    def beats_library_untuned(self, task: Task, products: Sequence[Compute]) -> bool:
        if task.spared_bytes > task.program.bytes_moved and not any(map(as_contraction, products)):
            return True  # memory sets the pace, and the library would move twice as much
        if any(map(reads_packed, task.program.computes)):
            return True  # the library would widen, pick or pack all the weights at each call
        return all(buffer.dtype is DType.float32 for compute in products for buffer in compute.reads)

    def require_fit(self, sch: Schedule, lowered: Lowered) -> None:
        if not FitsRegisters().apply(sch):
            raise LoweringError(f"its tiles need more than {cpu_of(lowered.target).vector_registers} vector registers")
