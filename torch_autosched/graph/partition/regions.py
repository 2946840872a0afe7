"""Parts of a graph that could be partitioned in another way than the fusion rules do. Only a measurement can choose."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch.fx import Node

from torch_autosched.graph.nodes import is_item, left_factor
from torch_autosched.graph.partition.drafts import Partition
from torch_autosched.graph.partition.site import Site
from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.search.rules.traits import slides

_PRODUCT, _WINDOW, _ROWS = "product", "window", "rows"
# By the kinds of their layers. A target's rules need not have a form for each.
CHAINS = {
    (_PRODUCT, _WINDOW, _PRODUCT): "a window between two products, in one kernel",
    (_PRODUCT, _WINDOW): "a product and the window after it, in one kernel",
    (_WINDOW, _PRODUCT): "a window and the product after it, in one kernel",
    (_PRODUCT, _PRODUCT): "two products in one kernel",
    (_PRODUCT, _ROWS): "a product and the norm after it, in one kernel",
}
STORED_PROLOGUE = "the prologue stored"
STORED_PRODUCTS = "the products stored before their epilogue"
SIBLINGS_APART = "each sibling launched alone"
KINDS = (*CHAINS.values(), STORED_PROLOGUE, STORED_PRODUCTS, SIBLINGS_APART)


@dataclass(frozen=True, eq=False)
class Region:
    """The rules made these `sites` of it. The other way has these `groups` of nodes, and its `kind` says how."""

    kind: str
    sites: tuple[Site, ...]
    groups: tuple[tuple[Node, ...], ...]

    @property
    def name_of_the_chain(self) -> str:
        """If the other way joins its tasks: the first one's name, and the sizes of the others."""
        first, *others = (site.task.name for site in self.sites)
        return "_then_".join([first, *(name.rpartition("_")[2] for name in others)]) if others else ""


def regions_among(sites: Sequence[Site], parts: Partition) -> list[Region]:
    """They may overlap. Tasks that write in place, or serve a range of sizes, are left as they are."""
    plain = [site for site in sites if not (site.task.program.sizes or site.task.program.writes or site.divisors)]
    return [*_chains(plain, parts), *(region for site in plain for region in _cuts(site, parts))]


def _chains(sites: Sequence[Site], parts: Partition) -> Iterator[Region]:
    site_of = {node: site for site in sites for node in site.nodes}
    for first in sites:
        chain = [first]
        while len(chain) < max(map(len, CHAINS)) and (following := _follower(chain[-1], site_of, parts)):
            chain.append(following)
            if (kinds := tuple(map(_kind_of, chain))) in CHAINS and _can_share_a_task(chain, parts):
                nodes = sorted(node for site in chain for node in site.nodes)
                yield Region(CHAINS[kinds], tuple(chain), (tuple(nodes),))


def _kind_of(site: Site) -> str:
    reductions = [compute for compute in site.task.program.computes if compute.reducer]
    if len(reductions) == 1 and as_contraction(reductions[0]):
        return _PRODUCT
    if len(reductions) == 1 and slides(reductions[0]):
        return _WINDOW
    return _ROWS if reductions and not site.products and not site.task.program.scans else "other"


def _follower(site: Site, site_of: dict[Node, Site], parts: Partition) -> Site | None:
    """The first to read its only result."""
    readers = [reader for output in site.outputs for reader, _ in parts.readers(output) if reader not in site.nodes]
    return site_of.get(min(readers)) if len(site.outputs) == 1 and readers else None


def _can_share_a_task(chain: Sequence[Site], parts: Partition) -> bool:
    """It will run where its last node stood. Only what a norm reads may be needed by others too."""
    end = chain[-1].nodes[-1]
    for site, following in pairwise(chain):
        (result,) = site.outputs
        reads = [(reader, view) for reader, view in parts.readers(result) if reader not in site.nodes]
        may_be_stored = _kind_of(following) == _ROWS
        if not all(reader in following.nodes or (may_be_stored and reader > end) for reader, _ in reads):
            return False
        if any(view in parts.tables[reader] | parts.positions[reader] for reader, view in reads if reader <= end):
            return False
        if parts.is_disturbed(site.nodes, until=end):
            return False
    return True


def _cuts(site: Site, parts: Partition) -> Iterator[Region]:
    if not site.products or len(site.nodes) == 1:
        return
    families = _unconnected(site.nodes, parts)
    if len(families) > 1:
        yield Region(SIBLINGS_APART, (site,), families)
        return
    prologue = _with_sources(site.products, site.nodes, parts) - set(site.products)
    if prologue and len(site.products) == 1:
        yield Region(STORED_PROLOGUE, (site,), _parted(site.nodes, prologue))
    elif not prologue and all(map(left_factor, site.products)) and len(site.products) < len(site.nodes):
        products = tuple((product,) for product in site.products)
        yield Region(STORED_PRODUCTS, (site,), (*products, _parted(site.nodes, set(site.products))[1]))


def _parted(nodes: Sequence[Node], first: set[Node]) -> tuple[tuple[Node, ...], ...]:
    return tuple(node for node in nodes if node in first), tuple(node for node in nodes if node not in first)


def _sources(node: Node, parts: Partition) -> list[Node]:
    owners = map(parts.owner, node.all_input_nodes)
    return [owner.all_input_nodes[0] if is_item(owner) else owner for owner in owners]


def _with_sources(start: Sequence[Node], members: Sequence[Node], parts: Partition) -> set[Node]:
    """Those nodes, and the members that they are computed from."""
    found = set(start)
    for node in reversed(members):
        found.update(source for source in _sources(node, parts) if node in found and source in members)
    return found


def _unconnected(members: Sequence[Node], parts: Partition) -> tuple[tuple[Node, ...], ...]:
    """The sets of members that need nothing of each other."""
    families: list[set[Node]] = []
    for node in members:
        related = [family for family in families if not family.isdisjoint(_sources(node, parts))]
        families = [*(family for family in families if family not in related), {node}.union(*related)]
    return tuple(tuple(sorted(family)) for family in families)
