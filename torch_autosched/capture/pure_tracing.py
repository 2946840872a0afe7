"""Trace a Dynamo graph that only computes new tensors, in half the time that AOTAutograd takes to give the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

from torch_autosched.capture.tracing import Tracing
from torch_autosched.graph.nodes import is_item, is_mutation, is_static, returns_a_view_of_an_input, tensors_of
from torch_autosched.own_operators import TRUSTED_NAMESPACES
from torch_autosched.torch_internals import (
    FakeTensor,
    enable_python_dispatcher,
    fake_mode_being_traced,
    is_autocast_on,
    is_marked_static,
    is_plain_operator,
    tree_leaves,
    version_of,
)


def traced_if_pure(module: GraphModule, example_inputs: Sequence[Any], tracing: Tracing) -> GraphModule | None:
    """Its ATen graph, or None if AOTAutograd is needed: for gradients, mutation, aliases, autocast or dynamic sizes."""
    if any(type(value) not in (torch.Tensor, torch.nn.Parameter) for value in example_inputs):
        return None
    if is_autocast_on() or not all(map(_looks_pure, module.graph.nodes)):
        return None
    fake_mode = fake_mode_being_traced()
    inputs = [fake_mode.from_tensor(tensor, static_shapes=True) for tensor in example_inputs]
    with fake_mode, enable_python_dispatcher(), preserve_node_meta():
        traced = make_fx(lambda *args: Interpreter(module).run(*args), tracing.decompositions())(*inputs)
    if not all(map(_is_pure, traced.graph.nodes)) or returns_a_view_of_an_input(traced.graph):
        return None
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return traced


def static_inputs(module: GraphModule) -> frozenset[int]:
    """The positions that Dynamo has marked as parameters and buffers."""
    inputs = module.graph.find_nodes(op="placeholder")
    return frozenset(n for n, node in enumerate(inputs) if is_marked_static(node))


def _looks_pure(node: Node) -> bool:
    """Of Dynamo's nodes. One that switches a mode has no tensors, and a mutated tensor has a later version."""
    if node.op == "output":
        return True
    is_operator = node.op == "call_function" and is_plain_operator(node.target)
    return (is_operator or node.op in ("placeholder", "call_method")) and all(
        type(value) is FakeTensor
        and is_static(value)
        and not (value.is_inference() or version_of(value))
        and not (value.requires_grad and torch.is_grad_enabled())
        for value in tree_leaves(node.meta.get("example_value"))
    )


def _is_pure(node: Node) -> bool:
    """Of ATen's nodes, which show what a composite operator or a decomposition hid."""
    if node.op != "call_function" or is_item(node):
        return True
    is_builtin = getattr(node.target, "namespace", None) in TRUSTED_NAMESPACES
    return is_builtin and not is_mutation(node) and bool(tensors_of(node))
