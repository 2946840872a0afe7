"""A hand-written kernel's winner, as an exported file holds it."""

from __future__ import annotations

import json
from typing import Any

from torch_autosched.exports.entry import is_time
from torch_autosched.search.store.configs import ConfigWinner, KernelCase


def winner_to_json(winner: ConfigWinner) -> dict[str, Any]:
    data = winner.case._asdict() | vars(winner) | {"key": json.loads(winner.case.key)}
    del data["case"]
    return data


def winner_from_json(data: Any) -> ConfigWinner:
    texts = [data[name] for name in ("name", "source", "target", "offer")]
    tables = [data[name] for name in ("key", "config", "versions")]
    if not all(isinstance(text, str) for text in texts) or not all(map(_is_flat, [*tables, *data["harmful"]])):
        raise ValueError("a config needs text as its name, source, target and offer, and plain values in its objects")
    if not is_time(data["time_us"]) or type(data["trials"]) is not int:
        raise ValueError("a config needs a positive time_us and a whole number of trials")
    if data["budget_s"] is not None and not is_time(data["budget_s"]):
        raise ValueError("a config needs a positive budget_s, or null")
    (name, source, target, offer), (key, config, versions) = texts, tables
    case = KernelCase(name, source, json.dumps(key, sort_keys=True), target)
    return ConfigWinner(
        case, offer, config, data["time_us"], data["trials"], data["budget_s"], data["harmful"], versions
    )


def _is_flat(table: Any) -> bool:
    return isinstance(table, dict) and all(isinstance(value, str | int | float | None) for value in table.values())
