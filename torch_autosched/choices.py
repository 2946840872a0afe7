"""The record of what was chosen for a model. A report and an exported file are views of it.

It holds no kernel and no tensor, so it may outlive the model.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch_autosched.exports.entry import Entry
from torch_autosched.exports.file import Export, Range
from torch_autosched.log import LOGGER
from torch_autosched.search.store.configs import ConfigWinner, KernelCase
from torch_autosched.search.store.records import Verdict
from torch_autosched.search.tuning.choice import Trial, TuneResult

# Starts the key of a verdict whose original is the tuned model without CUDA graphs, and whose tuned one has them.
ON_CUDA_GRAPHS = "cuda-graphs-"
# Starts the key of one whose original is a graph's kernels for a larger range, and whose tuned one is its own.
ON_A_VARIANT = "variant-"
# Starts the key of one whose original is the rules' partition of a region, and whose tuned one is another.
ON_A_PARTITION = "partition-"
# The same for the layout of a stretch of convolutions.
ON_A_LAYOUT = "layout-"
Identity = tuple[str, str]  # a task's key and its target's


@dataclass(frozen=True)
class Choice:
    """What runs for one task. `entry` is the part that an exported file holds."""

    entry: Entry
    hardware: str
    measured_with: Mapping[str, str]  # versions
    trials: int
    reused: int
    history: tuple[Trial, ...]
    tuned_on: str | None
    miss: str | None
    has_changed: bool
    is_pinned: bool

    @staticmethod
    def of(
        result: TuneResult, count: int, skipped_passes: Collection[str] = (), excluded: Collection[str] = ()
    ) -> Choice:
        return Choice(
            Entry.of_this_release(result, count, skipped_passes, excluded),
            hardware=result.task.target.hardware,
            measured_with=dict(result.versions),
            trials=result.trials,
            reused=result.reused,
            history=result.history,
            tuned_on=result.tuned_on,
            miss=result.miss,
            has_changed=result.has_changed,
            is_pinned=result.is_pinned,
        )

    @cached_property
    def trace_text(self) -> str | None:
        return None if self.entry.trace is None else self.entry.trace.as_python()

    def after(self, earlier: Choice) -> Choice:
        """For a task that two models have met."""
        return replace(
            self,
            entry=replace(self.entry, count=self.entry.count + earlier.entry.count),
            trials=self.trials + earlier.trials,
            reused=earlier.reused,
            history=self.history or earlier.history,
        )


@dataclass(frozen=True)
class Decision:
    """On the regions or stretches that the rules made these `tasks` of. `kind` says what the other way is."""

    kind: str
    tasks: tuple[str, ...]
    verdict: Verdict
    is_taken: bool  # the other way


@dataclass(frozen=True)
class ConfigChoice:
    """What a hand-written kernel runs with for one key. Without a `winner`, that is a guess."""

    case: KernelCase
    config: Mapping[str, Any]
    source: str  # "search", "database", "file" or "guess"
    winner: ConfigWinner | None = None
    trials: int = 0  # in this process
    rejected: tuple[tuple[Mapping[str, Any], str], ...] = ()  # each config that failed, and why
    note: str | None = None

    @staticmethod
    def stored(winner: ConfigWinner, source: str) -> ConfigChoice:
        return ConfigChoice(winner.case, winner.config, source, winner)


@dataclass
class Choices:
    target: str | None = None  # its kind
    tasks: dict[Identity, Choice] = field(default_factory=dict)
    verdicts: list[tuple[str, Verdict]] = field(default_factory=list)  # by a key for a model, or for a graph
    fallbacks: dict[tuple[str, str], int] = field(default_factory=dict)  # how often, by operator and reason
    generated_flops: int = 0
    total_flops: int = 0
    notes: list[str] = field(default_factory=list)  # on faults that were worked around, and checks that were not made
    generated_s: float = 0  # of one call of the tuned model, in generated kernels
    total_s: float | None = None  # of that call, if it was timed
    ranges: set[Range] = field(default_factory=set)
    decisions: dict[str, Decision] = field(default_factory=dict)  # by the keys of their verdicts
    contested_trials: dict[Identity, int] = field(default_factory=dict)  # of the tasks in those, used or not
    configs: list[ConfigChoice] = field(default_factory=list)

    @staticmethod
    def of(results: Iterable[TuneResult], verdicts: Mapping[str, Verdict] | None = None) -> Choices:
        """Of tasks with no model around them."""
        choices = Choices(verdicts=list((verdicts or {}).items()))
        for result in sorted(results, key=lambda result: -result.task.work):
            choices.add(result, result.task.count)
            choices.target = choices.target or result.task.target.kind
            choices.total_flops += (flops := result.task.count * result.task.program.flops)
            if result.source != "library":
                choices.generated_flops += flops
        return choices

    @staticmethod
    def merged(records: Iterable[Choices]) -> Choices:
        """Where they have a task in common, the later one's choice stands."""
        total = Choices(total_s=0)
        for record in records:
            total.generated_s += record.generated_s
            total.total_s = None if total.total_s is None or record.total_s is None else total.total_s + record.total_s
            total.target = record.target or total.target
            for identity, choice in record.tasks.items():
                total.tasks[identity] = choice.after(total.tasks[identity]) if identity in total.tasks else choice
            for fallback, count in record.fallbacks.items():
                total.fallbacks[fallback] = total.fallbacks.get(fallback, 0) + count
            total.verdicts += record.verdicts
            total.ranges |= record.ranges
            total.decisions |= record.decisions
            total.contested_trials |= record.contested_trials
            total.configs += record.configs
            total.generated_flops += record.generated_flops
            total.total_flops += record.total_flops
            for note in record.notes:
                total.note(note)
        return total

    def add(
        self, result: TuneResult, count: int, skipped_passes: Collection[str] = (), excluded: Collection[str] = ()
    ) -> None:
        self.tasks[result.task.identity] = Choice.of(result, count, skipped_passes, excluded)

    def add_decision(self, key: str, decision: Decision) -> None:
        """Some of the regions that share one may overlap with a better one."""
        if decision.is_taken or key not in self.decisions:
            self.decisions[key] = decision

    @property
    def trials_of_unused_tasks(self) -> int:
        return sum(trials for identity, trials in self.contested_trials.items() if identity not in self.tasks)

    def count_of(self, identity: Identity) -> int:
        return self.tasks[identity].entry.count if identity in self.tasks else 0

    def forget_tasks(self) -> None:
        """Before the same graphs are added again, with other tasks or kernels."""
        self.tasks, self.generated_flops, self.total_flops, self.ranges = {}, 0, 0, set()
        self.decisions = {}

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def note_fallback(self, op: str, reason: str, count: int = 1) -> None:
        """A recompiled graph leaves the same operators to PyTorch again, so counts are not added up."""
        if (op, reason) not in self.fallbacks:
            LOGGER.info("%s stays with PyTorch: %s", op, reason)
        self.fallbacks[op, reason] = max(count, self.fallbacks.get((op, reason), 0))

    def export(self) -> Export:
        """Without the tasks that were missing from the file that was served, as nothing was chosen for those."""
        entries = {identity: choice.entry for identity, choice in self.tasks.items() if not choice.miss}
        verdicts = dict(self.verdicts) | {key: decision.verdict for key, decision in self.decisions.items()}
        configs = {choice.winner.identity: choice.winner for choice in self.configs if choice.winner}
        return Export(entries=entries, verdicts=verdicts, ranges=set(self.ranges), configs=configs)
