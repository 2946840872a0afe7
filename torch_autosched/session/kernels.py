"""The kernel for each of a model's tasks: searched for, taken from a database or a file, or the default."""

from __future__ import annotations

import logging
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch

from torch_autosched.choices import Identity
from torch_autosched.exports.serving import Server
from torch_autosched.faults import Faults
from torch_autosched.graph.partition.extraction import Extraction
from torch_autosched.graph.partition.site import Site
from torch_autosched.log import LOGGER
from torch_autosched.lowering.backends.interface import backend_of
from torch_autosched.lowering.build import make_ready
from torch_autosched.lowering.collector import collector_paused
from torch_autosched.lowering.errors import MachineError, MissingCompilerError, surviving
from torch_autosched.lowering.runtime.kernel import Kernel
from torch_autosched.options import Options
from torch_autosched.reporting.progress import progress_bar
from torch_autosched.search.context import TuneContext
from torch_autosched.search.measure.results import WholeRunner
from torch_autosched.search.measure.workers.waiting import map_concurrently
from torch_autosched.search.store.memory import MemoryDatabase
from torch_autosched.search.store.records import Verdict
from torch_autosched.search.store.sqlite import SqliteDatabase
from torch_autosched.search.task import Task
from torch_autosched.search.tuning.choice import TuneResult, borrowing, choose_despite_loss, library_competes
from torch_autosched.search.tuning.contests import Contest
from torch_autosched.search.tuning.scheduler import Budget, tune_tasks
from torch_autosched.session.compacting import Compactor
from torch_autosched.session.overwriting import Overwriter
from torch_autosched.session.pinning import pinned

_SPARE_THREADS = 2  # beyond one for each core, as a building thread often waits for the interpreter's lock
_CONTEST_S = 0.15  # of the budget, that are kept for timing one
_PYTORCH_INSTEAD = "it stays with PyTorch"
_GRADIENTS = "This call records gradients; if the file was tuned for inference, call under torch.no_grad()."
_RUN_TIME_SIZES = "This call's sizes are dynamic; tune for them, or for their range with dynamic=True."


class Kernels:
    """With a `server`, everything comes from its file and nothing is measured."""

    def __init__(self, options: Options, faults: Faults, server: Server | None) -> None:
        self._options, self._faults, self.server = options, faults, server
        self.results: dict[Identity, TuneResult] = {}
        self.compactor, self._overwriter = Compactor(faults), Overwriter(faults)

    @cached_property
    def database(self) -> SqliteDatabase:
        return self._options.open_database()

    # What is known

    def unknown(self, tasks: Iterable[Task]) -> list[Task]:
        return [task for task in tasks if task.identity not in self.results]

    def tuned_share(self, extraction: Extraction) -> float:
        """Of its work, that which was tuned. A range of sizes may have been settled with nothing measured."""

        def is_tuned(task: Task) -> bool:
            if self.server:
                return self.server.has(task)
            known = self.results.get(task.identity)
            return bool(known and (known.time_us or not task.program.sizes))

        tasks = [site.task for site in extraction.sites]
        return sum(task.work for task in tasks if is_tuned(task)) / max(1, sum(task.work for task in tasks))

    def known_tasks(self) -> Iterable[Task]:
        return self.server.tasks() if self.server else [result.task for result in self.results.values()]

    def sites_in_report(self, extraction: Extraction) -> list[Site]:
        """Those whose products are the library's, and then those that remain. The products must have been chosen."""
        results = ((site, self.results[site.task.identity]) for site in extraction.sites if site.products)
        taken = [site for site, result in results if result.source == "library" and not result.miss]
        return taken + extraction.without_products(frozenset(taken))

    def of(self, extraction: Extraction) -> dict[Site, Kernel]:
        """The places where generated kernels run."""
        return {site: result.kernel for site, result in self.generated_in(extraction).items() if result.kernel}

    def saving_memory_in(self, extraction: Extraction) -> dict[Site, Kernel]:
        """As `of`, but large results are stored over spent operands."""
        return self._overwriter.kernels(extraction, self.generated_in(extraction))

    def generated_in(self, extraction: Extraction) -> dict[Site, TuneResult]:
        """Where weights are compact, the result is for another task than the site's."""
        results = ((site, self.results[site.task.identity]) for site in self.sites_in_report(extraction))
        generated = ((site, result) for site, result in results if result.source != "library")
        return {site: self.compactor.compact(site, extraction, result) or result for site, result in generated}

    # Choosing

    def pin(self, tasks: Iterable[Task]) -> None:
        """Give the user's own schedules to those of the tasks that have one."""
        given = self._options.schedules or {}
        self._build(
            [pinned(task, given[task.name], self._options.seed) for task in self.unknown(tasks) if task.name in given]
        )

    def allow_for_compact_weights(self, extraction: Extraction) -> None:
        """Once its products have been chosen."""
        for site in (site for site in extraction.sites if site.products):
            result = self.results[site.task.identity]
            self.results[site.task.identity] = self.compactor.against_the_library(site, extraction, result)

    def search(
        self, tasks: Sequence[Task], allowance: Budget, budget: Budget, contests: Mapping[str, Contest]
    ) -> dict[str, Verdict]:
        """Within the `allowance`, which is paid out of the `budget`. After a fault the tasks are still unknown.

        The challengers of the `contests` are searched too. Returns the verdicts on those, by the same keys.
        """
        options, results, verdicts = self._options, [], dict[str, Verdict]()
        try:
            for target in {task.target for task in tasks if task.target.is_on_host}:
                backend_of(target).require_runnable()
        except MissingCompilerError as error:
            warnings.warn(f"nothing is searched: {error}", stacklevel=1)
            return verdicts
        with self._faults.contained("the search", "its tasks take what is stored, or their defaults"):
            start, contexts = time.monotonic(), self._contexts(tasks, contests.values())
            torch.cuda.empty_cache()  # what the example call has left there, a runner may need
            allowance = replace(allowance)
            allowance.spend(_CONTEST_S * len(contests), 0)
            with (
                options.workers(contexts) as workers,
                WholeRunner(workers.runner).searching({task.target for task in tasks}),
                progress_bar(allowance, options.verbose) as advance,
            ):
                policy = options.policy()
                results = tune_tasks(contexts, allowance, self.database, policy, workers, advance, [*contests.values()])
                known = self.results | {result.task.identity: result for result in results}
                with surviving("some decisions on the graph are not made"):
                    for key, contest in contests.items():
                        verdicts |= {key: verdict} if (verdict := contest.verdict(known, workers.runner)) else {}
            budget.spend(time.monotonic() - start, sum(result.trials for result in results))
        self._build(results)
        return verdicts

    def _contexts(self, tasks: Sequence[Task], contests: Iterable[Contest]) -> list[TuneContext]:
        in_use = [*tasks, *(result.task for result in self.results.values())]
        weight_bytes = sum(task.count * task.weight_bytes for task in in_use)
        challengers = self.unknown(task for contest in contests for task in contest.challengers)
        distinct = {task.identity: task for task in tasks}
        distinct |= {task.identity: task for task in challengers if task.identity not in distinct}
        return [
            TuneContext(replace(task, model_weight_bytes=weight_bytes), seed=self._options.seed + number)
            for number, task in enumerate(distinct.values())
        ]

    def choose_unmeasured(self, tasks: Sequence[Task], records_gradients: bool) -> list[TuneResult]:
        """For those of the tasks that are still unknown. Returns what it has chosen."""
        self.pin(tasks)
        tasks = self.unknown(tasks)
        with collector_paused():
            if self.server:
                self._build(results := self.server.results(tasks, _hint(tasks, records_gradients)))
                return results
            return self._build(map(self._stored_or_default, tasks))

    def warn_about_served(self, results: Sequence[TuneResult], records_gradients: bool) -> None:
        if self.server:
            self.server.warn_about(results, _hint([result.task for result in results], records_gradients))

    def note_uses(self, tasks: Iterable[Task]) -> None:
        """So that an export from the database has them too, though no search met them."""
        with surviving("some tasks will be missing from the database"):
            for task in tasks:
                self.database.add_use(task, library_competes(task, self._options.library))

    def forget_all_but(self, identities: Collection[Identity]) -> None:
        self.results = {identity: result for identity, result in self.results.items() if identity in identities}

    def leave_to_pytorch(self, result: TuneResult, reason: str) -> None:
        self.results[result.task.identity] = _left_to_pytorch(result, reason)

    def _stored_or_default(self, task: Task) -> TuneResult:
        with self._faults.contained(f"scheduling {task.name}", _PYTORCH_INSTEAD):
            result = choose_despite_loss(task, self.database, self._options.library, MemoryDatabase())
            if result.error and not result.reused:  # else a search has said so
                self._faults.add(f"no schedule of {task.name} can run ({result.error})", _PYTORCH_INSTEAD)
            return borrowing(result, self.results.values()) if task.program.sizes else result
        return TuneResult(task, "library", None, error="scheduling it failed")

    def _build(self, results: Iterable[TuneResult]) -> list[TuneResult]:
        """Each is built as soon as it is drawn, so that compilers work while the next is being chosen."""
        unbuilt = defaultdict[str, list[str]](list)  # by what the machine lacks
        built = map_concurrently(partial(self._built, unbuilt), results, len(os.sched_getaffinity(0)) + _SPARE_THREADS)
        for reason, names in unbuilt.items():
            verb = "stays" if len(names) == 1 else "stay"
            warnings.warn(f"{', '.join(sorted(names))} {verb} with PyTorch: {reason}", stacklevel=1)
        for result in built:
            self.results[result.task.identity] = result
            _log(result)
        return built

    def _built(self, unbuilt: defaultdict[str, list[str]], result: TuneResult) -> TuneResult:
        with self._faults.contained(f"building {result.task.name}", _PYTORCH_INSTEAD):
            try:
                if result.source != "library" and result.kernel:
                    make_ready(result.kernel.lowered)
            except MachineError as error:
                unbuilt[str(error)].append(result.task.name)
                return _left_to_pytorch(result, str(error))
            return result
        return _left_to_pytorch(result, "building it failed")


def _log(result: TuneResult) -> None:
    times = {"generated": result.generated_us, "default": result.default_us, "library": result.library_us}
    measured = ", ".join(f"{name} {us:,.1f} us" for name, us in times.items() if us) or "nothing measured"
    source, task = "the user's schedule" if result.is_pinned else result.source, result.task
    LOGGER.info("%s on %s: %s, after %d trials (%s)", task.name, task.target.key, source, result.trials, measured)
    if result.schedule and result.schedule.trace and LOGGER.isEnabledFor(logging.DEBUG):
        LOGGER.debug("the trace of %s:\n%s", task.name, result.schedule.trace.as_python())


def _hint(tasks: Sequence[Task], records_gradients: bool) -> str:
    """The likely reasons why a file would lack these tasks."""
    hints = [_GRADIENTS] if records_gradients else []
    if any(task.program.sizes for task in tasks):
        hints.append(_RUN_TIME_SIZES)
    return " ".join(hints)


def _left_to_pytorch(result: TuneResult, error: str) -> TuneResult:
    return replace(result, source="library", schedule=None, generated_us=None, error=error)
