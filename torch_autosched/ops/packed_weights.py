"""Where PyTorch's 4-bit products keep each weight. It documents neither layout, and the CPU's follows the processor."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import product
from typing import NamedTuple

import torch

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Expr, contiguous_strides
from torch_autosched.lowering.ir.index import Extent, Index, as_index
from torch_autosched.ops.conditions import below, narrow_position
from torch_autosched.ops.definition import Operand
from torch_autosched.ops.functions import where
from torch_autosched.torch_internals import without_modes


class Unpacking(NamedTuple):
    code: Callable[[Index, Index], Expr]  # from 0 to 15, of a column of the result and a term
    dimension_order: tuple[int, int]  # of those two, from the outermost in memory


def _four_bits(word: Expr, number: Index) -> Expr:
    return (word.to(DType.int32) >> narrow_position(number * 4)) & 15


def _require_contiguous(packed: Operand, depth: Extent) -> int:
    if packed.buffer.run_time or not isinstance(depth, int):
        raise DefinitionError("its weights have a size that is known only at run time")
    dims = zip(packed.shape, packed.buffer.strides, contiguous_strides(packed.buffer.shape))
    if any(size > 1 and stride != dense for size, stride, dense in dims):
        raise DefinitionError("it needs contiguous weights")
    return depth


class _Strips(NamedTuple):
    """Columns go in strips of `width`. A byte holds two of them: neighbours, or else one from each half."""

    width: int
    pairs_neighbours: bool

    def place(self, column: Index, term: Index, depth: int, start: Index) -> tuple[Index, Index]:
        """The byte, and which half of it, where the strip begins at the column `start`."""
        half, within = self.width // 2, column % self.width
        byte, which = (within // 2, within % 2) if self.pairs_neighbours else (within % half, within // half)
        return start * (depth // 2) + term * half + byte, which


@cache
def _strips_of_this_processor() -> _Strips:
    """Found by having PyTorch pack some weights."""
    width, depth = 128, 2
    with without_modes():
        codes = torch.randint(16, (width, depth), generator=torch.Generator().manual_seed(0), device="cpu").int()
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1).flatten().tolist()
        expected = codes.tolist()

    def fits(strips: _Strips, j: int, k: int) -> bool:
        byte, which = strips.place(as_index(j), as_index(k), depth, as_index(j - j % strips.width))
        return packed[byte.constant] >> 4 * which.constant & 15 == expected[j][k]

    for strips in map(_Strips._make, product((64, 32), (False, True))):
        if all(fits(strips, j, k) for j, k in product(range(width), range(depth))):
            return strips
    raise DefinitionError("this PyTorch packs 4-bit weights in an unknown way")


def cpu_unpacking(packed: Operand, terms: Extent) -> Unpacking:
    """Columns that fill no whole strip make a narrower one, of neighbours."""
    depth, strips, width = _require_contiguous(packed, terms), _strips_of_this_processor(), packed.shape[0]
    if packed.shape != (width, depth // 2) or width % 16:
        raise DefinitionError("it needs a multiple of 16 rows of weights, each as long as the input's")
    flat = Operand(packed.buffer, (width * depth // 2,), ((1,), 0))
    in_whole_strips = width - width % strips.width

    def code(j: Index, k: Index) -> Expr:
        def read(layout: _Strips, column: Index, start: Index) -> Expr:
            byte, which = layout.place(column, k, depth, start)
            return _four_bits(flat.anywhere([byte]), which)

        ordinary = read(strips, j, j // strips.width * strips.width)
        if in_whole_strips == width:
            return ordinary
        last = read(_Strips(width - in_whole_strips, True), j % strips.width, as_index(in_whole_strips))
        return where(below(j // strips.width, width // strips.width), ordinary, last)

    return Unpacking(code, (1, 0))


def gpu_unpacking(packed: Operand, terms: Extent) -> Unpacking:
    """As the 32 threads of a warp hold 8 columns for NVIDIA's tensor cores, with 8 terms in each int32."""
    depth = _require_contiguous(packed, terms)
    if torch.version.hip:
        raise DefinitionError("PyTorch packs 4-bit weights otherwise for AMD's GPUs")
    _, blocks, threads, words = packed.shape
    if threads != 32 or words not in (1, 2, 4) or blocks * words * 32 != depth:
        raise DefinitionError("it needs weights from _convert_weight_to_int4pack, as long as the input's rows")

    def code(j: Index, k: Index) -> Expr:
        word = packed[j // 8, k // (32 * words), j % 8 * 4 + k % 8 // 2, k // 32 % words]
        return _four_bits(word, k % 32 // 8 + k % 2 * 4)

    return Unpacking(code, (0, 1))
