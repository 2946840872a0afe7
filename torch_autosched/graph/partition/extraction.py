"""The tasks of one graph, and the places where each is used."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from torch_autosched.faults import Faults
from torch_autosched.graph.constants import counting_nodes
from torch_autosched.graph.nodes import flops, is_convolution, is_item, operator_name, origins, tensors_of, value_of
from torch_autosched.graph.partition.drafts import Partition
from torch_autosched.graph.partition.group import EXCLUDED, Group
from torch_autosched.graph.partition.grouping import partition
from torch_autosched.graph.partition.library_call import LibraryCall
from torch_autosched.graph.partition.regions import Region, regions_among
from torch_autosched.graph.partition.site import Site
from torch_autosched.graph.seeds import is_seeds
from torch_autosched.graph.sizes import Sizes
from torch_autosched.graph.writes import has_other_mutations, is_write
from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.contraction import is_product
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.target import Target
from torch_autosched.ops.quantised import SCALED_PRODUCTS
from torch_autosched.search.task import Task


@dataclass(frozen=True)
class Weights:
    """Positions among a graph's inputs."""

    parameters: frozenset[int] = frozenset()
    frozen: frozenset[int] = frozenset()
    in_place: frozenset[int] = frozenset()  # at the same address from call to call
    exact_types: frozenset[tuple[int, DType]] = frozenset()  # narrower ones, that seem to hold a frozen weight exactly
    is_backward: bool = False  # so its inputs come from a forward graph, and from autograd


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: str
    flops: int = 0
    is_made_once: bool = False  # and not at each call


class Alternatives(NamedTuple):
    """To the partition that the rules made. Each is worked out on demand."""

    regions: Callable[[], list[Region]]
    sites_of: Callable[[Region], list[Site]]  # in the other way; none if that cannot be
    taking: Callable[[Collection[Region]], Extraction]  # the graph's tasks with these regions in the other way


@dataclass(frozen=True, eq=False)
class Extraction:
    module: GraphModule
    sites: list[Site]
    base_of: Mapping[Node, Node]  # for each view, the node that owns the memory
    constants: Collection[Node]
    frozen: Collection[Node]
    weights: Weights
    fallbacks: list[Fallback]
    # The sites when the library has the products of these ones, so that their other steps fuse with their neighbours.
    without_products: Callable[[frozenset[Site]], list[Site]]
    excluded_tasks: Collection[str] = ()
    alternatives: Alternatives | None = None

    def is_read_outside(self, node: Node, members: Collection[Node]) -> bool:
        return _is_read_outside(node, members, self.base_of)


def _is_read_outside(node: Node, members: Collection[Node], views: Collection[Node]) -> bool:
    return any(_is_read_outside(user, members, views) if user in views else user not in members for user in node.users)


def extract(
    module: GraphModule,
    target: Target,
    device: torch.device,
    weights: Weights | None = None,
    sizes: Sizes | None = None,
    faults: Faults | None = None,
    excluded: Collection[str] = (),
) -> Extraction:
    """`device` holds the tensors that `target` is to compute. Tasks with `excluded` names stay with PyTorch."""
    weights, faults = weights or Weights(), faults or Faults()
    extracted = partial(_extracted, module, target, device, weights, sizes or Sizes(), faults, excluded)
    with faults.contained("fusing a graph", "each of its operators is a task of its own"):
        return extracted(fuses=True)
    with faults.contained("finding a graph's tasks", "it stays with PyTorch"):
        return extracted(fuses=False)
    return Extraction(
        module, [], {}, (), (), weights, [Fallback("a whole graph", "finding its tasks failed")], lambda _: []
    )


def _extracted(
    module: GraphModule,
    target: Target,
    device: torch.device,
    weights: Weights,
    sizes: Sizes,
    faults: Faults,
    excluded: Collection[str],
    fuses: bool,
) -> Extraction:
    inputs = module.graph.find_nodes(op="placeholder")
    frozen = [inputs[n] for n in weights.frozen]
    partitioned = partial(partition, module.graph, device, sizes, frozen, faults, fuses, target.backend.has_grid)
    parts = partitioned()
    cold = {inputs[n] for n in weights.parameters} | parts.frozen

    excluded_tasks = set[str]()

    @cache
    def sites_of(*nodes: Node) -> list[Site]:
        names, is_fused = ", ".join(map(operator_name, nodes)), len(nodes) > 1
        remedy = "each is a task of its own" if is_fused else "it stays with PyTorch"
        with faults.contained(f"making a task of {names}", remedy):
            site = _site(Group(nodes, parts.base_of, sizes), parts, target, cold)
            if site and site.task.name in excluded:
                excluded_tasks.add(site.task.name)
                parts.reasons |= dict.fromkeys(nodes, EXCLUDED)
                return []
            return [site] if site else []
        if is_fused:
            return [site for node in nodes for site in sites_of(node)]
        parts.reasons[nodes[0]] = "making its task failed"
        return []

    by_the_rules = [site for nodes in parts.groups for site in sites_of(*nodes)]
    members = {node for site in by_the_rules for node in site.nodes}
    counts = {node for node in counting_nodes(module.graph) if not _is_read_outside(node, members, parts.base_of)}
    fallbacks = [
        Fallback(str(node.target), reason, flops(node, parts.sizes), node in counts)
        for node, reason in parts.reasons.items()
        if tensors_of(node) and not is_seeds(node)
    ]

    def without_products(sites: list[Site], taken: frozenset[Site]) -> list[Site]:
        if all(site.nodes == site.products for site in taken):
            return [site for site in sites if site not in taken]
        kept = [site for site in sites if site.products and site not in taken]
        settled = {*parts.reasons, *(n for site in kept for n in site.nodes), *(n for s in taken for n in s.products)}
        with faults.contained("fusing what the library leaves", "that stays with PyTorch"):
            return kept + [site for nodes in partitioned(settled).groups for site in sites_of(*nodes)]
        return [site for site in sites if site not in taken]

    @cache
    def regions() -> list[Region]:
        return regions_among(by_the_rules, parts) if fuses and not has_other_mutations(module.graph) else []

    @cache
    def other_sites(region: Region) -> list[Site]:
        with suppress(DefinitionError):
            groups = (Group(nodes, parts.base_of, sizes) for nodes in region.groups)
            found = [_site(group, parts, target, cold, region.name_of_the_chain) for group in groups]
            sites = [site for site in found if site and site.task.name not in excluded]
            return sites if len(sites) == len(found) else []
        return []

    def rearranged(changed: Collection[Region]) -> Extraction:
        replaced = {site for region in changed for site in region.sites}
        sites = [site for site in by_the_rules if site not in replaced]
        sites += [site for region in changed for site in other_sites(region)]
        return Extraction(
            module,
            sites,
            parts.base_of,
            parts.constants,
            parts.frozen,
            weights,
            fallbacks,
            cache(partial(without_products, sites)),
            excluded_tasks,
            Alternatives(regions, other_sites, rearranged),
        )

    return rearranged(())


def _site(group: Group, parts: Partition, target: Target, weights: Collection[Node], name: str = "") -> Site | None:
    outputs = [node for node in group.results if is_write(node) or _is_read_outside(node, group.nodes, parts.base_of)]
    if not outputs:
        return None
    program = group.program(outputs, _precision(group, target), parts.frozen)
    program = replace(program, name=name) if name else program
    signature, arguments = group.signature()
    inputs = {node: program.inputs.index(buffer) for node, buffer in group.inputs.items()}
    results = [node for node in outputs if not is_write(node)]
    layouts = {node: group.parameters.buffer("result", value_of(node), keep_strides=True) for node in results}
    sizes = {size: found for found, size in group.parameters.by_expression.items()}
    task = Task(
        program,
        target,
        signature,
        ops=tuple(map(operator_name, group.nodes)),
        library=LibraryCall.record(inputs, outputs, parts.sizes),
        example_sizes=tuple(parts.sizes.example(sizes[size]) for size in program.sizes),
        weights=tuple(n for n, (argument, _) in enumerate(signature.views) if arguments[argument] in weights),
        spared_bytes=_spared_bytes(group, outputs, parts),
        origins=frozenset(name for node in group.nodes for name in origins(node)),
    )
    positions = {node: program.results.index(group.results[node]) for node in results}
    divisors = [node for node, buffer in group.inputs.items() if buffer in program.divisors]
    work = sum(flops(node, parts.sizes) for node in group.nodes)
    return Site(task, group.nodes, arguments, positions, layouts, divisors, sizes, work, group.products)


def _spared_bytes(group: Group, outputs: Collection[Node], parts: Partition) -> int:
    """The library's products need their operands and their results in memory, which are then written and read."""
    operands = (parts.owner(source) for product in group.products for source in product.all_input_nodes)
    results = (node for product in group.products for node in (product, *filter(is_item, product.users)))
    spared = {*operands, *results}.intersection(group.results).difference(outputs)
    return sum(2 * parts.sizes.numel(value_of(node)) * value_of(node).itemsize for node in spared)


def convolution_precision() -> str:
    """On a GPU. cuDNN has a setting of its own, which allows TF32 by default; without cuDNN they are matmuls."""
    cudnn: Any = torch.backends.cudnn
    return (cudnn.conv if cudnn.enabled else torch.backends.cuda.matmul).fp32_precision


def _asks_for_fast_sums(product: Node) -> bool:
    """`use_fast_accum` is the last argument, and the only truth value."""
    return product.args[-1] is True or bool(product.kwargs.get("use_fast_accum"))


def _precision(group: Group, target: Target) -> str:
    """Tensor cores may round only as PyTorch would let them, in each of the group's products."""
    if target.backend.has_tf32 and group.products and all(node.target in SCALED_PRODUCTS for node in group.products):
        return "fast_float8" if all(map(_asks_for_fast_sums, group.products)) else "float8"

    def setting(product: Node) -> str:
        is_cudnns = not target.is_on_host and is_convolution(product)
        return convolution_precision() if is_cudnns else torch.backends.cuda.matmul.fp32_precision

    products = filter(is_product, group.computes)
    has_float32_product = any(buffer.dtype is DType.float32 for compute in products for buffer in compute.reads)
    allowed = target.backend.has_tf32 and all(setting(product) == "tf32" for product in group.products)
    return "tf32" if allowed and has_float32_product else "ieee"
