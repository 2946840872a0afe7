"""CUDA's 4-bit product with its packing, and its float8 product, which takes more kinds of scale than the CPU's."""

import torch

aten = torch.ops.aten
_SHIFTS = 4 * torch.arange(8)


def _pack(pairs, inner_tiles):
    """Each byte of `pairs` holds two terms, the first in its high half.

    Of each 32 terms of a column, four threads hold 8 each in an int32: the even ones, and above them the odd ones.
    """
    codes = torch.stack([pairs >> 4, pairs & 15], -1).long()
    # tiles of columns, column, blocks of terms, word, quarter of the 32 terms, thread, parity
    codes = codes.view(len(pairs) // 8, 8, -1, inner_tiles // 2, 4, 4, 2).permute(0, 2, 1, 5, 3, 6, 4)
    return (codes.flatten(-2) << _SHIFTS).sum(-1).int().flatten(2, 3).contiguous()


def _product_with_4_bits(x, packed, group, scales_and_zeros):
    tiles, blocks, _, words = packed.shape
    codes = (packed[..., None] >> _SHIFTS & 15).view(tiles, blocks, 8, 4, words, 2, 4).permute(0, 2, 1, 4, 6, 3, 5)
    scales, zeros = scales_and_zeros.float().permute(2, 1, 0)[..., None]
    weights = ((codes.reshape(8 * tiles, -1, group) - 8) * scales + zeros).to(x.dtype)
    return (x.float() @ weights.flatten(1).float().T).to(x.dtype)


def _scaled(factor, scales):
    for dim in range(2) if scales.numel() > 1 else ():
        if scales.shape[dim] not in (1, factor.shape[dim]):
            scales = scales.repeat_interleave(128, dim).narrow(dim, 0, factor.shape[dim])
    return factor.double() * scales


def _scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    return (_scaled(a, scale_a) @ _scaled(b, scale_b) + (0 if bias is None else bias)).to(out_dtype or a.dtype)


OPERATORS = {
    aten._convert_weight_to_int4pack.default: _pack,
    aten._weight_int4pack_mm.default: _product_with_4_bits,
    aten._scaled_mm.default: _scaled_mm,
}
