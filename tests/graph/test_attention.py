"""Attention is one kernel, whose memory grows linearly with the sequence."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, on_target, only_task
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import torch_autosched as tas
from torch_autosched.graph.partition.extraction import extract
from torch_autosched.lowering.backends.registry import make_target
from torch_autosched.lowering.build import load
from torch_autosched.search.measure.checking.accuracy import check, make_cases
from torch_autosched.search.space.default import default_schedule

aten = torch.ops.aten


def spelt_out(q, k, mask, v):
    return F.dropout((q @ k.mT / 4 + mask).softmax(-1), training=False) @ v


def one_kernel(task):
    sch = tas.RuleSpace().generate(task)[0]  # the default for so few heads may split the keys, in two kernels
    kernel = tas.build(sch)
    assert len(sch.state.root.children) == 1 and not kernel.lowered.workspaces
    return kernel


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "interpreter"])
@pytest.mark.parametrize("keys", [40, 700])
def test_spelt_out_attention_is_one_kernel_and_keeps_nan_for_a_masked_row(target, keys):
    mask = torch.zeros(20, keys)
    mask[0] = mask[1, :-3] = -torch.inf
    args = torch.randn(2, 3, 20, 16), torch.randn(2, 3, keys, 16), mask, torch.randn(2, 3, keys, 24)
    result = one_kernel(only_task(spelt_out, *args, target=target))(*args)
    assert_matches(result.view(2, 3, 20, 24), spelt_out, *args)


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_spelt_out_attention_in_a_half_type_is_one_kernel(target):
    def function(q, k, v):
        return (q @ k.mT / 4).softmax(-1, dtype=torch.float32).to(q.dtype) @ v

    args = [torch.randn(2, rows, 16).bfloat16() for rows in (20, 2100, 2100)]
    result, eager, exact = (
        one_kernel(only_task(function, *args, target=target))(*args),
        function(*args),
        args[2].double(),
    )
    exact = (args[0] @ args[1].mT / 4).double().softmax(-1) @ exact
    assert (result - exact).norm() < 1.5 * (eager - exact).norm()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_eight_thousand_tokens_never_allocate_their_scores(target):
    args = [torch.randn(1, 1, 8192, 16) for _ in range(3)]
    for function, given in (
        (F.scaled_dot_product_attention, args),
        (spelt_out, [*args[:2], torch.zeros(8192), args[2]]),
    ):
        kernel = tas.build(default_schedule(only_task(function, *given, target=target)))
        assert sum(buffer.span for buffer in kernel.lowered.workspaces) <= 8 * args[0].numel()  # for split keys
        if target == "cpu":
            torch.testing.assert_close(kernel(*given).view(args[0].shape), function(*given))


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, bias: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=0.2)[0],
        lambda q, k, v, bias: aten._scaled_dot_product_efficient_attention(q, k, v, bias, False)[0],
        lambda q, k, v, bias: aten._scaled_dot_product_cudnn_attention(q, k, v, bias, False, 0.0, True)[0],
    ],
    ids=["flash", "efficient", "cudnn"],
)
def test_the_gpus_attention_operators_reach_tensor_cores(function):
    with FakeTensorMode():
        shapes = [(1, 2, 192, 64)] * 3 + [(1, 2, 192, 192)]
        args = [torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
        module = make_fx(function)(*args)
    (site,) = extract(module, make_target("cuda"), args[0].device).sites
    assert one_kernel(site.task).resources[0].tensor_cores

    lowered = one_kernel(replace(site.task, target=make_target("interpreter"))).lowered
    assert lowered.source.count("tl.dot(") in (2, 4) and "repair" in lowered.source
    assert check(lowered, load(lowered), make_cases(site.task.program, "cpu")[0]) is None


def test_optimize_does_not_allocate_the_scores(database):
    def peak_mib():
        return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10

    q, k, v = torch.randn(3, 1, 1, 16384, 16)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = peak_mib()
    fast = tas.optimize(spelt_out, (q, k, torch.zeros(16384), v), trials=0, library=False, database=database)
    assert peak_mib() - before < 512 and "far more memory" in str(fast.report)  # the scores take 1,024 MiB


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_flex_attention_is_one_kernel_that_skips_masked_blocks(target, database, launches):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q, k, v, slopes = on_target(target, (torch.randn(1, 2, 130, 16), *torch.randn(2, 1, 1, 1100, 16), torch.rand(2)))
    # The first query sees no key.
    mask = create_block_mask(lambda b, h, i, j: (j > 500) & (j < 501 + i), None, None, 130, 1100, q.device)

    def attend(q, k, v):
        return flex_attention(
            q, k, v, lambda score, b, h, i, j: score - slopes[h] * (j - i) / 8 / 8, mask, enable_gqa=True
        )

    fast = tas.optimize(attend, (q, k, v), target=target, trials=0, library=False, database=database)
    wanted = attend(q, k, v)
    v[:, :, :256] = v[:, :, 1024:] = torch.nan  # which a step that was only masked would multiply by 0
    launches.clear()
    torch.testing.assert_close(fast(q, k, v), wanted, rtol=1e-4, atol=1e-4)
    tasks = fast.report.to_dict()["tasks"]
    assert launches and not fast.report.fallbacks and tasks[0]["ops"].count("bmm") == 2


def test_values_that_are_the_same_in_each_column_may_be_cast(target):
    def attend(q, k, v):
        return (q @ k.T).softmax(-1) @ v.half().float()

    args = torch.randn(20, 16), torch.randn(17, 16), torch.arange(17.0)[:, None].expand(17, 13)
    kernel = tas.build(default_schedule(only_task(attend, *args, target=target)))
    assert_matches(kernel(*on_target(target, args)), lambda q, k, v: (q @ k.T).softmax(-1) @ v, *args)
