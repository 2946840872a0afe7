"""A slice of the large layers, and those that come near a limit."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fuzzer.large_layers import failures_of, failures_of_seed

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
NEAR_A_LIMIT = {
    "filters of a late layer": (partial(F.conv2d, padding=1), (8, 512, 7, 7), (512, 512, 3, 3)),
    "narrow groups": (partial(F.conv2d, padding=1, groups=8), (1, 1280, 224, 224), (32, 160, 3, 3)),
    "three channels a group": (partial(F.conv2d, stride=2, padding=8, groups=8), (8, 24, 224, 224), (32, 3, 16, 16)),
    "groups that cut a tile short": (partial(F.conv2d, padding=8, groups=8), (1, 64, 224, 224), (96, 8, 16, 16)),
    "long depthwise sums": (
        partial(F.conv_transpose2d, stride=2, padding=8, groups=24),
        (1, 24, 57, 57),
        (24, 1, 16, 16),
    ),
    "wide heads": (lambda q, k: F.scaled_dot_product_attention(q, k, k), (1, 1, 8192, 256), (1, 1, 8192, 256)),
    "an epilogue through a view": (
        lambda x, w: torch.einsum("bkm,bkhn->hmn", x, w).relu(),
        (3, 4096, 3000),
        (3, 4096, 3, 768),
    ),
}
_ONCE_FAILED = [86000030]  # seeds


@pytest.mark.parametrize("name", NEAR_A_LIMIT)
def test_a_layer_near_a_limit_has_schedules(name):
    layer, *shapes = NEAR_A_LIMIT[name]
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        assert failures_of(layer, shapes, dtype, is_trained=True) == []


@pytest.mark.slow
def test_random_large_layers_have_schedules():
    assert [failure for seed in (*range(25), *_ONCE_FAILED) for failure in failures_of_seed(seed)] == []
