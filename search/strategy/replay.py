"""Random search, by replaying a design space's trace or by generating the space again."""

from __future__ import annotations

from dataclasses import dataclass

from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.search.candidate import Candidate, trace_of
from torch_autosched.search.space.generator import GeneratorTraits
from torch_autosched.search.strategy.base import Strategy


@dataclass(eq=False)
class ReplayTrace(Strategy):
    """Replays a random design space with new decisions. A round ends after `max_fail_count` misses in a row."""

    proposes_ahead = True

    max_fail_count: int = 100

    def propose(self, count: int) -> list[Candidate]:
        found: list[Candidate] = []
        while len(found) < count and (new := self.take_new((self._draw() for _ in range(self.max_fail_count)), 1)):
            found += new
        return found

    def _draw(self) -> Candidate | None:
        return self.context.replay(self.context.rng.choice(self.spaces), resample=True)


@dataclass(eq=False)
class ReplayFunc(ReplayTrace):
    """Runs the space generator for each candidate, so a schedule function may branch on what it samples."""

    proposes_ahead = True

    def _draw(self) -> Candidate | None:
        try:
            spaces = self.context.generate_design_spaces()
        except ScheduleError:
            return None
        trace = trace_of(self.context.rng.choice(spaces)).simplified(remove_postproc=True)
        return self.context.replay(trace, resample=GeneratorTraits(self.context.space_generator).fixes_decisions)
