"""The exported file: versioned JSON, laid out so that a changed decision is a changed line."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from torch_autosched.exports.configs import winner_from_json, winner_to_json
from torch_autosched.exports.entry import Entry, is_time
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.files import AnyPath, write_atomically
from torch_autosched.search.store.configs import ConfigWinner, KernelCase
from torch_autosched.search.store.records import Verdict
from torch_autosched.search.store.schema import is_database

FORMAT, FORMAT_VERSION = "torch-autosched kernels", 1
MOST_BYTES, DEEPEST = 64 << 20, 64
_SPREAD = ("tasks", "computation", "inputs", "computes", "trace", "verdicts", "ranges", "configs")  # one item to a line


class ExportError(AutoschedError):
    """An exported file cannot be read or written."""


class Range(NamedTuple):
    """The top of each of a graph's symbols, in the order of its inputs. Those at the `fixed` positions never vary."""

    graph: str
    tops: tuple[int, ...]
    fixed: tuple[int, ...]


@dataclass
class Export:
    """`verdicts` says, for a hash of a model's tasks, whether the original beat the tuned model as a whole.

    `ranges` has, for a hash of a graph with run-time sizes, each range of them that has kernels. `configs` are
    the winners of hand-written kernels.
    """

    entries: dict[tuple[str, str], Entry] = field(default_factory=dict)
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    origin: str = "this process"
    ranges: set[Range] = field(default_factory=set)
    configs: dict[tuple[KernelCase, str], ConfigWinner] = field(default_factory=dict)

    def merge(self, other: Export) -> None:
        self.add(other.entries.values(), other.verdicts)
        self.ranges |= other.ranges
        self.add_configs(other.configs.values())

    def add_configs(self, winners: Iterable[ConfigWinner]) -> None:
        for winner in winners:
            rivals = self.configs.get(winner.identity, winner), winner
            self.configs[winner.identity] = min(rivals, key=lambda rival: rival.time_us)

    def add(self, entries: Iterable[Entry], verdicts: Mapping[str, Verdict]) -> None:
        """Keeps the best for each task and target."""
        for entry in entries:
            known = self.entries.setdefault(entry.identity, entry)
            self.entries[entry.identity] = min(known, entry, key=lambda e: (e.time_us or inf, e.trace is None))
        for model, verdict in verdicts.items():
            rivals = self.verdicts.get(model, verdict), verdict
            self.verdicts[model] = min(rivals, key=lambda rival: rival.tuned_us / rival.original_us)

    @contextmanager
    def blaming(self, entry: Entry) -> Iterator[None]:
        """What goes wrong with an entry's computation or trace is the file's fault."""
        with _blaming(f"{self.origin}: task {entry.name}"):
            yield

    @staticmethod
    def read(path: AnyPath) -> Export:
        with _blaming(os.fspath(path)):
            data = _document(Path(path).expanduser())
            verdicts = {model: _verdict(times) for model, times in data["verdicts"].items()}
            ranges = set(map(_range, data.get("ranges", ())))
            winners = list(map(winner_from_json, data.get("configs", ())))
        export = Export(verdicts=verdicts, origin=os.fspath(path), ranges=ranges)
        export.add_configs(winners)
        for number, task in enumerate(data["tasks"], 1):
            with _blaming(f"{export.origin}: task {number} of {len(data['tasks'])}"):
                export.add([Entry.from_json(task)], {})
        return export

    def write(self, path: AnyPath) -> None:
        if not self.entries and not self.configs:
            raise ExportError(f"there is nothing to export: {self.origin} has no tasks")
        with _blaming(f"cannot write {os.fspath(path)}"):
            if (file := Path(path).expanduser()).is_file() and is_database(file):
                raise ValueError("it is a database, and was left untouched")
            entries = sorted(self.entries.values(), key=lambda entry: (entry.name, entry.identity))
            configs = [winner_to_json(self.configs[identity]) for identity in sorted(self.configs)]
            text = _laid_out(
                {
                    "format": FORMAT,
                    "version": FORMAT_VERSION,
                    "tasks": [entry.to_json() for entry in entries],
                    "verdicts": {model: asdict(self.verdicts[model]) for model in sorted(self.verdicts)},
                    **({"ranges": [one._asdict() for one in sorted(self.ranges)]} if self.ranges else {}),
                    **({"configs": configs} if configs else {}),
                }
            )
            if len(text) >= MOST_BYTES:
                raise ValueError(f"it would be over the limit of {MOST_BYTES >> 20} MiB; export fewer tasks")
            write_atomically(file, text + "\n")


@contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except ExportError:
        raise
    except Exception as error:  # edited data can trip a primitive or an emitter in any way
        is_worded = isinstance(error, (AutoschedError, ValueError))
        cause = error.strerror if isinstance(error, OSError) else error if is_worded else f"it is malformed ({error!r})"
        message = f"{culprit}: " + str(cause).partition("\n")[0][:500]
        raise ExportError("".join(c if c.isprintable() else repr(c)[1:-1] for c in message)) from error


def _document(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    if content.startswith(b"SQLite"):
        raise ValueError("it is a database; make an exported file of it with torch-autosched export")
    if len(content) > MOST_BYTES:
        raise ValueError(f"it is over the limit of {MOST_BYTES >> 20} MiB")
    try:
        data = json.loads(content)
    except RecursionError:
        raise ValueError(f"it is nested deeper than the limit of {DEEPEST} levels") from None
    except ValueError as error:
        raise ValueError(f"it is truncated, or is not JSON ({error})") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError("it is not a file that torch-autosched exported")
    if type(version := data.get("version")) is not int or version < 1:
        raise ValueError("it has no format version, which must be a whole number")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade torch-autosched"
        )
    if _is_too_deep(data):
        raise ValueError(f"it is nested deeper than the limit of {DEEPEST} levels")
    if not isinstance(data.get("tasks"), list) or not isinstance(data.get("verdicts"), dict):
        raise ValueError("it needs a list of tasks and an object of verdicts")
    return data


def is_export(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return bool(_document(path))
    return False


def _is_too_deep(data: Any) -> bool:
    level = [data]
    for _ in range(DEEPEST):
        inside = (value.values() if isinstance(value, dict) else value for value in level)
        level = [item for items in inside for item in items if isinstance(item, (dict, list))]
    return bool(level)


def _verdict(times: Any) -> Verdict:
    if not isinstance(times, dict) or not all(is_time(times.get(name)) for name in ("original_us", "tuned_us")):
        raise ValueError("a verdict needs a positive original_us and tuned_us")
    return Verdict(times["original_us"], times["tuned_us"])


def _range(data: Any) -> Range:
    graph, tops, fixed = (data[name] for name in Range._fields)
    if not isinstance(graph, str) or not all(type(number) is int and number >= 0 for number in (*tops, *fixed)):
        raise ValueError("a range needs a graph's hash, and whole numbers as its tops and fixed positions")
    return Range(graph, tuple(tops), tuple(fixed))


def _laid_out(value: Any, indent: str = "") -> str:
    def item(child: Any, is_spread: bool) -> str:
        return _laid_out(child, indent + " ") if is_spread and child else json.dumps(child, allow_nan=False)

    if isinstance(value, dict):
        brackets, lines = "{}", [f"{json.dumps(key)}: {item(child, key in _SPREAD)}" for key, child in value.items()]
    else:
        brackets, lines = "[]", [item(child, "computation" in child or "offer" in child) for child in value]
    return brackets[0] + ",".join(f"\n{indent} {line}" for line in lines) + f"\n{indent}{brackets[1]}"
