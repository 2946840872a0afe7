"""The short way from Dynamo's graph to ATen's gives what AOTAutograd gives, or declines."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext

from torch_autosched.capture.pure_tracing import static_inputs, traced_if_pure
from torch_autosched.capture.tracing import Tracing
from torch_autosched.graph.nodes import tensors_of
from torch_autosched.ops.decompositions import decompositions


def described(module):
    nodes = list(module.graph.nodes)
    return [
        (
            node.target if node.op == "call_function" else node.op,
            torch.fx.map_arg((node.args, node.kwargs), nodes.index),
            [(t.shape, t.stride(), t.storage_offset(), t.dtype) for t in tensors_of(node)],
        )
        for node in nodes
    ]


def both_ways(function, *args, **options):
    """The graph and its static inputs, from the short way (or None) and from AOTAutograd."""
    found = []

    def keep(graph, _):
        found.append((described(graph), set(TracingContext.get().fw_metadata.static_input_indices)))
        return graph

    def backend(module, inputs):
        pure = traced_if_pure(module, inputs, Tracing())
        found.append(pure and (described(pure), static_inputs(module)))
        aot_module_simplified(module, inputs, keep, decompositions=decompositions())
        return module.forward

    torch.compile(function, backend=backend, fullgraph=True, **options)(*args)
    return found


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.dropout = nn.BatchNorm1d(4), nn.Linear(8, 8), nn.Dropout()

    def forward(self, x):
        heads = self.linear(self.norm(x).transpose(0, 1)).unsqueeze(0)
        mixed = F.scaled_dot_product_attention(heads, heads, heads).reshape(8, -1)
        return F.layer_norm(self.dropout(mixed), (8,)) + torch.tensor([1.0]), torch.rand_like(x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_gives_the_graph_and_the_weights_that_autograd_does(mode):
    model = Block().eval()
    with mode():
        short, long = both_ways(model, torch.randn(2, 4, 8))
    assert short == long and len(short[1]) == 6


@torch.library.custom_op("pure_tracing::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


def under_autocast(x):
    with torch.autocast("cpu"):
        return x @ x


DECLINED = {
    "writes to an input": lambda x: x.add_(1) * 2,
    "writes to an intermediate": lambda x: F.relu(x + 1, inplace=True),
    "writes through out": lambda x: torch.add(x, 1, out=torch.empty(4, 4)),
    "updates statistics": lambda x: F.batch_norm(x, x[0], x[1], training=True),
    "returns a view of an input": lambda x: (x.t(), x + 1),
    "checks for errors": lambda x: torch.inverse(x),
    "calls a custom operator": lambda x: doubled(x) + 1,
    "switches autocast": under_autocast,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("case", DECLINED)
def test_it_declines_a_graph_that(case, mode):
    with mode():
        short, long = both_ways(DECLINED[case], torch.randn(4, 4))
    assert short is None and long


def test_it_declines_gradients_autocast_and_dynamic_sizes():
    def declines(x, **options):
        torch.compiler.reset()
        return both_ways(lambda a: a @ a, x, **options)[0] is None

    assert not declines(torch.randn(4, 4))
    assert declines(torch.randn(4, 4, requires_grad=True))
    assert declines(torch.randn(4, 4), dynamic=True)
    with torch.autocast("cpu"):
        assert declines(torch.randn(4, 4))
