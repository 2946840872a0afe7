"""Replay the search of `tas.autotune` on tables of measured GPU timings: cold, and with another GPU's table as history.

The tables are those of `landscapes.py`, named KERNEL_GPU.csv.gz. Each one is the list of configs, and a look-up in it
stands for a trial.
"""

import argparse
import random
from functools import partial
from itertools import accumulate, permutations
from math import inf
from pathlib import Path

import numpy as np
import triton

from benchmarks.tuning.landscapes import MARKS, one_process_for_each_core, read
from torch_autosched.autotuning.nearness import history_for
from torch_autosched.autotuning.offer import Listed, described
from torch_autosched.autotuning.plan import Plan
from torch_autosched.search.store.configs import ConfigTrial, KernelCase

GOAL = 0.95


def name_of(path):
    return path.name.removesuffix(".csv.gz")


def table(path):
    """Its case, and the time of each config."""
    (names, times), (kernel, _, gpu) = read(path), name_of(path).partition("_")
    configs = {triton.Config(dict(zip(names, values))): time for values, time in times.items()}
    return KernelCase(kernel, "", "{}", f"cuda/{gpu}"), configs


def curve(pair, seeds, trials):
    """The optimum divided by the best so far, averaged over the seeds."""
    (case, times), earlier = table(pair[1]), []
    if pair[0]:
        there, theirs = table(pair[0])
        earlier = [ConfigTrial(there, described(c), time if time < inf else None, None) for c, time in theirs.items()]
    offer, curves = Listed(list(times)), []
    for seed in seeds:
        first = random.Random(seed).choice(offer.every())  # a table's order is no author's
        plan, costs = Plan(offer.space(seed), history_for(case, earlier, seed), seed, [described(first)]), []
        while len(costs) < trials and (point := plan.next()):
            costs.append(times[offer.find(point.config)])
            plan.learn(point, costs[-1])
        curves.append(min(times.values()) / np.array(list(accumulate(costs + [inf] * (trials - len(costs)), min))))
    return np.mean(curves, 0)


def trials_to_goal(values):
    return str(np.argmax(values >= GOAL) + 1) if values[-1] >= GOAL else f">{len(values)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    settings = parser.parse_args()
    if not (paths := sorted(settings.folder.glob("*.csv.gz"))):
        parser.exit(1, f"{settings.folder} holds no table named *.csv.gz\n")
    pairs = [(a, b) for a, b in permutations(paths, 2) if a.name.partition("_")[0] == b.name.partition("_")[0]]
    seeds = range(settings.first_seed, settings.first_seed + settings.seeds)
    with one_process_for_each_core() as pool:
        replay = partial(curve, seeds=seeds, trials=MARKS[-1])
        cold = dict(zip(paths, pool.map(replay, [(None, path) for path in paths])))
        warm = dict(zip(pairs, pool.map(replay, pairs)))
    mean = np.mean(list(cold.values()), 0)
    print("Cold, on all tables:", ", ".join(f"{mean[mark - 1]:.3f} at {mark} trials" for mark in MARKS))
    print(f"{'history':16} {'table':16} trials to {GOAL}: cold, with history")
    for (source, path), values in warm.items():
        print(f"{name_of(source):16} {name_of(path):16} {trials_to_goal(cold[path]):>20} {trials_to_goal(values):>13}")
    means = np.mean([cold[path] for _, path in pairs], 0), np.mean(list(warm.values()), 0)
    print(f"{'the mean curves':33} {trials_to_goal(means[0]):>20} {trials_to_goal(means[1]):>13}")


if __name__ == "__main__":
    main()
