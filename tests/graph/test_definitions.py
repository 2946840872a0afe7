"""Operators that users define."""

import pytest
import torch
from helpers import assert_matches, on_target

import torch_autosched as tas


def nearest_distance(points, centres):
    return torch.cdist(points, centres, compute_mode="donot_use_mm_for_euclid_dist").amin(1)


nearest = torch.library.custom_op(
    "tests::nearest", nearest_distance, mutates_args=(), schema="(Tensor a, Tensor b) -> Tensor"
)
nearest.register_fake(lambda points, centres: points.new_empty(len(points)))


@tas.define_op(nearest)
def define_nearest(op, points, centres):
    if len(centres.shape) != 2 or centres.shape[0] > 100:
        raise tas.DefinitionError("too many centres")

    def squared(i, j, k):
        return (points[i, k] - centres[j, k]) * (points[i, k] - centres[j, k])

    squares = op.stage("squares", (points.shape[0], centres.shape[0]), squared, over=points.shape[1:])
    op.result(lambda i, j: tas.fn.sqrt(squares[i, j]), over=centres.shape[:1], reducer="min")


def test_a_custom_operator_is_tuned_and_fused(target, database, launches):
    args = on_target(target, (torch.randn(9, 5), torch.randn(7, 5)))
    fast = tas.optimize(lambda a, b: nearest(a, b) + 1, args, target=target, trials=3, library=False, database=database)
    assert_matches(fast(*args), lambda a, b: nearest_distance(a, b) + 1, *args)
    (task,) = fast.report.to_dict()["tasks"]
    assert task["ops"] == ["nearest", "add"] and task["time_us"] and launches


def test_a_custom_operator_that_the_runner_lacks_does_not_stop_tuning(database):
    args = torch.randn(9, 5), torch.randn(7, 5)
    fast = tas.optimize(lambda a, b: nearest(a, b), args, trials=2, database=database)
    assert_matches(fast(*args), nearest_distance, *args)
    assert fast.report.to_dict()["tasks"][0]["time_us"]


def test_a_definition_may_decline(database):
    args = torch.randn(9, 5), torch.randn(101, 5)
    fast = tas.optimize(lambda a, b: nearest(a, b), args, trials=0, database=database)
    assert_matches(fast(*args), nearest_distance, *args)
    assert fast.report.to_dict()["fallbacks"][0]["reason"] == "too many centres"


def test_positions_and_conversions(target):
    def ramp(op, x):
        op.result(lambda i, j: tas.fn.where(x[i, j] > 0, tas.fn.position(i * 10 + j).to(torch.float32), -1))

    x = on_target(target, torch.randn(3, 10))
    (result,) = tas.tune(tas.define_task("ramp", ramp, [x], [x], target=target), trials=0)
    assert torch.equal(result.kernel(x), torch.arange(30.0, device=x.device).view(3, 10).where(x > 0, -1))


@pytest.mark.parametrize(
    ("name", "definition", "cause"),
    [
        ("shift", lambda op, x: op.result(lambda i: x[i + 1]), r"not within 0\.\.3"),
        ("mixed", lambda op, x: op.result(lambda i: x[i] + tas.fn.position(i)), "convert with .to"),
        ("branch", lambda op, x: op.result(lambda i: x[i] if x[i] > 0 else -x[i]), "use tas.fn"),
        ("diagonal", lambda op, x: op.result(lambda i: x[i] * (i == 2)), "use tas.fn.equal"),
        ("indices", lambda op, x: op.result(lambda i, j: x[i]), "is given 1 indices"),
        ("nothing", lambda op, x: None, "must call op.result"),
        ("x); exit(1", lambda op, x: op.result(lambda i: x[i]), "not a usable name"),
    ],
)
def test_a_bad_definition_names_its_cause(name, definition, cause):
    with pytest.raises(tas.AutoschedError, match=cause):
        tas.define_task(name, definition, [torch.ones(4)], [torch.ones(4)])


@pytest.mark.parametrize("name", ["float", "for", "tl", "threads", "entry", "buffers", "f32x4", "load_f32x4", "linux"])
@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_a_name_that_the_generated_language_uses(name, target):
    def definition(op, x):
        total = op.result(lambda i, k: x[i, k], over=[4])
        op.result(lambda i, j: x[i, j] - total[i])

    x = torch.randn(3, 4)
    (result,) = tas.tune(tas.define_task(name, definition, [x], [x[:, 0].clone(), x], target=target), trials=0)
    assert_matches(result.kernel(x), lambda a: (a.sum(1), a - a.sum(1, keepdim=True)), x)
