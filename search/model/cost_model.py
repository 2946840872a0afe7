"""The cost model's protocol, and the shipped one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf
from statistics import NormalDist
from typing import Any, NamedTuple, Protocol

import numpy as np

from torch_autosched.search.candidate import Candidate
from torch_autosched.search.measure.results import Measurement
from torch_autosched.search.model import prior
from torch_autosched.search.model.feasibility import Feasibility, logistic
from torch_autosched.search.model.gaussian_process import Beliefs, GaussianProcess
from torch_autosched.search.model.trees import Array, Samples, corrections, train, train_on_failures
from torch_autosched.search.optional import Completed
from torch_autosched.search.targets.features import COMPILED_WIDTH, compiled_features
from torch_autosched.search.task import Task

KNOBS = "knobs"  # the target of `tune_knobs`. The first feature of a config is a hunch of its log speed.
_SETTINGS = {"num_iterations": 50, "learning_rate": 0.08, "num_leaves": 15}
_FEWEST_FOR_TREES = 8  # samples, in each of two tasks
_MOST_FOR_TREES = 4096
_FEWEST_WORKING = 3  # trials, for the process that learns speed
_GROWTH = 1.2  # of the samples, before the trees are trained again
_MOST_FOR_PROCESS = 192
_SLOWEST_EXPECTED = 0.05  # of the best speed
_CAUTION = 3  # the power of a candidate's chance of working, which goes into its score
_HOPELESS = 2  # is taken from the score of what will surely fail, as the best so far has 1
_NORMAL = NormalDist()


class _Learning(NamedTuple):
    """How the Gaussian process learns."""

    fewest_trials: int
    rank_share: float  # of a label, the rest being speed, which alone would hide the differences among the best
    beliefs: Beliefs


_FROM_NOTHING = _Learning(8, 0.5, Beliefs(relevance=6, noise=0.01, least_deviation=1e-3, spread=0.8, pessimism=0.5))
# An estimate picks only fast candidates, among which differences are local, and largely noise.
_FROM_AN_ESTIMATE = _Learning(4, 0.0, Beliefs(relevance=17, noise=0.09, least_deviation=0.1, spread=1.5))


class CostModel(Protocol):
    """It may also have the methods of `WholeCostModel`."""

    def update(self, task: Task, candidates: Sequence[Candidate], results: Sequence[Measurement]) -> None:
        """Learn from measurements, failed ones included."""

    def predict(self, task: Task, candidates: Sequence[Candidate]) -> Sequence[float]:
        """A score for each candidate: the higher, the faster it is expected to be."""


class WholeCostModel(Completed[CostModel]):
    def upper_bounds(self, task: Task, candidates: Sequence[Candidate], deviations: float) -> Sequence[float]:
        """Each score, raised by so many standard deviations of doubt. The search then explores where it is unsure."""
        return self.part.predict(task, candidates)

    def expected_us(self, task: Task, candidates: Sequence[Candidate]) -> Sequence[float]:
        """The scores as times, or none. The report shows them against the measurements."""
        return []


class _Trees(NamedTuple):
    """Either is None until there is enough to learn it from."""

    speed: Any = None
    working: Any = None


@dataclass
class _TaskState:
    rows: list[Array] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    process: GaussianProcess | None = None
    learning: _Learning = _FROM_NOTHING
    fitted_to: object = None
    feasibility: Feasibility | None = None
    feasibility_fitted_to: object = None
    reference: float = 0  # the log speed that the trees expect of the best
    added: int = 0  # trials so far, of which only those that anything still learns from are kept

    def add(self, row: Sequence[float], time_us: float) -> None:
        self.rows.append(np.array(row))
        self.times.append(time_us)
        self.added += 1
        if len(self.times) > _MOST_FOR_TREES + 2 * _MOST_FOR_PROCESS:
            kept = self._fastest_and_latest(_MOST_FOR_PROCESS, _MOST_FOR_TREES)
            self.rows, self.times = [self.rows[n] for n in kept], [self.times[n] for n in kept]

    @property
    def working_trials(self) -> int:
        return sum(time_us < inf for time_us in self.times)

    def most_telling(self) -> Samples:
        """The fastest, and the latest, which show where the search has just looked in vain."""
        kept = self._fastest_and_latest(_MOST_FOR_PROCESS // 2, _MOST_FOR_PROCESS // 2)
        return Samples(np.array([self.rows[n] for n in kept]), np.array([self.times[n] for n in kept]))

    def latest(self, count: int, width: int | None) -> Samples:
        return Samples(np.array(self.rows[-count:])[:, :width], np.array(self.times[-count:]))

    def _fastest_and_latest(self, fastest: int, latest: int) -> list[int]:
        earlier = max(0, len(self.times) - latest)
        return [*np.argsort(self.times[:earlier])[:fastest], *range(earlier, len(self.times))]


class LightGbmModel:
    """Three layers, each of which corrects the one below.

    The prior knows what was measured elsewhere. LightGBM learns from all tasks of a target, and never from another
    target's. A Gaussian process learns each task's own quirks, for which trees would need more trials than it gets.
    Those learn from the candidates that worked. Trees and a process of their own learn which ones do.
    """

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed
        self._tasks: dict[str, dict[str, _TaskState]] = defaultdict(lambda: defaultdict(_TaskState))  # by target
        self._trees: dict[tuple[str, bool], tuple[int, _Trees]] = {}  # by target, and if they see compiled figures

    def remember(self, target_key: str, samples: Iterable[tuple[str, Sequence[float], float | None]]) -> None:
        """Learn from earlier runs: a task's key, the `learnt_row` of a candidate, and its time."""
        for key, row, time_us in samples:
            self._tasks[target_key][key].add(row, inf if time_us is None else time_us)

    def update(self, task: Task, candidates: Sequence[Candidate], results: Sequence[Measurement]) -> None:
        key, target = task.identity
        self.remember(target, ((key, learnt_row(c), result.time_us) for c, result in zip(candidates, results)))

    def predict(self, task: Task, candidates: Sequence[Candidate]) -> Sequence[float]:
        return self.upper_bounds(task, candidates, 0)

    def upper_bounds(self, task: Task, candidates: Sequence[Candidate], deviations: float) -> Sequence[float]:
        """Each score, raised by so many standard deviations of the model's doubt."""
        if not candidates:
            return []
        state, trees, rows = self._knowledge(task, candidates)
        scores, doubts = self._speeds(task, state, trees, rows)
        weights = self._chances(state, trees, rows) ** _CAUTION
        if state.fitted_to is None:  # the scores are logarithms
            return (scores + np.log(weights + 1e-9)).tolist()
        return [_bound(*one, deviations) for one in zip(scores.tolist(), doubts.tolist(), weights.tolist())]

    def expected_us(self, task: Task, candidates: Sequence[Candidate]) -> list[float]:
        """The time of each if it works, on the scale of the task's trials so far; none if there is no such scale."""
        if not candidates:
            return []
        state, trees, rows = self._knowledge(task, candidates)
        scores, _ = self._speeds(task, state, trees, rows)
        if not 0 < (best_us := min(state.times, default=inf)) < inf:
            return []
        if state.fitted_to is not None and state.learning.rank_share:
            times = np.sort(state.most_telling().working.times)[::-1]
            return np.interp(scores, _labels(times, state.learning.rank_share), times).tolist()
        if state.fitted_to is not None:
            return (best_us / np.maximum(scores, _SLOWEST_EXPECTED)).tolist()
        if state.learning is _FROM_NOTHING:
            return []
        best = _log_speeds(task.identity[1], trees.speed, np.array([state.rows[state.times.index(best_us)]]))
        return (best_us * np.exp(best - scores)).tolist()

    def _knowledge(self, task: Task, candidates: Sequence[Candidate]) -> tuple[_TaskState, _Trees, Array]:
        """What is known of the task and of its target, and the candidates' features."""
        key, target = task.identity
        trees = self._current_trees(target, is_built=2 * sum(bool(c.resources) for c in candidates) > len(candidates))
        return self._tasks[target][key], trees, np.array([learnt_row(candidate) for candidate in candidates])

    def _speeds(self, task: Task, state: _TaskState, trees: _Trees, rows: Array) -> tuple[Array, Array]:
        """The score of each if it works, and the doubt in that."""
        target = task.identity[1]
        expected, known = _log_speeds(target, trees.speed, rows), rows[:, :-COMPILED_WIDTH]
        if state.process is None:
            state.learning = _FROM_AN_ESTIMATE if prior.prior_name(target) else _FROM_NOTHING
            state.process = GaussianProcess(known.shape[1], state.learning.beliefs)
        state.process.widen(known)
        if len(state.times) < state.learning.fewest_trials or state.working_trials < _FEWEST_WORKING:
            return expected, np.zeros(len(rows))
        if state.fitted_to != (state.added, trees):
            measured, times = state.most_telling().working
            trend = _log_speeds(target, trees.speed, measured)
            state.fitted_to, state.reference = (state.added, trees), trend.max()
            labels = _labels(times, state.learning.rank_share)
            state.process.fit(measured[:, :-COMPILED_WIDTH], np.exp(trend - state.reference), labels)
        return state.process.predict(known, np.exp(np.minimum(expected - state.reference, 1)))

    def _chances(self, state: _TaskState, trees: _Trees, rows: Array) -> Array:
        """That each candidate works."""

        def odds(of: Array) -> Array:
            return corrections(trees.working, of) if trees.working else np.zeros(len(of))

        if state.working_trials == len(state.times) or len(state.times) < state.learning.fewest_trials:
            return logistic(odds(rows)) if trees.working else np.ones(len(rows))
        if state.feasibility is None or state.feasibility_fitted_to != (state.added, trees):
            measured, times = state.most_telling()
            state.feasibility = Feasibility(measured[:, :-COMPILED_WIDTH], times < inf, odds(measured))
            state.feasibility_fitted_to = state.added, trees
        return state.feasibility.chances(rows[:, :-COMPILED_WIDTH], odds(rows))

    def _current_trees(self, target: str, is_built: bool) -> _Trees:
        states = self._tasks[target].values()
        count, (trained_on, trees) = sum(s.added for s in states), self._trees.get((target, is_built), (0, _Trees()))
        if count <= _GROWTH * trained_on:
            return trees
        rich = [s for s in states if len(s.times) >= _FEWEST_FOR_TREES and 0 < min(s.times) < inf]
        if len(rich) > 1 or any(len(state.times) > _MOST_FOR_PROCESS for state in rich):
            share, width = max(_FEWEST_FOR_TREES, _MOST_FOR_TREES // len(rich)), None if is_built else -COMPILED_WIDTH
            tasks, settings = [state.latest(share, width) for state in rich], {**_SETTINGS, "seed": self._seed}
            # A candidate that failed to compile has no figures from the compiler, which would give the answer away.
            before_compiling = [state.latest(share, -COMPILED_WIDTH) for state in rich]
            speed = train(tasks, partial(_log_speeds, target, None), settings)
            self._trees[target, is_built] = (
                count,
                (trees := _Trees(speed, train_on_failures(before_compiling, settings))),
            )
        return trees


def learnt_row(candidate: Candidate) -> list[float]:
    return candidate.features + compiled_features(candidate.resources)


def _bound(score: float, doubt: float, chance_to_work: float, deviations: float) -> float:
    """The score that is passed as rarely as so many deviations are. Only a candidate that works can pass it."""
    chance_to_pass = max(_NORMAL.cdf(-deviations), 1e-15)
    if chance_to_work <= chance_to_pass:
        return score + chance_to_work - _HOPELESS
    return score - doubt * _NORMAL.inv_cdf(chance_to_pass / chance_to_work)


def _log_speeds(target: str, trees: Any, rows: Array) -> Array:
    expected = rows[:, 0] if target == KNOBS else prior.log_speeds(prior.prior_name(target), rows)
    return expected + (corrections(trees, rows) if trees else 0)


def _labels(times: Array, rank_share: float) -> Array:
    ranks = 1 - np.searchsorted(np.sort(times), times) / len(times)
    return rank_share * ranks + (1 - rank_share) * times.min() / times if times.min() > 0 else ranks
