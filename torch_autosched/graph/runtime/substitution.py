"""Rebuild a graph with generated kernels in the place of the operators that they compute."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from torch_autosched.graph.constants import constant_value, counting_nodes
from torch_autosched.graph.nodes import first_argument, is_item, is_mutation, storages, value_of
from torch_autosched.graph.partition.extraction import Extraction
from torch_autosched.graph.partition.site import Site
from torch_autosched.graph.runtime.frozen_values import FrozenValues, Recipe, Weight
from torch_autosched.graph.runtime.probes import Pair, Probes, as_function
from torch_autosched.graph.runtime.promised_layouts import promised_strides
from torch_autosched.graph.sizes import Symbols, evaluator
from torch_autosched.graph.writes import is_write
from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.index import Size
from torch_autosched.lowering.ir.signature import Signature
from torch_autosched.lowering.runtime.kernel import Kernel
from torch_autosched.lowering.runtime.launcher import Call, Launcher, torch_dtype
from torch_autosched.lowering.runtime.preconditions import check_divisor, laid_out_like, stored_exactly_as
from torch_autosched.torch_internals import is_profiling, nested_attribute, without_autocast

Forward = Callable[..., Any]  # of the run-time sizes, the frozen values and the list of inputs
_LONGEST_RUN = 256
_MOST_HELD_BYTES = 64 << 20  # a run holds on to all its arguments until it ends, such as a backward's activations


def substitute(
    extraction: Extraction,
    kernels: Mapping[Site, Kernel],
    symbols: Symbols,
    wrapped: Callable[[Forward], Forward] | None = None,
    probes: Probes | None = None,
) -> Substituted:
    """Sites with no kernel keep their operators."""
    builder = _GraphBuilder(extraction, kernels, probes or Probes())
    replaced = {node: site for site in kernels for node in site.nodes}
    for node in extraction.module.graph.nodes:
        if node.op == "placeholder" or node in extraction.constants or node in extraction.frozen:
            continue
        if site := replaced.get(node):
            if node is site.nodes[-1]:
                builder.add_site(site)
        elif node not in extraction.base_of and not (is_item(node) and first_argument(node) in replaced):
            builder.add_node(node)
    return Substituted(extraction.module, builder, symbols, wrapped)


def is_compact(site: Site, kernel: Kernel) -> bool:
    """Whether the kernel takes some frozen weight in a narrower type than the graph has."""
    return any(taken.dtype is not traced.dtype for taken, traced in zip(kernel.inputs, site.task.program.inputs))


class Substituted:
    """A function of the list of the graph's inputs, which it empties.

    Its `graph` takes what is `held`, the run-time sizes, the `frozen` values and that list. `limits` has the expression
    of each of those sizes, and the most that it may be.
    """

    def __init__(
        self,
        original: GraphModule,
        builder: _GraphBuilder,
        symbols: Symbols,
        wrapped: Callable[[Forward], Forward] | None,
    ) -> None:
        self.graph, self.held, self.limits, self.frozen = builder.graph, builder.held, builder.limits, builder.frozen
        self._original, self._symbols = original, symbols
        self._evaluate = evaluator(symbols.all, list(self.limits))
        forward = partial(GraphModule(torch.nn.Module(), self.graph).forward, self.held)
        self._forward = wrapped(forward) if wrapped else forward

    def __call__(self, args: list[Any]) -> Any:
        limits = self.limits
        sizes = self._evaluate(*self._symbols.read(args).values()) if limits else ()
        if limits and not all(0 < size <= limit for size, limit in zip(sizes, limits.values())):
            return self._original.forward(*args)  # a tensor is empty, or shrinks as a symbol grows
        return self._forward(sizes, self.frozen(args) if self.frozen.recipes else (), args)


class _GraphBuilder:
    """Kernels wait until PyTorch needs a result of theirs, and then go as one run, with one launcher."""

    def __init__(self, extraction: Extraction, kernels: Mapping[Site, Kernel], probes: Probes) -> None:
        self.graph = Graph()
        self.held: list[Any] = []  # launchers and constants, which the graph takes as its first argument
        self.limits: dict[Any, int] = {}  # of each run-time size, in the order of the graph's second argument
        self._held, self._sizes = self.graph.placeholder("held"), self.graph.placeholder("run_time_sizes")
        self.frozen, self._frozen_values = FrozenValues(), self.graph.placeholder("frozen_values")
        self._recipes: dict[Node, Recipe | Weight] = {}
        self._extraction = extraction
        self._kernels, self._watch, self._around_runs = kernels, probes.watch, probes.around_runs
        self._generated = {node for site in kernels for node in (*site.outputs, *site.stored_over)}
        self._input_positions = {node: n for n, node in enumerate(extraction.module.graph.find_nodes(op="placeholder"))}
        inputs = self.graph.placeholder("inputs")
        self._copies = {
            node: self.graph.call_function(getitem, (inputs, n)) for node, n in self._input_positions.items()
        }
        self.graph.call_method("clear", (inputs,))
        self._waiting_bytes = 0
        self._waiting: list[Site] = []
        self._unwritten: set[Node] = set()
        self._being_written: set[int] = set()  # the storages of the inputs that waiting kernels change
        self._constants: dict[Node, Any] = {}
        self._counts = counting_nodes(extraction.module.graph)

    def add_site(self, site: Site) -> None:
        self.limits |= {found: size.hi for size, found in site.sizes.items()}
        for node in site.divisors:
            self._wait_for([node])
            self.graph.call_function(check_divisor, (self._copy(node),))
        self._waiting.append(site)
        self._being_written |= storages(first_argument(node) for node in site.nodes if is_write(node))
        self._unwritten.update(site.outputs, site.stored_over)
        read = zip(site.arguments, site.task.signature.arguments)
        cold = {site.task.signature.views[position][0] for position in site.task.weights}
        held = [buffer for n, (node, buffer) in enumerate(read) if n not in cold and node not in self._unwritten]
        self._waiting_bytes += sum(buffer.span * buffer.dtype.bytes for buffer in held)
        if self._watch or len(self._waiting) == _LONGEST_RUN or self._waiting_bytes > _MOST_HELD_BYTES:
            self._launch_waiting()

    def add_node(self, node: Node) -> None:
        if node in self._counts:  # made on demand, if PyTorch reads it
            return
        if self._waiting and (is_mutation(node) or node.op == "output"):
            self._launch_waiting()
        self._wait_for(node.all_input_nodes)
        if node.op == "get_attr":
            self._copies[node] = self._hold(nested_attribute(self._extraction.module, str(node.target)))
        else:
            self._copy(node)

    def _wait_for(self, nodes: Collection[Node]) -> None:
        reads_a_write = self._being_written and self._being_written & storages(nodes)
        if reads_a_write or any(self._extraction.base_of.get(node, node) in self._unwritten for node in nodes):
            self._launch_waiting()

    def _copy(self, node: Node) -> Node:
        """Views are copied only on demand, since kernels read through them."""
        if node not in self._copies and node in self._extraction.constants:
            # If PyTorch rejects it, each call is to raise as it does in eager.
            with suppress(RuntimeError, IndexError), torch.inference_mode(False), without_autocast():
                self._copies[node] = self._hold(constant_value(node, self._constants))
        if node not in self._copies and node in self._extraction.frozen:
            self._copies[node] = self._once(self._recipe(node))
        elif node not in self._copies:
            self._copies[node] = self.graph.node_copy(node, self._copy)
            if strides := promised_strides(node):
                self._copies[node] = self.graph.call_function(laid_out_like, (self._copies[node], strides))
        return self._copies[node]

    def _recipe(self, node: Node | Recipe) -> Any:
        if isinstance(node, Recipe):
            return node
        if node.op == "placeholder" and node not in self._recipes:
            self.frozen.positions.append(self._input_positions[node])
            self._recipes[node] = Weight(self.frozen.positions[-1])
        elif node not in self._recipes:
            assert callable(node.target)
            self._recipes[node] = Recipe(node.target, node.target, *map_arg((node.args, node.kwargs), self._recipe))
        return self._recipes[node]

    def _once(self, recipe: Recipe) -> Node:
        self.frozen.recipes.append(recipe)
        return self.graph.call_function(getitem, (self._frozen_values, len(self.frozen.recipes) - 1))

    def _size_positions(self, site: Site) -> dict[Size, int]:
        return {size: list(self.limits).index(found) for size, found in site.sizes.items()}

    def _inputs(self, site: Site) -> list[tuple[Node | Recipe, Buffer, int]]:
        """Each input of the site's kernel: the tensor that holds it, that tensor's layout, and an offset."""
        lowered, signature = self._kernels[site].lowered, site.task.signature
        if is_compact(site, self._kernels[site]):
            signature = signature.with_the_types_of(self._kernels[site].inputs)
        sources = list(map(self._as_stored, site.arguments, site.task.signature.arguments, signature.arguments))
        inputs: list[Any] = [(sources[n], signature.arguments[n], start) for n, start in signature.views]
        if early := lowered.preparation:
            nodes, layouts, starts = zip(*early.select(inputs))
            views = Signature(layouts, tuple(enumerate(starts)))
            launcher = Launcher.of_kernel(replace(early, positions=tuple(range(len(nodes)))), views)
            prepared = Recipe((early.source, views, early.outputs), launcher, tuple(map(self._recipe, nodes)))
            inputs += [(Recipe(getitem, getitem, (prepared, n)), buffer, 0) for n, buffer in enumerate(early.outputs)]
        return lowered.select(inputs)

    def _as_stored(self, node: Node, traced: Buffer, taken: Buffer) -> Node | Recipe:
        if taken.dtype is traced.dtype:
            return node
        return Recipe(stored_exactly_as, stored_exactly_as, (self._recipe(node), torch_dtype(taken.dtype)))

    def _hold(self, value: object) -> Node:
        self.held.append(value)
        return self.graph.call_function(getitem, (self._held, len(self.held) - 1))

    def _comes_from_pytorch(self, source: Node | Recipe) -> bool:
        """Whether nothing but an operator's fake version vouches for its shape and type."""
        if not isinstance(source, Node):
            return False
        if source.op == "placeholder":  # Dynamo guards a forward graph's inputs, but not what that one saves
            return self._extraction.weights.is_backward
        return source not in self._generated and source not in self._counts

    def _is_frozen(self, source: Node | Recipe) -> bool:
        return isinstance(source, Recipe) or source in self._extraction.frozen

    def _argument(self, source: Node | Recipe, buffer: Buffer) -> Node:
        if isinstance(source, Recipe):
            return self._once(source)
        if source in self._counts:
            with torch.inference_mode(False):
                return self._hold(torch.arange(buffer.span, device=value_of(source).device))
        return self._copy(source)

    def _launch_waiting(self) -> None:
        sites, produced, self._waiting, self._unwritten = self._waiting, self._unwritten, [], set()
        self._waiting_bytes, self._being_written = 0, set()
        members = {node for site in sites for node in site.nodes}
        where, inputs = (
            {site: self._size_positions(site) for site in sites},
            {site: self._inputs(site) for site in sites},
        )
        read = ((site, source, buffer) for site in sites for source, buffer, _ in inputs[site])
        arguments = {source: (buffer, where[site]) for site, source, buffer in read if source not in produced}

        values, count, calls = {source: number for number, source in enumerate(arguments)}, len(arguments), []
        for site in sites:
            kernel = self._kernels[site]
            operands = [(values[source], start) for source, _, start in inputs[site]]
            calls.append(Call(kernel.lowered, operands, where[site], site.task.name))
            values |= {node: count + position for node, position in site.outputs.items()}
            values |= {node: values[spent] for node, spent in site.stored_over.items()}
            count += len(kernel.lowered.outputs)
        needed = [node for node in values if node in produced and self._extraction.is_read_outside(node, members)]
        results = [node for node in needed if values[node] >= len(arguments)]

        layouts = {values[node]: layout for site in sites for node, layout in site.layouts.items()}
        unguarded = [n for n, source in enumerate(arguments) if self._comes_from_pytorch(source)]
        returned_values = [values[node] for node in results]
        steady = {n for n, source in enumerate(arguments) if self._is_frozen(source)}
        launcher = Launcher(
            list(arguments.values()), calls, returned_values, layouts, unguarded, is_profiling, steady=steady
        )
        tensors = [self._argument(source, buffer) for source, (buffer, _) in arguments.items()]
        if self._watch:
            self._add_watch(sites[0], launcher, tensors, results)
        run = self._hold(self._around_runs(launcher))
        returned = self.graph.call_method("__call__", (run, *tensors), {"sizes": self._sizes})
        for position, node in enumerate(results):
            self._copies[node] = self.graph.call_function(getitem, (returned, position))
        self._copies |= {node: tensors[values[node]] for node in needed if node not in results}

    def _add_watch(self, site: Site, launcher: Launcher, tensors: list[Node], results: list[Node]) -> None:
        operators, operands = as_function(site, results)
        destinations = storages(first_argument(node) for node in site.nodes if is_write(node))
        pair = Pair(
            site, launcher, operators, [n for n, node in enumerate(operands) if destinations & storages([node])]
        )
        arguments = self._hold(pair), tensors, list(map(self._copy, operands)), self._sizes
        self.graph.call_method("__call__", (self._hold(self._watch), *arguments))
