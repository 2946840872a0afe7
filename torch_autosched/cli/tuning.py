"""`tune` and `package`, and the commands that read what tuning left: `report`, `show` and `export`."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

from torch_autosched.api import package as package_model
from torch_autosched.choices import Choices, ConfigChoice
from torch_autosched.cli.models import load_model, names_a_model
from torch_autosched.cli.outcome import Outcome
from torch_autosched.cli.script import run_script
from torch_autosched.exports.entry import Entry
from torch_autosched.exports.file import Export
from torch_autosched.exports.merging import (
    add_to_database,
    holds_database,
    is_for_database,
    read_either,
    stored_results,
)
from torch_autosched.exports.standalone import write_sources
from torch_autosched.lowering.build import lower
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.runtime.kernel import build
from torch_autosched.reporting.report import Report
from torch_autosched.search.store.configs import ConfigDatabase
from torch_autosched.search.store.sqlite import SqliteDatabase, default_database_path


def _require_writable(path: str) -> None:
    """Now, and not after the search."""
    if Path(path).expanduser().is_dir():
        raise AutoschedError(f"cannot write {path}: it is a folder")
    folder = next(parent for parent in Path(path).expanduser().absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise AutoschedError(f"cannot write {path}: {folder} is not a writable folder")


def package(settings: Namespace) -> Outcome:
    _require_writable(settings.output)
    fast = load_model(settings.model, settings).optimized(settings, strict="kernels" in settings)
    package_model(fast, settings.output)
    size = Path(settings.output).expanduser().stat().st_size
    return Outcome(f"Wrote {settings.output}, of {size / 1e6:,.1f} MB.", {"output": settings.output, "bytes": size})


def tune(settings: Namespace) -> Outcome:
    for path in filter(None, (settings.output, settings.html)):
        _require_writable(path)
    if settings.output and is_for_database(settings.output):
        raise AutoschedError(f"-o takes an exported file's name; for measurements in {settings.output}, use --database")
    if settings.script:
        found = run_script(settings)
        if settings.output:
            found.choices.write(settings.output)
    else:
        fast = load_model(settings.model, settings).optimized(settings)
        found = fast.report
        if settings.output:
            fast.export(settings.output)
    outcome = _reported(found, settings)
    lines = [f"Wrote {path}." for path in (settings.output, settings.html) if path]
    # The search has shown its table on standard error, which may be where this one would go too.
    is_shown = outcome.data["trials"] and getattr(settings, "verbose", True) and os.path.sameopenfile(1, 2)
    is_shown = is_shown and not settings.script
    return Outcome("\n".join(lines if is_shown else [outcome.text, *lines]), outcome.data)


def report(settings: Namespace) -> Outcome:
    source = settings.source or _database(settings)
    if names_a_model(source, settings):
        return _reported(load_model(source, settings).optimized(settings, trials=0).report, settings)
    if holds_database(source):
        database = ConfigDatabase(source)
        record = Choices.of(stored_results(database), database.verdicts())
        record.configs = [ConfigChoice.stored(winner, "database") for winner in database.config_winners()]
    else:
        choices = read_either(source)
        results = (entry.result(entry.task(), entry.schedule()) for entry in choices.entries.values())
        record = Choices.of(results, choices.verdicts)
        record.configs = [ConfigChoice.stored(winner, "file") for winner in choices.configs.values()]
    return _reported(Report.viewing(record), settings)


def show(settings: Namespace) -> Outcome:
    entry = _named(settings, _choices(settings.source or _database(settings), settings))
    if (schedule := entry.schedule()) is None:
        raise AutoschedError(f"{entry.name} stays with PyTorch, as no generated kernel works")
    if settings.stage in ("trace", "nest"):
        text = str(entry.trace if settings.stage == "trace" else schedule.mod)
    elif settings.stage in ("source", schedule.task.target.backend.language):
        text = lower(schedule.mod).whole_source
    else:
        text = build(schedule).stage(settings.stage)
    data = {"name": entry.name, "key": entry.key, "target": entry.target, "source": entry.source}
    return Outcome(text, data | {"stage": settings.stage, "text": text})


def export(settings: Namespace) -> Outcome:
    if not (settings.output or settings.sources):
        raise AutoschedError("say where to write: -o FILE, --sources FOLDER, or both")
    sources = settings.inputs or [_database(settings)]
    merged = Export(origin=" and ".join(sources))
    read = [_choices(source, settings) for source in sources]
    for choices in read:
        merged.merge(choices)
    if settings.output and is_for_database(settings.output):
        for source, choices in zip(sources, read):
            add_to_database(choices if names_a_model(source, settings) else source, SqliteDatabase(settings.output))
    elif settings.output:
        merged.write(settings.output)
    files = list(map(str, write_sources(merged, settings.sources))) if settings.sources else []
    lines = []
    if settings.output:
        configs = f" and {len(merged.configs)} configs of hand-written kernels" if merged.configs else ""
        lines.append(f"Wrote {len(merged.entries)} tasks{configs} to {settings.output}.")
    if settings.sources:
        lines.append(f"Wrote {len(files)} files to {settings.sources}.")
    if settings.sources and merged.configs:
        lines.append("Hand-written kernels get no files, as their source is yours.")
    if unmeasured := sum(entry.time_us is None for entry in merged.entries.values()):
        lines.append(f"{unmeasured} of the {len(merged.entries)} tasks were never measured.")
    data = {"tasks": len(merged.entries), "unmeasured": unmeasured, "output": settings.output, "sources": files}
    return Outcome("\n".join(lines), data)


def _reported(found: Report, settings: Namespace) -> Outcome:
    if settings.html:
        found.save(settings.html)
    return Outcome(str(found), found.to_dict())


def _database(settings: Namespace) -> str:
    if not (path := Path(getattr(settings, "database", default_database_path())).expanduser()).exists():
        raise AutoschedError(f"there is no database at {path}; run tune first, or name a file")
    return str(path)


def _choices(source: str, settings: Namespace) -> Export:
    if names_a_model(source, settings):
        return load_model(source, settings).optimized(settings, trials=0).report.choices
    return read_either(source)


def _named(settings: Namespace, choices: Export) -> Entry:
    kind = getattr(settings, "target", "auto")
    entries = [e for e in choices.entries.values() if settings.on in e.target and kind in ("auto", e.kind)]
    if choices.entries and not entries:
        targets = "".join(dict.fromkeys(f"\n  {entry.target}" for entry in choices.entries.values()))
        raise AutoschedError(f"{choices.origin} has no such target; it has{targets}")
    found = [entry for entry in entries if settings.task in (entry.name, entry.key, entry.computation.get("name"))]
    found = found or [e for e in entries if e.name.startswith(settings.task) or e.key.startswith(settings.task)]
    if len(found) == 1:
        return found[0]
    listing = "".join(f"\n  {entry.name}  {entry.key[:8]}  {entry.target}" for entry in found or entries)
    if found:
        raise AutoschedError(f"{settings.task!r} fits {len(found)} tasks; give a name or a key, and --on:{listing}")
    raise AutoschedError(f"{choices.origin} has no task {settings.task!r}; it has{listing or ' none'}")
