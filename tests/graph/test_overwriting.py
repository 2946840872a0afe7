"""In training, large results are stored over operands that nothing needs afterwards."""

import pytest
import torch
import torch.nn.functional as F
from helpers import on_target, only_task

import torch_autosched as tas
from torch_autosched.capture.substitutes import cross_entropy
from torch_autosched.lowering.codegen.overwriting import can_overwrite
from torch_autosched.session import overwriting

R = torch.randn


@pytest.fixture
def overwriters(target, database, launches, monkeypatch):
    """Compares a step with eager's. Gives the names of the kernels that worked in place."""
    monkeypatch.setattr(overwriting, "FEWEST_BYTES", 1)

    def overwriters(function, *args):
        def step(function):
            results = function(*args)
            total = sum(result.square().sum() for result in results)
            once = torch.autograd.grad(total, leaves, retain_graph=True)
            return results, once, torch.autograd.grad(total, leaves)

        args = on_target(target, args)
        leaves = [x.requires_grad_() for x in args if x.is_floating_point()]
        fast = tas.optimize(function, args, target=target, trials=0, library=False, database=database, verbose=False)
        torch.testing.assert_close(step(fast), step(function), rtol=1e-4, atol=1e-4)
        calls = {call for launcher in launches for call in ((c.name, c.lowered) for c in launcher.plan.calls)}
        assert calls
        return [name for name, lowered in calls if lowered.written]

    return overwriters


def test_a_loss_keeps_one_part_of_its_logits_and_one_gradient(overwriters, monkeypatch):
    def loss(x, weight, labels):
        return (F.cross_entropy(F.linear(x, weight), labels),)

    monkeypatch.setattr(cross_entropy, "MOST_HELD_BYTES", 400)
    names = overwriters(loss, R(24, 20), R(51, 20), torch.randint(51, (24,)))
    assert any("amax" in name for name in names) and any(name.startswith("addmm") for name in names)


@pytest.mark.parametrize("is_needed_later", [False, True])
def test_only_what_is_spent_is_overwritten(overwriters, is_needed_later):
    def layers(x, weight, other):
        with torch.no_grad():
            y = x @ weight
            z = y.softmax(1)
            rest = (z @ weight + y).sum() if is_needed_later else (z @ weight).sum()
        return z, rest * x.sum() * other, weight.sum()

    names = overwriters(layers, R(20, 20), R(20, 20), R(3))
    assert any(name.startswith("softmax") for name in names) is not is_needed_later


@pytest.mark.parametrize(
    ("function", "is_safe"),
    [
        (lambda x: x.softmax(1), True),
        (lambda x: x.flip(1), False),
        (lambda x: x.roll(1, 0) + x, False),
        (lambda x: x - x.amax(1, keepdim=True).flip(0), False),
    ],
)
def test_no_row_is_overwritten_that_another_still_needs(function, is_safe):
    task = only_task(function, R(8, 8))
    sch, program = tas.Schedule(task), task.program
    assert len(program.inputs) == 1
    *earlier, last = (sch.get_block(compute.name) for compute in program.computes)
    for block in reversed(earlier):
        sch.compute_at(block, sch.get_loops(last)[0])
    assert can_overwrite(sch.mod, *program.results, *program.inputs) is is_safe


def test_a_sum_is_stored_over_nothing_even_where_a_copy_stores_it():
    task = only_task(torch.mm, R(8, 8), R(8, 8))
    sch = tas.Schedule(task)
    sch.cache_write(sch.get_block("mm"), 0, "global")
    assert not can_overwrite(sch.mod, *task.program.results, task.program.inputs[0])
