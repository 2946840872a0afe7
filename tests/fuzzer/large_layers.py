"""Layers at the sizes of real models, where kernels meet limits that small programs never reach.

    PYTHONPATH=tests python -m fuzzer.large_layers FIRST COUNT

Their tensors are fake, and nothing runs. Each of their tasks must have a default schedule that lowers.
"""

import random
import sys
import warnings

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_autosched as tas
from torch_autosched.search.space.default import default_schedule

TARGETS = {"cpu": None, "cuda": "sm_90"}
EPILOGUES = [
    lambda y: y,
    lambda y: y.relu(),
    lambda y: y.transpose(1, -1).contiguous(),
    lambda y: y.flatten(1) * 2,
    lambda y: F.gelu(y).mean(-1),
    lambda y: y.movedim(1, -1).flatten(0, -2).softmax(-1),
]


def convolution(pick):
    rank, is_transposed = pick([1, 2, 2, 2, 3]), pick([False] * 4 + [True])
    inputs, outputs = pick([3, 24, 64, 96, 320, 512, 1280]), pick([3, 32, 96, 256, 512, 2048])
    groups = pick([1, 1, 1, inputs, 8 if inputs % 8 == outputs % 8 == 0 else 1])
    outputs = inputs if groups == inputs else outputs
    window = pick([1, 2, 3, 3] if rank == 3 else [1, 2, 3, 3, 5, 7, 16])
    stride, padding = pick([1, 1, 2, window]), pick([0, window // 2])
    size = max(window, pick({1: [50, 3000, 16000], 2: [7, 14, 28, 57, 224], 3: [5, 16, 33]}[rank]))
    filters = (inputs, outputs // groups) if is_transposed else (outputs, inputs // groups)
    convolve = getattr(F, f"conv{'_transpose' * is_transposed}{rank}d")
    shapes = (pick([1, 2, 8]), inputs, *[size] * rank), (*filters, *[window] * rank)
    return lambda x, w: convolve(x, w, None, stride, padding, groups=groups), shapes


def product(pick):
    sizes = {"b": pick([1, 3, 16]), "h": pick([1, 3, 12])} | {n: pick([1, 7, 49, 197, 768, 3000, 4096]) for n in "mnk"}
    equation = pick(["bhmk,bhkn->bhmn", "bmhk,hkn->bmhn", "bmk,hnk->bhmn", "bkm,bkhn->hmn"])
    shapes = [[sizes[name] for name in operand] for operand in equation.partition("-")[0].split(",")]
    return lambda x, w: torch.einsum(equation, x, w), shapes


def rows(pick):
    shape, dim = [pick([1, 3, 32]), pick([32, 320, 4096]), pick([7, 1000, 70000])], pick([1, 2, 2])
    layers = [
        lambda x: x.softmax(dim),
        lambda x: x.log_softmax(dim),
        lambda x: x.cumsum(dim),
        lambda x: x.topk(3, dim)[0],
        lambda x: x.max(dim, keepdim=True)[0] + x.argmin(dim, keepdim=True),
        lambda x: F.normalize(x, dim=dim),
        lambda x: F.group_norm(x, 8),
        lambda x: F.layer_norm(x, shape[dim:]),
        lambda x: F.batch_norm(x, None, None, training=True),
        F.instance_norm,
    ]
    layer = pick(layers)
    return lambda x, w: layer(x.sin() + w), (shape, (shape[1], 1))


def attention(pick):
    outer, width, is_causal = (pick([1, 4]), pick([1, 12])), pick([32, 80, 256, 512]), pick([False, True])
    shapes = (*outer, pick([1, 49, 1500, 8192]), width), (*outer, pick([77, 1500, 8192]), width)
    return lambda q, k: F.scaled_dot_product_attention(q, k, k * 2, is_causal=is_causal), shapes


def resizing(pick):
    window, channels, size = pick([2, 3, 7, 13]), pick([4, 64, 1024]), pick([14, 56, 513])
    layers = [
        lambda x: F.max_pool2d(x, window, 2, window // 2),
        lambda x: F.avg_pool2d(x, window),
        lambda x: F.adaptive_avg_pool2d(x, window),
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda x: F.interpolate(x, size=window * 5, mode="bicubic", antialias=True),
        lambda x: F.pixel_shuffle(x, 2),
    ]
    layer = pick(layers)
    return lambda x, w: layer(x * w), ((pick([1, 8]), channels, size, size), (channels, 1, 1))


def failures_of(layer, shapes, dtype=torch.float32, is_trained=False, is_channels_last=False):
    torch.compiler.reset()
    with FakeTensorMode(), warnings.catch_warnings():
        warnings.simplefilter("error", tas.FallbackWarning)
        x, w = (torch.empty(shape, dtype=dtype) for shape in shapes)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last else x
        args = x.requires_grad_(is_trained), w.requires_grad_(is_trained)
        tasks = [task for kind, arch in TARGETS.items() for task in tas.extract_tasks(layer, args, None, kind, arch)]
    failures = []
    for task in tasks:
        try:
            default_schedule(task, predicts=False)
        except tas.AutoschedError as error:
            failures.append(str(error))
    return failures


def failures_of_seed(seed):
    pick = random.Random(seed).choice
    layer, shapes = pick([convolution] * 3 + [product, rows, attention, resizing])(pick)
    epilogue, dtype = pick(EPILOGUES), pick([torch.float32] * 3 + [torch.bfloat16, torch.float64])
    is_trained, is_channels_last = pick([False, True, True]), pick([False, False, True])
    return failures_of(lambda x, w: epilogue(layer(x, w)), shapes, dtype, is_trained, is_channels_last)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failed = 0
    for seed in range(first, first + count):
        for failure in failures_of_seed(seed):
            print(f"seed {seed}: {failure}", flush=True)
            failed += 1
    print(f"{count} layers, {failed} tasks without a schedule")
    sys.exit(bool(failed))
