"""Take each task's kernel from an exported file, measuring nothing."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from torch_autosched.exports.changed import EarlierTasks
from torch_autosched.exports.differences import why_missing
from torch_autosched.exports.entry import Entry
from torch_autosched.exports.file import Export
from torch_autosched.lowering.errors import AutoschedError, CompileError, LoweringError
from torch_autosched.lowering.files import AnyPath
from torch_autosched.search.space.default import default_schedule
from torch_autosched.search.task import Task
from torch_autosched.search.tuning.choice import TuneResult, library_competes, replay, require_fit


class MissingKernelError(AutoschedError):
    """With `strict`, the exported file has no usable kernel for a task."""


class MissingKernelWarning(UserWarning):
    """The exported file has no usable kernel for a task, which runs untuned."""


class Server:
    def __init__(self, path: AnyPath, library: bool, strict: bool) -> None:
        self.export = Export.read(path)
        self._library, self._strict = library, strict
        graph_choices = {(entry.skipped_passes, entry.excluded) for entry in self.export.entries.values()}
        self.graph_choices = sorted(filter(any, graph_choices))
        self._earlier, self._has_warned_of_changes = EarlierTasks(self.export), False
        self._by_key: dict[str, list[Entry]] = defaultdict(list)
        for entry in self.export.entries.values():
            self._by_key[entry.key].append(entry)

    def results(self, tasks: Sequence[Task], hint: str = "") -> list[TuneResult]:
        """One for each task. If it is strict, what is missing raises, with `hint` as a likely cause."""
        results = [self._result(task) for task in tasks]
        if self._strict and (misses := _misses(results)):
            others = f" ({len(misses) - 1} more tasks are missing)" if len(misses) > 1 else ""
            raise MissingKernelError(f"{self.export.origin} has no kernel for {misses[0]}{others}. {hint}".strip())
        return results

    def warn_about(self, results: Sequence[TuneResult], hint: str = "") -> None:
        """Say which of them are missing, have changed or were measured elsewhere."""
        origin = self.export.origin
        if misses := _misses(results):
            heading = f"{origin} has no kernel for {len(misses)} of {len(results)} tasks, so they run untuned. {hint}"
            warnings.warn("\n  ".join([heading.strip(), *misses]), MissingKernelWarning, stacklevel=1)
        if (changed := [r.task.name for r in results if r.has_changed]) and not self._has_warned_of_changes:
            self._has_warned_of_changes = True
            warnings.warn(
                f"{origin} is from an earlier release, and some tasks have changed since ({', '.join(changed)}). "
                "They take the nearest trace or the default; to retune from the file, pass it as start_from",
                stacklevel=1,
            )
        for there, here in dict.fromkeys((r.tuned_on, r.task.target.key) for r in results if r.tuned_on):
            warnings.warn(
                f"kernels in {origin} were tuned on {there} and are unmeasured here, on {here}; "
                "to retune from them, pass the file as start_from",
                stacklevel=1,
            )

    @contextmanager
    def leniently(self) -> Iterator[None]:
        is_strict, self._strict = self._strict, False
        try:
            yield
        finally:
            self._strict = is_strict

    def has(self, task: Task) -> bool:
        return bool(self._entries(task))

    def _entries(self, task: Task) -> list[Entry]:
        return [entry for entry in self._by_key.get(task.key, ()) if entry.kind == task.target.kind]

    def tasks(self) -> Iterator[Task]:
        for entry in self.export.entries.values():
            with self.export.blaming(entry):
                yield entry.task()

    def _result(self, task: Task) -> TuneResult:
        entries, refusal = self._entries(task), None
        if not entries and (stand_in := self._at_the_other_precision(task)):
            return stand_in
        if not entries and self._earlier.cover(task):
            return self._changed(task)
        for entry in sorted(entries, key=lambda entry: -task.target.likeness(entry.target)):
            is_foreign = entry.target != task.target.key
            with self.export.blaming(entry):
                try:
                    schedule = None if entry.trace is None else replay(task, entry.trace)
                    result = entry.result(task, schedule)
                    if schedule and not library_competes(task, self._library):
                        result = replace(result, source=entry.trace_source, library_us=None)
                    if schedule and is_foreign and result.source != "library":
                        require_fit(schedule)
                except (LoweringError, CompileError) as error:
                    if not is_foreign:
                        raise
                    refusal = refusal or f"the trace tuned on {entry.target} does not fit {task.target.key}: {error}"
                    continue
            return result.carried_over(entry.target) if is_foreign else result
        return self._untuned(task, refusal or why_missing(task, self.export))

    def _changed(self, task: Task) -> TuneResult:
        if nearest := self._earlier.nearest(task):
            entry, schedule = nearest
            source = entry.source if library_competes(task, self._library) else entry.trace_source
            return TuneResult(task, source, schedule, has_changed=True)
        return replace(self._untuned(task, ""), miss=None, has_changed=True)

    def _at_the_other_precision(self, task: Task) -> TuneResult | None:
        """Older files hold a GPU's convolutions at matmul's precision, not cuDNN's. Their traces serve either."""
        if task.target.is_on_host or not any(name.startswith("convolution") for name in task.ops):
            return None
        other = "ieee" if task.program.precision == "tf32" else "tf32"
        entries = self._entries(replace(task, program=replace(task.program, precision=other)))
        if not entries:
            return None
        entry = max(entries, key=lambda entry: task.target.likeness(entry.target))
        result = replace(self._untuned(task, ""), miss=None)
        with self.export.blaming(entry), suppress(LoweringError, CompileError):
            if entry.trace is not None:
                require_fit(schedule := replay(task, entry.trace))
                source = entry.source if library_competes(task, self._library) else entry.trace_source
                result = TuneResult(task, source, schedule)
        return result.carried_over(f"{entry.target} at {other} precision")

    def _untuned(self, task: Task, miss: str) -> TuneResult:
        with suppress(LoweringError):
            source = "library" if library_competes(task, self._library) else "default"
            return TuneResult(task, source, default_schedule(task, predicts=False), miss=miss)
        return TuneResult(task, "library", None, miss=miss)


def _misses(results: Sequence[TuneResult]) -> list[str]:
    return [f"{result.task.name}: {result.miss}" for result in results if result.miss]
