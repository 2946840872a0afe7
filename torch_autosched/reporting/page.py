"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from torch_autosched.exports.entry import Entry
from torch_autosched.lowering.build import lower
from torch_autosched.reporting import charts
from torch_autosched.reporting.rows import TaskRow
from torch_autosched.search.tuning.choice import Trial

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["duration"] = charts.duration


@dataclass(frozen=True)
class _Task:
    row: TaskRow
    total_us: float
    history: Sequence[Trial]
    curve: charts.Chart | None
    predictions: charts.Chart | None
    source: str | None


def page(
    summary: Mapping[str, Any],
    rows: Mapping[tuple[str, str], TaskRow],
    entries: Mapping[tuple[str, str], Entry],
    histories: Mapping[tuple[str, str], Sequence[Trial]],
) -> str:
    """Each target has a section of its own, so that no chart or sum mixes their times."""
    targets: dict[str, list[_Task]] = {}
    for identity, row in sorted(rows.items(), key=lambda pair: -pair[1].count * (pair[1].time_us or 0)):
        history, schedule = histories.get(identity, ()), entries[identity].schedule() if identity in entries else None
        curve = charts.tuning_curve(history, {"library": row.library_us, "roofline": row.roofline_us})
        source = lower(schedule.mod).whole_source if schedule else None
        task = _Task(row, row.count * (row.time_us or 0), history, curve, charts.predictions(history), source)
        targets.setdefault(identity[1], []).append(task)
    return _TEMPLATES.get_template("page.html").render(summary, targets=targets, W=charts.WIDTH, H=charts.HEIGHT)
