"""What runs for a task: the searched schedule, the default schedule or the library's kernel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import log
from typing import TYPE_CHECKING, NamedTuple

from torch_autosched.lowering.build import lower
from torch_autosched.lowering.errors import CompileError, LoweringError, ScheduleError, surviving
from torch_autosched.lowering.ir.contraction import is_product
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.lowering.schedule.trace import Trace
from torch_autosched.search.candidate import Candidate
from torch_autosched.search.space.default import default_schedule
from torch_autosched.search.store.interface import Store
from torch_autosched.search.store.records import Record, Winner
from torch_autosched.search.store.trials import GENERATED, Trials, fastest_us
from torch_autosched.search.targets.registry import tuner_for
from torch_autosched.search.task import Task

if TYPE_CHECKING:
    from torch_autosched.lowering.runtime.kernel import Kernel

_LEAST_MARGIN = 0.02  # for what repeats do not show, such as where memory happens to lie
_FURTHEST_LOAN = 8  # as a ratio of work; past it, a task's own default has the better blocks
_UNCOMPARED_NOISE = 0.03  # of times that were not taken in turns


class Trial(NamedTuple):
    time_us: float | None
    predicted_us: float | None


@dataclass(frozen=True)
class TuneResult:
    """The outcome for one task. Times are None where nothing was measured.

    `schedule` and `kernel` are the best generated ones even where `source` is "library", and `generated_us`
    is their time. They are None only if no generated kernel works. `error` says why none can be used.
    """

    task: Task
    source: str
    schedule: Schedule | None
    generated_us: float | None = None
    default_us: float | None = None
    library_us: float | None = None
    trials: int = 0
    reused: int = 0
    error: str | None = None
    noise: float = 0.0  # the relative standard error of `library_us / generated_us`
    roofline_us: float | None = None
    versions: Mapping[str, str] = field(default_factory=dict, repr=False)  # of the software that it was measured with
    history: tuple[Trial, ...] = field(default=(), repr=False)  # after a search, all the task's candidates in order
    tuned_on: str | None = None  # the key of another target, whose choice this is
    miss: str | None = None  # why the exported file has no kernel for it
    has_changed: bool = False  # since the release that exported the file
    is_pinned: bool = False  # the user gave its schedule
    _built: list[Kernel] = field(default_factory=list, init=False, repr=False, compare=False)

    def carried_over(self, tuned_on: str) -> TuneResult:
        """Another target's choice, without its times."""
        return TuneResult(self.task, self.source, self.schedule, error=self.error, tuned_on=tuned_on)

    @property
    def time_us(self) -> float | None:
        return self.library_us if self.source == "library" else self.generated_us

    @property
    def kernel(self) -> Kernel | None:
        from torch_autosched.lowering.runtime.kernel import build

        # In Python 3.11 a `cached_property` has one lock for all instances, so threads would build one at a time.
        if self.schedule is not None and not self._built:
            self._built.append(build(self.schedule))
        return self._built[0] if self._built else None


def library_competes(task: Task, library: bool) -> bool:
    return library and task.library is not None and not task.target.is_emulated


def replay(task: Task, trace: Trace | None) -> Schedule:
    if trace is None:
        raise ScheduleError("a library call has no trace")
    schedule = trace.apply(Schedule(task))
    lower(schedule.mod)
    return schedule


def require_fit(schedule: Schedule) -> None:
    """Raise unless a schedule that was tuned for other hardware is within this target's limits."""
    tuner_for(schedule.task.target).require_fit(schedule, lower(schedule.mod))


def history_of(records: Iterable[Record]) -> tuple[Trial, ...]:
    return tuple(Trial(record.measurement.time_us, record.predicted_us) for record in records if record.trace_json)


def choose(task: Task, database: Store, library: bool) -> TuneResult:
    """Decide from what is stored, and failing that from the rules. This measures nothing."""
    winner = stored_winner(task, database)
    holder = _replayed(task, winner)
    with database.history(task) as stored:
        if holder and holder.schedule and has_failed(stored, Candidate(holder.schedule)):
            winner = holder = None
        count, versions, error = len(stored), stored.versions(), stored.last_error("default")
        rival = _unseen_rival(stored, winner if holder else None)
        default_us, library_us = fastest_us(stored, "default"), fastest_us(stored, "library")
    if not count and (carried := _from_other_hardware(task, database, library)):
        return carried
    result = _uncompared(task, rival, default_us, library_us) or holder
    result = _against_library(result or _unmeasured(task, None if default_us else error, library_us), library)
    return replace(result, reused=count, versions=versions, roofline_us=database.least_us(task))


def choose_despite_loss(task: Task, database: Store, library: bool, memory: Store) -> TuneResult:
    with surviving("stored trials are not used"):
        return choose(task, database, library)
    return choose(task, memory, library)


def stored_winner(task: Task, database: Store) -> Winner | None:
    with suppress(ScheduleError):  # such as a trace with a primitive that is not registered here
        return database.winner(task)
    return None


def has_failed(trials: Trials, candidate: Candidate) -> bool:
    latest = trials.latest(candidate.fingerprint)
    return latest is not None and latest.measurement.time_us is None


def _against_library(result: TuneResult, library: bool) -> TuneResult:
    if not library_competes(result.task, library):
        return replace(result, library_us=None)
    return replace(result, source="library") if _library_wins(result) else result


def _from_other_hardware(task: Task, database: Store, library: bool) -> TuneResult | None:
    if tuner_for(task.target).trusts_other_hardware:
        for target, winner in database.winners_elsewhere(task):
            with suppress(ScheduleError, LoweringError, CompileError):
                require_fit(replay(task, winner.trace))
                return _against_library(_result_of(task, winner), library).carried_over(target)
    return None


def _result_of(task: Task, winner: Winner) -> TuneResult:
    times = winner.time_us, winner.default_us, winner.library_us
    return TuneResult(task, winner.source, replay(task, winner.trace), *times, noise=winner.noise)


def borrowing(result: TuneResult, others: Iterable[TuneResult]) -> TuneResult:
    """For a task that nothing was measured for, the searched schedule of the nearest size of the same operators."""
    task = result.task

    def distance(other: TuneResult) -> float:
        programs = other.task.program, task.program
        return max(abs(log(max(1, a) / max(1, b))) for a, b in zip(*((p.bytes_moved, p.flops) for p in programs)))

    similar = (o for o in others if o.source == "search" and (o.task.ops, o.task.target) == (task.ops, task.target))
    nearest = min((other for other in similar if distance(other) <= log(_FURTHEST_LOAN)), key=distance, default=None)
    is_unmeasured = result.source != "search" and not (result.generated_us or result.library_us or result.error)
    if nearest and nearest.schedule and is_unmeasured:
        with suppress(ScheduleError, LoweringError):
            return replace(result, source="search", schedule=replay(task, nearest.schedule.trace))
    return result


def _replayed(task: Task, winner: Winner | None) -> TuneResult | None:
    with suppress(ScheduleError, LoweringError):
        return _result_of(task, winner) if winner else None
    return None


def _unseen_rival(trials: Trials, winner: Winner | None) -> Record | None:
    """A run that was cut short left trials that no comparison has seen."""
    if winner is None:
        return trials.fastest(*GENERATED)
    bar_us = winner.time_us / (1 + _UNCOMPARED_NOISE)
    return None if winner.records is None else trials.fastest(*GENERATED, since=winner.records, under_us=bar_us)


def _uncompared(
    task: Task, record: Record | None, default_us: float | None, library_us: float | None
) -> TuneResult | None:
    with suppress(ScheduleError, LoweringError):
        if record:
            times = record.measurement.time_us, default_us, library_us
            return TuneResult(task, record.source, replay(task, record.trace), *times, noise=_UNCOMPARED_NOISE)
    return None


def _unmeasured(task: Task, default_error: str | None, library_us: float | None) -> TuneResult:
    if default_error:
        return TuneResult(task, "library", None, library_us=library_us, error=default_error)
    try:
        return TuneResult(task, "default", default_schedule(task), library_us=library_us)
    except LoweringError as error:
        return TuneResult(task, "library", None, library_us=library_us, error=str(error))


def _library_wins(result: TuneResult) -> bool:
    if result.generated_us is not None:
        margin = max(_LEAST_MARGIN, 2 * result.noise)
        bar_us = result.generated_us * (1 + margin) - tuner_for(result.task.target).interruption_us
        return result.library_us is not None and result.library_us <= bar_us
    products = [compute for compute in result.task.program.computes if is_product(compute)]
    return bool(products) and not tuner_for(result.task.target).beats_library_untuned(result.task, products)
