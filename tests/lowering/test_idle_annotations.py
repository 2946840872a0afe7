"""An annotation that changes nothing is refused, except where an earlier release or a search relies on it."""

import pytest
import torch
from helpers import only_task

import torch_autosched as tas

# The target, how the loop over 64 elements is split, and a key for the outer part that then does nothing.
IDLE = [
    ("interpreter", [4, 16], "peel", 1),
    ("interpreter", [1, 64], "flatten", 1),
    ("interpreter", [1, 64], "num_stages", 4),
    ("cpu", [1, 64], "unroll_factor", 4),
    ("cpu", [4, 16], "prefetch", 1),
]


def annotated(target, factors, key, value, sample=False):
    sch = tas.Schedule(only_task(torch.sin, torch.randn(64), target=target))
    if sample:
        factors = [sch.sample_categorical([factor]) for factor in factors]
    outer, inner = sch.split(*sch.get_loops(sch.get_block("sin")), factors)
    sch.vectorize(inner)
    sch.annotate(outer, key, value)
    return sch, outer


@pytest.mark.parametrize("case", IDLE)
def test_it_is_refused_only_in_a_new_fixed_schedule(case):
    (sch, loop), key, x = annotated(*case), case[2], torch.randn(64)
    with pytest.raises(tas.ScheduleError, match=f"{key} changes nothing on loop"):
        tas.build(sch)
    replayed, (sampled, _) = sch.trace.apply(tas.Schedule(sch.task)), annotated(*case, sample=True)
    sch.unannotate(loop, key)
    for allowed in (replayed, sampled, sch):
        torch.testing.assert_close(tas.build(allowed)(x), x.sin())


@pytest.mark.parametrize(
    "case",
    [
        ("interpreter", [None, 24], "peel", 0),
        ("interpreter", [4, 16], "num_warps", 4),
        ("cpu", [4, 16], "unroll_factor", 2),
    ],
)
def test_a_setting_that_matters_may_have_any_value(case):
    x = torch.randn(64)
    torch.testing.assert_close(tas.build(annotated(*case)[0])(x), x.sin())
