"""Products of one operand on a GPU. Twins share their programs, and other siblings a launch."""

from contextlib import suppress
from math import prod
from typing import NamedTuple

from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.contraction import is_product
from torch_autosched.lowering.ir.index import Var
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.region import half_read, invert
from torch_autosched.lowering.ir.tree import Block
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.siblings import are_siblings, are_twins, is_linear_layer
from torch_autosched.search.rules.traits import ancestors, is_untouched

_LONGEST_ROW = 256  # whose halves one tile holds


class Twins(NamedTuple):
    """One product, or two whose tiles each program keeps side by side.

    If its epilogue mixes each column with another, they are `distance` apart.
    """

    first: BlockRV
    second: BlockRV | None
    distance: int | None


def family_of(sch: Schedule, block: BlockRV) -> list[Twins]:
    """The block, and the untouched products that share an operand with it and need no other product's result."""
    nest, node = sch.state, sch.get(block)
    waiting = [node, *(other for other in nest.blocks if are_siblings(nest, node, other))]
    family = []
    while waiting:
        first = waiting.pop(0)
        second = next((other for other in waiting if are_twins(nest, first, other)), None)
        waiting = [other for other in waiting if other is not second]
        handle = block if first is node else sch.get_block(first.name)
        family.append(Twins(handle, sch.get_block(second.name) if second else None, _mixing_distance(nest, first)))
    return family


def _mixing_distance(nest: Nest, product: Block) -> int | None:
    """How far from its own column the epilogue reads, as a rotary embedding does."""
    if not is_linear_layer(product):
        return None
    column = product.compute.axes[1]
    for reader in nest.consumers(product):
        reads = [load for load in reader.compute.loads if load.buffer == product.output]
        inverse = next(filter(None, (invert(load, product.compute.store.indices) for load in reads)), {})
        for shift in range(1, _LONGEST_ROW.bit_length() if inverse and len(reads) > 1 else 0):
            group, lane = Var("#group", column.extent >> shift), Var("#lane", 1 << shift)
            in_groups = {column: group.index * lane.extent + lane.index}
            store = product.compute.store.substitute(in_groups)
            halves = (half_read(store, load.substitute(inverse).substitute(in_groups), [lane]) for load in reads)
            if column.extent % lane.extent == 0 and (half := next(filter(None, halves), None)):
                return half.distance
    return None


def column_tiles(sch: Schedule, columns: LoopRV, half_width: object, distance: int | None) -> tuple[LoopRV, LoopRV]:
    """The loop over tiles, and that within one. A tile is two runs of `half_width`, which are `distance` apart."""
    if distance is None:
        tiles, run, lane = sch.split(columns, [None, 2, half_width])
        return tiles, sch.fuse(run, lane)
    rows, run, within_run = sch.split(columns, [None, 2, distance])
    piece, lane = sch.split(within_run, [None, half_width])
    sch.reorder(piece, run)
    return sch.fuse(rows, piece), sch.fuse(run, lane)


def statistics_before(nest: Nest, block: Block) -> list[Block]:
    """Where a norm of a few rows comes before the product, its blocks, in order."""
    before = [other for other in nest.blocks if other in ancestors(nest, block)]
    has_norm = any(other.compute.reducer for other in before)
    return before if has_norm and all(is_untouched(b) and not is_product(b.compute) for b in before) else []


def inline_the_norm(sch: Schedule, block: BlockRV) -> None:
    """Only its statistics remain as blocks. Its products normalise their operand as they load it."""
    depth = prod(axis.extent for axis in sch.get(block).compute.reduce_axes)
    for other in reversed(statistics_before(sch.state, sch.get(block))):
        if not other.compute.reducer and other.compute.points >= depth:
            with suppress(ScheduleError):
                sch.compute_inline(sch.get_block(other.name))


def take_own_statistics(sch: Schedule, twins: Twins) -> None:
    """Copy those that another sibling reads too, so that they can be computed in the programs of these."""
    nest, own = sch.state, [sch.get(block) for block in (twins.first, twins.second) if block]
    for other in reversed(statistics_before(nest, own[0])):
        readers = [reader for reader in nest.consumers(other) if reader in own]
        if len(readers) == len(nest.consumers(other)):
            own.append(other)
        else:
            copy = sch.recompute(sch.get_block(other.name), [sch.get_block(reader.name) for reader in readers])
            own.append(sch.get(copy))
