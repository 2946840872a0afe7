"""Writes whose places collide, and running totals."""

import pytest
import torch
from helpers import on_target, only_task

import torch_autosched as tas
from torch_autosched.search.space.default import default_schedule

R = torch.randn
REPEATED = torch.tensor([3, 0, 3, 3, 1, 0, 3] * 40)
SCATTERS = {
    "index_add": lambda x, at, rows: x.index_add(0, at, rows),
    "index_put": lambda x, at, rows: x.index_put((at,), rows, accumulate=True),
    "amax": lambda x, at, rows: x.scatter_reduce(0, at[:, None].expand_as(rows), rows, "amax"),
}


def source(function, target, *args):
    return tas.build(default_schedule(only_task(function, *args, target=target))).source


def agrees(function, target, database, launches, *args):
    args = on_target(target, args)
    fast = tas.optimize(function, args, target=target, trials=0, library=False, database=database, verbose=False)
    launches.clear()
    torch.testing.assert_close(fast(*args), function(*args), rtol=1e-5, atol=2e-5)
    assert launches and not fast.report.fallbacks
    return fast


def test_repeated_and_negative_positions(target, database, launches):
    def all_three(x, at, rows):
        return [scatter(x, at - 2 * (name == "index_put"), rows) for name, scatter in SCATTERS.items()]

    agrees(all_three, target, database, launches, R(5, 6), REPEATED, R(280, 6))


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_a_position_out_of_range_raises(target, database, launches):
    fast = agrees(SCATTERS["index_add"], target, database, launches, R(5, 6), REPEATED[:7], R(7, 6))
    for position in (5, -1):  # `index_add` does not count from the end
        with pytest.raises(IndexError):
            fast(R(5, 6), torch.full((7,), position), R(7, 6))


@pytest.mark.parametrize(("name", "atomic"), [("index_add", "add"), ("index_put", "add"), ("amax", "max")])
def test_colliding_stores_are_atomic_in_triton(name, atomic):
    """The interpreter runs one program at a time, so its results would not show a race."""
    text = source(SCATTERS[name], "interpreter", R(5, 6), REPEATED, R(280, 6))
    last_kernel = text.rpartition("@triton.jit")[2]
    assert f"tl.atomic_{atomic}(" in last_kernel and "tl.store(" not in last_kernel


def test_threads_that_share_the_positions_use_atomics():
    sch = tas.Schedule(only_task(SCATTERS["index_add"], R(5, 6), REPEATED, R(280, 6)))
    assert "__atomic_compare_exchange" not in tas.build(sch).source
    sch.parallel(sch.get_loops(sch.get_block("index_add_1"))[0])
    assert "__atomic_compare_exchange" in tas.build(sch).source


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_deterministic_sums_add_in_order(target, database, launches):
    args = R(5, 6), REPEATED[:70], R(70, 6) * 10.0 ** torch.randint(-4, 4, (70, 1))
    torch.use_deterministic_algorithms(True)
    try:
        assert "atomic" not in source(SCATTERS["index_add"], target, *args)
        fast = agrees(SCATTERS["index_add"], target, database, launches, *args)
        assert torch.equal(fast(*args), SCATTERS["index_add"](*args))
    finally:
        torch.use_deterministic_algorithms(False)


def test_scans_longer_than_a_tile(target, database, launches):
    def scans(x, mask):
        return (x / 100).cumsum(1), (1 + x / 100).cumprod(0), x.logcumsumexp(1), mask.cumsum(0)

    agrees(scans, target, database, launches, R(3, 2500), R(70) > 0)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_candidates_pass_the_accuracy_check(target, database):
    tasks = [only_task(scatter, R(5, 6), REPEATED[:30], R(30, 6), target=target) for scatter in SCATTERS.values()]
    tasks.append(only_task(lambda x: x.exp().cumsum(1), R(9, 70), target=target))
    for result in tas.tune(tasks, trials=12, library=False, database=database, verbose=False):
        records = tas.SqliteDatabase(database).records(result.task)
        assert records and all(record.measurement.time_us for record in records)


def test_totals_of_negative_zeros_have_eagers_signs(target, database, launches):
    def signs(short, long):
        totals = short.cumsum(0), short.cumsum(1), short[:1].cumsum(0), long.cumsum(0), short.sum(0), short[:1].sum(0)
        return [total.reciprocal() for total in totals]

    agrees(signs, target, database, launches, -torch.zeros(2, 5), -torch.zeros(9000))
