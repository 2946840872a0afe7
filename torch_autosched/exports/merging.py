"""Move choices between exported files and databases, keeping the best for each task and target."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import replace
from math import inf
from pathlib import Path

import torch

from torch_autosched.exports.entry import Entry
from torch_autosched.exports.file import Export, ExportError
from torch_autosched.lowering.files import AnyPath
from torch_autosched.lowering.ir.serialize import program_to_json
from torch_autosched.lowering.ir.target import SIMULATED, is_simulated
from torch_autosched.search.measure.results import Measurement
from torch_autosched.search.store.configs import ConfigDatabase
from torch_autosched.search.store.records import Record, Winner
from torch_autosched.search.store.schema import is_database
from torch_autosched.search.store.sqlite import SqliteDatabase
from torch_autosched.search.tuning.choice import TuneResult, choose, history_of

_DATABASE_SUFFIXES = (".sqlite", ".sqlite3", ".db")


def merge(sources: AnyPath | Iterable[AnyPath], destination: AnyPath) -> None:
    """Merge exported files and databases, keeping the best for each task and target.

    A `destination` that is a database, or is named like one, gains them. Any other becomes an exported file of them.
    """
    sources = [sources] if isinstance(sources, (str, os.PathLike)) else list(sources)
    if is_for_database(destination):
        for source in list(map(_opened, sources)):
            _add(source, SqliteDatabase(destination))
    else:
        merged = Export(origin=" and ".join(map(str, sources)) or "an empty list of sources")
        for export in map(read_either, sources):
            merged.merge(export)
        merged.write(destination)


def add_to_database(source: AnyPath | Export, database: SqliteDatabase) -> None:
    _add(source if isinstance(source, Export) else _opened(source), database)


def _opened(path: AnyPath) -> Export | SqliteDatabase:
    return SqliteDatabase(path) if holds_database(path) else _replayed(path)


def is_for_database(path: AnyPath) -> bool:
    return holds_database(path) or Path(path).suffix in _DATABASE_SUFFIXES


def holds_database(path: AnyPath) -> bool:
    try:
        return (file := Path(path).expanduser()).is_file() and is_database(file)
    except OSError as error:
        raise ExportError(f"{os.fspath(path)}: {error.strerror}") from error


def read_either(path: AnyPath) -> Export:
    if not holds_database(path):
        return _replayed(path)
    database, export = ConfigDatabase(path), Export(origin=os.fspath(path))
    export.add(map(Entry.of, stored_results(database)), database.verdicts())
    export.add_configs(database.config_winners())
    return export


def stored_results(database: SqliteDatabase) -> list[TuneResult]:
    """What each task that a search has met would run on its target."""
    return [
        replace(choose(task, database, library), history=history_of(database.records(task)))
        for task, library in database.uses()
    ]


def _replayed(path: AnyPath) -> Export:
    """A flaw is caught here, and not passed on."""
    export = Export.read(path)
    for entry in export.entries.values():
        with export.blaming(entry):
            task = schedule.task if (schedule := entry.schedule()) else entry.task()
        export.entries[entry.identity] = replace(entry, computation=program_to_json(task.program))  # in the usual order
    return export


def _add(source: Export | SqliteDatabase, database: SqliteDatabase) -> None:
    """A simulated GPU's invented times are left out, unless this process runs on it."""
    with_simulated = torch.cuda.is_available() and torch.cuda.get_device_name().startswith(SIMULATED)
    if isinstance(source, SqliteDatabase):
        database.absorb(source, with_simulated)
        return
    for entry in (entry for entry in source.entries.values() if with_simulated or not is_simulated(entry.target)):
        task = entry.task()
        database.add_use(task, entry.source == "library" or entry.library_us is not None, entry.roofline_us)
        known = database.winner(task)
        if entry.trace is not None and entry.generated_us and not (known and known.time_us <= entry.generated_us):
            trace_json, timed = json.dumps(entry.trace.as_json()), Measurement(entry.generated_us, 0.0)
            database.add(task, Record(entry.trace_source, trace_json, None, timed, versions=entry.versions))
            times = entry.generated_us, entry.default_us, entry.library_us
            database.set_winner(task, Winner(entry.trace_source, entry.trace, *times, entry.noise))
    for model in source.verdicts.keys() - database.verdicts().keys():
        database.set_verdict(model, source.verdicts[model])
    configs = ConfigDatabase(database.path)
    known_us = {winner.identity: winner.time_us for winner in configs.config_winners()}
    for identity, winner in source.configs.items():
        if winner.time_us < known_us.get(identity, inf) and (with_simulated or not is_simulated(winner.case.target)):
            configs.set_config_winner(winner)
