"""One small kernel that can be made to go wrong in many ways."""

import os

import pytest
import torch
import triton
import triton.language as tl

import torch_autosched as tas

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED else "cuda"
needs_triton = [] if IS_INTERPRETED else [pytest.mark.gpu]


@triton.jit
def double(x, out, size, BLOCK: tl.constexpr, FLAW: tl.constexpr = None):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < size
    tl.static_assert(FLAW != "does not compile")
    if FLAW == "skips the end":
        inside = places < size - 3
    if FLAW == "overruns":
        inside = places < size + 8
    if FLAW == "reads far away":
        x += 1 << 42
    values = tl.load(x + places, inside)
    if FLAW == "hangs":
        while tl.load(x, volatile=True) != 12345:
            values += 1
    tl.store(out + places, values * (2.02 if FLAW == "inexact" else 2.0), inside)


def config(block, flaw=None, **more):
    return triton.Config({"BLOCK": block, "FLAW": flaw}, **more)


GOOD = [config(16), config(32)]


def tuned(configs=GOOD, **options):
    return tas.autotune(configs, ["size"], **options)(double)


def launch(kernel, size=1000, holds_the_answer=False):
    """Checks the result, and returns the report's latest row."""
    x = torch.randn(size, device=DEVICE)
    out = 2 * x if holds_the_answer else torch.full_like(x, 7)
    kernel[lambda meta: (triton.cdiv(size, meta["BLOCK"]),)](x, out, size)
    assert torch.equal(out, 2 * x)
    return rows()[-1] if rows() else None


def rows():
    return tas.report().to_dict()["configs"]
