"""The hand-written kernel whose winners are in the fixtures. An edit to it would be a miss."""

import torch
import triton
import triton.language as tl

import torch_autosched as tas

SHIFT = tl.constexpr(0.5)


@triton.jit
def shifted(x):
    return x + SHIFT


@tas.autotune(knobs={"BLOCK": [16, 32], "KIND": [tl.float32, tl.float64]}, key=["size", "factors"])
@triton.jit
def scale(x, size, factors: tl.constexpr, BLOCK: tl.constexpr, KIND: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + places, shifted(tl.load(x + places, places < size).to(KIND)) * factors[0], places < size)


def arguments():
    return torch.ones(40), 40, (2, 3)
