"""Space generators. A design space is a schedule whose trace holds sampling instructions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.optional import Completed
from torch_autosched.search.rules.protocols import Phase, Rule
from torch_autosched.search.rules.traits import is_untouched
from torch_autosched.search.targets.registry import tuner_for
from torch_autosched.search.task import Task

MAX_SPACES = 16


class SpaceGenerator(Protocol):
    def generate(self, task: Task, seed: int) -> list[Schedule]:
        """The task's design spaces. The decisions that each has taken are its first guess."""


class GeneratorTraits(Completed[SpaceGenerator]):
    fixes_decisions = False  # whether it takes the same decisions whatever the seed


class _RuleTraits(Completed[Rule]):
    consumers_first = False  # whether it is offered the blocks from the last to the first


@dataclass(frozen=True)
class _TargetsRule:
    """Stands for whichever rule the task's target has for a phase."""

    phase: Phase

    @property
    def consumers_first(self) -> bool:
        return self.phase.visits_consumers_first

    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        rule = tuner_for(sch.state.target).rules.get(self.phase)
        return rule.apply(sch, block) if rule else [sch]


def default_rules() -> list[Rule]:
    return [_TargetsRule(phase) for phase in Phase]


class RuleSpace:
    """Offers every block that is still untouched to each rule in turn."""

    fixes_decisions = True  # rules give each sampling step its best guess, whatever the seed

    def __init__(self, rules: Sequence[Rule] | None = None) -> None:
        self.rules = default_rules() if rules is None else list(rules)

    def generate(self, task: Task, seed: int = 0) -> list[Schedule]:
        spaces = [Schedule(task, seed, error_render_level="fast")]
        spaces[0].is_design_space = True
        for rule in self.rules:
            spaces = [result for sch in spaces for result in _apply_everywhere(rule, sch)][:MAX_SPACES]
        return spaces


def _apply_everywhere(rule: Rule, start: Schedule) -> list[Schedule]:
    def offer(sch: Schedule, name: str) -> list[Schedule]:
        is_waiting = any(block.name == name and is_untouched(block) for block in sch.state.blocks)
        return rule.apply(sch, sch.get_block(name)) if is_waiting else [sch]

    names, spaces = [block.name for block in start.state.blocks], [start]
    for name in reversed(names) if _RuleTraits(rule).consumers_first else names:
        spaces = [result for sch in spaces for result in offer(sch, name)][:MAX_SPACES]
    return spaces


class ScheduleFn:
    """The space of a function that schedules `sch` in place, or returns one or several schedules."""

    def __init__(self, function: Callable[[Schedule], Schedule | Sequence[Schedule] | None]) -> None:
        self.function = function

    def generate(self, task: Task, seed: int = 0) -> list[Schedule]:
        sch = Schedule(task, seed)
        result = self.function(sch)
        return [sch] if result is None else [result] if isinstance(result, Schedule) else list(result)
