"""Models whose tasks have changed since `kernels-1-changed-tasks.json` was exported for them."""

import torch
from torch import nn


class Levels(nn.Module):
    """Its logarithms have definitions of their own now, and its norm keeps the input's layout."""

    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.GroupNorm(2, 8), nn.Linear(6, 16)

    def forward(self, images, x):
        return self.norm(images), (self.linear(x).abs() + 1).log2(), (x * x + 1).log10().sum(0), (x.t() @ x).relu()


def build(rows=12, dtype=torch.float32):
    torch.manual_seed(0)
    images = torch.randn(2, 8, 5, 3, dtype=dtype).contiguous(memory_format=torch.channels_last)
    return Levels().eval().to(dtype), (images, torch.randn(rows, 6, dtype=dtype))
