"""The backward pass of `flex_attention`, which PyTorch has only on a GPU."""

import math

import pytest
import torch
from helpers import run_simulated
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torch_autosched as tas
from torch_autosched.capture.substitutes import flex_attention as substitute

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def is_seen(b, h, i, j):
    return (j < i) & (j > i - 20)  # the first query sees no key


def spelt_out(q, k, v, slopes):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    i, j = torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)
    scores = (q @ k.mT / 4 + slopes[:, None, None] * (j - i)).masked_fill(~is_seen(0, 0, i, j), -math.inf)[:, :, 1:]
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def with_gradients(function, *args):
    output, log_total = function(*args)
    return output, log_total, *torch.autograd.grad(output.sin().sum() + log_total.cos().sum(), args)


@pytest.mark.filterwarnings("ignore:return_lse is deprecated", "ignore:flex_attention called without")
def test_gradients_reach_the_operands_and_what_the_score_function_reads(database, launches, monkeypatch):
    monkeypatch.setattr(substitute, "PANEL_SCORES", 0)
    monkeypatch.setattr(substitute, "FEWEST_PANEL_ROWS", 24)
    shapes = (1, 2, 40, 16), (1, 1, 40, 16), (1, 1, 40, 16), (2,)
    args = tuple(torch.randn(shape, device="cuda", requires_grad=True) for shape in shapes)
    mask = create_block_mask(is_seen, None, None, 40, 40, "cuda", BLOCK_SIZE=8)

    def attend(q, k, v, slopes):
        def biased(score, b, h, i, j):
            return score + slopes[h] * (j - i)

        output, log_total = flex_attention(q, k, v, biased, mask, enable_gqa=True, return_lse=True)
        return output[:, :, 1:], log_total[:, :, 1:]

    fast = tas.optimize(attend, args, trials=0, library=False, database=database)
    launches.clear()
    torch.testing.assert_close(with_gradients(fast, *args), with_gradients(spelt_out, *args), rtol=1e-4, atol=1e-4)
    assert launches and not fast.report.fallbacks


PEAK = """
import sys, torch
from torch.nn.attention.flex_attention import flex_attention

def attend(q, k, v):
    return flex_attention(q, k, v, lambda score, b, h, i, j: torch.where(j <= i, score.tanh(), -torch.inf))

fast = torch.compile(attend, backend="autosched", options={"trials": 0, "library": False}, dynamic=False)
for length in (1024, 2048):
    args = [torch.empty(4, 8, length, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True) for _ in range(3)]
    fast(*args).sum().backward()
    torch.cuda.reset_peak_memory_stats()
    fast(*args).sum().backward()
    print(torch.cuda.max_memory_allocated() >> 20)
"""


def test_memory_grows_with_the_length_and_not_with_its_square():
    short, long = map(int, run_simulated("-c", PEAK, SIM_DRY="1").split())
    assert long < 2.3 * short and long < 1024  # of which one float32 copy of the scores would take half
