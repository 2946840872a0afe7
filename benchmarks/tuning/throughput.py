"""How many candidates a second one core mutates, replays, featurises and scores. None comes from a cache."""

import os
import time

import torch_autosched as tas
from benchmarks.cpu.tasks import REAL
from torch_autosched.lowering.collector import collector_paused

_BATCH, _BATCHES_IN_ROUND, _MOST, _SECONDS = 48, 4, 3000, 2


def candidates_per_second(task):
    context, model = tas.TuneContext(task), tas.LightGbmModel()
    parents = [
        found for space in context.generate_design_spaces() if (found := context.replay(space.trace.simplified()))
    ]
    model.predict(task, parents)  # loads the prior
    mutator, count, start = context.mutators[0], 0, time.perf_counter()
    while count < _MOST and time.perf_counter() - start < _SECONDS:
        with collector_paused():  # as for each round of a search
            for _ in range(_BATCHES_IN_ROUND):
                traces = (mutator.mutate(p.trace, context.rng) for p in context.rng.choices(parents, k=_BATCH))
                parents = [child for trace in traces if trace and (child := context.replay(trace))]
                count += len(model.predict(task, parents))
    return count / (time.perf_counter() - start)


def main():
    tasks = {name: make() for name, make in REAL.items()}
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    rates = {name: candidates_per_second(task) for name, task in tasks.items()}
    for name, rate in rates.items():
        print(f"{name:20} {rate:6.0f}")
    print(f"{'all, in equal numbers':20} {len(rates) / sum(1 / rate for rate in rates.values()):5.0f}")


if __name__ == "__main__":
    main()
