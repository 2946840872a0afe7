"""The search for one key's config."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any

from torch_autosched.autotuning.bench import Outcome
from torch_autosched.autotuning.jury import Jury
from torch_autosched.autotuning.offer import Offer
from torch_autosched.autotuning.plan import Plan
from torch_autosched.autotuning.rig import Rig
from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.codegen.lowered import Resources
from torch_autosched.lowering.ir.target import Target
from torch_autosched.search.knobs.space import Point
from torch_autosched.search.targets.gpu.screening import MOST_SPILL_BYTES

_FEWEST_WORKING = 3  # trials, whatever the time, so that there can be a majority
_MOST_IN_VAIN = 48  # trials, in search of those
_FINALISTS, _FINAL_MARGIN = 4, 1.1


@dataclass(frozen=True)
class Limits:
    trials: float
    deadline: float  # by `time.monotonic`
    patience: float  # trials without a gain, while all results agree
    screens_spills: bool


@dataclass
class Tried:
    config: Any
    outcome: Outcome
    resources: Resources | None


class Tuning:
    def __init__(self, rig: Rig, offer: Offer, plan: Plan, limits: Limits, target: Target) -> None:
        self._rig, self._offer, self._plan, self._limits, self._target = rig, offer, plan, limits, target
        self._built: dict[Point, Resources | str | None] = {}
        self.jury = Jury(rig.meets_reference)
        self.tried: list[Tried] = []
        self.ran_out_of_time = False

    def search(self, keep: Callable[[Tried], None]) -> None:
        """Each trial is passed to `keep` at once."""
        while not self._is_over() and (point := self._plan.next()):
            tried = self._try(point)
            self.tried.append(tried)
            if not tried.outcome.error:
                self.jury.hear(tried.outcome)
            self._plan.learn(point, self.time_us(tried), [tried.resources] if tried.resources else [])
            keep(tried)

    def failure(self, tried: Tried) -> str | None:
        """It may change, as later trials are heard."""
        return tried.outcome.error or self.jury.objection(tried.outcome)

    def time_us(self, tried: Tried) -> float:
        return inf if self.failure(tried) else max(tried.outcome.time_us or 0.0, 1e-9)

    def winner(self) -> Tried | None:
        """The fastest few are timed again in turns, as one of many is partly the fastest by luck."""
        ranked = sorted((tried for tried in self.tried if self.time_us(tried) < inf), key=self.time_us)
        finalists = [t for t in ranked[:_FINALISTS] if self.time_us(t) <= _FINAL_MARGIN * self.time_us(ranked[0])]
        if len(finalists) > 1 and (times := self._rig.times_in_turns([tried.config for tried in finalists])):
            for tried, time_us in zip(finalists, times):
                tried.outcome = tried.outcome._replace(time_us=time_us)
        return min(finalists, key=self.time_us, default=None)

    def _is_over(self) -> bool:
        limits = self._limits
        if len(self.tried) >= limits.trials:
            return True
        if sum(not tried.outcome.error for tried in self.tried) < _FEWEST_WORKING and len(self.tried) < _MOST_IN_VAIN:
            return False
        has_converged = self._plan.trials_without_gain >= limits.patience and self.jury.is_unanimous
        self.ran_out_of_time = time.monotonic() >= limits.deadline and len(self.tried) < self._offer.size
        return has_converged or self.ran_out_of_time

    def _try(self, point: Point) -> Tried:
        if point not in self._built:
            ahead = [other for other in self._plan.likely_next() if other not in self._built and other is not point]
            batch = [point, *ahead][: int(min(self._rig.width, self._limits.trials - len(self.tried)))]
            self._built |= zip(batch, self._rig.compile([self._offer.find(one.config) for one in batch]))
        config, built = self._offer.find(point.config), self._built[point]
        if isinstance(built, str):
            return Tried(config, Outcome(error=built), None)
        if built and (flaw := self._flaw(built)):
            return Tried(config, Outcome(error=flaw), built)
        return Tried(config, self._rig.check(config, self.jury.results), built)

    def _flaw(self, used: Resources) -> str | None:
        """Some kernels spill whatever their config, so spills count only beyond twice those of the best so far."""
        if used.shared_bytes > (most := gpu_of(self._target).shared_bytes):
            return f"screened out: it needs {used.shared_bytes} bytes of shared memory, and there are {most}"
        best = min((tried for tried in self.tried if not self.failure(tried)), key=self.time_us, default=None)
        usual = best.resources.spill_bytes if best and best.resources else inf
        if self._limits.screens_spills and used.spill_bytes > MOST_SPILL_BYTES + 2 * usual:
            return f"screened out: each thread spills {used.spill_bytes} bytes of registers"
        return None
