"""A second kernel for a task whose weights can be read in 16 bits. It has the schedule that was chosen for the task."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace

from torch_autosched.faults import Faults
from torch_autosched.graph.partition.compact_weights import compact_types, with_compact_weights
from torch_autosched.graph.partition.extraction import Extraction
from torch_autosched.graph.partition.site import Site
from torch_autosched.lowering.build import make_ready
from torch_autosched.lowering.errors import CompileError, LoweringError, MachineError, ScheduleError
from torch_autosched.search.tuning.choice import TuneResult, replay

NOTE = "Some products read float32 weights in 16 bits, which hold them exactly; tasks are timed with 32 bits"
_MOST_TIME_OVER_THE_LIBRARY = 1.25  # with 32 bits, of a kernel that will then move half as much


class Compactor:
    """The search and all files know only the task itself, so they suit any weights."""

    def __init__(self, faults: Faults) -> None:
        self.is_on = True  # until a weight turns out to need its 32 bits
        self._faults = faults
        self._built: dict[Hashable, TuneResult | None] = {}

    def compact(self, site: Site, extraction: Extraction, result: TuneResult) -> TuneResult | None:
        """What to run in the place of the result's own kernel, if anything."""
        if not (self.is_on and result.schedule and (types := compact_types(site, extraction))):
            return None
        if (key := (result.schedule, *types.items())) not in self._built:
            self._built[key] = None
            with (
                self._faults.contained(f"building {site.task.name} for 16-bit weights", "it reads them in 32 bits"),
                suppress(ScheduleError, LoweringError, MachineError, CompileError),  # such as rows now misaligned
            ):
                task = with_compact_weights(site.task, types)
                twin = TuneResult(task, _generated_source(result), replay(task, result.schedule.trace))
                assert twin.kernel
                make_ready(twin.kernel.lowered)
                self._built[key] = twin
        return self._built[key]

    def against_the_library(self, site: Site, extraction: Extraction, result: TuneResult) -> TuneResult:
        """The library reads all 32 bits, so a narrow lead of its own does not count."""
        if result.source != "library" or not (result.generated_us and result.library_us) or result.error:
            return result
        is_close = result.generated_us <= _MOST_TIME_OVER_THE_LIBRARY * result.library_us
        wins = is_close and self.compact(site, extraction, result)
        return replace(result, source=_generated_source(result)) if wins else result


def _generated_source(result: TuneResult) -> str:
    if result.source != "library":
        return result.source
    return "default" if result.generated_us == result.default_us else "search"
