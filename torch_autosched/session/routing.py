"""Which compiled graph serves a call: one for its very sizes, or one for a range of them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cached_property
from math import prod

from torch_autosched.exports.file import Range
from torch_autosched.graph.partition.site import Site
from torch_autosched.graph.passes.fixed_sizes import with_fixed_sizes
from torch_autosched.graph.sizes import Sizes, Symbols, Values, top_of_range
from torch_autosched.lowering.collector import collector_paused
from torch_autosched.lowering.ir.target import Target
from torch_autosched.search.task import Task, deduplicate
from torch_autosched.session.graphs import Compiled, Extractor
from torch_autosched.session.kernels import Kernels
from torch_autosched.session.sources import GraphKey, Source


class Router:
    """Unless it `uses_ranges`, each call's sizes get a graph of their own."""

    def __init__(self, extractor: Extractor, kernels: Kernels, uses_ranges: bool) -> None:
        self._extractor, self._kernels, self._uses_ranges = extractor, kernels, uses_ranges
        self.sources: dict[Hashable, Source] = {}  # by the `graph` of a key
        self.graphs: dict[GraphKey, Compiled] = {}
        self.routes: dict[GraphKey, Compiled] = {}  # by the sizes of a call
        self.pending: list[Compiled] = []  # their kernels have not been chosen yet

    @collector_paused()
    def add(self, call: GraphKey, source: Source) -> None:
        """Give a graph's calls with these sizes a route."""
        values = source.values(call)
        if not self._uses_ranges:
            self.routes[call] = self._kept(call, self._compiled(source, Sizes(values, fixed=values)))
            return
        key, compiled = self._range_for(call, source)
        if self._may_have_been_tuned(source.symbols, values) and (fixed := with_fixed_sizes(source.module, values)):
            # After one call with other sizes, Dynamo sends all calls to a dynamic graph, also those with tuned sizes.
            exact = self._extractor.compiled(fixed, Sizes(), source.weights, source.is_inference)
            if self._kernels.tuned_share(exact.extraction) > self._kernels.tuned_share(compiled.extraction):
                key, compiled = call, exact
        self.routes[call] = self._kept(key, compiled)

    @collector_paused()
    def add_range(self, call: GraphKey, source: Source, sizes: Sizes) -> Compiled:
        key = _range_key(call, sizes)
        return self.graphs.get(key) or self._kept(key, self._compiled(source, sizes))

    def target_of(self, source: Source) -> Target:
        return self._extractor.target_of(source.module)

    def ranges_of(self, call: GraphKey, source: Source) -> list[Compiled]:
        """Those of the call's graph, smallest first."""
        graphs = list(self.graphs.items())  # at once, as another thread may be adding one
        own = (graph for key, graph in graphs if graph.traced is source.module and key.settings == call.settings)
        return sorted(own, key=lambda graph: graph.sizes.volume)

    def covering(self, call: GraphKey, source: Source) -> list[Compiled]:
        """The ranges that the call lies in, smallest first."""
        to_fix = source.symbols_to_fix(values := source.values(call))
        return [graph for graph in self.ranges_of(call, source) if graph.sizes.covers(values, to_fix)]

    def route_within_a_range(self, call: GraphKey, source: Source) -> Compiled | None:
        """It builds nothing, and so needs no lock."""
        found = next((graph for graph in self.covering(call, source) if graph not in self.pending), None)
        return found and self.routes.setdefault(call, found)

    def tops_around(self, call: GraphKey, source: Source) -> Values:
        """Of a range that holds the call and all the graph's ranges so far."""
        known = [graph.sizes.tops for graph in self.ranges_of(call, source)]
        tops = {symbol: max((tops[symbol] for tops in known), default=0) for symbol in source.symbols.all}
        return {s: tops[s] if value <= tops[s] else top_of_range(value) for s, value in source.values(call).items()}

    def exported_ranges(self, source: Source, values: Values) -> list[Sizes]:
        """Those that the served file has kernels for, smallest first. Their examples are as near `values` as can be."""
        stored = self._kernels.server.export.ranges if self._kernels.server and values else ()
        own = (source.sizes_of(one, values) for one in sorted(stored) if source.has(one))
        return sorted(own, key=lambda sizes: sizes.volume)

    def drop(self, graph: Compiled) -> None:
        self.graphs = {key: other for key, other in self.graphs.items() if other is not graph}
        self.routes = {key: other for key, other in self.routes.items() if other is not graph}
        self.pending = [other for other in self.pending if other is not graph]

    def _range_for(self, call: GraphKey, source: Source) -> tuple[GraphKey, Compiled]:
        """A larger range serves a smaller one, unless a served file has more for that."""
        to_fix = source.symbols_to_fix(values := source.values(call))
        exported = [sizes for sizes in self.exported_ranges(source, values) if sizes.covers(values, to_fix)]
        sizes = exported[0] if exported else source.sizes(values)
        if own := self.graphs.get(key := _range_key(call, sizes)):
            return key, own
        larger = None if exported else next(iter(self.covering(call, source)), None)
        if larger is None:
            return key, self._compiled(source, sizes)
        if self._kernels.server:  # an older file does not list its ranges
            own = self._compiled(source, sizes)
            if self._kernels.tuned_share(own.extraction) >= self._kernels.tuned_share(larger.extraction) > 0:
                return key, own
        return _range_key(call, larger.sizes), larger

    def _compiled(self, source: Source, sizes: Sizes) -> Compiled:
        return self._extractor.compiled(source.module, sizes, source.weights, source.is_inference)

    def _kept(self, key: GraphKey, compiled: Compiled) -> Compiled:
        if key not in self.graphs:
            self.pending.append(compiled)
            self.graphs[key] = compiled
        return self.graphs[key]

    def _may_have_been_tuned(self, symbols: Symbols, values: Values) -> bool:
        """A quick test, since tracing the graph again at these sizes is slow."""
        return bool(values) and not self._tuned_element_counts.isdisjoint(symbols.element_counts(values))

    @cached_property
    def _tuned_element_counts(self) -> set[int]:
        """Of the results of the tasks with fixed sizes that were there before the first dynamic graph."""
        programs = (task.program for task in self._kernels.known_tasks())
        return {prod(buffer.shape) for program in programs if not program.sizes for buffer in program.outputs}

    def pending_sites(self, to_search: bool = False) -> Iterator[tuple[Site, int]]:
        """Each with how often it ran while the model was captured."""
        graphs = (graph for graph in self.pending if graph.is_searched or not to_search)
        return ((site, max(1, graph.calls)) for graph in graphs for site in graph.extraction.sites)

    def pending_tasks(self, to_search: bool = False) -> list[Task]:
        return deduplicate(replace(site.task, count=calls) for site, calls in self.pending_sites(to_search))

    def pending_ranges(self) -> set[Range]:
        """Without those whose kernels a served file lacks."""

        def is_chosen(graph: Compiled) -> bool:
            sites = self._kernels.sites_in_report(graph.extraction)
            return not any(self._kernels.results[site.task.identity].miss for site in sites)

        ranged = {key: graph for key, graph in self.graphs.items() if graph in self.pending and graph.sizes.values}
        return {self.sources[key.graph].range_of(graph.sizes) for key, graph in ranged.items() if is_chosen(graph)}

    def forget_pending(self) -> None:
        for graph in self.pending:
            self.drop(graph)


def _range_key(call: GraphKey, sizes: Sizes) -> GraphKey:
    return call._replace(sizes=("range", sizes.key))
