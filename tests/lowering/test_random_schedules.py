"""Any sequence of primitives that is accepted must keep the answer. `--sequences 2500 -s` is the long run."""

import random
from collections import Counter

import pytest
from helpers import assert_matches
from random_schedules import copies, random_schedule, random_workload

import torch_autosched as tas
from torch_autosched.lowering.schedule.instruction import KINDS

BUILT_IN = {name for name, kind in KINDS.items() if kind.apply.__module__.startswith("torch_autosched.")}
_SEQUENCES_PER_TASK = 6
_LONG_RUN = 2500
_MOST_TASKS = 120
_SIZE_ONE = "an axis of size 1"


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_random_sequences_agree_with_eager(target, request):
    wanted, reached, accepted = request.config.getoption("--sequences"), 0, Counter()
    seed = 0

    def seldom_accepted():
        return {name for name in applicable(target) if accepted[name] < 100 and wanted >= _LONG_RUN}

    while reached < wanted or (seldom_accepted() and reached < 2 * wanted):
        rng = random.Random(f"{target} {(seed := seed + 1)}")
        task, function, args = random_workload(rng, target)
        for sch in filter(None, (random_schedule(rng, task) for _ in range(_SEQUENCES_PER_TASK))):
            try:
                assert_matches(tas.build(sch)(*copies(args)), function, *args)
                assert str(tas.Trace.from_json(sch.trace.as_json()).apply(tas.Schedule(task)).mod) == str(sch.mod)
            except Exception as error:
                error.add_note(f"seed {seed}\n{sch.trace.simplified()}\n{sch.mod}")
                raise
            reached += 1
            accepted.update(step.kind.name for step in sch.trace)
            accepted[_SIZE_ONE] += any(1 in arg.shape[1:] for arg in args)

    print(f"\n{target}: {reached} sequences reached a kernel, with {dict(accepted.most_common())}")
    if wanted >= _LONG_RUN:
        assert accepted[_SIZE_ONE] > reached / 5 and seldom_accepted() == set()


def applicable(target):
    return BUILT_IN - {"bind", "join_launch", "stream_k"} if target == "cpu" else BUILT_IN


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_the_sequences_reach_every_primitive(target):
    """It compiles nothing, and notices a primitive that the fuzzer lacks or never gets accepted."""
    missing = {*applicable(target), _SIZE_ONE}
    for seed in range(1, _MOST_TASKS):
        rng = random.Random(f"{target} {seed}")
        task, _, args = random_workload(rng, target)
        for sch in filter(None, (random_schedule(rng, task) for _ in range(_SEQUENCES_PER_TASK))):
            missing -= {step.kind.name for step in sch.trace}
            if any(1 in arg.shape[1:] for arg in args):
                missing.discard(_SIZE_ONE)
        if not missing:
            break
    assert missing == set()
