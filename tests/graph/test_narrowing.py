"""Rows that a model never looks at are not computed."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torch_autosched as tas

BATCH, TOKENS, WIDTH = 3, 11, 8


class Head(nn.Module):
    def __init__(self, norm, between, finish):
        super().__init__()
        self.norm, self.between, self.finish = norm, between, finish
        self.up, self.down = nn.Linear(WIDTH, 20), nn.Linear(20, WIDTH, bias=False)
        self.gain = nn.Parameter(torch.randn(1, 1, WIDTH))

    def forward(self, x):
        x = x.sin() + 1
        return self.finish(self.norm(self.between(x + self.down(F.gelu(self.up(self.norm(x)))) * self.gain)))


def same(x):
    return x


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize(
    ("between", "finish", "rows"),
    [
        (same, lambda x: x[:, 0].tanh(), BATCH),
        (same, lambda x: x[:, -1, :] * 2, BATCH),
        (same, lambda x: x[:, 2], BATCH * TOKENS),  # the caller gets a view of all of them
        (same, lambda x: x[:, 0] + x[:, 1], BATCH * TOKENS),
        (same, lambda x: x[1].tanh(), BATCH * TOKENS),
        (lambda x: x - x.mean(1, keepdim=True), lambda x: x[:, 0].tanh(), BATCH * TOKENS),
        (lambda x: F.layer_norm(x, x.shape[1:]), lambda x: x[:, 0].tanh(), BATCH * TOKENS),
        (lambda x: x.reshape(BATCH, WIDTH, TOKENS).mT, lambda x: x[:, 0].tanh(), BATCH * TOKENS),
        (lambda x: x.reshape(TOKENS, BATCH, WIDTH), lambda x: x[:, 1].tanh(), TOKENS),
    ],
)
@torch.no_grad()
def test_only_the_rows_that_matter_are_multiplied(norm, between, finish, rows, database, launches):
    model, x = Head(norm(WIDTH), between, finish).eval(), torch.randn(TOKENS, BATCH, WIDTH).transpose(0, 1)
    fast = tas.optimize(model, (x,), trials=0, library=False, database=database)
    torch.testing.assert_close(fast(x), model(x), check_stride=True)
    products = [task["name"] for task in fast.report.to_dict()["tasks"] if "mm" in task["name"]]
    assert launches and products and all(f"_{rows}x" in name for name in products)
