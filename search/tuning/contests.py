"""Two ways to do the same work: as one task, or as several. Both are searched, and then timed against each other."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch_autosched.lowering.build import lower
from torch_autosched.search.measure.pieces import Pieces, Wiring
from torch_autosched.search.measure.results import Runner
from torch_autosched.search.store.records import Verdict
from torch_autosched.search.targets.registry import tuner_for
from torch_autosched.search.task import Task
from torch_autosched.search.tuning.choice import TuneResult

_HOPE = 4  # the power of a challenger's lag, by which its chance falls


@dataclass(frozen=True, eq=False)
class Contest:
    whole: Task
    pieces: Sequence[Task]
    wirings: Sequence[Wiring]
    is_whole_by_default: bool

    @property
    def holders(self) -> Sequence[Task]:
        return [self.whole] if self.is_whole_by_default else self.pieces

    @property
    def challengers(self) -> Sequence[Task]:
        return self.pieces if self.is_whole_by_default else [self.whole]

    def challengers_chance(self, best_us: Callable[[Task], float | None]) -> float:
        """Going by each task's time so far."""
        holders, challengers = ([best_us(task) for task in side] for side in (self.holders, self.challengers))
        if not all([*holders, *challengers]):
            return 1.0
        return min(1.0, sum(filter(None, holders)) / sum(filter(None, challengers))) ** _HOPE

    def verdict(self, results: Mapping[tuple[str, str], TuneResult], runner: Runner) -> Verdict | None:
        """Its original is the holders, and its tuned one the challengers. None unless all have been measured."""
        whole, *pieces = found = [results[task.identity] for task in (self.whole, *self.pieces)]
        if whole.source == "library" or not all(result.time_us for result in found):
            return None
        kernels = [lower(r.schedule.mod) for r in found if r.schedule and r.source != "library"]
        if len(kernels) == len(found):  # in turns, and with each piece's result still in the cache for the next
            rivalled = replace(whole.task, library=Pieces(self.whole.program.inputs, kernels[1:], self.wirings))
            whole_us, pieces_us = (timed.time_us for timed in runner.run(rivalled, [kernels[0], None]))
        else:
            interruptions = sum(piece.source == "library" for piece in pieces)
            whole_us, pieces_us = whole.time_us, sum(piece.time_us or 0 for piece in pieces)
            pieces_us += interruptions * tuner_for(self.whole.target).interruption_us
        if not whole_us or not pieces_us:
            return None
        return Verdict(whole_us, pieces_us) if self.is_whole_by_default else Verdict(pieces_us, whole_us)
