"""A dynamic graph at one call's sizes, as though it had been traced with those."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torch_autosched.graph.nodes import value_of
from torch_autosched.graph.sizes import Sizes, Values
from torch_autosched.torch_internals import FakeTensorMode, without_autocast


def with_fixed_sizes(module: GraphModule, values: Values) -> GraphModule | None:
    """It has the same inputs and results. None if a size or a number depends on data."""
    graph, copies, sizes = Graph(), dict[Node, Any](), Sizes(values, fixed=values)
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(allow_dynamic_output_shape_ops=False))
    try:
        with mode, torch.no_grad(), without_autocast():
            for node in module.graph.nodes:
                copy, value = graph.node_copy(node, copies.__getitem__), value_of(node)
                if isinstance(value, torch.SymInt):
                    value = sizes.largest(value)
                elif node.op == "call_function":
                    assert callable(node.target)
                    value = node.target(*map_arg(copy.args, value_of), **map_arg(copy.kwargs, value_of))
                elif isinstance(value, torch.Tensor):
                    value = _fixed(value, sizes)
                copy.meta["val"], copies[node] = value, value if isinstance(value, int | float) else copy
    except Exception:  # the kernels for the range serve all the same
        return None
    graph.eliminate_dead_code()
    return GraphModule(module, graph)


def _fixed(tensor: torch.Tensor, sizes: Sizes) -> torch.Tensor:
    shape, strides = ([sizes.largest(n) for n in numbers] for numbers in (tensor.shape, tensor.stride()))
    elements = sizes.largest(tensor.untyped_storage().nbytes()) // tensor.itemsize
    memory = torch.empty(elements, dtype=tensor.dtype, device=tensor.device)
    return memory.as_strided(shape, strides, sizes.largest(tensor.storage_offset()))
