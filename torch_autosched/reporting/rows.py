"""One task of a report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch_autosched.lowering.backends.registry import BACKENDS
from torch_autosched.lowering.ir.target import SIMULATED
from torch_autosched.search.tuning.choice import TuneResult


@dataclass(frozen=True)
class TaskRow:
    name: str
    key: str
    target: str
    hardware: str
    ops: list[str]
    count: int
    source: str
    time_us: float | None
    default_us: float | None
    library_us: float | None
    trials: int
    reused: int
    trace: str | None
    generated_us: float | None
    roofline_us: float | None
    measured_on: str | None  # a target's key
    versions: Mapping[str, str]
    note: str | None

    @staticmethod
    def of(result: TuneResult, count: int) -> TaskRow:
        task, trace = result.task, result.schedule.trace if result.schedule else None
        note = result.tuned_on and f"unmeasured here, tuned on {result.tuned_on}"
        note = "unmeasured, as it has changed since the file was exported" if result.has_changed else note
        return TaskRow(
            *(task.name, task.key, task.target.kind, task.target.hardware, list(task.ops), count, result.source),
            *(result.time_us, result.default_us, result.library_us, result.trials, result.reused),
            *(None if trace is None else trace.as_python(), result.generated_us, result.roofline_us),
            *(task.target.key if result.generated_us or result.library_us else None, dict(result.versions)),
            f"missing from the exported file: {result.miss}" if result.miss else note,
        )

    @property
    def clock(self) -> str:
        """What its times are, to follow "Times are"."""
        backend = BACKENDS[self.target]
        if backend.emulator:
            return f"{backend.emulator}, not a GPU's, on {self.hardware}"
        if self.hardware.startswith(SIMULATED):
            return f"invented, not a GPU's, by the {self.hardware}"
        return ", ".join([f"measured on {self.hardware}", *backend.conditions(self.measured_on or "")])
