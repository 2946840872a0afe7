"""A product's weights on the CPU, where they must be widened or picked first. That is done a strip at a time.

Each strip is unpacked along memory into a panel, which stays in the cache while all the other factor's rows pass by.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.steps import loops_below
from torch_autosched.search.rules.traits import is_untouched
from torch_autosched.search.rules.unpacking import unpacks
from torch_autosched.search.targets.cpu.matrix_vector import MOST_VECTORS, in_streams

WHOLE_GROUPS = 32  # terms. A pass takes a multiple, so that no vector straddles two scales.


class Packed(NamedTuple):
    position: int  # among the product's loads
    source: str  # the block that unpacks


def packed_factor(sch: Schedule, block: BlockRV) -> Packed | None:
    """The larger, if both are. The other is then stored."""
    nest, node = sch.state, sch.get(block)
    sources = {other.output: other for other in nest.producers(node) if nest.consumers(other) == [node]}
    found = [
        (source.compute.points, Packed(position, source.name))
        for position, load in enumerate(node.compute.loads)
        if (source := sources.get(load.buffer)) and is_untouched(source) and unpacks(nest, source)
    ]
    return max(found)[1] if found else None


def unpacking_copy(sch: Schedule, block: BlockRV, packed: Packed) -> BlockRV:
    """A local copy of the factor, over the product's own axes, which takes the place of the block that unpacks."""
    copy = sch.cache_read(block, packed.position, "local")
    sch.compute_inline(sch.get_block(packed.source))
    return copy


def unpack_along_terms(sch: Schedule, copy: BlockRV, loop: LoopRV, has_words: bool) -> None:
    sch.compute_at(copy, loop)
    depth, *lines = loops_below(sch, copy, loop)
    word = [lines.pop()] if has_words else []
    sch.reorder(*lines, depth, *word)
    sch.vectorize(sch.fuse(depth, *word) if word else depth)


def with_few_rows(sch: Schedule, blocks: Sequence[BlockRV]) -> list[Schedule]:
    """A product, or twins, whose weights are unpacked in registers as for a single row. None if that does not suit."""
    sch = sch.copy()
    for block in blocks:
        if not (packed := packed_factor(sch, block)) or sch.get(block).compute.axes[0].extent > MOST_VECTORS:
            return []
        sch.compute_inline(sch.get_block(packed.source))
    return in_streams(sch, blocks[-1])
