"""Shrink each kernel-private buffer to the part that is live at once: a panel, which one thread holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from torch_autosched.lowering.codegen.plan import For, KernelPlan, padded_stride, shared_loops
from torch_autosched.lowering.codegen.simplify import rejoined
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.expr import Buffer, Load, contiguous_strides
from torch_autosched.lowering.ir.index import ZERO, Index, Var, ceil_div, weighted_sum, within
from torch_autosched.lowering.ir.region import Access, Interval, cover

MAX_PANEL_BYTES = 1 << 20
_SLACK = 64  # elements after the end, so that a whole vector can be loaded from the last row


@dataclass(frozen=True)
class Panel:
    buffer: Buffer
    scope: For | None  # declared in each iteration of this loop, or once for the kernel


@dataclass(frozen=True)
class _Digit:
    """One dimension of a panel: its size, and its value in each access."""

    dim: int
    size: int
    values: Sequence[Index]


def allocate_panels(kernel: KernelPlan) -> list[Panel]:
    """Redirect the kernel's statements to flat panels, and return those."""
    panels = [_allocate(kernel, buffer) for buffer in kernel.private]
    if (total := sum(panel.buffer.span * panel.buffer.dtype.bytes for panel in panels)) > MAX_PANEL_BYTES:
        raise LoweringError(
            f"the local buffers of one kernel take {total} bytes, over the limit of {MAX_PANEL_BYTES}; "
            "place them under an inner loop, or set_scope them to 'global'"
        )
    return panels


def _allocate(kernel: KernelPlan, buffer: Buffer) -> Panel:
    writers = kernel.writers(buffer)
    uses = [(writer, writer.store) for writer in reversed(writers)] + kernel.reads(buffer)
    scope = shared_loops([statement for statement, _ in uses])
    accesses = [
        Access(load.indices, (*(loop.var for loop in statement.loops[len(scope) :]), *statement.tile))
        for statement, load in uses
    ]
    shape, accesses = _with_fused_dims_joined(buffer, accesses)
    region = cover(shape, *accesses)

    # A copy made for one reader is packed in the order of that reader's loops, unless it is written in vectors
    # and read in scalars or squares of another order. Anything else is a box that is contiguous along its writer's
    # innermost loop.
    is_broadcast = bool(writers[-1].tile) and uses[-1][1].vars.isdisjoint(uses[-1][0].tile)
    is_transposed = len(writers[-1].tile) == 1 < len(uses[-1][0].tile) and not uses[-1][0].reducer
    is_packed = len(uses) == 2 and not writers[-1].reducer
    is_packed = is_packed and (not (is_broadcast or is_transposed) or _ends_alike(*accesses))
    digits = [
        _Digit(region.tangled[0], same[0].extent, [var.index for var in same]) for same in zip(*region.tangled_vars)
    ]
    for dim, interval in region.intervals.items():
        digits += _digits(dim, interval, is_packed)
    leader = 1 if is_packed else 0
    depth = {var: position for position, var in enumerate(accesses[leader].inner)}
    digits.sort(key=lambda digit: max((depth.get(var, -1) for var in digit.values[leader].vars), default=-1))

    offsets, stride = [ZERO] * len(uses), 1
    unpadded = set(range(len(buffer.shape)))
    for digit in reversed(digits):
        if digit.dim in unpadded:
            stride = padded_stride(stride, digit.dim, writers[-1].block.alignment)
            unpadded.remove(digit.dim)
        offsets = [offset + value * stride for offset, value in zip(offsets, digit.values)]
        stride *= digit.size

    panel = Buffer.dense(buffer.name, (stride + _SLACK,), buffer.dtype)
    for position, writer in enumerate(reversed(writers)):
        spans = [(interval.offsets[position], interval.extent) for interval in region.intervals.values()]
        if all(offset.lo >= 0 and offset.hi < extent for offset, extent in spans):
            # Elements past the buffer's edge have slots of their own, so a ragged tile is filled whole.
            writer.skippable = tuple(guard for guard in writer.guards if guard in writer.store.bounds)
            writer.guards = tuple(guard for guard in writer.guards if guard not in writer.skippable)
    for (statement, load), offset in zip(uses, offsets):
        statement.redirect({load: Load(panel, (offset,))})
    return Panel(panel, scope[-1] if scope else None)


def _ends_alike(written: Access, read: Access) -> bool:
    """Whether a vector that is written is just what the reader's innermost loop goes through."""

    def innermost(access: Access) -> list[tuple[int, int | None, int]]:
        moving = [var for var in access.inner if any(var in index.vars for index in access.indices)][-1:]
        return [(dim, index.stride(var), var.extent) for var in moving for dim, index in enumerate(access.indices)]

    return innermost(written) == innermost(read)


def _with_fused_dims_joined(buffer: Buffer, accesses: list[Access]) -> tuple[tuple[int, ...], list[Access]]:
    """A tile of fused loops is no box, but it is a range of the dimension that theirs make together."""
    dims = [dim for dim in range(len(buffer.shape)) if any(a.indices[dim].separate(a.inner) is None for a in accesses)]
    dims.sort(key=lambda dim: -buffer.strides[dim])
    sizes = tuple(buffer.shape[dim] for dim in dims)
    if not dims or any(within(a.indices[dim], buffer.shape[dim]) for a in accesses for dim in dims[1:]):
        return buffer.shape, accesses
    joined = []
    for access in accesses:
        flat = rejoined(weighted_sum(tuple(zip((access.indices[dim] for dim in dims), contiguous_strides(sizes)))))
        if flat.separate(access.inner) is None:
            return buffer.shape, accesses
        indices = dict(enumerate(access.indices)) | dict.fromkeys(dims, ZERO) | {dims[-1]: flat}
        joined.append(Access(tuple(indices.values()), access.inner))
    shape = dict(enumerate(buffer.shape)) | dict.fromkeys(dims, 1) | {dims[-1]: prod(sizes)}
    return tuple(shape.values()), joined


def _digits(dim: int, interval: Interval, is_packed: bool) -> list[_Digit]:
    weights = _loop_weights(interval.offsets[1]) if is_packed else [1]
    digits = []
    for above, weight in zip([None, *weights], weights):
        values = [offset // weight for offset in interval.offsets]
        if above is None:
            digits.append(_Digit(dim, ceil_div(interval.extent, weight), values))
        else:
            digits.append(_Digit(dim, above // weight, [value % (above // weight) for value in values]))
    return digits


def _loop_weights(offset: Index) -> list[int]:
    """The coefficients of an offset that counts in mixed radix, one digit for each loop; else just 1."""
    expected = 1
    for atom, coefficient in reversed(offset.terms):
        if not isinstance(atom, Var) or coefficient != expected or offset.constant:
            return [1]
        expected *= atom.extent
    return [coefficient for _, coefficient in offset.terms] or [1]
