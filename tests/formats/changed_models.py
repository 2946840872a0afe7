"""Models whose tasks have changed since the first release exported `kernels-1-changed-*.json` for them."""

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


class Decoder(nn.Module):
    """Its projections are one task now on a GPU, its cache is written by a kernel, and its loss stores no cast."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(24, 32), nn.RMSNorm(32, 1e-5)
        self.q, self.k, self.gate, self.up = (nn.Linear(32, 32, bias=False) for _ in range(4))
        self.head = nn.Linear(32, 24)

    def forward(self, ids, labels, turn, cache, at):
        x = self.norm(self.embedding(ids))
        q, k = (t * turn + torch.cat([-t[:, 16:], t[:, :16]], -1) for t in (self.q(x), self.k(x)))
        cache.index_copy_(0, at, k)
        x = (q @ cache.t()).softmax(-1) @ cache
        logits = self.head(nn.functional.silu(self.gate(x)) * self.up(x))
        return nn.functional.cross_entropy(logits.double(), labels)


def build_decoder():
    torch.manual_seed(0)
    ids, labels = torch.randint(24, (2, 3))
    return Decoder().eval(), (ids, labels, torch.randn(3, 32), torch.randn(10, 32), torch.tensor([4, 7, 5]))


class Residual(nn.Module):
    """With a dynamic batch and length, its activation and its residual are epilogues now."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(16, 32), nn.Linear(32, 16), nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(x + self.down(nn.functional.gelu(self.up(x))))


def build_residual():
    torch.manual_seed(0)
    return Residual().eval(), (torch.randn(3, 13, 16),)
