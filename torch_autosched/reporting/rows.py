"""One task of a report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch_autosched.choices import Choice
from torch_autosched.lowering.backends.registry import BACKENDS
from torch_autosched.lowering.ir.target import SIMULATED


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
    def of(choice: Choice) -> TaskRow:
        entry = choice.entry
        return TaskRow(
            name=entry.name,
            key=entry.key,
            target=entry.kind,
            hardware=choice.hardware,
            ops=list(entry.ops),
            count=entry.count,
            source=entry.source,
            time_us=entry.time_us,
            default_us=entry.default_us,
            library_us=entry.library_us,
            trials=choice.trials,
            reused=choice.reused,
            trace=choice.trace_text,
            generated_us=entry.generated_us,
            roofline_us=entry.roofline_us,
            measured_on=entry.target if entry.generated_us or entry.library_us else None,
            versions=dict(choice.measured_with),
            note=_note(choice),
        )

    @property
    def clock(self) -> str:
        """What its times are, to follow "Times are"."""
        return clock_of(self.target, self.hardware, self.measured_on or "")


def clock_of(kind: str, hardware: str, target_key: str) -> str:
    backend = BACKENDS[kind]
    if backend.emulator:
        return f"{backend.emulator}, not a GPU's, on {hardware}"
    if hardware.startswith(SIMULATED):
        return f"invented, not a GPU's, by the {hardware}"
    return ", ".join([f"measured on {hardware}", *backend.conditions(target_key)])


def _note(choice: Choice) -> str | None:
    if choice.miss:
        return f"missing from the exported file: {choice.miss}"
    if choice.is_pinned:
        return "unmeasured, as the option schedules gave its trace"
    if choice.has_changed:
        return "unmeasured, as it has changed since the file was exported"
    return choice.tuned_on and f"unmeasured here, tuned on {choice.tuned_on}"
