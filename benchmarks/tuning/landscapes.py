"""Replay `tune_knobs` on tables of measured GPU timings: how close to each optimum does it get?

A table is NAME.csv.gz, with a column for each knob and then `time_ms`. An empty time is a failed trial, and a missing
row is not allowed. docs/benchmarks.md credits the authors of those that we used.
"""

import argparse
import csv
import gzip
import os
import random
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import accumulate, combinations
from math import inf
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import torch_autosched as tas
from benchmarks.plots import best_so_far

MARKS = (32, 64, 128)


def read(path):
    with gzip.open(path, "rt", encoding="utf-8-sig", newline="") as file:
        (*names, _), *rows = filter(None, csv.reader(file))
    return names, {tuple(map(int, values)): float(time or inf) for *values, time in rows}


def with_a_cliff(times):
    """About half of the configs fail, as those do whose tiles overflow a GPU: where a product of sizes is largest.

    Of the products of two to four knobs, it takes the one that brings the optimum nearest to an edge in the middle.
    """
    configs, costs = np.array(list(times)), np.array(list(times.values()))
    sizes = [column for column in configs.T if column.min() > 0]

    def cliff(factors):
        product = np.prod(factors, 0)
        edge = max(np.median(product), best := product[costs.argmin()])
        return abs((product > edge).mean() - 0.5) + ((best < product) & (product <= edge)).mean(), product > edge

    _, fails = min((cliff(f) for count in (2, 3, 4) for f in combinations(sizes, count)), key=lambda pair: pair[0])
    return dict(zip(times, np.where(fails, inf, costs).tolist()))


def curves(path, seeds, has_cliff):
    """The optimum divided by the best so far, averaged over the seeds: ours, and random search's."""
    names, times = read(path)
    times = with_a_cliff(times) if has_cliff else times
    knobs = {name: set(column) for name, column in zip(names, zip(*times))}
    every = list(times.values())

    def ours(seed):
        def allowed(config):
            return tuple(config.values()) in times

        found = tas.tune_knobs(knobs, lambda config: times[tuple(config.values())], MARKS[-1], seed, allowed)
        return [cost for _, cost in found.history]

    def at_random(seed):
        return random.Random(seed).sample(every, min(MARKS[-1], len(every)))

    def curve(costs):
        return min(every) / np.array(list(accumulate(costs + [inf] * (MARKS[-1] - len(costs)), min)))

    return [np.mean([curve(search(seed)) for seed in seeds], 0) for search in (ours, at_random)]


def one_process_for_each_core():
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's own threads would spin on the other processes' cores
    return ProcessPoolExecutor(mp_context=get_context("spawn"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--cliff", action="store_true", help="let the larger half of the configs fail")
    parser.add_argument("--plot", type=Path, help="an image file to draw the mean curves in")
    settings = parser.parse_args()
    paths = sorted(settings.folder.glob("*.csv.gz"))
    if not paths:
        parser.exit(1, f"{settings.folder} holds no table named *.csv.gz\n")
    seeds = range(settings.first_seed, settings.first_seed + settings.seeds)
    with one_process_for_each_core() as pool:
        results = pool.map(partial(curves, seeds=seeds, has_cliff=settings.cliff), paths)
        found = dict(zip((path.name.removesuffix(".csv.gz") for path in paths), results))
    ours, at_random = np.mean(list(found.values()), 0)
    print(f"{'trials':18}", *(f"{mark:5}" for mark in MARKS))
    for name, curve in [
        *((name, pair[0]) for name, pair in found.items()),
        ("mean", ours),
        ("random search", at_random),
    ]:
        print(f"{name:18}", *(f"{curve[mark - 1]:.3f}" for mark in MARKS))
    if settings.plot:
        best_so_far(settings.plot, {"tune_knobs": ours, "random search": at_random}, "optimum ÷ best so far")


if __name__ == "__main__":
    main()
