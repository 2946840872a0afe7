"""One model's tuning: its options, the allowance that its graphs share, and what each graph now runs."""

from __future__ import annotations

import hashlib
import json
import os
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod
from typing import Any

import torch
from torch.fx import GraphModule

from torch_autosched.comparing.race import Entrant, race
from torch_autosched.faults import Faults, brief
from torch_autosched.graph.nodes import tensors_of
from torch_autosched.graph.partition.extraction import Extraction, Site, Weights, extract
from torch_autosched.graph.passes.fixed_sizes import with_fixed_sizes
from torch_autosched.graph.passes.pipeline import PASSES, Setting, rewritten
from torch_autosched.graph.runtime.cuda_graphs import replay_obstacle
from torch_autosched.graph.runtime.stand_in import stand_in
from torch_autosched.graph.runtime.substitution import substitute
from torch_autosched.graph.sizes import Sizes, Symbols
from torch_autosched.lowering.backends.registry import BACKENDS, native_kind
from torch_autosched.lowering.build import make_ready
from torch_autosched.lowering.collector import collector_paused
from torch_autosched.lowering.errors import AutoschedError, MachineError, surviving
from torch_autosched.lowering.ir.target import HOST, Target
from torch_autosched.lowering.runtime.kernel import Kernel
from torch_autosched.options import Options
from torch_autosched.reporting.progress import progress_bar
from torch_autosched.reporting.report import Report, show
from torch_autosched.search.context import TuneContext
from torch_autosched.search.measure.runner import shared_runner
from torch_autosched.search.measure.workers.turns import timing_turn_within
from torch_autosched.search.measure.workers.waiting import map_concurrently
from torch_autosched.search.ranks import has_peers
from torch_autosched.search.store.records import MemoryDatabase, Verdict
from torch_autosched.search.store.sqlite import SqliteDatabase
from torch_autosched.search.task import Task, deduplicate
from torch_autosched.search.tuning.choice import TuneResult, borrowing, choose_despite_loss, library_competes
from torch_autosched.search.tuning.scheduler import Budget, tune_tasks

REPORTS: list[Report] = []  # of every session in this process
GraphKey = tuple[Hashable, Hashable, Hashable]  # a graph, its sizes or a range of them, and unguarded settings
_LONGEST_WAIT_S = 60.0
_PYTORCH_INSTEAD = "it stays with PyTorch"
_GRADIENTS = "This call records gradients; if the file was tuned for inference, call under torch.no_grad()."
_RUN_TIME_SIZES = "This call's sizes are dynamic; tune for them, or for their range with dynamic=True."


@dataclass(eq=False)
class Compiled:
    """One graph over one range of sizes. It runs as traced until the session has settled its tasks."""

    traced: GraphModule
    sizes: Sizes
    setting: Setting
    device: torch.device  # of the tensors that its kernels compute
    extraction: Extraction
    passes: list[str]  # those that changed it
    run: Callable[[list[Any]], Any]  # it empties the list, so that each input is freed after its last use
    calls: int = 0
    generated_flops: int = 0


class Session:
    """While `is_capturing`, graphs only gather, so that one search can share the budget among all of them."""

    def __init__(self, options: Options, runs_kernels: bool = True) -> None:
        self.options = options
        self.is_capturing = False
        self.has_differed = False  # from eager, on the example
        self.graphs: dict[GraphKey, Compiled] = {}
        self.routes: dict[GraphKey, Compiled] = {}  # by the sizes of a call
        self.report = Report(None if options.target == "auto" else options.target)
        self.faults = Faults(self.report.notes)
        self.foreign_device: torch.device | None = None  # holds a graph's tensors, and the target cannot run there
        self.lock = threading.RLock()
        self.budget = options.budget()
        self.runs_kernels = runs_kernels
        self._has_searched = False  # since the last conclusion
        self._skipped_passes: set[str] = set()  # they gave a wrong result
        self._pending: list[Compiled] = []
        self._results: dict[tuple[str, str], TuneResult] = {}
        self._targets: dict[torch.device, Target] = {}
        self._server = options.server() if runs_kernels else None
        if runs_kernels:
            options.require_runnable()
            _ = self._server or self.database  # a bad path should fail before the model is traced
            REPORTS.append(self.report)
            if not self.budget.is_spent and not options.ray_address:
                shared_runner().start()

    @cached_property
    def database(self) -> SqliteDatabase:
        return self.options.open_database()

    @collector_paused()
    def add(
        self,
        call: GraphKey,
        module: GraphModule,
        symbols: Symbols,
        sizes: Sizes,
        weights: Weights,
        is_inference: bool,
    ) -> None:
        """Give a graph's calls with these sizes a route.

        After one call with other sizes Dynamo sends all calls to a dynamic graph, also those with the tuned sizes.
        """
        extracted = partial(self._extracted, weights, is_inference)
        key: GraphKey = call[0], ("range", sizes.key), call[2]
        compiled, values = None, sizes.values
        may_be_tuned = values and not self._tuned_element_counts.isdisjoint(symbols.element_counts(values))
        if not self.runs_kernels:
            key, compiled = call, extracted(module, Sizes(values, fixed=values))
        elif may_be_tuned and (fixed := with_fixed_sizes(module, values)):
            exact, compiled = extracted(fixed, Sizes()), self.graphs.get(key) or extracted(module, sizes)
            if self._known_share(exact.extraction) > self._known_share(compiled.extraction):
                key, compiled = call, exact
        if key not in self.graphs:
            self.graphs[key] = compiled or extracted(module, sizes)
            self._pending.append(self.graphs[key])
        self.routes[call] = self.graphs[key]

    def _extracted(self, weights: Weights, is_inference: bool, module: GraphModule, sizes: Sizes) -> Compiled:
        devices = Counter(tensor.device for node in module.graph.nodes for tensor in tensors_of(node))
        device = max(
            devices,
            key=lambda d: (d.type != HOST and bool(native_kind(d.type)), devices[d]),
            default=torch.device(HOST),
        )
        if device not in self._targets:
            self._targets[device] = self.options.target_for(device)
        target = self._targets[device]
        if self.runs_kernels and device.type != target.device:
            self.foreign_device, device = device, torch.device(target.device)
        if self.report.target is None or BACKENDS[self.report.target].device == HOST:
            self.report.target = target.kind
        setting = Setting(target, weights, is_inference)
        # An exported file says which passes its models went without.
        choices = [self._skipped_passes, *(self._server.skipped_passes if self._server else ())]
        extractions = [self._extraction(module, sizes, setting, device, skipped) for skipped in choices]
        extraction, passes = max(extractions, key=lambda pair: self._known_share(pair[0]) if len(choices) > 1 else 0)
        return Compiled(module, sizes, setting, device, extraction, passes, stand_in(module, extraction, self.faults))

    def _extraction(
        self, module: GraphModule, sizes: Sizes, setting: Setting, device: torch.device, skipped: Collection[str]
    ) -> tuple[Extraction, list[str]]:
        module, passes = rewritten(module, setting, self.faults, skipped)
        return extract(module, setting.target, device, setting.weights, sizes, self.faults), passes

    def _known_share(self, extraction: Extraction) -> float:
        """Of its work, that which was tuned. A range of sizes may have been settled with nothing measured."""

        def is_known(task: Task) -> bool:
            if self._server:
                return self._server.has(task)
            known = self._results.get(task.identity)
            return bool(known and (known.time_us or not task.program.sizes))

        tasks = [site.task for site in extraction.sites]
        return sum(task.work for task in tasks if is_known(task)) / max(1, sum(task.work for task in tasks))

    @cached_property
    def _tuned_element_counts(self) -> set[int]:
        """Of the results of the tasks with fixed sizes that were there before the first dynamic graph."""
        tasks = self._server.tasks() if self._server else (result.task for result in self.results)
        return {prod(buffer.shape) for task in tasks if not task.program.sizes for buffer in task.program.outputs}

    @property
    def results(self) -> list[TuneResult]:
        return list(self._results.values())

    def pending_tasks(self) -> list[Task]:
        uses = ((site.task, max(1, graph.calls)) for graph in self._pending for site in graph.extraction.sites)
        return deduplicate(replace(task, count=calls) for task, calls in uses)

    def settle(self, allowance: Budget | None) -> None:
        """Choose a kernel for each new task, searching within `allowance` if given, and put them in place."""
        try:
            if self._pending:
                self._settle(allowance)
        except BaseException:  # or the next call would run them as traced, and say nothing
            self.graphs = {key: graph for key, graph in self.graphs.items() if graph not in self._pending}
            self.routes = {key: graph for key, graph in self.routes.items() if graph not in self._pending}
            raise
        finally:
            self._pending.clear()

    def _settle(self, allowance: Budget | None) -> None:
        tasks = self.pending_tasks()
        new = [task for task in tasks if task.identity not in self._results]
        searches = allowance if new and allowance and not allowance.is_spent else None
        results = None
        if searches:
            with self.faults.contained("the search", "its tasks take what is stored, or their defaults"):
                results = self._searched(new, searches)
        results = results or self._without_measuring(new)
        self._build(results)
        pending = ((site, max(1, graph.calls)) for graph in self._pending for site in graph.extraction.sites)
        split = ((rest, calls) for site, calls in pending if self._is_split(site) for rest in site.remainders)
        remainders = deduplicate(replace(site.task, count=calls) for site, calls in split)
        self._build(self._without_measuring([task for task in remainders if task.identity not in self._results]))
        with surviving("some tasks will be missing from the database"):
            for task in remainders if searches else ():
                self.database.add_use(task, library_competes(task, self.options.library))

        for task in deduplicate([*tasks, *remainders]):
            known = self.report.tasks.get(task.identity)
            count = task.count + (known.count if known and allowance else 0)  # a recompile is no further use
            self.report.add(self._results[task.identity], count, self._skipped_passes)
        for graph in self._pending:
            self._substitute(graph)
        self._has_searched |= bool(searches)

    def _searched(self, tasks: Sequence[Task], allowance: Budget) -> list[TuneResult]:
        start = time.monotonic()
        torch.cuda.empty_cache()  # what the example call has left there, a runner may need
        contexts = [TuneContext(task, seed=self.options.seed + number) for number, task in enumerate(tasks)]
        with self.options.workers(contexts) as workers, progress_bar(allowance, self.options.verbose) as advance:
            results = tune_tasks(contexts, allowance, self.database, self.options.policy(), workers, advance)
        self.budget.spend(time.monotonic() - start, sum(result.trials for result in results))
        return results

    @property
    def generated(self) -> list[TuneResult]:
        """The tasks whose generated kernels are in use."""
        used = (site.task.identity for graph in self.graphs.values() for site in self._kernels(graph))
        return [self._results[identity] for identity in dict.fromkeys(used)]

    @property
    def applied_passes(self) -> list[str]:
        return [name for name in PASSES if any(name in graph.passes for graph in self.graphs.values())]

    @contextmanager
    def trying(self, kernels: Collection[TuneResult] = (), passes: Collection[str] | None = None) -> Iterator[None]:
        """Meanwhile only these kernels run, and PyTorch does the rest. With `passes`, none does, after only those."""
        settled, wanted = {graph: graph.run for graph in self.graphs.values()}, {r.task.identity for r in kernels}
        try:
            for graph in settled:
                if passes is None:
                    chosen = {site: k for site, k in self._kernels(graph).items() if site.task.identity in wanted}
                    graph.run = substitute(graph.extraction, chosen, Symbols(graph.extraction.module.graph), False)
                else:
                    extraction, _ = self._without(graph, PASSES.keys() - set(passes))
                    graph.run = substitute(extraction, {}, Symbols(extraction.module.graph), False)
            yield
        finally:
            for graph, run in settled.items():
                graph.run = run

    def drop(self, kernel: TuneResult | None = None, graph_pass: str | None = None) -> None:
        """Settle each graph again, without something that gave a wrong result."""
        if kernel:
            self._results[kernel.task.identity] = _left_to_pytorch(kernel, "it gave a wrong result in the model")
        if graph_pass:
            self._skipped_passes.add(graph_pass)
            for graph in self.graphs.values():
                graph.extraction, graph.passes = self._without(graph, self._skipped_passes)
        self.report.forget_tasks()
        self._pending = list(self.graphs.values())
        with self._server.leniently() if self._server else nullcontext():  # the file cannot have the new tasks
            self.settle(None)

    def _without(self, graph: Compiled, passes: Collection[str]) -> tuple[Extraction, list[str]]:
        return self._extraction(graph.traced, graph.sizes, graph.setting, graph.device, passes)

    @property
    def gpus(self) -> list[int]:
        """Those that the graphs run on."""
        return [target.device_index for target in self._targets.values() if not target.is_on_host]

    @property
    def may_keep_original(self) -> bool:
        return self.options.library and not (self.report.target and BACKENDS[self.report.target].emulator)

    @property
    def may_race(self) -> bool:
        """Ranks would call the model different numbers of times, and any collective in it would wait for ever."""
        return self.may_keep_original and not has_peers()

    def conclude(
        self, graphs: Sequence[Compiled], entrants: tuple[Entrant, Entrant] | str, is_wrong: bool = False
    ) -> bool:
        """Whether to keep the original of these settled graphs. After a search it races the tuned one.

        In the place of `entrants` may stand the reason why there are none.
        """
        has_searched, self._has_searched, verdict = self._has_searched, False, None
        if self.may_keep_original and graphs and not is_wrong:
            key, stored = self._key(graphs), self._server.export.verdicts.get if self._server else self.database.verdict
            with surviving("the comparison with the original is not stored"):
                if has_searched and (verdict := self._race(entrants)):
                    self.database.set_verdict(key, verdict)
                verdict = verdict or stored(key)
            if verdict:
                self.report.add_verdict(key, verdict)
        keeps_original = is_wrong or bool(verdict and verdict.keeps_original)
        if keeps_original:
            self.report.generated_flops -= sum(graph.generated_flops for graph in graphs)
        if has_searched and self.options.verbose:
            show(self.report)
        return keeps_original

    def _race(self, entrants: tuple[Entrant, Entrant] | str) -> Verdict | None:
        if not self.may_race or isinstance(entrants, str):
            self._note_untimed(str(entrants) if self.may_race else "other ranks would wait for ever in a collective")
            return None
        start, known, (original, tuned) = time.monotonic(), len(self.graphs), entrants

        def unchanged() -> Callable[[], object]:
            if len(self.graphs) > known:
                raise AutoschedError("each call of it compiles anew")
            return tuned()

        try:
            with timing_turn_within(_LONGEST_WAIT_S, self.gpus):
                return race(original, unchanged, self.budget.seconds)
        except Exception as error:
            warnings.warn(f"the tuned model could not be timed against the original: {error}", stacklevel=1)
            self._note_untimed(f"that raised {brief(error)}")
            return None
        finally:
            self.budget.spend(time.monotonic() - start, 0)

    def _note_untimed(self, reason: str) -> None:
        if (note := f"The tuned code was not timed against the original, as {reason}") not in self.report.notes:
            self.report.notes.append(note)

    def _key(self, graphs: Sequence[Compiled]) -> str:
        """Equal for models with the same work, in the same graphs."""
        work = [
            (
                graph.calls,
                [site.task.identity for site in graph.extraction.sites],
                [f.op for f in graph.extraction.fallbacks],
            )
            for graph in graphs
        ]
        return hashlib.sha256(json.dumps([work, self.options.cuda_graphs]).encode()).hexdigest()[:32]

    @collector_paused()
    def _without_measuring(self, tasks: Sequence[Task]) -> list[TuneResult]:
        if self._server:
            hints = [_GRADIENTS] * any(not graph.setting.is_inference for graph in self._pending)
            hints += [_RUN_TIME_SIZES] * any(task.program.sizes for task in tasks)
            return self._server.results(tasks, " ".join(hints))
        return list(map(self._chosen, tasks))

    def _chosen(self, task: Task) -> TuneResult:
        with self.faults.contained(f"scheduling {task.name}", _PYTORCH_INSTEAD):
            result = choose_despite_loss(task, self.database, self.options.library, MemoryDatabase())
            if result.error and not result.reused:  # else a search has said so
                self.faults.add(f"no schedule of {task.name} can run ({result.error})", _PYTORCH_INSTEAD)
            return borrowing(result, self._results.values()) if task.program.sizes else result
        return TuneResult(task, "library", None, error="scheduling it failed")

    def _is_split(self, site: Site) -> bool:
        """Whether the library has its product, and its remainders are tasks of their own."""
        return not self._kernel(site) and not self._results[site.task.identity].miss

    def _build(self, results: Sequence[TuneResult]) -> None:
        built = map_concurrently(self._built, results, len(os.sched_getaffinity(0)))
        self._results.update((result.task.identity, result) for result in built)

    def _built(self, result: TuneResult) -> TuneResult:
        with self.faults.contained(f"building {result.task.name}", _PYTORCH_INSTEAD):
            try:
                if result.source != "library" and result.kernel:
                    make_ready(result.kernel.lowered)
            except MachineError as error:
                warnings.warn(f"{result.task.name} stays with PyTorch: {error}", stacklevel=1)
                return _left_to_pytorch(result, str(error))
            return result
        return _left_to_pytorch(result, "building it failed")

    def _kernels(self, graph: Compiled) -> dict[Site, Kernel]:
        parts = (
            part for site in graph.extraction.sites for part in (site.remainders if self._is_split(site) else [site])
        )
        return {part: kernel for part in parts if (kernel := self._kernel(part))}

    def _kernel(self, site: Site) -> Kernel | None:
        result = self._results[site.task.identity]
        return None if result.source == "library" else result.kernel

    def note_fallback(self, op: str, reason: str, count: int = 1) -> None:
        self.report.fallbacks[op, reason] = max(count, self.report.fallbacks.get((op, reason), 0))

    @collector_paused()
    def _substitute(self, graph: Compiled) -> None:
        extraction, calls, kernels = graph.extraction, max(1, graph.calls), self._kernels(graph)
        left = Counter((fallback.op, fallback.reason) for fallback in extraction.fallbacks)
        for site in extraction.sites:
            if error := self._results[site.task.identity].error:
                left.update((str(node.target), f"no generated kernel works: {error}") for node in site.nodes)
        replays = self.options.cuda_graphs and graph.setting.is_inference and not graph.setting.target.is_on_host
        if replays and (obstacle := replay_obstacle(extraction.module.graph)):
            warnings.warn(f"a graph runs without a CUDA graph, as {obstacle}", stacklevel=1)
        graph.run, used = _as_traced(graph.traced), {}
        with self.faults.contained("putting kernels into a graph", "it stays with PyTorch"):
            graph.run = substitute(extraction, kernels, Symbols(extraction.module.graph), replays and not obstacle)
            used = kernels
        for (op, reason), count in left.items():
            self.note_fallback(op, reason, count * calls)
        parts: Sequence[Any] = (*extraction.sites, *extraction.fallbacks)
        self.report.total_flops += calls * sum(part.flops for part in parts)
        graph.generated_flops = calls * sum(site.flops for site in used)
        self.report.generated_flops += graph.generated_flops


def _as_traced(module: GraphModule) -> Callable[[list[Any]], Any]:
    return lambda args: module.forward(*args)


def _left_to_pytorch(result: TuneResult, error: str) -> TuneResult:
    return replace(result, source="library", schedule=None, generated_us=None, error=error)
