"""The search of layouts: which stretches of convolutions get the other one than the rule gave them.

Each side's tasks include its conversions, so the cost of changing the layout is measured with it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from weakref import WeakKeyDictionary

from torch_autosched.choices import ON_A_LAYOUT, Choices, Decision
from torch_autosched.faults import Faults
from torch_autosched.graph.passes.stretches import Stretch, stretches_of, sums_over_channels
from torch_autosched.lowering.collector import collector_paused
from torch_autosched.options import Options
from torch_autosched.search.store.records import Verdict
from torch_autosched.search.task import Task, deduplicate
from torch_autosched.search.tuning.contests import Contest
from torch_autosched.session.decisions import Decisions, Question, digest
from torch_autosched.session.graphs import Compiled, Extractor
from torch_autosched.session.kernels import Kernels

KINDS = "images left in their own layout", "images with their channels innermost"
FEWEST_ELEMENTS = 1 << 15  # of a stretch's largest image; a smaller one is converted in the cache
_MOST_LAYERS = 6  # distinct ones. A longer stretch pays for its two conversions, and its rivals would take the budget.
_MOST_STRETCHES = 4  # of a graph, which goes through its passes again for each


@dataclass
class _LayoutQuestion(Question):
    stretch: Stretch
    ours: list[Task]
    theirs: list[Task]
    least_gain = 1.1  # the two sides are timed task by task, and the machine's speed drifts meanwhile

    @property
    def kind(self) -> str:
        return KINDS[not sums_over_channels(self.stretch)]

    @cached_property
    def topic(self) -> str:
        return f"{_start_of_keys(self.stretch)}-{digest(sorted(task.key for task in self.ours))}"

    @property
    def holders(self) -> list[Task]:
        return self.ours

    @property
    def challengers(self) -> list[Task]:
        return self.theirs


class Layouts:
    def __init__(
        self,
        options: Options,
        extractor: Extractor,
        kernels: Kernels,
        decisions: Decisions,
        choices: Choices,
        faults: Faults,
    ) -> None:
        self._options, self._extractor, self._kernels = options, extractor, kernels
        self._decisions, self._choices, self._faults = decisions, choices, faults
        self._asked = WeakKeyDictionary[Compiled, dict[Stretch, _LayoutQuestion | None]]()

    @collector_paused()
    def worth_a_contest(self, graphs: Sequence[Compiled], most: int) -> dict[str, Contest]:
        """By their keys. The estimate has no say, as it does not see what a layout does to the caches."""
        if not most or not self._options.search_graph:
            return {}
        with self._faults.contained("looking for other layouts", "the rule's are kept"):
            searched = [graph for graph in graphs if graph.is_searched and not graph.setting.target.is_emulated]
            asked = (self._question(graph, stretch) for graph in searched for stretch in self._short_stretches(graph))
            questions = [question for question in asked if question and self._kernels.unknown(question.holders)]
            return {question.key: Contest(question.holders, question.challengers) for question in questions[:most]}
        return {}

    def apply(self, graphs: Sequence[Compiled]) -> None:
        """Give each graph the layouts that the verdicts favour."""
        verdicts = self._decisions.known(ON_A_LAYOUT)
        for graph in graphs if verdicts or self._kernels.server else ():
            with self._faults.contained("using another layout", "the rule's is kept"):
                self._apply(graph, verdicts)

    def _apply(self, graph: Compiled, verdicts: dict[str, Verdict]) -> None:
        server, changed = self._kernels.server, set()
        lacks_kernels = server and not all(server.has(site.task) for site in graph.extraction.sites)
        for stretch in self._short_stretches(graph):
            may_change = lacks_kernels or any(key.startswith(_start_of_keys(stretch)) for key in verdicts)
            is_changed = stretch in graph.setting.other_layouts
            if (may_change or is_changed) and (question := self._question(graph, stretch)):
                verdict = self._decisions.verdict_on(question, verdicts)
                if is_taken := self._decisions.favours_change(question, verdict):
                    changed.add(stretch)
                if verdict:
                    names = tuple(task.name for task in question.holders)
                    self._choices.add_decision(question.key, Decision(question.kind, names, verdict, is_taken))
        if changed != graph.setting.other_layouts:
            graph.extraction = self._extractor.with_other_layouts(graph, changed)
            graph.setting = replace(graph.setting, other_layouts=frozenset(changed))

    def _short_stretches(self, graph: Compiled) -> list[Stretch]:
        """The largest first. Those whose sizes vary keep the rule's layout."""
        if "channels_last" not in graph.passes:
            return []
        every = dict.fromkeys(stretches_of(graph.traced.graph).values())
        short = (one for one in every if len(one) <= _MOST_LAYERS and _largest_image(one) >= FEWEST_ELEMENTS)
        return sorted(short, key=_largest_image, reverse=True)[:_MOST_STRETCHES]

    def _question(self, graph: Compiled, stretch: Stretch) -> _LayoutQuestion | None:
        """It is first asked while the graph has the rules' tasks, and then kept. None if the layout changes no task."""
        if stretch not in (asked := self._asked.setdefault(graph, {})):
            both = graph.extraction, self._extractor.with_other_layouts(graph, [stretch])
            calls = max(1, graph.calls)
            ours, theirs = (deduplicate(replace(site.task, count=calls) for site in one.sites) for one in both)
            sides = _beyond(ours, theirs), _beyond(theirs, ours)
            are_fixed = not any(task.program.sizes for side in sides for task in side)
            asked[stretch] = _LayoutQuestion(stretch, *sides) if all(sides) and are_fixed else None
        return asked[stretch]


def _start_of_keys(stretch: Stretch) -> str:
    """It shows that a stretch has no verdict, without the cost of extracting its tasks again."""
    return ON_A_LAYOUT + digest(sorted(map(str, stretch)))


def _largest_image(stretch: Stretch) -> int:
    """Its elements, or 0 if it has a run-time size."""
    return max(prod(image) if all(isinstance(size, int) for size in image) else 0 for image, _ in stretch)


def _beyond(tasks: Sequence[Task], others: Sequence[Task]) -> list[Task]:
    """The uses of the tasks that the others lack."""
    shared = Counter({task.identity: task.count for task in others})
    left = (replace(task, count=task.count - shared[task.identity]) for task in tasks)
    return [task for task in left if task.count > 0]
