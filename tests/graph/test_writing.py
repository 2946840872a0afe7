"""Inputs that a model changes are written where they lie, by the kernel that produces the values."""

import copy

import pytest
import torch
from helpers import on_target

import torch_autosched as tas

R = torch.randn
AT = torch.tensor([6, 0, 3])


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.fixture
def untuned(target, database):
    def optimize(function, args, **options):
        return tas.optimize(function, args, target=target, trials=0, library=False, database=database, **options)

    return optimize


def assert_acts_like(fast, function, args):
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    torch.testing.assert_close((fast(*ours), ours), (function(*theirs), theirs))


def assign_a_slice(x, w, cache, at):
    cache[2:5] = x @ w


def assign_at_positions(x, w, cache, at):
    cache[at] = (x @ w).tanh()


WRITES = {
    "index_copy_": lambda x, w, cache, at: cache.index_copy_(0, at, x @ w),
    "slice": assign_a_slice,
    "index_put_": assign_at_positions,
    "copy_": lambda x, w, cache, at: cache[1::3].copy_(x @ w + 1),
    "scatter_": lambda x, w, cache, at: cache.scatter_(0, at[:1, None].expand(1, 4), x[:1] @ w),
    "add_": lambda x, w, cache, at: cache[:3].add_(x @ w),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_product_goes_straight_into_its_cache(name, untuned, target, launches):
    def function(*args):
        WRITES[name](*args)

    args = on_target(target, (R(3, 5), R(5, 4), R(8, 4), AT))
    fast = untuned(function, args)
    assert_acts_like(fast, function, args)
    report = fast.report.to_dict()
    assert len(report["tasks"]) == len(launches) == 1 and not report["fallbacks"]
    (task,) = tas.extract_tasks(function, args, target=target)
    assert not task.program.results and all(write.source.span <= 12 for write in task.program.writes)


def test_readers_before_a_write_get_the_old_values_and_later_ones_the_new(untuned, target, launches):
    def function(x, cache, at):
        before = cache.sum(0)
        cache.index_copy_(0, at, x.sin())
        between = cache.exp()
        cache[:, 1:].mul_(before[1:])
        return before, between, cache @ x.t()

    args = on_target(target, (R(3, 4), R(8, 4), AT))
    assert_acts_like(untuned(function, args), function, args)
    assert launches


def test_a_shift_within_the_cache_reads_nothing_that_it_has_written(untuned, target, launches):
    def function(x, cache):
        cache.copy_(torch.cat([cache[1:] * 2, x]))

    args = on_target(target, (R(1, 300), R(40, 300)))
    assert_acts_like(untuned(function, args), function, args)
    assert launches


def test_a_later_call_may_give_a_cache_that_overlaps_another_input(untuned, target, launches):
    def function(x, cache):
        cache.copy_(x.flip(0) * 2)

    fast = untuned(function, apart := on_target(target, (R(600), R(600))))
    assert_acts_like(fast, function, apart)
    memory = on_target(target, R(900))
    expected = torch.cat([memory[:300], memory[:600].flip(0) * 2])
    fast(memory[:600].detach(), memory[300:].detach())
    assert torch.equal(memory, expected) and launches


def test_decoding_with_a_cache_of_a_run_time_length(untuned, target, launches):
    def step(q, k, keys, at):
        keys.index_copy_(2, at, k * 0.5)
        return (q @ keys.mT).softmax(-1) @ keys

    def arguments(length):
        return on_target(target, (R(1, 2, 1, 8), R(1, 2, 1, 8), R(1, 2, length, 8), torch.tensor([length - 2])))

    fast = untuned(step, arguments(12), dynamic=True)
    for length in (12, 15):
        assert_acts_like(fast, step, arguments(length))
    assert launches and not fast.report.to_dict()["fallbacks"]


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
@pytest.mark.parametrize("bad", [8, -1])
def test_a_position_out_of_range_raises_and_writes_nothing_outside(bad, untuned):
    def function(x, cache, at):
        cache.index_copy_(0, at, x * 2)

    memory = torch.zeros(24, 4)
    fast = untuned(function, (R(3, 4), memory[8:16], AT))
    with pytest.raises(IndexError, match="index out of range"):
        fast(R(3, 4), memory[8:16], torch.tensor([1, bad, 2]))
    assert not memory[:8].any() and not memory[16:].any()


def test_a_write_counts_as_a_change_of_the_tensor(untuned, target, launches):
    def function(x, cache):
        cache[:2] = x * 2

    x, cache = on_target(target, (R(2, 4), R(8, 4)))
    fast, version = untuned(function, (x, cache)), cache._version
    fast(x, cache)
    assert cache._version > version and launches


@pytest.mark.parametrize(
    "write", [lambda cache, x: cache.narrow(1, 2, x.shape[1]).copy_(x * 2), lambda cache, x: cache.copy_(cache.sin())]
)
@pytest.mark.parametrize(
    "read", [lambda cache, x: cache[:, 1 : x.shape[1]], lambda cache, x: cache.as_strided((2, 3), cache.stride()) * 2]
)
def test_a_view_of_a_written_input_with_gaps_shows_its_own_elements(write, read, untuned, target, launches):
    def function(cache, x):
        write(cache, x)
        return read(cache, x), x + 1

    memory, x = on_target(target, (R(3, 29), R(3, 5)))
    args = memory[:, 1:25:2], x
    assert_acts_like(untuned(function, args, dynamic=True), function, args)
    assert launches


def test_a_product_that_prefetches_can_write_each_tile_into_a_cache():
    def write(bias, x, w, cache, at):
        return cache.index_copy_(0, at, torch.addmm(bias, x, w))

    args = torch.randn(32), torch.randn(4, 3), torch.randn(3, 32), torch.randn(5, 32), torch.tensor([2, 0, 3, 1])
    sch = tas.Schedule(*tas.extract_tasks(write, args))
    _, columns, depth = sch.get_loops(sch.get_block("addmm"))
    tiles, lanes = sch.split(columns, [None, 8])
    sch.reorder(tiles, depth, lanes)
    sch.compute_inline(sch.get_block("addmm_bias"))
    sch.reverse_compute_at(sch.get_block("index_copy"), tiles)
    sch.vectorize(lanes)
    sch.annotate(tiles, "prefetch", 1)
    torch.testing.assert_close(tas.build(sch)(*copy.deepcopy(args)), write(*copy.deepcopy(args)))
