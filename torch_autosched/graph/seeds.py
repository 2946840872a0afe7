"""The seeds of the random numbers that kernels draw. They are all that is asked of PyTorch's generator."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule

from torch_autosched.graph.nodes import value_of
from torch_autosched.own_operators.random_numbers import SEED_LENGTH, SEED_RANGE

aten = torch.ops.aten


def is_seeds(node: Any) -> bool:
    if node.target is not aten.randint.low or node.args[:2] != SEED_RANGE:
        return False
    return list(node.args[2][1:]) == [SEED_LENGTH] and value_of(node).dtype is torch.int32


def _is_one_seed(node: Any) -> bool:
    return is_seeds(node) and node.args[2][0] == 1 and [user.target for user in node.users] == [aten.select.int]


def merge_seeds(module: GraphModule) -> None:
    """One call at the graph's start draws them all. Being outside any checkpointed part, it is never repeated."""
    graph, by_device = module.graph, dict[torch.device, list[Any]]()
    for node in graph.nodes:
        if _is_one_seed(node) and node.meta.get("partitioner_tag") != "is_backward":
            by_device.setdefault(value_of(node).device, []).append(node)
    for draws in by_device.values():
        if len(draws) == 1 and "recompute" not in draws[0].meta:
            continue
        shape = [len(draws), SEED_LENGTH]
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            merged = graph.call_function(aten.randint.low, (*SEED_RANGE, shape), draws[0].kwargs)
        merged.meta["val"] = value_of(draws[0]).new_empty(shape)
        for row, draw in enumerate(draws):
            (seed,) = draw.users  # it selects the only row
            seed.args, seed.meta["val"] = (merged, 0, row), value_of(merged)[row]
            graph.erase_node(draw)
    if by_device:
        module.recompile()
