"""Every design space for the CPU's special forms gives the right answer, with its guess and with other decisions."""

from dataclasses import replace
from itertools import count, islice

import pytest
import torch
from helpers import assert_matches, in_float64
from torch import nn
from torch.nn import functional as F

import torch_autosched as tas
from torch_autosched.lowering.backends.cpu.hardware import Cpu
from torch_autosched.lowering.backends.host import processor
from torch_autosched.lowering.runtime.launcher import allocate

AVX2 = Cpu(32, 16, 2, ("-mavx2", "-mfma"))


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.fixture(params=["native", "avx2"])
def limits(request):
    if request.param == "avx2" and "avx2" not in processor().features:
        pytest.skip("this processor has no AVX2")
    return AVX2 if request.param == "avx2" else None


def task_of(model, x, limits, freeze=True, **changes):
    (task,) = tas.extract_tasks(model.eval(), (x,), target="cpu", freeze=freeze)
    return replace(task, target=replace(task.target, limits=replace(limits or task.target.cpu, **changes)))


def kernels(task, marker, drawn=2):
    """Those of each space whose trace has `marker` in it."""
    context = tas.TuneContext(task)
    spaces = [space for space in context.generate_design_spaces() if marker in str(space.trace)]
    assert spaces
    for space in spaces:
        others = filter(None, (context.replay(space.trace, resample=True) for _ in count()))
        yield tas.build(space)
        yield from (tas.build(c.schedule) for c in islice(filter(context.is_worth_measuring, others), drawn))


def call(kernel, task, *tensors):
    by_shape = {tensor.shape: tensor for tensor in tensors}
    return kernel(*(by_shape[buffer.shape] for buffer in task.signature.arguments))


def image(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last)


@pytest.mark.parametrize(("shape", "filters", "padding"), [((2, 33, 7, 9), 70, 1), ((1, 32, 20, 12), 32, 0)])
def test_winograd(shape, filters, padding, limits):
    layer, x = nn.Conv2d(shape[1], filters, 3, padding=padding).to(memory_format=torch.channels_last), image(*shape)
    x[0, 5, 3, 4] = torch.nan
    task = task_of(nn.Sequential(layer, nn.ReLU()), x, limits)
    for kernel in kernels(task, "winograd"):
        got = call(kernel, task, x, layer.weight, layer.bias)
        assert_matches(got, lambda *args: F.conv2d(*args, padding=padding).relu(), x, layer.weight, layer.bias)


def test_winograd_waits_for_frozen_weights():
    task = task_of(nn.Conv2d(64, 64, 3).to(memory_format=torch.channels_last), image(1, 64, 16, 16), None, freeze=False)
    assert not any("winograd" in str(space.trace) for space in tas.RuleSpace().generate(task))


@pytest.mark.slow
@pytest.mark.parametrize(("window", "stride"), [(3, 2), (5, 1)])
def test_depthwise_convolution_is_tiled_in_registers(window, stride, limits):
    layer, x = nn.Conv2d(37, 37, window, stride, window // 2, groups=37), image(2, 37, 9, 13)
    task = task_of(layer, x, limits)
    for kernel in kernels(task, "unroll", drawn=1):
        assert "gathered" not in kernel.lowered.source
        got = call(kernel, task, x, layer.weight, layer.bias)
        assert_matches(got, lambda *args: F.conv2d(*args, stride, window // 2, groups=37), x, layer.weight, layer.bias)


@pytest.mark.slow
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("depth", [70, 1030, 33])
def test_bfloat16_products_take_pairs_where_the_depth_is_even(depth, freeze):
    layer, x = nn.Linear(depth, 50, bias=False).bfloat16(), torch.randint(-3, 4, (21, depth)).bfloat16()
    layer.weight.copy_(torch.randint(-3, 4, (50, depth)))  # small integers add exactly, in any order
    task = task_of(layer, x, None, freeze, multiplies_pairs=True)
    for kernel in kernels(task, "unroll", drawn=0):
        assert ("bfloat16_pairs" in kernel.source) == (depth % 2 == 0)
        assert torch.equal(call(kernel, task, x, layer.weight), in_float64(F.linear, x, layer.weight).bfloat16())


def test_a_block_of_a_channels_last_result_takes_only_its_own_room():
    layer, x = nn.Conv2d(16, 128, 1).to(memory_format=torch.channels_last), image(1, 16, 60, 61)
    task = task_of(layer, x, None)
    for kernel in kernels(task, "unroll", drawn=0):
        assert_matches(call(kernel, task, x, layer.weight, layer.bias), F.conv2d, x, layer.weight, layer.bias)


@pytest.mark.parametrize(("channels", "window"), [(32, 3), (128, 1)])
def test_a_weight_gradient_reads_its_images_along_memory_and_ahead_of_time(channels, window):
    def gradient(grad, x, weight):
        return torch.nn.grad.conv2d_weight(x, weight.shape, grad, padding=window // 2).contiguous()

    args = (
        image(3, 2 * channels, 13, 14),
        image(3, channels, 13, 14),
        torch.randn(2 * channels, channels, window, window),
    )
    (task,) = tas.extract_tasks(gradient, args, target="cpu")
    for kernel in kernels(task, "unroll", drawn=0):
        assert "gathered" not in kernel.source and (window > 1 or "__builtin_prefetch" in kernel.source)
        inputs = [allocate(buffer, "cpu").normal_() for buffer in task.signature.arguments]
        assert_matches(kernel(*inputs), lambda grad, x: gradient(grad, x, args[2]), *inputs[:2])


def test_one_query_reads_its_values_in_vectors():
    args = torch.randn(1, 3, 1, 64), torch.randn(1, 3, 50, 64), torch.randn(1, 3, 50, 64)
    (task,) = tas.extract_tasks(F.scaled_dot_product_attention, args, target="cpu")
    for kernel in kernels(task, "vectorize", drawn=0):
        assert "gathered" not in kernel.source
        assert_matches(kernel(*args), F.scaled_dot_product_attention, *args)


@pytest.mark.parametrize(
    ("function", "rows", "length"),
    [
        (lambda x, w: (x @ w.t()).tanh(), 1031, 131),
        (lambda x, w: (x * w).sum(1).view(2, -1).t().contiguous(), 512, 256),
        (lambda x, w: F.silu(x @ w[:517].t()) * (x @ w[517:].t()), 1034, 270),
    ],
)
def test_a_matrix_times_a_vector_reads_several_streams(function, rows, length, limits):
    args = torch.randn(1, length) / 8, torch.randn(rows, length)
    (task,) = tas.extract_tasks(function, args, target="cpu")
    task = replace(task, target=replace(task.target, limits=replace(limits or task.target.cpu, threads=3)))
    for kernel in kernels(task, "sch.unroll", drawn=1):
        assert_matches(call(kernel, task, *args), function, *args)
