"""Where winners are kept: the database, or else an exported file that is being served."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from torch_autosched.autotuning.settings import warn
from torch_autosched.exports.file import Export
from torch_autosched.lowering.files import AnyPath
from torch_autosched.options import Options
from torch_autosched.search.store.configs import ConfigDatabase, ConfigTrial, ConfigWinner
from torch_autosched.search.store.schema import DatabaseError


class Shelf:
    """For the kernels of one name. A database that cannot be used costs a warning, and never the launch."""

    def __init__(self, name: str, options: Options) -> None:
        self._name, self._database = name, None
        self.winners: list[ConfigWinner] = []
        if options.kernels is not None:
            self.winners = [winner for winner in _served(options.kernels) if winner.case.name == name]
            return
        with self._forgiving():
            self._database = ConfigDatabase(options.open_database().path)
            self.winners = self._database.config_winners(name)

    def trials(self) -> list[ConfigTrial]:
        """With the winners, which may have come from a file without their trials."""
        found = []
        with self._forgiving():
            found = self._database.config_trials(self._name) if self._database else []
        searched = {trial.case for trial in found}
        return found + [ConfigTrial(w.case, w.config, w.time_us, None) for w in self.winners if w.case not in searched]

    def add_trial(self, trial: ConfigTrial) -> None:
        with self._forgiving():
            if self._database:
                self._database.add_config_trial(trial)

    def set_winner(self, winner: ConfigWinner) -> None:
        with self._forgiving():
            if self._database:
                self._database.set_config_winner(winner)

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except DatabaseError as error:
            self._database = None
            warn(f"the winners of hand-written kernels will not outlast this process: {error}")


def _served(path: AnyPath) -> list[ConfigWinner]:
    file = Path(path).expanduser()
    return _read(str(file), file.stat().st_mtime_ns if file.is_file() else None)


@lru_cache(maxsize=4)
def _read(path: str, modified_at: int | None) -> list[ConfigWinner]:
    return list(Export.read(path).configs.values())
