"""The report's part on hand-written kernels."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from torch_autosched.choices import ConfigChoice
from torch_autosched.lowering.backends.registry import is_target_key, target_of_key
from torch_autosched.reporting.rows import clock_of
from torch_autosched.reporting.tables import table


def config_text(config: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items() if (name, value) != ("num_ctas", 1))


def config_row(choice: ConfigChoice) -> dict[str, Any]:
    case, clock = choice.case, None
    if choice.winner and is_target_key(case.target):
        target = target_of_key(case.target)
        clock = clock_of(target.kind, target.hardware, case.target)
    return {
        "name": case.name,
        "label": case.label,
        "key": json.loads(case.key),
        "target": case.target,
        "config": dict(choice.config),
        "config_text": config_text(choice.config),
        "source": choice.source,
        "time_us": choice.winner and choice.winner.time_us,
        "clock": clock,
        "trials": choice.trials,
        "rejected": [{"config": dict(c), "config_text": config_text(c), "reason": why} for c, why in choice.rejected],
        "note": choice.note,
    }


def configs_text(rows: Sequence[Mapping[str, Any]]) -> str:
    def cells(row: Mapping[str, Any]) -> list[str]:
        time = "-" if row["time_us"] is None else f"{row['time_us']:,.1f}"
        return [row["label"], row["config_text"], row["source"], time, str(row["trials"]), str(len(row["rejected"]))]

    lines = [table(("hand-written kernel", "config", "from", "time us", "trials", "rejected"), map(cells, rows))]
    lines += [f"Times are {clock}." for clock in dict.fromkeys(row["clock"] for row in rows) if clock]
    return "\n".join(lines + [f"{row['label']}: {row['note']}." for row in rows if row["note"]])
