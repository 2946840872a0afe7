"""What the search needs to know of one kind of target. `docs/contributing.md` says how to add one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch_autosched.lowering.codegen.lowered import Lowered, Resources
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.ir.target import Target
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.protocols import Phase, Postproc, Rule
from torch_autosched.search.targets.features import Outline, loop_features
from torch_autosched.search.targets.timer import Timer
from torch_autosched.search.task import Task


class TargetTuner:
    """Only the `rules` are needed. With the rest as it is, the cost model learns all from the task's own trials."""

    rules: ClassVar[Mapping[Phase, Rule]]
    postprocs: ClassVar[Sequence[Postproc]] = ()
    timer: ClassVar[type[Timer]] = Timer
    round_size: ClassVar[int] = 4  # candidates
    evolution: ClassVar[Mapping[str, Any]] = {}  # settings of the search strategy, unless the user gives one
    trusts_other_hardware: ClassVar[bool] = False  # with nothing measured, takes a winner of another target of its kind
    always_converts_filters: ClassVar[bool] = False  # to channels-last, even at each call
    interruption_us: ClassVar[float] = 0  # what a library call costs among generated kernels, beyond its own time

    # Before anything is measured

    def features(self, nest: Nest) -> list[float]:
        """For the cost model. The first is the logarithm of an analytic speed, which the learnt layers correct."""
        return [0.0, *loop_features(nest, Outline.of(nest))]

    def prior_name(self, target_key: str) -> str | None:
        """Targets with the same name share packaged trees, if there are any. None if it has no analytic speed."""
        return None

    def is_worth_predicting(self, task: Task) -> bool:
        """Whether the default schedule is improved by the prior, or is the rules' first guess."""
        return self.prior_name(task.target.key) is not None

    def overflow_penalty(self, sch: Schedule) -> float:
        """A factor on the predicted time of a schedule that may not fit the hardware."""
        return 1

    def estimate_us(self, nest: Nest) -> float | None:
        """If it is good enough to rule out candidates that are several times as slow as others."""
        return None

    def rough_cost(self, nest: Nest) -> float:
        """An analytic time in any unit, which compares the schedules of different tasks."""
        return nest.program.flops + 4 * nest.program.bytes_moved

    def beats_library_untuned(self, task: Task, products: Sequence[Compute]) -> bool:
        """Whether a default schedule of these floating-point products is likely faster than the library."""
        return False

    def require_fit(self, sch: Schedule, lowered: Lowered) -> None:
        """Raise LoweringError or CompileError unless what was tuned for other hardware is within these limits."""

    # Measuring

    def flaw(self, lowered: Lowered, resources: Sequence[Resources]) -> str | None:
        """A reason, found in what the compiler said, not to spend time on running a candidate."""
        return None

    def cards(self, target: Target) -> list[int]:
        """The devices that may each have a runner."""
        return [target.device_index]

    def least_us(self, task: Task) -> float | None:
        """The task's roofline, if it can be worked out. Otherwise the timer is asked to measure it."""
        return None
