"""Evolutionary search: mutate the best known traces, and measure those that the cost model likes most."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.search.candidate import Candidate
from torch_autosched.search.measure.results import Measurement
from torch_autosched.search.model.cost_model import WholeCostModel
from torch_autosched.search.store.trials import GENERATED, TrialsInMemory
from torch_autosched.search.strategy.base import Strategy

Scores = dict[Candidate, float]


@dataclass(eq=False)
class EvolutionarySearch(Strategy):
    """Each round evolves a population against the cost model, then picks the best that are still unmeasured.

    The population starts from the fastest measured traces, up to `init_measured_ratio` of it, and at least
    `init_min_unmeasured` random ones; sampling stops after `max_fail_count` rejections. In each of
    `genetic_num_iters` generations a member is mutated with `genetic_mutate_prob`, with up to
    `genetic_max_fail_count` tries. A score counts `optimism` standard deviations of the model's doubt, if it has any.
    A share `eps_greedy` of the picks is random, to keep the model honest.
    """

    proposes_ahead = True

    population_size: int = 48
    init_measured_ratio: float = 0.125
    init_min_unmeasured: int = field(default=8, metadata={"min": 0})
    max_fail_count: int = 50
    genetic_num_iters: int = field(default=3, metadata={"min": 0})
    genetic_mutate_prob: float = 1.0
    genetic_max_fail_count: int = 5
    eps_greedy: float = 0.02
    optimism: float = field(default=1.8, metadata={"max": 10})

    def pre_tuning(self, *args: Any, **kwargs: Any) -> None:
        super().pre_tuning(*args, **kwargs)
        self._family: dict[Candidate, object] = {}  # shared by candidates that differ only in their decisions
        self._replayed: dict[Hashable, Candidate | None] = {}
        self._measured: list[tuple[float, Candidate]] = []
        self.runners_up: list[Candidate] = []
        self._guesses = [found for space in self.spaces if (found := self._replay(space, id(space)))]
        self._seeds = iter([found for seed in self.context.seed_traces if (found := self._adopt(seed))])
        records = self.database.records(self.context.task) if self.database else []
        for record in islice(TrialsInMemory(records).fastest_first(*GENERATED), self.population_size):
            try:
                candidate = record.trace and self._adopt(record.trace)
            except ScheduleError:  # it uses a primitive that this process has not registered
                continue
            if candidate and record.measurement.time_us:
                self._measured.append((record.measurement.time_us, candidate))

    def _adopt(self, trace: Trace) -> Candidate | None:
        """The candidate, if one of the design spaces gives the trace's kernel."""

        def outline(steps: Trace) -> Trace:
            return steps.with_decisions(dict.fromkeys(steps.decisions))

        trace = trace.simplified(remove_postproc=True)
        for space in self.spaces:
            if len(space) == len(trace) and outline(space) == outline(trace):
                return self._replay(trace, id(space))
        return self._adopt_by_decisions(trace)

    def _adopt_by_decisions(self, trace: Trace) -> Candidate | None:
        """An earlier release may have reached the same kernel by other steps, such as `vectorize` for `tensorize`."""

        def questions(steps: Trace) -> list[Any]:
            return [step.attrs for step in steps if step.kind.sampled]

        alike = [space for space in self.spaces if questions(space) == questions(trace)]
        if not alike or (stored := self.context.replay(trace)) is None:
            return None
        for space in alike:
            found = self._replay(space.with_decisions(dict(zip(space.decisions, trace.decisions.values()))), id(space))
            if found and found.fingerprint == stored.fingerprint:
                return found
        return None

    def notify_runner_results(self, candidates: Sequence[Candidate], results: Sequence[Measurement]) -> None:
        super().notify_runner_results(candidates, results)
        self._measured += [(r.time_us, c) for c, r in zip(candidates, results) if r.time_us is not None]
        self._measured = sorted(self._measured, key=lambda pair: pair[0])[: self.population_size]

    def propose(self, count: int) -> list[Candidate]:
        picks = self.take_new(self._seeds, count)
        elite = [c for _, c in self._measured[: round(self.population_size * self.init_measured_ratio)]]
        fresh = list(self._sample(max(self.init_min_unmeasured, self.population_size - len(elite))))
        scores = self._scores([*elite, *self._guesses, *self.runners_up, *fresh])
        guesses, self._guesses = sorted(self._guesses, key=lambda guess: -scores[guess]), []
        picks += self.take_new(guesses, (count - len(picks) + 1) // 2)
        has_opinion = len(set(scores.values())) > 1
        ranked = self._evolve(elite, scores, has_opinion)
        wanted = count - len(picks)
        explore = sum(self.context.rng.random() < (self.eps_greedy if has_opinion else 0.5) for _ in range(wanted))
        picks += self.take_new(ranked, wanted - explore)
        picks += self.take_new(fresh + ranked, count - len(picks))

        self.runners_up = ranked[: self.population_size // 2]
        kept = {*picks, *self.runners_up, *(candidate for _, candidate in self._measured)}
        self._family = {candidate: family for candidate, family in self._family.items() if candidate in kept}
        self._replayed = {key: candidate for key, candidate in self._replayed.items() if candidate in kept}
        return picks

    def _sample(self, count: int) -> Iterator[Candidate]:
        failures = 0
        while count and failures < self.max_fail_count:
            space = self.context.rng.choice(self.spaces)
            if candidate := self.context.replay(space, resample=True):
                self._family[candidate] = id(space)
                yield candidate
            count, failures = (count - 1, failures) if candidate else (count, failures + 1)

    def _evolve(self, elite: list[Candidate], scores: Scores, has_opinion: bool) -> list[Candidate]:
        """Everything that the generations produce, the most promising first."""
        rng = self.context.rng

        def ranked() -> list[Candidate]:
            return sorted((c for c in scores if c not in elite), key=lambda c: (-scores[c], rng.random()))

        for generation in range(self.genetic_num_iters if scores else 0):
            # A measured winner breeds whatever the model thinks of it.
            parents = (
                elite
                if elite and not (generation and has_opinion)
                else elite[:1] + ranked()[: self.population_size // 4]
            )
            chosen = rng.choices(parents, [1 / (rank + 1) for rank in range(len(parents))], k=self.population_size)
            children = [self._mutate(c) if rng.random() < self.genetic_mutate_prob else c for c in chosen]
            scores |= self._scores([child for child in children if child not in scores])
        return ranked()

    def _scores(self, candidates: list[Candidate]) -> Scores:
        model, task, candidates = self.cost_model, self.context.task, list(dict.fromkeys(candidates))
        if not model or not candidates:
            return dict.fromkeys(candidates, 0.0)
        return dict(zip(candidates, WholeCostModel(model).upper_bounds(task, candidates, self.optimism)))

    def _mutate(self, parent: Candidate) -> Candidate:
        """One change, and sometimes more, since sizes often pay only together."""
        context, trace = self.context, parent.trace.without_postproc()
        for _ in range(self.genetic_max_fail_count):
            mutant = trace
            for _ in range(context.rng.choice((1, 1, 2, 3))):
                mutators = context.rng.sample(list(context.mutators), len(context.mutators))
                mutant = next((new for m in mutators if (new := m.mutate(mutant, context.rng)) is not None), mutant)
            if mutant is trace:
                break
            family = self._family.setdefault(parent, object()) if trace.has_same_steps(mutant) else object()
            if child := self._replay(mutant, family):
                return child
        return parent

    def _replay(self, trace: Trace, family: object) -> Candidate | None:
        decisions = list(trace.decisions.values())
        key = object() if None in decisions else (family, repr(decisions))
        if key not in self._replayed:
            self._replayed[key] = self.context.replay(trace)
        if candidate := self._replayed[key]:
            self._family[candidate] = family
        return candidate
