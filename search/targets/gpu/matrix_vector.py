"""Linear layers on one row, where they have siblings, a norm before them or an epilogue that mixes columns.

A program keeps a few results, and steps along their rows of the weights. A lone such product is a plain reduction.
"""

from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.rows import runs_along_memory
from torch_autosched.search.rules.siblings import is_linear_layer
from torch_autosched.search.rules.steps import SharedChoices, attach_epilogue, choose, extent, powers_of_two
from torch_autosched.search.targets.gpu.siblings import (
    Twins,
    column_tiles,
    family_of,
    inline_the_norm,
    statistics_before,
    take_own_statistics,
)
from torch_autosched.search.targets.gpu.steps import finish_kernel, pull_in_statistics, warp_counts

_TILE = 4096  # weights
# Results for each program. Each program reads the whole operand, and across memory it must read whole sectors too.
_WIDTH_ALONG_MEMORY, _WIDTH_ACROSS_MEMORY = 8, 16


def spaces(sch: Schedule, block: BlockRV) -> list[Schedule]:
    node = sch.get(block)
    if not is_linear_layer(node) or node.compute.axes[0].extent > 1:
        return [sch]
    (first, *others), has_norm = family_of(sch, block), bool(statistics_before(sch.state, node))
    if not (others or first.second or first.distance or has_norm):
        return [sch]
    inline_the_norm(sch, block)
    family, shared = family_of(sch, block), SharedChoices(sch)
    for twins in family:
        take_own_statistics(sch, twins)
    longest_half = min(twins.distance or _TILE for twins in family)
    for twins in family:
        _build(sch, twins, longest_half, shared)
    for twins in family[1:]:
        sch.join_launch(twins.first, block)
    sch.annotate(block, "num_warps", choose(sch, warp_counts(sch, 1, 16), 8 if first.second else 4))
    finish_kernel(sch, block)
    return [sch]


def _build(sch: Schedule, twins: Twins, longest_half: int, shared: SharedChoices) -> None:
    width = _WIDTH_ALONG_MEMORY if runs_along_memory(sch.get(twins.first).compute) else _WIDTH_ACROSS_MEMORY
    row, columns, depth = sch.get_loops(twins.first)
    half_width = shared("half_width", powers_of_two(1, min(32, longest_half)), width // 2)
    program, results = column_tiles(sch, columns, half_width, twins.distance)
    step, terms = sch.split(depth, [None, shared("step", powers_of_two(32, 2048, extent(sch, depth)), _TILE // width)])
    sch.reorder(program, step, row, results, terms)
    for loop in (row, results, terms):
        sch.vectorize(loop)
    sch.parallel(program)
    if twins.second:
        sch.compute_with(twins.second, step)
    attach_epilogue(sch, twins.first, program)
    if statistics_before(sch.state, sch.get(twins.first)):
        pull_in_statistics(sch, program)
    sch.annotate(step, "peel", 1)
