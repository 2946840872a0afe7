"""What shares a launch on a GPU. Each case is checked for its values too."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import on_target, run_simulated

import torch_autosched as tas
from torch_autosched.capture.wrapper import wrapper_of

pytestmark = pytest.mark.gpu
R = torch.randn


@pytest.fixture
def launched(database, launches):
    """Gives the number of generated launches, and the tasks that the library has."""

    @torch.no_grad()
    def launched(function, *args, library=False):
        args = on_target("cuda", args)
        fast = tas.optimize(function, args, trials=0, library=library, database=database)
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        torch.testing.assert_close((fast(*ours), ours), (function(*theirs), theirs), rtol=1e-4, atol=1e-4)
        session, report = wrapper_of(fast).session, fast.report.to_dict()
        assert launches and not report["fallbacks"]
        kernels = [kernel for graph in session.graphs for kernel in session.kernels.of(graph.extraction).values()]
        left = [" ".join(task["ops"]) for task in report["tasks"] if task["source"] == "library"]
        return sum(len(kernel.lowered.launches) for kernel in kernels), left

    return launched


def rotated(x, cos, sin):
    heads = x.unflatten(-1, (-1, 32))
    return heads * cos + torch.cat([-heads[..., 16:], heads[..., :16]], -1) * sin


@pytest.mark.parametrize(("rows", "count"), [pytest.param(1, 1, marks=pytest.mark.slow), (4, 1), (40, 2)])
def test_a_decoders_projections(rows, count, launched):
    """With few rows the norm joins in."""

    def projections(x, gain, wq, wk, wv, cos, sin, keys, values, at):
        x = F.rms_norm(x, (48,), gain, 1e-5)
        q, k, v = (F.linear(x, weight) for weight in (wq, wk, wv))
        keys.index_copy_(0, at, rotated(k, cos, sin))
        values.index_copy_(0, at, v)
        return rotated(q, cos, sin)

    weights, turns = (R(48), R(96, 48), R(32, 48), R(32, 48)), (R(rows, 1, 32), R(rows, 1, 32))
    caches = R(50, 1, 32), R(50, 32), torch.randperm(50)[:rows]
    assert launched(projections, R(rows, 48), *weights, *turns, *caches) == (count, [])


def test_projections_share_a_launch_though_a_norm_comes_between_them(launched):
    """Those norms and their rotations are then one more."""

    def projections(x, wq, wk, wv, cos, sin, keys, values, at):
        q, k = (F.rms_norm(F.linear(x, w).unflatten(-1, (-1, 32)), (32,)).flatten(1) for w in (wq, wk))
        v = F.linear(x, wv)
        keys.index_copy_(0, at, rotated(k, cos, sin))
        values.index_copy_(0, at, v)
        return rotated(q, cos, sin)

    weights, turns = (R(96, 48), R(32, 48), R(32, 48)), (R(20, 1, 32), R(20, 1, 32))
    caches = R(50, 1, 32), R(50, 32), torch.randperm(50)[:20]
    assert launched(projections, R(20, 48), *weights, *turns, *caches) == (2, [])


@pytest.mark.parametrize("rows", [1, 40])
def test_gate_and_up_store_only_their_product(rows, launched):
    def gated(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    args = R(rows, 48), R(72, 48) / 4, R(72, 48) / 4
    assert launched(gated, *args) == (1, [])
    (task,) = tas.extract_tasks(gated, on_target("cuda", args))
    assert len(task.program.outputs) == 1


def test_indices_are_checked_by_the_kernel_that_uses_them(launched):
    def embedded(words, places, ids, at):
        return F.layer_norm(F.embedding(ids, words) + F.embedding(at, places), (24,))

    assert launched(embedded, R(50, 24), R(9, 24), torch.randint(50, (2, 9)), torch.arange(9)) == (1, [])


def test_batch_norms_scale_is_no_launch(launched):
    def block(x, w, mean, variance, gain):
        return F.batch_norm(F.conv2d(x, w), mean, variance, gain, gain).relu()

    x, w = (t.contiguous(memory_format=torch.channels_last) for t in (R(2, 16, 8, 8), R(16, 16, 1, 1)))
    assert launched(block, x, w, R(16), torch.rand(16) + 0.5, R(16)) == (1, [])


def test_what_remains_of_a_librarys_product_fuses_with_the_next_norm(launched):
    def block(x, w):
        return F.layer_norm(x + F.linear(x, w), (64,))

    assert launched(block, R(40, 64), R(64, 64), library=True) == (1, ["mm add"])


def test_unmeasured_a_kernel_that_saves_most_of_the_traffic_is_kept(launched):
    def attend(q, k, v):
        k, v = (x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v)

    assert launched(attend, R(1, 8, 1, 16), R(1, 2, 100, 16), R(1, 2, 100, 16), library=True) == (1, [])


@pytest.mark.slow
def test_the_benchmark_counts_us_and_inductor():
    table = run_simulated("-m", "benchmarks.gpu.counts", "repeat_kv", "ce128k", SIM_DRY="1")
    assert "| repeat_kv | 1 / 537 | 1 / 537 | 3 / " in table and "| ce128k | 2 / 1,051 | 2 / 1,051 | " in table


@pytest.mark.slow
def test_a_training_step_of_gpt2():
    table = run_simulated("-m", "benchmarks.gpu.counts", "gpt2_train", "--sides", "generated", SIM_DRY="1")
    launches, moved, peak = map(int, re.search(r"(\d+) / (\d+) .*\n.*MB . (\d+)", table.replace(",", "")).groups())
    assert launches <= 75 and moved <= 8000 and peak <= 1090
