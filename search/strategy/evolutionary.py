"""Evolutionary search: mutate the best known traces, and measure those that the cost model likes most."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.search.candidate import Candidate
from torch_autosched.search.database import best_records
from torch_autosched.search.measure.results import Measurement
from torch_autosched.search.strategy.base import Strategy


@dataclass(eq=False)
class EvolutionarySearch(Strategy):
    """Each round evolves a population against the cost model, then picks the best that are still unmeasured.

    The population starts from the fastest measured traces, up to `init_measured_ratio` of it, and at least
    `init_min_unmeasured` random ones; sampling stops after `max_fail_count` rejections. In each of
    `genetic_num_iters` generations a member is mutated with `genetic_mutate_prob`, with up to
    `genetic_max_fail_count` tries. A share `eps_greedy` of the picks is random, to keep the model honest.
    """

    population_size: int = 32
    init_measured_ratio: float = 0.25
    init_min_unmeasured: int = field(default=8, metadata={"min": 0})
    max_fail_count: int = 50
    genetic_num_iters: int = field(default=2, metadata={"min": 0})
    genetic_mutate_prob: float = 0.85
    genetic_max_fail_count: int = 5
    eps_greedy: float = 0.1

    def pre_tuning(self, *args: Any, **kwargs: Any) -> None:
        super().pre_tuning(*args, **kwargs)
        self._first_guesses = iter(self.spaces)
        self._measured: list[tuple[float, Candidate]] = []
        records = best_records(self.database, self.context.task, self.population_size) if self.database else []
        for record in records:
            try:
                candidate = record.trace and self.context.replay(record.trace)
            except ScheduleError:  # it uses a primitive that this process has not registered
                continue
            if candidate and record.measurement.time_us and self._in_space(candidate.trace):
                self._measured.append((record.measurement.time_us, candidate))

    def _in_space(self, trace: Trace) -> bool:
        def outline(steps: Trace) -> Trace:
            return steps.with_decisions(dict.fromkeys(steps.decisions))

        return outline(trace.without_postproc()) in map(outline, self.spaces)

    def notify_runner_results(self, candidates: Sequence[Candidate], results: Sequence[Measurement]) -> None:
        super().notify_runner_results(candidates, results)
        self._measured += [(result.time_us, c) for c, result in zip(candidates, results) if result.time_us]
        self._measured = sorted(self._measured, key=lambda pair: pair[0])[: self.population_size]

    def propose(self, count: int) -> list[Candidate]:
        picks = self.take_new(map(self.context.replay, self._first_guesses), count)
        if (wanted := count - len(picks)) == 0:
            return picks
        elite = [c for _, c in self._measured[: round(self.population_size * self.init_measured_ratio)]]
        fresh = list(self._sample(max(self.init_min_unmeasured, self.population_size - len(elite))))
        ranked = self._evolve(elite, fresh)
        explore = sum(self.context.rng.random() < self.eps_greedy for _ in range(wanted))
        picks += self.take_new(ranked, wanted - explore)
        return picks + self.take_new(fresh + ranked, count - len(picks))

    def _sample(self, count: int) -> Iterator[Candidate]:
        failures = 0
        while count and failures < self.max_fail_count:
            candidate = self.context.replay(self.context.rng.choice(self.spaces), resample=True)
            count, failures = (count - 1, failures) if candidate else (count, failures + 1)
            yield from [candidate] if candidate else []

    def _evolve(self, elite: list[Candidate], fresh: list[Candidate]) -> list[Candidate]:
        """Everything that the generations produce, the most promising first."""
        rng, population = self.context.rng, elite + fresh
        scores = self._scores(population)
        for _ in range(self.genetic_num_iters if population else 0):
            # A measured winner breeds whatever the model thinks of it.
            parents = elite[:2] + sorted(population, key=lambda candidate: -scores[candidate])
            chosen = rng.choices(parents, [1 / (rank + 2) for rank in range(len(parents))], k=self.population_size)
            children = (self._mutate(c) if rng.random() < self.genetic_mutate_prob else c for c in chosen)
            population = list(dict.fromkeys(children))
            scores |= self._scores([candidate for candidate in population if candidate not in scores])
        return sorted((c for c in scores if c not in elite), key=lambda candidate: -scores[candidate])

    def _scores(self, candidates: list[Candidate]) -> dict[Candidate, float]:
        model, rng = self.cost_model, self.context.rng
        predicted = model.predict(self.context.task, candidates) if model and candidates else [0.0] * len(candidates)
        return {candidate: score + 1e-6 * rng.random() for candidate, score in zip(candidates, predicted)}

    def _mutate(self, parent: Candidate) -> Candidate:
        context, trace = self.context, parent.trace.without_postproc()
        for _ in range(self.genetic_max_fail_count):
            mutators = context.rng.sample(list(context.mutators), len(context.mutators))
            mutant = next((new for m in mutators if (new := m.mutate(trace, context.rng)) is not None), None)
            if mutant is not None and (child := context.replay(mutant)):
                return child
        return parent
