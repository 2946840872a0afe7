"""What was tuned and what was not."""

from __future__ import annotations

import html
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from math import inf
from pathlib import Path
from typing import Any

from torch_autosched.choices import ON_A_LAYOUT, ON_A_PARTITION, ON_A_VARIANT, ON_CUDA_GRAPHS, Choices, Identity
from torch_autosched.exports.file import Export, is_export
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.files import AnyPath, write_atomically
from torch_autosched.reporting.configs import config_row, configs_text
from torch_autosched.reporting.rows import TaskRow
from torch_autosched.reporting.tables import table
from torch_autosched.search.store.records import Verdict
from torch_autosched.search.store.schema import is_database
from torch_autosched.search.tuning.choice import Trial, TuneResult


@dataclass
class Report:
    """Prints as a table, and shows in a notebook as a page. `to_dict()` gives the same as JSON-ready data.

    It is a view of its `record`: `refresh` fills in the other fields from that, and nothing is read back from them.
    """

    target: str | None = None
    tasks: dict[Identity, TaskRow] = field(default_factory=dict)
    fallbacks: dict[tuple[str, str], int] = field(default_factory=dict)  # how often, by operator and reason
    generated_flops: int = 0
    total_flops: int = 0
    verdicts: list[Verdict] = field(default_factory=list)  # on each model, or under `torch.compile` on each graph
    choices: Export = field(default_factory=Export)
    histories: dict[Identity, tuple[Trial, ...]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    replays: list[Verdict] = field(default_factory=list)  # of the tuned code with CUDA graphs, against that without
    record: Choices = field(init=False, compare=False)

    def __post_init__(self) -> None:
        """One that is made by hand starts a record of its own."""
        self.record = Choices(self.target, {}, [], self.fallbacks, self.generated_flops, self.total_flops, self.notes)

    @staticmethod
    def viewing(record: Choices) -> Report:
        report = Report()
        report.record = record
        report.refresh()
        return report

    @staticmethod
    def of(results: Iterable[TuneResult], verdicts: Mapping[str, Verdict] | None = None) -> Report:
        """Of tasks with no model around them."""
        return Report.viewing(Choices.of(results, verdicts))

    @staticmethod
    def merged(reports: Sequence[Report]) -> Report:
        return Report.viewing(Choices.merged(report.record for report in reports))

    def add(self, result: TuneResult, count: int) -> None:
        self.record.add(result, count)
        self.refresh()

    def add_verdict(self, model: str, verdict: Verdict) -> None:
        self.record.verdicts.append((model, verdict))
        self.refresh()

    def refresh(self) -> None:
        record = self.record
        self.target = record.target
        self.tasks = {identity: TaskRow.of(choice) for identity, choice in record.tasks.items()}
        self.histories = {identity: choice.history for identity, choice in record.tasks.items() if choice.history}
        self.generated_flops, self.total_flops = record.generated_flops, record.total_flops
        on_parts = ON_CUDA_GRAPHS, ON_A_VARIANT, ON_A_PARTITION, ON_A_LAYOUT
        self.verdicts = [verdict for key, verdict in record.verdicts if not key.startswith(on_parts)]
        self.replays = [verdict for key, verdict in record.verdicts if key.startswith(ON_CUDA_GRAPHS)]
        self.choices = record.export()
        self.fallbacks, self.notes = record.fallbacks, record.notes  # not copied, since any call may add to them

    def to_dict(self) -> dict[str, Any]:
        rows: list[Any] = list(self.tasks.values())
        return {
            "target": self.target,
            "trials": sum(row.trials for row in [*rows, *self.record.configs]) + self.record.trials_of_unused_tasks,
            "reused": sum(row.reused for row in rows),
            "generated_time_share": self.record.generated_s / self.record.total_s if self.record.total_s else None,
            "generated_flop_share": self.generated_flops / self.total_flops if self.total_flops else 0.0,
            "tasks": [asdict(row) for row in rows],
            "fallbacks": [{"op": op, "reason": reason, "count": n} for (op, reason), n in self.fallbacks.items()],
            "verdicts": [asdict(verdict) | {"keeps_original": verdict.keeps_original} for verdict in self.verdicts],
            "cuda_graphs": [{"with_us": v.tuned_us, "without_us": v.original_us} for v in self.replays],
            "decisions": [
                {"tasks": list(one.tasks), "other_way": one.kind, "is_taken": one.is_taken}
                | {"us": one.verdict.original_us, "other_us": one.verdict.tuned_us}
                for one in self.record.decisions.values()
            ],
            "configs": list(map(config_row, self.record.configs)),
            "notes": list(self.notes),
        }

    def save(self, path: AnyPath) -> None:
        """Write one self-contained HTML page; or, to a name that ends in ".json", `to_dict()`."""
        file = Path(path).expanduser()
        text = json.dumps(self.to_dict(), indent=1) + "\n" if file.suffix == ".json" else self._page()
        try:
            if file.is_file() and (is_database(file) or is_export(file)):
                raise AutoschedError(f"cannot write a report to {path}: it holds tuned kernels, and was left untouched")
            write_atomically(file, text)
        except OSError as error:
            raise AutoschedError(f"cannot write {path}: {error.strerror}") from error

    def _repr_html_(self) -> str:
        """In a frame, so that the page's styles and the notebook's leave each other alone."""
        return f'<iframe sandbox srcdoc="{html.escape(self._page())}" style="width:100%;height:44em;border:0"></iframe>'

    def _page(self) -> str:
        from torch_autosched.reporting.page import page

        return page(self.to_dict(), self.tasks, self.choices.entries, self.histories)

    def __str__(self) -> str:
        data, tasks = self.to_dict(), self.tasks
        rows = tasks.values()
        kinds = " and ".join(dict.fromkeys(row.target for row in rows)) or self.target or "no target"
        shares = f"{data['generated_flop_share']:.1%} of the FLOPs"
        if data["generated_time_share"] is not None:
            shares = f"{data['generated_time_share']:.1%} of the time and {shares}"
        lines = [
            f"{len(rows)} tasks for {kinds}: {data['trials']} trials, {data['reused']} reused; "
            f"{shares} in generated kernels"
        ]
        targets = list(dict.fromkeys(target for _, target in tasks))
        for target in targets:
            own = [row for (_, key), row in tasks.items() if key == target]
            if len(targets) > 1:
                lines.append(f"\n{target}")
            lines.append(_task_table(own))
            if measured := next((row for row in own if row.measured_on), None):
                lines.append(f"Times are {measured.clock}.")
        if any(r.source == "library" and (r.generated_us or inf) < (r.library_us or 0) for r in rows):
            lines.append("The library keeps a task unless it loses by more than 2% and by twice the timings' noise.")
        if any(r.source != "library" and (r.library_us or inf) < (r.generated_us or 0) for r in rows):
            lines.append("A small task stays generated where a library call would interrupt a run of kernels.")
        for note in dict.fromkeys(row.note for row in rows if row.note):
            lines.append(f"{', '.join(row.name for row in rows if row.note == note)}: {note}.")
        if data["decisions"]:
            lines.append(_decision_table(data["decisions"]))
        for verdict in self.replays:
            outcome = "they are not used" if verdict.keeps_original else "they are used"
            lines.append(
                f"With CUDA graphs the tuned code takes {verdict.tuned_us:,.0f} us, "
                f"and without them {verdict.original_us:,.0f} us: {outcome}."
            )
        for verdict in self.verdicts:
            outcome = "it is not faster, so the original is kept" if verdict.keeps_original else "it is used"
            lines.append(
                f"As a whole, the tuned code takes {verdict.tuned_us:,.0f} us and the original "
                f"{verdict.original_us:,.0f} us: {outcome}."
            )
        if data["configs"]:
            lines = [*(lines if tasks or self.fallbacks else []), configs_text(data["configs"])]
        for reason in dict.fromkeys(reason for _, reason in self.fallbacks):
            ops = (f"{op} x{n}" if n > 1 else op for (op, why), n in self.fallbacks.items() if why == reason)
            lines.append(f"Left to PyTorch ({reason}): {', '.join(ops)}")
        return "\n".join([*lines, *(f"{note}." for note in self.notes)])

    __repr__ = __str__


def _task_table(rows: Iterable[TaskRow]) -> str:
    def cells(row: TaskRow) -> list[str]:
        times = ("-" if us is None else f"{us:,.1f}" for us in (row.time_us, row.default_us, row.library_us))
        return [row.name, str(row.count), row.source, *times, str(row.trials)]

    return table(("task", "count", "source", "time us", "default us", "library us", "trials"), map(cells, rows))


def _decision_table(decisions: Iterable[Mapping[str, Any]]) -> str:
    def cells(one: Mapping[str, Any]) -> list[str]:
        times = (f"{one[name]:,.1f}" for name in ("us", "other_us"))
        return [" + ".join(one["tasks"]), one["other_way"], *times, "yes" if one["is_taken"] else "no"]

    return table(("the rules' tasks", "the other way", "time us", "other us", "taken"), map(cells, decisions))


def show(report: Report) -> None:
    print(report, file=sys.stderr, flush=True)
