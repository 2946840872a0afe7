"""Which configs are tried, and in what order. It knows them only by their descriptions and times."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from math import inf

from torch_autosched.lowering.codegen.lowered import Resources
from torch_autosched.search.knobs.history import History
from torch_autosched.search.knobs.search import KnobSearch
from torch_autosched.search.knobs.space import Config, KnobSpace, Point

_OPENING = 8  # trials, before the model of this search has an opinion
_FROM_HISTORY = 3  # of those, earlier winners
_MOST_OFFERED = 4096  # of the earlier winners and runners-up, in search of some that are in this space
_GAIN = 0.98  # a time below this share of the best counts as progress


class Plan:
    """The same seed gives the same trials for the same times, however many cores compile them."""

    def __init__(self, space: KnobSpace, history: History, seed: int, first: Sequence[Config] = ()) -> None:
        """It begins with the earlier winners, and then with all of `first`."""
        if history.has_trees:
            space.hunch = history.log_speed
        self._search = search = KnobSearch(space, seed)
        self._waiting = search.take(islice(history.winners(), _MOST_OFFERED), _FROM_HISTORY)
        self._waiting += search.take(first, len(first))
        self._best_us, self.trials, self.trials_without_gain = inf, 0, 0

    def next(self) -> Point | None:
        """None once all have been tried."""
        if not self._waiting:
            self._waiting = self._search.propose(max(1, _OPENING - self.trials))
        return self._waiting.pop(0) if self._waiting else None

    def likely_next(self) -> list[Point]:
        """Worth compiling on the cores that would otherwise be idle."""
        return list(dict.fromkeys([*self._waiting, *self._search.runners_up()]))

    def learn(self, point: Point, time_us: float, resources: Sequence[Resources] = ()) -> None:
        self._search.learn(point, time_us, resources)
        self.trials_without_gain = 0 if time_us < _GAIN * self._best_us else self.trials_without_gain + 1
        self._best_us, self.trials = min(self._best_us, time_us), self.trials + 1
