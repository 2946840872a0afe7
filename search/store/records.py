"""What a database holds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from torch_autosched.lowering.ir.target import Target
from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.lowering.versions import toolchain, versions_for
from torch_autosched.search.measure.results import Measurement


@dataclass(frozen=True)
class Record:
    """One trial. `source` is "default", "search" or "library"; a library call has no trace."""

    source: str
    trace_json: str | None
    fingerprint: str | None
    measurement: Measurement
    features: Sequence[float] | None = field(default=None, compare=False, repr=False)  # for later runs to learn from
    predicted_us: float | None = field(default=None, compare=False)  # by the cost model, before the trial
    versions: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    @property
    def trace(self) -> Trace | None:
        return None if self.trace_json is None else Trace.from_json(self.trace_json)


def failure_versions(target: Target) -> dict[str, str]:
    """A failure is stored with these, and stands only for as long as they do."""
    return versions_for(target) | {"toolchain": toolchain(target)}


def settled_fingerprints(records: Iterable[Record], target: Target) -> Iterator[str | None]:
    """Of the kernels that need no further trial: they were timed, or failed with today's toolchain."""
    today = cache(partial(failure_versions, target))
    return (r.fingerprint for r in records if r.measurement.time_us is not None or r.versions == today())


@dataclass(frozen=True)
class Winner:
    """The best generated kernel of a task, with its rivals' times from the same comparison.

    `noise` is the relative standard error of its ratio to the library. `records` counts the task's trials until then.
    """

    source: str
    trace: Trace
    time_us: float
    default_us: float | None
    library_us: float | None
    noise: float = 0.0
    records: int | None = None


@dataclass(frozen=True)
class Verdict:
    """A whole model's times, from one comparison."""

    original_us: float
    tuned_us: float

    @property
    def keeps_original(self) -> bool:
        return self.original_us <= self.tuned_us
