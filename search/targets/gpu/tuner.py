"""The search's view of a GPU, and of the interpreter that stands for one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from torch_autosched.lowering.backends.triton.backend import CudaBackend
from torch_autosched.lowering.build import compile_to_cache
from torch_autosched.lowering.codegen.lowered import Lowered, Resources
from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.ir.target import Target
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.protocols import Phase, Rule
from torch_autosched.search.targets.gpu import screening
from torch_autosched.search.targets.gpu.cards import gpus_for
from torch_autosched.search.targets.gpu.chain import FuseChain
from torch_autosched.search.targets.gpu.contraction import TileContraction
from torch_autosched.search.targets.gpu.elementwise import TileElementwise
from torch_autosched.search.targets.gpu.estimate import estimate_us
from torch_autosched.search.targets.gpu.features import gpu_features
from torch_autosched.search.targets.gpu.inlining import InlineIntoLoads
from torch_autosched.search.targets.gpu.layers import ShareOneKernel
from torch_autosched.search.targets.gpu.limits import FitsRegisters, FitsSharedMemory, idleness, overflow
from torch_autosched.search.targets.gpu.long_rows import SplitLongRows
from torch_autosched.search.targets.gpu.rows import FuseRows
from torch_autosched.search.targets.gpu.sequences import FollowSequences
from torch_autosched.search.targets.gpu.timer import GpuTimer, InterpreterTimer, least_gpu_us
from torch_autosched.search.targets.gpu.windows import UnrollWindows
from torch_autosched.search.targets.interface import TargetTuner
from torch_autosched.search.task import Task


class TritonTuner(TargetTuner):
    """What the two share: the interpreter runs the schedules that a GPU would."""

    rules: ClassVar[Mapping[Phase, Rule]] = {
        Phase.LAYERS: ShareOneKernel(),
        Phase.CHAINS: FuseChain(),
        Phase.INLINING: InlineIntoLoads(),
        Phase.CONTRACTIONS: TileContraction(),
        Phase.WINDOWS: UnrollWindows(),
        Phase.LONG_REDUCTIONS: SplitLongRows(),
        Phase.ROWS: FuseRows(),
        Phase.SEQUENCES: FollowSequences(),
        Phase.ELEMENTWISE: TileElementwise(),
    }
    postprocs = (FitsRegisters(), FitsSharedMemory())
    trusts_other_hardware = True
    always_converts_filters = True

    def features(self, nest: Nest) -> list[float]:
        return gpu_features(nest)

    def prior_name(self, target_key: str) -> str:
        """The GPUs of one architecture share one."""
        _kind, arch, *_ = target_key.split("/")
        return arch

    def overflow_penalty(self, sch: Schedule) -> float:
        """It grows with the overflow, so that a descent finds its way to what fits."""
        factor = overflow(sch.state)
        # Stream-K costs a launch and a workspace, for a gain that only a measurement can show.
        is_streamed = any(block.busy for block in sch.state.blocks)
        return idleness(sch.state) if factor == 1 and not is_streamed else 100 * factor**4

    def rough_cost(self, nest: Nest) -> float:
        return estimate_us(nest) * overflow(nest)

    def require_fit(self, sch: Schedule, lowered: Lowered) -> None:
        """Only the compiler knows, even for the interpreter."""
        compile_to_cache(replace(lowered, target=replace(lowered.target, backend=CudaBackend())))


class GpuTuner(TritonTuner):
    timer = GpuTimer
    round_size = 8  # its kernels are slow to compile, and its host has cores

    def estimate_us(self, nest: Nest) -> float:
        return estimate_us(nest)

    def beats_library_untuned(self, task: Task, products: Sequence[Compute]) -> bool:
        """If it saves most of the traffic, or multiplies only vectors, where memory sets the pace for both."""
        return task.spared_bytes > task.program.bytes_moved or not any(map(as_contraction, products))

    def flaw(self, lowered: Lowered, resources: Sequence[Resources]) -> str | None:
        return screening.flaw(lowered, resources)

    def cards(self, target: Target) -> list[int]:
        return gpus_for(target)

    def least_us(self, task: Task) -> float:
        return least_gpu_us(task)


class InterpreterTuner(TritonTuner):
    timer = InterpreterTimer
