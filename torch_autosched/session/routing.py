"""Which compiled graph serves a call: one for its very sizes, or one for a range of them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from math import prod
from typing import NamedTuple

from torch.fx import GraphModule

from torch_autosched.graph.partition.extraction import Site, Weights
from torch_autosched.graph.passes.fixed_sizes import with_fixed_sizes
from torch_autosched.graph.sizes import Sizes, Symbols, Values
from torch_autosched.lowering.collector import collector_paused
from torch_autosched.search.task import Task, deduplicate
from torch_autosched.session.graphs import Compiled, Extractor
from torch_autosched.session.kernels import Kernels


class GraphKey(NamedTuple):
    graph: Hashable
    sizes: Hashable  # of one call, or a range of them
    settings: Hashable  # that Dynamo does not guard


class Router:
    """Unless it `uses_ranges`, each call's sizes get a graph of their own."""

    def __init__(self, extractor: Extractor, kernels: Kernels, uses_ranges: bool) -> None:
        self._extractor, self._kernels, self._uses_ranges = extractor, kernels, uses_ranges
        self.graphs: dict[GraphKey, Compiled] = {}
        self.routes: dict[GraphKey, Compiled] = {}  # by the sizes of a call
        self.pending: list[Compiled] = []  # their kernels have not been chosen yet

    @collector_paused()
    def add(
        self, call: GraphKey, module: GraphModule, symbols: Symbols, sizes: Sizes, weights: Weights, is_inference: bool
    ) -> None:
        """Give a graph's calls with these sizes a route."""
        compiled_for = partial(self._extractor.compiled, weights=weights, is_inference=is_inference)
        key, compiled, values = call._replace(sizes=("range", sizes.key)), None, sizes.values
        if not self._uses_ranges:
            key, compiled = call, compiled_for(module, Sizes(values, fixed=values))
        elif self._may_have_been_tuned(symbols, values) and (fixed := with_fixed_sizes(module, values)):
            # After one call with other sizes, Dynamo sends all calls to a dynamic graph, also those with tuned sizes.
            exact, compiled = compiled_for(fixed, Sizes()), self.graphs.get(key) or compiled_for(module, sizes)
            if self._kernels.tuned_share(exact.extraction) > self._kernels.tuned_share(compiled.extraction):
                key, compiled = call, exact
        if key not in self.graphs:
            self.graphs[key] = compiled or compiled_for(module, sizes)
            self.pending.append(self.graphs[key])
        self.routes[call] = self.graphs[key]

    def _may_have_been_tuned(self, symbols: Symbols, values: Values) -> bool:
        """A quick test, since tracing the graph again at these sizes is slow."""
        return bool(values) and not self._tuned_element_counts.isdisjoint(symbols.element_counts(values))

    @cached_property
    def _tuned_element_counts(self) -> set[int]:
        """Of the results of the tasks with fixed sizes that were there before the first dynamic graph."""
        programs = (task.program for task in self._kernels.known_tasks())
        return {prod(buffer.shape) for program in programs if not program.sizes for buffer in program.outputs}

    def pending_sites(self) -> Iterator[tuple[Site, int]]:
        """Each with how often it ran while the model was captured."""
        return ((site, max(1, graph.calls)) for graph in self.pending for site in graph.extraction.sites)

    def pending_tasks(self) -> list[Task]:
        return deduplicate(replace(site.task, count=calls) for site, calls in self.pending_sites())

    def forget_pending(self) -> None:
        self.graphs = {key: graph for key, graph in self.graphs.items() if graph not in self.pending}
        self.routes = {key: graph for key, graph in self.routes.items() if graph not in self.pending}
