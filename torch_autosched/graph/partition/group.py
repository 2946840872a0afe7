"""A set of fx nodes that become one task."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch.fx import Node, map_arg

from torch_autosched.graph.nodes import IS_EXCLUDED, is_item, operator_name, tensors_of, value_of
from torch_autosched.graph.partition.task_algebra import only_needed, products_last, scaling_last, within_halves
from torch_autosched.graph.size_formulas import formula
from torch_autosched.graph.sizes import Parameters, Sizes, expression
from torch_autosched.graph.writes import is_write
from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.contraction import is_product
from torch_autosched.lowering.ir.expr import Buffer, Expr
from torch_autosched.lowering.ir.index import Extent
from torch_autosched.lowering.ir.program import Compute, Program
from torch_autosched.lowering.ir.scan import Scan
from torch_autosched.lowering.ir.signature import Signature
from torch_autosched.lowering.ir.write import Write
from torch_autosched.lowering.names import Names
from torch_autosched.ops.definition import DEFINITIONS, OpBuilder, Operand
from torch_autosched.ops.elementwise import TAKING_FORMULAS
from torch_autosched.ops.rejection import rejection
from torch_autosched.torch_internals import OpOverload, schema_of, tree_map_only

EXCLUDED = "the option exclude says so"
_NAMED_OPERATORS = 4


class Group:
    """Defines `nodes`, in graph order. `base_of` gives the node that each view node is a view of."""

    def __init__(self, nodes: Sequence[Node], base_of: Mapping[Node, Node], sizes: Sizes) -> None:
        self.parameters = Parameters(sizes)
        self._sizes = sizes
        self.nodes: list[Node] = []
        self.products: list[Node] = []
        self.computes: list[Compute] = []
        self.results: dict[Node, Buffer] = {}
        self.inputs: dict[Node, Buffer] = {}  # every node that stands for an input, some for the same one
        self.writes: list[Write] = []
        self.scans: list[Scan] = []
        self.in_memory: set[Buffer] = set()
        self._base_of = base_of
        self._names = Names()
        self._trusted_positions: dict[str, int] = {}
        self._views: dict[tuple[Any, ...], Buffer] = {}
        for node in nodes:
            self.add(node)

    def add(self, node: Node) -> None:
        assert isinstance(node.target, OpOverload)
        parameters = [argument.name for argument in schema_of(node.target).arguments]
        args = [self._argument(name, value) for name, value in zip(parameters, node.args)]
        kwargs = {name: self._argument(name, value) for name, value in node.kwargs.items()}
        layouts = [cache(partial(self.parameters.buffer, "result", tensor)) for tensor in tensors_of(node)]
        op = OpBuilder(_identifier(operator_name(node)), layouts, tensors_of(node)[0].device, self._names)
        if not isinstance(value_of(node), torch.Tensor):
            read = {user.args[1] for user in node.users if is_item(user) and user.users}
            op.unread_results = set(range(len(value_of(node)))) - read
        DEFINITIONS[node.target](op, *args, **kwargs)

        if isinstance(value_of(node), torch.Tensor):
            self.results[node] = op.results[0]
        else:
            defined = dict(zip((n for n, value in enumerate(value_of(node)) if value is not None), op.results))
            for item in (user for user in node.users if is_item(user) and user.users):
                if item.args[1] not in defined:
                    raise DefinitionError(f"its result {item.args[1]} has no definition")
                self.results[item] = defined[item.args[1]]  # type: ignore[index]
        self.nodes.append(node)
        if any(map(is_product, op.computes)):
            self.products.append(node)
        self._trusted_positions |= op.trusted_positions
        self.computes += op.computes
        self.writes += op.writes
        self.scans += op.scans
        self.in_memory |= op.in_memory

    def _argument(self, name: str, value: Any) -> Any:
        return tree_map_only(Node, lambda node: self._operand("input" if name == "self" else name, node), value)

    def _operand(self, name: str, node: Node) -> Operand | Extent | Expr:
        tensor, base = value_of(node), self._base_of.get(node, node)
        if not isinstance(tensor, torch.Tensor):
            is_extent = self._sizes.is_extent(tensor)
            return self.parameters.extent(tensor) if is_extent else formula(tensor.node.expr, self.parameters)
        offset = self._sizes.largest(tensor.storage_offset() - value_of(base).storage_offset())
        layout = self.parameters.buffer("view", tensor)
        if base in self.results:
            return Operand(self.results[base], layout.extents, None if node is base else (layout.strides, offset))
        if (base, layout, offset) not in self._views:
            self._views[base, layout, offset] = replace(layout, name=self._names.fresh(_identifier(name)))
        self.inputs[node] = self._views[base, layout, offset]
        return Operand(self.inputs[node], layout.extents)

    def program(self, outputs: Sequence[Node], precision: str, frozen: Collection[Node] = ()) -> Program:
        stored = tuple(dict.fromkeys([*(self.results[node] for node in outputs), *(w.source for w in self.writes)]))
        live = within_halves(only_needed(list(scaling_last(self.computes, self._names.copy())), stored))
        heaviest = max(live, key=lambda compute: compute.points)
        sizes = "x".join(str(axis.extent) for axis in heaviest.all_axes if axis.extent > 1) or "1"
        name = "_".join([*self._operator_names()[:_NAMED_OPERATORS], sizes])
        inputs = tuple(self._views.values())
        fixed = frozenset(buffer.name for (base, _, _), buffer in self._views.items() if base in frozen)
        computes = tuple(products_last(live))
        writes, scans = tuple(self.writes), tuple(self.scans)
        return Program(name, inputs, computes, stored, precision, self._trusted_positions, fixed, writes, scans)

    def _operator_names(self) -> list[str]:
        """The many steps of a norm before a product would crowd that out."""
        first = next((compute for compute in self.computes if compute.reducer), None)
        has_norm = bool(self.products and first and not is_product(first))
        nodes = self.nodes[self.nodes.index(self.products[0]) :] if has_norm else self.nodes
        return ["normed"] * has_norm + list(dict.fromkeys(_identifier(operator_name(node)) for node in nodes))

    def signature(self) -> tuple[Signature, list[Node]]:
        """How the inputs are views of other nodes, and those nodes."""
        bases = list(dict.fromkeys(base for base, _, _ in self._views))
        arguments = (
            self.parameters.buffer(f"argument_{n}", value_of(b), keep_strides=True) for n, b in enumerate(bases)
        )
        return Signature(tuple(arguments), tuple((bases.index(base), offset) for base, _, offset in self._views)), bases


def _identifier(name: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_]", "_", name).lstrip("_")
    return name if name[:1].isalpha() else f"op{name}"


def unsupported_reason(node: Node, device: torch.device, sizes: Sizes) -> str | None:
    """Why the node cannot be defined, as far as its types and shapes tell."""
    if node.target not in DEFINITIONS:
        return "no definition"
    if node.meta.get(IS_EXCLUDED):
        return EXCLUDED
    numbers = (value for value in map(value_of, node.all_input_nodes) if not isinstance(value, torch.Tensor))
    takes_formulas = node.target in TAKING_FORMULAS and not any(isinstance(arg, Node) for arg in node.kwargs.values())
    if not all(sizes.is_extent(number) or (takes_formulas and sizes.is_formula(number)) for number in numbers):
        return "an argument is known only at run time"
    # Operators return empty tensors in the place of results that nobody asked for.
    used = [node] if isinstance(value_of(node), torch.Tensor) else [user for user in node.users if user.users]
    results = [tensor for result in used for tensor in tensors_of(result)]
    for tensor in (*results, *(tensor for argument in node.all_input_nodes for tensor in tensors_of(argument))):
        if not sizes.knows(tensor):
            return "a tensor is sparse, or has a size that depends on data"
        if tensor.device != device:
            return f"a tensor is on {tensor.device}, and the target runs on {device}"
        if sizes.numel(tensor) < 1:
            return "a tensor is empty"
    for tensor in [] if is_write(node) else results:
        if (
            Parameters(sizes).buffer("result", tensor).span != sizes.numel(tensor)
            or expression(tensor.storage_offset()) != 0
        ):
            return "its result is not dense"
    if objection := objection_to(node):
        return f"PyTorch rejects the call: {objection}"
    return None


def objection_to(node: Node) -> str | None:
    """What PyTorch's own kernel says against the call."""
    if "objection" not in node.meta:
        node.meta["objection"] = rejection(node.target, *map_arg((node.args, node.kwargs), value_of))
    return node.meta["objection"]
