"""The search of the graph: which regions get another partition than the rules gave them.

Regions of one kind with the same tasks, as repeated layers have, share one decision. It is stored as a verdict.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf

from torch.fx import Node

from torch_autosched.choices import ON_A_PARTITION, Choices, Decision
from torch_autosched.faults import Faults
from torch_autosched.graph.partition.extraction import Alternatives
from torch_autosched.graph.partition.regions import Region
from torch_autosched.graph.partition.site import Site
from torch_autosched.lowering.collector import collector_paused
from torch_autosched.lowering.errors import LoweringError, surviving
from torch_autosched.options import Options
from torch_autosched.search.measure.pieces import Wiring
from torch_autosched.search.rules.layers import reduces_in_one_kernel
from torch_autosched.search.space.default import default_schedule
from torch_autosched.search.store.records import Verdict
from torch_autosched.search.targets.registry import tuner_for
from torch_autosched.search.task import Task
from torch_autosched.search.tuning.contests import Contest
from torch_autosched.search.tuning.scheduler import Budget
from torch_autosched.session.graphs import Compiled
from torch_autosched.session.kernels import Kernels

FEWEST_BYTES = 1 << 17  # that pass between a region's pieces; fewer stay in the cache anyway
_LEAST_GAIN = 1.02
_LEAST_HOPE = 0.97  # the estimate's ratio of the rules' way to the other
_SECONDS_FOR_EACH, _TRIALS_FOR_EACH = 4, 48  # of the budget, that allow for one more contest
_MOST_CONTESTS = 48
_ESTIMATED_FOR_EACH = 3  # regions, of which the estimate picks one


@dataclass
class _Question:
    """About all the regions that share a decision. `region` is one of them."""

    region: Region
    alternatives: Alternatives
    count: int = 0

    @cached_property
    def topic(self) -> str:
        """The start of its key, which is the same on any hardware."""
        return ON_A_PARTITION + _digest([self.region.kind, *(site.task.key for site in self.region.sites)])

    @cached_property
    def key(self) -> str:
        return f"{self.topic}-{_digest([self.region.sites[0].task.target.key])}"

    @property
    def holders(self) -> list[Task]:
        return [site.task for site in self.region.sites]

    @property
    def challengers(self) -> list[Task]:
        return [site.task for site in self.alternatives.sites_of(self.region)]

    def contest(self) -> Contest:
        ours, theirs = self.region.sites, self.alternatives.sites_of(self.region)
        (whole,), pieces = (ours, theirs) if (is_a_cut := len(ours) == 1) else (theirs, ours)
        task = replace(whole.task, count=self.count, library=whole.task.library if is_a_cut else None)
        parts = [replace(piece.task, count=self.count) for piece in pieces]
        return Contest(task, parts, list(_wirings(whole, pieces)), is_whole_by_default=is_a_cut)


class Partitions:
    def __init__(self, options: Options, kernels: Kernels, choices: Choices, faults: Faults) -> None:
        self._options, self._kernels, self._choices, self._faults = options, kernels, choices, faults
        self._verdicts: dict[str, Verdict] = {}

    @collector_paused()
    def worth_a_contest(self, graphs: Sequence[Compiled], allowance: Budget) -> dict[str, Contest]:
        """By their keys: the few of which the estimate expects the most."""
        limits = ((allowance.seconds, _SECONDS_FOR_EACH), (allowance.trials, _TRIALS_FOR_EACH))
        most = int(min(_MOST_CONTESTS, *(inf if limit is None else limit / each for limit, each in limits)))
        if not most or not self._options.search_graph:
            return {}
        with self._faults.contained("looking for other partitions", "the rules' are kept"):
            searched = [graph for graph in graphs if graph.is_searched and not graph.setting.target.is_emulated]
            questions = [q for q in self._questions(searched).values() if self._kernels.unknown(q.holders)]
            questions.sort(key=lambda question: -question.count * _bytes_at_stake(question.region))
            gains: dict[str, tuple[float, _Question]] = {}
            for question in (q for q in questions if _bytes_at_stake(q.region) >= FEWEST_BYTES):
                if len(gains) < _ESTIMATED_FOR_EACH * most and question.challengers:
                    gains[question.key] = _expected_gain(question), question
            ranked = sorted((pair for pair in gains.values() if pair[0] > 0), key=lambda pair: -pair[0])
            return {question.key: question.contest() for _, question in ranked[:most]}
        return {}

    def store(self, verdicts: dict[str, Verdict]) -> None:
        self._verdicts |= verdicts
        with surviving("the decisions on the graph are not stored"):
            for key, verdict in verdicts.items():
                self._kernels.database.set_verdict(key, verdict)

    def apply(self, graphs: Sequence[Compiled]) -> None:
        """Give each graph the partition that the verdicts favour. Where regions overlap, the larger gain wins."""
        if not (verdicts := self._known_verdicts()):
            return
        for graph in graphs:
            with self._faults.contained("using another partition", "the rules' is kept"):
                self._apply(graph, verdicts)

    def _apply(self, graph: Compiled, verdicts: dict[str, Verdict]) -> None:
        if not (alternatives := graph.extraction.alternatives):
            return
        questions = (_Question(region, alternatives, max(1, graph.calls)) for region in self._regions(alternatives))
        decided = [(q, found) for q in questions if (found := self.verdict_on(q, verdicts))]
        changed, spoken_for = [], set[Site]()
        for question, verdict in sorted(decided, key=lambda pair: pair[1].tuned_us - pair[1].original_us):
            if is_taken := spoken_for.isdisjoint(question.region.sites) and self._favours_change(question, verdict):
                changed.append(question.region)
                spoken_for.update(question.region.sites)
            names = tuple(task.name for task in question.holders)
            self._choices.add_decision(question.key, Decision(question.region.kind, names, verdict, is_taken))
        graph.extraction = alternatives.taking(changed)

    def verdict_on(self, question: _Question, verdicts: dict[str, Verdict]) -> Verdict | None:
        """A served file may be from other hardware."""
        others = (verdict for key, verdict in verdicts.items() if key.startswith(question.topic))
        return verdicts.get(question.key) or (next(others, None) if self._kernels.server else None)

    def _favours_change(self, question: _Question, verdict: Verdict) -> bool:
        is_faster, server = verdict.tuned_us * _LEAST_GAIN < verdict.original_us, self._kernels.server
        if server and not all(map(server.has, question.holders)):
            is_faster = True  # it lost on some hardware, but the file has only the kernels of one where it won
        if not is_faster or not (tasks := question.challengers):
            return False
        known = (self._kernels.results.get(task.identity) for task in tasks)
        return not any(result.error for result in known if result) and (not server or all(map(server.has, tasks)))

    def _known_verdicts(self) -> dict[str, Verdict]:
        stored = self._kernels.server.export.verdicts if self._kernels.server else {}
        if not self._kernels.server and self._options.search_graph:
            with surviving("stored decisions on the graph are not used"):
                stored = self._kernels.database.verdicts()
        return {key: verdict for key, verdict in (stored | self._verdicts).items() if key.startswith(ON_A_PARTITION)}

    def _regions(self, alternatives: Alternatives) -> Iterator[Region]:
        pinned = self._options.schedules or {}
        return (r for r in alternatives.regions() if not any(site.task.name in pinned for site in r.sites))

    def _questions(self, graphs: Sequence[Compiled]) -> dict[str, _Question]:
        questions: dict[str, _Question] = {}
        for graph in graphs:
            alternatives = graph.extraction.alternatives
            for region in self._regions(alternatives) if alternatives else ():
                assert alternatives is not None
                question = _Question(region, alternatives)
                questions.setdefault(question.key, question).count += max(1, graph.calls)
        return questions


def _digest(texts: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:24]


def _bytes_at_stake(region: Region) -> int:
    """For a chain, what passes between its tasks. For a cut, the task's results stand for that."""
    storing = region.sites[:-1] or region.sites
    return sum(buffer.span * buffer.dtype.bytes for site in storing for buffer in site.task.program.results)


def _expected_gain(question: _Question) -> float:
    """In the estimate's own unit. Nothing, for a chain that the target's rules cannot make one kernel of."""
    with suppress(LoweringError):
        tuner, sides = tuner_for(question.holders[0].target), (question.holders, question.challengers)
        holders, challengers = ([default_schedule(task, predicts=False).mod for task in side] for side in sides)
        if len(challengers) == 1 and not reduces_in_one_kernel(challengers[0]):
            return 0.0
        before, after = (sum(map(tuner.rough_cost, nests)) for nests in (holders, challengers))
        return question.count * (before - _LEAST_HOPE * after)
    return 0.0


def _wirings(whole: Site, pieces: Sequence[Site]) -> Iterator[Wiring]:
    def inputs(site: Site) -> list[tuple[Node, int, object]]:
        views = zip(site.task.signature.views, site.task.program.inputs)
        return [(site.arguments[n], offset, (buffer.shape, buffer.strides)) for (n, offset), buffer in views]

    given, made, count = inputs(whole), dict[Node, int](), len(whole.task.program.inputs)
    for piece in pieces:
        yield [(made[one[0]], one[1]) if one[0] in made else (given.index(one), 0) for one in inputs(piece)]
        made |= {node: count + position for node, position in piece.outputs.items()}
        count += len(piece.task.program.results)
