"""One model's tuning. It holds the parts, and takes each new graph through them.

A graph is first *routed* and cut into tasks. It is *settled* when each task has its kernel and those are in place. A
model is *concluded* when it is known whether the tuned one is used. `flows.py` says when each of those happens.
"""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from torch_autosched.choices import Choices
from torch_autosched.exports.serving import MissingKernelError
from torch_autosched.faults import Faults
from torch_autosched.graph.exclusions import labels_of, labels_to_exclude
from torch_autosched.lowering.collector import forget_analyses
from torch_autosched.lowering.errors import AutoschedError, InexactWeightError
from torch_autosched.options import Options
from torch_autosched.process_choices import PROCESS_CHOICES
from torch_autosched.reporting.report import Report, show
from torch_autosched.search.measure.runner import shared_runner
from torch_autosched.search.task import Task, deduplicate
from torch_autosched.search.tuning.choice import TuneResult
from torch_autosched.search.tuning.scheduler import Budget
from torch_autosched.session import compacting
from torch_autosched.session.background import Background
from torch_autosched.session.decisions import Decisions, most_contests
from torch_autosched.session.graphs import Compiled, Extractor, Run
from torch_autosched.session.installing import install
from torch_autosched.session.kernels import Kernels
from torch_autosched.session.layouts import Layouts
from torch_autosched.session.partitions import Partitions
from torch_autosched.session.routing import Router
from torch_autosched.session.sources import GraphKey, Source
from torch_autosched.session.survey import Survey
from torch_autosched.session.verdicts import Entrants, Referee
from torch_autosched.torch_internals import without_modes


class Session:
    """While `is_capturing`, graphs only gather, so that one search can share the budget among all of them."""

    def __init__(self, options: Options, runs_kernels: bool = True, model: object = None) -> None:
        self.options, self.budget = options, options.budget()
        self.lock = threading.RLock()
        self.is_capturing = False
        self.survey: Survey | None = None  # while graphs are only noted, with the sizes that they are called with
        self.is_prepared = False  # for ranges that the user has given, so that no call is to wait for a kernel
        self.has_differed = False  # from eager, on the example
        self.has_searched = False  # since the last conclusion

        self.choices = Choices(None if options.target == "auto" else options.target)
        self.report = Report.viewing(self.choices)
        self.faults = Faults(self.choices.notes)
        server = options.server() if runs_kernels else None
        self.kernels = Kernels(options, self.faults, server)
        self._exclusions = labels_to_exclude(options.exclude, model)
        excluded, exported = frozenset[str]().union(*self._exclusions.values()), server.graph_choices if server else []
        self.extractor = Extractor(options, self.faults, runs_kernels, excluded, exported, self.kernels.tuned_share)
        self.router = Router(self.extractor, self.kernels, uses_ranges=runs_kernels)
        self.decisions = Decisions(options, self.kernels)
        self.layouts = Layouts(options, self.extractor, self.kernels, self.decisions, self.choices, self.faults)
        self.partitions = Partitions(options, self.kernels, self.decisions, self.choices, self.faults)
        self.referee = Referee(options, self.router, self.extractor, self.kernels, self.choices)

        self.background = Background(self.lock, self.faults)

        if runs_kernels:
            options.require_runnable()
            _ = server or self.kernels.database  # a bad path should fail before the model is traced
            PROCESS_CHOICES.follow(self, self.choices)
            if not self.budget.is_spent and not options.ray_address:
                shared_runner().start()

    @property
    def graphs(self) -> list[Compiled]:
        return list(self.router.graphs.values())

    @property
    def results(self) -> list[TuneResult]:
        return list(self.kernels.results.values())

    def serving(self, call: GraphKey, source: Source) -> Compiled | None:
        """For a prepared session, the graph for sizes that no call has had yet. None while its kernels are built."""
        if found := self.router.route_within_a_range(call, source):
            return found
        tops = self.router.tops_around(call, source)
        if self.options.strict and self.kernels.server:
            origin, sizes = self.kernels.server.export.origin, source.described(source.values(call))
            raise MissingKernelError(f"{origin} has no kernels for a call with {sizes}, which is past its ranges")

        def build() -> None:
            if not self.router.route_within_a_range(call, source):  # an earlier build may have come to serve it
                self.router.add_range(call, source, source.sizes(source.values(call), tops))
                self.settle(None)

        self.background.start(call._replace(sizes=source.sizes(source.values(call), tops).key), build)
        return None

    def settle(self, allowance: Budget | None) -> None:
        """Choose a kernel for each new task, searching within `allowance` if given, and put them in place."""
        try:
            if self.router.pending:
                self._settle(allowance)
        except BaseException:  # or the next call would run them as traced, and say nothing
            self.router.forget_pending()
            raise
        finally:
            self.router.pending.clear()
            forget_analyses()

    def _settle(self, allowance: Budget | None) -> None:
        router, kernels = self.router, self.kernels
        tasks, has_searched = router.pending_tasks(), False
        records_gradients = not all(graph.setting.is_inference for graph in router.pending)
        kernels.pin(tasks)
        if allowance and not allowance.is_spent and (new := kernels.unknown(router.pending_tasks(to_search=True))):
            self._search(new, allowance)
            has_searched = True
        self.layouts.apply(router.pending)
        self.partitions.apply(router.pending)
        # Where the library wins a product, the steps around it fuse with their neighbours, into other tasks.
        with_products = deduplicate(site.task for site, _ in router.pending_sites() if site.products)
        chosen = kernels.choose_unmeasured(with_products, records_gradients)
        for graph in router.pending:
            kernels.allow_for_compact_weights(graph.extraction)
        in_use = deduplicate(
            replace(site.task, count=max(1, graph.calls))
            for graph in router.pending
            for site in kernels.sites_in_report(graph.extraction)
        )
        unsearched = kernels.unknown(in_use)
        chosen += kernels.choose_unmeasured(in_use, records_gradients)
        kernels.warn_about_served(chosen, records_gradients)
        if has_searched:
            kernels.note_uses(unsearched)
        if target := self.extractor.main_target:
            self.choices.target = target.kind
        omitted = self.extractor.skipped_passes, {label for graph in router.pending for label in graph.setting.excluded}
        for task in in_use:
            earlier = self.choices.count_of(task.identity) if allowance else 0  # a recompile is no further use
            self.choices.add(kernels.results[task.identity], earlier + task.count, *omitted)
        for graph in router.pending:
            install(graph, kernels, self.options.cuda_graphs, self.faults, self.choices)
            graph.run = self.while_weights_are_exact(graph, graph.run)
        self.choices.ranges |= router.pending_ranges()
        self.has_searched |= has_searched
        self.report.refresh()

    def _search(self, tasks: Sequence[Task], allowance: Budget) -> None:
        start, allowance = time.monotonic(), replace(allowance)
        graphs, most = self.router.pending, most_contests(allowance)
        contests = self.layouts.worth_a_contest(graphs, most)
        contests |= self.partitions.worth_a_contest(graphs, most - len(contests))
        for budget in (allowance, self.budget):
            budget.spend(time.monotonic() - start, 0)
        self.decisions.store(self.kernels.search(tasks, allowance, self.budget, contests))
        rivals = (task.identity for contest in contests.values() for task in (*contest.holders, *contest.challengers))
        results = self.kernels.results
        self.choices.contested_trials |= {rival: results[rival].trials for rival in rivals if rival in results}

    def while_weights_are_exact(self, graph: Compiled, run: Run) -> Run:
        """Weights are converted before anything else runs, so a call can start again with the kernels for 32 bits."""

        def guarded(args: list[Any]) -> Any:
            with suppress(InexactWeightError):
                return run(args)
            self.stop_compacting()
            return graph.run(args)

        return guarded if graph.has_compact_weights else run

    def stop_compacting(self) -> None:
        with self.lock, without_modes():
            self.kernels.compactor.is_on = False
            self.choices.notes[:] = [note for note in self.choices.notes if note != compacting.NOTE]
            self.settle_again()

    def require_tasks_on_its_device(self) -> None:
        if (device := self.extractor.foreign_device) and not self.router.pending_tasks():
            raise AutoschedError(f"target={self.options.target!r} cannot run tensors on {device}")

    def warn_about_idle_options(self) -> None:
        """Once the whole model has been seen, a name that matches nothing is likely a mistake."""
        seen = {label for graph in self.graphs for node in graph.traced.graph.nodes for label in labels_of(node)}
        seen.update(name for graph in self.graphs for name in graph.extraction.excluded_tasks)
        tasks = {result.task.name for result in self.results}
        idle = {
            "exclude": [name for name, labels in self._exclusions.items() if seen.isdisjoint(labels)],
            "schedules": [name for name in self.options.schedules or () if name not in tasks],
        }
        for option, names in idle.items():
            if names:
                warnings.warn(
                    f"option {option}: nothing in this call is named {', '.join(map(repr, names))}; "
                    f"its tasks are {', '.join(sorted(tasks)) or 'none'}",
                    stacklevel=1,
                )

    def settle_again(self) -> None:
        """After a kernel has been left to PyTorch, or a graph has got other tasks."""
        self.choices.forget_tasks()
        self.router.pending = self.graphs
        server = self.kernels.server
        with server.leniently() if server else nullcontext():  # the file cannot have the new tasks
            self.settle(None)

    def conclude(self, graphs: Sequence[Compiled], entrants: Entrants, is_wrong: bool = False) -> bool:
        """Whether to keep the original of these settled graphs. The `entrants` race only after a search."""
        has_searched, self.has_searched = self.has_searched, False
        verdict = None if is_wrong else self.referee.verdict(graphs, entrants if has_searched else None, self.budget)
        keeps_original = is_wrong or bool(verdict and verdict.keeps_original)
        if keeps_original:
            self.choices.generated_flops -= sum(graph.generated_flops for graph in graphs)
            self.choices.generated_s = 0
        self.report.refresh()
        if has_searched and self.options.verbose:
            show(self.report)
        return keeps_original
