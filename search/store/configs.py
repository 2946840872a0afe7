"""The trials and winners of hand-written kernels, in the same file as those of tasks."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_autosched.search.store.sqlite import SqliteDatabase

_MOST_TRIALS = 100_000  # of one kernel, for a search to learn from
_WINNER = "name, source, key, target, offer, config, time_us, trials, budget_s, harmful, versions"


class KernelCase(NamedTuple):
    """What one config is chosen for."""

    name: str
    source: str  # a hash of the kernel and of all that it calls
    key: str  # a JSON object of the key's arguments and the tensors' types
    target: str

    @property
    def label(self) -> str:
        """Without the types."""
        values = (f"{name}={value}" for name, value in json.loads(self.key).items() if not name.endswith(".dtype"))
        return f"{self.name}({', '.join(values)})"


class ConfigTrial(NamedTuple):
    case: KernelCase
    config: Mapping[str, Any]
    time_us: float | None
    error: str | None


@dataclass(frozen=True)
class ConfigWinner:
    case: KernelCase
    offer: str  # a hash of the configs that it was chosen from, and of how they were checked
    config: Mapping[str, Any]
    time_us: float
    trials: int  # that its search was allowed
    budget_s: float | None  # if that ended its search
    harmful: Sequence[Mapping[str, Any]]  # the configs that crashed or were wrong
    versions: Mapping[str, str]

    @property
    def identity(self) -> tuple[KernelCase, str]:
        return self.case, self.offer


class ConfigDatabase(SqliteDatabase):
    def add_config_trial(self, trial: ConfigTrial) -> None:
        """It replaces an earlier one of that config, as the verdict on its results may have changed."""
        with self._transaction(writes=True) as connection:
            connection.execute(
                "INSERT OR REPLACE INTO config_trials VALUES (?, ?, ?, ?, ?, ?, ?, CURRENT_TIMESTAMP)",
                (*trial.case, json.dumps(trial.config, sort_keys=True), trial.time_us, trial.error),
            )

    def config_trials(self, name: str) -> list[ConfigTrial]:
        """Of every kernel of that name, the latest first."""
        with self._transaction() as connection:
            rows = connection.execute(
                "SELECT name, source, key, target, config, time_us, error FROM config_trials "
                "WHERE name = ? ORDER BY rowid DESC LIMIT ?",
                (name, _MOST_TRIALS),
            )
            return [ConfigTrial(KernelCase(*row[:4]), json.loads(row[4]), *row[5:]) for row in rows]

    def set_config_winner(self, winner: ConfigWinner) -> None:
        config, *others = map(json.dumps, (winner.config, winner.harmful, winner.versions))
        with self._transaction(writes=True) as connection:
            connection.execute(
                "INSERT OR REPLACE INTO config_winners VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (*winner.case, winner.offer, config, winner.time_us, winner.trials, winner.budget_s, *others),
            )

    def config_winners(self, name: str | None = None) -> list[ConfigWinner]:
        """Of every kernel of that name, or of all; the latest first."""
        condition, values = ("TRUE", ()) if name is None else ("name = ?", (name,))
        with self._transaction() as connection:
            rows = connection.execute(
                f"SELECT {_WINNER} FROM config_winners WHERE {condition} ORDER BY rowid DESC", values
            )
            return [
                ConfigWinner(
                    KernelCase(*case),
                    offer,
                    json.loads(config),
                    time_us,
                    trials,
                    budget_s,
                    *map(json.loads, (harmful, versions)),
                )
                for *case, offer, config, time_us, trials, budget_s, harmful, versions in rows
            ]
