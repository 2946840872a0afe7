"""The choice for one task on one target, as an exported file holds it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields, replace
from math import inf
from typing import Any

from torch_autosched.lowering.backends.registry import is_target_key, target_of_key
from torch_autosched.lowering.errors import DefinitionError, ScheduleError
from torch_autosched.lowering.ir.program import is_usable_name
from torch_autosched.lowering.ir.serialize import program_from_json, program_to_json
from torch_autosched.lowering.ir.signature import Signature
from torch_autosched.lowering.ir.target import kind_of
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.lowering.versions import PACKAGE, own_version
from torch_autosched.search.task import Task
from torch_autosched.search.tuning.choice import TuneResult, replay

MOST_INSTRUCTIONS = 10_000
_OPTIONAL_NAMES = ("skipped_passes", "excluded")  # lists of names, which a file leaves out where they are empty


@dataclass(frozen=True)
class Entry:
    """Where the library won, `trace` is the runner-up. It is None only if no generated kernel works."""

    name: str
    key: str
    ops: list[str]
    count: int
    target: str
    versions: Mapping[str, str]
    source: str
    generated_us: float | None
    default_us: float | None
    library_us: float | None
    roofline_us: float | None
    noise: float
    weights: list[int]
    computation: dict[str, Any]
    trace: Trace | None
    skipped_passes: tuple[str, ...] = ()  # its model went without these graph passes, which gave a wrong result
    excluded: tuple[str, ...] = ()  # the labels of what its model left to PyTorch

    @staticmethod
    def of(result: TuneResult) -> Entry:
        task, trace = result.task, result.schedule.trace if result.schedule else None
        return Entry(
            *(task.name, task.key, list(task.ops), task.count, task.target.key, result.versions, result.source),
            *(result.generated_us, result.default_us, result.library_us, result.roofline_us, result.noise),
            *(list(task.weights), program_to_json(task.program), trace),
        )

    @staticmethod
    def of_this_release(
        result: TuneResult, count: int, skipped_passes: Collection[str], excluded: Collection[str]
    ) -> Entry:
        """Of a task that was extracted just now, which one from a database need not have been."""
        versions, skipped = {**result.versions, PACKAGE: own_version()}, tuple(sorted(skipped_passes))
        return replace(
            Entry.of(result), count=count, versions=versions, skipped_passes=skipped, excluded=tuple(sorted(excluded))
        )

    @property
    def is_from_an_earlier_release(self) -> bool:
        return self.versions.get(PACKAGE) != own_version()

    @property
    def identity(self) -> tuple[str, str]:
        return self.key, self.target

    @property
    def kind(self) -> str:
        return kind_of(self.target)

    @property
    def time_us(self) -> float | None:
        return self.library_us if self.source == "library" else self.generated_us

    @property
    def trace_source(self) -> str:
        if self.source != "library":
            return self.source
        return "default" if self.generated_us in (None, self.default_us) else "search"

    def task(self) -> Task:
        """From the stored computation, so it needs neither the model nor the hardware."""
        program = program_from_json(self.computation)
        task = Task(
            *(program, target_of_key(self.target), Signature.of(program.inputs), tuple(self.ops), self.count),
            weights=tuple(self.weights),
        )
        if task.key != self.key or self.name not in (task.name, program.name):  # older files mark no range
            raise DefinitionError("its computation does not match its key and name")
        return task

    def schedule(self) -> Schedule | None:
        return None if self.trace is None else replay(self.task(), self.trace)

    def result(self, task: Task, schedule: Schedule | None) -> TuneResult:
        return TuneResult(
            *(task, self.source, schedule, self.generated_us, self.default_us, self.library_us),
            error=None if schedule else "none did when it was tuned",
            noise=self.noise,
            roofline_us=self.roofline_us,
            versions=self.versions,
        )

    def to_json(self) -> dict[str, Any]:
        data = {field.name: getattr(self, field.name) for field in fields(self)}
        data = {name: value for name, value in data.items() if value or name not in _OPTIONAL_NAMES}
        return data | {
            "versions": dict(sorted(self.versions.items())),
            "trace": None if self.trace is None else self.trace.as_json(),
        }

    @staticmethod
    def from_json(data: Any) -> Entry:
        for name, (accepts, expected) in _RULES.items():
            if not isinstance(data, dict) or name not in data or not accepts(data[name]):
                raise ValueError(f"its {name} must be {expected}")
        if data["trace"] is None and data["source"] != "library":
            raise ValueError("it has no trace")
        for name in _OPTIONAL_NAMES:
            if not _list_of(_is_text)(data.get(name, [])):
                raise ValueError(f"its {name} must be a list of names")
        values: dict[str, Any] = {name: data[name] for name in _RULES}
        values |= {name: tuple(data.get(name, ())) for name in _OPTIONAL_NAMES}
        return replace(Entry(**values), trace=_trace(data["trace"]))


def is_time(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < inf


def _trace(data: list[Any] | None) -> Trace | None:
    if data is None:
        return None
    if len(data) > MOST_INSTRUCTIONS:
        raise ValueError(f"its trace has {len(data):,} instructions, and the limit is {MOST_INSTRUCTIONS:,}")
    trace = Trace.from_json(data)
    if None in trace.decisions.values():
        raise ScheduleError("a sampling instruction of its trace has no decision")
    return trace


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and value.isprintable()


def _list_of(accepts: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(accepts, value))


_TIME = (lambda value: value is None or is_time(value), "a positive number or null")
_RULES: dict[str, tuple[Callable[[Any], object], str]] = {
    "name": (lambda value: isinstance(value, str) and is_usable_name(value), "letters, digits and underscores"),
    "key": (lambda value: isinstance(value, str) and value.isascii() and value.isalnum(), "a hash"),
    "ops": (_list_of(_is_text), "a list of names"),
    "count": (lambda value: type(value) is int and 0 < value < 1 << 63, "a positive integer"),
    "target": (lambda value: _is_text(value) and is_target_key(value), "a target's key"),
    "versions": (lambda value: isinstance(value, dict) and all(map(_is_text, (*value, *value.values()))), "text"),
    "source": (lambda value: value in ("search", "default", "library"), "search, default or library"),
    "generated_us": _TIME,
    "default_us": _TIME,
    "library_us": _TIME,
    "roofline_us": _TIME,
    "noise": (lambda value: value == 0 or is_time(value), "a number, 0 or more"),
    "weights": (_list_of(lambda value: type(value) is int), "a list of positions"),
    "computation": (lambda value: isinstance(value, dict), "an object"),
    "trace": (lambda value: value is None or isinstance(value, list), "a list or null"),
}
