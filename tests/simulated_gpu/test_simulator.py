"""The simulator itself. All but the last hold on a real GPU too, which keeps it honest."""

import pytest
import torch
import torch.nn.functional as F
from helpers import in_float64, run_simulated
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.gpu
BACK_ENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


def results_and_gradients(function, *args):
    args = [arg.detach().requires_grad_() for arg in args]
    result = function(*args)
    slope = torch.linspace(-1, 1, result.numel()).view(result.shape).half().to(result)
    return result, *torch.autograd.grad(result, args, slope)


def assert_like_the_cpu(function, args, tolerance):
    actual = results_and_gradients(function, *(arg.cuda() for arg in args))
    with sdpa_kernel(SDPBackend.MATH):
        expected = in_float64(lambda *wide: results_and_gradients(function, *wide), *args)
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.cpu() - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize("back_end", BACK_ENDS, ids=lambda back_end: back_end.name)
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_and_its_gradients(back_end, is_causal):
    key_heads = 4 if back_end is SDPBackend.EFFICIENT_ATTENTION else 2
    args = [torch.randn(2, heads, 40, 64).half() for heads in (4, key_heads, key_heads)]
    with sdpa_kernel(back_end):
        attend = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)  # noqa: E731
        assert_like_the_cpu(attend, args, 2e-3)


def test_the_gradient_of_attentions_bias():
    args = [*(torch.randn(2, 2, 32, 64) for _ in range(3)), torch.randn(2, 2, 32, 32)]
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert_like_the_cpu(F.scaled_dot_product_attention, args, 1e-4)


def test_attentions_backward_pass_repeats_its_dropout():
    q, k = torch.randn(2, 1, 1, 32, 32, device="cuda")
    v = torch.eye(32, device="cuda")[None, None].requires_grad_()
    weights = F.scaled_dot_product_attention(q, k, v, dropout_p=0.5)
    assert 0.4 < (weights == 0).float().mean() < 0.6
    torch.testing.assert_close(torch.autograd.grad(weights, v, v)[0], weights.mT)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, w: F.rms_norm(x, [8], w, 1e-5),
        lambda x, w: F.layer_norm(x, [8], w, w),
        lambda x, w: F.batch_norm(x, None, None, w, w, training=True),
    ],
    ids=["rms", "layer", "batch"],
)
def test_norms_and_their_gradients(norm):
    assert_like_the_cpu(norm, [torch.randn(4, 8, 3, 8), torch.randn(8)], 1e-5)


def test_a_graph_does_its_work_only_when_it_is_replayed():
    total, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = total.add_(1) * 2
    assert not total.any()
    graph.replay()
    graph.replay()
    assert doubled.tolist() == [4] * 4


CARDS = """
import subprocess, sys, pytest, torch
from simulated_gpu import card

held = torch.ones(60 << 30, dtype=torch.uint8, device="cuda:1")
assert [torch.cuda.mem_get_info(index)[0] >> 30 for index in (0, 1)] == [80, 20]
subprocess.run([sys.executable, "-c", "from simulated_gpu import card; print(card.bytes_used_by_others(1) >> 30)"])
with pytest.raises(torch.OutOfMemoryError):
    held.clone()
torch.nn.init.trunc_normal_(torch.empty(8, device="cuda"))
image = torch.ones(2, 8, 16, 16, device="cuda").contiguous(memory_format=torch.channels_last)
print(torch.conv2d(image, torch.ones(8, 8, 3, 3, device="cuda")).stride(1))
with pytest.raises(RuntimeError, match="same device"):
    image + held[:16]
with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="when stream is capturing"):
    image.sum().item()
"""


@pytest.mark.slow
def test_a_dry_run_on_two_cards_that_processes_share():
    assert run_simulated("-c", CARDS, SIM_DRY="1", SIM_GPUS="2", SIM_MIB=str(80 << 10)).split() == ["60", "1"]
