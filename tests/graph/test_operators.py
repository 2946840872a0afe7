"""Operators and fusions against eager. Every operator of every case must run in a generated kernel."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, in_float64, on_target
from torch.utils._pytree import tree_leaves

import torch_autosched as tas
from torch_autosched.graph.passes import block_extrema

R, T = torch.randn, torch.tensor
nan, inf = float("nan"), float("inf")
attention = F.scaled_dot_product_attention


@pytest.fixture
def generated(target, launches, database):
    """Runs a function on generated kernels alone, and checks the layout of its results against eager's."""

    def run(function, *args, tasks=None):
        args = on_target(target, args)
        fast = tas.optimize(function, args, target=target, trials=0, library=False, database=database)
        report, results = fast.report.to_dict(), fast(*args)
        assert not report["fallbacks"]
        assert launches and all(task["source"] == "default" for task in report["tasks"])
        assert tasks in (None, len(report["tasks"]))
        for got, wanted in zip(tree_leaves(results), tree_leaves(function(*args)), strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            assert got.squeeze().stride() == wanted.squeeze().stride()
        return torch.utils._pytree.tree_map(torch.Tensor.cpu, results)

    return run


def masked_rows():
    scores = R(3, 2500)
    scores[0, :2100] = scores[1] = -inf
    return scores


def packed_heads(qkv):
    q, k, _ = qkv.view(5, 3, 2, 4).permute(1, 2, 0, 3)
    return q @ k.transpose(1, 2)


FLOAT32 = {
    "mm": lambda: (torch.mm, R(33, 19), R(19, 70)),
    "mm of transposes": lambda: (lambda a, b: a.t() @ b.t(), R(40, 17), R(23, 40)),
    "linear with gelu": lambda: (lambda x, w, b: F.gelu(F.linear(x, w, b)), R(2, 9, 24), R(37, 24), R(37)),
    "one row": lambda: (F.linear, R(1, 40), R(19, 40), R(19)),
    "addmm scaled": lambda: (lambda c, a, b: c.addmm(a, b, beta=-2, alpha=0.25).tanh(), R(7), R(5, 19), R(19, 7)),
    "addmm 0-d bias": lambda: (torch.addmm, T(-1.5), R(3, 5), R(5, 4)),
    "addmm ignores its bias": lambda: (lambda c, a, b: c.addmm(a, b, beta=0), T([nan]), R(3, 5), R(5, 4)),
    "bmm of one matrix": lambda: (torch.bmm, R(9, 17).expand(6, 9, 17), R(6, 17, 5)),
    "bmm of slices": lambda: (packed_heads, R(5, 24)),
    "mv and dot": lambda: (lambda a, v: (a @ v, v @ v), R(7, 30), R(30)),
    "products summed to a number": lambda: (lambda a, b: (a * b).sum(), R(4, 12, 3), R(4, 1, 3)),
    "pooled sums of a padding": lambda: (lambda a: F.avg_pool2d(F.pad(a, (1, 1)).sum(0), 3, 1), R(3, 2, 6, 7)),
    "broadcasts": lambda: (lambda a, b, c: (a - b) / (c.abs() + 1), R(3, 1, 5), R(4, 1), R(())),
    "channels last": lambda: (lambda a: a.relu() + 1, R(2, 5, 3, 4).to(memory_format=torch.channels_last)),
    "transposed copy": lambda: (lambda a, b: a.t() * 2 + b, R(35, 50), R(50, 35)),
    "activations": lambda: (
        lambda a: [f(a) for f in (F.silu, F.elu, F.mish, F.softplus, F.hardswish, F.leaky_relu, torch.sigmoid)],
        torch.cat([R(30) * 4, T([-100.0, 100.0])]),
    ),
    "functions": lambda: (lambda a: (a.log(), a.rsqrt(), a**1.5, a.expm1(), a.log1p(), a.floor()), R(21).abs()),
    "sums": lambda: (lambda a: (a.sum(), a.sum(0), a.sum((0, 2), keepdim=True), a.mean(-1)), R(3, 5, 7)),
    "extrema": lambda: (lambda a: (a.max(), a.amin(1), a.max(0).values), R(5, 70)),
    "extrema keep nan": lambda: (lambda a: (a.amax(1), a.amin(0)), T([[1, nan, 3], [-inf, -inf, -inf]])),
    "long mean": lambda: (torch.mean, R(70_001)),
    "softmax": lambda: (lambda a: (a.softmax(-1), a.log_softmax(0)), R(6, 37) * 10),
    "softmax of masked rows": lambda: (lambda a: a.softmax(-1), masked_rows()),
    "residual and norm": lambda: (
        lambda a, b, w: (c := a + b, F.layer_norm(c, (24,), w, w)),
        R(2, 5, 24),
        R(24),
        R(24),
    ),
    "norm of two dimensions": lambda: (lambda a: F.layer_norm(a, (5, 6)), R(3, 5, 6)),
    "clamp keeps nan": lambda: (lambda a, b: (a.clamp(min=-1), a.maximum(b)), T([nan, 2, -7]), T([0, nan, 1])),
    "where": lambda: (lambda a, b: torch.where(a > b, a, 0.5).masked_fill(b < 0, -inf), R(4, 9), R(9)),
    "convolution, norm and pool": lambda: (
        lambda x, w, m: F.max_pool2d(F.batch_norm(F.conv2d(x, w / 8, padding=1), m, m * m + 1).relu(), 3, 2, 1),
        *(R(2, 17, 6, 7), R(20, 17, 3, 3), R(20)),
    ),
    "channels-last convolution": lambda: (
        lambda x, w, b: F.conv2d(x, w / 4, b, stride=2, padding=(2, 0), dilation=(2, 1), groups=2),
        *(R(2, 6, 9, 8).to(memory_format=torch.channels_last), R(8, 3, 3, 2), R(8)),
    ),
    "depthwise convolution": lambda: (lambda x, w: F.conv1d(x, w, padding=2, groups=5), R(2, 5, 40), R(5, 1, 4)),
    "variance": lambda: (lambda a: (a.var(1), *torch.std_mean(a, 0, keepdim=True)), R(4, 33) + 3),
    "rotary embedding": lambda: (
        lambda x, c: x * c + torch.cat([-x[..., 4:], x[..., :4]], -1) * c,
        R(2, 5, 8),
        R(5, 8),
    ),
    "cross entropy": lambda: (F.cross_entropy, R(4, 30), T([3, -100, 29, 0])),
    "spelt-out attention": lambda: (
        lambda q, k, v: (q @ k.permute(0, 2, 3, 1) * 0.3).softmax(-1) @ v,
        *(R(2, 4, 4, 4) for _ in range(3)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FLOAT32)
def test_float32(generated, name):
    function, *args = FLOAT32[name]()
    assert_matches(generated(function, *args), function, *args)


EXACT = {
    "a cast down and back": (lambda a: a - a.half().float(), T([2049.0, 7e4])),
    "true plus true": (lambda p, q: (p + q).float(), T([True, True, False]), T([True, False, False])),
    "counts": (lambda p: (p.sum(1), p.sum(1, dtype=torch.bool)), torch.ones(2, 512, dtype=torch.bool)),
    "half mean": (lambda a: a.mean(1), torch.full((2, 3001), 90.0, dtype=torch.half)),
    "float64 constants": (lambda a: (a * 1e60, a + 0.3), T([1.0, 2.0], dtype=torch.double)),
    "integers": (lambda a, b: (a * b - 3, (a & b).amax(), a / 4, a >= 2.5), T([-9, 200, 1 << 40]), T([4, -4, 3]).int()),
    "wrapping": (lambda a: (a + 100, -a, a.sum()), T([200, 3, 0], dtype=torch.uint8)),
    "bfloat16 rounds each step": (lambda a: (a * 3 + a) / 7, torch.linspace(-9, 9, 50).bfloat16()),
    "logic": (lambda a, b: (~(a > 0) | b.isnan(), torch.logical_and(a, b)), T([1, 0, -1]), T([0.0, nan, 2.0])),
    "first of tied positions": (
        lambda a: (a.argmin(1), a.max(1).indices),
        (torch.arange(3000) % 700 != 5).float().repeat(2, 1),
    ),
    "nan is the extremum": (lambda a: (a.argmax(), a.argmin(), a.isnan().any()), T([1.0, nan, 9.0, nan])),
    "gathers": (lambda a, i: (a[i], a[:, i], a[i, i.flip(0)], a.index_select(1, i.abs())), R(5, 37), T([-1, 3, 0])),
    "cat and pad": (lambda a, b: (torch.cat([a, -b, a], 1), F.pad(a, (3, -2, 1, 0), value=7)), R(3, 21), R(3, 18)),
    "division floors": (lambda a, b: (a // b, a % b, a // 3), T([-9, 9, -9, 8, 7]), T([4, -4, -4, -1, 7])),
    "a constant mask": (lambda a: a * (torch.arange(5, device=a.device) > 2), T([1.0, 2, 3, 4, 5])),
}


@pytest.mark.parametrize("name", EXACT)
def test_exactly_as_eager(generated, name):
    function, *args = EXACT[name]
    torch.testing.assert_close(generated(function, *args), function(*args), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_types_round_once(generated, dtype):
    def function(x, w, b):
        return F.linear(x, w, b), x.softmax(-1), F.layer_norm(x, (48,))

    args = [R(shape).to(dtype) for shape in ((19, 48), (35, 48), (35,))]
    torch.testing.assert_close(generated(function, *args), tuple(t.to(dtype) for t in in_float64(function, *args)))


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_a_scalar_tensor_scales_halves_without_overflow(generated):
    args = T([0.25, 0.001]).half(), T(1e5)
    torch.testing.assert_close(generated(lambda x, s: (x * s, x / s), *args), (args[0] * args[1], args[0] / args[1]))


def test_variance_survives_a_large_mean(generated):
    x = R(3, 77) + 2e4
    assert (generated(lambda a: F.layer_norm(a, (77,)), x) - F.layer_norm(x.double(), (77,))).abs().max() < 1e-2


def test_consumers_are_fused(generated):
    def block(x, w, b):
        return F.layer_norm((F.linear(x, w, b).relu() + x).view(2, 4, 16), (16,)) * 2

    args = R(8, 16), R(16, 16), R(16)
    assert_matches(generated(block, *args, tasks=2), block, *args)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "keys"), [("cpu", 35), ("cpu", 600), ("interpreter", 35), ("interpreter", 270)])
@pytest.mark.parametrize("form", ["plain", "causal", "masked", "grouped", "one query"])
def test_attention(generated, form, keys):
    mask = torch.rand(2, 1, 21, keys) > 0.3
    mask[0, 0, 4] = mask[0, 0, 5, :-9] = False
    options = {
        "causal": {"is_causal": True, "scale": 0.2},
        "masked": {"attn_mask": mask},
        "grouped": {"enable_gqa": True},
    }.get(form, {})
    query = R(2, 1 if form == "one query" else 21, 4, 24).transpose(1, 2)
    args = query, *(R(2, 2 if form == "grouped" else 4, keys, 24) for _ in range(2))

    def function(q, k, v):
        return attention(q, k, v, **options)

    assert_matches(generated(function, *args), function, *args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_the_extremum_of_a_long_row_is_found_block_by_block(dtype, generated, monkeypatch):
    def extrema(x):
        return x.argmax(1), *x.min(1, keepdim=True), x.t().argmin(0), x.argmax()

    monkeypatch.setattr(block_extrema, "FEWEST_FOR_LAUNCHES", 0)
    x = torch.randint(-99, 99, (4, 16400)).to(dtype)  # each row holds its extrema many times
    x[1], x[2, -1] = torch.iinfo(torch.int32).min, 100
    if dtype.is_floating_point:
        x[1], x[3, 5000], x[3, 7000] = -inf, nan, nan
    torch.testing.assert_close(generated(extrema, x), extrema(x), equal_nan=True, rtol=0, atol=0)


def test_a_large_argmax_goes_over_its_input_once():
    logits = torch.empty(1, 1).expand(64, 128256).contiguous()
    tasks = tas.extract_tasks(lambda x: x.argmax(1), (logits,), target="cuda", arch="sm_90")
    assert (
        sum(compute.points >= logits.numel() for task in tasks for compute in task.program.computes if compute.reducer)
        == 1
    )
