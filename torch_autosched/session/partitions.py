"""The search of the graph: which regions get another partition than the rules gave them.

Regions of one kind with the same tasks, as repeated layers have, share one decision. It is stored as a verdict.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from torch.fx import Node

from torch_autosched.choices import ON_A_PARTITION, Choices, Decision
from torch_autosched.faults import Faults
from torch_autosched.graph.partition.extraction import Alternatives
from torch_autosched.graph.partition.regions import Region
from torch_autosched.graph.partition.site import Site
from torch_autosched.lowering.collector import collector_paused
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.options import Options
from torch_autosched.search.measure.pieces import Wiring
from torch_autosched.search.rules.layers import reduces_in_one_kernel
from torch_autosched.search.space.default import default_schedule
from torch_autosched.search.store.records import Verdict
from torch_autosched.search.targets.registry import tuner_for
from torch_autosched.search.task import Task
from torch_autosched.search.tuning.contests import Contest, CutContest
from torch_autosched.session.decisions import Decisions, Question, digest
from torch_autosched.session.graphs import Compiled
from torch_autosched.session.kernels import Kernels

FEWEST_BYTES = 1 << 17  # that pass between a region's pieces; fewer stay in the cache anyway
_LEAST_HOPE = 0.97  # the estimate's ratio of the rules' way to the other
_ESTIMATED_FOR_EACH = 3  # regions, of which the estimate picks one


@dataclass
class _Question(Question):
    """About all the regions that share a decision. `region` is one of them."""

    region: Region
    alternatives: Alternatives
    count: int = 0
    least_gain = 1.02

    @cached_property
    def topic(self) -> str:
        return ON_A_PARTITION + digest([self.region.kind, *(site.task.key for site in self.region.sites)])

    @property
    def holders(self) -> list[Task]:
        return [site.task for site in self.region.sites]

    @property
    def challengers(self) -> list[Task]:
        return [site.task for site in self.alternatives.sites_of(self.region)]

    def contest(self) -> CutContest:
        ours, theirs = self.region.sites, self.alternatives.sites_of(self.region)
        (whole,), pieces = (ours, theirs) if (is_a_cut := len(ours) == 1) else (theirs, ours)
        task = replace(whole.task, count=self.count, library=whole.task.library if is_a_cut else None)
        parts = [replace(piece.task, count=self.count) for piece in pieces]
        return CutContest(task, parts, list(_wirings(whole, pieces)), is_whole_by_default=is_a_cut)


class Partitions:
    def __init__(
        self, options: Options, kernels: Kernels, decisions: Decisions, choices: Choices, faults: Faults
    ) -> None:
        self._options, self._kernels, self._choices, self._faults = options, kernels, choices, faults
        self._decisions = decisions

    @collector_paused()
    def worth_a_contest(self, graphs: Sequence[Compiled], most: int) -> dict[str, Contest]:
        """By their keys: the few of which the estimate expects the most."""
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

    def apply(self, graphs: Sequence[Compiled]) -> None:
        """Give each graph the partition that the verdicts favour. Where regions overlap, the larger gain wins."""
        if not (verdicts := self._decisions.known(ON_A_PARTITION)):
            return
        for graph in graphs:
            with self._faults.contained("using another partition", "the rules' is kept"):
                self._apply(graph, verdicts)

    def _apply(self, graph: Compiled, verdicts: dict[str, Verdict]) -> None:
        if not (alternatives := graph.extraction.alternatives):
            return
        questions = (_Question(region, alternatives, max(1, graph.calls)) for region in self._regions(alternatives))
        decided = [(q, found) for q in questions if (found := self._decisions.verdict_on(q, verdicts))]
        changed, spoken_for = [], set[Site]()
        for question, verdict in sorted(decided, key=lambda pair: pair[1].tuned_us - pair[1].original_us):
            is_free = spoken_for.isdisjoint(question.region.sites)
            if is_taken := is_free and self._decisions.favours_change(question, verdict):
                changed.append(question.region)
                spoken_for.update(question.region.sites)
            names = tuple(task.name for task in question.holders)
            self._choices.add_decision(question.key, Decision(question.region.kind, names, verdict, is_taken))
        graph.extraction = alternatives.taking(changed)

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
