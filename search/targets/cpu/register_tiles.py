"""The tile of accumulators at the heart of a product on the CPU, and the blocks around it."""

from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.lowering.schedule.instruction import BlockRV, LoopRV
from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.steps import choose, extent

BLOCK_ELEMENTS = 1 << 16  # of a block of the result, and of a packed panel: both stay in the L2 cache
# Eight just hide the latency of two multiply-add units. With none to spare, every late load stalls them.
_BUSY_ACCUMULATORS = 10
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096, 16384, 65536)


def register_tile(sch: Schedule, block: BlockRV, length: int, height: int) -> tuple[list[int], list[int], int, int]:
    """The candidate lane and row counts, and the pair that wastes the least on ragged edges and on loads."""
    cpu = cpu_of(sch.state.target)
    lanes = cpu.vector_bytes // max(4, sch.get(block).compute.body.dtype.bytes)  # narrower integers take as wide a lane
    widths = [lanes * count for count in range(1, 5) if count == 1 or lanes * (count - 1) < length]
    heights = [rows for rows in (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16) if rows <= min(height, cpu.vector_registers - 2)]

    def cycles(pair: tuple[int, int]) -> float:
        vectors, rows = pair[0] // lanes, pair[1]
        per_step = max(vectors * rows, _BUSY_ACCUMULATORS) + (vectors + rows) / 4
        return ceil_div(length, pair[0]) * ceil_div(height, rows) * per_step

    fitting = [(w, h) for w in widths for h in heights if w // lanes * (h + 1) < cpu.vector_registers - 1]
    return widths, heights, *min(fitting, key=cycles)


def split_in_three(sch: Schedule, loop: LoopRV, tile: object, guess: int, parts: int) -> tuple[LoopRV, LoopRV, LoopRV]:
    """Into equal blocks, the register tiles of a block, and one register tile."""
    most = ceil_div(extent(sch, loop), guess)
    outer, inner = sch.split(loop, [None, tile])
    counts = sorted({parts, *(count for count in _PARTS if count <= most and parts <= 16 * count <= 256 * parts)})
    return *sch.split(outer, [choose(sch, counts, parts), None]), inner
