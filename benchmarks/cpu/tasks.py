"""CPU tasks: ten layers of real models to judge the search on, and drawn ones to train the prior on."""

import random
import tempfile
from dataclasses import replace
from functools import cache, partial
from itertools import count, cycle
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import torch_autosched as tas
from torch_autosched.capture.wrapper import wrapper_of


class Layer(nn.Module):
    """A module and what follows it."""

    def __init__(self, inner, after=None):
        super().__init__()
        self.inner, self.after = inner, after

    def forward(self, x):
        return self.after(self.inner(x)) if self.after else self.inner(x)


def heaviest(function, *args, freeze=False):
    torch.compiler.reset()
    function = function.eval() if isinstance(function, nn.Module) else function
    return tas.extract_tasks(function, args, target="cpu", freeze=freeze)[0]


def linear(m, n, k, after=None, freeze=True, bias=True):
    return heaviest(Layer(nn.Linear(k, n, bias), after), torch.randn(m, k), freeze=freeze)


def matmul(*shape):
    *batch, m, n, k = shape
    return heaviest(torch.matmul, torch.randn(*batch, m, k), torch.randn(*batch, k, n))


def convolution(
    side, inputs, outputs, window, stride=1, groups=1, freeze=True, layout=torch.channels_last, after=F.relu
):
    layer = Layer(nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups), after)
    x = torch.randn(1, inputs, side, side)
    return heaviest(layer.to(memory_format=layout), x.to(memory_format=layout), freeze=freeze)


def convolution_gradient(wanted, batch, side, inputs, outputs, window, stride):
    """Of the "input" or the "weights", with the layouts that a training graph has."""

    def gradient(grad, x, weight):
        geometry = [stride] * 2, [window // 2] * 2, [1, 1], False, [0, 0], 1
        mask = [wanted == "input", wanted == "weights", False]
        of_input, of_weights, _ = torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, mask)
        return of_input if wanted == "input" else of_weights.clone(memory_format=torch.contiguous_format)

    shapes = (batch, outputs, *[-(-side // stride)] * 2), (batch, inputs, side, side)
    images = (torch.randn(shape).to(memory_format=torch.channels_last) for shape in shapes)
    return heaviest(gradient, *images, torch.randn(outputs, inputs, window, window))


def joined(layers, image):
    """The one task of all the layers, which a search of the graph would try."""
    torch.compiler.reset()
    layers, image = layers.eval().to(memory_format=torch.channels_last), image.to(memory_format=torch.channels_last)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        fast = tas.optimize(layers, (image,), freeze=True, trials=0, database=Path(folder, "empty.sqlite"))
    alternatives = wrapper_of(fast).session.graphs[0].extraction.alternatives
    (site,) = alternatives.sites_of(max(alternatives.regions(), key=lambda region: len(region.sites)))
    return replace(site.task, model_weight_bytes=16 << 20)


def attention(heads, tokens, width, causal=False):
    def attend(*qkv):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), is_causal=causal)

    return heaviest(attend, *(torch.randn(1, tokens, heads, width) for _ in "qkv"))


def residual_norm(rows, width):
    def normalised(x, residual, weight, bias):
        return F.layer_norm(x + residual, (width,), weight, bias)

    return heaviest(normalised, *(torch.randn(shape) for shape in [(rows, width)] * 2 + [width] * 2))


def rowwise(function, rows, width):
    return heaviest(function, torch.randn(rows, width))


# Frozen, so that oneDNN's prepacked weights are a fair rival.
REAL = {
    "MiniLM up + GELU": lambda: linear(128, 1536, 384, F.gelu),
    "BERT down": lambda: linear(512, 768, 3072),
    "GPT-2 QKV": lambda: linear(128, 2304, 768),
    "ViT output": lambda: linear(197, 768, 768),
    "SmolLM2 down": lambda: linear(32, 576, 1536, bias=False),
    "ResNet 3x3": lambda: convolution(28, 128, 128, 3),
    "ResNet 1x1": lambda: convolution(14, 1024, 256, 1),
    "ViT attention": lambda: attention(12, 197, 64),
    "BERT add + norm": lambda: residual_norm(512, 768),
    "GPT-2 log-softmax": lambda: rowwise(lambda x: x.log_softmax(-1), 32, 50257),
}

_ROWS = (8, 16, 24, 49, 64, 77, 100, 160, 256, 257, 384, 577, 640, 1024)
_WIDTHS = (64, 128, 192, 256, 320, 448, 512, 640, 896, 1000, 1024, 1280, 2048, 2560, 4096)
_CHANNELS = (32, 48, 64, 96, 160, 192, 320, 384, 512, 640)
_NARROW_CHANNELS = (8, 16, 24, 32, 40, 48, 72, 88, 120)
_SIDES = (8, 10, 12, 16, 20, 24, 40, 48, 64, 96)
_ROW_FUNCTIONS = (
    lambda x: x.softmax(-1),
    lambda x: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6),
    lambda x: x.sum(0),
    lambda x: F.silu(x) * x,
    lambda x: x.t().contiguous(),
)
_FEWEST_FLOPS, _MOST_FLOPS = 1e7, 2e9


def drawn(seed):
    """Endless tasks. Their numbers of rows and tokens, and their images' sides, are none of those in `REAL`."""
    pick = random.Random(seed).choice

    def some_linear():
        return linear(pick(_ROWS), pick(_WIDTHS), pick(_WIDTHS), pick([None, F.gelu, F.relu]), pick([True, False]))

    def some_convolution():
        sizes = pick([7, 10, 16, 20, 32, 40, 64]), pick(_CHANNELS), pick(_CHANNELS), pick([1, 3, 3])
        layout = pick([torch.channels_last, torch.contiguous_format])
        return convolution(*sizes, pick([1, 1, 2]), freeze=pick([True, True, False]), layout=layout)

    def some_pointwise_convolution():
        """Of a mobile network, whose weights stay in the last cache."""
        narrow, side = pick(_NARROW_CHANNELS), pick(_SIDES)
        sizes = pick([(narrow, 4 * narrow), (4 * narrow, narrow), (narrow, 6 * narrow), (6 * narrow, narrow)])
        task = convolution(side, *sizes, 1, after=pick([F.relu6, F.silu, None]))
        return replace(task, model_weight_bytes=pick([4, 16]) << 20)

    def some_depthwise_convolution():
        channels, window, stride = pick(_CHANNELS), pick([3, 3, 5]), pick([1, 1, 2])
        return convolution(pick(_SIDES), channels, channels, window, stride, channels, after=pick([F.relu6, F.silu]))

    def some_chain():
        narrow, window, stride = pick(_NARROW_CHANNELS[:6]), pick([3, 3, 5]), pick([1, 1, 2])
        wide, activation = pick([4, 6]) * narrow, pick([nn.ReLU6, nn.SiLU])
        layers = [nn.Conv2d(narrow, wide, 1), activation()]
        layers += [nn.Conv2d(wide, wide, window, stride, window // 2, groups=wide), activation()]
        layers += pick([[], [], [nn.Conv2d(wide, narrow, 1)]])
        return joined(nn.Sequential(*layers), torch.randn(1, narrow, *[pick(_SIDES)] * 2))

    products = [
        some_linear,
        some_convolution,
        some_linear,
        lambda: attention(pick([4, 6, 8, 16]), pick(_ROWS[3:]), pick([32, 64, 128]), pick([True, False])),
        some_linear,
        some_convolution,
        some_pointwise_convolution,
        some_pointwise_convolution,
        some_chain,
        lambda: matmul(*pick([(), (), (6,)]), pick(_ROWS), pick(_WIDTHS), pick(_WIDTHS)),
    ]
    others = [
        lambda: rowwise(pick(_ROW_FUNCTIONS), pick(_ROWS[4:]), pick(_WIDTHS[3:])),
        lambda: residual_norm(pick(_ROWS[4:]), pick(_WIDTHS[3:])),
        lambda: rowwise(pick(_ROW_FUNCTIONS), pick(_ROWS[:4]), pick([8192, 32000])),
        lambda: linear(1, pick(_WIDTHS[5:]), pick(_WIDTHS[5:]), freeze=False),
        lambda: convolution(pick([128, 160, 256]), 3, pick([16, 32, 64]), pick([3, 7]), 2),
    ]
    for turn in count():
        for make in products:
            yield next(task for _ in count() if _FEWEST_FLOPS <= (task := make()).program.flops <= _MOST_FLOPS)
        yield some_depthwise_convolution()
        yield from (others[(2 * turn + n) % len(others)]() for n in range(2))


def drawn_for_training(seed):
    """Endless tasks of backward passes, whose sums over a batch are far longer than any in inference."""
    pick = random.Random(seed).choice

    def some_gradient(wanted, window):
        sizes = pick([4, 6, 12, 16]), pick(_SIDES), pick(_CHANNELS), pick(_CHANNELS)
        return convolution_gradient(wanted, *sizes, window, pick([1, 1, 1, 2]))

    def some_linear_gradient():
        rows = pick([640, 1536, 3072, 6000])
        return heaviest(lambda grad, x: grad.t() @ x, *(torch.randn(rows, pick(_WIDTHS)) for _ in range(2)))

    kinds = [("weights", 1), ("weights", 3), ("weights", 1), ("weights", 3), ("weights", 1), ("input", 1), ("input", 3)]
    for make in cycle([*(partial(some_gradient, *kind) for kind in kinds), some_linear_gradient]):
        yield next(task for _ in count() if 20 * _FEWEST_FLOPS <= (task := make()).program.flops <= 2 * _MOST_FLOPS)


def with_onednn(task):
    """The task with oneDNN's fused kernel as its library call, on weights packed beforehand. None if there is none."""
    ops, shapes = torch.ops.mkldnn, [buffer.shape for buffer in task.program.inputs]
    if not task.weights or not torch.backends.mkldnn.is_available():
        return None
    (x,) = (n for n in range(len(shapes)) if n not in task.weights)
    weight, *bias = sorted(task.weights, key=lambda n: -len(shapes[n]))
    activation = next((name for name in ("gelu", "relu") if name in task.name), "none")
    fused = activation, [], "none" if activation == "gelu" else ""
    geometry = [shapes[weight][-1] // 2] * 2, [1, 1], [1, 1], 1  # padding, stride, dilation and groups

    @cache  # by the tensor's identity
    def packed(tensor):
        if tensor.dim() == 2:
            return ops._reorder_linear_weight(tensor.t(), shapes[x][0])
        return ops._reorder_convolution_weight(tensor, *geometry, shapes[x])

    def call(*inputs):
        operands = inputs[x], packed(inputs[weight]), inputs[bias[0]] if bias else None
        if len(shapes[x]) == 2:
            return ops._linear_pointwise(*operands, *fused)
        return ops._convolution_pointwise(*operands, *geometry, *fused)

    return replace(task, library=call)
