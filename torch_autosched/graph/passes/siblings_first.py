"""Products of one operand go before the steps that follow any of them, so that they can share a launch.

A model may write `q = norm(q_proj(x))` before it comes to `k_proj(x)`.
"""

from collections.abc import Iterator, Sequence

import torch
from torch.fx import Graph, GraphModule, Node

from torch_autosched.graph.constants import is_deterministic
from torch_autosched.graph.nodes import (
    is_convolution,
    is_item,
    is_pointwise,
    is_same_view,
    is_widening_cast,
    left_factor,
    shares_memory,
    value_of,
)
from torch_autosched.graph.passes.setting import Setting
from torch_autosched.graph.writes import conflict, is_write

aten = torch.ops.aten


def put_siblings_first(module: GraphModule, setting: Setting) -> GraphModule:
    if not setting.target.backend.has_grid:
        return module
    order = [node for stretch in _stretches(module.graph) for node in _reordered(stretch)]
    if order == list(module.graph.nodes):
        return module
    graph, copies = Graph(), dict[Node, Node]()
    for node in order:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    return GraphModule(module, graph)


def _stretches(graph: Graph) -> Iterator[list[Node]]:
    """A new one starts at each product that is no sibling of the last one's. Nothing moves further than that."""
    stretch: list[Node] = []
    for node in graph.nodes:
        if stretch and (_is_product(node) or node.op == "output") and not _are_siblings(stretch[0], node):
            yield stretch
            stretch = []
        stretch.append(node)
    yield stretch


def _is_product(node: Node) -> bool:
    is_attention = "attention" in getattr(node.target, "__name__", "")
    return bool(left_factor(node)) or is_convolution(node) or is_attention or node.target is aten.bmm.default


def _are_siblings(a: Node, b: Node) -> bool:
    first, second = left_factor(a), left_factor(b)
    return bool(first and second and is_same_view(value_of(first), value_of(second)))


def _reordered(stretch: Sequence[Node]) -> Sequence[Node]:
    """First the products, their epilogues and all that needs neither. Then the rest, in its order."""
    products = [node for node in stretch if left_factor(node)]
    if len(products) < 2:
        return stretch
    derived = set(products)
    for node in stretch:
        if not derived.isdisjoint(node.all_input_nodes):
            derived.add(node)
    ends = {node for node in derived.difference(products) if not _may_be_in_an_epilogue(node)}
    waiting = _with_followers(stretch, ends | _first_steps(stretch, ends, derived))
    is_a_gain = waiting and any(product > next(iter(waiting)) and product not in waiting for product in products)
    return [*(node for node in stretch if node not in waiting), *waiting] if is_a_gain else stretch


def _first_steps(stretch: Sequence[Node], ends: set[Node], derived: set[Node]) -> set[Node]:
    """Those that lead only to the `ends`, and would make an epilogue store more, as a norm's cast and squares do."""
    leading = set(_with_followers(stretch, ends))
    for node in reversed(stretch):
        if node in derived and (is_pointwise(node) or _is_view(node)) and leading.issuperset(node.users):
            leading.add(node)

    def stores_more(node: Node) -> bool:
        return is_widening_cast(node) or any(len(source.users) > 1 for source in derived & {*node.all_input_nodes})

    return {node for node in leading if is_pointwise(node) and stores_more(node)}


def _with_followers(stretch: Sequence[Node], starts: set[Node]) -> dict[Node, None]:
    found = dict[Node, None]()
    for node in stretch:
        if node in starts or (found and _must_follow(node, found)):
            found[node] = None
    return found


def _is_view(node: Node) -> bool:
    return not is_write(node) and any(shares_memory(node, source) for source in node.all_input_nodes)


def _may_be_in_an_epilogue(node: Node) -> bool:
    return is_pointwise(node) or _is_view(node) or is_write(node) or node.target is aten.cat.default


def _must_follow(node: Node, earlier: dict[Node, None]) -> bool:
    """Also if it may draw random numbers or have other effects, whose order must stay."""
    is_known = is_deterministic(node) or is_write(node) or is_item(node) or _is_view(node)
    return not is_known or not earlier.keys().isdisjoint(node.all_input_nodes) or conflict(earlier, node)
