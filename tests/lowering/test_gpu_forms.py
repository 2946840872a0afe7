"""Each form of kernel in the GPU design space is run in the interpreter, and compiled for sm_90."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, only_task

import torch_autosched as tas
from torch_autosched.lowering.build import load, lower
from torch_autosched.search.measure.checking.accuracy import check, make_cases
from torch_autosched.search.targets.gpu import padding


def spaces(function, *args, multiprocessors):
    """With few multiprocessors, small tensors get the forms that large ones do on a real GPU."""
    task = only_task(function, *args, target="interpreter")
    gpu = replace(task.target.gpu, multiprocessors=multiprocessors)
    return tas.RuleSpace().generate(replace(task, target=replace(task.target, limits=gpu)))


def with_tma(space):
    """Descriptors turned on, and two stages, which leaves room for a tile to store."""
    trace, keys = space.trace, ("tma_loads", "tma_store", "num_stages")
    asked = [step.inputs[2] for step in trace if step.kind.name == "annotate" and step.inputs[1] in keys]
    turned_on = {position: 1 for position, step in enumerate(trace) if step.kind.sampled and step.outputs in asked}
    return trace.with_decisions(turned_on).apply(tas.Schedule(space.task))


def checked(schedule):
    lowered = lower(schedule.mod)
    entry = load(lowered)
    for case in make_cases(schedule.task.program, "cpu"):
        assert check(lowered, entry, case) is None
    return lowered


def halves(*shapes):
    return [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]


def linear_gelu(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


@pytest.mark.parametrize("tma", [pytest.param(False, marks=pytest.mark.slow), True])
def test_grouped_and_persistent_matmuls_keep_their_epilogue(tma):
    plain, persistent, *_ = spaces(linear_gelu, *halves((2, 256, 136), (520, 136), (520,)), multiprocessors=5)
    plain, persistent = (checked(with_tma(space) if tma else space) for space in (plain, persistent))
    assert [launch.grid for lowered in (plain, persistent) for launch in lowered.launches] == [(12, 1, 1), (5, 1, 1)]
    assert "flatten=True" in persistent.source
    for lowered in (plain, persistent):
        assert ("_desc.load(" in lowered.source and "_desc.store(" in lowered.source) == tma
    if not tma:  # only the last step along K is masked
        assert "in range(2):" in plain.source and "in range(2, 3):" in plain.source


def test_split_k():
    *_, split = spaces(linear_gelu, *halves((20, 1000), (24, 1000), (24,)), multiprocessors=3)
    partial, _ = checked(split).launches
    assert partial.grid == (3, 1, 1) and "tl.dot(" in partial.source


def test_a_matrix_times_a_vector_needs_no_dot():
    for space in spaces(linear_gelu, *halves((1, 600), (40, 600), (40,)), multiprocessors=8):
        (launch,) = checked(space).launches
        assert "tl.dot(" not in launch.source and launch.grid[0] >= 8


def test_a_long_row_takes_one_pass_for_its_maximum_and_sum():
    x = torch.randn(3, 9001)
    x[1], x[2, :5000] = -torch.inf, -torch.inf
    rolling, looped = (tas.build(space) for space in spaces(lambda x: x.softmax(-1), x, multiprocessors=2))
    assert "repair" in rolling.source and "repair" not in looped.source
    for kernel in (rolling, looped):
        assert "evict_last" in kernel.source and "evict_first" in kernel.source
        assert_matches(kernel(x), lambda x: x.softmax(-1), x)


def test_a_norms_weights_get_no_eviction_hint():
    _, looped = spaces(lambda x, w: F.layer_norm(x, (700,), w), *halves((6, 700), (700,)), multiprocessors=2)
    loads = [line for line in checked(looped).source.splitlines() if "tl.load(" in line]
    assert all(("evict" in line) == ("input_ptr" in line) for line in loads)


@pytest.mark.parametrize("shape", [(2, 40_000), (700, 24)], ids=["along", "across"])
def test_split_reductions(shape):
    x, dim = torch.randn(shape), shape.index(max(shape))
    kernel = tas.build(spaces(lambda x: x.amax(dim), x, multiprocessors=8)[0])
    assert kernel.lowered.workspaces and torch.equal(kernel(x), x.amax(dim))


@pytest.mark.parametrize("tma", [False, True])
def test_causal_attention_skips_masked_tiles(tma):
    def causal(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    (space,) = spaces(causal, *halves(*[(1, 2, 300, 32)] * 3), multiprocessors=2)
    source = checked(with_tma(space) if tma else space).source
    masked, unmasked = source.split("    for ")[1:]
    assert "_unmasked):" in unmasked and "-inf" not in unmasked.replace('== tl.full((), float("-inf")', "")
    assert "_end):" in masked and "tl.exp2(" in source and ("_desc.load(" in source) == tma


@pytest.mark.parametrize("queries", [1, 20])
def test_attention_splits_its_keys(queries):
    args = [torch.randn(1, 2, rows, 16) for rows in (queries, 700, 700)]
    kernel = tas.build(spaces(F.scaled_dot_product_attention, *args, multiprocessors=4)[-1])
    assert kernel.lowered.launches[0].grid == (8, 1, 1)
    assert_matches(kernel(*args), F.scaled_dot_product_attention, *args)


@torch.no_grad()
def test_convolutions_keep_channels_last_between_layers(database, launches):
    layers = [torch.nn.Conv2d(16, 16, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv2d(16, 32, 3, stride=2)]
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(2, 16, 9, 9)
    second = next(t for t in tas.extract_tasks(model, (x,), target="interpreter") if "relu" not in t.ops)
    assert next(b for b in second.program.inputs if b.shape == (2, 16, 9, 9)).strides[1] == 1
    result = tas.optimize(model, (x,), target="interpreter", trials=0, database=database)(x)
    torch.testing.assert_close(result, model(x))
    assert launches and result.is_contiguous()


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_cross_entropy_stores_no_log_probabilities(target, database, launches):
    logits, labels = torch.randn(6, 500), torch.tensor([3, -100, 499, 0, 7, 7])
    tasks = tas.extract_tasks(F.cross_entropy, (logits, labels), target=target)
    assert all(buffer.span <= 6 for task in tasks for buffer in task.program.outputs)
    fast = tas.optimize(F.cross_entropy, (logits, labels), target=target, trials=0, library=False, database=database)
    torch.testing.assert_close(fast(logits, labels), F.cross_entropy(logits, labels))
    assert launches


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("queries", [1, 3])
def test_grouped_heads_are_rows_of_one_dot(queries):
    def grouped(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    args = halves((2, 8, queries, 32), (2, 2, 300, 32), (2, 2, 300, 32), (1, 1, queries, 300))
    whole, split = (checked(space).launches[0] for space in spaces(grouped, *args, multiprocessors=4))
    assert (whole.grid[0], split.grid[0]) == (4, 8) and whole.source.count("tl.dot(") >= 2


@pytest.mark.parametrize(
    "norm", [lambda x: F.group_norm(x, 4), lambda x: F.batch_norm(x, None, None, training=True)], ids=["group", "batch"]
)
def test_channels_last_statistics_take_one_pass_split_over_pixels(norm):
    x = channels_last(torch.randn(2, 40, 23, 25) + 30)
    (space,) = spaces(norm, x, multiprocessors=16)
    statistics, *_, normalising = launches = checked(space).launches
    assert min(statistics.grid[0], normalising.grid[0]) >= 8
    assert sum("input_ptr" in launch.source for launch in launches) == 2


@pytest.mark.parametrize("function", [lambda x: x.softmax(-1), lambda x: F.layer_norm(x, x.shape[-1:])])
def test_one_long_row_is_read_twice_by_many_programs(function):
    first, second = checked(spaces(function, torch.randn(1, 40_001), multiprocessors=8)[0]).launches
    assert min(first.grid[0], second.grid[0]) >= 8


@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d])
def test_pooling_windows_are_unrolled(pool):
    x = channels_last(torch.randn(2, 8, 9, 11))
    x[0, 1, 4, 4] = torch.nan
    (space,) = spaces(lambda x: pool(x, 3, 2, 1), x, multiprocessors=2)
    kernel = tas.build(space)
    assert "tl.static_range(3)" in kernel.source and "tl.sum(" not in kernel.source and "tl.max(" not in kernel.source
    assert_matches(kernel(x), lambda x: pool(x, 3, 2, 1), x)


def test_odd_rows_are_padded_so_that_they_load_asynchronously(monkeypatch):
    monkeypatch.setattr(padding, "_LEAST_PRODUCTS", 0)
    padded, *_, as_it_is = spaces(torch.mm, *halves((64, 203), (203, 256)), multiprocessors=1)
    (copy,) = checked(padded).workspaces
    assert copy.strides == (208, 1) and not lower(as_it_is.mod).workspaces
    assert "cp.async" in tas.build(padded).stage("ptx")


def test_a_convolutions_taps_may_have_a_loop_of_their_own():
    args = map(channels_last, halves((1, 256, 5, 5), (32, 256, 3, 3)))
    *_, nested = spaces(lambda x, w: F.conv2d(x, w, padding=1), *args, multiprocessors=1)
    source = checked(nested).source
    counters = re.findall(r"for (\w+) in ", source)
    assert len(counters) == 3 and not any(re.search(rf"\b{name} (//|%)", source) for name in counters)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w, bias: F.linear(x, w, bias).relu(), [(120, 4104), (800, 4104), (800,)]),
        (lambda x, w: F.conv2d(x, w, padding=1), [(2, 512, 7, 8), (800, 512, 3, 3)]),
    ],
)
def test_stream_k_shares_out_the_steps_of_a_last_wave_that_would_be_half_empty(function, shapes):
    args = [arg.contiguous(memory_format=torch.channels_last) if arg.dim() == 4 else arg for arg in halves(*shapes)]
    *_, streamed = spaces(function, *args, multiprocessors=5)
    pieces, tiles = checked(streamed).launches
    assert (pieces.grid, tiles.grid) == ((5, 1, 1), (7, 1, 1))
    for launch in (pieces, tiles):  # steps that are another program's are skipped, and not masked
        assert re.search(r"for \w+ in range\(\w+_start, ", launch.source) and "atomic" not in launch.source


def test_warps_are_specialised_where_triton_can():
    args = halves((512, 128), (512, 128))
    (task,) = tas.extract_tasks(F.linear, tuple(args), target="interpreter", arch="sm_100")
    gpu = replace(task.target.gpu, multiprocessors=2)
    *_, specialised = tas.RuleSpace().generate(replace(task, target=replace(task.target, limits=gpu)))
    assert "warp_specialize=True" in checked(specialised).source
    assert "ttg.warp_specialize" in tas.build(specialised).stage("ttgir")


@pytest.mark.parametrize(
    ("function", "dtype", "is_fast"),
    [
        (lambda x, y: F.silu(x) * y, torch.bfloat16, True),
        (lambda x, y: F.silu(x) * y, torch.float32, False),
        (lambda x, y: x.float() / y.float(), torch.bfloat16, False),
        (lambda x, y: (x.float() / y.float()).floor().bfloat16(), torch.bfloat16, False),
    ],
)
def test_division_is_fast_only_where_a_half_type_hides_that(function, dtype, is_fast):
    (space,) = spaces(function, *(torch.randn(300).to(dtype) for _ in range(2)), multiprocessors=2)
    checked(space)
    assert ("div.rn" not in tas.build(space).stage("ptx")) == is_fast
