"""What was tuned and what was not: the report, and the progress bar before it."""

from __future__ import annotations

import io
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from torch_autosched.search.choice import TuneResult
from torch_autosched.search.database import Verdict
from torch_autosched.search.scheduler import Budget
from torch_autosched.search.task import Task

_CLOCKS = {"cpu": "measured on", "cuda": "measured on", "interpreter": "Triton's interpreter, not a GPU's, on"}


@dataclass(frozen=True)
class TaskRow:
    name: str
    key: str
    target: str
    hardware: str
    ops: list[str]
    count: int
    source: str
    time_us: float | None
    default_us: float | None
    library_us: float | None
    trials: int
    reused: int
    trace: str | None

    @staticmethod
    def of(result: TuneResult, count: int) -> TaskRow:
        task, trace = result.task, result.schedule.trace if result.schedule else None
        return TaskRow(
            *(task.name, task.key, task.target.kind, task.target.hardware, list(task.ops), count, result.source),
            *(result.time_us, result.default_us, result.library_us, result.trials, result.reused),
            None if trace is None else trace.as_python(),
        )


@dataclass
class Report:
    """Prints as a table. `to_dict()` gives the same as JSON-ready data."""

    target: str | None = None
    tasks: dict[tuple[str, str], TaskRow] = field(default_factory=dict)
    fallbacks: dict[tuple[str, str], int] = field(default_factory=dict)  # how often, by operator and reason
    generated_flops: int = 0
    total_flops: int = 0
    verdicts: list[Verdict] = field(default_factory=list)  # on each model, or under `torch.compile` on each graph

    @staticmethod
    def merged(reports: Sequence[Report]) -> Report:
        total = Report(next((report.target for report in reversed(reports) if report.target), None))
        for report in reports:
            for identity, row in report.tasks.items():
                if known := total.tasks.get(identity):
                    row = replace(
                        row, count=row.count + known.count, trials=row.trials + known.trials, reused=known.reused
                    )
                total.tasks[identity] = row
            for fallback, count in report.fallbacks.items():
                total.fallbacks[fallback] = total.fallbacks.get(fallback, 0) + count
            total.generated_flops += report.generated_flops
            total.total_flops += report.total_flops
            total.verdicts += report.verdicts
        return total

    def to_dict(self) -> dict[str, Any]:
        rows = self.tasks.values()
        return {
            "target": self.target,
            "trials": sum(row.trials for row in rows),
            "reused": sum(row.reused for row in rows),
            "generated_flop_share": self.generated_flops / self.total_flops if self.total_flops else 0.0,
            "tasks": [asdict(row) for row in rows],
            "fallbacks": [{"op": op, "reason": reason, "count": n} for (op, reason), n in self.fallbacks.items()],
            "verdicts": [asdict(verdict) | {"keeps_original": verdict.keeps_original} for verdict in self.verdicts],
        }

    def __str__(self) -> str:
        data = self.to_dict()
        lines = [
            f"{len(self.tasks)} tasks for {self.target or 'no target'}: {data['trials']} trials, "
            f"{data['reused']} reused; {data['generated_flop_share']:.1%} of the FLOPs in generated kernels"
        ]
        if self.tasks:
            lines.append(self._task_table())
        for kind, hardware in dict.fromkeys((r.target, r.hardware) for r in self.tasks.values() if r.time_us):
            lines.append(f"Times are {_CLOCKS[kind]} {hardware}.")
        for verdict in self.verdicts:
            outcome = "it is not faster, so the original is kept" if verdict.keeps_original else "it is used"
            lines.append(
                f"As a whole, the tuned code takes {verdict.tuned_us:,.0f} us and the original "
                f"{verdict.original_us:,.0f} us: {outcome}."
            )
        for reason in dict.fromkeys(reason for _, reason in self.fallbacks):
            ops = (op + f" x{n}" * (n > 1) for (op, why), n in self.fallbacks.items() if why == reason)
            lines.append(f"Left to PyTorch ({reason}): {', '.join(ops)}")
        return "\n".join(lines)

    __repr__ = __str__

    def _task_table(self) -> str:
        table = Table("task", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for heading in ("count", "source", "time us", "default us", "library us", "trials"):
            table.add_column(heading, justify="right")
        for row in self.tasks.values():
            times = ("-" if us is None else f"{us:,.1f}" for us in (row.time_us, row.default_us, row.library_us))
            table.add_row(Text(row.name), str(row.count), row.source, *times, str(row.trials))
        text = io.StringIO()
        Console(file=text, width=200, color_system=None, force_jupyter=False).print(table)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


@contextmanager
def progress_bar(budget: Budget, visible: bool) -> Iterator[Callable[[Task, int], None]]:
    """Yields the function that advances it. It redraws only then, so it takes no time from a measurement."""
    start, seconds, trials = time.monotonic(), budget.seconds, budget.trials
    columns = (TextColumn("Tuning"), BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    console = Console(stderr=True)
    quiet: dict[str, Any] = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=console, disable=not visible, **quiet) as progress:
        bar, done = progress.add_task("starting", total=1), 0

        def advance(task: Task, measured: int) -> None:
            nonlocal done
            done = measured
            share = max((time.monotonic() - start) / seconds if seconds else 0, done / trials if trials else 0)
            progress.update(bar, completed=min(share, 0.99), description=f"{done} trials, {task.name}", refresh=True)

        yield advance
        progress.update(bar, completed=1, description=f"{done} trials")


def show(report: Report) -> None:
    print(report, file=sys.stderr, flush=True)
