"""What is done to a forward and a backward pass while they are one graph, before a minimum cut parts them."""

from __future__ import annotations

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from torch_autosched.graph.constants import constant_nodes
from torch_autosched.graph.nodes import is_convolution, is_pointwise, tensors_of, value_of
from torch_autosched.graph.passes.channels_last import train_channels_last
from torch_autosched.graph.seeds import merge_seeds
from torch_autosched.graph.sizes import expression
from torch_autosched.own_operators.random_numbers import uniform

aten = torch.ops.aten


def prepared_for_the_cut(joint: GraphModule) -> GraphModule:
    merge_seeds(joint)
    # Autograd detaches each result that it saves, and the cut would repeat nothing across an operator unknown to it.
    for node in joint.graph.find_nodes(op="call_function", target=aten.detach.default):
        node.replace_all_uses_with(_alias_in_the_place_of(node))
        joint.graph.erase_node(node)
    for node in joint.graph.find_nodes(op="call_function", target=uniform):
        _draw_again(node)
    for node in constant_nodes(joint.graph):  # saved, it would be a result that each forward call must make anew
        _work_out_again(node)
    for node in joint.graph.find_nodes(op="call_function", target=aten.relu.default):
        for step in _steps_between_convolutions(node):
            _work_out_again(step)
    joint.recompile()
    return train_channels_last(joint)


def gradient_types(backward: Graph) -> dict[int, torch.dtype]:
    """Those that the results' gradients were traced with, by position.

    They are found before any decomposition, and so are too wide where one corrects the type of a fake version.
    """
    inputs = enumerate(backward.find_nodes(op="placeholder"))
    return {n: tensor.dtype for n, node in inputs if node.name.startswith("tangents_") for tensor in tensors_of(node)}


def _alias_in_the_place_of(node: Node) -> Node:
    with node.graph.inserting_before(node):
        alias = node.graph.call_function(aten.alias.default, node.args)
    alias.meta = node.meta
    return alias


def _draw_again(node: Node) -> None:
    """The backward pass works a mask out from its seed, which costs less than storing it."""
    _work_out_again(node)
    for user in node.users if value_of(node).is_floating_point() else ():
        if user.target in (aten.permute.default, aten.ge.Scalar):
            _draw_again(user)


def _steps_between_convolutions(relu: Node) -> set[Node]:
    """Those of a norm and its ReLU, if the ReLU's result need not be saved beside the norm's input.

    Doing them again takes a pass over memory. On a GPU it would take a launch too.
    """
    shape, readers = value_of(relu).shape, [user for user in relu.users if user.target is not aten.alias.default]
    if not value_of(relu).is_cpu or not readers or not all(map(is_convolution, readers)):
        return set()
    steps, sources, waiting = set[Node](), set[Node](), [relu]
    while waiting:
        node = waiting.pop()
        (steps if is_pointwise(node) else sources).add(node)
        is_whole = (source for source in node.all_input_nodes if _has_shape(source, shape))
        waiting += [source for source in is_whole if node in steps and source not in steps]
    if len(steps) == 1 or len(sources) != 1 or not is_convolution(*sources):
        return set()
    return steps


def _has_shape(node: Node, shape: torch.Size) -> bool:
    return any(list(map(expression, tensor.shape)) == list(map(expression, shape)) for tensor in tensors_of(node))


def _work_out_again(node: Node) -> None:
    if "recompute" not in node.meta:  # or checkpointing has decided
        node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": -1}
