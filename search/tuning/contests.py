"""Two ways to do the same work, each with tasks of its own. Both are searched, and then timed against each other."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch_autosched.lowering.build import lower
from torch_autosched.search.measure.pieces import Pieces, Wiring
from torch_autosched.search.measure.results import Runner
from torch_autosched.search.store.records import Verdict
from torch_autosched.search.targets.registry import tuner_for
from torch_autosched.search.task import Task
from torch_autosched.search.tuning.choice import TuneResult

_HOPE = 4  # the power of a challenger's lag, by which its chance falls


class Contest:
    """A task's `count` says how often its side runs it."""

    def __init__(self, holders: Sequence[Task], challengers: Sequence[Task]) -> None:
        self.holders, self.challengers = holders, challengers

    def challengers_chance(self, best_us: Callable[[Task], float | None]) -> float:
        """Going by each task's time so far."""
        totals = self._totals(best_us)
        return min(1.0, totals.original_us / totals.tuned_us) ** _HOPE if totals else 1.0

    def verdict(self, results: Mapping[tuple[str, str], TuneResult], runner: Runner) -> Verdict | None:
        """Its original is the holders, and its tuned one the challengers. None unless all have been measured."""
        return self._totals(lambda task: results[task.identity].time_us)

    def _totals(self, time_us: Callable[[Task], float | None]) -> Verdict | None:
        sides = [[task.count * (time_us(task) or 0) for task in side] for side in (self.holders, self.challengers)]
        return Verdict(*map(sum, sides)) if all(map(all, sides)) else None


class CutContest(Contest):
    """One task against its pieces, which can be timed on the same inputs."""

    def __init__(
        self, whole: Task, pieces: Sequence[Task], wirings: Sequence[Wiring], is_whole_by_default: bool
    ) -> None:
        super().__init__(*(([whole], pieces) if is_whole_by_default else (pieces, [whole])))
        self.whole, self.pieces, self.wirings, self.is_whole_by_default = whole, pieces, wirings, is_whole_by_default

    def verdict(self, results: Mapping[tuple[str, str], TuneResult], runner: Runner) -> Verdict | None:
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
