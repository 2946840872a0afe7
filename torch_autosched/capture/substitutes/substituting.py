"""Put the substitutes into Dynamo's graph for as long as it is traced."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from torch_autosched.capture.substitutes.attention import for_attention
from torch_autosched.capture.substitutes.calls import Substitute
from torch_autosched.capture.substitutes.cross_entropy import for_cross_entropy
from torch_autosched.capture.substitutes.embedding_bag import for_embedding_bag
from torch_autosched.capture.substitutes.flex_attention import for_flex_attention
from torch_autosched.capture.tracing import Tracing
from torch_autosched.graph.nodes import ALGORITHM, CARRIED
from torch_autosched.torch_internals import without_autocast

_RULES: dict[Any, Callable[[Node, Tracing], Substitute | None]] = {
    F.scaled_dot_product_attention: for_attention,
    F.cross_entropy: for_cross_entropy,
    F.embedding_bag: for_embedding_bag,
    torch.ops.higher_order.flex_attention: for_flex_attention,
}


@contextmanager
def substitutes_in(module: GraphModule, tracing: Tracing) -> Iterator[None]:
    """Afterwards the graph is the original again, which a tuned one must beat."""
    parts = [part for part in module.modules() if isinstance(part, GraphModule)]  # such as checkpointed ones
    calls = (node for part in parts for node in part.graph.nodes if node.op == "call_function")
    found = {node: rule(node, tracing) for node in calls if (rule := _RULES.get(node.target))}
    originals = {node: (node.target, node.args, node.kwargs) for node, substitute in found.items() if substitute}

    for node, one in found.items():
        if one and one.algorithm:
            node.meta[CARRIED] = {**node.meta.get(CARRIED, {}), ALGORITHM: one.algorithm}

    def rewrite(new: dict[Node, Any]) -> None:
        for node, call in new.items():
            node.target, node.args, node.kwargs = call
        for part in parts if new else ():
            part.recompile()

    rewrite({node: (_as_given(one.function), one.arguments, {}) for node, one in found.items() if one})
    try:
        yield
    finally:
        rewrite(originals)


def _as_given(function: Callable[..., Any]) -> Callable[..., Any]:
    def substitute(*arguments: Any) -> Any:
        with without_autocast():
            return function(*arguments)

    return substitute
