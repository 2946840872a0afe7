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


class Messages(nn.Module):
    """All but its linear layer stayed with PyTorch, and has kernels now."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 8)

    def forward(self, x, target, image):
        gathered = x.new_zeros(5, 8).index_add(0, target, self.linear(x))
        return gathered.cumsum(0).logsumexp(1), nn.functional.pad(image, (1, 2, 1, 2), "reflect").round()


def build_messages(rows=12):
    torch.manual_seed(0)
    return Messages().eval(), (torch.randn(rows, 6), torch.randint(5, (rows,)), torch.randn(2, 3, 4, 4))


def training_step(model, ids):
    model.zero_grad()
    model(ids).backward()
    return [parameter.grad for parameter in model.parameters()]


class Learner(nn.Module):
    """What its forward pass saves, its attention's gradients and its loss are other tasks now."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(24, 32), nn.LayerNorm(32)
        self.qkv, self.head = nn.Linear(32, 96), nn.Linear(32, 24)

    def forward(self, ids):
        q, k, v = self.qkv(self.norm(self.embedding(ids))).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return nn.functional.cross_entropy(self.head(nn.functional.gelu(mixed)).flatten(0, 1), ids.flatten())


def build_learner():
    torch.manual_seed(0)
    return Learner(), (torch.randint(24, (3, 7)),)


class Quantised(nn.Module):
    """Its frozen weights were widened once, and are now unpacked by their product."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-128, 128, (24, 32), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(24, 1) / 128)

    def forward(self, x):
        return nn.functional.linear(x, self.codes.float() * self.scales).relu()


def build_quantised(rows=12):
    torch.manual_seed(0)
    return Quantised().eval(), (torch.randn(rows, 32),)


class Greedy(nn.Module):
    """Its long rows are searched block by block now."""

    def forward(self, logits):
        return (logits * 2).argmax(1)


def build_greedy():
    torch.manual_seed(0)
    return Greedy(), (torch.randn(2, 20000),)


def build_blur():
    """Its image was converted to channels-last, and is now left as it is."""
    torch.manual_seed(0)
    return nn.Conv2d(4, 4, 3, padding=1, groups=4).eval(), (torch.randn(1, 4, 96, 96),)
