"""Tasks of several layers, each of which feeds only the next: products, and small windows such as pooling's."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.ir.expr import Load
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block, kernel_of
from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.traits import ancestors, is_frozen, is_padding, is_untouched, slides


class Layer(NamedTuple):
    reduction: BlockRV
    tail: BlockRV  # all the elementwise steps after it, such as a bias and an activation


def layer_reductions(nest: Nest) -> list[Block]:
    """In order. None unless the task is such a chain, with fixed sizes and one result."""
    program = nest.program
    found = [block for block in nest.blocks if block.compute.reducer and not is_frozen(nest, block)]
    if len(found) < 2 or program.sizes or program.writes or program.scans or len(program.outputs) > 1:
        return []
    are_layers = all(is_untouched(b) and (as_contraction(b.compute) or slides(b.compute)) for b in found)
    # With no step between them, the two are parts of one operator, such as a transposed convolution.
    are_chained = all(a in ancestors(nest, b) and a not in nest.producers(b) for a, b in pairwise(found))
    return found if are_layers and are_chained else []


def reduces_in_one_kernel(nest: Nest) -> bool:
    return len({kernel_of(b) for b in nest.blocks if b.compute.reducer and not is_frozen(nest, b)}) == 1


def as_layers(sch: Schedule, reductions: list[Block]) -> list[Layer]:
    """Leaves one block after each of the reductions. Copies and padding become part of the next one's loads."""
    names, layers = [block.name for block in reductions], []
    for name, following in zip(names, [*names[1:], None]):
        if not (steps := _steps_after(sch.state, name, following)):  # it is the task's result
            layers.append(Layer(reduction := sch.get_block(name), sch.cache_write(reduction, 0, "local")))
            continue
        last = len(steps) - 1
        while following and last and (is_padding(steps[last].compute) or isinstance(steps[last].compute.body, Load)):
            last -= 1
        for step in (step for step in reversed(steps) if step is not steps[last]):
            sch.compute_inline(sch.get_block(step.name))
        layers.append(Layer(sch.get_block(name), sch.get_block(steps[last].name)))
    return layers


def _steps_after(nest: Nest, reduction: str, following: str | None) -> list[Block]:
    def follows(block: Block, name: str | None) -> bool:
        return any(earlier.name == name for earlier in ancestors(nest, block))

    steps = (block for block in nest.blocks if not block.compute.reducer)
    return [block for block in steps if follows(block, reduction) and not follows(block, following)]
