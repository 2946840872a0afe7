"""Which accesses the tensor memory accelerator (TMA) can do: those of a box, in a buffer with aligned rows."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from torch_autosched.lowering.codegen.lowered import Descriptor
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer, Load
from torch_autosched.lowering.ir.index import ZERO, Extent, Guard, Index, Size, Var, largest, within

_ALIGNMENT = 16
_MOST_DIMS, _LONGEST_SIDE = 5, 256


@dataclass(frozen=True)
class Box:
    """The part of a descriptor's tensor that starts at `corner`. Outside the `bounds` it reads 0 and writes nothing."""

    descriptor: Descriptor
    corner: tuple[Index, ...]
    dims: tuple[Var, ...]
    bounds: tuple[Guard, ...]


def is_aligned(extent: Extent, dtype: DType) -> bool:
    return (extent.multiple if isinstance(extent, Size) else extent) * dtype.bytes % _ALIGNMENT == 0


def has_aligned_rows(buffer: Buffer) -> bool:
    steps = [step for step, size in zip(buffer.steps, buffer.shape) if step and size > 1]
    rows = [step for step in steps if step != 1]
    is_plain = buffer.aligned and buffer.dtype is not DType.bool and max(buffer.shape, default=0) < 1 << 31
    return is_plain and len(rows) == len(steps) - 1 > 0 and all(is_aligned(step, buffer.dtype) for step in rows)


def as_box(access: Load, tile: Collection[Var]) -> Box | None:
    """The access as a box, if it is a tile of two or more dimensions that qualifies."""
    buffer, dims = access.buffer, _dimensions(access, tile)
    if not has_aligned_rows(buffer) or len(dims) > _MOST_DIMS or any(largest(n) >= 1 << 31 for _, n, _ in dims):
        return None
    sides = [[var for var in index.vars if var in tile] for index, _, _ in dims]
    swept = tuple(var for side in sides for var in side)
    if len(swept) < 2 or len(set(swept)) < len(swept) or not sides[-1] or max(v.extent for v in swept) > _LONGEST_SIDE:
        return None
    if not all(_is_range(index, tile) for index, _, _ in dims):
        return None
    corner = tuple(index.substitute(dict.fromkeys(swept, ZERO)) for index, _, _ in dims)
    row = (corner[-1].constant, *(coefficient for _, coefficient in corner[-1].terms), swept[-1].extent, dims[-1][1])
    if not all(is_aligned(number, buffer.dtype) for number in row):
        return None
    view = Buffer.of(buffer.name, [size for _, size, _ in dims], [step for _, _, step in dims], buffer.dtype)
    descriptor = Descriptor(view, tuple(side[0].extent if side else 1 for side in sides))
    return Box(descriptor, corner, swept, tuple(guard for index, size, _ in dims for guard in within(index, size)))


def _is_range(index: Index, tile: Collection[Var]) -> bool:
    return [index.stride(var) for var in index.vars if var in tile] in ([], [1])


def _dimensions(access: Load, tile: Collection[Var]) -> list[tuple[Index, Extent, Extent]]:
    """Index, size and stride, outermost first. Contiguous dimensions merge where a tile runs across them."""
    buffer = access.buffer
    moving = [dim for dim in zip(access.indices, buffer.extents, buffer.steps) if dim[2] and dim[1] != 1]
    merged: list[tuple[Index, Extent, Extent]] = []
    for index, size, step in sorted(moving, key=lambda dim: largest(dim[2])):
        match merged[-1:]:
            case [(inner, int(length), int(unit))] if (
                isinstance(size, int)
                and step == length * unit
                and not _is_range(inner, tile)
                and not within(inner, length)
            ):
                merged[-1] = index * length + inner, size * length, unit
            case _:
                merged.append((index, size, step))
    return merged[::-1]
