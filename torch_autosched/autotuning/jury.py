"""Which of the results that the configs give is the right one."""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from torch_autosched.autotuning.bench import Outcome


class Jury:
    """A result that misses the reference is out. Of the others, the one that most configs give stands."""

    def __init__(self, meets_reference: Callable[[int], bool]) -> None:
        self._meets_reference = meets_reference
        self._votes: dict[int, list[Outcome]] = {}
        self._out: set[int] = set()
        self._camps: dict[int, int] = {}  # for each result, the first with the same values

    def hear(self, outcome: Outcome) -> None:
        if outcome.result not in self._votes and not self._meets_reference(outcome.result):
            self._out.add(outcome.result)
        self._camps.setdefault(outcome.result, outcome.result if outcome.twin is None else self._camps[outcome.twin])
        self._votes.setdefault(outcome.result, []).append(outcome)

    @property
    def results(self) -> list[int]:
        """The most credible first."""
        return sorted(self._votes, key=self._standing, reverse=True)

    @property
    def is_unanimous(self) -> bool:
        return len(self._votes) < 2 and not self._out

    @property
    def is_tied(self) -> bool:
        camps = {self._camps[result]: self._standing(result)[:3] for result in self._votes if result not in self._out}
        return len(camps) > 1 and list(camps.values()).count(max(camps.values())) > 1

    def objection(self, outcome: Outcome) -> str | None:
        leader = self.results[0]
        if outcome.result in self._out:
            return "wrong result: it differs from the reference"
        if outcome.result == leader:
            return None
        if outcome.overrun:
            return f"wrong result: it writes outside {outcome.overrun}"
        if self._camps[outcome.result] == self._camps[leader]:
            return "wrong result: it leaves elements unwritten that another config writes"
        names = (vote.differs_in for vote in [outcome, *self._votes[outcome.result], *self._votes[leader]])
        agreeing = len(self._votes[leader])
        others = f"what {agreeing} other configs agree on" if agreeing > 1 else "another config's"
        return f"wrong result: its {next(filter(None, names))} differs from {others}"

    def _standing(self, result: int) -> tuple[float, ...]:
        """A wrong config usually skips work. So in a tie, the result that writes more stands, and then the slower."""
        votes = self._votes[result]
        fastest_us = min(vote.time_us or inf for vote in votes)
        support = sum(len(self._votes[other]) for other, camp in self._camps.items() if camp == self._camps[result])
        return result not in self._out, votes[0].overrun is None, support, votes[0].written, fastest_us
