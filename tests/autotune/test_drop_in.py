"""Kernels for `triton.autotune` run under ours, and each argument keeps its meaning."""

import importlib.util
import inspect
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from planted import DEVICE, GOOD, IS_INTERPRETED, config, double, launch, needs_triton, rows, tuned
from torch.testing import assert_close
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_autosched as tas

pytestmark = [*needs_triton, pytest.mark.slow, pytest.mark.filterwarnings("error::torch_autosched.AutotuneWarning")]
compiled_only = pytest.mark.skipif(IS_INTERPRETED, reason="PyTorch traces no interpreted kernel")


@pytest.fixture
def kernels(tmp_path):
    text = Path(__file__).with_name("tritons_kernels.py").read_text().replace("@triton.autotune", "@tas.autotune")
    (file := tmp_path / "renamed.py").write_text(
        text.replace("import torch\n", "import torch, torch_autosched as tas\n")
    )
    module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("renamed", file))
    spec.loader.exec_module(module)
    return module


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def assert_searched(trials):
    assert [(row["source"], row["trials"], row["rejected"]) for row in rows()] == [("search", trials, [])]


def test_it_takes_tritons_arguments_in_tritons_order():
    theirs = inspect.signature(triton.autotune).parameters
    ours = list(inspect.signature(tas.autotune).parameters.values())[: len(theirs)]
    assert [(p.name, p.default) for p in ours[2:]] == [(p.name, p.default) for p in theirs.values()][2:]


def test_matmul_with_heuristics_pruning_and_a_hook(kernels):
    a, b = randn(50, 80, dtype=torch.half), randn(80, 70, dtype=torch.half)
    for _ in range(2):
        assert_close(kernels.matmul(a, b), F.leaky_relu(a, 0.125).float() @ b.float(), rtol=1e-4, atol=1e-4)
    assert_searched(trials=3)
    kernel = kernels.matmul_kernel
    assert kernel.cache == {(50, 70, 80, "torch.float16", "torch.float16", "torch.float32"): kernel.best_config}
    assert min(kernel.configs_timings, key=kernel.configs_timings.get) is kernel.best_config


def test_softmax_in_place_is_applied_once(kernels):
    x = randn(9, 50)
    assert_close(kernels.softmax_(x.clone()), x.softmax(1))
    assert_searched(trials=3)


def test_layer_norm_backward_accumulates_once(kernels):
    x, weight, bias = (randn(*shape).requires_grad_() for shape in ((13, 40), (40,), (40,)))
    expected = torch.autograd.grad(F.layer_norm(x, (40,), weight, bias), (x, weight, bias), dy := randn(13, 40))
    assert_close(kernels.layer_norm_backward(dy, x, weight), expected, rtol=1e-5, atol=1e-5)
    assert_searched(trials=3)


@torch.inference_mode()
def test_attention_with_a_performance_model(kernels):
    q, k, v = randn(3, 2, 70, 16, dtype=torch.half)
    expected = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    assert_close(kernels.causal_attention(q, k, v).float(), expected, rtol=2e-3, atol=2e-3)
    assert_searched(trials=2)


def test_a_hook_may_set_a_descriptors_block():
    def set_block(args):
        args["x"].block_shape = [args["ROWS"], 16]

    @tas.autotune([triton.Config({"ROWS": rows}, pre_hook=set_block) for rows in (8, 16)], [])
    @triton.jit
    def negate(x, out, ROWS: tl.constexpr):
        first = tl.program_id(0) * ROWS
        tl.store(out + (first + tl.arange(0, ROWS))[:, None] * 16 + tl.arange(0, 16)[None, :], -x.load([first, 0]))

    x, out = randn(2, 32, 16)
    negate[lambda meta: (32 // meta["ROWS"],)](TensorDescriptor.from_tensor(x, [1, 16]), out)
    assert torch.equal(out, -x)
    assert_searched(trials=2)


def test_hooks_see_each_trial_and_do_bench_decides():
    events = []

    def do_bench(call, quantiles):
        call()
        return [abs(events[-1][1] - 32) + 1.0] * len(quantiles)

    kernel = tuned(
        [*GOOD, config(64)],
        pre_hook=lambda args, reset_only=False: events.append(("reset" if reset_only else "pre", args["BLOCK"])),
        post_hook=lambda args, exception: events.append(
            ("post", args["BLOCK"], torch.equal(args["out"], 2 * args["x"]))
        ),
        do_bench=do_bench,
    )
    assert launch(kernel)["time_us"] == 1000 and kernel.best_config is GOOD[1] and events[-1] == ("reset", 32)
    assert {("post", block, True) for block in (16, 32, 64)} <= set(events)
    assert [kind for kind, *_ in events[:-1]] == ["pre", "post"] * (len(events) // 2)


def test_one_config_is_not_tuned_and_a_clash_raises_as_in_triton():
    assert launch(tuned(GOOD[:1])) is None
    with pytest.raises(ValueError, match="Conflicting meta-parameters: BLOCK"):
        tuned()[(1,)](x := randn(8), x, 8, BLOCK=8)


@compiled_only
@pytest.mark.parametrize("backend", ["aot_eager", "autosched"])
def test_torch_compile_and_triton_op_launch_it(backend):
    kernel = tas.autotune(
        knobs={"BLOCK": [16 << n for n in range(6)], "num_stages": range(1, 8)}, key=["size"], trials=3
    )
    kernel = kernel(double)

    def doubled(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(kernel)[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x))
        return out

    operator = torch.library.triton_op(f"autotune_tests::doubled_{backend}", doubled, mutates_args=())
    options = {"options": {"trials": 0, "verbose": False}} if backend == "autosched" else {}
    for size, function in ((100, operator), (200, doubled)):
        fast = torch.compile(lambda x, f=function: f(x + 1).relu(), backend=backend, fullgraph=True, **options)
        assert_close(fast(x := randn(size)), (2 * (x + 1)).relu())
    assert [row["trials"] for row in rows()] == [3, 3] and len(kernel.configs) <= 16


@compiled_only
def test_a_launch_that_dynamo_cannot_trace_is_tuned_outside_the_graph():
    kernel = tuned([config(block, pre_hook=lambda args: None) for block in (16, 32)])

    def doubled(x):
        kernel[(8,)](x, out := torch.empty_like(x), len(x))
        return out + 1

    assert_close(torch.compile(doubled, backend="eager")(x := randn(100)), 2 * x + 1)
    assert_searched(trials=2)


def test_a_librarys_kernels_are_taken_over_unedited(database):
    from torchao.prototype.quantized_training import int8_mm

    tas.autotune_existing(trials=3, database=database)
    int8_mm._scaled_int8_mm_kernel.cache.clear()
    a, b = (torch.randint(-99, 99, (64, 64), dtype=torch.int8, device=DEVICE) for _ in range(2))
    of_rows, of_columns = randn(2, 64)
    got = int8_mm.scaled_int8_mm_cuda(a, b.T, of_rows, of_columns)
    assert_close(got, (a.float() @ b.float().T) * of_rows[:, None] * of_columns)
    assert [(row["name"], row["trials"]) for row in rows()] == [("_scaled_int8_mm_kernel", 3)]
